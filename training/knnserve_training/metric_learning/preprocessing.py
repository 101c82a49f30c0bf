"""Preprocessing that the networks share: standardised features, their importances and knots."""

from dataclasses import dataclass

import numpy as np

from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import Impute, Lookup, Scale
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import sample_indices
from knnserve_training.metric_learning.forest_importance import (
    MAX_FOREST_ROWS,
    compute_forest_importances,
)
from knnserve_training.metric_learning.standard import compute_fill_values, compute_mean_and_scale
from knnserve_training.metric_learning.target_encoding import (
    TargetEncoding,
    compute_target_encodings,
)

#: The bin count of a numeric feature with the mean importance.
DEFAULT_BIN_COUNT = 14
_MIN_BIN_COUNT, _MAX_BIN_COUNT = 4, 48
_TOTAL_BIN_BUDGET = 300
# A large table can reveal the fine structure of even an unimportant feature, such as the day of the
# month. Within the budget, every feature gets one bin per this many rows.
_ROWS_PER_MIN_BIN = 3000
# The distance from a feature's training range to its outermost knots, in standard deviations.
_OUTER_KNOT_OFFSET = 1e6


@dataclass(frozen=True, kw_only=True, eq=False)
class PreprocessedFeatures:
    """Imputed and standardised features, with missing-value indicators appended."""

    #: Transforms a sample's encoded values into these columns.
    embedding: Embedding
    values: FloatArray  # (rows, columns)
    category_counts: IntArray  # (columns,) category counts; 0 for a numeric column
    importances: FloatArray  # (columns,) with a mean of 1
    #: Ascending knots from minimum to maximum, by the index of each numeric column.
    knots: dict[int, FloatArray]
    #: Target encodings, by the index of each high-cardinality categorical column.
    target_encodings: dict[int, TargetEncoding]

    @classmethod
    def from_training_set(cls, training_set: TrainingSet) -> "PreprocessedFeatures":
        """Fit the preprocessing to `training_set` and apply it."""
        fill_values = compute_fill_values(training_set)
        has_missing = np.isnan(training_set.values).any(axis=0)
        indicator_columns = np.flatnonzero((training_set.category_counts == 0) & has_missing)
        center, scale = compute_mean_and_scale(training_set, fill_values)
        padding = (0, len(indicator_columns))
        scaling = Scale(np.pad(center, padding), 1 / np.pad(scale, padding, constant_values=1))
        embedding = Embedding((Impute(fill_values, indicator_columns), scaling))
        values = embedding.transform(training_set.values)
        category_counts = np.pad(training_set.category_counts, padding, constant_values=2)
        encodings = compute_target_encodings(values, category_counts, training_set)
        column_importances = _compute_importances(values, category_counts, encodings, training_set)
        numeric_indices = np.flatnonzero(category_counts == 0)
        bin_counts = _allocate_bins(column_importances[numeric_indices], len(training_set))
        knots = {
            int(index): _compute_knots(values[:, index], bin_count)
            for index, bin_count in zip(numeric_indices, bin_counts, strict=True)
        }
        return cls(
            embedding=embedding,
            values=values,
            category_counts=category_counts,
            importances=column_importances,
            knots=knots,
            target_encodings=encodings,
        )

    def build_lookup_transform(
        self, blocks: list[FloatArray], extrapolation_slope: float
    ) -> Lookup:
        """Build the `Lookup` whose table has one of `blocks` per column, and an extra dimension.

        The extra dimension is 0 for every training row, and grows by `extrapolation_slope` per
        standard deviation that a value lies outside its training range. It raises the outlier
        score of such a sample even if the networks ignore the feature, and does not change the
        order of the sample's neighbours.
        """
        knot_counts = np.zeros_like(self.category_counts)
        all_knots, table = [np.empty(0)], []
        for column_index, block in enumerate(blocks):
            entries = np.pad(block, ((0, 0), (0, 1)))
            if (knots := self.knots.get(column_index)) is not None:
                entries = np.pad(entries, ((1, 1), (0, 0)), mode="edge")
                entries[[0, -1], -1] = extrapolation_slope * _OUTER_KNOT_OFFSET
                all_knots.append(
                    np.r_[knots[0] - _OUTER_KNOT_OFFSET, knots, knots[-1] + _OUTER_KNOT_OFFSET]
                )
                knot_counts[column_index] = len(entries)
            table.append(entries)
        return Lookup(
            self.category_counts, knot_counts, np.concatenate(all_knots), np.vstack(table)
        )


def _allocate_bins(numeric_importances: FloatArray, row_count: int) -> IntArray:
    """Return each numeric column's bin count, which grows with importance and `row_count`."""
    bin_counts = (
        DEFAULT_BIN_COUNT * np.sqrt(numeric_importances) * max(1.0, row_count / 3000) ** 0.25
    )
    bin_counts *= _TOTAL_BIN_BUDGET / max(bin_counts.sum(), _TOTAL_BIN_BUDGET)
    min_count = min(row_count // _ROWS_PER_MIN_BIN, _TOTAL_BIN_BUDGET // max(len(bin_counts), 1))
    bin_counts = np.maximum(bin_counts.round(), min_count)
    return np.asarray(bin_counts.clip(_MIN_BIN_COUNT, _MAX_BIN_COUNT), np.int64)


def _compute_knots(column: FloatArray, bin_count: int) -> FloatArray:
    """Return up to `bin_count + 1` quantiles of `column`, spaced more densely in the tails."""
    uniform_levels = np.linspace(0, 1, bin_count + 1)
    levels = (uniform_levels + 1 - np.cos(np.pi * uniform_levels)) / 3
    knots, value_counts = np.unique(column, return_counts=True)
    if len(knots) > len(levels):
        # Counts are capped so that a frequent value does not absorb several quantiles.
        cumulative_counts = np.minimum(value_counts, len(column) / bin_count).cumsum()
        knots = knots[np.searchsorted(cumulative_counts, levels.clip(0, 1) * cumulative_counts[-1])]
    # Adjacent knots must remain distinct after conversion to float32.
    return np.extract(np.diff(knots, prepend=-np.inf) > 1e-5 * (1 + np.abs(knots)), knots)


def _compute_importances(
    values: FloatArray,
    category_counts: IntArray,
    encodings: dict[int, TargetEncoding],
    training_set: TrainingSet,
) -> FloatArray:
    """Return each column's forest importance, summed over its encoded inputs, with a mean of 1."""
    row_indices = sample_indices(len(training_set), MAX_FOREST_ROWS)
    blocks = []
    for index, (column, count) in enumerate(
        zip(values[row_indices].T, category_counts, strict=True)
    ):
        if index in encodings:
            blocks.append(encodings[index].out_of_fold_values[row_indices])
        elif count > 2:
            blocks.append(column[:, None] == range(count))
        else:
            blocks.append(column[:, None])
    column_indices = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
    input_importances = compute_forest_importances(
        np.hstack(blocks), training_set.targets[row_indices], training_set.class_count
    )
    totals = np.bincount(column_indices, input_importances)
    return np.asarray(totals / totals.mean() + 1e-4)
