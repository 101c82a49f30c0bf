"""Cross-fitted target encoding of high-cardinality categorical features."""

from typing import NamedTuple

import numpy as np
from sklearn.tree import ExtraTreeRegressor

from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import sample_indices
from knnserve_training.metric_learning.forest_importance import MAX_FOREST_ROWS, fit_extra_trees

#: Only this many of a column's most frequent categories get a one-hot input. The others share
#: one input, so the cost of a training step does not depend on the cardinality.
MAX_ONE_HOT_CATEGORIES = 100
_MAX_LOW_CARDINALITY = 16
_FOLD_COUNT = 5
_MAX_ENCODED_CLASSES = 3
# The bounds on the pseudo-count that shrinks a category's mean towards the global mean.
_PRIOR_COUNT_BOUNDS = 1.0, 200.0


class TargetEncoding(NamedTuple):
    """One feature's target encoding.

    It has one output for a regression target, or one for each of the most frequent classes.
    """

    #: Shape (rows, outputs). Computed from other groups only, which prevents target leakage.
    out_of_fold_values: FloatArray
    #: Shape (categories, outputs). Computed from all rows.
    category_values: FloatArray


def compute_target_encodings(
    values: FloatArray, category_counts: IntArray, training_set: TrainingSet
) -> dict[int, TargetEncoding]:
    """Return the target encoding of each high-cardinality column of `values`, by column index."""
    targets = training_set.targets[None]
    if training_set.class_count:
        class_counts = np.bincount(training_set.targets.astype(np.int64))
        output_count = min(training_set.class_count - 1, _MAX_ENCODED_CLASSES)
        frequent_classes = np.argsort(-class_counts, kind="stable")[:output_count]
        targets = (training_set.targets == frequent_classes[:, None]).astype(np.float64)
    targets_and_residuals = targets
    is_low_cardinality = category_counts <= _MAX_LOW_CARDINALITY
    if (category_counts > MAX_ONE_HOT_CATEGORIES).any() and is_low_cardinality.any():
        residuals = _compute_forest_residuals(values[:, is_low_cardinality], targets)
        targets_and_residuals = np.vstack([targets, residuals])
    return {
        index: fit_target_encoding(
            values[:, index].astype(np.int64),
            category_count,
            targets_and_residuals if category_count > MAX_ONE_HOT_CATEGORIES else targets,
            training_set.groups,
        )
        for index, category_count in enumerate(category_counts.tolist())
        if category_count > _MAX_LOW_CARDINALITY
    }


def _compute_forest_residuals(values: FloatArray, targets: FloatArray) -> FloatArray:
    """Return the residuals of a forest that predicts `targets` (outputs, rows) from `values`.

    Residuals vary less than targets, so a few rows suffice to estimate a category's effect.
    """
    row_indices = sample_indices(len(values), MAX_FOREST_ROWS)
    standardized = (targets - targets.mean(axis=1, keepdims=True)) / (targets.std() or 1.0)
    trees = fit_extra_trees(
        ExtraTreeRegressor,
        values[row_indices],
        standardized[:, row_indices].T,
        min_samples_leaf=8,
        max_features=min(values.shape[1], 30),
    )
    inputs = values.astype(np.float32)
    predictions = sum(tree.predict(inputs, check_input=False) for tree in trees) / len(trees)
    return np.asarray(standardized - np.transpose(predictions))


def fit_target_encoding(
    codes: IntArray, category_count: int, targets: FloatArray, group_ids: IntArray
) -> TargetEncoding:
    """Encode `codes` (rows,) by `targets` (outputs, rows), keeping each group in one fold."""
    bin_indices = _FOLD_COUNT * codes + group_ids % _FOLD_COUNT
    fold_counts = np.bincount(bin_indices, minlength=_FOLD_COUNT * category_count)
    fold_counts = fold_counts.reshape(category_count, _FOLD_COUNT)
    means = [_compute_shrunk_means(bin_indices, fold_counts, target) for target in targets]
    row_means, category_means = zip(*means, strict=True)
    return TargetEncoding(np.column_stack(row_means), np.column_stack(category_means))


def _compute_shrunk_means(
    bin_indices: IntArray, fold_counts: IntArray, target: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return empirical Bayes means of `target`: out of fold per row, and overall per category.

    `bin_indices` are the rows' flat indices into `fold_counts` (categories, folds). The lower the
    between-category variance, the more strongly the means are shrunk.
    """
    target = (target - target.mean()) / (target.std() or 1.0)
    fold_sums = np.bincount(bin_indices, target, fold_counts.size).reshape(fold_counts.shape)
    sums = fold_sums.sum(axis=1, keepdims=True)
    counts = fold_counts.sum(axis=1, keepdims=True)
    between_variance = ((sums**2 / counts.clip(1)).sum() - np.count_nonzero(counts)) / len(target)
    prior_count = np.clip(1 / max(between_variance, 1e-9) - 1, *_PRIOR_COUNT_BOUNDS)
    row_means = ((sums - fold_sums) / (counts - fold_counts + prior_count)).ravel()[bin_indices]
    # The lower bound prevents an encoding that is mostly noise from reaching unit variance.
    scale = max(row_means.std(), 0.2)
    return row_means / scale, (sums / (counts + prior_count))[:, 0] / scale
