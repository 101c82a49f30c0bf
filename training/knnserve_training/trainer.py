"""The training procedure: validate, split, select, calibrate, test and build a model."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from sklearn.pipeline import Pipeline

from knnserve.card import Card
from knnserve.errors import TableError, format_option, format_value
from knnserve.inference.abstention import check_abstention_support
from knnserve.inference.predictor import Predictor
from knnserve.inference.state import MIN_ROWS, ModelState, UpdateHistory
from knnserve.model import Model
from knnserve.persistence.model_file import save_model
from knnserve.rows.category_remapping import remap_category_codes
from knnserve_training.building.limits import build_features, check_ranges
from knnserve_training.building.model_state import build_model_state, refit_features
from knnserve_training.building.training_record import build_training_record
from knnserve_training.calibration.abstention_card import set_abstention_entry
from knnserve_training.calibration.frequent_rows import find_frequent_rows
from knnserve_training.calibration.held_out_records import (
    append_records,
    measure_unknown_texts,
    predict_records,
)
from knnserve_training.calibration.period_variance import compute_next_period_intervals
from knnserve_training.card import TrainingRun, build_card
from knnserve_training.data.dataset import Dataset, TrainingSet
from knnserve_training.data.numeric_checks import (
    annotate_extreme_features,
    check_magnitudes,
    exclude_extreme_targets,
)
from knnserve_training.data.splits import group_dataset_rows
from knnserve_training.evaluation.baseline import compare_with_baseline
from knnserve_training.evaluation.model_evaluation import evaluate_model
from knnserve_training.evaluation.permutation_importance import compute_permutation_importances
from knnserve_training.evaluation.quality_gate import GateEvaluator, GateResult
from knnserve_training.export.sklearn_pipeline import (
    build_sklearn_pipeline,
    check_pipeline_agreement,
)
from knnserve_training.reference_set import ReferenceSet
from knnserve_training.selection.hyperparameter_search import (
    SelectionResult,
    select_hyperparameters,
)
from knnserve_training.selection.threshold import resolve_positive_index
from knnserve_training.settings import ProgressCallback, TrainingSettings, ignore_progress
from knnserve_training.tasks import limit_blas_threads, track_stage
from knnserve_training.temporal.split_strategy import split_dataset

_TEST_STAGE = "Calibrating and testing"


@dataclass(frozen=True)
class Trained:
    """A trained model and the equivalent scikit-learn Pipeline.

    `train` and `from_pipeline` return instances of this class.

    Parameters
    ----------
    model : Model
        The model, which is ready to predict.
    pipeline : sklearn.pipeline.Pipeline
        A Pipeline that makes the same predictions without knnserve.
    gate_results : sequence of GateResult, default=()
        The result of each quality gate check, with the attributes `passed` and `message`.

    Examples
    --------
    >>> import knnserve
    >>> trained = knnserve.train()
    >>> trained.card["rows"]
    {'total': 178, 'reference': 151, 'test': 27}
    >>> trained.save("wine.joblib")
    >>> knnserve.load("wine.joblib").card == trained.card
    True
    """

    model: Model
    pipeline: Pipeline
    gate_results: Sequence[GateResult] = ()

    @property
    def card(self) -> Card:
        """The model card, which describes the data, the selected model and its metrics."""
        return self.model.card

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file, for `knnserve.load` or `knnserve serve`.

        Parameters
        ----------
        path : str or path-like
            The output file. An existing file is replaced atomically.

        Raises
        ------
        ModelFileError
            If this is an update, and `path` has changed since the model was loaded from it.
        OSError
            If `path` cannot be written.
        """
        save_model(self.pipeline, self.model, path)

    def _repr_html_(self) -> str:
        return self.model._repr_html_()


@limit_blas_threads()
def train_model(
    dataset: Dataset,
    settings: TrainingSettings,
    progress: ProgressCallback = ignore_progress,
    gate_evaluator: GateEvaluator | None = None,
) -> Trained:
    """Train a model on `dataset`. The quality gate is evaluated, but not enforced."""
    return build_trained_model(*select_and_evaluate(dataset, settings, progress, gate_evaluator))


def select_and_evaluate(
    dataset: Dataset,
    settings: TrainingSettings,
    progress: ProgressCallback = ignore_progress,
    gate_evaluator: GateEvaluator | None = None,
    *,
    selector: Callable[[TrainingSet], SelectionResult] | None = None,
) -> tuple[ModelState, TrainingRun, list[GateResult]]:
    """Select and test a model, and return its state, the data for its card and the gate results.

    If `selector` is not None, it is called with the reference rows instead of the hyperparameter
    search.
    """
    dataset = exclude_extreme_targets(dataset)
    check_trainable(dataset)
    check_magnitudes(dataset)
    dataset = annotate_extreme_features(dataset)
    check_ranges(dataset, settings)
    check_abstention_support(settings.max_error, is_classifier=bool(dataset.classes))
    positive_index = resolve_positive_index(dataset.classes, dataset.labels, settings)
    if dataset.is_public:
        settings = replace(settings, search=settings.search or "quick", all_rows=False)
    settings = replace(settings, search=settings.search or "thorough")
    row_groups = group_dataset_rows(dataset)
    initial_feature_names = dataset.feature_names
    dataset, split = split_dataset(dataset, row_groups.groups, settings)
    # The split may have added date features, which changes which rows are duplicates.
    if dataset.date_components and dataset.time_column:
        row_groups = group_dataset_rows(dataset)
    elif dataset.date_components:
        row_groups = row_groups.recount_duplicates(dataset.values)
    full_set = TrainingSet.from_dataset(dataset, row_groups.groups)
    reference_set = ReferenceSet.from_dataset(
        dataset, full_set, split.reference_indices, settings.seed
    )
    test_set = full_set[split.test_indices]

    search = partial(
        select_hyperparameters,
        settings=settings,
        train_row_count=len(split.train_indices),
        validation_plan=reference_set.validation_plan,
        positive_index=positive_index,
        can_refit=settings.all_rows,
    )
    with track_stage("Fitting embeddings", progress):
        selection = (selector or search)(reference_set.training_set)
    progress(_TEST_STAGE, 0, 2)
    components, periods = reference_set.calibrate_selection(selection)
    progress(_TEST_STAGE, 1, 2)
    reference_indices = split.all_indices if settings.all_rows else split.reference_indices
    is_test_row = np.arange(len(reference_indices)) >= len(split.reference_indices)
    features, range_margin = build_features(
        dataset, full_set[reference_indices], is_test_row, settings
    )

    # The test set is used only here. To prevent leakage, the tested model's categories and ranges
    # are refitted without it.
    state = build_model_state(
        dataset, split.reference_indices, features, components, settings.tolerate
    )
    unpruned_features = state.definition.features
    state = _apply_rate_settings(refit_features(state), settings)
    predictor = Predictor(state)
    test_values = dataset.expand_values(test_set.values, unpruned_features)
    test_values = remap_category_codes(test_values, unpruned_features, state.definition.features)
    metrics = evaluate_model(predictor, test_values, test_set.targets, test_set.groups)
    baseline, beats_baseline = compare_with_baseline(predictor, test_set.targets, metrics)
    gate_results = gate_evaluator(predictor, metrics) if gate_evaluator else []
    test_records = predict_records(
        predictor, test_values, test_set, dataset.row_numbers[split.test_indices]
    )
    unknown_texts = measure_unknown_texts(state, test_values, test_set.groups)
    importances = compute_permutation_importances(predictor, test_values, test_set.targets)
    del predictor
    progress(_TEST_STAGE, 2, 2)

    if settings.all_rows:
        if dataset.time_column or selection.needs_refit:
            refit = (
                reference_set.refit_with_test_period
                if dataset.time_column
                else reference_set.refit_with_test_rows
            )
            with track_stage("Refitting on all rows", progress):
                components = refit(dataset, full_set, split, selection)
        elif find_frequent_rows(full_set).any():
            components = reference_set.calibrate_with_test_rows(dataset, full_set, split, selection)
        state = build_model_state(
            dataset, reference_indices, features, components, settings.tolerate
        )
        state = _apply_rate_settings(state, settings)
        # The test rows were held out too, and more records allow lower thresholds.
        state = append_records(state, test_records, full_set.groups[reference_indices])
    state = replace(state, calibration={**state.calibration, **unknown_texts})
    if selector is None:
        indices = np.setdiff1d(split.all_indices, reference_indices)
        held_out = (
            build_model_state(dataset, indices, features, components) if len(indices) else None
        )
        record = build_training_record(dataset, initial_feature_names, held_out)
        state = replace(state, update_history=UpdateHistory(training_record=record))
    temporal_intervals = None
    if periods:
        temporal_intervals = compute_next_period_intervals(metrics, periods, selection.vote_config)
    run = TrainingRun(
        dataset=dataset,
        settings=settings,
        row_groups=row_groups,
        split=split,
        selection=selection,
        range_margin=range_margin,
        test_metrics=metrics,
        importances=importances,
        temporal_intervals=temporal_intervals,
        baseline_metrics=baseline,
        beats_baseline=beats_baseline,
    )
    return state, run, gate_results


def _apply_rate_settings(state: ModelState, settings: TrainingSettings) -> ModelState:
    definition = replace(
        state.definition,
        max_error=None if settings.max_error is None else float(settings.max_error),
        outlier_rate=float(settings.outlier_rate or state.definition.outlier_rate),
    )
    return replace(state, definition=definition)


def build_trained_model(
    state: ModelState, run: TrainingRun, gate_results: Sequence[GateResult] = ()
) -> Trained:
    """Build the card and the verified Pipeline of the model that has `state`."""
    card = build_card(state, run)
    abstention_notes = set_abstention_entry(card, state)
    card["notes"] = abstention_notes + card["notes"]
    # An update recalibrates abstention, so it must replace these notes.
    history = replace(
        state.update_history, row_notes=run.dataset.row_notes, update_notes=tuple(abstention_notes)
    )
    model = Model(replace(state, update_history=history), card)
    return Trained(model, build_verified_pipeline(model), gate_results)


def build_verified_pipeline(model: Model) -> Pipeline:
    """Export `model` as a scikit-learn Pipeline, and check that their predictions agree."""
    pipeline = build_sklearn_pipeline(model)
    check_pipeline_agreement(pipeline, model)
    return pipeline


def check_trainable(dataset: Dataset) -> None:
    """Raise TableError if `dataset` has too few rows or a constant target."""
    row_count = len(dataset.targets)
    if row_count < MIN_ROWS:
        raise TableError(
            f"{dataset.name}: expected at least {MIN_ROWS} labelled rows, found {row_count}. "
            "Add rows."
        )
    if dataset.targets.min() == dataset.targets.max():
        value = dataset.labels[int(dataset.targets[0])] if dataset.labels else dataset.targets[0]
        raise TableError(
            f"{dataset.name}: {format_value(dataset.target_name)} is {format_value(value)} in "
            "every row; expected at least 2 distinct target values. Add rows with other values, "
            f"or choose another {format_option('target')}."
        )
