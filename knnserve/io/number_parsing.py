"""Parsing of localized numbers: decimal commas, thousands separators, currency and percent."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf, nan

import numpy as np

from knnserve.errors import format_option, format_value
from knnserve.io.arrow_strings import ArrowStrings
from knnserve.utils.arrays import FloatArray
from knnserve.utils.text_normalization import MISSING_TOKENS, normalize_text

#: The parsed value of a cell that is neither a number nor missing. "inf" is such a cell.
UNPARSABLE = inf

_MISSING_NUMBER_TOKENS = MISSING_TOKENS | {
    "None",
    "na",
    "NAN",
    "N/a",
    "n.a.",
    "N.A.",
    "<null>",
    ".",
}
_MISSING_TO_NAN = dict.fromkeys(_MISSING_NUMBER_TOKENS, "nan")
_HOMOGLYPHS_TO_ASCII = str.maketrans("−–’．，－＋％", "--'.,-+%")
_UNIT_SYMBOL_PATTERN = re.compile("[%$€£¥₹]")
_MAX_CELL_LENGTH = 400
#: Matches a number such as 1,234, whose separator may precede either decimals or thousands.
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")


def _compile_number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands} ']\d{{3}})+"
    if thousands == ",":
        grouped += r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # Indian digit grouping, as in 12,34,567.
    integer, point = rf"(?:\d+|{grouped})", re.escape(decimal)
    return re.compile(rf"[+-]?(?:{integer}(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?")


# Both dictionaries are keyed by the decimal separator.
_NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}
_TO_FLOAT_SYNTAX = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


@dataclass(frozen=True)
class NumberFormat:
    """The number format of one column."""

    decimal_separator: str = "."
    #: The separators that may precede either decimals or thousands in a cell such as 1,234.
    ambiguous_separators: str = ""
    #: The percent or currency symbol of the column's cells.
    unit_symbol: str = ""
    #: Whether the user can set the `decimal` option, so that errors may suggest it.
    has_decimal_option: bool = field(default=False, compare=False)

    def parse_cells(self, cells: Sequence[str]) -> FloatArray:
        """Parse `cells`, with NaN for a missing value and `UNPARSABLE` for an invalid cell."""
        if isinstance(cells, ArrowStrings):
            return self._parse_with_arrow(cells)
        if (normalized := self._to_float_syntax(cells)) is not None:
            with suppress(ValueError):
                return np.fromiter(map(float, normalized), np.float64, len(cells))
            with suppress(ValueError):
                substituted = map(_MISSING_TO_NAN.get, normalized, normalized)
                return np.fromiter(map(float, substituted), np.float64, len(cells))
        values_by_cell = {cell: self.parse_cell(cell) for cell in set(cells)}
        return np.fromiter(map(values_by_cell.__getitem__, cells), np.float64, len(cells))

    def _to_float_syntax(self, cells: Sequence[str]) -> Sequence[str] | None:
        """Return strings on which `float` agrees with `parse_cell` or raises, or else None."""
        text = "\0".join(cells)
        if (
            self.unit_symbol
            or "_" in text
            or any(map(text.__contains__, self.ambiguous_separators))
        ):
            return None
        if _has_long_cell(text):
            return None
        if self.decimal_separator == ".":
            return cells
        return None if "." in text or not cells else text.replace(",", ".").split("\0")

    def _parse_with_arrow(self, cells: ArrowStrings) -> FloatArray:
        """Parse the simple cells with Arrow, and fall back to `parse_cell` for the others."""
        normalized = cells
        candidate_mask = cells.byte_lengths <= _MAX_CELL_LENGTH
        if self.unit_symbol:
            exponent = ""
            if self.unit_symbol == "%":
                candidate_mask &= cells.match_last_byte(b"%")
                exponent = "e-2"
            normalized = cells.apply_function(
                "replace_substring",
                pattern=self.unit_symbol,
                replacement=exponent,
                max_replacements=1,
            )
        if self.decimal_separator == "," or "." in self.ambiguous_separators:
            # Any separator except an unambiguous decimal comma becomes "!", which Arrow rejects.
            has_decimal_comma = (
                self.decimal_separator == "," and "," not in self.ambiguous_separators
            )
            translation = bytes.maketrans(b".,", b"!." if has_decimal_comma else b"!!")
            normalized = ArrowStrings.from_offsets(
                normalized.data.translate(translation), normalized.offsets
            )
        numbers = normalized.parse_floats(candidate_mask)
        unparsed_mask = np.isnan(numbers)
        if unparsed_mask.any() and len(
            indices := np.flatnonzero(unparsed_mask & (cells.byte_lengths > 0))
        ):
            distinct_cells, codes = cells.take(indices).factorize_cells()
            numbers[indices] = np.array(list(map(self.parse_cell, distinct_cells)))[codes]
        return numbers

    def parse_cell(self, cell: str) -> float:
        """Parse one cell, with NaN for a missing value and `UNPARSABLE` for an invalid cell."""
        text = _normalize_cell(cell)
        if (
            text in _MISSING_NUMBER_TOKENS
            or text == self.decimal_separator
            or text.lower().lstrip("+-") == "nan"
        ):
            return nan
        if self.unit_symbol == "%" and "%" not in text:
            return UNPARSABLE
        text = text.replace(self.unit_symbol, "", 1).strip()
        if self._is_ambiguous(text):
            return UNPARSABLE
        for decimal in ".," if self.ambiguous_separators == ".," else self.decimal_separator:
            if _NUMBER_PATTERNS[decimal].fullmatch(text):
                literal = text.translate(_TO_FLOAT_SYNTAX[decimal])
                # Unlike division by 100, an exponent gives exactly the float a spreadsheet stores.
                exponent = "e-2" if self.unit_symbol == "%" else ""
                with suppress(ValueError):
                    return float(literal + exponent)
        return UNPARSABLE

    def _is_ambiguous(self, text: str) -> bool:
        match = _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text) if self.ambiguous_separators else None
        return match is not None and match[1] in self.ambiguous_separators

    def format_separator_error(self, cell: str) -> str | None:
        """Return the error message if `cell` is invalid only because of its decimal separator."""
        text = _strip_unit_symbol(cell)
        if self._is_ambiguous(text):
            integer, fraction = re.sub("[.,]", "", text), text.replace(",", ".")
            hint = (
                f", or specify {format_option('decimal', '.')} or {format_option('decimal', ',')}"
            )
            return (
                f"{format_value(cell)} may mean {integer} or {fraction}, since the decimal "
                f"separator is ambiguous. Write {integer} or {fraction}0"
                f"{hint if self.has_decimal_option else ''}"
            )
        other_decimal = "," if self.decimal_separator == "." else "."
        is_valid = _NUMBER_PATTERNS[self.decimal_separator].fullmatch(text)
        if not is_valid and _NUMBER_PATTERNS[other_decimal].fullmatch(text):
            hint = (
                f", or specify {format_option('decimal', other_decimal)}"
                if self.has_decimal_option
                else ""
            )
            return (
                f"expected a number with {format_value(self.decimal_separator)} as its decimal "
                f"mark, found {format_value(cell)}. "
                f"Use the same decimal mark in every cell{hint}"
            )
        return None


def _has_long_cell(text: str) -> bool:
    """Return whether any NUL-separated cell in `text` exceeds `_MAX_CELL_LENGTH`."""
    start = 0
    while len(text) - start > _MAX_CELL_LENGTH:
        start = text.rfind("\0", start, start + _MAX_CELL_LENGTH + 1) + 1
        if not start:
            return True
    return False


def _normalize_cell(cell: str) -> str:
    """Strip `cell` and convert homoglyphs to ASCII. An overlong cell becomes a non-number."""
    if len(cell) > _MAX_CELL_LENGTH:
        cell = cell.strip()
        return cell if len(cell) <= _MAX_CELL_LENGTH else "too long"
    return cell.strip() if cell.isascii() else normalize_text(cell).translate(_HOMOGLYPHS_TO_ASCII)


def _strip_unit_symbol(cell: str) -> str:
    return _UNIT_SYMBOL_PATTERN.sub("", _normalize_cell(cell), count=1).strip()


def is_missing_cell(cell: str) -> bool:
    """Return whether `cell` denotes a missing value in a numeric column."""
    return cell.strip() in _MISSING_NUMBER_TOKENS


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number in any supported format."""
    if cell.replace(".", "", 1).isdecimal():
        return True
    text = _strip_unit_symbol(cell)
    return any(pattern.fullmatch(text) for pattern in _NUMBER_PATTERNS.values())


def format_unambiguous_number(number: float) -> str:
    """Format `number` so that its point cannot be a thousands separator: 1.234 becomes 1.2340."""
    text = repr(number).removesuffix(".0")
    return text + "0" if _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text) else text


def _infer_decimal_separator(cells: Sequence[str]) -> str | None:
    """Return the most common decimal separator among the first unambiguous cells, or None."""
    all_text = "".join(cells)
    if "." not in all_text and "," not in all_text:
        return None
    counts: Counter[str] = Counter()
    for cell in cells:
        if "." in cell or "," in cell:
            text = _strip_unit_symbol(cell)
            matches = [key for key, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(text)]
            if len(matches) == 1:
                counts[matches[0]] += 1
                if counts[matches[0]] == 5:
                    break
    return max(counts, key=counts.__getitem__, default=None)


def _infer_unit_symbol(cells: Sequence[str]) -> str:
    """Return the most common unit symbol of the non-missing `cells`, which may be ""."""
    if not _UNIT_SYMBOL_PATTERN.search("".join(cells).replace("％", "%")):
        return ""
    texts = (_normalize_cell(cell) for cell in cells if not is_missing_cell(cell))
    counts = Counter("".join(_UNIT_SYMBOL_PATTERN.findall(text)[:1]) for text in texts)
    return counts.most_common(1)[0][0]


def infer_number_formats(
    columns: Sequence[Sequence[str]],
    field_separator: str | None,
    decimal_separator: str | None,
    *,
    has_decimal_option: bool = False,
) -> list[NumberFormat]:
    """Infer each column's number format from its cells, or else from the other columns."""
    decimals = [decimal_separator or _infer_decimal_separator(cells) for cells in columns]
    distinct_decimals = {decimal for decimal in decimals if decimal}
    number_formats = []
    for cells, decimal in zip(columns, decimals, strict=True):
        ambiguous = ""
        if decimal is None and len(distinct_decimals) == 1:
            (decimal,) = distinct_decimals
            # In a comma-separated file, a decimal comma in one other column is too little
            # evidence to read 1.234 as 1234.
            if decimal == field_separator and any("." in cell for cell in cells):
                ambiguous = ".," if decimals.count(decimal) == 1 else ""
        elif decimal is None and (field_separator != "," or distinct_decimals):
            is_point_ambiguous = (
                field_separator == ";" or distinct_decimals or _has_three_digit_integer(cells)
            )
            ambiguous = ".," if is_point_ambiguous else ","
        unit_symbol = _infer_unit_symbol(cells)
        number_formats.append(
            NumberFormat(decimal or ".", ambiguous, unit_symbol, has_decimal_option)
        )
    return number_formats


def _has_three_digit_integer(cells: Sequence[str]) -> bool:
    """Return whether there is a cell such as 985, which suggests that 1.065 could mean 1065."""
    return any(len(cell) == 3 and cell.isdecimal() for cell in cells)
