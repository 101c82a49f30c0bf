"""The numeric feature type. A number is its own encoding."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isinf, isnan, nan
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from knnserve.errors import format_value
from knnserve.io import Column
from knnserve.io.number_parsing import NumberFormat
from knnserve.io.options import MAX_MAGNITUDE
from knnserve.io.sentinel_decoding import decode_numeric_column
from knnserve.io.sentinels import Sentinels
from knnserve.schema.category_encoder import Scalar
from knnserve.schema.feature import (
    INVALID,
    ExtremeValueMasker,
    ScalarFeature,
    compute_default_value,
    compute_range,
)
from knnserve.utils.arrays import FloatArray
from knnserve.utils.text_normalization import MISSING_TOKENS

#: A number that has the same value in every number format with a decimal point.
SIMPLE_NUMBER = re.compile(r"-?+[0-9]{1,99}+(?:\.[0-9]{1,99}+)?+(?:[eE][+-]?+[0-9]{1,2}+)?+")

_TENSOR_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan", re.ASCII | re.IGNORECASE)
# A filter operand such as 1,500 has no other cells to show what its comma separates.
_FILTER_NUMBER_FORMAT = NumberFormat(ambiguous_separators=",")
_MAX_YEAR = 2200.0


@dataclass(frozen=True, kw_only=True)
class NumericFeature(ScalarFeature):
    """A real number.

    Attributes
    ----------
    observed : (float, float)
        The range of the reference rows. A value outside it is flagged as extrapolated.
    limits : (float, float)
        The accepted range, unless "limits" is tolerated.
    margin : float or None
        How far `limits` extends beyond `observed`, as a multiple of the observed range. None if
        the user set the limits.
    is_year : bool
        Whether the values are calendar years, so that the upper limit must allow future years.
    """

    observed: tuple[float, float] = (0.0, 0.0)
    limits: tuple[float, float] = (0.0, 0.0)
    margin: float | None = None
    is_year: bool = False

    type_name = "number"
    error_type = "float_type"
    supported_tolerances = frozenset({"gaps", "limits"})
    is_numeric = True
    filter_kind = "number"

    @property
    def bounds(self) -> tuple[float, float]:
        return (-MAX_MAGNITUDE, MAX_MAGNITUDE) if "limits" in self.tolerates else self.limits

    @property
    def observed_bounds(self) -> tuple[float, float]:
        return self.observed

    def build_probe_values(self) -> FloatArray:
        return np.array([*self.observed, *self.limits, nan])[:, None]

    def with_statistics(self, values: FloatArray, mask_extremes: ExtremeValueMasker) -> Self:
        column = values[:, 0]
        observed = compute_range(mask_extremes(column))
        low, high = self.limits if self.margin is None else _widen_range(*observed, self.margin)
        return replace(
            self,
            default_value=compute_default_value(column, 0),
            nullable=bool(np.isnan(column).any()),
            observed=observed,
            limits=(low, max(high, _MAX_YEAR) if self.is_year else high),
        )

    def encode_value(self, value: object) -> float:
        if self.nullable and (
            value is None or (isinstance(value, str) and value in MISSING_TOKENS)
        ):
            return nan
        low, high = self.bounds
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise ValueError(f"{self.name}: expected a number, found {type(value).__name__}")
        if not low <= value <= high:
            raise ValueError(f"{self.name}: expected {low} to {high}, found {format_value(value)}")
        return float(value)

    def encode_table_column(
        self, column: Column, sentinels: Sentinels
    ) -> tuple[FloatArray, list[str]]:
        return decode_numeric_column(column, self.name, sentinels, self.observed[0])

    def encode_tensor(self, tensor: NDArray[Any], *, has_text_numbers: bool = False) -> FloatArray:
        if has_text_numbers:
            return np.array([*map(parse_tensor_text, tensor.tolist())], np.float64)
        return super().encode_tensor(tensor) if tensor.dtype == object else tensor

    def encode_csv_cell(self, cell: str) -> float | None:
        if not cell:
            return nan
        return float(cell) if SIMPLE_NUMBER.fullmatch(cell) else None

    def decode_value(self, encoded: Sequence[float]) -> float | None:
        return None if isnan(encoded[0]) else encoded[0]

    def decode_column(self, values: FloatArray) -> FloatArray:
        return values[:, 0]

    def serialize_table_column(self, column: Column, sentinels: Sentinels) -> list[Any]:
        """A cell that is not a number is sent as text, so that the server's error quotes it."""
        numbers, _ = self.encode_table_column(column, sentinels)
        cells: list[Any] = numbers.tolist()
        for row in np.flatnonzero(np.isinf(numbers)).tolist():
            cells[row] = column.get_cell(row)
        return cells

    def parse_filter_value(self, value: Scalar) -> float:
        text = str(value)
        is_simple = SIMPLE_NUMBER.fullmatch(text)
        number = float(text) if is_simple else _FILTER_NUMBER_FORMAT.parse_cell(text)
        if isinf(number):
            raise ValueError(f"expected a number such as 1500.5, found {format_value(value)}")
        return number

    def describe_values(self) -> str:
        if "limits" in self.tolerates:
            return "a number"
        return "a number from {} to {}".format(*map(format_value, self.limits))

    def describe_error(self, value: object) -> str:
        message = super().describe_error(value)
        is_too_large = isinstance(value, float | int) and abs(value) > MAX_MAGNITUDE
        if is_too_large and "limits" in self.tolerates:
            return f"{message}, whose absolute value exceeds {MAX_MAGNITUDE:g}"
        return message

    def describe_cell_error(self, column: Column, cell: str) -> str:
        return column.number_format.format_separator_error(cell) or self.describe_error(
            cell.strip()
        )

    @property
    def example_value(self) -> float:
        """The median, clipped to the limits."""
        return min(max(_round_noise(self.default_value), self.limits[0]), self.limits[1])

    @property
    def tensor_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float64)

    def build_annotation(self, sentinels: Sentinels) -> Any:
        """Pydantic checks the bounds natively, which is much faster than `encode_value`."""
        annotation: Any = Annotated[float, Field(ge=self.bounds[0], le=self.bounds[1])]
        description = "Observed from {} to {}.".format(*map(format_value, self.observed))
        if self.nullable:
            annotation = annotation | None
        if missing_codes := sentinels.missing_numbers:
            validator = BeforeValidator(partial(_replace_missing_code, missing_codes))
            annotation = Annotated[annotation, validator]
            description += f" Read as null: {', '.join(map(format_value, missing_codes))}."
        return Annotated[annotation, Field(title=self.name, description=description)]

    def build_card_fields(self) -> dict[str, Any]:
        return {"observed": list(self.observed), "limits": list(self.limits)}

    @classmethod
    def from_card(cls, entry: Mapping[str, Any]) -> Self:
        return cls(entry["name"], observed=tuple(entry["observed"]))


def _replace_missing_code(missing_codes: tuple[float, ...], value: object) -> object:
    return None if type(value) in (int, float) and value in missing_codes else value


def parse_tensor_text(text: str | None) -> float:
    if not text:
        return nan
    return float(text) if _TENSOR_NUMBER.fullmatch(text) else INVALID


def _round_noise(number: float) -> float:
    """Round to 12 significant digits, so that the number equals its form in messages."""
    return float(f"{number:.12g}")


def _widen_range(minimum: float, maximum: float, margin: float) -> tuple[float, float]:
    """Extend both ends by `margin` times the range. A non-negative range stays non-negative."""
    padding = min(margin * (maximum - minimum), 1e150)
    low, high = _round_noise(minimum - padding), _round_noise(maximum + padding)
    if not padding or low > minimum or high < maximum:
        low, high = minimum - padding, maximum + padding
    return (max(low, 0.0) if minimum >= 0 else low), high
