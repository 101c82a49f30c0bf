"""Tests that total rows are rejected and that coincidental sums are accepted."""

import pytest

from knnserve.errors import TableError
from knnserve.io import read_table
from knnserve_training.columns import ColumnOptions, build_dataset
from tests.training.columns.support import ROW_COUNT, SIZE_VALUES, build_small_dataset


def test_subtotal_row_is_rejected():
    rows = b"north,1.5,2\n" * 6 + b"north Total,9,12\n" + b"south,2.5,3\n" * 6
    with pytest.raises(TableError, match="line 8: this row is the sum"):
        build_dataset(read_table(b"site,a,b\n" + rows), ColumnOptions(target="b"))


@pytest.mark.parametrize("row_index", [0, ROW_COUNT - 3])
def test_total_row_is_rejected_at_any_index(row_index):
    columns = {"size": SIZE_VALUES[1:], "kind": [2 * size + 0.1 for size in SIZE_VALUES[:0:-1]]}
    for name, cells in columns.items():
        columns[name] = [*cells[:row_index], sum(cells[:row_index] or cells), *cells[row_index:]]
    with pytest.raises(
        TableError, match=f"line {row_index + 2}: this row is the sum of other rows"
    ):
        build_small_dataset(columns)


def test_doubling_series_is_accepted():
    doses = [2.0**exponent + 0.5 for exponent in range(ROW_COUNT)]
    assert len(build_small_dataset({"dose": doses, "volume": doses}).targets) == ROW_COUNT


def test_coincidental_sum_of_signed_numbers_is_accepted():
    # In both columns, the eighth number is the sum of the seven above it.
    columns = {"size": [2, -1, 1, -2, 2, -2, 1, 1], "step": [1, 2, -2, 1, -2, 1, 1, 2]}
    assert build_small_dataset(columns).target_name == "kind"
