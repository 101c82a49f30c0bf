"""A model's features in order, and the layout of their columns in `values`."""

from collections.abc import Sequence
from copy import copy
from itertools import accumulate, pairwise, repeat
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from knnserve.io.sentinels import NO_SENTINELS, Sentinels
from knnserve.schema.categorical import UNKNOWN_CATEGORY, CategoricalFeature
from knnserve.schema.datetime import DatetimeFeature
from knnserve.schema.feature import Feature
from knnserve.schema.numeric import NumericFeature
from knnserve.schema.text import TextFeature
from knnserve.schema.vector import VectorFeature
from knnserve.utils.arrays import BoolArray, FloatArray

#: The feature classes that a client builds from card entries, by `type`. A text needs no class.
FEATURE_TYPES: dict[str, type[Feature]] = {
    NumericFeature.type_name: NumericFeature,
    CategoricalFeature.type_name: CategoricalFeature,
    DatetimeFeature.type_name: DatetimeFeature,
    VectorFeature.type_name: VectorFeature,
}


class Schema:
    """The features of a model, and the other columns that a sample may contain.

    A feature may own several columns of `values`, so a feature index is not a column index. Use
    `slices`, `expand_to_columns` and `reduce_to_features` to convert between them.

    Parameters
    ----------
    features : sequence of Feature
    ignored_columns : sequence of str
        The columns of the training table that are not features.
    target : str, optional
        The name of the target column, which is also accepted and ignored.
    sentinels : Sentinels
        The sentinel values that training found among numbers.
    """

    def __init__(
        self,
        features: Sequence[Feature],
        ignored_columns: Sequence[str] = (),
        *,
        target: str | None = None,
        sentinels: Sentinels = NO_SENTINELS,
    ) -> None:
        self.features, self.sentinels = tuple(features), sentinels
        self.names = tuple(feature.name for feature in features)
        self.ignored_columns = tuple(name for name in ignored_columns if name not in self.names)
        has_target = target is not None and target not in (*self.names, *self.ignored_columns)
        self.ignored_names = (
            (*self.ignored_columns, str(target)) if has_target else self.ignored_columns
        )
        #: The names of the features that a sample may omit.
        self.optional_names = frozenset(feature.name for feature in features if feature.is_optional)
        #: The names of the text features, whose input `decode_rows` cannot recover.
        self.text_names = tuple(f.name for f in features if isinstance(f, TextFeature))
        #: Whether an array of numbers in feature order needs no encoding.
        self.is_numeric = all(feature.is_numeric for feature in features)

        offsets = [0, *accumulate(feature.width for feature in features)]
        #: The number of columns in `values`.
        self.width = offsets[-1]
        input_offsets = [0, *accumulate(feature.input_width for feature in features)]
        #: The number of elements in one sample's input, in which a text is one element.
        self.input_width = input_offsets[-1]
        #: Each feature's columns in an input tensor that holds all the features.
        self.input_slices = tuple(slice(start, stop) for start, stop in pairwise(input_offsets))
        #: Shape (features + 1,): each feature's first column, followed by `width`.
        self.column_offsets = np.array(offsets, np.int64)
        #: Each feature's columns.
        self.slices = tuple(slice(start, stop) for start, stop in pairwise(offsets))
        #: Whether any feature owns more than one column.
        self.has_wide_features = self.width > len(features)

        #: Shape (width,): whether each column may be NaN.
        self.nullable = self.expand_to_columns([feature.nullable for feature in features])
        #: Shape (width,): the number of categories in each column, or 0 if it is continuous.
        self.category_counts = self.expand_to_columns(
            [feature.category_count for feature in features]
        )
        #: Shape (2, width): the minimum and maximum accepted value of each column.
        self.limits = self._stack_bounds([feature.bounds for feature in features])
        # Finite limits reject the infinities that mark invalid input.
        np.nan_to_num(self.limits, copy=False)
        #: Shape (2, width): the minimum and maximum value of each column that is not flagged.
        self.observed = self._stack_bounds([feature.observed_bounds for feature in features])
        #: Shape (width,): a representative value for each column.
        self.default_values = np.concatenate([feature.default_values for feature in features])
        pairs = zip(features, self.slices, strict=True)
        self._non_numeric_features = [
            (feature, span) for feature, span in pairs if not feature.is_numeric
        ]
        self._is_numeric_column = self.expand_to_columns(
            [feature.is_numeric for feature in features]
        )

    def _stack_bounds(self, bounds: Sequence[tuple[ArrayLike, ArrayLike]]) -> FloatArray:
        stacked = np.empty((2, self.width))
        for columns, (low, high) in zip(self.slices, bounds, strict=True):
            stacked[0, columns], stacked[1, columns] = low, high
        return stacked

    def without_optional_features(self) -> "Schema":
        """Return a schema in which an optional feature may be null but may not be omitted."""
        if not self.optional_names:
            return self
        strict_schema = copy(self)
        strict_schema.optional_names = frozenset()
        return strict_schema

    def expand_to_columns(self, array: ArrayLike) -> NDArray[Any]:
        """Repeat the last axis of `array`, which has one entry per feature, for each column."""
        return np.repeat(array, np.diff(self.column_offsets), axis=-1)

    def reduce_to_features(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return the maximum over each feature's columns, along the last axis of `array`."""
        if not self.has_wide_features:
            return array
        return np.maximum.reduceat(array, self.column_offsets[:-1], axis=-1)

    def decode_rows(self, values: FloatArray) -> list[dict[str, Any]]:
        """Convert `values` to samples of JSON values by name. A missing number stays NaN."""
        rows = values.tolist()
        # A numeric feature's first column is its value. The other features are replaced below.
        leading = values[:, self.column_offsets[:-1]].tolist() if self.has_wide_features else rows
        samples = [*map(dict, map(zip, repeat(self.names), leading))]
        for feature, columns in self._non_numeric_features:
            for sample, row in zip(samples, rows, strict=True):
                sample[feature.name] = feature.decode_value(row[columns])
        return samples

    def find_unknown(self, values: FloatArray) -> BoolArray:
        """Return a mask, shape (samples, features), of the tolerated unknown categories."""
        return self.reduce_to_features((values == UNKNOWN_CATEGORY) & (self.category_counts > 0))

    def mask_missing_codes(self, values: FloatArray) -> FloatArray:
        """Return `values` with NaN where a numeric feature has a missing-value code, like -999."""
        if not self.sentinels.missing_numbers:
            return values
        is_code = np.isin(values, self.sentinels.missing_numbers) & self._is_numeric_column
        return np.where(is_code, np.nan, values)

    def find_invalid(self, values: FloatArray) -> BoolArray:
        """Return a mask, shape (samples, features), of the values to reject.

        A value is rejected if it is outside its limits, if it is missing and its feature is not
        nullable, or if the whole sample is missing.
        """
        is_valid = (values >= self.limits[0]) & (values <= self.limits[1])
        if self.nullable.any():
            is_missing = np.isnan(values)
            is_valid |= is_missing & self.nullable & ~is_missing.all(axis=1, keepdims=True)
        return self.reduce_to_features(~is_valid)
