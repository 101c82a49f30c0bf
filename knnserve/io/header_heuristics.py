"""Heuristics that classify a table's first rows as column names, titles, units or data."""

import re
from collections import Counter
from collections.abc import Callable
from itertools import pairwise, zip_longest
from statistics import median

from knnserve.io.multirow_header import get_cell_set
from knnserve.io.number_parsing import NumberFormat, is_missing_cell, is_number
from knnserve.io.row_source import TextRow

#: The header must be within this many non-empty rows of the top.
MAX_SEARCHED_ROWS = 60

_RULED_LINE_PATTERN = re.compile(r"[-=:+]{2,}")
_UNIT_PATTERN = re.compile(
    r"[(\[].*[)\]]|[-–%‰$€£¥°℃]|°.|[^\d\s#]{1,6}[23]?/[\w./ ]{1,8}|(units?|a\.u\.|% ?\w+)"
    r"|[kcdmµμunMG]?(m[²³23]?|g|l|s|mol|Pa|Hz|Wh?|V|A|J|N|bar|cal|B|t)|K|C|F|h|d|min|sec|pp[mbt]"
    r"|in|ft|lbs?|oz|mph|[rb]pm|psi|mmHg|deg|pcs|count|(year|yr|month|week|day|hour)s?|USD|EUR|GBP",
    re.IGNORECASE,
)


class RowProfile:
    """The first non-empty rows of a table, with the width and column types of a typical one."""

    def __init__(self, rows: list[TextRow], line_numbers: list[int]) -> None:
        self.rows = rows
        self.line_numbers = line_numbers
        # The typical row is measured below any titles and header rows.
        body = rows[min((len(rows) + 1) // 2, len(rows) - 1, MAX_SEARCHED_ROWS) :][:30]
        length_counts = Counter(map(len, body))
        self.column_count = max(length_counts, key=lambda length: (length_counts[length], length))
        self.median_non_empty_count = median(map(count_non_empty_cells, body))
        columns = zip(*(row for row in body if len(row) == self.column_count), strict=True)
        self.numeric_indices = [i for i, cells in enumerate(columns) if _is_mostly_numeric(cells)]

    def is_full_width(self, row: TextRow) -> bool:
        """Return whether `row` is as wide as the table, unlike a title or export metadata."""
        extra_count = get_used_width(row) - self.column_count - (row[0] == "#")
        if row[0].rstrip().endswith(":") and count_non_empty_cells(row) <= 2:
            return False
        return (
            len(row) >= self.column_count - 1
            and extra_count <= 0
            and 2 * count_non_empty_cells(row) > self.median_non_empty_count
        )

    def partition_cells(self, row: TextRow) -> tuple[list[str], list[str]]:
        """Return the numeric cells and the text cells that `row` has in the numeric columns."""
        # A cell such as "<0.01" or "<LOD" is neither a name nor a unit.
        cells = [
            row[i] for i in self.numeric_indices if i < len(row) and not row[i].startswith("<")
        ]
        numbers = [cell for cell in cells if is_number(cell)]
        return numbers, [
            cell for cell in cells if not is_missing_cell(cell) and not is_number(cell)
        ]

    def find_recurrences(self, row_index: int) -> list[bool]:
        """Return, for each categorical column, whether this row's value recurs below it."""
        numeric_indices = set(self.numeric_indices)
        columns = zip_longest(*self._get_rows_below(row_index), fillvalue="")
        recurrences = []
        for index, (cell, cells) in enumerate(zip(self.rows[row_index], columns, strict=False)):
            if index not in numeric_indices and not is_missing_cell(cell):
                distinct_cells = set(map(str.strip, cells))
                if cell.strip() in distinct_cells or 3 * len(distinct_cells) <= len(cells):
                    recurrences.append(cell.strip() in distinct_cells)
        return recurrences

    def _get_rows_below(self, row_index: int) -> list[TextRow]:
        """Return the later rows except duplicates, since concatenated files repeat the header."""
        return [row for row in self.rows[row_index + 1 :] if row != self.rows[row_index]]

    def is_header(self, row_index: int) -> bool | None:
        """Return True for a row of column names, False for data, and None if it is ambiguous."""
        row = self.rows[row_index]
        numbers, texts = self.partition_cells(row)
        if _is_axis_sequence(numbers) and not any(
            _is_axis_sequence(self.partition_cells(next_row)[0])
            for next_row in self.rows[row_index + 1 : row_index + 3]
        ):
            data_numbers = self.partition_cells(self.rows[-1])[0]
            is_integer_row = all(map(str.isdecimal, numbers))
            is_unlike_data = is_integer_row and not any(map(str.isdecimal, data_numbers[:-1]))
            return True if texts or len(numbers) > 6 or is_unlike_data else None
        if texts:
            # A token such as "5more" is data if it recurs further down in a numeric column.
            indices = [i for i in self.numeric_indices if i < len(row) and row[i] in texts[:3]]
            rows_below = self._get_rows_below(row_index)
            cells_below = {other[i] for other in rows_below for i in indices if i < len(other)}
            if cells_below.issuperset(texts[:3]):
                texts = []
        if texts and len(texts) >= len(numbers):
            return True if not numbers or not any(self.find_recurrences(row_index)) else None
        recurrences = self.find_recurrences(row_index)
        if not numbers:
            if not any(recurrences):
                return True
            return False if 2 * sum(recurrences) > len(recurrences) else None
        if any(recurrences):
            return False
        return None if texts or recurrences else False


def is_preamble_row(profile: RowProfile, row_index: int, header_index: int) -> bool:
    """Return whether a full-width row is not the header, given a candidate at `header_index`."""
    row, header = profile.rows[row_index], profile.rows[header_index]
    is_comment = row[0].startswith("#")
    has_group_names = count_distinct_cells(header) > count_distinct_cells(row)
    # An empty row separates export metadata from a table with numeric columns.
    is_separated = profile.line_numbers[header_index] > profile.line_numbers[header_index - 1] + 1
    return is_comment or has_group_names or (is_separated and bool(profile.numeric_indices))


def _is_ruled_line(profile: RowProfile, row_index: int) -> bool:
    """Match a row that has only cells such as "---", none of which recurs in its column."""
    cells = [cell.strip() for cell in profile.rows[row_index] if not is_missing_cell(cell)]
    if not cells or not all(map(_RULED_LINE_PATTERN.fullmatch, cells)):
        return False
    return not any(profile.find_recurrences(row_index))


def _is_units_row(profile: RowProfile, row_index: int) -> bool:
    """Match a row with no numbers, text in a numeric column, and a known unit in most cells."""
    cells = [cell.strip() for cell in profile.rows[row_index] if not is_missing_cell(cell)]
    texts = {text.strip() for text in profile.partition_cells(profile.rows[row_index])[1]}
    if not texts or any(map(is_number, cells)):
        return False
    if texts <= {"-", "–"}:
        return set(cells) <= texts  # In a row with other text, dashes are missing values.
    return 2 * sum(bool(_UNIT_PATTERN.fullmatch(cell)) for cell in cells) > len(cells)


#: The predicate for each type of non-sample row directly below the header. Messages show the keys.
SUBHEADER_RULES: dict[str, Callable[[RowProfile, int], bool]] = {
    "ruled line": _is_ruled_line,
    "units": _is_units_row,
}


def match_subheader_rule(profile: RowProfile, row_index: int) -> str | None:
    """Return the name of the first of `SUBHEADER_RULES` that the row matches, or None."""
    rules = SUBHEADER_RULES.items()
    return next((name for name, is_match in rules if is_match(profile, row_index)), None)


def get_used_width(row: TextRow) -> int:
    """Return the number of cells up to and including the last non-empty one."""
    return next((end for end in range(len(row), 0, -1) if row[end - 1].strip()), 0)


def count_distinct_cells(row: TextRow) -> int:
    return len(get_cell_set(row))


def count_non_empty_cells(row: TextRow) -> int:
    return sum(map(bool, map(str.strip, row)))


def _is_mostly_numeric(cells: tuple[str, ...]) -> bool:
    sample = [cell for cell in cells if not is_missing_cell(cell)][:15]
    return 2 * sum(map(is_number, sample)) > len(sample)


def _is_axis_sequence(cells: list[str]) -> bool:
    """Return whether `cells` resemble numeric column names, such as indices, years or wavelengths.

    A short sequence must increase in equal steps. A long one only has to be strictly monotonic.
    """
    if len(cells) < 3:
        return False
    steps = [
        b - a for a, b in pairwise(map(NumberFormat(ambiguous_separators=".,").parse_cell, cells))
    ]
    if len(steps) >= 12:
        return all(step > 0 for step in steps) or all(step < 0 for step in steps)
    return steps[0] > 0 and all(abs(step - steps[0]) < 0.01 * steps[0] for step in steps)
