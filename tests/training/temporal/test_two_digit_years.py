"""Tests of century inference for two-digit years, in training, the model and its Pipeline."""

import joblib
import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.io import Column
from knnserve.io.date_parsing import DateFormat, detect_date_format
from knnserve_training.columns import date_formats
from knnserve_training.export.sklearn_date_parser import build_date_parser


@pytest.fixture(autouse=True)
def fixed_current_year(monkeypatch):
    monkeypatch.setattr(date_formats, "get_current_year", lambda: 2027)


def infer_format(name, cells):
    column = Column(name, cells)
    return date_formats.infer_date_format(detect_date_format(column), column)


def read_years(date_format, cells):
    return pd.to_datetime(date_format.parse_column(Column("day", cells)), unit="s").year.tolist()


@pytest.mark.parametrize(
    ("name", "years"),
    [
        ("dob", range(1940, 2006)),
        ("dob", range(1915, 2000)),
        ("birth_date", range(1930, 1946)),
        ("born", range(1928, 2028)),
        ("day", range(1940, 2006)),
        ("day", range(1925, 2006)),
        ("day", range(1955, 1966)),
        ("day", range(1929, 2027)),
        ("day", [1970, 2023, 2024]),
        ("maturity", range(2025, 2056)),
        ("expiry", range(2030, 2036)),
        ("day", range(1995, 2041)),
    ],
)
def test_training_infers_century_of_date_column(name, years):
    cells = [f"31 Jan {year % 100:02}" for year in years]
    assert read_years(infer_format(name, cells), cells) == list(years)


@pytest.mark.parametrize(
    ("name", "training_years", "expected"),
    [
        ("dob", range(1980, 2005), [1935, 1955, 2010]),
        ("dob", range(2015, 2027), [1955, 2029]),
        ("day", range(2020, 2025), [1985, 2055]),
        ("day", range(1850, 1870), [1855, 1901]),
    ],
)
def test_four_digit_training_years_set_the_century_of_samples(name, training_years, expected):
    date_format = infer_format(name, [f"31/01/{year}" for year in training_years])
    assert read_years(date_format, [f"31/01/{year % 100:02}" for year in expected]) == expected


@pytest.mark.parametrize("first_year", [1900, 1928, 1969, 1999])
@pytest.mark.parametrize("order", ["dmy", "mdy", "ymd"])
def test_pipeline_reads_every_template_in_the_same_century(first_year, order):
    templates = ["1 Feb {}", "1st Feb. {} 10:30", "Feb. 1st, {}", "01FEB{}:10:30:00", "Feb-{}"]
    templates += ["Feb.-{}", "1-Feb-{} 10:30 +0100", "Mon, 1 February {}"]
    templates.append({"dmy": "01/02/{} 10:30", "mdy": "2/1/{}", "ymd": "{}-02-01"}[order])
    years = range(first_year, first_year + 100)
    cells = [template.format(f"{year % 100:02}") for template in templates for year in years]
    date_format = DateFormat(order, pivot_year=first_year)
    assert read_years(date_format, cells) == [*years] * len(templates)
    expected = date_format.parse_column(Column("day", cells)).tolist()
    assert build_date_parser(date_format).fit_transform(pd.Series(cells))[:, 0].tolist() == expected


def test_saved_model_parses_birth_date_independently_of_current_year(tmp_path, monkeypatch):
    births = pd.date_range("1940-01-01", "2005-01-01", freq="60D")
    frame = pd.DataFrame({"dob": births.strftime("%d/%m/%y"), "age": 2026.5 - births.year})
    knnserve.train(frame, "age", space="standard", k=3).save(tmp_path / "model.joblib")
    monkeypatch.setattr(date_formats, "get_current_year", lambda: 2090)
    samples = pd.DataFrame({"dob": ["31/01/55", "1955-01-31"]})
    for load_model in knnserve.load, joblib.load:
        predictions = load_model(tmp_path / "model.joblib").predict(samples)
        assert predictions[0] == predictions[1]
        np.testing.assert_allclose(predictions, 71.5, atol=2)
