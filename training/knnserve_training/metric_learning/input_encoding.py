"""Encoding of features as network inputs, and conversion of a linear layer to a `Lookup` table.

A numeric feature gives one scalar input, which is monotonic in its value and compresses the tails,
and a piecewise linear encoding with one input per bin between adjacent knots. A categorical feature
gives one-hot inputs and, at high cardinality, a target encoding. Every input is linear between the
knots, so a linear layer on the inputs equals a table with one row per knot or category.
"""

import numpy as np
from scipy.special import ndtri

from knnserve.utils.arrays import Float32Array, FloatArray, IntArray
from knnserve_training.data.splits import sample_indices
from knnserve_training.metric_learning.forest_importance import MAX_FOREST_ROWS
from knnserve_training.metric_learning.kernels.layers import InputLayout
from knnserve_training.metric_learning.network import NetworkInputs
from knnserve_training.metric_learning.preprocessing import DEFAULT_BIN_COUNT, PreprocessedFeatures
from knnserve_training.metric_learning.target_encoding import MAX_ONE_HOT_CATEGORIES

_SOFT_CLIP_LIMIT = 3.0
_MAX_RANK_SAMPLE_ROWS = 20_000
# Only the most important numeric columns get a piecewise encoding. More would be slow and overfit.
_MAX_PIECEWISE_COLUMNS = 100
# The one-hot input of a category with this many rows has half weight, so it learns more slowly.
_HALF_WEIGHT_ROW_COUNT = 10


class InputEncoder:
    """Encodes training rows as one network's inputs: scalar, then piecewise, then one-hot.

    The inputs are centred, and scaled by their feature's importance raised to
    `importance_exponent`. `piecewise_weight` multiplies the piecewise inputs. `rank_weight`
    interpolates a numeric feature's scalar input between its value (0) and its normal score (1).
    """

    def __init__(
        self,
        features: PreprocessedFeatures,
        *,
        importance_exponent: float,
        piecewise_weight: float,
        rank_weight: float,
    ) -> None:
        self._features = features
        row_count = len(features.values)
        row_indices = sample_indices(row_count, _MAX_RANK_SAMPLE_ROWS)
        self._knot_levels = {
            index: _compute_knot_levels(knots, features.values[row_indices, index], rank_weight)
            for index, knots in features.knots.items()
        }
        scalars, scalar_columns = self._compute_scalar_inputs()
        positions, piecewise_columns = self._compute_positions(
            _select_piecewise_knots(features) if piecewise_weight else {}
        )
        piecewise_start = len(scalar_columns)
        one_hot_start = piecewise_start + len(piecewise_columns)
        one_hot_indices, one_hot_columns, one_hot_weights = self._compute_one_hot(one_hot_start)
        #: The index of the column that each input is derived from.
        self._source_columns = np.concatenate([scalar_columns, piecewise_columns, one_hot_columns])

        scales = features.importances[self._source_columns] ** importance_exponent
        bin_scales = np.sqrt(DEFAULT_BIN_COUNT / self._bin_counts[piecewise_columns])
        scales[piecewise_start:one_hot_start] *= piecewise_weight * bin_scales
        scales[one_hot_start:] *= one_hot_weights
        self._scales = scales.astype(np.float32)
        self._piecewise_slice = slice(piecewise_start, one_hot_start)
        self._rows = np.column_stack([scalars, *positions, *one_hot_indices])
        unscaled_inputs = self._expand_unscaled_rows(sample_indices(row_count, MAX_FOREST_ROWS))
        self._means = unscaled_inputs.mean(axis=0)
        self.variances = unscaled_inputs.var(axis=0) * scales**2
        # In the compact form, a column's position also adds 1 to every bin of the earlier columns.
        offsets = self._means.copy()
        column_ranks = np.unique(piecewise_columns, return_inverse=True)[1]
        offsets[self._piecewise_slice] += len(positions) - 1 - column_ranks
        layout = InputLayout(
            piecewise_start, len(positions), len(piecewise_columns), offsets, self._scales
        )
        self.inputs = NetworkInputs(self._rows, layout)

    def expand_rows(self, row_indices: IntArray) -> Float32Array:
        """Return the centred and scaled inputs of the training rows at `row_indices`."""
        return np.asarray((self._expand_unscaled_rows(row_indices) - self._means) * self._scales)

    def compute_lookup_blocks(self, matrix: FloatArray) -> list[FloatArray]:
        """Return, per column, the contribution of each knot or category to `inputs @ matrix`."""
        matrix = matrix * self._scales[:, None]
        blocks = []
        for index, bin_count in enumerate(self._bin_counts):
            input_mask = self._source_columns == index
            block = matrix[input_mask]
            if (levels := self._knot_levels.get(index)) is not None:
                block = np.column_stack([levels, np.tri(len(levels), bin_count, -1)]) @ block
            elif encoding := self._features.target_encodings.get(index):
                encoding_rows, one_hot_rows = np.split(block, [encoding.category_values.shape[1]])
                block = encoding.category_values @ encoding_rows + one_hot_rows[self._slots[index]]
            else:
                block = block[self._slots[index]]
            blocks.append(block - self._means[input_mask] @ matrix[input_mask])
        return blocks

    def _compute_scalar_inputs(self) -> tuple[Float32Array, IntArray]:
        """Return the scalar inputs (numeric, then target-encoded) and their source columns."""
        features = self._features
        source_columns = list(features.knots)
        for index, encoding in features.target_encodings.items():
            source_columns += [index] * encoding.out_of_fold_values.shape[1]
        inputs = np.empty((len(features.values), len(source_columns)), np.float32)
        for input_index, (index, knots) in enumerate(features.knots.items()):
            levels = self._knot_levels[index]
            inputs[:, input_index] = np.interp(features.values[:, index], knots, levels)
        if features.target_encodings:
            encoded = [
                encoding.out_of_fold_values for encoding in features.target_encodings.values()
            ]
            inputs[:, len(features.knots) :] = np.hstack(encoded)
        return inputs, np.array(source_columns, np.int64)

    def _compute_positions(
        self, knots_by_column: dict[int, FloatArray]
    ) -> tuple[list[Float32Array], IntArray]:
        """Return each piecewise column's positions among all bins, and each bin's source column."""
        self._bin_counts = np.zeros_like(self._features.category_counts)
        positions = []
        for index, knots in knots_by_column.items():
            knot_positions = self._bin_counts.sum() + np.arange(len(knots))
            column = np.interp(self._features.values[:, index], knots, knot_positions)
            positions.append(column.astype(np.float32))
            self._bin_counts[index] = len(knots) - 1
        return positions, np.repeat(np.arange(len(self._bin_counts)), self._bin_counts)

    def _compute_one_hot(self, start_index: int) -> tuple[list[Float32Array], IntArray, FloatArray]:
        """Return each categorical column's input indices, and each input's column and weight."""
        features = self._features
        self._slots: dict[int, IntArray] = {}
        input_indices, source_columns = [], []
        weights: list[float] = []
        for index in np.flatnonzero(features.category_counts).tolist():
            codes = features.values[:, index].astype(np.int64)
            self._slots[index], slot_weights = _assign_slots(codes, features.category_counts[index])
            indices = start_index + len(weights) + self._slots[index][codes]
            input_indices.append(indices.astype(np.float32))
            source_columns += [index] * len(slot_weights)
            weights += slot_weights.tolist()
        return input_indices, np.array(source_columns, np.int64), np.array(weights)

    def _expand_unscaled_rows(self, row_indices: IntArray) -> Float32Array:
        """Return the inputs of the rows at `row_indices`, before centring and scaling."""
        start, bin_counts = self._piecewise_slice.start, self._bin_counts[self._bin_counts > 0]
        scalars, positions, one_hot_indices = np.hsplit(
            self._rows[row_indices], [start, start + len(bin_counts)]
        )
        inputs = np.zeros((len(row_indices), len(self._source_columns)), np.float32)
        inputs[:, :start] = scalars
        bin_fractions = np.repeat(positions, bin_counts, axis=1)
        bin_fractions -= np.arange(bin_counts.sum(), dtype=np.float32)
        bin_fractions.clip(0, 1, out=inputs[:, self._piecewise_slice])
        np.put_along_axis(inputs, one_hot_indices.astype(np.int64), 1, axis=1)
        return inputs


def compute_normal_scores(values: FloatArray, reference_values: FloatArray) -> FloatArray:
    """Return the standard normal quantile of each value's mid-rank in `reference_values`."""
    sorted_values = np.sort(reference_values)
    rank_sums = sorted_values.searchsorted(values) + sorted_values.searchsorted(values, "right")
    return np.asarray(ndtri((rank_sums + 1) / (2 * len(sorted_values) + 2)))


def _select_piecewise_knots(features: PreprocessedFeatures) -> dict[int, FloatArray]:
    """Return the knots of the most important numeric columns that have more than one bin."""
    by_importance = sorted(features.knots, key=lambda index: -features.importances[index])
    indices = sorted(by_importance[:_MAX_PIECEWISE_COLUMNS])
    return {index: features.knots[index] for index in indices if len(features.knots[index]) > 2}


def _compute_knot_levels(knots: FloatArray, column: FloatArray, rank_weight: float) -> FloatArray:
    """Return the scalar input at each of `knots`, scaled to unit variance over `column`."""
    clipped = knots / np.hypot(1, knots / _SOFT_CLIP_LIMIT)
    levels = (1 - rank_weight) * clipped + rank_weight * compute_normal_scores(knots, column)
    return np.asarray(levels / max(np.interp(column, knots, levels).std(), 0.25))


def _assign_slots(codes: IntArray, category_count: int) -> tuple[IntArray, FloatArray]:
    """Return each category's slot among its column's one-hot inputs, and each slot's weight."""
    frequencies = np.bincount(codes, minlength=category_count)
    slots = np.argsort(np.argsort(-frequencies, kind="stable")).clip(max=MAX_ONE_HOT_CATEGORIES)
    row_counts = np.bincount(slots, frequencies)
    return slots, row_counts / (row_counts + _HALF_WEIGHT_ROW_COUNT)
