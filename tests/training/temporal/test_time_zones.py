"""Tests that a timestamp's prediction is independent of its time zone representation."""

import io
import json
from datetime import datetime
from zoneinfo import ZoneInfo

import joblib
import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.io import Column, convert_frame_to_table
from knnserve.io.date_parsing import DateFormat, detect_date_format
from knnserve.io.time_zones import TrainingZone
from knnserve.schema.datetime import format_date, parse_date
from knnserve_training.columns.date_formats import infer_date_format
from knnserve_training.export.sklearn_date_parser import build_date_parser
from tests.support import run_cli, start_server

NEW_YORK = "America/New_York"


def make_frame(start="2024-03-01", row_count=400, zone=NEW_YORK):
    """Return hourly rows whose target is the local hour. The default spans a DST transition."""
    times = pd.date_range(start, periods=row_count, freq="h", tz=zone)
    return pd.DataFrame({"read_at": times, "load": times.hour + 0.5})


def convert_frame(frame, zone):
    return frame.assign(read_at=frame["read_at"].dt.tz_convert(zone))


def train_from_files(model_path, *table_paths):
    options = "--target", "load", "--space", "standard", "--k", "3", "--no-time"
    result = run_cli("train", *table_paths, *options, "-o", model_path)
    assert result.returncode == 0, result.stderr


def train_model(table):
    return knnserve.train(table, "load", space="standard", k=3, no_time=True)


def infer_format(series):
    (column,) = convert_frame_to_table(series.to_frame("read_at")).columns
    return infer_date_format(detect_date_format(column, expected=True), column)


def read_local_time(date_format, cell):
    """Assert that all parsers agree on `cell`. Return its ISO local time, or None if rejected."""
    seconds = date_format.parse_cell(cell)
    assert (
        date_format.parse_column(Column("read_at", [cell]))[0]
        == parse_date(date_format, cell)
        == seconds
    )
    parser = build_date_parser(date_format)
    if seconds == np.inf:
        assert "ambiguous" in date_format.format_parse_error(cell)
        with pytest.raises(ValueError, match="ambiguous"):
            parser.fit_transform(pd.Series([cell]))
        return None
    actual = parser.fit_transform(pd.Series([cell, None]))[:, 0]
    np.testing.assert_allclose(actual, [seconds, np.nan], rtol=0, atol=1e-3)
    return pd.Timestamp(seconds, unit="s").isoformat(timespec="minutes")


@pytest.fixture(scope="module", params=["parquet", "csv"])
def model_path(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("zoned")
    table_path = directory / f"table.{request.param}"
    getattr(make_frame(), f"to_{request.param}")(table_path, index=False)
    train_from_files(directory / "model.joblib", table_path)
    return directory / "model.joblib"


@pytest.mark.parametrize("zone", ["UTC", NEW_YORK, "Asia/Kolkata", None])
def test_model_and_pipeline_predict_the_local_hour(model_path, zone):
    frame = make_frame("2025-11-01", 60)
    times = frame["read_at"].dt.tz_convert(zone) if zone else frame["read_at"].dt.tz_localize(None)
    samples, model, expected = times.to_frame(), knnserve.load(model_path), frame["load"].tolist()
    datetimes = [{"read_at": time.to_pydatetime()} for time in times]
    for inputs in samples, samples.astype(str), datetimes:
        assert model.predict(inputs) == pytest.approx(expected)
    assert joblib.load(model_path).predict(samples) == pytest.approx(expected)


def test_every_protocol_converts_to_the_training_zone(model_path):
    sample = {"read_at": "2025-01-15T14:00:00Z"}
    body = "read_at\n2025-01-15T23:00:00+09:00\n"
    tensor = {"name": "read_at", "shape": [1], "datatype": "BYTES", "data": [sample["read_at"]]}
    with start_server(model_path, "--expose-rows") as server:
        post = server.client.post
        csv_response = post("/predict", content=body, headers={"content-type": "text/csv"})
        tensor_response = post("/v2/models/table/infer", json={"inputs": [tensor]})
        predictions = [
            post("/predict", json=sample).json()["prediction"],
            csv_response.json()[0]["prediction"],
            *tensor_response.json()["outputs"][0]["data"],
        ]
        with knnserve.Client(str(server.client.base_url)) as client:
            predictions += [*client.predict(pd.DataFrame([sample]).apply(pd.to_datetime))]
            predictions += [*client.predict([{"read_at": pd.Timestamp(sample["read_at"])}])]
        # This instant is local midnight, which must not match the whole day.
        filters = {"where": "read_at=20240312T040000Z"}
        neighbors = post("/neighbors", params=filters, json=sample).json()["neighbors"]
    output = run_cli("predict", model_path, "-", input=body).stdout
    predictions += [*pd.read_csv(io.StringIO(output))["prediction"]]
    assert predictions == pytest.approx([9.5] * 6)
    assert [row["features"]["read_at"] for row in neighbors] == ["2024-03-12T00:00:00-04:00"]


def test_evaluate_and_add_convert_to_the_training_zone(model_path, tmp_path):
    table_path, output_path = tmp_path / "later.jsonl", tmp_path / "added.joblib"
    frame = convert_frame(make_frame("2024-12-01", 48), "UTC")
    frame.to_json(table_path, orient="records", lines=True, date_format="iso")
    report = json.loads(run_cli("evaluate", model_path, table_path, "--json").stdout)
    assert report["rmse"] == pytest.approx(0, abs=1e-9)
    run_cli("add", model_path, table_path, "-o", output_path)
    (feature,) = knnserve.load(output_path).card["features"]
    assert feature["span"] == ["2024-03-01T00:00:00-05:00", "2024-12-02T23:00:00-05:00"]
    assert feature.get("time_zone") == NEW_YORK or feature["utc_offsets"] == ["-05:00", "-04:00"]


@pytest.mark.parametrize(
    "zone", [NEW_YORK, "Europe/London", "Australia/Lord_Howe", "Asia/Kathmandu"]
)
@pytest.mark.parametrize("dtype", [None, str])
def test_random_instants_match_pandas_and_round_trip(zone, dtype):
    times = make_frame("2024-01-01", 24 * 366, zone)["read_at"]
    date_format = infer_format(times.astype(dtype) if dtype else times)
    transitions = np.flatnonzero(np.diff(times.dt.strftime("%z").factorize()[0]))
    indices = np.random.default_rng(0).integers(len(times), size=100)
    times = times.iloc[[*indices, *transitions, *(transitions + 1)]]
    expected = times.dt.tz_localize(None).astype("M8[s]").astype(np.int64).tolist()
    texts = times.dt.tz_convert("Asia/Tehran").astype(str)
    assert date_format.parse_column(Column("read_at", texts.tolist())).tolist() == expected
    assert [parse_date(date_format, text) for text in texts] == expected
    assert build_date_parser(date_format).fit_transform(texts)[:, 0].tolist() == expected
    assert [
        parse_date(date_format, format_date(time, date_format)) for time in expected
    ] == expected


TRAINING_COLUMNS = {
    "summer": ["2024-04-10T12:00-04:00", "2024-04-20T12:00-04:00"],
    "several zones": ["2024-04-10T12:00-04:00", "2024-04-10T12:00+09:00"],
    "naive": ["2024-04-10 12:00", "2024-04-11 13:00"],
    "spreadsheet": [45322.5, 45323.25],
    "calendar": ["2024-04-10", "2024-04-11"],
    "utc": ["2024-04-10T12:00Z", "2024-04-11 13:00"],
    "unix": [1706702400, 1706802400],
}


@pytest.mark.parametrize(
    ("column_kind", "cell", "expected"),
    [
        ("summer", "2024-07-01T13:00:00.25Z", "2024-07-01T09:00"),
        ("summer", "Mon Jul  1 15:00:00 CEST 2024", "2024-07-01T09:00"),
        ("summer", "2025-01-15T14:00Z", None),
        ("summer", "2025-01-15T23:00+09:00", None),
        ("summer", "2025-01-15T09:00-05:00", "2025-01-15T09:00"),
        ("summer", "2025-01-15 09:00", "2025-01-15T09:00"),
        ("several zones", "2024-07-01T09:00+09:00", "2024-07-01T09:00"),
        ("several zones", "2024-07-01T09:00Z", None),
        ("naive", "2024-07-01T09:00Z", None),
        ("naive", "1 Jul 2024 09:00 GMT+2", None),
        ("naive", "2024-07-01", "2024-07-01T00:00"),
        ("spreadsheet", "2024-07-01T09:00+02:00", None),
        ("calendar", "2024-07-01T23:00-05:00", "2024-07-01T23:00"),
        ("utc", "2024-07-01T09:00+02:00", "2024-07-01T07:00"),
        ("unix", "2024-07-01T09:00+02:00", "2024-07-01T07:00"),
    ],
)
def test_sample_is_converted_or_rejected_as_ambiguous(column_kind, cell, expected):
    assert read_local_time(infer_format(pd.Series(TRAINING_COLUMNS[column_kind])), cell) == expected


def test_naive_model_rejects_aware_datetime_with_reason():
    frame = make_frame(zone=None)
    sample = {"read_at": datetime(2024, 7, 1, 9, tzinfo=ZoneInfo(NEW_YORK))}
    model = train_model(frame).model
    for inputs in [sample], pd.DataFrame([sample]):
        with pytest.raises(knnserve.SampleError, match="training timestamps had no time zone"):
            model.predict(inputs)


@pytest.mark.parametrize(
    "dtype", [None, object, "category", f"timestamp[us, tz={NEW_YORK}][pyarrow]"]
)
def test_declared_zone_is_stored(dtype):
    times = make_frame("2024-07-01", 300)["read_at"]
    assert infer_format(times.astype(dtype) if dtype else times).time_zone == TrainingZone(
        (NEW_YORK,)
    )


def test_multiple_files_use_first_declared_time_zone(tmp_path):
    make_frame("2024-07-01", 100).to_parquet(tmp_path / "a.parquet")
    convert_frame(make_frame("2024-08-01", 100), "UTC").to_parquet(tmp_path / "b.parquet")
    train_from_files(tmp_path / "model.joblib", tmp_path / "a.parquet", tmp_path / "b.parquet")
    card = knnserve.load(tmp_path / "model.joblib").card
    assert card["features"][0]["time_zone"] == NEW_YORK
    assert card["test"]["rmse"] == pytest.approx(0, abs=1e-9)


def test_repeated_hour_is_formatted_without_an_offset():
    date_format = DateFormat(is_local_time=True, time_zone=TrainingZone((NEW_YORK,)))
    seconds = date_format.parse_cell("2024-11-03T06:30Z")
    assert format_date(seconds, date_format) == "2024-11-03T01:30:00"


def test_format_without_a_zone_ignores_offsets():
    """Verify compatibility with model files of formats 1 and 2, which store no time zone."""
    assert (
        read_local_time(DateFormat(is_local_time=True), "2024-07-01T09:00+02:00")
        == "2024-07-01T09:00"
    )


def test_unknown_time_zone_is_rejected():
    with pytest.raises(ValueError, match="'Mars/Olympus' is not installed"):
        TrainingZone(("Mars/Olympus",))
