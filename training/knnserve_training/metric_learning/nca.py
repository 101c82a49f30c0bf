"""Neighbourhood components analysis (NCA): the loss, its gradient and the training loop.

Each row of a batch is predicted from the other rows, weighted by a softmax of their negative
distances, as in ModernNCA (Ye et al., ICLR 2025). The loss is the log loss for classification and
the RMSE for regression.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from knnserve.utils.arrays import Float32Array, FloatArray, IntArray
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import assign_folds
from knnserve_training.metric_learning.kernels.layers import Network
from knnserve_training.metric_learning.kernels.matrices import pad_columns
from knnserve_training.metric_learning.kernels.soft_vote import (
    LossParameters,
    VoteInputs,
    evaluate_loss,
)
from knnserve_training.metric_learning.kernels.steps import run_training_steps
from knnserve_training.metric_learning.network import NetworkInputs, compute_points
from knnserve_training.metric_learning.optimizer import (
    OptimizerConfig,
    initialize_optimizer,
    view_as_network,
)
from knnserve_training.tasks import advance_task

# A large batch costs twice as much per step. It lowers the error by 1 to 2% on a table with little
# noise and enough rows, which matters less for an embedding that only estimates metrics.
_SMALL_BATCH_SIZE, _LARGE_BATCH_SIZE = 128, 256
_MAX_SMALL_BATCH_ROWS, _MAX_SMALL_BATCH_VALIDATION_ROWS = 2000, 10_000
_MIN_SMOOTHING, _MAX_SMOOTHING = 0.1, 0.3
# Label smoothing reaches its maximum when the largest class has this many rows.
_MAX_SMOOTHING_CLASS_SIZE = 1200
# A rare class is oversampled until the largest class is about this many times as frequent.
_MAX_IMBALANCE_RATIO = 8

_EARLY_STOPPING_FOLD_COUNT = 7
# Early stopping evaluates a fraction of the rows, within these bounds. On a large table, a small
# sample would not detect the slow improvement of the later steps.
_EARLY_STOPPING_FRACTION, _EARLY_STOPPING_ROW_BOUNDS = 0.04, (1200, 3000)
# Training stops after this multiple of the best step number, plus a margin of steps
# that is at least one epoch.
_EARLY_STOPPING_FACTOR, _EARLY_STOPPING_MARGIN = 1.5, 60
_STEPS_PER_SQRT_ROW, _MIN_STEPS, _MAX_STEPS = 17, 80, 10_000
# At this input width, the inputs account for half of the cost of a step.
_COST_DOUBLING_WIDTH = 300
# Progress is reported, and cancellation is checked, at least this often.
_MAX_STEPS_PER_CALL = 100


@dataclass(frozen=True)
class NCAObjective:
    """The NCA loss on a training set."""

    training_set: TrainingSet
    #: The weight of the auxiliary ridge loss of regression.
    ridge_weight: float = 1.0

    @cached_property
    def standardized_targets(self) -> FloatArray:
        """The regression targets with zero mean and unit variance."""
        targets = self.training_set.targets
        return np.asarray((targets - targets.mean()) / (targets.std() or 1.0))

    @cached_property
    def oversampling_counts(self) -> IntArray:
        """Each row's oversampling factor. The row's loss weight is the reciprocal."""
        if not self.training_set.class_count:
            return np.ones(len(self.training_set), np.int64)
        labels = self.training_set.targets.astype(np.int64)
        class_sizes = np.bincount(labels)
        return np.asarray(class_sizes.max() // (_MAX_IMBALANCE_RATIO * class_sizes[labels])).clip(1)

    @cached_property
    def label_smoothing(self) -> float:
        """The label smoothing, which stops classes separating until all neighbourhoods are pure.

        That can happen only to a class with more than k rows, so smoothing grows with the class
        size. It decreases with the class count, because more classes overlap more.
        """
        max_class_size = np.bincount(self.training_set.targets.astype(np.int64)).max()
        strength = _MAX_SMOOTHING * max_class_size / _MAX_SMOOTHING_CLASS_SIZE
        strength = np.clip(strength, _MIN_SMOOTHING, _MAX_SMOOTHING)
        return float(strength / max(self.training_set.class_count - 1, 1) ** 0.5)

    @cached_property
    def early_stopping_folds(self) -> IntArray:
        """Each row's fold. Networks validate on different folds, so the ensemble uses every row."""
        return assign_folds(
            self.training_set.targets,
            self.training_set.class_count,
            self.training_set.groups,
            _EARLY_STOPPING_FOLD_COUNT,
            np.random.default_rng(0),
        )

    def encode_targets(self, row_indices: IntArray) -> Float32Array:
        """Return (rows, outputs): standardised targets, or one-hot labels (classes present)."""
        if not self.training_set.class_count:
            return self.standardized_targets[row_indices, None].astype(np.float32)
        labels = self.training_set.targets[row_indices].astype(np.int64)
        return np.asarray(labels[:, None] == np.flatnonzero(np.bincount(labels)), np.float32)

    @cached_property
    def loss_parameters(self) -> LossParameters:
        """The objective in the form that kernels accept."""
        class_count = self.training_set.class_count
        weights = (1 / self.oversampling_counts).astype(np.float32)
        group_ids = np.unique(self.training_set.groups, return_inverse=True)[1].astype(np.int32)
        if class_count:
            labels = self.training_set.targets.astype(np.int32)
            inputs = VoteInputs(labels, weights, weights, group_ids)
            return LossParameters(inputs, class_count, self.label_smoothing, 0.0)
        targets = self.standardized_targets.astype(np.float32)
        inputs = VoteInputs(np.zeros_like(group_ids), targets, weights, group_ids)
        return LossParameters(inputs, 0, 0.0, float(self.ridge_weight))

    def compute_loss(self, points: Float32Array, row_indices: IntArray, query_count: int) -> float:
        """Return the loss of the first `query_count` rows, each predicted from other groups."""
        no_gradient = np.empty((0, 0), np.float32)
        return evaluate_loss(
            self.loss_parameters, pad_columns(points), row_indices, query_count, no_gradient
        )

    def compute_gradient(self, points: Float32Array, row_indices: IntArray) -> Float32Array:
        """Return the gradient of the loss of the rows at `row_indices` with respect to `points`."""
        padded_points = pad_columns(points)
        gradient = np.zeros(padded_points.shape, np.float32)
        evaluate_loss(self.loss_parameters, padded_points, row_indices, len(points), gradient)
        return gradient[:, : points.shape[1]]


def select_batch_size(row_count: int, *, for_validation: bool = False) -> int:
    """Return the batch size for a training set of `row_count` rows."""
    max_row_count = _MAX_SMALL_BATCH_VALIDATION_ROWS if for_validation else _MAX_SMALL_BATCH_ROWS
    return _SMALL_BATCH_SIZE if row_count <= max_row_count else _LARGE_BATCH_SIZE


def _compute_max_steps(row_count: int, input_width: int) -> int:
    """Return a step limit that grows with sqrt(`row_count`) and decreases with `input_width`."""
    cost_factor = np.clip(4 / 3 / (1 + input_width / _COST_DOUBLING_WIDTH), 0.4, 1)
    step_count = min(_STEPS_PER_SQRT_ROW * cost_factor * row_count**0.5, 0.75 * row_count)
    return int(np.clip(step_count, _MIN_STEPS, _MAX_STEPS))


def _iterate_batches(
    row_indices: IntArray, batch_size: int, rng: np.random.Generator
) -> Iterator[IntArray]:
    """Yield batches of `row_indices` indefinitely, reshuffling them for each epoch."""
    while True:
        shuffled_indices = rng.permutation(row_indices)
        for stop in range(batch_size, len(row_indices) + 1, batch_size):
            yield shuffled_indices[stop - batch_size : stop]


def _iterate_evaluation_steps(max_steps: int) -> Iterator[int]:
    """Yield the step counts after which a network is evaluated, at growing intervals."""
    step = max(10, max_steps // 50)
    while step < max_steps:
        yield step
        step += max(10, step // 4)
    yield max_steps


def train_network(
    objective: NCAObjective,
    network: Network,
    inputs: NetworkInputs,
    config: OptimizerConfig,
    *,
    batch_size: int,
    seed: int,
) -> Network:
    """Train `network` with early stopping, and return the parameters with the best validation loss.

    `seed` also selects the validation fold.
    """
    rng = np.random.default_rng(seed)
    row_count = len(objective.training_set)
    row_indices = rng.permutation(np.repeat(np.arange(row_count), objective.oversampling_counts))
    validation_mask = objective.early_stopping_folds[row_indices] == seed % (
        objective.early_stopping_folds.max() + 1
    )
    sample_size = int(np.clip(_EARLY_STOPPING_FRACTION * row_count, *_EARLY_STOPPING_ROW_BOUNDS))
    validation_indices = row_indices[validation_mask][:sample_size]
    train_indices = row_indices[~validation_mask]
    if not len(train_indices):
        return network
    evaluation_indices = np.concatenate([validation_indices, train_indices[:sample_size]])
    batch_size = min(batch_size, len(train_indices))
    # Slicing one precomputed mask at a random offset is much faster than drawing one per step.
    is_active = rng.random((5 * batch_size, len(network.bias))) > config.dropout_rate
    dropout_masks = (is_active / (1 - config.dropout_rate)).astype(np.float32)

    optimizer = initialize_optimizer(network, config)
    averaged_network = view_as_network(optimizer.averages, network)
    max_steps = _compute_max_steps(row_count, len(network.gate))
    stopping_margin = min(max(_EARLY_STOPPING_MARGIN, row_count // batch_size), max_steps // 4)
    mask_offsets = rng.integers(4 * batch_size, size=max_steps)
    batches = _iterate_batches(train_indices, batch_size, rng)
    best_network, best_loss, best_step, previous_step = network, np.inf, 0, 0
    for step in _iterate_evaluation_steps(max_steps):
        for start in range(previous_step, step, _MAX_STEPS_PER_CALL):
            step_count = min(step - start, _MAX_STEPS_PER_CALL)
            run_training_steps(
                optimizer,
                objective.loss_parameters,
                inputs.layout,
                inputs.rows,
                np.array(list(islice(batches, step_count))),
                dropout_masks,
                mask_offsets[start:],
                start,
            )
            advance_task(step_count / max_steps)
        previous_step = step
        points = compute_points(averaged_network, inputs, evaluation_indices)
        loss = objective.compute_loss(points, evaluation_indices, len(validation_indices))
        if loss < best_loss:
            best_network = Network(*(array.copy() for array in averaged_network))
            best_loss, best_step = loss, step
        elif step > _EARLY_STOPPING_FACTOR * best_step + stopping_margin:
            break
    return best_network
