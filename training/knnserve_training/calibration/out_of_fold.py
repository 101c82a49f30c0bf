"""Calibration of outlier scores and conformal prediction from out-of-fold neighbours.

Each held-out row is scored with its group left out. Its outlier score is then rescaled from its
fold to the final model, which has another embedding and more reference rows.
"""

import numpy as np

from knnserve.inference.conformal import (
    DEFAULT_SCORE_NEIGHBOR_COUNT,
    MAX_SCORE_NEIGHBOR_COUNT,
    MIN_POOLED_CLASS_COUNT,
    CalibrationArrays,
    fit_calibration,
)
from knnserve.inference.kernel import OUTLIER_RATE
from knnserve.inference.voting import VoteParameters, compute_vote_from_neighbors
from knnserve.search.index import NeighborIndex
from knnserve.transforms.embedding import Embedding
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.building.model_state import FittedComponents
from knnserve_training.calibration.frequent_rows import find_frequent_rows, predict_leave_one_out
from knnserve_training.calibration.held_out_records import (
    build_held_out_records,
    compute_novelty,
    get_records_key,
)
from knnserve_training.calibration.residual_model import NumericColumns, calibrate_residual_model
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import sample_indices
from knnserve_training.metric_learning.coded_embedding import CodedEmbedding
from knnserve_training.metric_learning.registry import is_fold_independent
from knnserve_training.selection.cross_validation import (
    Neighbors,
    build_k_fold_plan,
    find_out_of_fold_neighbors,
)
from knnserve_training.selection.hyperparameter_search import SelectionResult

_MAX_CALIBRATION_ROWS = 10_000
_MAX_ROWS_PER_CLASS = 500
_MAX_WIDE_SCORE_NEIGHBOR_COUNT, _MAX_NEIGHBOR_ELEMENTS = 1024, 5_000_000
#: A value is extreme if it accounts for more than this fraction of its column's variance.
_EXTREME_VARIANCE_FRACTION = 0.2
#: The sample sizes for estimating the scale of outlier scores.
_MAX_TRAIN_ROWS = 3000
_MAX_QUERY_ROWS = 1000
#: The size of the upper tail of outlier scores, as a fraction and as a minimum row count.
_TAIL_FRACTION = 0.1
_MIN_TAIL_SIZE = 20


def compute_outlier_score_scales(reference: TrainingSet, selection: SelectionResult) -> FloatArray:
    """Return the factor from each row's out-of-fold outlier score to the final model's scale.

    It corrects for the fold's different embedding and its smaller number of reference rows.
    """
    vote_parameters = selection.vote_config.to_parameters(reference.class_count)
    plan = selection.validation_plan
    scales = np.ones(len(reference))
    for fold, embedding in zip(plan.folds, selection.fold_embeddings, strict=True):
        train_rows = reference[
            fold.train_indices[sample_indices(len(fold.train_indices), _MAX_TRAIN_ROWS)]
        ]
        if plan.is_temporal or not is_fold_independent(selection.best_candidate.space, reference):
            scales[fold.validation_indices] *= estimate_embedding_scale(
                embedding, selection.embedding, train_rows, vote_parameters
            )
        reference_fraction = len(fold.train_indices) / len(reference)
        # In a time series split, distances reflect drift, which additional rows do not reduce.
        if not plan.is_temporal and reference_fraction < 1:
            query_sample = sample_indices(len(fold.validation_indices), _MAX_QUERY_ROWS)
            queries = reference[fold.validation_indices[query_sample]]
            subset_size = max(
                round(reference_fraction * len(train_rows)), vote_parameters.outlier_neighbor_count
            )
            subset = train_rows[sample_indices(len(train_rows), subset_size)]
            points, groups = embedding.transform(queries.values), queries.groups
            scales[fold.validation_indices] *= _compute_tail_ratio(
                _compute_outlier_scores(embedding, train_rows, points, groups, vote_parameters),
                _compute_outlier_scores(embedding, subset, points, groups, vote_parameters),
            )
    return scales


def estimate_embedding_scale(
    embedding: Embedding,
    final_embedding: Embedding,
    train_rows: TrainingSet,
    vote_parameters: VoteParameters,
) -> float:
    """Return the ratio of outlier scores in `final_embedding` to those in `embedding`.

    No real row is new to both embeddings, so there are two estimates. Crossovers of two rows are
    new, but break the correlations between features. `train_rows` keep them, but each embedding
    has overfitted those rows. The larger ratio is used, because it flags fewer samples. An
    embedding of texts or vectors memorises its rows, so only crossovers are used for it.
    """

    def compute_ratio(queries: TrainingSet, donors: TrainingSet) -> float:
        final_scores, scores = (
            _compute_outlier_scores(
                fitted,
                train_rows,
                fitted.transform_mixtures(queries.values, donors.values)
                if isinstance(fitted, CodedEmbedding)
                else fitted.transform(queries.values),
                queries.groups,
                vote_parameters,
            )
            for fitted in (final_embedding, embedding)
        )
        return _compute_tail_ratio(final_scores, scores)

    crossover_ratio = compute_ratio(*_cross_over_rows(train_rows))
    if isinstance(embedding, CodedEmbedding):
        return crossover_ratio
    sample = train_rows[sample_indices(len(train_rows), _MAX_QUERY_ROWS)]
    return max(crossover_ratio, compute_ratio(sample, sample))


def _cross_over_rows(rows: TrainingSet) -> tuple[TrainingSet, TrainingSet]:
    """Return random `rows` with half of their scalar values from other rows, and those donors."""
    rng = np.random.default_rng(0)
    query_indices, donor_indices = rng.integers(len(rows), size=(2, _MAX_QUERY_ROWS))
    queries, donors = rows[query_indices], rows[donor_indices]
    is_swapped = rng.random(queries.values.shape) < 0.5
    is_swapped[:, list(rows.wide_columns)] = False
    np.copyto(queries.values, donors.values, where=is_swapped)
    return queries, donors


def _compute_outlier_scores(
    embedding: Embedding,
    train_rows: TrainingSet,
    query_points: FloatArray,
    query_groups: IntArray,
    vote_parameters: VoteParameters,
) -> FloatArray:
    """Return each query's mean neighbour distance in `train_rows`, excluding the query's group."""
    index = NeighborIndex(embedding.transform(train_rows.values), train_rows.groups)
    neighbors = index.search_neighbors(
        query_points, vote_parameters.outlier_neighbor_count, excluded_groups=query_groups
    )
    return compute_vote_from_neighbors(*neighbors, train_rows.targets, vote_parameters)[3]


def _compute_tail_ratio(numerator: FloatArray, denominator: FloatArray) -> float:
    """Return the ratio of the upper tails of two arrays of outlier scores for the same rows.

    The outlier threshold lies in the tail, where additional reference rows reduce the scores least.
    """
    is_finite = np.isfinite(numerator + denominator)
    tail_size = max(round(_TAIL_FRACTION * is_finite.sum()), _MIN_TAIL_SIZE)
    numerator_sum = np.sort(numerator[is_finite])[-tail_size:].sum()
    denominator_sum = np.sort(denominator[is_finite])[-tail_size:].sum()
    return float(numerator_sum / denominator_sum) if numerator_sum and denominator_sum else 1.0


def calibrate_out_of_fold(
    reference: TrainingSet, numeric_columns: NumericColumns, selection: SelectionResult
) -> FittedComponents:
    """Return the selected components, calibrated on the held-out rows of `reference`.

    A learned embedding draws its training rows together, so only held-out rows have the outlier and
    conformity scores that new rows will have.
    """
    plan, vote_config = selection.validation_plan, selection.vote_config
    targets, class_count = reference.targets, reference.class_count
    validation_indices = plan.validation_indices
    uniform_indices = validation_indices[
        sample_indices(len(validation_indices), _MAX_CALIBRATION_ROWS)
    ]
    stratified_indices = validation_indices[
        _sample_per_class(targets[validation_indices], class_count)
    ]
    query_indices = np.union1d(uniform_indices, stratified_indices)
    score_neighbor_count = _compute_score_neighbor_count(reference, len(query_indices))
    neighbor_count = min(max(vote_config.k, score_neighbor_count), len(reference))

    query_values = None
    # All other embeddings were scaled with statistics that include the held-out rows.
    if selection.best_candidate.space not in ("unscaled", "neural") and not plan.is_temporal:
        query_values = _compute_leave_one_out_values(reference, query_indices)
    neighbors = find_out_of_fold_neighbors(
        reference,
        plan.folds,
        selection.fold_embeddings,
        query_indices,
        neighbor_count,
        query_values=query_values,
    )
    predictions, probabilities, _, outlier_scores = compute_vote_from_neighbors(
        *neighbors, targets, vote_config.to_parameters(class_count)
    )
    calibration = _fit_conformal_calibration(
        reference, selection, query_indices, neighbors, predictions
    )
    outlier_scores *= compute_outlier_score_scales(reference, selection)[query_indices]
    # The stratified rows are omitted, because they would bias the outlier scores and error rates.
    is_uniform = np.isin(query_indices, uniform_indices)
    # The plan of an embedding that needs no folds does not hold out any row from fitting.
    residual_plan = (
        plan if plan.is_temporal else build_k_fold_plan(reference, 0, use_all_folds=True)
    )
    residual_model, outlier_scores = calibrate_residual_model(
        numeric_columns,
        residual_plan.folds,
        query_indices,
        neighbors.indices[:, : vote_config.k],
        outlier_scores,
        is_uniform,
    )
    sorted_scores = np.sort(outlier_scores[is_uniform])
    # The caller replaces the row indices with row numbers.
    calibration[get_records_key(class_count)] = build_held_out_records(
        row_numbers=query_indices,
        group_ids=reference.groups[query_indices],
        y_true=targets[query_indices],
        predictions=predictions,
        probabilities=probabilities,
        novelty=compute_novelty(outlier_scores, sorted_scores),
    )[is_uniform]
    return FittedComponents(
        selection.embedding, vote_config, sorted_scores, calibration, residual_model
    )


def _fit_conformal_calibration(
    reference: TrainingSet,
    selection: SelectionResult,
    query_indices: IntArray,
    neighbors: Neighbors,
    predictions: FloatArray,
) -> CalibrationArrays:
    """Fit on the out-of-fold `neighbors` and `predictions`, except for those of frequent rows."""
    plan = selection.validation_plan
    indices, distances = neighbors.indices.copy(), neighbors.distances.copy()
    predictions = predictions.copy()
    reference_fractions = np.ones(len(query_indices))
    if not plan.is_temporal:
        is_frequent = find_frequent_rows(reference)[query_indices]
        reference_fractions[~is_frequent] = len(plan.folds[0].train_indices) / len(reference)
        if is_frequent.any():
            indices[is_frequent], distances[is_frequent], predictions[is_frequent] = (
                predict_leave_one_out(
                    reference, selection, query_indices[is_frequent], indices.shape[1]
                )
            )
    return fit_calibration(
        indices,
        distances,
        predictions,
        reference.targets[query_indices],
        reference.targets,
        reference.class_count,
        k=selection.vote_config.k,
        reference_fraction=reference_fractions,
    )


def _compute_score_neighbor_count(reference: TrainingSet, query_count: int) -> int:
    """Return the most neighbours that a conformity score may use.

    An embedding of text or vectors gathers each class into a cluster. A set at a high coverage has
    every class unless the neighbours reach the clusters of all the plausible ones.
    """
    if not reference.class_count:
        return DEFAULT_SCORE_NEIGHBOR_COUNT
    if not reference.wide_columns or reference.class_count < MIN_POOLED_CLASS_COUNT:
        return MAX_SCORE_NEIGHBOR_COUNT
    affordable_count = max(_MAX_NEIGHBOR_ELEMENTS // query_count, MAX_SCORE_NEIGHBOR_COUNT)
    return min(_MAX_WIDE_SCORE_NEIGHBOR_COUNT, affordable_count)


def _compute_leave_one_out_values(reference: TrainingSet, query_indices: IntArray) -> FloatArray:
    """Return the values at `query_indices`, with extremes rescaled to leave-one-out z-scores.

    An extreme training value inflates its column's standard deviation, which shrinks its z-score. A
    new value does not, so without this correction skewed columns would produce too many outliers.
    """
    values = reference.values[query_indices]
    numeric_indices = np.flatnonzero(reference.category_counts == 0)
    if len(reference) + 1 >= 1 / OUTLIER_RATE:
        numeric_values = reference.values[:, numeric_indices]
        offsets = values[:, numeric_indices] - np.nanmean(numeric_values, axis=0)
        variances = np.nanvar(numeric_values, axis=0)
        variance_fractions = offsets**2 / (np.where(variances > 0, variances, 1) * len(reference))
        factors = np.where(
            variance_fractions > _EXTREME_VARIANCE_FRACTION,
            (1 - variance_fractions.clip(0, 0.9)) ** -0.5,
            1,
        )
        values[:, numeric_indices] += offsets * (factors - 1)
    return values


def _sample_per_class(targets: FloatArray, class_count: int) -> IntArray:
    """Return a stratified sample of indices, since a uniform one has few rows of a rare class."""
    if not class_count:
        return np.empty(0, np.int64)
    order = np.lexsort((np.random.default_rng(0).random(len(targets)), targets))
    sorted_targets = targets[order]
    rank_in_class = np.arange(len(order)) - np.searchsorted(sorted_targets, sorted_targets)
    max_row_count = min(_MAX_ROWS_PER_CLASS, max(50, 5 * _MAX_CALIBRATION_ROWS // class_count))
    return np.asarray(order[rank_in_class < max_row_count])
