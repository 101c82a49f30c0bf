"""Tests that a CSV body without a header is read exactly, or else rejected."""

import numpy as np
import pytest

from knnserve.errors import KnnserveError, TableError
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.numeric import NumericFeature
from knnserve.schema.schema import Schema
from knnserve.schema.vector import VectorFeature
from knnserve.validation.csv_input import decode_csv_chunks
from knnserve.validation.headerless_csv import is_header, stream_headerless_body


def make_number(name):
    return NumericFeature(name, limits=(0, 1e6))


CATEGORIES = "no", "smoker", "Total", "a,b"
SCHEMA = Schema([CategoricalFeature("smoker", categories=CATEGORIES), make_number("age")])
NUMBERED_SCHEMA = Schema([make_number("0"), make_number("1")])
SINGLE_SCHEMA = Schema([make_number("age")])


def decode_body(schema, text):
    chunks = stream_headerless_body(schema, text.encode(), None)
    return decode_csv_chunks(schema, chunks)[0].tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("no,1.234", [[0, 1.234]]),
        ("\ufeffno, 1\r\nsmoker,2e1\r\n\r\n", [[0, 1], [1, 20]]),
        ("no,1\nno,2\nTotal,3\n", [[0, 1], [0, 2], [2, 3]]),
        ('"a,b",4', [[3, 4]]),
    ],
)
def test_every_record_is_a_sample(text, expected):
    assert decode_body(SCHEMA, text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected at least one row"),
        ("no;1", 'line 1: expected 2 comma-separated values, found 1.*order "smoker", "age"'),
        ("no,1,5", "found 3"),
        ("no,1\n\nno,2", "line 2: expected 2"),
        ("1,no", "line 1"),
        ('no,1\nno,"1,234"', "line 2"),
        ('no,1\n"no,2', "line 2: invalid CSV"),
    ],
)
def test_malformed_body_is_rejected(text, message):
    with pytest.raises(KnnserveError, match=message):
        decode_body(SCHEMA, text)


def test_blank_line_of_single_feature_is_rejected_as_missing_value():
    with pytest.raises(KnnserveError, match="line 2"):
        decode_body(SINGLE_SCHEMA, "1\n\n")


def test_vector_is_one_cell_or_one_cell_per_dimension():
    schema = Schema([VectorFeature("embedding", dimension_count=2), make_number("age")])
    assert decode_body(schema, '"[1, 2]",3\n1,2,3') == [[1, 2, 3]] * 2


def test_rows_keep_their_order_across_chunks():
    values = np.arange(60_000.0).reshape(-1, 2).tolist()
    assert decode_body(NUMBERED_SCHEMA, "\n".join(f"{a},{b}" for a, b in values)) == values


@pytest.mark.parametrize(
    ("schema", "cells", "expected"),
    [
        (SCHEMA, ["id", "Age", "smoker"], True),
        (SINGLE_SCHEMA, ["id", "age"], True),
        (SCHEMA, ["no", "1"], False),
        (SCHEMA, ["smoker", "1"], False),
        (NUMBERED_SCHEMA, ["1", "7"], False),
    ],
)
def test_header_is_recognized_by_feature_names(schema, cells, expected):
    assert is_header(schema, cells) is expected


@pytest.mark.parametrize(
    ("schema", "cells"),
    [(SCHEMA, ["smokes", "age"]), (NUMBERED_SCHEMA, ["0", "1"]), (SINGLE_SCHEMA, ["age"])],
)
def test_ambiguous_first_row_is_rejected(schema, cells):
    with pytest.raises(TableError, match="could be a header or a sample"):
        is_header(schema, cells)
