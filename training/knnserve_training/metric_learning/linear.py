"""The learned linear embeddings: weighted, whitened, discriminant, learned and blended."""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array
from sklearn.utils.extmath import randomized_svd

from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import Linear
from knnserve.utils.arrays import FloatArray
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import sample_indices
from knnserve_training.metric_learning.forest_importance import (
    MAX_FOREST_ROWS,
    compute_forest_importances,
)
from knnserve_training.metric_learning.kernels.layers import Network
from knnserve_training.metric_learning.nca import NCAObjective, select_batch_size, train_network
from knnserve_training.metric_learning.network import NetworkInputs, initialize_linear_network
from knnserve_training.metric_learning.optimizer import OptimizerConfig
from knnserve_training.metric_learning.standard import build_weighting_transform

# A wider table is first reduced to this many dimensions, to bound training and serving costs.
_MAX_DIMENSIONS = 128
_MAX_WEIGHTED_COLUMNS = 512
_INITIAL_RMS_RADIUS = 8.0
_LEARNING_RATE = 0.02
# For whitening, a regression target is discretised into this many quantile classes.
_TARGET_BIN_COUNT = 8


class LinearMetricLearner:
    """Fits linear maps to `training_set` that are applied after `standard_embedding`."""

    def __init__(self, training_set: TrainingSet, standard_embedding: Embedding) -> None:
        self._training_set = training_set
        self._standard_embedding = standard_embedding
        self._objective = NCAObjective(training_set)

    def fit_embedding(self, embedding_name: str) -> Embedding:
        """Return the standard embedding followed by the linear map named `embedding_name`."""
        fit_methods = {
            "weighted": self._fit_weighted_matrix,
            "whitened": self._fit_whitened_matrix,
            "discriminant": self._fit_discriminant,
            "learned": self._fit_learned_matrix,
            "blended": self._fit_blended_matrix,
        }
        matrix = fit_methods[embedding_name]()
        # Rescale so that distances have the same magnitude as in the standard embedding.
        matrix = matrix * (self._compute_radius(None) / self._compute_radius(matrix))
        step = (
            build_weighting_transform(matrix)
            if matrix.ndim == 1
            else Linear(self._center_categories(matrix))
        )
        return self._standard_embedding.append_steps(step)

    def _fit_weighted_matrix(self) -> FloatArray:
        """Return one weight per column, initialised from its importance and refined by NCA."""
        initial_weights = np.sqrt(self._importances)
        indices = np.sort(np.argsort(-initial_weights, kind="stable")[:_MAX_WEIGHTED_COLUMNS])
        points = self._points[:, indices] * initial_weights[indices]
        network = self._train_linear_map(points, learning_rate=0.0, seed=0)
        weights = np.zeros(len(initial_weights))
        weights[indices] = initial_weights[indices] * np.abs(network.gate)
        return weights

    def _fit_whitened_matrix(self) -> FloatArray:
        """Return a matrix that makes the within-class covariance approximately isotropic."""
        return self._compute_whitening(0.2)

    def _fit_discriminant(self) -> FloatArray:
        """Return the whitening, scaled up along the directions that separate the class means."""
        return self._scale_discriminants(self._fit_whitened_matrix(), 0.1)

    def _fit_learned_matrix(self) -> FloatArray:
        """Return a full matrix trained by NCA, initialised from the column importances."""
        return self._refine_matrix(self._basis, seed=0)

    def _fit_blended_matrix(self) -> FloatArray:
        """Return the mean of three differently initialised metrics, whose errors partly cancel."""
        from_uniform = self._refine_matrix(self._build_basis(self._importances**0.25), seed=1)
        discriminant = self._scale_discriminants(self._compute_whitening(0.1), 0.2)
        from_discriminant = self._refine_matrix(discriminant, seed=2)
        matrices = (self._fit_learned_matrix(), from_uniform, from_discriminant)
        stacked = np.hstack([matrix / self._compute_radius(matrix) for matrix in matrices])
        singular_vectors, singular_values, _ = np.linalg.svd(stacked, full_matrices=False)
        return np.asarray(singular_vectors * singular_values)[:, :_MAX_DIMENSIONS]

    @cached_property
    def _points(self) -> FloatArray:
        """The centred training rows in the standard embedding."""
        points = self._standard_embedding.transform(self._training_set.values)
        points -= points.mean(axis=0)
        return points

    @cached_property
    def _importances(self) -> FloatArray:
        indices = sample_indices(len(self._training_set), MAX_FOREST_ROWS)
        targets = self._training_set.targets[indices]
        return compute_forest_importances(
            self._points[indices], targets, self._training_set.class_count
        )

    @cached_property
    def _basis(self) -> FloatArray:
        return self._build_basis(np.sqrt(self._importances))

    @cached_property
    def _class_means(self) -> FloatArray:
        """The mean point of each row's class, with the same shape as the points."""
        labels, row_count = self._training_set.targets, len(self._training_set)
        if not self._training_set.class_count:
            ranks = np.searchsorted(np.sort(labels), labels)
            labels = np.floor(ranks * _TARGET_BIN_COUNT / row_count)
        _, codes, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
        averaging_matrix = csr_array((1 / class_sizes[codes], (codes, np.arange(row_count))))
        return np.asarray(averaging_matrix @ self._points)[codes]

    def _build_basis(self, weights: FloatArray) -> FloatArray:
        """Return a matrix that multiplies the columns by `weights` and limits the dimensions.

        If there are too many columns, half of the dimensions are the columns with the largest
        weights, and the other half are the principal components of the remaining columns.
        """
        if len(weights) <= _MAX_DIMENSIONS:
            return np.diag(weights)
        half_width = _MAX_DIMENSIONS // 2
        top_indices, other_indices = np.split(np.argsort(-weights, kind="stable"), [half_width])
        points = self._points[sample_indices(len(self._training_set), MAX_FOREST_ROWS)]
        other_columns = points[:, other_indices] * weights[other_indices]
        components = randomized_svd(other_columns, half_width, n_iter=2, random_state=0)[2]
        basis = np.zeros((len(weights), half_width + len(components)))
        basis[top_indices, np.arange(half_width)] = 1
        basis[other_indices, half_width:] = components.T
        return weights[:, None] * basis

    def _compute_whitening(self, shrinkage: float) -> FloatArray:
        """Return the matrix that whitens the within-class covariance, after `shrinkage`."""
        residuals = (self._points - self._class_means) @ self._basis
        eigenvalues, eigenvectors = np.linalg.eigh(residuals.T @ residuals / len(residuals))
        variances = (1 - shrinkage) * eigenvalues + shrinkage * eigenvalues.mean() + 1e-9
        return np.asarray(self._basis @ eigenvectors / np.sqrt(variances))

    def _scale_discriminants(self, whitening: FloatArray, regularization: float) -> FloatArray:
        """Scale each discriminant direction of `whitening` by its between-class deviation."""
        class_means = self._class_means @ whitening
        eigenvalues, eigenvectors = np.linalg.eigh(class_means.T @ class_means)
        scales = np.sqrt(eigenvalues / (eigenvalues[-1] + 1e-9) + regularization)
        return np.asarray(whitening @ eigenvectors * scales)

    def _refine_matrix(self, initial_matrix: FloatArray, seed: int) -> FloatArray:
        network = self._train_linear_map(self._points @ initial_matrix, _LEARNING_RATE, seed)
        refinement = network.gate[:, None] * network.skip[:, : len(network.gate)]
        return np.asarray(initial_matrix @ refinement, np.float64)

    def _train_linear_map(self, points: FloatArray, learning_rate: float, seed: int) -> Network:
        """Train a linear map of `points` by NCA, starting from the identity."""
        inputs = NetworkInputs.from_matrix(
            points * (_INITIAL_RMS_RADIUS / _compute_rms_radius(points))
        )
        network = initialize_linear_network(np.eye(points.shape[1]))
        config = OptimizerConfig(learning_rate=learning_rate)
        return train_network(
            self._objective,
            network,
            inputs,
            config,
            batch_size=select_batch_size(len(points)),
            seed=seed,
        )

    def _center_categories(self, matrix: FloatArray) -> FloatArray:
        """Shift `matrix` so that an unknown category maps to the mean of its feature's categories.

        Distances between samples with known categories do not change.
        """
        feature_indices = self._training_set.one_hot_feature_indices
        frequencies = self._standard_embedding.transform(self._training_set.values).mean(axis=0)
        frequencies *= self._training_set.category_counts[feature_indices] > 0
        column_indices = np.arange(len(feature_indices))
        feature_means = csr_array((frequencies, (feature_indices, column_indices))) @ matrix
        return np.asarray(matrix - feature_means[feature_indices])

    def _compute_radius(self, matrix: FloatArray | None) -> float:
        """Return the RMS radius of the points after `matrix`: 2-D, 1-D (diagonal) or None."""
        points = self._points[:MAX_FOREST_ROWS]
        if matrix is not None:
            points = points * matrix if matrix.ndim == 1 else points @ matrix
        return _compute_rms_radius(points)


def _compute_rms_radius(points: FloatArray) -> float:
    """Return the root mean square distance of `points` from their mean, or 1 if it is zero."""
    return float(np.sqrt(points.var(axis=0).sum())) or 1.0
