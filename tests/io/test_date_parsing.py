"""Tests for date format detection and date parsing."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta
from math import inf

import numpy as np
import pandas as pd
import pytest

from knnserve.io import Column, convert_frame_to_table
from knnserve.io.date_parsing import DateFormat, detect_date_format


def parse_utc_seconds(iso):
    return datetime.fromisoformat(iso).replace(tzinfo=UTC).timestamp()


def detect_and_parse_dates(cells, **options):
    column = Column("when", cells)
    return detect_date_format(column, **options).parse_column(column).tolist()


@pytest.mark.parametrize(
    ("cell", "iso"),
    [
        (" 2024-2-29 ", "2024-02-29"),
        ("2024/01/31 7:05 PM", "2024-01-31 19:05"),
        ("2024-01-31 12:05 a.m.", "2024-01-31 00:05"),
        ("2024-01-31T10:30:15.25Z", "2024-01-31 10:30:15.25"),
        ("2024-01-31 10:30:15,250", "2024-01-31 10:30:15.25"),
        ("2024-01-31T10:30:00+05:30", "2024-01-31 05:00"),
        ("2024-01-31T24:00", "2024-02-01"),
        ("20240131T103015Z", "2024-01-31 10:30:15"),
        ("20240131", "2024-01-31"),
        ("05JAN2023", "2023-01-05"),
        ("05jan98:13:14:15", "1998-01-05 13:14:15"),
        ("[10/Oct/2000:13:55:36 -0700]", "2000-10-10 20:55:36"),
        ("Fri Jan  3 10:00:00 EST 2020", "2020-01-03 15:00"),
        ("Mon, 06 Jan 2020 08:00:00 GMT", "2020-01-06 08:00"),
        ("September 3rd, 2021", "2021-09-03"),
        ("2024年1月31日", "2024-01-31"),
        ("31.01.2024", "2024-01-31"),
        ("1/31/1999", "1999-01-31"),
        ("02/02/2024", "2024-02-02"),
        ("Apr-20", "2020-04-01"),
        ("1998 Jan", "1998-01-01"),
        ("2021-06", "2021-06-01"),
        ("2021 Q3", "2021-07-01"),
    ],
)
def test_parse_cell_and_parse_column_return_expected_timestamp(cell, iso):
    assert DateFormat().parse_cell(cell) == parse_utc_seconds(iso)
    assert (
        DateFormat().parse_column(Column("when", ["é", cell, cell])).tolist()[1:]
        == [parse_utc_seconds(iso)] * 2
    )


@pytest.mark.parametrize(
    "cell",
    ["2023-02-29", "1900-02-29", "2024-13-01", "2024-01-31 23:60", "2024-01-31 23:01:00 pm",
     "2024-01-31 22:01:61", "3:21", "May", "1.2.10", "Marker-10", "45322", "01/02/2024", "9" * 99],
)  # fmt: skip
def test_invalid_or_ambiguous_date_parses_as_infinity(cell):
    assert (
        DateFormat().parse_cell(cell) == DateFormat().parse_column(Column("when", [cell]))[0] == inf
    )


@pytest.mark.parametrize("cell", ["", "NA", "NaT", "0000-00-00"])
def test_missing_date_parses_as_nan(cell):
    assert np.isnan(
        [DateFormat().parse_cell(cell), detect_and_parse_dates([cell, "2024-01-31"])[0]]
    ).all()


@pytest.mark.parametrize(
    "date_format",
    ["%Y-%m-%d %H:%M:%S", "%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d%b%Y:%H:%M:%S",
     "%Y%m%d%H%M%S", "%A, %B %d, %Y %H:%M:%S", "%c"],
)  # fmt: skip
def test_random_timestamps_round_trip(date_format):
    timestamps = np.random.default_rng(0).integers(-2 * 10**9, 4 * 10**9, 500).tolist()
    epoch = datetime(1970, 1, 1)
    assert (
        detect_and_parse_dates(
            [
                (epoch + timedelta(seconds=timestamp)).strftime(date_format)
                for timestamp in timestamps
            ]
        )
        == timestamps
    )


@pytest.mark.parametrize(
    ("cells", "order"),
    [
        (["01/02/2024", "13/02/2024"], "dmy"),
        (["01/02/2024", "02/13/2024"], "mdy"),
        (["01/02/24", "28/02/24"], "dmy"),
        (["99/02/01", "98/02/13"], "ymd"),
        (["24/02/01", "24/02/28"], None),
        (["01/02/2024", "03/02/2024"], None),
        (["01/02/2024", "13/02/2024", "02/13/2024"], None),
        (["2024-01-02"], None),
    ],
)
def test_detection_infers_date_order_only_if_unambiguous(cells, order):
    assert detect_date_format(Column("when", cells)) == DateFormat(order)


def test_parsing_never_swaps_day_and_month():
    assert DateFormat("dmy").parse_cell("01/02/2024") == parse_utc_seconds("2024-02-01")
    assert DateFormat("dmy").parse_cell("02/13/2024") == inf
    assert "31/01/2024" in DateFormat("dmy").format_parse_error("02/13/2024")
    assert "ambiguous day-month order" in DateFormat().format_parse_error("01/02/2024")


@pytest.mark.parametrize("number", [45322.5, 1706702400, 1706702400_000, 1706702400 * 10**9])
def test_serial_numbers_are_detected_only_if_dates_are_expected(number):
    column, noon = Column("when", np.array([number])), parse_utc_seconds("2024-01-31 12:00")
    assert detect_date_format(column) is None
    date_format = detect_date_format(column, expected=True)
    assert (
        date_format.parse_column(Column("when", [str(number), "2024-01-31 12:00"])).tolist()
        == [noon] * 2
    )
    assert date_format.parse_cell(number) == date_format.parse_cell("2024-01-31 12:00") == noon
    assert date_format.parse_cell(3) == inf


@pytest.mark.parametrize(
    "cells",
    [
        [f"{year}-{(year + 1) % 100:02}" for year in range(2003, 2016)],
        ["20000000", "19500000", "20100101", "20250000", "19900000"],
        [f"{year}0101" for year in range(3001, 3009)],
        ["20240131", "20240215"],
        ["2024-01-31", "soon", "later"],
        ["", ""],
        [],
    ],
)
def test_detection_rejects_non_date_columns(cells):
    assert detect_date_format(Column("when", cells)) is None


def test_typed_timestamps_preserve_time_zone():
    timestamps = pd.Series(pd.to_datetime(["2024-07-01 12:00", None])).dt.tz_localize(
        "Europe/Paris"
    )
    (column,) = convert_frame_to_table(timestamps.to_frame("when")).columns
    np.testing.assert_equal(
        detect_date_format(column).parse_column(column),
        [parse_utc_seconds("2024-07-01 10:00"), np.nan],
    )
    assert DateFormat(is_local_time=True).parse_column(column)[0] == parse_utc_seconds(
        "2024-07-01 12:00"
    )


def test_date_parsing_does_not_import_pandas():
    code = "import sys, knnserve.io.date_parsing; sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
