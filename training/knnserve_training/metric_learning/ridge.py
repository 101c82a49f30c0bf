"""Ridge regression on a wide design matrix, by conjugate gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knnserve.utils.arrays import Float32Array, IntArray
from knnserve_training.data.splits import sample_indices
from knnserve_training.metric_learning.design_matrix import DesignMatrix

# These suit rows with a norm near 1.
_PENALTIES = 0.3, 1.0, 3.0, 10.0, 30.0, 100.0
# A regression target needs precise weights. Class scores gain nothing from further iterations.
_SINGLE_OUTPUT_ITERATION_COUNT, _MULTI_OUTPUT_ITERATION_COUNT = 60, 20
_MIN_VALIDATION_ROWS, _MAX_TRAIN_ROWS, _MAX_VALIDATED_OUTPUTS = 150, 20_000, 3
# Iterating below this relative squared residual would amplify float32 rounding errors.
_TOLERANCE = 1e-8
_EPSILON = 1e-20
# A large table has lower leverages, which fewer random probes estimate well enough.
_MAX_PROBE_ELEMENTS, _PROBE_COUNT_BOUNDS = 150_000, (8, 128)
# Near 1, a leverage would amplify the errors of its estimate and of the iteration.
_MAX_LEVERAGE = 0.9


class RidgeValidation(NamedTuple):
    """The best penalty, and its coefficient of determination on the validation rows."""

    penalty: float
    r2: float


def solve_ridge(
    design: DesignMatrix, targets: Float32Array, penalties: Sequence[float]
) -> Float32Array:
    """Return the weights (columns, outputs), with an unpenalised intercept that is not returned.

    The weights for each of the L2 `penalties` are concatenated along the second axis.
    """
    output_count = targets.shape[1]
    column_penalties = np.repeat(penalties, output_count).astype(np.float32)
    iteration_count = (
        _SINGLE_OUTPUT_ITERATION_COUNT if output_count == 1 else _MULTI_OUTPUT_ITERATION_COUNT
    )

    def multiply_centered(values: Float32Array) -> Float32Array:
        return design.multiply_transposed(values - values.mean(axis=0))

    def compute_column_dot_products(left: Float32Array, right: Float32Array) -> Float32Array:
        return np.asarray(np.einsum("ij,ij->j", left, right) + _EPSILON)

    residuals = np.tile(multiply_centered(targets), len(penalties))
    weights, directions = np.zeros_like(residuals), residuals.copy()
    squared_norms = compute_column_dot_products(residuals, residuals)
    min_squared_norms = _TOLERANCE * squared_norms + 2 * _EPSILON
    for _ in range(iteration_count):
        is_active = squared_norms > min_squared_norms
        if not is_active.any():
            break
        products = multiply_centered(design @ directions)
        products += column_penalties * directions
        step_sizes = is_active * squared_norms / compute_column_dot_products(directions, products)
        weights += step_sizes * directions
        residuals -= step_sizes * products
        previous_norms = squared_norms
        squared_norms = compute_column_dot_products(residuals, residuals)
        directions *= squared_norms / previous_norms
        directions += residuals
    return weights


def estimate_leverages(design: DesignMatrix, penalty: float) -> Float32Array:
    """Return the derivative of each row's fitted value with respect to the row's own target.

    This is Hutchinson's estimate of the diagonal of the hat matrix.
    """
    probe_count = np.clip(_MAX_PROBE_ELEMENTS // len(design), *_PROBE_COUNT_BOUNDS)
    signs = np.array([-1, 1], np.float32)
    probes = np.random.default_rng(0).choice(signs, (len(design), probe_count))
    fitted = design @ solve_ridge(design, probes, [penalty])
    return np.asarray(((fitted - fitted.mean(axis=0)) * probes).mean(axis=1).clip(0, _MAX_LEVERAGE))


def compute_leave_one_out_shifts(
    fitted: Float32Array, targets: Float32Array, leverages: Float32Array
) -> Float32Array:
    """Return the change in each row's `fitted` values if the regression omitted that row."""
    errors = fitted - targets
    return np.asarray((leverages / (1 - leverages))[:, None] * (errors - errors.mean(axis=0)))


def validate_ridge(
    design: DesignMatrix, targets: Float32Array, fold_ids: IntArray
) -> RidgeValidation:
    """Select the penalty with the least squared error, on as few folds as have enough rows."""
    if targets.shape[1] > _MAX_VALIDATED_OUTPUTS:
        # A random projection preserves the expected ratio of the error to the variance.
        shape = targets.shape[1], _MAX_VALIDATED_OUTPUTS
        targets = targets @ np.random.default_rng(0).standard_normal(shape, np.float32)
    unique_ids, fold_sizes = np.unique(fold_ids, return_counts=True)
    if len(unique_ids) < 2:
        return RidgeValidation(_PENALTIES[0], 0.0)
    squared_errors, squared_deviations = np.zeros(len(_PENALTIES)), 0.0
    for fold_id in unique_ids[: 1 + np.searchsorted(fold_sizes.cumsum(), _MIN_VALIDATION_ROWS)]:
        train_indices = np.flatnonzero(fold_ids != fold_id)
        train_indices = train_indices[sample_indices(len(train_indices), _MAX_TRAIN_ROWS)]
        validation_indices = np.flatnonzero(fold_ids == fold_id)
        weights = solve_ridge(design[train_indices], targets[train_indices], _PENALTIES)
        y_true = targets[validation_indices]
        errors = design[validation_indices] @ weights - np.tile(y_true, len(_PENALTIES))
        squared_errors += len(y_true) * errors.var(axis=0).reshape(len(_PENALTIES), -1).sum(axis=1)
        squared_deviations += len(y_true) * float(y_true.var(axis=0).sum())
    r2 = 1 - squared_errors.min() / squared_deviations if squared_deviations else 0.0
    return RidgeValidation(_PENALTIES[squared_errors.argmin()], float(r2))
