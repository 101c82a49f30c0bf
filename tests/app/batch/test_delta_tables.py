"""Bulk scoring of a Delta table."""

import pandas as pd
import pytest
from deltalake import write_deltalake


@pytest.fixture
def delta_directory(batch, tmp_path):
    for rows in (batch[:25], batch[25:]):
        rows = rows.assign(key=rows.index).reset_index(drop=True)
        write_deltalake(tmp_path / "table", rows, mode="overwrite", partition_by=["schema"])
    return tmp_path / "table"


def test_predict_scores_only_current_table_version(predict, mixed_file, delta_directory, tmp_path):
    status, _, notes = predict(mixed_file, delta_directory, "-o", tmp_path / "scored")
    output_table = pd.read_parquet(tmp_path / "scored")
    assert status == 0
    assert sorted(output_table["key"]) == list(range(25, 40))
    assert output_table["prediction"].notna().all()
    assert "not in the Delta table's current version" in notes


def test_removed_files_are_rejected_when_named(predict, mixed_file, delta_directory):
    status, output, notes = predict(mixed_file, *delta_directory.glob("*/*.parquet"))
    assert (status, output) == (1, "")
    assert "Delta table" in notes
