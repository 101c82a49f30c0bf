"""Storage and row selection of metadata columns."""

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.inference.metadata_columns import ColumnSpec, MetadataColumn
from knnserve.io import Column
from tests.support import make_regression_table


def test_save_and_load_preserve_metadata_column_alignment(tmp_path):
    frame = make_regression_table(90).assign(
        key=[f"k{row_index}" for row_index in range(90)],
        street=[f"Straße {row_index // 3}" for row_index in range(90)],
        sold=pd.date_range("2020-01-01", periods=90, freq="7D").strftime("%d/%m/%Y"),
        zip=["00501", "90210", None] * 30,
    )
    roles = {"id": "key", "group": "street", "drop": "zip,sold", "show": "sold,zip,area"}
    knnserve.train(frame, "price", search="quick", **roles).save(tmp_path / "model.joblib")
    state = knnserve.load(tmp_path / "model.joblib").state
    reference_rows = frame.iloc[state.row_numbers]
    assert [
        (column.spec.role, column.spec.name, column.spec.column_type)
        for column in state.metadata_columns
    ] == [
        ("id", "key", "text"),
        ("group", "street", "text"),
        ("shown", "area", "number"),
        ("shown", "sold", "date"),
        ("shown", "zip", "text"),
    ]
    assert list(state.id_column) == reference_rows["key"].tolist()
    assert list(state.metadata_columns[1]) == reference_rows["street"].tolist()
    for name, column in state.display_columns.items():
        expected = [None if pd.isna(value) else value for value in reference_rows[name]]
        assert [column.get_value(row_index) for row_index in range(90)] == expected
    expected_timestamps = 1577836800 + 7 * 86400 * state.row_numbers
    assert (state.display_columns["sold"].numeric_values == expected_timestamps).all()


def test_train_rejects_unknown_show_column():
    with pytest.raises(knnserve.TableError, match=r'show: table has no column "aera"'):
        knnserve.train(make_regression_table(), "price", show="aera")


def test_take_rows_and_concatenate_rows_preserve_values():
    column = MetadataColumn.from_column(
        ColumnSpec("n", "shown", "number"), Column("n", ["1", "", "ND", "2.5"])
    )
    combined = column.take_rows(np.array([3, 0])).concatenate_rows(
        column.take_rows(np.array([1, 2]))
    )
    assert [combined.get_value(row_index) for row_index in range(len(combined))] == [
        2.5,
        1,
        None,
        "ND",
    ]
    assert len(column.take_rows(np.array([], dtype=int))) == 0
