"""Tests of reading and detecting vector columns in each table format."""

import json
import random

import numpy as np
import pandas as pd
import pyarrow as arrow
import pyarrow.parquet
import pytest

from knnserve.errors import TableError, TooLargeError
from knnserve.io import Column, convert_frame_to_table, read_table, stream_table
from knnserve.io.arrow_strings import ArrowStrings
from knnserve.io.vector_cells import VectorCells
from knnserve.io.vector_parsing import parse_vector_column, parse_vectors

#: Multiples of 1/8 are exact in every float type and in NumPy's printed form.
VECTORS = np.random.default_rng(0).integers(-40, 40, (30, 24)) / 8
VECTORS[3] = np.nan
LISTS = [None if np.isnan(vector[0]) else vector.tolist() for vector in VECTORS]


def build_frame(cells):
    return pd.DataFrame({"embedding": pd.Series(cells, dtype=object), "label": "a"})


def parse_first_column(table, **options):
    return parse_vector_column(table, table.columns[0], **options)


def parse_csv(cells, **options):
    table = read_table(build_frame(cells).to_csv(index=False).encode())
    return parse_first_column(table, **options)


@pytest.mark.parametrize(
    "list_type",
    [
        arrow.list_(arrow.float64()),
        arrow.large_list(arrow.float32()),
        arrow.list_(arrow.float32(), 24),
    ],
)
def test_parquet_lists_are_read_without_text(tmp_path, list_type):
    # Parquet cannot store a null in a fixed-size list.
    start = 4 if arrow.types.is_fixed_size_list(list_type) else 0
    paths = [tmp_path / "first.parquet", tmp_path / "second.parquet"]
    for path, lists in zip(paths, [LISTS[start:10], LISTS[10:]], strict=True):
        arrow.parquet.write_table(arrow.table({"embedding": arrow.array(lists, list_type)}), path)
    table = read_table(paths)
    assert isinstance(table.columns[0].cells, VectorCells)
    np.testing.assert_array_equal(parse_first_column(table), VECTORS[start:])


@pytest.mark.parametrize(
    "series",
    [
        pd.Series(LISTS),
        pd.Series([np.nan if cell is None else np.float32(cell) for cell in LISTS]),
        pd.Series(LISTS, dtype=pd.ArrowDtype(arrow.list_(arrow.float32(), 24))),
    ],
)
def test_dataframe_columns_are_read_without_text(series):
    table = convert_frame_to_table(series.to_frame("embedding"))
    assert isinstance(table.columns[0].cells, VectorCells)
    np.testing.assert_array_equal(parse_first_column(table), VECTORS)
    assert json.loads(table.columns[0].get_cell(1)) == LISTS[1]


@pytest.mark.parametrize("is_json_lines", [False, True])
def test_json_arrays_are_detected(tmp_path, is_json_lines):
    build_frame(LISTS).to_json(tmp_path / "rows.json", orient="records", lines=is_json_lines)
    np.testing.assert_array_equal(parse_first_column(read_table(tmp_path / "rows.json")), VECTORS)


@pytest.mark.parametrize("convert", [json.dumps, np.float32, lambda cell: list(np.float32(cell))])
def test_csv_cells_are_detected(convert):
    np.testing.assert_array_equal(parse_csv([cell and convert(cell) for cell in LISTS]), VECTORS)


@pytest.mark.parametrize("separator", [",", "\t", ";"])
@pytest.mark.parametrize("convert", [list, np.array])
@pytest.mark.parametrize("names", [["text embedding"], ["text embedding", "label"]])
def test_unquoted_arrays_do_not_determine_the_separator(separator, convert, names):
    frame = build_frame([convert(cell[:3]) for cell in LISTS[4:]])
    frame = frame.set_axis(["text embedding", "label"], axis=1)[names]
    table = read_table(frame.to_csv(index=False, sep=separator).encode())
    assert table.column_names == names
    np.testing.assert_array_equal(parse_first_column(table), VECTORS[4:, :3])


def test_parquet_chunk_size_counts_list_elements(tmp_path):
    build_frame(list(np.zeros((1000, 2048), np.float32))).to_parquet(tmp_path / "rows.parquet")
    assert max(map(len, stream_table(tmp_path / "rows.parquet"))) == 256


@pytest.mark.parametrize(
    "cells",
    [
        [0.5, 1.5, 2.5],
        ["[bug] crash", "[docs] typo", "[1] note"],
        ["3; 17", "4; 12", "5; 11"],
        ["[1]", "[2]", "[3]"],
        [["a", "b"], ["c", "d"]],
        [[True, False], [False, False]],
        [[[1, 2], [3, 4]], [[5, 6], [7, 8]]],
        [[0.5] * length for length in range(1, 30)],
        [[3, 17]] * 29 + [[4]],
        [None, None, "text"],
    ],
)
def test_other_columns_are_not_detected(cells):
    assert parse_csv(cells) is None
    assert parse_first_column(convert_frame_to_table(build_frame(cells))) is None


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ([0.5] * 23, "found an array of 23 values"),
        ([0.5] * 23 + [np.nan], "found NaN at index 23"),
        ([np.inf] + [0.5] * 23, "found Infinity at index 0"),
        ([1e200] * 24, "exceeds 1e.100"),
        ("unknown", 'found "unknown"'),
    ],
)
def test_invalid_cell_is_reported_with_its_location(cell, message):
    with pytest.raises(TableError, match=f'line 32, column "embedding": .* 24 finite .*{message}'):
        parse_csv([*LISTS, cell])
    with pytest.raises(TableError, match=f"row 30, .*{message}"):
        parse_first_column(convert_frame_to_table(build_frame([*LISTS, cell])))


def test_truncated_numpy_array_is_reported():
    with pytest.raises(TableError, match=r'NumPy truncated with "\.\.\."'):
        parse_csv(list(np.random.default_rng(0).normal(size=(5, 1536))))


def test_dimension_limit_is_enforced():
    assert parse_csv([[0.5] * 4096] * 3).shape == (3, 4096)
    with pytest.raises(TooLargeError, match="at most 4,096 numbers, found 4,097"):
        parse_csv([[0.5] * 4097] * 3)


def test_declared_column_skips_detection():
    assert parse_csv(["3; 17", "4; 12"], is_declared=True).tolist() == [[3, 17], [4, 12]]
    with pytest.raises(TableError, match='found "red"'):
        parse_csv(["red", "blue"], is_declared=True)
    with pytest.raises(TableError, match='found "0,5; 1,5"'):
        parse_csv(["0,5; 1,5", "2,5; 3,5"], is_declared=True)


@pytest.mark.parametrize(
    ("template", "separators"), [("[{}]", [",", ", ", " , ", ";"]), ("{}", ["; ", ";", " "])]
)
def test_vectorized_parsing_matches_parsing_cell_by_cell(template, separators):
    rng = random.Random(0)
    elements = ["1", "-0.25", "3e-2", "0.12345678901234567", "1e200", str(2**70)] * 10
    elements += ["+1", ".5", "5.", "01", "1_0", "nan", "inf", "null", "true", '"1"', "", "é", "0x1"]
    cells = [
        template.format(rng.choice(separators).join(rng.choices(elements, k=length)))
        for length in [3, 3, 3, 2, 4, 0] * 200
    ]
    cells += ["NA", " ", "(1;2;3)", template[0], f" {cells[0]} "]
    expected = parse_vectors(Column("embedding", cells), 3)
    assert np.isfinite(expected).all(axis=1).sum() > 100
    actual = parse_vectors(Column("embedding", ArrowStrings.from_strings(cells)), 3)
    np.testing.assert_array_equal(actual, expected)
