"""The transforms that an embedding consists of.

A new transform needs a class here, an operation in `knnserve.transforms.kernel` and an entry in
the storage schema in `knnserve.persistence`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import numpy as np

from knnserve.transforms import category_kernel, date_kernel, kernel
from knnserve.transforms.sklearn_steps import (
    make_column_selector,
    make_date_component_union,
    make_fitted_scaler,
    make_function_transformer,
    make_one_hot_encoder,
    make_ordered_column_transformer,
)
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray

#: The value in `DateComponents.upper_bounds` for an unbounded column.
NO_UPPER_BOUND = 1e300


@dataclass(frozen=True, eq=False)
class Transform(ABC):
    """A row-wise numeric function that is fully defined by its fields, all of which are arrays.

    `run_transform_program` is the only implementation that inference uses. `to_sklearn` builds an
    equivalent for export, and imports scikit-learn only when called.
    """

    #: The name of the corresponding step in the scikit-learn Pipeline.
    name: ClassVar[str]
    opcode: ClassVar[int]

    @property
    def arrays(self) -> dict[str, FloatArray]:
        """The fields by name as float64 arrays, in the order in which the kernel reads them."""
        return {f.name: np.asarray(getattr(self, f.name), np.float64) for f in fields(self)}

    @property
    def kernel_parameters(self) -> FloatArray:
        """The flat array that the step's operation in the kernel reads."""
        return np.concatenate([*self.arrays.values()], axis=None)

    @abstractmethod
    def get_widths(self) -> tuple[int, int]:
        """Return the input and output widths. Raise ValueError if the fields are inconsistent."""

    @abstractmethod
    def to_sklearn(self) -> Any:
        """Return an equivalent fitted transformer that does not depend on knnserve."""


@dataclass(frozen=True, eq=False)
class AppendTransform(Transform):
    """A transform that appends columns computed from the embedding's input to its own input."""

    column_indices: IntArray  # (appended columns,); into the embedding's input, not this step's

    @abstractmethod
    def make_sklearn_steps(self) -> list[Any]:
        """Return the transformers that compute the new columns from those at `column_indices`."""

    def to_sklearn(self, earlier_steps: Any = "passthrough") -> Any:
        """Return a FeatureUnion of the transformer `earlier_steps` and the appended columns.

        Both read the embedding's input, so the union replaces all earlier steps.
        """
        from sklearn.pipeline import FeatureUnion, make_pipeline

        selector = make_column_selector(self.column_indices)
        appended = make_pipeline(selector, *self.make_sklearn_steps())
        return FeatureUnion([("learned", earlier_steps), ("added", appended)])


@dataclass(frozen=True, eq=False)
class Impute(Transform):
    """Replace each missing value with its column's fill value."""

    name, opcode = "fill", kernel.OP_IMPUTE
    fill_values: FloatArray  # (input_width,)
    #: The columns, ascending, for which a missing-value indicator (1 or 0) is appended.
    indicator_columns: IntArray = field(default_factory=lambda: np.empty(0, np.int64))

    def get_widths(self) -> tuple[int, int]:
        input_width = get_common_length(self.fill_values)
        valid_columns = np.intersect1d(self.indicator_columns, range(input_width))
        if not np.array_equal(self.indicator_columns, valid_columns):
            raise ValueError(
                f"expected strictly ascending indicator_columns in [0, {input_width}), "
                f"found {self.indicator_columns}"
            )
        return input_width, input_width + len(self.indicator_columns)

    def to_sklearn(self) -> Any:
        from sklearn.impute import SimpleImputer

        # These rows have `fill_values` as medians, and missing values in `indicator_columns`.
        rows = np.array([self.fill_values, self.fill_values])
        rows[1, self.indicator_columns.astype(np.int64)] = np.nan
        has_indicators = len(self.indicator_columns) > 0
        return SimpleImputer(strategy="median", add_indicator=has_indicators).fit(rows)


@dataclass(frozen=True, eq=False)
class OneHot(Transform):
    """One-hot encode the categorical columns, preserving the column order."""

    name, opcode = "one_hot", kernel.OP_ONE_HOT
    category_counts: IntArray  # (input_width,); 0 for a numeric column, which is unchanged

    def get_widths(self) -> tuple[int, int]:
        _check_counts(self.category_counts)
        input_width = get_common_length(self.category_counts)
        return input_width, int(np.maximum(self.category_counts, 1).sum())

    def to_sklearn(self) -> Any:
        categorical_columns = np.flatnonzero(self.category_counts)
        numeric_columns = np.flatnonzero(self.category_counts == 0)
        category_counts = self.category_counts[categorical_columns].astype(np.int64)
        encoder = make_one_hot_encoder(category_counts, sparse=False)
        transformers = [
            ("numbers", "passthrough", numeric_columns),
            ("categories", encoder, categorical_columns),
        ]
        source_columns = np.append(numeric_columns, np.repeat(categorical_columns, category_counts))
        transformer = make_ordered_column_transformer(transformers, source_columns)
        return transformer.fit(np.zeros((1, len(self.category_counts))))


@dataclass(frozen=True, eq=False)
class Scale(Transform):
    """Compute `(x - center) * factor`."""

    name, opcode = "scale", kernel.OP_SCALE
    center: FloatArray  # (input_width,)
    factor: FloatArray  # (input_width,); nonzero

    def get_widths(self) -> tuple[int, int]:
        width = get_common_length(self.center, self.factor)
        return width, width

    def to_sklearn(self) -> Any:
        return make_fitted_scaler(self.center, 1 / self.factor)


@dataclass(frozen=True, eq=False)
class Linear(Transform):
    """Compute `x @ matrix`."""

    name, opcode = "linear", kernel.OP_LINEAR
    matrix: FloatArray  # (input_width, output_width)

    def get_widths(self) -> tuple[int, int]:
        input_width, output_width = self.matrix.shape
        return input_width, output_width

    def to_sklearn(self) -> Any:
        return make_function_transformer(np.dot, b=self.matrix)


@dataclass(frozen=True, eq=False)
class Lookup(Transform):
    """Sum one vector from `table` for each input column.

    A category selects its row of `table`, and an unknown category adds nothing. A number is
    clipped to its outermost knots, and interpolates linearly between the rows of the adjacent
    knots. This equals a linear layer on a one-hot and piecewise linear encoding, but reads only
    the rows that contribute.
    """

    name, opcode = "lookup", kernel.OP_LOOKUP
    category_counts: IntArray  # (input_width,); 0 for a numeric column
    knot_counts: IntArray  # (input_width,); at least 2, or 0 for a categorical or ignored column
    knots: FloatArray  # (total knots,); ascending within each column
    table: FloatArray  # (total categories and knots, output_width); in column order

    def get_widths(self) -> tuple[int, int]:
        input_width = get_common_length(self.category_counts, self.knot_counts)
        table_row_count, output_width = self.table.shape
        _check_counts(np.append(self.category_counts, self.knot_counts))
        if (self.category_counts * self.knot_counts).any() or (self.knot_counts == 1).any():
            raise ValueError(
                "expected knot_counts of 0, or of at least 2 for a numeric column, "
                f"found {self.knot_counts}"
            )
        knot_count = self.knot_counts.sum()
        if get_common_length(self.knots) != knot_count:
            raise ValueError(f"expected {knot_count:.0f} knots, found {len(self.knots)}")
        entry_count = self.category_counts.sum() + knot_count
        if table_row_count != entry_count:
            raise ValueError(f"expected {entry_count:.0f} table rows, found {table_row_count}")
        if not (np.diff(self.knots)[~self._compute_first_knot_mask()[1:]] > 0).all():
            raise ValueError(
                f"expected strictly ascending knots within each column, found {self.knots}"
            )
        return input_width, output_width

    def to_sklearn(self) -> Any:
        """Return a Pipeline that encodes the columns and multiplies them by a weight matrix.

        Each knot is encoded as a ramp from 0 at the previous knot to 1 at this one, and is weighted
        by the difference of their table rows. The ramp of a column's first knot is always 1.
        """
        from sklearn.compose import ColumnTransformer
        from sklearn.pipeline import Pipeline
        from sklearn.utils.extmath import safe_sparse_dot

        category_counts = self.category_counts.astype(np.int64)
        knot_counts = self.knot_counts.astype(np.int64)
        is_first_knot = self._compute_first_knot_mask()
        is_knot_row = np.repeat(knot_counts > 0, category_counts + knot_counts)
        ramp_weights = self.table[is_knot_row]
        ramp_weights[~is_first_knot] -= np.roll(ramp_weights, 1, axis=0)[~is_first_knot]
        ramp_starts = np.roll(self.knots, 1)
        ramp_lengths = np.where(is_first_knot, 1.0, self.knots - ramp_starts)
        repeat_counts = knot_counts[knot_counts > 0]
        ramp_steps = [
            ("repeat", make_function_transformer(np.repeat, repeats=repeat_counts, axis=1)),
            ("scale", make_fitted_scaler(ramp_starts, ramp_lengths)),
            ("clip", make_function_transformer(np.clip, a_min=1.0 * is_first_knot, a_max=1.0)),
        ]
        one_hot_encoder = make_one_hot_encoder(category_counts[category_counts > 0], sparse=True)
        transformers = [
            ("numbers", Pipeline(ramp_steps), np.flatnonzero(knot_counts)),
            ("categories", one_hot_encoder, np.flatnonzero(category_counts)),
        ]
        encoder = ColumnTransformer(transformers).fit(np.zeros((1, len(category_counts))))
        if knot_counts.any():
            # `fit` cloned and refitted the scaler, so the original must be restored.
            encoder.named_transformers_["numbers"].steps[1] = ramp_steps[1]
        weights = np.vstack([ramp_weights, self.table[~is_knot_row]])
        linear_layer = make_function_transformer(safe_sparse_dot, b=weights)
        return Pipeline([("columns", encoder), ("sum", linear_layer)])

    def _compute_first_knot_mask(self) -> BoolArray:
        """Return a mask over `knots` that selects the first knot of each column."""
        columns = np.repeat(np.arange(len(self.knot_counts)), self.knot_counts.astype(np.int64))
        return np.diff(columns, prepend=-1) > 0


@dataclass(frozen=True, eq=False)
class Relu(Transform):
    """Compute `maximum(x, lower_bounds)`: ReLU units whose biases are folded into the bounds."""

    name, opcode = "rectify", kernel.OP_RELU
    lower_bounds: FloatArray  # (input_width,)

    def get_widths(self) -> tuple[int, int]:
        width = get_common_length(self.lower_bounds)
        return width, width

    def to_sklearn(self) -> Any:
        return make_function_transformer(np.clip, a_min=self.lower_bounds, a_max=None)


@dataclass(frozen=True, eq=False)
class RemapCategories(Transform):
    """Map the schema's category codes to the codes with which the later steps were fitted."""

    name, opcode = "recode", category_kernel.OP_REMAP_CATEGORIES
    category_counts: IntArray  # (input_width,); 0 for a column that is unchanged
    codes: FloatArray  # (total categories,); the output code for each input code

    def get_widths(self) -> tuple[int, int]:
        _check_counts(self.category_counts)
        width = get_common_length(self.category_counts)
        code_count = self.category_counts.sum()
        if get_common_length(self.codes) != code_count:
            raise ValueError(f"expected {code_count:.0f} codes, found {len(self.codes)}")
        return width, width

    @property
    def codes_by_column(self) -> dict[int, FloatArray]:
        """The output codes of each remapped column, keyed by column index."""
        code_arrays = np.split(self.codes, np.cumsum(self.category_counts[:-1]).astype(np.int64))
        return {column: codes for column, codes in enumerate(code_arrays) if len(codes)}

    def to_sklearn(self) -> Any:
        unchanged_columns = np.flatnonzero(self.category_counts == 0)
        transformers: list[tuple[str, Any, Any]] = [("kept", "passthrough", unchanged_columns)]
        for column, codes in self.codes_by_column.items():
            # At the points `xp`, interpolation is a table lookup that propagates NaN.
            lookup = make_function_transformer(
                np.interp, xp=np.arange(-1.0, len(codes)), fp=np.append(-1.0, codes)
            )
            transformers.append((f"x{column}", lookup, [column]))
        source_columns = np.append(unchanged_columns, np.flatnonzero(self.category_counts))
        transformer = make_ordered_column_transformer(transformers, source_columns)
        return transformer.fit(np.zeros((1, len(self.category_counts))))


@dataclass(frozen=True, eq=False)
class AppendIndicators(AppendTransform):
    """Append scaled indicator columns for categories that the earlier steps cannot distinguish."""

    name, opcode = "own_axes", category_kernel.OP_APPEND_INDICATORS
    category_codes: FloatArray  # (indicators,)
    indicator_scales: FloatArray  # (indicators,)
    input_width: IntArray  # (1,)

    def get_widths(self) -> tuple[int, int]:
        (input_width,) = self.input_width
        indicator_count = get_common_length(
            self.column_indices, self.category_codes, self.indicator_scales
        )
        return int(input_width), int(input_width) + indicator_count

    def make_sklearn_steps(self) -> list[Any]:
        return [
            make_function_transformer(np.isclose, b=self.category_codes, rtol=0),
            make_function_transformer(np.dot, b=np.diag(self.indicator_scales)),
        ]


@dataclass(frozen=True, eq=False)
class DateComponents(Transform):
    """Compute each output column from one input column, as its component type specifies.

    An acyclic component is clipped to its upper bound. A cyclic one is a function of the phase,
    `(floor(x / tick_seconds) - origin) % period`.
    """

    name, opcode = "calendar", date_kernel.OP_DATE_COMPONENTS
    component_types: IntArray  # (output_width,); the cyclic types last, in ascending order
    column_indices: IntArray  # (output_width,)
    tick_seconds: FloatArray  # (output_width,)
    periods: FloatArray  # (output_width,); in ticks
    origins: FloatArray  # (output_width,); in ticks
    upper_bounds: FloatArray  # (output_width,)
    input_width: IntArray  # (1,)

    def get_widths(self) -> tuple[int, int]:
        *component_arrays, (input_width,) = self.arrays.values()
        if not np.isin(self.column_indices, range(int(input_width))).all():
            raise ValueError(
                f"expected column_indices in [0, {input_width:.0f}), found {self.column_indices}"
            )
        sort_keys = np.maximum(self.component_types, date_kernel.COMPONENT_RECENCY)
        if not (np.diff(sort_keys) >= 0).all():
            raise ValueError(
                f"expected cyclic component_types last and ascending, found {self.component_types}"
            )
        if not (np.append(self.tick_seconds, self.periods) > 0).all():
            raise ValueError(
                "expected positive tick_seconds and periods, "
                f"found {self.tick_seconds} and {self.periods}"
            )
        return int(input_width), get_common_length(*component_arrays)

    def to_sklearn(self) -> Any:
        return make_date_component_union(
            component_types=self.component_types,
            column_indices=self.column_indices,
            tick_seconds=self.tick_seconds,
            periods=self.periods,
            origins=self.origins,
            upper_bounds=self.upper_bounds,
        )


def _check_counts(counts: IntArray) -> None:
    if ((counts < 0) | (counts % 1 != 0)).any():
        raise ValueError(f"expected non-negative integer category or knot counts, found {counts}")


def get_common_length(*vectors: Any) -> int:
    """Return the length of `vectors`. Raise ValueError unless all are 1-D and equally long."""
    if any(vector.shape != (vectors[0].size,) for vector in vectors):
        shapes = [vector.shape for vector in vectors]
        raise ValueError(f"expected 1-D arrays of equal length in a step, found shapes {shapes}")
    return len(vectors[0])
