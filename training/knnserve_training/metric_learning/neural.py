"""The neural embedding: the concatenated outputs of several small networks, reduced by PCA."""

from dataclasses import dataclass, replace

import numpy as np
from sklearn.utils.extmath import randomized_svd

from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import Linear, Relu
from knnserve.utils.arrays import Float32Array, FloatArray, IntArray
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import sample_indices
from knnserve_training.metric_learning.input_encoding import InputEncoder, compute_normal_scores
from knnserve_training.metric_learning.kernels.layers import Network
from knnserve_training.metric_learning.nca import NCAObjective, select_batch_size, train_network
from knnserve_training.metric_learning.network import (
    compute_points,
    initialize_linear_network,
    initialize_random_network,
)
from knnserve_training.metric_learning.optimizer import OptimizerConfig
from knnserve_training.metric_learning.preprocessing import PreprocessedFeatures
from knnserve_training.tasks import map_tasks


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """The hyperparameters of one network in the ensemble.

    No configuration suits every dataset, and the errors of different ones partly cancel.
    """

    #: Inputs are scaled by their feature's importance raised to this exponent.
    importance_exponent: float
    #: The weight of the piecewise linear inputs, which capture non-linearities but can overfit.
    piecewise_weight: float
    optimizer_config: OptimizerConfig
    #: Interpolates a numeric feature's scalar input between its value (0) and normal score (1).
    rank_weight: float = 0.7
    #: The scale of the points at initialisation.
    initial_scale: float = 1.3
    #: Add a regression target's normal score to its clipped value, so outliers do not dominate.
    use_target_ranks: bool = False


NETWORK_CONFIGS = (
    NetworkConfig(
        importance_exponent=0.15,
        piecewise_weight=0.0,
        rank_weight=0.0,
        initial_scale=3.5,
        optimizer_config=OptimizerConfig(learning_rate=0.012, weight_decay=0.2),
    ),
    NetworkConfig(
        importance_exponent=0.5,
        piecewise_weight=1.2,
        optimizer_config=OptimizerConfig(learning_rate=0.012, weight_decay=0.1),
    ),
    NetworkConfig(
        importance_exponent=0.3,
        piecewise_weight=0.7,
        optimizer_config=OptimizerConfig(learning_rate=0.015, weight_decay=0.5, dropout_rate=0.2),
    ),
    NetworkConfig(
        importance_exponent=0.4,
        piecewise_weight=0.3,
        optimizer_config=OptimizerConfig(learning_rate=0.015, weight_decay=0.7, dropout_rate=0.25),
        use_target_ranks=True,
    ),
)

_HIDDEN_UNIT_COUNT = 64
# A larger training set overfits less, so it gets twice the hidden units, and its inputs are
# scaled less by their importance.
_LARGE_NETWORK_ROW_COUNT = 30_000
# Above these row counts, weight decay and dropout fall with the square root of the row count.
_MAX_REGULARIZED_CLASSIFICATION_ROWS, _MAX_REGULARIZED_REGRESSION_ROWS = 30_000, 2000
# A classifier's learning rate rises by this factor between these row counts.
_CLASSIFICATION_RATE_FACTOR, _CLASSIFICATION_RATE_ROW_BOUNDS = 1.8, (300, 1000)
# The ridge loss stabilises training on a small table, but prevents a network from learning small
# effects from a large one. Its weight falls to 0 between these row counts. The change is gradual,
# so that a fold's embedding resembles the final one.
_RIDGE_ROW_BOUNDS = 6000, 20_000
# Up to this row count, the final embedding has two networks of each configuration.
_MAX_DOUBLE_ENSEMBLE_ROWS = 10_000
_MEMBER_DIMENSIONS = _MAX_DIMENSIONS = 32
# Above this row count the points dominate model size and search time, so they get fewer dimensions.
_REDUCED_DIMENSIONS_ROW_COUNT, _REDUCED_MAX_DIMENSIONS = 200_000, 24
_EXPLAINED_VARIANCE_RATIO = 0.995
# The RMS radius of the points of all trained networks together, and of the PCA member's points.
_ENSEMBLE_RADIUS = 8.0
_PCA_CLASSIFICATION_RADIUS, _PCA_REGRESSION_RADIUS = 3.5, 1.0
_PCA_IMPORTANCE_EXPONENT = 0.4
_EXTRAPOLATION_SLOPE = 1.0
_MAX_PCA_ROWS = 3000


@dataclass(frozen=True)
class _Member:
    """One network of the ensemble, with its input encoder."""

    input_encoder: InputEncoder
    network: Network
    #: The factor by which the network's outputs are multiplied.
    weight: float

    def compute_points(self, row_indices: IntArray) -> FloatArray:
        """Return the weighted outputs for the training rows at `row_indices`."""
        points = compute_points(self.network, self.input_encoder.inputs, row_indices)
        return points.astype(np.float64) * self.weight

    def compute_lookup_blocks(self, matrix: Float32Array | FloatArray) -> list[FloatArray]:
        """Return the lookup blocks of the gated inputs times `matrix`."""
        gate = self.network.gate.astype(np.float64)
        return self.input_encoder.compute_lookup_blocks(gate[:, None] * matrix)


def fit_neural_embedding(training_set: TrainingSet, *, for_validation: bool = False) -> Embedding:
    """Train an ensemble of networks on `training_set`, and merge them into one embedding.

    With `for_validation`, the result only estimates metrics, so training is cheaper.
    """
    is_double = not for_validation and len(training_set) <= _MAX_DOUBLE_ENSEMBLE_ROWS
    network_count = len(NETWORK_CONFIGS) * (2 if is_double else 1)
    batch_size = select_batch_size(len(training_set), for_validation=for_validation)
    features = PreprocessedFeatures.from_training_set(training_set)
    pca_indices = sample_indices(len(training_set), _MAX_PCA_ROWS)
    exponent_factor = min(1.0, _LARGE_NETWORK_ROW_COUNT / len(training_set)) ** 0.5
    encoders = [
        InputEncoder(
            features,
            importance_exponent=config.importance_exponent * exponent_factor,
            piecewise_weight=config.piecewise_weight,
            rank_weight=config.rank_weight,
        )
        for config in NETWORK_CONFIGS
    ]

    def train_member(member_index: int) -> _Member:
        config_index = member_index % len(NETWORK_CONFIGS)
        encoder = encoders[config_index]
        network = _fit_network(
            NETWORK_CONFIGS[config_index],
            encoder,
            training_set,
            batch_size=batch_size,
            seed=member_index,
        )
        return _build_member(encoder, network, pca_indices, _ENSEMBLE_RADIUS / network_count**0.5)

    pca_radius = _PCA_CLASSIFICATION_RADIUS if training_set.class_count else _PCA_REGRESSION_RADIUS
    pca_member = _build_pca_member(features, pca_indices, pca_radius)
    members = [*map_tasks(train_member, range(network_count)), pca_member]
    return _merge_members(features, members, pca_indices)


def _fit_network(
    config: NetworkConfig,
    encoder: InputEncoder,
    training_set: TrainingSet,
    *,
    batch_size: int,
    seed: int,
) -> Network:
    """Initialise and train one network, with a size based on the row count."""
    if config.use_target_ranks and not training_set.class_count:
        targets = NCAObjective(training_set).standardized_targets
        targets = targets.clip(-3, 3) + compute_normal_scores(targets, targets)
        training_set = replace(training_set, targets=targets)
    is_large = len(training_set) > _LARGE_NETWORK_ROW_COUNT
    optimizer_config = _adapt_optimizer_config(config.optimizer_config, training_set)
    network = initialize_random_network(
        encoder.variances,
        hidden_unit_count=_HIDDEN_UNIT_COUNT * (2 if is_large else 1),
        output_width=_MEMBER_DIMENSIONS,
        initial_scale=config.initial_scale,
        rng=np.random.default_rng([1, seed]),
    )
    ridge_weight = float(np.interp(len(training_set), _RIDGE_ROW_BOUNDS, (1, 0)))
    objective = NCAObjective(training_set, ridge_weight)
    return train_network(
        objective, network, encoder.inputs, optimizer_config, batch_size=batch_size, seed=seed
    )


def _adapt_optimizer_config(config: OptimizerConfig, training_set: TrainingSet) -> OptimizerConfig:
    """Return `config` adjusted for the task and the row count of `training_set`."""
    rate_factor, max_row_count = 1.0, _MAX_REGULARIZED_REGRESSION_ROWS
    if training_set.class_count:
        factors = 1, _CLASSIFICATION_RATE_FACTOR
        rate_factor = float(np.interp(len(training_set), _CLASSIFICATION_RATE_ROW_BOUNDS, factors))
        max_row_count = _MAX_REGULARIZED_CLASSIFICATION_ROWS
    regularization = min(1.0, max_row_count / len(training_set)) ** 0.5
    return OptimizerConfig(
        learning_rate=config.learning_rate * rate_factor,
        weight_decay=config.weight_decay * regularization,
        dropout_rate=config.dropout_rate * regularization,
    )


def _build_pca_member(
    features: PreprocessedFeatures, row_indices: IntArray, radius: float
) -> _Member:
    """Build an unsupervised member, which preserves differences that the networks discard."""
    encoder = InputEncoder(
        features, importance_exponent=_PCA_IMPORTANCE_EXPONENT, piecewise_weight=0, rank_weight=0
    )
    components = randomized_svd(
        encoder.expand_rows(row_indices), _MAX_DIMENSIONS, n_iter=2, random_state=0
    )[2]
    return _build_member(encoder, initialize_linear_network(components.T), row_indices, radius)


def _build_member(
    encoder: InputEncoder, network: Network, row_indices: IntArray, radius: float
) -> _Member:
    """Weight `network` so that its points have the RMS `radius`, and so no member dominates."""
    points = _Member(encoder, network, 1.0).compute_points(row_indices)
    actual_radius = float(np.sqrt(points.var(axis=0).sum()))
    return _Member(encoder, network, radius / actual_radius if actual_radius > 1e-6 else 0.0)


def _merge_members(
    features: PreprocessedFeatures, members: list[_Member], row_indices: IntArray
) -> Embedding:
    """Return one network with the hidden units of all `members`, and PCA in its output layer.

    The skip connections become additional hidden units that are never rectified.
    """
    member_points = [member.compute_points(row_indices) for member in members]
    split_indices = np.cumsum([points.shape[1] for points in member_points])[:-1]
    is_reduced = len(features.values) > _REDUCED_DIMENSIONS_ROW_COUNT
    max_dimensions = _REDUCED_MAX_DIMENSIONS if is_reduced else _MAX_DIMENSIONS
    # One dimension is reserved for extrapolation.
    components = _compute_principal_components(np.hstack(member_points), max_dimensions - 1)

    hidden_blocks, skip_blocks, output_matrices = [], [], []
    for member, loadings in zip(members, np.split(components, split_indices), strict=True):
        projection = member.weight * loadings
        hidden_blocks.append(member.compute_lookup_blocks(member.network.hidden))
        skip_blocks.append(member.compute_lookup_blocks(member.network.skip @ projection))
        output_matrices.append(member.network.output @ projection)
    column_blocks = [
        np.hstack([*hidden, sum(skip)])
        for hidden, skip in zip(
            zip(*hidden_blocks, strict=True), zip(*skip_blocks, strict=True), strict=True
        )
    ]
    identity = np.eye(components.shape[1] + 1)
    # relu(x + b) equals max(x, -b) + b. The constant b changes no distance, so it is omitted.
    lower_bounds = [-member.network.bias for member in members]
    lower_bounds.append(np.full(len(identity), -1e300))
    return features.embedding.append_steps(
        features.build_lookup_transform(column_blocks, _EXTRAPOLATION_SLOPE),
        Relu(np.concatenate(lower_bounds)),
        Linear(np.vstack([np.pad(np.vstack(output_matrices), ((0, 0), (0, 1))), identity])),
    )


def _compute_principal_components(points: FloatArray, max_count: int) -> FloatArray:
    """Return, as columns, up to `max_count` components that explain nearly all the variance."""
    centered = points - points.mean(axis=0)
    eigenvalues, eigenvectors = np.linalg.eigh(centered.T @ centered)
    cumulative_variance = eigenvalues[::-1].clip(0).cumsum()
    required_variance = _EXPLAINED_VARIANCE_RATIO * cumulative_variance[-1]
    component_count = 1 + int(np.searchsorted(cumulative_variance, required_variance))
    return np.asarray(eigenvectors[:, ::-1][:, : min(component_count, max_count)])
