"""Tests that the vectorised Arrow path and the Python path give equal results."""

import json
import random
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from knnserve.errors import KnnserveError
from knnserve.io import (
    ReadOptions,
    chunking,
    convert_frame_to_table,
    csv_reader,
    json_reader,
    read_table,
    stream_table,
    text_decoding,
)
from knnserve.io.arrow_strings import ArrowStrings
from knnserve.io.json_templates import LineTemplate, TemplateChunk
from knnserve.io.number_parsing import NumberFormat

UNQUOTED_CELLS = ["1", "2.5", "x", "", "é梨", "-3", "n"]
QUOTED_CELLS = ['"a|b"', '"say ""so"""', '""', '"two\nlines"', '"\n"', '"x"']
IRREGULAR_CELLS = [
    " pad",
    ' "q|"',
    '" in"',
    '"a"b',
    'a"b',
    '"open',
    '"a\nb"c',
    "|",
    "\n",
    "\xa0",
    "\t",
    "\r",
]


def read_rows_or_error(source, options, *, use_arrow):
    """Return the rows or the error message, and whether Arrow split any chunk."""
    rows, is_arrow_used = [], False
    with (
        patch.multiple(
            text_decoding, BLOCK_CHARACTER_COUNT=60, _MIN_ARROW_LINES=1 if use_arrow else 10**9
        ),
        patch.object(csv_reader, "BLOCK_CHARACTER_COUNT", 60),
        patch.object(json_reader, "BLOCK_CHARACTER_COUNT", 60),
        patch.multiple(chunking, _HEAD_ROWS=8, _CHUNK_ROWS=1),
    ):
        try:
            for table in stream_table(source, options):
                is_arrow_used |= isinstance(table.columns[0].cells, ArrowStrings)
                cells = list(zip(*(column.to_strings() for column in table.columns), strict=True))
                assert not table.raw_lines or list(table.raw_lines) == list(map(",".join, cells))
                rows += [
                    (
                        [(column.name, column.declared_type) for column in table.columns],
                        row,
                        table.line_numbers[index],
                        table.row_errors.get(index),
                    )
                    for index, row in enumerate(cells)
                ]
        except KnnserveError as error:
            return str(error), is_arrow_used
    return rows, is_arrow_used


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_arrow_splits_delimited_text_like_python(separator):
    rng, arrow_use_count = random.Random(separator), 0
    for _ in range(120):
        cells = (
            UNQUOTED_CELLS * 8
            + QUOTED_CELLS * rng.choice([0, 3])
            + rng.sample(IRREGULAR_CELLS, rng.randrange(3))
        )
        line_ending = rng.choice(["\n", "\r\n", "|\n"])
        body = ["|".join(rng.choices(cells, k=3)) for _ in range(40)] + ["n|v|w", "a|1|2"]
        text = line_ending.join(["n|v|w", *["a|1|2"] * 10, *body]) + rng.choice(["", line_ending])
        data = text.replace("|", separator).encode()
        options = ReadOptions(expected_columns=("v", "w"), separator=separator)
        actual, is_arrow_used = read_rows_or_error(data, options, use_arrow=True)
        assert actual == read_rows_or_error(data, options, use_arrow=False)[0], data
        arrow_use_count += is_arrow_used
    assert arrow_use_count > 40


def test_arrow_splits_json_lines_like_python(tmp_path):
    scalar_values = [
        "1",
        "-0.50",
        "1e3",
        "12345678901234567890",
        "null",
        "true",
        '""',
        '"null"',
        "NaN",
    ]
    scalar_values += [
        '"é,梨"',
        r'"a\"b"',
        r'"\\"',
        r'"\u00e9\/\n"',
        r'"\ud800\u0000"',
        '"12:30"',
        '"x,"',
    ]
    scalar_values += ['":"', r'"a\":1"', "false", "-0", "2E-7"]
    irregular_values = ["[1, 2]", '{"c":1}', "{}", "01", '"a', '1,"n":2', "1}\n{", " 1"]
    templates = ['{"a":%s,"b":%s}', '{"a": %s, "é": {"c": %s}, "e": {}} ', '{"a":%s,"a":%s}']
    rng, arrow_use_count, path = random.Random(0), 0, tmp_path / "a.jsonl"
    for _ in range(100):
        values = scalar_values * 4 + rng.sample(irregular_values, rng.randrange(2))
        selected_templates = rng.sample(templates, 2)
        lines = [
            selected_templates[row > 25] % tuple(rng.choices(values, k=2)) for row in range(40)
        ]
        path.write_text("\n".join([json.dumps({"a": 1})] * 9 + lines), encoding="utf-8")
        actual, is_arrow_used = read_rows_or_error(path, ReadOptions(), use_arrow=True)
        assert actual == read_rows_or_error(path, ReadOptions(), use_arrow=False)[0], lines
        arrow_use_count += is_arrow_used
    assert arrow_use_count > 50


def test_arrow_splits_json_arrays_like_python(tmp_path):
    arrays = ["[]", '["a"]', '["a:b","],"]', "[1.50, -2e3]", "[null,true]", r'["\"\u00e9", "梨"]']
    irregular_values = ["[[1]]", '[{"c":1}]', "[1,]", "[ 1]", "[01]", "[1", "null", '"[1]"', "2"]
    rng, arrow_use_count, path = random.Random(0), 0, tmp_path / "a.jsonl"
    for _ in range(60):
        values = arrays * 4 + rng.sample(irregular_values, rng.randrange(2))
        lines = [
            '{{"a":"[x]","b":{},"c":{{"d": {}}}}}'.format(*rng.choices(values, k=2))
            for _ in range(40)
        ]
        path.write_text("\n".join([json.dumps({"a": 1})] * 9 + lines), encoding="utf-8")
        actual, is_arrow_used = read_rows_or_error(path, ReadOptions(), use_arrow=True)
        assert actual == read_rows_or_error(path, ReadOptions(), use_arrow=False)[0], lines
        arrow_use_count += is_arrow_used
    assert arrow_use_count > 30


def generate_json_object(rng, depth=0):
    """Return an object whose keys, their order and their types differ from call to call."""
    record = {}
    for key in rng.sample(["a", "b", "é", "c d"], rng.randrange(1, 4)):
        values = [None, "", 1.5, "x:y", [], [None], [1, "a\n"], [1, 2.5, True]]
        is_nested = depth < 2 and rng.random() < 0.2
        record[key] = generate_json_object(rng, depth + 1) if is_nested else rng.choice(values)
    return record


def test_arrow_splits_json_lines_with_different_keys_like_python(tmp_path):
    rng, path = random.Random(3), tmp_path / "a.jsonl"
    for _ in range(12):
        separators = rng.choice([(",", ":"), (", ", ": ")])
        variants = [json.dumps(generate_json_object(rng), separators=separators) for _ in range(5)]
        lines = rng.choices(variants, k=60)
        assert len(TemplateChunk.from_lines("\n".join([*lines, ""]).encode()).groups) > 1
        path.write_text("\n".join(['{"n": 1}'] * 9 + lines), encoding="utf-8")
        actual, is_arrow_used = read_rows_or_error(path, ReadOptions(), use_arrow=True)
        assert is_arrow_used
        assert actual == read_rows_or_error(path, ReadOptions(), use_arrow=False)[0], lines


def test_chunk_with_too_many_templates_falls_back():
    lines = [b'{"key%d":1}\n' % index for index in range(17)]
    assert TemplateChunk.from_lines(b"".join(lines[:16]))
    assert TemplateChunk.from_lines(b"".join(lines)) is None


def test_line_template_accepts_only_valid_json_scalars():
    rng, template = random.Random(2), LineTemplate.from_line(b'{"a":1}')
    number_tokens = [*"0019-+.eE", "null", "true", "false", "NaN", "nul", "n"]
    string_tokens = [*'"\\\\u/né:\t', "00e9", "0g"]
    candidates = ["".join(rng.choices(number_tokens, k=rng.randrange(6))) for _ in range(3000)]
    candidates += [
        f'"{"".join(rng.choices(string_tokens, k=rng.randrange(5)))}"' for _ in range(3000)
    ]
    lines = [f'{{"a":{value}}}\n' for value in [*candidates, '"open', '"\\u12', '"\\']]
    mask = template.match_lines(ArrowStrings.from_strings(lines))
    for line, is_match in zip(lines, mask, strict=True):
        try:
            is_json = bool(json.loads(line))
        except ValueError:
            is_json = False
        assert is_match == is_json, line
    assert not template.match_lines(ArrowStrings.from_strings(["{\n", '{"b":1}\n'])).any()


NUMBER_FORMATS = [
    NumberFormat(decimal, ambiguous_separators, unit_symbol)
    for decimal, ambiguous_separators in [
        (".", ""),
        (",", ""),
        (".", ","),
        (".", ".,"),
        (",", ".,"),
    ]
    for unit_symbol in ["", "%", "€"]
]


@pytest.mark.parametrize("number_format", NUMBER_FORMATS, ids=repr)
def test_vectorized_number_parsing_matches_parse_cell(number_format):
    rng = random.Random(1)
    tokens = [*"0123456789" * 2, *".,.,-+eE_ x%€'", "nan", "inf", "(", "１", "234"]
    cells = ["".join(rng.choices(tokens, k=rng.randrange(7))) for _ in range(400)]
    cells += ["+-1", "-+1", "nan(1)", "0x10", "1e999", "-1e999", "1e-999", "-0", "1,234", "1.234"]
    cells += ["0." + "0" * 500 + "1", "NA", "1d5", "9007199254740993", "1%5", "1e5%", "5.%"]
    cells += [repr(rng.uniform(-1, 1) * 10 ** rng.randrange(-300, 300)) for _ in range(100)]

    def format_numbers(numbers):
        return ["unparsable" if np.isinf(number) else repr(float(number)) for number in numbers]

    expected = format_numbers(map(number_format.parse_cell, cells))
    assert format_numbers(number_format.parse_cells(ArrowStrings.from_strings(cells))) == expected
    # In a one-cell column, no other cell can trigger the fallback to the slow path.
    assert (
        format_numbers(
            number_format.parse_cells(ArrowStrings.from_strings([cell]))[0] for cell in cells
        )
        == expected
    )
    assert format_numbers(number_format.parse_cells([cell])[0] for cell in cells) == expected


def test_long_dataframe_and_parquet_match_short_dataframe(tmp_path):
    short_frame = pd.DataFrame(
        {
            "text": pd.array(["é", None, "a\0b", " 1,5"], "string[pyarrow]"),
            "category": pd.Categorical(["b", None, "a", "b"]),
            "integer_category": pd.Categorical([2, 1, None, 2]),
            "integer": pd.array([1, None, -3, 2**60 + 1], "Int64"),
            "flag": pd.array([True, None, False, True], "boolean"),
            "number": [0.0, -0.0, np.nan, 2.5],
        }
    )
    long_frame = pd.concat([short_frame] * 100)
    long_frame.to_parquet(tmp_path / "a.parquet", index=False)
    for table in (convert_frame_to_table(long_frame), *stream_table(tmp_path / "a.parquet")):
        for column, expected in zip(
            table.columns, convert_frame_to_table(short_frame).columns, strict=True
        ):
            assert column.to_strings() == expected.to_strings() * 100
            assert column.factorize_cells()[0] == expected.factorize_cells()[0]
            assert (
                column.factorize_cells()[1].tolist() == expected.factorize_cells()[1].tolist() * 100
            )
            np.testing.assert_array_equal(column.parse_numbers()[-4:], expected.parse_numbers())


def test_long_table_skips_total_and_preserves_error_line_numbers():
    body = [f"r{row},{row % 7},2.5" for row in range(60_000)]
    body[45_000] = "short,1"
    total = f"Total,{sum(row % 7 for row in range(60_000)) - 45_000 % 7},{2.5 * 59_999}"
    tables = list(stream_table("\n".join(["n,v,w", *body, total]).encode()))
    chunks = [chunk for table in tables for chunk in table.iterate_chunks(7000)]
    assert any(isinstance(chunk.columns[0].cells, ArrowStrings) for chunk in chunks)
    assert [chunk.line_numbers[row] for chunk in chunks for row in chunk.row_errors] == [45_002]
    assert sum(map(len, chunks)) == 60_000
    assert sum(chunk.skipped_row_count for chunk in chunks) == 1


def test_long_column_in_memory_matches_its_strings():
    cells = ["1.5", "", "é梨", "-2", "NA", "1e3"] * 4000
    table = read_table("\n".join(["n,v", *(f"a,{cell}" for cell in cells)]).encode())
    column = table.columns[1]
    assert isinstance(column.to_string_sequence(), ArrowStrings)
    assert list(column.to_string_sequence()) == cells
    assert column.take_rows(np.array([23_999, 2, 1])).to_strings() == ["1e3", "é梨", ""]
    np.testing.assert_array_equal(column.parse_numbers(), NumberFormat().parse_cells(cells))
