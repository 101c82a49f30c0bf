"""Encoding of category and class values as codes, shared by every interface."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from math import inf, isinf, isnan, nan

import numpy as np

from knnserve.io import Column
from knnserve.io.float32 import find_float32_twin
from knnserve.io.output_escaping import unescape_formula
from knnserve.utils.arrays import FloatArray
from knnserve.utils.text_normalization import MISSING_TOKENS, normalize_category, normalize_text

Scalar = str | int | float | bool

#: The code of a value that matches no category, or more than one.
NO_MATCH = inf

_MAX_TEXT_LENGTH = 10_000
_INTEGER_PATTERN = re.compile(r"\+?(-?)0*([0-9]+?)(?:\.0*)?")
_NUMBER_PATTERN = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?")
_BOOLEAN_TOKENS = {"true": 1, "yes": 1, "false": 0, "no": 0}


class CategoryEncoder:
    """Encodes categories that are all strings, all booleans or all numbers.

    Any unambiguous variant is accepted: `NORTH` for `north`, 7 for `007`, `"2.0"` for 2, and 1,
    `"true"` or `"yes"` for true. A number also matches its value in float32. `missing_tokens` are
    missing values, unless they are categories.
    """

    def __init__(
        self, categories: Sequence[Scalar], missing_tokens: Collection[str] = MISSING_TOKENS
    ) -> None:
        self._is_text = any(isinstance(category, str) for category in categories[:1])
        self._categories = categories
        self._codes: dict[Scalar, float] = dict.fromkeys(missing_tokens, nan)
        self._codes.update(zip(categories, map(float, range(len(categories))), strict=True))
        self._is_binary = set(categories) <= {0, 1}

    def encode_value(self, value: object) -> float:
        """Return the code of `value`: NaN if it is missing, or `NO_MATCH` if it is unknown."""
        if isinstance(value, str):
            if (code := self._codes.get(value)) is not None:
                return code
            code = self._encode_text(value)
            return code if code != NO_MATCH else self._encode_float32_twin(value)
        if value is None:
            return nan
        if not isinstance(value, int | float) or not abs(value) < 1e300:
            return NO_MATCH
        if self._is_text:
            return self.encode_value(str(value).removesuffix(".0"))
        if isinstance(value, bool) and not self._is_binary:
            return NO_MATCH
        code = self._codes.get(value)
        return self._encode_float32_twin(str(value)) if code is None else code

    def _encode_float32_twin(self, text: str) -> float:
        """Match 0.1 to the category 0.10000000149011612, or the reverse."""
        is_number = len(text) <= 30 and _NUMBER_PATTERN.fullmatch(text)
        twin = find_float32_twin(float(text)) if is_number else None
        if twin is None:
            return NO_MATCH
        return self._codes.get(str(twin) if self._is_text else twin, NO_MATCH)

    def _encode_text(self, text: str) -> float:
        if len(text) > _MAX_TEXT_LENGTH:
            return NO_MATCH
        if (text := normalize_text(text)) in self._codes:
            return self._codes[text]
        key = _normalize_key(text)
        if self._is_text:
            if (
                key not in self._codes_by_normalized_key
                and (unescaped := unescape_formula(text)) != text
            ):
                # Columns that were copied from CSV output keep their formula escapes.
                return self._codes.get(
                    unescaped,
                    self._codes_by_normalized_key.get(_normalize_key(unescaped), NO_MATCH),
                )
            return self._codes_by_normalized_key.get(key, NO_MATCH)
        if self._is_binary and key in _BOOLEAN_TOKENS:
            return self._codes.get(_BOOLEAN_TOKENS[key], NO_MATCH)
        if len(key) > 300 or not _NUMBER_PATTERN.fullmatch(key):
            return NO_MATCH
        return self._codes.get(
            int(key) if _INTEGER_PATTERN.fullmatch(key) else float(key), NO_MATCH
        )

    @cached_property
    def _codes_by_normalized_key(self) -> dict[str, float]:
        codes: dict[str, float] = {}
        for code, category in enumerate(self._categories):
            key = _normalize_key(str(category))
            codes[key] = NO_MATCH if key in codes else float(code)
        return codes


def encode_categories(
    column: Column, categories: Sequence[Scalar], missing_tokens: Collection[str]
) -> FloatArray:
    """Return each cell's code in `categories`: NaN if missing, or `NO_MATCH` if unknown."""
    distinct_cells, cell_indices = column.factorize_cells()
    cells: list[str | float | None] = [*distinct_cells]
    if not isinstance(categories[0], str):
        # The decimal separator and the numeric missing-value tokens depend on the column.
        for index, number in enumerate(column.number_format.parse_cells(distinct_cells).tolist()):
            if not isinf(number):
                cells[index] = None if isnan(number) else number
    codes = map(CategoryEncoder(categories, missing_tokens).encode_value, cells)
    return np.fromiter(codes, np.float64, len(cells))[cell_indices]


def _normalize_key(text: str) -> str:
    """Return `text` without case and, for an integer, without leading or fractional zeros."""
    key = normalize_category(text)
    integer_match = _INTEGER_PATTERN.fullmatch(key) if len(key) <= 300 else None
    return integer_match[1] + integer_match[2] if integer_match else key
