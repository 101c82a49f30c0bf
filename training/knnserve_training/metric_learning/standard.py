"""The standard embedding (imputation, one-hot encoding, standardisation) and its rescalings."""

from dataclasses import replace

import numpy as np
from sklearn.preprocessing import StandardScaler

from knnserve.schema.categorical import UNKNOWN_CATEGORY
from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import Impute, Linear, OneHot, Scale, Transform
from knnserve.utils.arrays import FloatArray
from knnserve_training.data.dataset import TrainingSet


def fit_standard_embedding(training_set: TrainingSet) -> Embedding:
    """Fit an embedding that imputes, one-hot encodes categories and standardises numbers."""
    fill_values = compute_fill_values(training_set)
    center, scale = compute_mean_and_scale(training_set, fill_values)
    steps: list[Transform] = [Impute(fill_values)]
    if training_set.category_counts.any():
        steps.append(OneHot(training_set.category_counts))
    feature_indices = training_set.one_hot_feature_indices
    return Embedding((*steps, Scale(center[feature_indices], 1 / scale[feature_indices])))


def compute_fill_values(training_set: TrainingSet) -> FloatArray:
    """Return each feature's imputation value: the median, or the code of the missing category."""
    missing_codes = np.where(
        training_set.has_missing_category, training_set.category_counts - 1, UNKNOWN_CATEGORY
    )
    return np.where(
        training_set.category_counts > 0, missing_codes, training_set.compute_default_values()
    )


def compute_mean_and_scale(
    training_set: TrainingSet, fill_values: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each feature's mean and standard deviation after imputation; 0, 1 if categorical."""
    is_numeric = training_set.category_counts == 0
    center, scale = np.zeros(len(is_numeric)), np.ones(len(is_numeric))
    if is_numeric.any():
        imputed = training_set.values[:, is_numeric]
        np.copyto(imputed, fill_values[is_numeric], where=np.isnan(imputed))
        with np.errstate(all="ignore"):
            scaler = StandardScaler().fit(imputed)
        center[is_numeric], scale[is_numeric] = scaler.mean_, scaler.scale_
    return center, scale


def scale_embedding(embedding: Embedding, factor: float) -> Embedding:
    """Return `embedding` with every distance multiplied by `factor`."""
    *earlier_steps, last_step = embedding.steps
    steps: tuple[Transform, ...]
    if isinstance(last_step, Linear):
        steps = (*earlier_steps, Linear(last_step.matrix * factor))
    elif isinstance(last_step, Scale):
        steps = (*earlier_steps, Scale(last_step.center, last_step.factor * factor))
    else:
        width = embedding.output_width
        steps = (*embedding.steps, Scale(np.zeros(width), np.full(width, factor)))
    return replace(embedding, steps=steps)


def build_unscaled_embedding(standard_embedding: Embedding) -> Embedding:
    """Return `standard_embedding` with numeric features in their original units."""
    *encoding_steps, scaling = standard_embedding.steps
    assert isinstance(scaling, Scale)
    return Embedding(
        (*encoding_steps, Scale(scaling.center, np.ones(standard_embedding.output_width)))
    )


def build_weighting_transform(weights: FloatArray) -> Transform:
    """Return a transform that multiplies columns by `weights` and drops those with zero weight."""
    if weights.all():
        return Scale(np.zeros(len(weights)), weights)
    nonzero_indices = np.flatnonzero(weights)
    matrix = np.zeros((len(weights), len(nonzero_indices)))
    matrix[nonzero_indices, np.arange(len(nonzero_indices))] = weights[nonzero_indices]
    return Linear(matrix)
