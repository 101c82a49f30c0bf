"""The quick and thorough searches over the embedding, k and the weight function."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import cast

from knnserve.card import CandidateEntry
from knnserve.errors import TooLargeError, format_option
from knnserve.inference.voting import MAJORITY_THRESHOLD, VoteConfig, Weighting
from knnserve.search.index import NeighborIndex
from knnserve.transforms.embedding import Embedding
from knnserve.utils.arrays import IntArray
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import factorize_classes, sample_indices
from knnserve_training.evaluation.metrics import round_metrics
from knnserve_training.metric_learning.coded_embedding import fit_training_embedding
from knnserve_training.metric_learning.registry import (
    check_one_hot_size,
    get_default_embedding_names,
    is_fold_independent,
)
from knnserve_training.metric_learning.standard import fit_standard_embedding, scale_embedding
from knnserve_training.selection.candidates import (
    EXTRA_TIE_NEIGHBORS,
    Candidate,
    CandidateResult,
    adjust_scale_for_duplicates,
    evaluate_candidates,
    has_ties_at,
)
from knnserve_training.selection.cross_validation import (
    Fold,
    Neighbors,
    ValidationPlan,
    add_duplicate_neighbors,
    build_k_fold_plan,
    build_leave_one_out_plan,
    find_out_of_fold_neighbors,
)
from knnserve_training.selection.k_selection import reduce_wide_k, select_smallest_k
from knnserve_training.selection.threshold import configure_decision_rule
from knnserve_training.settings import TrainingSettings
from knnserve_training.tasks import limit_blas_threads, map_tasks, track_subtask

QUICK_K_VALUES = (1, 3, 5, 7, 9, 11, 15)
QUICK_WEIGHTS: tuple[Weighting, ...] = ("uniform", "distance")
# The values are odd, so that equidistant duplicates cannot produce a tie between two classes.
THOROUGH_K_VALUES = (3, 7, 15, 31, 63, 127, 255, 511)
THOROUGH_WEIGHTS: tuple[Weighting, ...] = ("softmax",)
MAX_K = 1000

_MAX_QUICK_VALIDATION_ROWS, _MAX_SCORED_ROWS = 20_000, 10_000
# The penalty for other embeddings than "neural", in standard errors. The final neural embedding
# has more networks than a fold's, so cross-validation underestimates its quality.
_NON_NEURAL_PENALTY = 1 / 2
# A fold's embedding that was fitted to this many rows is as good as one fitted to all rows.
_MIN_ROWS_TO_REUSE_FOLD = 100_000
# With this many rows it is adequate for the test evaluation, if it is refitted afterwards.
_MIN_ROWS_TO_TEST_FOLD = 10_000
# Above this many values, folds are fitted one at a time, which bounds the peak memory.
_MAX_CONCURRENT_VALUE_COUNT = 2_000_000
_CARD_METRICS = ("accuracy", "f1_macro", "rmse", "mae", "r2", "loss")


@dataclass(frozen=True, kw_only=True)
class SelectionResult:
    """The outcome of a hyperparameter search."""

    best_candidate: Candidate
    #: The best candidate's fitted embedding, with its distance scale applied.
    embedding: Embedding
    vote_config: VoteConfig
    candidate_results: dict[Candidate, CandidateResult]
    #: How the candidates were evaluated, as text for the model card.
    description: str
    validation_plan: ValidationPlan
    #: The best candidate's embedding as fitted in each fold, with the same distance scale.
    fold_embeddings: tuple[Embedding, ...]
    #: Whether `embedding` is only for the test evaluation, and must then be refitted.
    needs_refit: bool = False

    def to_candidate_entries(self) -> list[CandidateEntry]:
        """Return the model card's "candidates" list."""
        entries = [
            candidate._asdict()
            | round_metrics(
                {name: result.metrics[name] for name in _CARD_METRICS if name in result.metrics}
            )
            for candidate, result in self.candidate_results.items()
        ]
        return cast(list[CandidateEntry], entries)


def select_hyperparameters(
    training_set: TrainingSet,
    settings: TrainingSettings,
    *,
    train_row_count: int | None = None,
    validation_plan: ValidationPlan | None = None,
    positive_index: int | None = None,
    can_refit: bool = False,
) -> SelectionResult:
    """Search the hyperparameters, and fit the best candidate's embedding.

    The quick search validates on the rows after the first `train_row_count`, by default the last
    15/85. The thorough search follows `validation_plan`, by default shuffled k-fold.
    `positive_index` is the positive class of a binary target, by default the minority class.
    `can_refit` states that the caller will refit the embedding if asked, so a cheaper one suffices.
    """
    is_quick = settings.search == "quick"
    names = settings.space or (
        ["standard"] if is_quick else get_default_embedding_names(training_set)
    )
    if set(names) != {"neural"}:
        check_one_hot_size(training_set)
    with _configure_fitting():
        if is_quick:
            split_index = train_row_count or len(training_set) * 70 // 85
            selection = _run_quick_search(
                training_set, names, settings, split_index, validation_plan
            )
        else:
            selection = _run_thorough_search(
                training_set, names, settings, validation_plan, can_refit=can_refit
            )
    if training_set.class_count == 2:
        return _add_threshold(selection, training_set, settings, positive_index)
    return selection


def refit_embedding(selection: SelectionResult, training_set: TrainingSet) -> Embedding:
    """Fit the selected embedding type to `training_set`, with the selected distance scale."""
    training_set = _renumber_classes(training_set)
    with _configure_fitting():
        embedding = fit_training_embedding(
            selection.best_candidate.space, training_set, fit_standard_embedding(training_set)
        )
    return scale_embedding(
        embedding, selection.candidate_results[selection.best_candidate].distance_scale
    )


@contextmanager
def _configure_fitting() -> Iterator[None]:
    """Limit BLAS to one thread, and silence a warning of the importance forest."""
    with limit_blas_threads(), warnings.catch_warnings():
        # scikit-learn warns that a target with many classes may be a regression target.
        warnings.filterwarnings("ignore", "The number of unique classes")
        yield


def _renumber_classes(training_set: TrainingSet) -> TrainingSet:
    """Number the classes by first occurrence, so that results do not depend on their names."""
    if not training_set.class_count:
        return training_set
    return replace(training_set, targets=factorize_classes(training_set.targets))


def _run_quick_search(
    training_set: TrainingSet,
    embedding_names: Sequence[str],
    settings: TrainingSettings,
    split_index: int,
    plan: ValidationPlan | None,
) -> SelectionResult:
    """Select by macro F1 or RMSE on the rows from `split_index` onwards."""
    train, validation = training_set[:split_index], training_set[split_index:]
    validation = validation[sample_indices(len(validation), _MAX_QUICK_VALIDATION_ROWS)]
    k_values = _resolve_k_values(
        settings, [k for k in QUICK_K_VALUES if k <= len(train)], len(train)
    )
    weights = cast(Sequence[Weighting], settings.weights) or QUICK_WEIGHTS
    standard = fit_standard_embedding(train)
    results: dict[Candidate, CandidateResult] = {}
    for name in embedding_names:
        embedding = fit_training_embedding(name, train, standard, for_validation=True)
        index = NeighborIndex(embedding.transform(train.values))
        queries = embedding.transform(validation.values)
        neighbors = Neighbors(*index.search_neighbors(queries, k_values[-1] + 1))
        if has_ties_at(neighbors, k_values[-1]):
            neighbors = Neighbors(
                *index.search_neighbors(queries, k_values[-1] + EXTRA_TIE_NEIGHBORS)
            )
        results.update(
            evaluate_candidates(
                name,
                neighbors,
                validation.targets,
                train,
                k_values=k_values,
                weight_functions=weights,
            )
        )

    def compute_sort_key(candidate: Candidate) -> tuple[float, ...]:
        metrics = results[candidate].metrics
        keys = (
            (metrics["f1_macro"], metrics["accuracy"]) if train.class_count else (-metrics["rmse"],)
        )
        # Rounding prevents summation order from breaking a tie between equal metrics.
        return *(float(f"{key:.12g}") for key in keys), candidate.k, candidate.weights == "uniform"

    best = max(results, key=compute_sort_key)
    standard = fit_standard_embedding(training_set)
    if plan is None:
        if is_fold_independent(best.space, training_set):
            plan = build_leave_one_out_plan(training_set)
        else:
            plan = build_k_fold_plan(training_set, settings.seed)
    fold_embeddings = _fit_fold_embeddings([best.space], training_set, standard, plan)[best.space]
    embedding = fit_training_embedding(best.space, training_set, standard)
    description = f"{len(validation):,} validation rows"
    return _build_selection(best, results, description, plan, embedding, fold_embeddings)


def _run_thorough_search(
    training_set: TrainingSet,
    embedding_names: Sequence[str],
    settings: TrainingSettings,
    plan: ValidationPlan | None,
    *,
    can_refit: bool,
) -> SelectionResult:
    """Select by the penalised, cross-validated log loss or RMSE."""
    training_set = _renumber_classes(training_set)
    plan = plan or build_k_fold_plan(training_set, settings.seed)
    query_indices = _sample_validation_indices(plan)
    y_true = training_set.targets[query_indices]
    # This is the largest odd number that is less than the row count.
    max_odd_k = (len(training_set) - 2) | 1
    default_k_values = [min(k, max_odd_k) for k in THOROUGH_K_VALUES]
    k_values = _resolve_k_values(settings, default_k_values, len(training_set))
    weights = cast(Sequence[Weighting], settings.weights) or THOROUGH_WEIGHTS

    standard = fit_standard_embedding(training_set)
    with track_subtask(len(plan.folds) / (len(plan.folds) + 1)):
        fold_embeddings = _fit_fold_embeddings(embedding_names, training_set, standard, plan)

    def evaluate_embedding(name: str) -> tuple[Neighbors, dict[Candidate, CandidateResult]]:
        found = find_out_of_fold_neighbors(
            training_set, plan.folds, fold_embeddings[name], query_indices, k_values[-1]
        )
        return found, dict(
            evaluate_candidates(
                name, found, y_true, training_set, k_values=k_values, weight_functions=weights
            )
        )

    with track_subtask(0):
        evaluations = dict(
            zip(embedding_names, map_tasks(evaluate_embedding, embedding_names), strict=True)
        )
    results = dict(entry for _, entries in evaluations.values() for entry in entries.items())
    results = _add_penalized_losses(results)
    best = select_smallest_k(results)
    description = f"{plan.description} on {len(query_indices):,} reference rows"
    if training_set.wide_columns and training_set.class_count > 2:
        initial_k, best = best.k, reduce_wide_k(best, results)
        if best.k < initial_k:
            description += f", with K then reduced from {initial_k} for speed at similar accuracy"
    if not plan.is_temporal:
        with_duplicates = add_duplicate_neighbors(
            evaluations[best.space][0], training_set, query_indices
        )
        if with_duplicates is not None:
            results[best] = adjust_scale_for_duplicates(
                results[best], best, with_duplicates, y_true, training_set
            )

    fold_row_count = len(plan.folds[-1].train_indices)
    is_fold_sufficient = not plan.is_temporal and fold_row_count >= _MIN_ROWS_TO_REUSE_FOLD
    needs_refit = can_refit and best.space == "neural" and not is_fold_sufficient
    min_row_count = _MIN_ROWS_TO_TEST_FOLD if needs_refit else _MIN_ROWS_TO_REUSE_FOLD
    if plan.is_temporal or fold_row_count < min_row_count:
        with track_subtask(1 / (len(plan.folds) + 1)):
            embedding = fit_training_embedding(
                best.space, training_set, standard, for_validation=needs_refit
            )
    else:
        embedding = fold_embeddings[best.space][-1]
    selection = _build_selection(
        best, results, description, plan, embedding, fold_embeddings[best.space]
    )
    return replace(selection, needs_refit=needs_refit)


def _fit_fold_embeddings(
    names: Sequence[str], training_set: TrainingSet, standard: Embedding, plan: ValidationPlan
) -> dict[str, list[Embedding]]:
    """Fit each embedding in `names` to the training rows of each fold of `plan`."""

    def fit_fold(fold: Fold) -> list[Embedding]:
        fold_set = training_set[fold.train_indices]
        # In a temporal plan, even scaling must not use later rows.
        fold_standard = fit_standard_embedding(fold_set) if plan.is_temporal else standard
        return [
            fit_training_embedding(name, fold_set, fold_standard, for_validation=True)
            for name in names
        ]

    is_small = training_set.values.size <= _MAX_CONCURRENT_VALUE_COUNT
    by_fold = map_tasks(fit_fold, plan.folds, is_concurrent=is_small)
    return {name: [fitted[index] for fitted in by_fold] for index, name in enumerate(names)}


def _sample_validation_indices(plan: ValidationPlan) -> IntArray:
    indices = plan.validation_indices
    return indices[sample_indices(len(indices), _MAX_SCORED_ROWS)]


def _add_penalized_losses(
    results: dict[Candidate, CandidateResult],
) -> dict[Candidate, CandidateResult]:
    """Add the metric "loss", whose penalty favours the neural embedding."""
    best = min(results.values(), key=lambda result: result.loss)
    has_neural = any(candidate.space == "neural" for candidate in results)

    def add_loss_penalty(candidate: Candidate, result: CandidateResult) -> CandidateResult:
        is_penalized = has_neural and candidate.space != "neural"
        penalty = _NON_NEURAL_PENALTY * best.standard_error if is_penalized else 0.0
        return replace(result, metrics=result.metrics | {"loss": result.loss + penalty})

    return {candidate: add_loss_penalty(candidate, result) for candidate, result in results.items()}


def _build_selection(
    best: Candidate,
    results: dict[Candidate, CandidateResult],
    description: str,
    plan: ValidationPlan,
    embedding: Embedding,
    fold_embeddings: Sequence[Embedding],
) -> SelectionResult:
    """Return the search result, with the distance scale of `best` applied to every embedding."""
    scale = results[best].distance_scale
    return SelectionResult(
        best_candidate=best,
        embedding=scale_embedding(embedding, scale),
        vote_config=VoteConfig(best.k, best.weights),
        candidate_results=results,
        description=description,
        validation_plan=plan,
        fold_embeddings=tuple(
            scale_embedding(fold_embedding, scale) for fold_embedding in fold_embeddings
        ),
    )


def _add_threshold(
    selection: SelectionResult,
    training_set: TrainingSet,
    settings: TrainingSettings,
    positive_index: int | None,
) -> SelectionResult:
    """Return `selection` with the decision rule of a binary classifier in its `vote_config`."""
    vote_config = configure_decision_rule(
        selection.vote_config,
        training_set,
        settings,
        positive_index=positive_index,
        probabilities=selection.candidate_results[selection.best_candidate].probabilities,
        validation_indices=_sample_validation_indices(selection.validation_plan),
    )
    if vote_config.threshold == MAJORITY_THRESHOLD:
        return replace(selection, vote_config=vote_config)
    caveat = (
        f"at a threshold of {MAJORITY_THRESHOLD} and not the model's {vote_config.threshold:.3g}"
    )
    return replace(
        selection, vote_config=vote_config, description=f"{selection.description}, {caveat}"
    )


def _resolve_k_values(
    settings: TrainingSettings, defaults: Sequence[int], row_count: int
) -> list[int]:
    """Return the distinct values of `settings.k` or `defaults`, capped at `row_count`, sorted."""
    k_values = sorted({min(int(k), row_count) for k in settings.k or defaults})
    if k_values[-1] > MAX_K:
        raise TooLargeError(
            f"{format_option('k')}: expected at most {MAX_K:,}, found {max(settings.k):,}."
        )
    return k_values
