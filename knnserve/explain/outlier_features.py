"""Attribution of an outlier score to features. The result has no value of a reference row."""

import numpy as np

from knnserve.explain.background import compute_representative_sample
from knnserve.inference.kernel import OUTLIER_RATE
from knnserve.inference.predictor import Predictor
from knnserve.inference.residuals import apply_residual_scores, compute_residuals
from knnserve.utils.arrays import FloatArray, IntArray

COMPARISON_NEIGHBOR_COUNT = 5
MAX_OUTLIER_FEATURES = 5
#: The greedy search stops once the sample's novelty is below this value.
_INLIER_NOVELTY_THRESHOLD = 0.9
#: A feature is reported only if it reduces the mean neighbour distance by more than this fraction
#: of the first feature's reduction.
_MIN_RELATIVE_GAIN = 0.2
#: A feature is reported only if its residual is at least this fraction of the largest.
_MIN_RELATIVE_RESIDUAL = 0.5


def find_outlier_features(
    model: Predictor, sample: FloatArray, neighbor_indices: IntArray, distances: FloatArray
) -> list[int]:
    """Return the indices of the features that make `sample` an outlier, largest effect first.

    The features that explain its neighbour distance come first, followed by those whose residuals
    are still too large without them. `neighbor_indices` and `distances` describe at least its K
    nearest rows.
    """
    state = model.state
    vote_parameters = state.definition.vote_config.to_parameters(len(model.classes))
    distance_score = distances[: vote_parameters.outlier_neighbor_count].mean()
    residual_score = _compute_residual_score(model, sample, neighbor_indices)
    # A higher `outlier_rate` flags samples whose scores are both below the default threshold.
    threshold = min(
        state.outlier_scores[int((1 - OUTLIER_RATE) * len(state.outlier_scores))],
        max(distance_score, residual_score),
    )
    feature_indices: list[int] = []
    if distance_score >= threshold:
        comparison_indices = neighbor_indices[:COMPARISON_NEIGHBOR_COUNT]
        feature_indices = _find_distant_features(model, sample, comparison_indices)
    is_reported = np.isin(np.arange(len(model.schema.names)), feature_indices)
    sample = np.where(model.schema.expand_to_columns(is_reported), np.nan, sample)
    residual_score = _compute_residual_score(model, sample, neighbor_indices)
    if residual_score > 0 and residual_score >= threshold:
        feature_indices += _find_inconsistent_features(model, sample)
    return feature_indices[:MAX_OUTLIER_FEATURES]


def _compute_residual_score(
    model: Predictor, sample: FloatArray, neighbor_indices: IntArray
) -> float:
    scores = np.zeros(1)
    apply_residual_scores(
        model.state.residual_model,
        sample[None],
        model.state.reference_values[neighbor_indices],
        np.arange(len(neighbor_indices))[None],
        model.k,
        scores,
    )
    return float(scores[0])


def _find_inconsistent_features(model: Predictor, sample: FloatArray) -> list[int]:
    """Return the indices of the features with the largest residuals, in descending order."""
    residual_model = model.state.residual_model
    column_residuals = np.zeros(len(sample))
    np.maximum.at(
        column_residuals, residual_model.column_indices, compute_residuals(residual_model, sample)
    )
    residuals = model.schema.reduce_to_features(column_residuals)
    order = np.argsort(-residuals, kind="stable")
    min_residual = _MIN_RELATIVE_RESIDUAL * residuals.max()
    return [index for index in order.tolist() if residuals[index] >= min_residual]


def _find_distant_features(
    model: Predictor, sample: FloatArray, neighbor_indices: IntArray
) -> list[int]:
    """Return the indices of the features that separate `sample` from its neighbours.

    This is a greedy search. Each step replaces one feature by its typical value in the rows
    `neighbor_indices`, choosing the feature that most reduces the mean neighbour distance.
    """
    typical_values = compute_representative_sample(
        model.state.reference_values[neighbor_indices], model.schema.category_counts
    )
    feature_count = len(model.schema.names)
    # Candidate i replaces feature i. The last candidate is the unchanged sample.
    replacement_mask = model.schema.expand_to_columns(
        np.eye(feature_count + 1, feature_count, dtype=np.bool_)
    )
    feature_indices: list[int] = []
    min_gain = 0.0
    while len(feature_indices) < MAX_OUTLIER_FEATURES:
        candidates = np.where(replacement_mask, typical_values, sample)
        batch = model.predict_batch(candidates, neighbor_count=len(neighbor_indices))
        distances = batch.distances.mean(axis=1)
        best_index = int(distances.argmin())
        gain = distances[-1] - distances[best_index]
        if gain <= min_gain or batch.novelty[-1] < _INLIER_NOVELTY_THRESHOLD:
            break
        feature_indices.append(best_index)
        sample = candidates[best_index]
        min_gain = min_gain or gain * _MIN_RELATIVE_GAIN
    return feature_indices
