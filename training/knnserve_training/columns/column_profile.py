"""The statistics of a column that type inference uses, and its encoding as categories."""

import re
from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from knnserve.errors import format_value
from knnserve.io import Column
from knnserve.io.date_parsing import DateFormat, detect_date_format
from knnserve.schema.category_encoder import Scalar, encode_categories
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve.utils.text_normalization import BOOLEAN_TOKENS, MISSING_TOKENS, normalize_category
from knnserve_training.columns.name_heuristics import DATE_TOKENS, QUANTITY_TOKENS, tokenize_name

_MAX_REPORTED_VARIANTS = 3
_SPREADSHEET_ERRORS = {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#SPILL!", "#VALUE!"}
#: Text that replaces a number in a numeric column, such as "-", "<0.01" or "unknown".
_PLACEHOLDER_PATTERN = re.compile(
    r"[-–—*/]+|#[A-Z].*|[<>≤≥]=? ?\d*[.,]\d+|(?i:unknown|missing|n\.?d\.?|bdl|<? ?lo[dq]|trace)"
)
_NUMBER_PREFIX = r"[(<>~≤≥$€£ -]*|(USD|EUR|GBP|CHF|JPY|CNY|INR|[A-Z]{1,2}\$|Rs\.?|kr\.?) ?"
#: One number with a unit, currency or sign. An arbitrary prefix is accepted only before a decimal
#: number, because letters before an integer form a code such as "S012".
_MEASUREMENT_PATTERN = re.compile(
    rf"({_NUMBER_PREFIX}|\D{{1,8}}(?=\d+[.,]\d))[\d.,]*\d( ?[^\d\s]{{1,8}}[23]?)?"
)
#: A column that has exactly one of these sets of values is case-insensitive.
_CASE_INSENSITIVE_PAIRS = [{"y", "n"}, {"m", "f"}, {"t", "f"}]


class ColumnProfile:
    """Numeric and text statistics of one column. The text statistics are computed lazily."""

    def __init__(
        self,
        column: Column,
        missing_tokens: Set[str] = MISSING_TOKENS,
        *,
        is_first_column: bool = False,
        has_header: bool = False,
    ) -> None:
        self.column = column.unpack_cells()
        self.name = column.name
        self.missing_tokens = missing_tokens
        #: Whether every preceding column of the table is ignored.
        self.is_first_column = is_first_column
        if column.has_name:
            self.name_tokens = tokenize_name(column.name)
        else:
            self.name_tokens = ["unnamed"] if has_header else []
        #: Shape (rows,). NaN is a missing value, and infinity is a non-numeric cell.
        self.numeric_values = self.column.parse_numbers()
        self.finite_values = self.numeric_values[np.isfinite(self.numeric_values)]
        self.non_numeric_count = int(np.isinf(self.numeric_values).sum())
        #: Whether a value is too large for float64 to represent every integer exactly.
        self.has_unsafe_integers = bool((np.abs(self.finite_values) >= 2**53).any())
        self.is_integral = bool((self.finite_values == np.rint(self.finite_values)).all())

    @cached_property
    def distinct_numbers(self) -> FloatArray:
        return np.unique(self.finite_values)

    @cached_property
    def _factorized_cells(self) -> tuple[list[str], IntArray]:
        """The distinct strings, including missing value tokens, and each row's index into them."""
        return self.column.factorize_cells()

    @cached_property
    def value_counts(self) -> dict[str, int]:
        """The row count of each distinct string that is not a missing value."""
        strings, codes = self._factorized_cells
        pairs = zip(strings, np.bincount(codes).tolist(), strict=True)
        return {value: count for value, count in pairs if value not in self.missing_tokens}

    @cached_property
    def non_numeric_value_counts(self) -> dict[str, int]:
        """The entries of `value_counts` that cannot be parsed as numbers."""
        is_non_numeric = np.isinf(self.column.number_format.parse_cells(list(self.value_counts)))
        return dict(compress(self.value_counts.items(), is_non_numeric.tolist()))

    @cached_property
    def non_missing_count(self) -> int:
        if self.non_numeric_count:
            return sum(self.value_counts.values())
        return len(self.finite_values)

    @property
    def distinct_count(self) -> int:
        if self.non_numeric_count or self.has_numeric_codes:
            return len(self.value_counts)
        return len(self.distinct_numbers)

    @property
    def has_single_value(self) -> bool:
        """Whether the column has one non-missing value once variants such as case are merged."""
        if self.distinct_count == 1:
            return True
        if not self.non_numeric_count or self.distinct_count >= 5:
            return False
        categories, _ = _merge_variants(self)
        return len(categories) == 1

    @cached_property
    def is_text(self) -> bool:
        """Whether the column is text, as opposed to numeric with some invalid cells."""
        if not self.non_numeric_count or not len(self.finite_values):
            return self.non_numeric_count > 0
        text_counts = self.non_numeric_value_counts
        distinct_number_count = len(self.distinct_numbers)
        has_separator_error = any(
            map(self.column.number_format.format_separator_error, sorted(text_counts)[:100])
        )
        if has_separator_error and not self.is_integral:
            return False
        is_quantity = distinct_number_count > 2 or not self.is_integral
        if is_quantity and all(map(_PLACEHOLDER_PATTERN.fullmatch, text_counts)):
            return False
        is_mostly_text = self.non_numeric_count > len(self.finite_values)
        if distinct_number_count <= (12 if self.is_integral else 2):
            # In categories such as 2, 3, 4 and "5more", the strings repeat as the numbers do.
            is_repeated = sum(count >= 3 for count in text_counts.values()) >= len(text_counts) / 2
            return is_mostly_text or (
                is_repeated and self.non_numeric_count >= self.non_missing_count / 20
            )
        if (
            self.is_integral
            and len(text_counts) > 20
            and self.non_numeric_count >= self.non_missing_count / 10
        ):
            return True  # These are alphanumeric codes, some of which have only digits.
        return is_mostly_text and len(text_counts) >= distinct_number_count

    @cached_property
    def has_unit_values(self) -> bool:
        """Whether the values are numbers with units, such as "12 mm".

        A column with few distinct values, such as "3 months" and "6 months", is categorical.
        """
        if self.distinct_count <= min(12, self.non_missing_count / 2):
            return False
        sample = sorted(self.value_counts)[:: 1 + self.distinct_count // 200]
        templates = {re.sub(r"-?[\d.,]*\d", "0", value) for value in sample}
        match_count = sum(bool(_MEASUREMENT_PATTERN.fullmatch(value)) for value in sample)
        return match_count >= 0.9 * len(sample) and len(templates) <= 6

    @cached_property
    def has_leading_zeros(self) -> bool:
        if isinstance(self.column.cells, np.ndarray):
            return False
        return bool(re.search(r"\0 *0\d", "\0".join(["", *self.column.to_strings()])))

    @cached_property
    def has_numeric_codes(self) -> bool:
        """Whether the values are equal-length digit strings that parsing as floats would alter."""
        is_quantity = (
            self.non_numeric_count
            or not self.is_integral
            or not QUANTITY_TOKENS.isdisjoint(self.name_tokens)
        )
        if is_quantity or not (self.has_unsafe_integers or self.has_leading_zeros):
            return False
        lengths = [min(len(value), 17) if value.isdecimal() else 0 for value in self.value_counts]
        row_counts_by_length = np.bincount(lengths, list(self.value_counts.values()))[1:]
        return bool(row_counts_by_length.max(initial=0) >= 0.9 * self.non_missing_count)

    @cached_property
    def date_format(self) -> DateFormat | None:
        """The detected date format, or None if the column does not contain dates."""
        tokens = self.name_tokens
        min_value = self.finite_values.min(initial=np.inf)
        has_date_token = not DATE_TOKENS.isdisjoint(tokens) and tokens[-2:] != ["to", "date"]
        has_timestamp_name = tokens[-1:] == ["at"] and min_value >= 1e8  # Such as "created_at".
        is_date_expected = has_date_token or has_timestamp_name
        if is_date_expected or self.non_numeric_count or (self.is_integral and min_value >= 1e7):
            return detect_date_format(self.column, expected=is_date_expected)
        return None

    @property
    def has_na_category(self) -> bool:
        """Whether "NA" occurs among codes such as "EU" and "APAC", and so is a category."""
        if not self.non_numeric_count:
            return False
        values = self.value_counts.keys() - {"NO", "YES", "OK"}
        codes = [code for code in values if len(code) <= 5 and code.isalpha() and code.isupper()]
        code_row_count = sum(self.value_counts[code] for code in codes)
        return (
            2 in map(len, codes)
            and code_row_count > self.non_missing_count / 2
            and "NA" in self._factorized_cells[0]
        )

    def compute_group_ids(self) -> IntArray:
        """Return a group ID for each row. Equal values share an ID; missing values never do."""
        strings, codes = self._factorized_cells
        ids_by_key: dict[str, int] = {}
        string_ids = np.array(
            [ids_by_key.setdefault(normalize_category(value), len(ids_by_key)) for value in strings]
        )
        is_missing = np.array([value in self.missing_tokens for value in strings])[codes]
        group_ids = np.where(is_missing, len(ids_by_key) + np.arange(len(codes)), string_ids[codes])
        return np.unique(group_ids, return_inverse=True)[1]


@dataclass(frozen=True)
class EncodedCategories:
    """A column encoded as category codes, with the notes for the model card."""

    #: Sorted, and either all strings, all booleans or all numbers.
    categories: tuple[Scalar, ...]
    #: Shape (rows,). Each row's index into `categories`, or NaN for a missing value.
    codes: FloatArray
    notes: list[str]


def factorize_categories(profile: ColumnProfile, *, allow_floats: bool) -> EncodedCategories:
    """Encode a column as categories. Non-integer numbers stay strings unless `allow_floats`."""
    notes: list[str] = []
    categories = _parse_typed_categories(profile, allow_floats)
    if categories is None:
        strings, notes = _merge_variants(profile)
        categories = list(strings)
    if errors := [category for category in categories if category in _SPREADSHEET_ERRORS]:
        notes.append(
            f"In column {format_value(profile.name)}, {format_value(errors[0])} is a spreadsheet "
            "error, and was encoded as a separate category. Correct or clear those cells."
        )
    if categories:
        codes = encode_categories(profile.column, categories, profile.missing_tokens)
    else:
        codes = profile.numeric_values
    return EncodedCategories(tuple(categories), codes, notes)


def _parse_typed_categories(profile: ColumnProfile, allow_floats: bool) -> list[Scalar] | None:
    """Return the sorted categories as booleans or numbers, or None if they must stay strings."""
    if profile.column.declared_type == "text" and not allow_floats:
        return None
    booleans = {
        BOOLEAN_TOKENS.get(normalize_category(value)) for value in profile.non_numeric_value_counts
    }
    # If the only other value is one number or boolean, "NA" is probably the second class.
    if len(profile.distinct_numbers) + len(booleans) < min(2, len(profile.value_counts)):
        return None
    if profile.non_numeric_count:
        is_boolean = not len(profile.finite_values) and None not in booleans
        return sorted(map(bool, booleans)) if is_boolean else None
    # Conversion to a number would lose a digit, a leading zero or a plus sign.
    is_lossy = (
        profile.has_unsafe_integers
        or profile.has_leading_zeros
        or any(value[0] == "+" for value in profile.value_counts)
    )
    if is_lossy or not (profile.is_integral or allow_floats):
        return None
    if profile.is_integral:
        return list(map(int, profile.distinct_numbers))
    numbers = profile.column.widen_floats().parse_numbers()
    return list(map(float, np.unique(numbers[np.isfinite(numbers)])))


def _merge_variants(profile: ColumnProfile) -> tuple[list[str], list[str]]:
    """Return the sorted distinct strings, and at most one note about their variants.

    Strings that `normalize_category` maps to one key are merged into the most frequent one.
    """
    counts = profile.value_counts
    variants_by_key: defaultdict[str, list[str]] = defaultdict(list)
    for value in counts:
        variants_by_key[normalize_category(value)].append(value)
    categories: list[str] = []
    messages: list[str] = []
    for key, variants in variants_by_key.items():
        canonical, *others = sorted(variants, key=lambda value: (-counts[value], value))
        others_text = " and ".join(map(format_value, others[:_MAX_REPORTED_VARIANTS]))
        # Case is significant in short codes such as the genotypes "Aa" and "AA". A variant that
        # occurs only once or twice is still treated as a typing error.
        is_short_code = (
            len(key) <= 2
            and key not in ("no", "ok")
            and set(variants_by_key) not in _CASE_INSENSITIVE_PAIRS
        )
        if is_short_code and any(counts[value] > 2 for value in others):
            categories += variants
            messages.append(
                f"{others_text} and {format_value(canonical)} differ only in case and were "
                "not merged"
            )
        else:
            categories.append(canonical)
            if others:
                messages.append(f"{others_text} was read as {format_value(canonical)}")
    if not messages:
        return sorted(categories), []
    summary = "; ".join(messages[:_MAX_REPORTED_VARIANTS])
    if len(messages) > _MAX_REPORTED_VARIANTS:
        summary += f"; and {len(messages) - _MAX_REPORTED_VARIANTS} more"
    return sorted(categories), [f"In column {format_value(profile.name)}, {summary}."]
