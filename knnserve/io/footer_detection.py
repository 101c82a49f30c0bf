"""Detection of footer rows: totals, summary statistics and footnotes.

Dropping a real sample is worse than keeping a footer, so every rule requires positive evidence.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isclose

import numpy as np

from knnserve.io.number_parsing import NumberFormat, is_missing_cell, is_number
from knnserve.io.row_source import TextRow
from knnserve.io.totals_detection import (
    TOTAL_LABEL_PATTERN,
    ColumnStatistics,
    is_doubling_series,
    normalize_row_label,
)

#: The maximum number of rows in a footer.
MAX_FOOTER_ROWS = 12

_UNAMBIGUOUS_STATISTIC_PATTERN = re.compile(
    r"median|variance|std?\.? ?dev|(standard|std\.?) (deviation|error)"
)
#: The `ColumnStatistics` attribute for each label that could also be data, such as a rating.
_AMBIGUOUS_STATISTIC_LABELS = {
    **dict.fromkeys(["mean", "average", "avg", "mittelwert", "moyenne", "promedio"], "means"),
    **dict.fromkeys(["平均", "平均值", "all"], "means"),
    **dict.fromkeys(["min", "minimum"], "minimums"),
    **dict.fromkeys(["max", "maximum"], "maximums"),
    **dict.fromkeys(["n", "count"], "numeric_counts"),
    **dict.fromkeys(["sd", "std"], "standard_deviations"),
}
_FOOTNOTE_PATTERN = re.compile(
    r"```|[*†©]|#\s|[-=+]{3}|\(?\d+ (rows?|records?)\b|(sources?|notes?|quelle|注)\s*[:：]"
    r"|(generated|exported|printed|end of)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class FooterCandidate:
    """One of the last rows of a table, which may belong to a footer."""

    cells: TextRow
    number_formats: Sequence[NumberFormat]
    #: Whether an empty row immediately precedes this one.
    has_blank_row_above: bool

    @cached_property
    def numeric_cells(self) -> dict[int, float]:
        """The value of each numeric cell, by column index."""
        parsed = map(NumberFormat.parse_cell, self.number_formats, self.cells)
        return {index: number for index, number in enumerate(parsed) if np.isfinite(number)}

    @cached_property
    def text_cells(self) -> list[tuple[int, str]]:
        """The (column index, normalized text) of each cell that is neither numeric nor missing."""
        return [
            (index, normalize_row_label(cell))
            for index, cell in enumerate(map(str.strip, self.cells))
            if not is_missing_cell(cell) and not is_number(cell) and cell not in "-–"
        ]

    @property
    def label(self) -> str:
        """The only text cell, normalized, or "" unless there is exactly one."""
        return self.text_cells[0][1] if len(self.text_cells) == 1 else ""

    def has_unseen_label(self, statistics: ColumnStatistics) -> bool:
        """Return whether the first text cell does not occur in its column in the rows above."""
        return self.text_cells[0] not in statistics.seen_labels


def _is_total_row(row: FooterCandidate, statistics: ColumnStatistics, _is_in_footer: bool) -> bool:
    """Match a row whose only text is a label such as "Total" that is new in its column.

    A company may be named "Total", so the row is not matched if every number is too small to be a
    sum, unless the numbers are the column means.
    """
    if not (TOTAL_LABEL_PATTERN.fullmatch(row.label) and row.has_unseen_label(statistics)):
        return False
    is_too_small = [
        statistics.minimums[index] >= 0 and number < statistics.maximums[index]
        for index, number in row.numeric_cells.items()
    ]
    return not (is_too_small and all(is_too_small)) or _is_statistic_match(row, statistics, "means")


def _is_statistic_row(
    row: FooterCandidate, statistics: ColumnStatistics, is_in_footer: bool
) -> bool:
    """Match a row whose only text is the name of a statistic that is new in its column.

    An ambiguous label such as "Max" must also be in an otherwise numeric first column, follow
    another footer row, or agree with the computed statistic.
    """
    statistic = _AMBIGUOUS_STATISTIC_LABELS.get(row.label)
    has_statistic_label = statistic or _UNAMBIGUOUS_STATISTIC_PATTERN.fullmatch(row.label)
    if not (has_statistic_label and row.has_unseen_label(statistics)):
        return False
    is_in_numeric_column = (
        row.text_cells[0][0] == 0 and statistics.numeric_counts[0] == statistics.row_count
    )
    if not statistic or is_in_numeric_column or is_in_footer:
        return True
    return _is_statistic_match(row, statistics, statistic)


def _is_sum_row(row: FooterCandidate, statistics: ColumnStatistics, _is_in_footer: bool) -> bool:
    """Match a row of mostly exact column sums whose first text cell, if any, is new."""
    return (not row.text_cells or row.has_unseen_label(statistics)) and _is_sum_match(
        row, statistics, isclose
    )


def _is_footnote_row(
    row: FooterCandidate, statistics: ColumnStatistics, is_in_footer: bool
) -> bool:
    """Match a row of text that is new in its column.

    It must start like a footnote ("Source:", "*"), or be a single cell below an empty row or
    another footer row.
    """
    column_count = len(row.number_formats)
    cells = [cell.strip() for cell in row.cells if cell.strip()]
    if (
        column_count < 2
        or not row.text_cells
        or is_number(cells[0])
        or not row.has_unseen_label(statistics)
    ):
        return False
    if _FOOTNOTE_PATTERN.match(" ".join(cells)):
        return len(cells) == 1 or len(row.cells) != column_count
    return (row.has_blank_row_above or is_in_footer) and len(row.cells) == 1


#: The predicate for each type of footer row, in order of precedence. Messages show the keys.
FOOTER_RULES: dict[str, Callable[[FooterCandidate, ColumnStatistics, bool], bool]] = {
    "total": _is_total_row,
    "statistics": _is_statistic_row,
    "sums": _is_sum_row,
    "footnote": _is_footnote_row,
}


def _is_statistic_match(row: FooterCandidate, statistics: ColumnStatistics, name: str) -> bool:
    """Return whether most numbers in `row` equal the statistic `name`, at their own precision."""
    expected = getattr(statistics, name)
    match_count = 0
    for index, number in row.numeric_cells.items():
        decimal_count = len(np.format_float_positional(number).partition(".")[2])
        match_count += isclose(number, expected[index], abs_tol=0.5001 * 10.0**-decimal_count)
    min_match_count = max(1 if row.has_blank_row_above else 2, 0.75 * len(row.numeric_cells))
    return statistics.row_count >= 5 and match_count >= min_match_count


def _is_sum_match(
    row: FooterCandidate, statistics: ColumnStatistics, is_match: Callable[[float, float], bool]
) -> bool:
    """Return whether `is_match(number, column_sum)` is true for most numbers in `row`."""
    numbers = {
        i: number for i, number in row.numeric_cells.items() if statistics.nonzero_counts[i] >= 3
    }
    indices = [i for i, number in numbers.items() if is_match(number, statistics.sums[i])]
    # In a row with a number in every column, a one-digit integer often equals the sum by chance.
    if len(row.numeric_cells) == len(row.number_formats):
        indices = [i for i in indices if abs(numbers[i]) >= 10 or not numbers[i].is_integer()]
    match_count = sum(not is_doubling_series(numbers[i], statistics.maximums[i]) for i in indices)
    # Often only one column is summed, so one match suffices in an otherwise empty row.
    has_single_value = (
        len(row.numeric_cells) == 1 and not row.text_cells and len(row.number_formats) > 2
    )
    min_match_count = 1 if has_single_value else 2
    is_majority = 2 * match_count > len(numbers)
    return statistics.row_count >= 5 and match_count >= min_match_count and is_majority


def has_footer_label(row: FooterCandidate) -> bool:
    """Return whether `row` may match another rule than "sums". This reads no other row."""
    return bool(
        TOTAL_LABEL_PATTERN.fullmatch(row.label)
        or _UNAMBIGUOUS_STATISTIC_PATTERN.fullmatch(row.label)
        or row.label in _AMBIGUOUS_STATISTIC_LABELS
        or _is_footnote_row(row, ColumnStatistics((), ()), True)
    )


def _can_be_footer(row: FooterCandidate, recent_statistics: ColumnStatistics) -> bool:
    """Apply a cheap pre-check, which avoids a second pass over the file for nearly every table."""
    return has_footer_label(row) or _is_sum_match(
        row, recent_statistics, lambda number, partial_sum: number >= partial_sum
    )


def detect_footer(
    candidates: Sequence[FooterCandidate],
    recent_rows: Sequence[TextRow],
    *,
    read_rows_above: Callable[[int], Iterable[Sequence[Sequence[str]]]],
    known_categories: Iterable[str],
) -> list[str]:
    """Return the name of the matching rule for each footer row, from top to bottom.

    `candidates` are the last rows of the table, and `recent_rows` some samples above them.
    `read_rows_above(n)` yields all rows except the last n, as chunks of columns. A label in
    `known_categories`, a model's categories, counts as a data value in every column.
    """
    recent_statistics = ColumnStatistics(candidates[0].number_formats, ())
    if len(recent_rows) >= 5:
        recent_statistics.add_rows(list(zip(*recent_rows, strict=False)))
    row_count = 0
    while row_count < len(candidates) and _can_be_footer(
        candidates[-1 - row_count], recent_statistics
    ):
        row_count += 1
    if not row_count:
        return []
    rows = candidates[-row_count:]
    category_labels = set(map(normalize_row_label, known_categories))
    statistics = ColumnStatistics(
        rows[0].number_formats, [cell for row in rows for cell in row.text_cells[:1]]
    )
    statistics.seen_labels |= {
        cell for cell in statistics.tracked_labels if cell[1] in category_labels
    }
    for columns in read_rows_above(row_count):
        statistics.add_rows(columns)
    for start, row in enumerate(rows):
        rule_names = list(_match_footer_rules(rows[start:], statistics))
        if len(rule_names) == row_count - start:
            return rule_names
        statistics.add_rows([[cell] for cell in row.cells])
    return []


def _match_footer_rules(
    rows: Sequence[FooterCandidate], statistics: ColumnStatistics
) -> Iterator[str]:
    """Yield the first matching rule for each row, and stop at a row that matches none."""
    for index, row in enumerate(rows):
        for rule_name, is_match in FOOTER_RULES.items():
            if is_match(row, statistics, index > 0):
                yield rule_name
                break
        else:
            return
