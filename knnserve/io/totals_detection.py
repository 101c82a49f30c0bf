"""Detection of totals rows, and the column statistics that footer detection compares with."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from knnserve.errors import TableError, format_option
from knnserve.io.number_parsing import NumberFormat
from knnserve.io.table import Table
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve.utils.text_normalization import normalize_category, normalize_text

TOTAL_LABEL_PATTERN = re.compile(
    r"((grand|sub|overall|column)[ -]?)?(totals?|sums?)( ?\(.*\))?:?|total (general|général)"
    r"|(gesamt|zwischen)?summe|gesamt(ergebnis)?|totaal|totale|totalt|somme|suma|razem|toplam"
    r"|итого|всего|合计|总计|合計|總計|総計|小计|小計|합계",
    re.IGNORECASE,
)
_MAX_CHECKED_COLUMNS = 40
#: How often a sum may occur in its column, since a subtotal may equal the grand total.
_MAX_SUM_OCCURRENCES = 2


def normalize_row_label(cell: str) -> str:
    """Return the comparison key of a row label, without trailing periods and colons."""
    return normalize_category(normalize_text(cell)).rstrip(".:")


@np.errstate(all="ignore")
def is_doubling_series(numbers: ArrayLike, previous_maximums: ArrayLike) -> BoolArray:
    """Return where `numbers` are about twice `previous_maximums`.

    In a doubling series, each value approximates the sum of its predecessors but is not a total.
    """
    return np.isclose(np.divide(numbers, 2), previous_maximums, rtol=0.01, atol=0)


class ColumnStatistics:
    """Per-column statistics and label occurrences, accumulated one chunk at a time."""

    def __init__(
        self, number_formats: Sequence[NumberFormat], tracked_labels: Iterable[tuple[int, str]]
    ) -> None:
        self.number_formats = number_formats
        #: The (column index, normalized label) pairs to search for.
        self.tracked_labels = set(tracked_labels)
        #: The subset of `tracked_labels` that has occurred.
        self.seen_labels: set[tuple[int, str]] = set()
        self.row_count = 0
        column_count = len(number_formats)
        self.numeric_counts = np.zeros(column_count)
        self.nonzero_counts = np.zeros(column_count)
        self.sums = np.zeros(column_count)
        self.sums_of_squares = np.zeros(column_count)
        self.minimums = np.full(column_count, np.nan)
        self.maximums = np.full(column_count, np.nan)

    @np.errstate(all="ignore")
    def add_rows(self, columns: Sequence[Sequence[str]]) -> None:
        """Update the statistics with a chunk of rows, passed as `columns` of cells."""
        self.row_count += len(columns[0]) if columns else 0
        for index, (cells, number_format) in enumerate(
            zip(columns, self.number_formats, strict=False)
        ):
            numbers = number_format.parse_cells(cells)
            if len(finite := numbers[np.isfinite(numbers)]):
                self.numeric_counts[index] += len(finite)
                self.nonzero_counts[index] += np.count_nonzero(finite)
                self.sums[index] += finite.sum()
                self.sums_of_squares[index] += finite @ finite
                self.minimums[index] = np.fmin(self.minimums[index], finite.min())
                self.maximums[index] = np.fmax(self.maximums[index], finite.max())
            if len(finite) < len(cells) and any(index == i for i, _ in self.tracked_labels):
                self.seen_labels |= self.tracked_labels & {
                    (index, normalize_row_label(cell)) for cell in set(cells)
                }

    @property
    @np.errstate(all="ignore")
    def means(self) -> FloatArray:
        return np.asarray(self.sums / self.numeric_counts)

    @property
    @np.errstate(all="ignore")
    def standard_deviations(self) -> FloatArray:
        return np.asarray(
            np.sqrt((self.sums_of_squares - self.sums * self.means) / (self.numeric_counts - 1))
        )


@np.errstate(all="ignore")
def check_totals(table: Table, row_indices: IntArray, columns: Sequence[FloatArray]) -> None:
    """Raise TableError if a row in `row_indices` is the sum of all others, or of those above it.

    The sums must be exact in at least half of `columns`, or in one if the row has a label such as
    "North Total". Small signed numbers often match a sum by chance, so in a column with both
    signs a frequent value counts only for a labelled row.
    """
    if table.as_is or not columns:
        return
    match_counts, rare_match_counts = np.zeros((2, len(row_indices)), dtype=np.int64)
    for column in columns[:_MAX_CHECKED_COLUMNS]:
        numbers = np.nan_to_num(column)
        nonzero_counts = np.cumsum(numbers != 0)
        running_maximums = np.maximum.accumulate(np.abs(numbers))
        is_sum_of_previous = (nonzero_counts > 5) & _is_half_of_total(numbers, np.cumsum(numbers))
        is_sum_of_others = (nonzero_counts[-1] > 5) & _is_half_of_total(numbers, numbers.sum())
        is_doubling = is_doubling_series(numbers, np.roll(running_maximums, 1))
        is_sum = (is_sum_of_previous | is_sum_of_others) & ~is_doubling
        match_counts += is_sum
        if is_sum.any() and numbers.min() < 0 < numbers.max():
            _, codes, counts = np.unique(numbers, return_inverse=True, return_counts=True)
            is_sum &= counts[codes] <= _MAX_SUM_OCCURRENCES
        rare_match_counts += is_sum
    min_match_count = max(2, min(len(columns), _MAX_CHECKED_COLUMNS) / 2)
    candidates = sorted(
        np.flatnonzero(match_counts), key=lambda i: (-rare_match_counts[i], -match_counts[i])
    )
    for index in candidates[:20]:
        row_index = int(row_indices[index])
        last_tokens = (
            normalize_text(column.get_cell(row_index)).rpartition(" ")[2]
            for column in table.columns
        )
        if rare_match_counts[index] >= min_match_count or any(
            map(TOTAL_LABEL_PATTERN.fullmatch, last_tokens)
        ):
            raise TableError(
                f"{table.format_location(row_index)}: this row is the sum of other rows, "
                "so it is not a sample. Remove all totals rows, or specify "
                f"{format_option('as_is', True)}."
            )


def _is_half_of_total(numbers: FloatArray, totals: FloatArray) -> BoolArray:
    """Return where a nonzero number is half of its total, and so is the sum of the other terms."""
    return np.asarray((numbers != 0) & (np.abs(totals - 2 * numbers) <= 1e-9 * np.abs(numbers)))
