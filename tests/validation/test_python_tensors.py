"""Many Python rows are decoded by column, with the same values and errors as one by one."""

from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from knnserve import SampleError
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.datetime import DatetimeFeature
from knnserve.schema.numeric import NumericFeature
from knnserve.schema.schema import Schema
from knnserve.schema.vector import VectorFeature
from knnserve.validation.decoder import decode_columns
from knnserve.validation.json_input import SampleValidator
from knnserve.validation.python_tensors import MIN_TENSOR_ROW_COUNT, convert_rows_to_tensors

SAMPLE = {"size": 1.5, "city": "Oslo", "floor": 1, "day": "2024-01-31", "vector": [0.5, 1]}
VALUES = [
    *(None, np.nan, pd.NA, pd.NaT, np.inf, True, np.True_, 1, 1.0, -0.0, 99, 10**400, Decimal(1)),
    *(np.float32(0.5), np.int8(1), "", "NA", "1", " OSLO ", np.str_("Oslo"), "Oslo\0", b"Oslo"),
    *(date(2024, 2, 29), datetime(2024, 1, 1, 1, 2, 3, 4), datetime(2024, 1, 1, tzinfo=UTC)),
    *(pd.Timestamp("2024-01-01 00:00:00.000000900"), np.datetime64("2024-01-01"), "2024-02-30"),
    *([], [1, 2], (1, 2), [1, True], [1, None], [np.nan, np.nan], [1, "2"], [1, 2, 3], {}),
    *(np.ones(2, np.float32), np.ones(2, bool), np.full(2, np.nan), np.ones((1, 2))),
]


def build_schema(*, nullable):
    features = [
        NumericFeature("size", limits=(0, 9), nullable=nullable),
        CategoricalFeature("city", categories=("Oslo", "1"), nullable=nullable),
        CategoricalFeature("floor", categories=(0, 1, 2), nullable=nullable),
        DatetimeFeature("day", nullable=True),
        VectorFeature("vector", dimension_count=2, nullable=nullable),
    ]
    return Schema(features, ["id"])


def decode_by_column(schema, X):
    """Return the values of `X`, or None if the column decoder leaves it to pydantic."""
    if tensors := convert_rows_to_tensors(schema, X):
        batch = decode_columns(schema, [tensors[name] for name in schema.names], len(X))
        if not schema.find_invalid(batch.values).any():
            return batch.values
    return None


@pytest.mark.parametrize("nullable", [False, True])
@pytest.mark.parametrize("name", SAMPLE)
def test_column_decoder_accepts_only_what_pydantic_accepts(name, nullable):
    schema = build_schema(nullable=nullable)
    validator, accepted_count = SampleValidator(schema), 0
    for value in VALUES:
        for other_count in 0, MIN_TENSOR_ROW_COUNT:
            X = [SAMPLE] * other_count + [SAMPLE | {name: value}] * MIN_TENSOR_ROW_COUNT
            if (values := decode_by_column(schema, X)) is not None:
                np.testing.assert_array_equal(values, validator.decode_rows(X), repr(value))
                accepted_count += 1
    assert accepted_count >= 3


def test_every_row_layout_gives_same_values():
    schema = build_schema(nullable=True)
    samples = [SAMPLE | {"size": index / 200, "floor": index % 3} for index in range(1500)]
    rows = [list(sample.values()) for sample in samples]
    expected = SampleValidator(schema).decode_rows(samples)
    reordered = [{"id": 7, **dict(reversed(sample.items()))} for sample in samples]
    for X in samples, reordered, rows, tuple(map(tuple, rows)), np.array(rows, object):
        np.testing.assert_array_equal(decode_by_column(schema, X), expected)


@pytest.mark.parametrize(
    "last_row",
    [
        SAMPLE | {"other": 1},
        {"Size" if k == "size" else k: v for k, v in SAMPLE.items()},
        [1],
        None,
    ],
)
@pytest.mark.parametrize("row_count", [100, 1024])
def test_irregular_row_is_left_to_pydantic(last_row, row_count):
    schema, X = build_schema(nullable=True), [SAMPLE] * row_count + [last_row]
    assert convert_rows_to_tensors(schema, X) is None
    with pytest.raises(SampleError):
        SampleValidator(schema).decode_rows(X)


@pytest.mark.parametrize("sample", [SAMPLE, pd.Series(SAMPLE)], ids=["dict", "series"])
def test_bare_sample_is_rejected_with_advice(sample):
    with pytest.raises(SampleError, match=r"found a (dict|Series)\. Pass one sample as a list"):
        SampleValidator(build_schema(nullable=True)).decode_rows(sample)
