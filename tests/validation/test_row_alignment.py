"""Tests that every row of a CSV body yields values or an error at its own index."""

import random

import pytest

from knnserve.io import read_table
from knnserve.schema.numeric import NumericFeature
from knnserve.schema.schema import Schema
from knnserve.validation.csv_input import decode_csv
from knnserve.validation.json_input import RejectedSamples


def build_schema(*names):
    return Schema(
        [
            NumericFeature(name, default_value=1.0, observed=(0, 5), limits=(0, 10**6))
            for name in names
        ]
    )


def decode_body(text, names=("a", "b", "c")):
    """Return the accepted values and the indices of the rejected rows."""
    rejected = RejectedSamples()
    values, _ = decode_csv(build_schema(*names), text.encode(), max_rows=10**6, rejected=rejected)
    return values.tolist(), list(rejected)


@pytest.mark.parametrize("row_index", [0, 3, 8])
@pytest.mark.parametrize(
    "row",
    [",,", " , ,", '"","",""', ",", "a,b,c", "cm,g,kg", "--,--,--", "# note", "Total,36,8"],
)
def test_non_sample_row_is_rejected_at_its_index(row, row_index):
    samples = [[number, number + 1, 1] for number in range(8)]
    lines = [",".join(map(str, sample)) for sample in samples]
    lines.insert(row_index, row)
    assert decode_body("\n".join(["a,b,c", *lines, ""])) == (samples, [row_index])


@pytest.mark.parametrize("scale", [1, 1000])
def test_last_row_equal_to_column_sums_is_a_sample(scale):
    samples = [[scale, scale, 0]] * 3 + [[0, 0, 1]] * 3 + [[3 * scale, 3 * scale, 0]]
    text = "a,b,c\n" + "".join(f"{a},{b},{c}\n" for a, b, c in samples)
    assert decode_body(text) == (samples, [])


@pytest.mark.parametrize("last_row", ["3,3,0,1", "30,30,0,yes"])
def test_training_table_retains_last_row_with_coincidental_sums(last_row):
    total, _, _, label = last_row.split(",")
    term = int(total) // 3
    rows = f"{term},{term},0,{label}\n0,0,1,0\n" * 3
    assert len(read_table(f"a,b,c,y\n{rows}{last_row}\n".encode())) == 7


@pytest.mark.parametrize("empty_line", ["", '""', " "])
def test_blank_line_of_single_column_table_is_a_row(empty_line):
    text = "\n".join(["a", empty_line, "1", empty_line, "2", empty_line, ""])
    assert decode_body(text, ["a"]) == ([[1], [2]], [0, 2, 4])


def test_blank_line_of_multi_column_table_is_not_a_row():
    assert decode_body("\na,b,c\r\r\n1,2,3\r\r\n\n4,5,6\n\n\n") == ([[1, 2, 3], [4, 5, 6]], [])


@pytest.mark.parametrize("first_row", [",,", "note,,", "# note"])
def test_first_row_of_headerless_body_is_not_a_title(first_row):
    names = ["column_1", "column_2", "column_3"]
    assert decode_body(f"{first_row}\n" + "1,2,3\n" * 4, names) == ([[1, 2, 3]] * 4, [0])


def test_separator_declaration_is_not_a_row():
    assert decode_body("sep=;\n1\n\n2\n", ["column_1"]) == ([[1], [2]], [1])


def test_indices_are_preserved_across_blocks():
    row_count = 60_000
    invalid_rows = dict.fromkeys(random.Random(0).sample(range(20_000), 3), ",,")
    invalid_rows |= {50_000: "a,b,c", row_count - 1: "Source: survey"}
    lines = [invalid_rows.get(index, f"{index},1,2") for index in range(row_count)]
    values, rejected = decode_body("\n".join(["a,b,c", *lines]))
    assert rejected == sorted(invalid_rows)
    assert [row[0] for row in values] == [i for i in range(row_count) if i not in invalid_rows]
