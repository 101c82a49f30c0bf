"""Tests of flattening structs, dict columns and JSON objects, and of the flattening limits."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import knnserve
from knnserve.errors import TooLargeError
from knnserve.io import ReadOptions, convert_frame_to_table, read_table

RECORDS = [
    {"spend": 1.5, "car": {"doors": 3, "engine": {"fuel": "gas", "id": 2**60 + 1}}, "y": "a"},
    {"spend": 2.5, "car": {"doors": None, "engine": None}, "y": "b"},
    {"spend": 3.5, "car": None, "y": "a"},
]


def write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def get_cells(table):
    return {column.name: list(column.to_strings()) for column in table.columns}


@pytest.mark.parametrize("source", ["jsonl", "parquet", "dicts", "arrow_dtype"])
def test_every_source_flattens_to_the_same_columns(source, tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "in.parquet")
    write_json_lines(tmp_path / "in.jsonl", RECORDS)
    if source == "dicts":
        table = convert_frame_to_table(pd.DataFrame(RECORDS))
    elif source == "arrow_dtype":
        table = convert_frame_to_table(
            pd.read_parquet(tmp_path / "in.parquet", dtype_backend="pyarrow")
        )
    else:
        table = read_table(tmp_path / f"in.{source}")
    assert get_cells(table) == {
        "spend": ["1.5", "2.5", "3.5"],
        "car.doors": ["3", "", ""],
        "car.engine.fuel": ["gas", "", ""],
        "car.engine.id": [str(2**60 + 1), "", ""],
        "y": ["a", "b", "a"],
    }


def test_struct_with_expected_columns_is_flattened_without_prefix(tmp_path):
    pq.write_table(pa.Table.from_pylist([{"input": {"a": 1, "b": 2}}]), tmp_path / "in.parquet")
    assert read_table(
        tmp_path / "in.parquet", ReadOptions(expected_columns=("a", "b"))
    ).column_names == ["a", "b"]


def test_column_that_mixes_dicts_and_text_is_not_flattened():
    assert convert_frame_to_table(pd.DataFrame({"x": [{"a": 1}, "text"]})).column_names == ["x"]


def test_train_predict_and_evaluate_accept_dict_column():
    weights = np.random.default_rng(0).uniform(1, 2, 80) * np.tile([-1, 1], 40)
    labels = np.where(weights > 0, "leave", "keep")
    frame = pd.DataFrame({"car": [{"weight": weight} for weight in weights], "y": labels})
    model = knnserve.train(frame[:60], "y", search="quick").model
    assert model.schema.names == ("car.weight",)
    assert model.predict(frame[60:62]).tolist() == labels[60:62].tolist()
    assert model.predict_table(frame)["prediction"].tolist() == labels.tolist()
    assert knnserve.evaluate(model, frame[60:])["accuracy"] == 1.0


def test_different_key_in_each_record_is_rejected(tmp_path):
    records = [{"x": index, "tags": {f"key{index}": 1}} for index in range(1100)]
    with pytest.raises(TooLargeError, match="1,100 records with 1,101 different keys"):
        read_table(write_json_lines(tmp_path / "in.jsonl", records))
    with pytest.raises(TooLargeError, match="200 cells for each value"):
        convert_frame_to_table(pd.DataFrame(records))


@pytest.mark.parametrize(("row_count", "key_count"), [(300, 300), (3600, 300)])
def test_sparse_records_within_the_limit_are_read(row_count, key_count, tmp_path):
    records = [{"x": index, "tags": {f"key{index % key_count}": 1}} for index in range(row_count)]
    table = read_table(write_json_lines(tmp_path / "in.jsonl", records))
    assert (len(table), len(table.columns)) == (row_count, key_count + 1)


def test_object_beyond_depth_limit_is_read_as_one_cell(tmp_path):
    record = {"b": "x"}
    for _ in range(32):
        record = {"a": record}
    table = read_table(write_json_lines(tmp_path / "in.jsonl", [record, record]))
    assert get_cells(table) == {".".join("a" * 32): ['{"b": "x"}'] * 2}
