"""The categorical feature type. A category is encoded as its code: its index in `categories`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from math import isnan, nan
from types import NoneType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from knnserve.errors import format_suggestion, format_value
from knnserve.io import Column
from knnserve.io.sentinels import Sentinels
from knnserve.schema.category_encoder import NO_MATCH, CategoryEncoder, Scalar, encode_categories
from knnserve.schema.feature import ExtremeValueMasker, ScalarFeature, compute_default_value
from knnserve.schema.numeric import SIMPLE_NUMBER
from knnserve.utils.arrays import FloatArray
from knnserve.utils.text_normalization import MISSING_TOKENS, normalize_text

#: The code of a tolerated unknown category. Every embedding maps it to the categories' center.
UNKNOWN_CATEGORY = -1.0
MAX_CATEGORIES = 1000
_MAX_LISTED_CATEGORIES = 10


@dataclass(frozen=True, kw_only=True)
class CategoricalFeature(ScalarFeature):
    """One of a fixed list of values.

    Attributes
    ----------
    categories : tuple
        The known values: all strings, all booleans or all numbers.
    """

    categories: tuple[Scalar, ...] = ()

    type_name = "category"
    error_type = "enum"
    supported_tolerances = frozenset({"gaps", "categories"})
    filter_kind = "category"

    @cached_property
    def _encoder(self) -> CategoryEncoder:
        return CategoryEncoder(self.categories)

    @property
    def bounds(self) -> tuple[float, float]:
        return (
            UNKNOWN_CATEGORY if self.accepts_unknown_categories else 0.0,
            self.category_count - 1.0,
        )

    @property
    def observed_bounds(self) -> tuple[float, float]:
        return 0.0, self.category_count - 1.0

    @property
    def category_count(self) -> int:
        return len(self.categories)

    def build_probe_values(self) -> FloatArray:
        return np.array([*range(self.category_count), nan])[:, None]

    def with_statistics(self, values: FloatArray, mask_extremes: ExtremeValueMasker) -> Self:
        default_value = compute_default_value(values[:, 0], self.category_count)
        return replace(self, default_value=default_value, nullable=bool(np.isnan(values).any()))

    def without_unused_categories(self, codes: FloatArray) -> Self:
        """Return a copy with only the categories that occur in `codes`."""
        counts = np.bincount(codes[codes >= 0].astype(np.int64))
        # The embedding treats a column without any category as continuous.
        return replace(self, categories=tuple(compress(self.categories, counts)) or ("",))

    def encode_value(self, value: object) -> float:
        code = self._encoder.encode_value(value)
        if code == NO_MATCH and self.accepts_unknown_categories and _is_possible_category(value):
            return UNKNOWN_CATEGORY
        if code == NO_MATCH or (code != code and not self.nullable):
            raise ValueError(f"{self.name}: expected a known category, found {format_value(value)}")
        return code

    def encode_table_column(
        self, column: Column, sentinels: Sentinels
    ) -> tuple[FloatArray, list[str]]:
        codes = encode_categories(column, self.categories, MISSING_TOKENS)
        if self.accepts_unknown_categories:
            codes[codes == NO_MATCH] = UNKNOWN_CATEGORY
        return codes, []

    def _encode_elements(self, elements: Sequence[Any]) -> FloatArray:
        """Encode each distinct element once."""
        # True and 1 are equal as keys, but only 1 can match a number.
        if len(elements) == 1 or {bool} < {*map(type, elements)} - {NoneType}:
            return super()._encode_elements(elements)
        distinct_elements = list(set(elements))
        distinct_codes = super()._encode_elements(distinct_elements).tolist()
        codes = dict(zip(distinct_elements, distinct_codes, strict=True))
        return np.fromiter(map(codes.__getitem__, elements), np.float64, len(elements))

    def encode_csv_cell(self, cell: str) -> float | None:
        if isinstance(self.categories[0], str) or cell.lower() in ("", "true", "false"):
            return self._encoder.encode_value(normalize_text(cell))
        return self._encoder.encode_value(float(cell)) if SIMPLE_NUMBER.fullmatch(cell) else None

    def decode_value(self, encoded: Sequence[float]) -> Scalar | None:
        code = encoded[0]
        return None if isnan(code) or code == UNKNOWN_CATEGORY else self.categories[int(code)]

    def decode_column(self, values: FloatArray) -> NDArray[Any]:
        choices = np.array([*self.categories, nan], dtype=object)
        return choices[np.nan_to_num(values[:, 0], nan=-1).astype(np.int64)]

    def parse_filter_value(self, value: Scalar) -> float:
        if (code := self._encoder.encode_value(value)) != NO_MATCH:
            return code
        hint = format_suggestion(str(value), list(map(str, self.categories)))
        example = format_value(self.categories[0])
        raise ValueError(f"expected a value such as {example}, found {format_value(value)}{hint}")

    def describe_values(self) -> str:
        prefix = "a category such as " if self.accepts_unknown_categories else "one of "
        formatted_categories = ", ".join(
            map(format_value, self.categories[:_MAX_LISTED_CATEGORIES])
        )
        unlisted_count = self.category_count - _MAX_LISTED_CATEGORIES
        return (
            prefix
            + formatted_categories
            + (f" and {unlisted_count} more" if unlisted_count > 0 else "")
        )

    def describe_error(self, value: object) -> str:
        message = super().describe_error(value)
        if not isinstance(value, str):
            return message
        strings = [category for category in self.categories if isinstance(category, str)]
        return message + format_suggestion(value, strings)

    @property
    def tensor_dtype(self) -> np.dtype[Any]:
        return np.array(self.categories).dtype

    def build_annotation(self, sentinels: Sentinels) -> Any:
        json_type = {str: "string", bool: "boolean"}.get(type(self.categories[0]), "number")
        if self.accepts_unknown_categories:
            return self.annotate_json_schema(
                {"type": json_type, "examples": list(self.categories)},
                "Any other category is accepted and flagged as unknown.",
            )
        json_schema = {"type": json_type, "enum": list(self.categories)}
        # Client generators derive member names from letters and digits, so "A+" and "A-" collide.
        member_names = {
            re.sub("[^a-z0-9]", "", str(category).lower()) for category in self.categories
        }
        if len(member_names) < self.category_count:
            json_schema["x-enum-varnames"] = [f"VALUE_{i}" for i in range(self.category_count)]
        return self.annotate_json_schema(json_schema, None)

    def build_card_fields(self) -> dict[str, Any]:
        return {"categories": list(self.categories)}


def _is_possible_category(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, int | float) and abs(value) < 1e300)
