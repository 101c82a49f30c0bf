"""Tests that Parquet output preserves input values and exposes added columns to every reader."""

import json
from datetime import UTC, datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from knnserve.io import read_table

SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"


@pytest.fixture
def input_table(batch):
    return pa.Table.from_pandas(batch.head(2), preserve_index=False)


@pytest.fixture
def score_tables(predict, mixed_file, tmp_path):
    def score_parquet_tables(*tables, **write_options):
        paths = [tmp_path / f"{index}.parquet" for index in range(len(tables))]
        for table, path in zip(tables, paths, strict=True):
            pq.write_table(table, path, **write_options)
        status, _, notes = predict(mixed_file, *paths, "-o", tmp_path / "out.parquet")
        assert status == 0, notes
        return pq.read_table(tmp_path / "out.parquet")

    return score_parquet_tables


def test_int96_timestamps_outside_the_nanosecond_range_are_preserved(score_tables, input_table):
    times = [datetime(9999, 12, 31, 23, 59, 59, 999999), datetime(1, 1, 1)]
    periods = [{"end": time} for time in times]
    table = input_table.append_column("end", pa.array(times))
    table = table.append_column("period", pa.array(periods))
    output = score_tables(table, use_deprecated_int96_timestamps=True, store_schema=False)
    assert output["end"].to_pylist() == times
    assert output["period"].to_pylist() == periods


def test_spark_int96_timestamps_are_in_utc(score_tables, input_table, tmp_path):
    times = [datetime(9999, 12, 31, tzinfo=UTC), datetime(2024, 6, 1, 12, tzinfo=UTC)]
    table = input_table.append_column("period", pa.array([{"end": time} for time in times]))
    table = table.replace_schema_metadata({"org.apache.spark.version": "4.0.0"})
    output = score_tables(table, use_deprecated_int96_timestamps=True)
    assert output.flatten()["period.end"].to_pylist() == times
    assert read_table(tmp_path / "0.parquet").columns[-1].time_zone == "UTC"


def test_spark_schema_lists_the_added_columns(score_tables, input_table):
    fields = [{"name": name, "type": "original"} for name in input_table.column_names]
    metadata = {SPARK_SCHEMA_KEY: json.dumps({"type": "struct", "fields": fields})}
    output = score_tables(input_table.replace_schema_metadata(metadata))
    output_fields = json.loads(output.schema.metadata[SPARK_SCHEMA_KEY])["fields"]
    types = {field["name"]: field["type"] for field in output_fields}
    assert list(types) == output.column_names
    assert output_fields[: len(fields)] == fields
    assert [types[name] for name in ("error", "novelty", "outlier")] == [
        "string",
        "double",
        "boolean",
    ]


def test_other_schema_metadata_is_dropped(score_tables, input_table):
    keys = ["parquet.avro.schema", "iceberg.schema", "huggingface", "geo", SPARK_SCHEMA_KEY]
    output = score_tables(input_table.replace_schema_metadata(dict.fromkeys(keys, "{}")))
    assert output.schema.metadata == {b"geo": b"{}"}


def test_pandas_restores_the_index_and_reads_the_added_columns(score_tables, batch):
    table = pa.Table.from_pandas(batch.head(2).set_axis(pd.Index(["a", "b"], name="key")))
    metadata = table.schema.pandas_metadata
    metadata["column_indexes"][0] |= {"pandas_type": "int64", "numpy_type": "int64"}
    frame = score_tables(
        table.replace_schema_metadata({"pandas": json.dumps(metadata)})
    ).to_pandas()
    assert frame["prediction"].index.tolist() == ["a", "b"]


def test_structs_are_preserved_across_files_with_different_column_order(score_tables, input_table):
    structs = [{"a": 1, "b": "x"}, None]
    table = input_table.append_column("prediction", pa.array(structs))
    output = score_tables(table, table.select(table.column_names[::-1]))
    assert output["prediction"].to_pylist() == structs * 2
    assert output["prediction_2"].null_count == 0


def test_struct_in_only_one_file_is_rejected(score_tables, input_table):
    table = input_table.append_column("car", pa.array([{"doors": 3}, {"doors": 5}]))
    with pytest.raises(AssertionError, match="is a struct in only some"):
        score_tables(table, table.flatten())
