"""The scikit-learn Pipeline in the model file, and the check that it matches the served model."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer

from knnserve.inference.predictor import Predictor
from knnserve.inference.reference_samples import get_reference_texts
from knnserve.inference.state import ModelState
from knnserve.inference.voting import MAJORITY_THRESHOLD, Weighting
from knnserve.persistence.pipeline_targets import compute_pipeline_targets
from knnserve.schema.schema import Schema
from knnserve.schema.text import TextFeature
from knnserve.transforms.steps import AppendTransform
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.data.splits import sample_indices
from knnserve_training.export.input_step import build_input_step

#: Above this row count, scikit-learn's tree would be slow to build and double the file size.
_MAX_TREE_ROWS = 100_000
_CHECK_SAMPLE_SIZE = 200
_MAX_CHECKED_TEXT_LENGTH = 1_000
#: The embeddings that `Pipeline.fit` refits completely. Any other retains learned parameters.
_REFITTABLE_STEP_NAMES = ["fill", "scale"], ["fill", "one_hot", "scale"]
_REFIT_ERROR_MESSAGE = (
    "This Pipeline cannot be refitted: its embedding was learned from the training labels, so "
    "scores would be biased by data leakage. Use knnserve.KNNClassifier or knnserve.KNNRegressor, "
    "which learn the embedding in fit."
)


def to_dataframe(
    schema: Schema, values: FloatArray, texts: Mapping[str, Sequence[str | None]] | None = None
) -> pd.DataFrame:
    """Decode `values`, of shape (rows, columns), to a DataFrame with a column for each feature.

    `texts` has the strings of each text feature, which cannot be decoded from `values`.
    """
    pairs = zip(schema.features, schema.slices, strict=True)
    columns = {feature.name: feature.decode_column(values[:, span]) for feature, span in pairs}
    return pd.DataFrame({**columns, **(texts or {})})


def build_reference_frame(state: ModelState, row_indices: IntArray) -> pd.DataFrame:
    """Return the features of the reference rows at `row_indices`, as the Pipeline takes them."""
    texts = get_reference_texts(state, row_indices)
    return to_dataframe(state.definition.schema, state.reference_values[row_indices], texts)


def build_sklearn_pipeline(model: Predictor) -> Pipeline:
    """Return a fitted Pipeline equivalent to `model`, which does not depend on knnserve."""
    state = model.state
    example_frame = build_reference_frame(state, np.arange(min(5, len(state.targets))))
    steps = [("values", build_input_step(state.definition).fit(example_frame))]
    step_names = [step.name for step in state.embedding.steps]
    for step_index, step in enumerate(state.embedding.steps):
        if isinstance(step, AppendTransform):
            steps[1:] = [("space", step.to_sklearn(Pipeline(steps[1:])))]
        else:
            repeat_count = step_names[:step_index].count(step.name)
            name = f"{step.name}_{repeat_count + 1}" if repeat_count else step.name
            steps.append((name, step.to_sklearn()))
    if step_names not in _REFITTABLE_STEP_NAMES or model.schema.text_names:
        steps.insert(0, ("no_refit", _build_refit_guard(example_frame)))
    return Pipeline([*steps, ("knn", _build_final_estimator(model))])


def _build_refit_guard(example_frame: pd.DataFrame) -> FunctionTransformer:
    """Return an identity step whose `fit` raises an error that quotes `_REFIT_ERROR_MESSAGE`.

    The message is an invalid value for `check_inverse`, which only `fit` validates.
    """
    return FunctionTransformer().fit(example_frame).set_params(check_inverse=_REFIT_ERROR_MESSAGE)


def _build_final_estimator(model: Predictor) -> Any:
    """Return the fitted k-NN estimator, in a FixedThresholdClassifier if there is a threshold."""
    state = model.state
    vote_config = state.definition.vote_config
    estimator_class = KNeighborsClassifier if model.classes else KNeighborsRegressor
    knn = estimator_class(
        n_neighbors=vote_config.k,
        weights=_build_weights_parameter(vote_config.weights),
        algorithm="brute" if len(state.targets) > _MAX_TREE_ROWS else "auto",
    )
    with warnings.catch_warnings(action="ignore"):
        # The model's points are reused, because the scikit-learn steps would allocate the hidden
        # activations of all rows at once.
        knn.fit(model.get_reference_points(), compute_pipeline_targets(state))
    if model.classes:
        # The estimator is fitted on class indices, because scikit-learn rejects classes like 0.5.
        knn.classes_ = model.classes_[knn.classes_.astype(np.int64)]
    if vote_config.positive_index is None or vote_config.threshold == MAJORITY_THRESHOLD:
        return knn
    final_estimator = FixedThresholdClassifier(
        knn, threshold=vote_config.threshold, pos_label=model.classes[vote_config.positive_index]
    )
    final_estimator.estimator_ = knn
    return final_estimator


def _build_weights_parameter(weighting: Weighting) -> Any:
    """Return scikit-learn's name of `weighting`, or a picklable function of the distances."""
    if weighting in ("uniform", "distance"):
        return weighting
    steps = [FunctionTransformer(np.negative), FunctionTransformer(softmax, kw_args={"axis": 1})]
    if weighting == "squared_distance":
        # 1 / d**2 is exp(-log(d**2)). The lower bound gives exact matches all of the weight.
        clip = FunctionTransformer(np.clip, kw_args={"a_min": 1e-300, "a_max": None})
        steps = [FunctionTransformer(np.square), clip, FunctionTransformer(np.log), *steps]
    return make_pipeline(*steps).transform


def _build_synthetic_samples(state: ModelState) -> tuple[FloatArray, pd.DataFrame]:
    """Return samples that resemble the reference rows, as values and as a DataFrame."""
    schema, rng = state.definition.schema, np.random.default_rng(0)
    row_indices = sample_indices(len(state.targets), _CHECK_SAMPLE_SIZE)
    values, texts = state.reference_values[row_indices], get_reference_texts(state, row_indices)
    for feature, columns in zip(schema.features, schema.slices, strict=True):
        if isinstance(feature, TextFeature):
            # The suffix gives each text n-grams that are not in the vocabulary.
            texts[feature.name] = [
                text and f"{text[:_MAX_CHECKED_TEXT_LENGTH]} Qzx" for text in texts[feature.name]
            ]
            values[:, columns] = feature.encode_validated(texts[feature.name])
            continue
        # A reference row is its own nearest neighbour, so half the values come from other rows.
        is_replaced = rng.random(len(values)) < 0.5
        values[is_replaced, columns] = rng.permutation(values[:, columns])[is_replaced]
    return values, to_dataframe(schema, values, texts)


def check_pipeline_agreement(pipeline: Pipeline, model: Predictor) -> None:
    """Raise RuntimeError if `pipeline` and `model` disagree on a sample of synthetic rows.

    Neighbour distances are compared for every row, and predictions for rows without a near tie.
    """
    values, frame = _build_synthetic_samples(model.state)
    vote_config = model.state.definition.vote_config
    k = vote_config.k
    final_estimator = pipeline[-1]
    knn = getattr(final_estimator, "estimator_", final_estimator)
    batch = model.predict_batch(values, neighbor_count=min(k + 1, len(model.state.row_numbers)))
    points = pipeline[:-1].transform(frame)
    squared_distances = batch.distances**2
    # The rounding error of scikit-learn's brute-force search grows with the norms of the points.
    tolerance = 1e-6 * (1 + squared_distances[:, -1] + (points**2).sum(axis=1))
    distances_match = (
        np.abs(knn.kneighbors(points)[0] ** 2 - squared_distances[:, :k]).max(axis=1) <= tolerance
    )
    # A prediction may depend on rounding if neighbours k and k + 1 are nearly tied, or if weights
    # are derived from a distance near 0.
    padded_distances = np.append(squared_distances, np.full((len(values), 1), np.inf), axis=1)
    is_separated = padded_distances[:, k] - squared_distances[:, k - 1] > tolerance
    is_unambiguous = is_separated & (
        (squared_distances[:, 0] > 100 * tolerance) | (vote_config.weights == "uniform")
    )
    pipeline_predictions = final_estimator.predict(points)
    if model.classes:
        sorted_probabilities = np.sort(batch.probabilities, axis=1)
        margin = sorted_probabilities[:, -1] - sorted_probabilities[:, -2]
        if vote_config.threshold != MAJORITY_THRESHOLD:
            margin = np.abs(
                batch.probabilities[:, vote_config.positive_index] - vote_config.threshold
            )
        is_unambiguous &= (margin > 0.01) | (vote_config.weights == "uniform")
        predictions_match = pipeline_predictions == model.classes_[batch.predictions]
    else:
        targets = model.state.targets
        predictions_match = np.isclose(
            pipeline_predictions, batch.predictions, rtol=1e-9, atol=1e-4 * np.ptp(targets)
        )
    is_mismatch = ~(distances_match & (predictions_match | ~is_unambiguous))
    if is_mismatch.any():
        raise RuntimeError(
            f"the model and its Pipeline disagree on {is_mismatch.sum()} of {len(values)} samples; "
            "this is a bug in knnserve"
        )
