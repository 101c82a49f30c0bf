"""The text feature type. Its columns are the output of a fitted `TextEncoder`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf, nan
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from knnserve.errors import format_value
from knnserve.io import Column
from knnserve.io.sentinels import Sentinels
from knnserve.schema.feature import INVALID, ExtremeValueMasker, Feature, is_missing
from knnserve.text.tokenization import is_blank
from knnserve.utils.arrays import FloatArray

if TYPE_CHECKING:
    # `Client` uses this module, and must not import Numba.
    from knnserve.text.encoder import TextEncoder

MAX_TEXT_LENGTH = 100_000

_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, kw_only=True)
class TextFeature(Feature):
    """A string of up to `MAX_TEXT_LENGTH` characters. A blank string is a missing value.

    The encoding cannot be inverted. A model stores its reference rows' texts in a metadata column,
    and a request's texts are read from its raw samples.
    """

    encoder: "TextEncoder"

    type_name = "text"
    error_type = "text_type"

    @property
    def width(self) -> int:
        return self.encoder.width

    @property
    def input_width(self) -> int:
        return 1

    @property
    def bounds(self) -> tuple[float, float]:
        return -inf, inf

    @property
    def observed_bounds(self) -> tuple[float, float]:
        return self.bounds

    @property
    def default_values(self) -> Sequence[float]:
        return (0.0,) * self.width

    def build_probe_values(self) -> FloatArray:
        return np.repeat([[0.0], [1.0], [nan]], self.width, axis=1)

    def with_statistics(self, values: FloatArray, mask_extremes: ExtremeValueMasker) -> Self:
        return replace(self, nullable=bool(np.isnan(values[:, 0]).any()))

    def encode_texts(self, texts: Sequence[str]) -> FloatArray:
        """Return an array of shape (texts, width), with a row of NaN for a blank text."""
        return self.encoder.encode(texts, blank_value=nan)

    def encode_validated(self, values: Sequence[Any]) -> FloatArray:
        return self.encode_texts([text or "" for text in values])

    def encode_value(self, value: object) -> Sequence[float]:
        row: list[float] = self.encode_texts([self._validate_text(value) or ""])[0].tolist()
        return row

    def _validate_text(self, value: object) -> str | None:
        """Return `value`, or None if it is missing. Raises ValueError if it is invalid."""
        if _is_valid_text(value) and not is_blank(cast(str, value)):
            return cast(str, value)
        if self.nullable and (value is None or _is_valid_text(value)):
            return None
        raise ValueError(f"{self.name}: {self.describe_error(value)}")

    def encode_table_column(
        self, column: Column, sentinels: Sentinels
    ) -> tuple[FloatArray, list[str]]:
        """Only a blank cell is missing, since "NA" or "null" may be what somebody wrote."""
        return self._encode_elements(column.to_strings()), []

    def _encode_elements(self, elements: Sequence[Any]) -> FloatArray:
        texts = [element if _is_valid_text(element) else None for element in elements]
        encoded = self.encode_validated(texts)
        for row, text in enumerate(texts):
            if text is None and not is_missing(elements[row]):
                encoded[row] = INVALID
        return encoded

    def decode_value(self, encoded: Sequence[float]) -> None:
        """Return None, because the text cannot be recovered from its encoding."""

    def describe_values(self) -> str:
        return f"a text of 1 to {MAX_TEXT_LENGTH:,} characters"

    def describe_error(self, value: object) -> str:
        if not isinstance(value, str | None):
            actual = f"{format_value(value)}, which is not a string"
        elif value and len(value) > MAX_TEXT_LENGTH:
            actual = f"{len(value):,} characters"
        elif surrogate := _SURROGATE_PATTERN.search(value or ""):
            actual = f"the lone surrogate U+{ord(surrogate[0]):X} at index {surrogate.start()}"
        else:
            actual = "null or a blank text; this feature had no missing values in training"
        return f"expected {self.expected_description}, found {actual}"

    def describe_cell_error(self, column: Column, cell: str) -> str:
        return self.describe_error(cell)

    @property
    def example_value(self) -> str:
        """A constant, since the reference rows' texts are private."""
        return "An example text"

    @property
    def tensor_dtype(self) -> np.dtype[Any]:
        return np.dtype(object)

    def build_annotation(self, sentinels: Sentinels) -> Any:
        """The text is only validated here. `encode_validated` encodes a whole batch at once."""
        json_schema: dict[str, Any] = {"type": "string", "maxLength": MAX_TEXT_LENGTH}
        if not self.nullable:
            json_schema |= {"minLength": 1, "pattern": r"\S"}
        description = "A text. A blank text is a missing value."
        return self.annotate_json_schema(json_schema, description, self._validate_text)

    def build_card_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"vocabulary_size": len(self.encoder.vocabulary)}
        if static_embedding := self.encoder.static_embedding:
            fields["text_encoder"] = static_embedding.name
        return fields


def _is_valid_text(value: object) -> bool:
    return (
        isinstance(value, str)
        and len(value) <= MAX_TEXT_LENGTH
        and (value.isascii() or not _SURROGATE_PATTERN.search(value))
    )
