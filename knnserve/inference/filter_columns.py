"""The columns that neighbours can be filtered on, encoded as one number per reference row."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from knnserve.inference.metadata_columns import MetadataColumn
from knnserve.inference.state import ModelState
from knnserve.inference.subset_cache import SortedColumnIndex
from knnserve.io.float32 import restore_decimals
from knnserve.io.table import format_cell
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.category_encoder import NO_MATCH, CategoryEncoder, Scalar
from knnserve.schema.datetime import DatetimeFeature
from knnserve.schema.feature import FilterKind
from knnserve.schema.numeric import NumericFeature
from knnserve.utils.arrays import FloatArray
from knnserve.utils.text_normalization import MISSING_TOKENS, normalize_category

#: The key of a filter value that no reference row has.
UNMATCHED_KEY = -math.inf


@dataclass(frozen=True, eq=False)
class FilterColumn:
    """A feature, target or metadata column that `same` and `where` can name."""

    name: str
    column_type: FilterKind
    #: Returns each reference row's encoded value, or NaN if missing. Called lazily, and once.
    get_values: Callable[[], FloatArray]
    #: Encodes a user's filter value. Raises ValueError with a user-facing message if invalid.
    parse_value: Callable[[Scalar], float]
    #: A feature's column index in `values`. None for other columns, which a server allows in
    #: filters only if it exposes its rows.
    column_index: int | None = None
    #: The same column for the rows that precede these. See `build_filter_columns`.
    parent: "FilterColumn | None" = None
    text_encoder: "_TextColumnEncoder | None" = None

    @cached_property
    def sorted_index(self) -> SortedColumnIndex:
        parent_index = self.parent.sorted_index if self.parent else None
        return SortedColumnIndex(self.to_keys(self.get_values()), parent_index)

    def to_keys(self, values: FloatArray) -> FloatArray:
        """Return encoded `values` as `sorted_index` compares them: a float32 by its decimal."""
        return restore_decimals(values) if self.column_type == "number" else values


def build_filter_columns(
    state: ModelState, parents: Mapping[str, FilterColumn] = {}
) -> dict[str, FilterColumn]:
    """Return the filterable features, the target and the metadata columns, by name.

    If the rows of `state` were appended to other rows, `parents` has the columns of those.
    """
    definition = state.definition
    # A column with two roles is stored twice. Sorting its numeric or date version last makes that
    # version replace the text version in the returned dict.
    metadata_columns = sorted(
        state.metadata_columns, key=lambda column: column.spec.column_type != "text"
    )
    columns = [
        _build_metadata_filter_column(column, parents.get(column.spec.name))
        for column in metadata_columns
        if column.spec.name and column.spec.role not in ("row_id", "text")
    ]
    columns.append(_build_target_filter_column(state))
    offsets = definition.schema.column_offsets.tolist()
    columns += [
        FilterColumn(
            feature.name,
            feature.filter_kind,
            partial(_get_reference_column, state, column_index),
            feature.parse_filter_value,
            column_index,
        )
        for feature, column_index in zip(definition.features, offsets, strict=False)
        if feature.filter_kind
    ]
    return {column.name: replace(column, parent=parents.get(column.name)) for column in columns}


def _get_reference_column(state: ModelState, column_index: int) -> FloatArray:
    return state.reference_values[:, column_index]


def _build_target_filter_column(state: ModelState) -> FilterColumn:
    target = state.definition.target
    if not target.classes:
        parse_number = NumericFeature(target.name).parse_filter_value
        return FilterColumn(target.name, "number", lambda: state.targets, parse_number)
    parse_class = CategoricalFeature(target.name, categories=target.classes).parse_filter_value

    def parse_label_or_class(value: Scalar) -> float:
        return target.labels.index(value) if value in target.labels else parse_class(value)

    return FilterColumn(target.name, "category", lambda: state.targets, parse_label_or_class)


def _build_metadata_filter_column(
    column: MetadataColumn, parent: FilterColumn | None
) -> FilterColumn:
    spec = column.spec
    if spec.date_format:
        parse_date = DatetimeFeature(spec.name, date_format=spec.date_format).parse_filter_value
        return FilterColumn(spec.name, "date", lambda: column.numeric_values, parse_date)
    if spec.column_type == "number":
        parse_number = NumericFeature(spec.name).parse_filter_value
        return FilterColumn(spec.name, "number", lambda: column.numeric_values, parse_number)
    encoder = _TextColumnEncoder(column, parent.text_encoder if parent else None)
    return FilterColumn(
        spec.name, "category", encoder.get_row_codes, encoder.encode_value, text_encoder=encoder
    )


@dataclass(frozen=True, eq=False)
class _TextColumnEncoder:
    """Lazily encodes a text metadata column. Values that normalise equally have the same code."""

    column: MetadataColumn
    #: The encoder of the preceding rows, whose codes this one extends.
    parent: "_TextColumnEncoder | None" = None

    @cached_property
    def _encoding(self) -> tuple[dict[str, int], FloatArray]:
        """The code of each category that `parent` lacks, and the code of each row."""
        parent_codes = self.parent._encoding[0] if self.parent else {}
        codes: dict[str, int] = {}

        def assign_code(category: str) -> int:
            if category in parent_codes:
                return parent_codes[category]
            return codes.setdefault(category, len(parent_codes) + len(codes))

        texts = list(self.column)
        codes_by_text = {
            text: math.nan if text in MISSING_TOKENS else assign_code(normalize_category(text))
            for text in dict.fromkeys(texts)
        }
        return codes, np.fromiter(map(codes_by_text.__getitem__, texts), np.float64)

    @cached_property
    def _category_encoder(self) -> CategoryEncoder:
        return CategoryEncoder(list(self._encoding[0]))

    def get_row_codes(self) -> FloatArray:
        return self._encoding[1]

    def encode_value(self, value: Scalar) -> float:
        code = self._category_encoder.encode_value(value)
        if self.parent is None:
            return UNMATCHED_KEY if code == NO_MATCH else code
        parent_key = self.parent.encode_value(value)
        # An exact match takes precedence over a variant, such as "007" for "7".
        is_exact = format_cell(value) in self._encoding[0]
        if code != NO_MATCH and (is_exact or parent_key == UNMATCHED_KEY):
            return len(self.parent._encoding[0]) + code
        return parent_key
