"""Explanations of predictions: Shapley values, outlier features and the contrast neighbour.

The methods are model-agnostic, so they work with every embedding and voting rule.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from knnserve.errors import KnnserveError, format_suggestion, format_value
from knnserve.explain import shapley, token_contributions
from knnserve.explain.background import compute_max_cluster_count
from knnserve.explain.contributions import compute_contributions
from knnserve.explain.outlier_features import (
    COMPARISON_NEIGHBOR_COUNT,
    MAX_OUTLIER_FEATURES,
    find_outlier_features,
)
from knnserve.explain.token_contributions import TokenContribution, compute_token_contributions
from knnserve.filtering.filtered_search import (
    FilteredNeighbors,
    group_indices_by_key,
    search_sample_groups,
)
from knnserve.inference.prediction import PredictionBatch
from knnserve.inference.predictor import Predictor
from knnserve.inference.subset_cache import RangeCondition
from knnserve.schema.category_encoder import Scalar
from knnserve.utils.arrays import FloatArray, ensure_c_contiguous
from knnserve.utils.parallel import run_parallel_tasks
from knnserve.validation.raw_texts import RawTexts


class Contrast(TypedDict):
    """The nearest reference row whose class differs from the predicted class."""

    row: int
    label: str
    distance: float
    weight: float


class Explanation(TypedDict):
    """One sample's explanation, with the same keys as an /explain response."""

    prediction: Scalar
    base: float
    contributions: dict[str, float]
    token_contributions: NotRequired[dict[str, list[TokenContribution]]]
    unusual: list[str]
    contrast: NotRequired[Contrast | None]


class ExplanationBatch(NamedTuple):
    """The explanations of a batch of samples, as arrays."""

    #: Shape (samples,): class indices, or regression values.
    predictions: NDArray[Any]
    #: Shape (samples,): the background's mean probability of the explained class, or mean value.
    base_values: FloatArray
    #: Shape (samples, features): the Shapley values.
    contributions: FloatArray
    #: For each sample, the tokens of each text feature by its name.
    token_contributions: list[dict[str, list[TokenContribution]]]
    #: For each sample, the features that make it an outlier, largest effect first.
    outlier_feature_indices: list[list[int]]
    #: The nearest row whose class is not the predicted class. Only padding for regression.
    contrast_neighbors: FilteredNeighbors


def find_class_index(model: Predictor, label: Scalar) -> int:
    """Return the index of the class with the label or value `label`, or raise KnnserveError."""
    if isinstance(label, str) and label in model.labels:
        return model.labels.index(label)
    if label in model.classes:
        return model.classes.index(label)
    if not model.classes:
        raise KnnserveError(f"expected no label for regression, found {format_value(label)}")
    raise KnnserveError(
        f"expected a class label such as {format_value(model.labels[0])}, found "
        f"{format_value(label)}{format_suggestion(str(label), model.labels)}"
    )


def explain_batch(
    model: Predictor,
    values: FloatArray,
    check_cancelled: Callable[[], None] = lambda: None,
    *,
    texts: RawTexts,
    outlier_rate: float | None = None,
    label: Scalar | None = None,
) -> ExplanationBatch:
    """Explain the prediction for each row of `values`, shape (samples, features).

    `check_cancelled` is called between steps, from any thread, and may raise to cancel the work.
    `texts` has the samples' strings for each text feature. `outlier_rate` overrides the model's.
    `label` selects the class whose probability is explained, instead of the predicted one.
    """
    values = ensure_c_contiguous(values, np.float64)
    neighbor_count = min(max(model.k, COMPARISON_NEIGHBOR_COUNT), model.row_count)
    batch = model.predict_batch(values, neighbor_count=neighbor_count, outlier_rate=outlier_rate)
    output_indices = batch.predictions if model.classes else np.zeros(len(values), np.int64)
    if label is not None:
        output_indices = np.full(len(values), find_class_index(model, label))
    base_values = np.empty(len(values))
    contributions = np.empty((len(values), len(model.schema.names)))
    tokens: list[dict[str, list[TokenContribution]]] = [{} for _ in values]

    def explain_sample(sample_index: int) -> None:
        sample, output_index = values[sample_index], int(output_indices[sample_index])
        base_values[sample_index], contributions[sample_index] = compute_contributions(
            model, sample, output_index, check_cancelled
        )
        for name in model.schema.text_names:
            feature_index, text = model.schema.names.index(name), texts[name][sample_index]
            contribution = contributions[sample_index, feature_index]
            tokens[sample_index][name] = compute_token_contributions(
                model, sample, output_index, feature_index, text, contribution, check_cancelled
            )

    run_parallel_tasks(
        explain_sample,
        range(len(values)),
        cost_per_task=estimate_evaluation_count(model) * model.cost_per_sample,
    )
    outlier_feature_indices: list[list[int]] = [[] for _ in values]
    # With fewer than 99 reference rows the outlier flag is never set, but novelty can still be 1.
    for sample_index in np.flatnonzero(batch.outlier | (batch.novelty == 1)).tolist():
        outlier_feature_indices[sample_index] = find_outlier_features(
            model,
            values[sample_index],
            batch.neighbors[sample_index],
            batch.distances[sample_index],
        )
    contrast = _find_contrast_neighbors(model, values, batch)
    return ExplanationBatch(
        batch.predictions, base_values, contributions, tokens, outlier_feature_indices, contrast
    )


def serialize_explanations(model: Predictor, batch: ExplanationBatch) -> list[Explanation]:
    """Convert `batch` to one dict per sample, with feature names and class labels."""
    names = model.schema.names
    explanations = []
    for sample_index, prediction in enumerate(batch.predictions.tolist()):
        explanation = Explanation(
            prediction=model.classes[prediction] if model.classes else prediction,
            base=float(batch.base_values[sample_index]),
            contributions=dict(zip(names, batch.contributions[sample_index].tolist(), strict=True)),
            unusual=[names[index] for index in batch.outlier_feature_indices[sample_index]],
        )
        if model.schema.text_names:
            explanation["token_contributions"] = batch.token_contributions[sample_index]
        if model.classes:
            explanation["contrast"] = _serialize_contrast(
                model, batch.contrast_neighbors, sample_index
            )
        explanations.append(explanation)
    return explanations


def _serialize_contrast(
    model: Predictor, contrast: FilteredNeighbors, sample_index: int
) -> Contrast | None:
    row_index = contrast.neighbors[sample_index, 0]
    if row_index < 0:
        return None
    return Contrast(
        row=int(model.state.row_numbers[row_index]),
        label=model.labels[int(model.state.targets[row_index])],
        distance=float(contrast.distances[sample_index, 0]),
        weight=float(contrast.weights[sample_index, 0]),
    )


def estimate_evaluation_count(model: Predictor) -> int:
    """Return an upper bound on the synthetic samples that are predicted to explain one sample."""
    feature_count = len(model.schema.names)
    return (
        compute_max_cluster_count(model.state) * shapley.compute_coalition_budget(feature_count)
        + MAX_OUTLIER_FEATURES * feature_count
        + token_contributions.MAX_COALITION_COUNT * len(model.schema.text_names)
    )


def _find_contrast_neighbors(
    model: Predictor, values: FloatArray, batch: PredictionBatch
) -> FilteredNeighbors:
    """Return each sample's nearest row whose class differs from the predicted class.

    Only the samples that have no such row in `batch.neighbors` need a filtered search.
    """
    if not model.classes:
        return FilteredNeighbors.create_empty(len(values), 1)
    is_other_class = model.state.targets[batch.neighbors] != batch.predictions[:, None]
    has_contrast = is_other_class.any(axis=1)

    search_indices = np.flatnonzero(~has_contrast)
    target_column = model.filter_columns[model.target.name]
    predicted_classes = batch.predictions[search_indices, None].astype(np.float64)
    groups = []
    for (code,), group_indices in group_indices_by_key(predicted_classes):
        condition = RangeCondition(target_column.sorted_index, code, code, is_negated=True)
        groups.append((search_indices[group_indices], (condition,)))
    contrast = search_sample_groups(model, values, groups, neighbor_count=1)

    sample_indices = np.flatnonzero(has_contrast)
    ranks = is_other_class[sample_indices].argmax(axis=1)
    contrast.neighbors[sample_indices, 0] = batch.neighbors[sample_indices, ranks]
    contrast.distances[sample_indices, 0] = batch.distances[sample_indices, ranks]
    contrast.weights[sample_indices, 0] = batch.weights[sample_indices, ranks]
    return contrast
