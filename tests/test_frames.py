"""Polars frames and Arrow tables in the Python API, compared with the same data in pandas."""

from datetime import date, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import knnserve
from tests.support import start_server

ROW_COUNT = 240
AUDITED_COLUMNS = ["number", "city", "size", "label"]
TRAINING_OPTIONS = {
    "search": "quick",
    "k": 5,
    "id": "key",
    "show": ["created", "updated", "zoned", "day", "price", "tags"],
    "drop": ["tags"],
    "no_time": True,
}


def make_columns():
    """Return Python values with the pandas and the Polars dtype of each column."""
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=ROW_COUNT)

    def with_nulls(values, step):
        return [None if index % step == 1 else value for index, value in enumerate(values)]

    def choose(*choices):
        return rng.choice(choices, ROW_COUNT).tolist()

    # The class depends on the weekday, so that the dates are selected as features.
    days = 7 * rng.integers(50, size=ROW_COUNT) + 3 * labels
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(days * 24 + 12, "h")
    numbers = (rng.normal(size=ROW_COUNT) + labels).tolist()
    numbers[::17] = [np.nan] * len(numbers[::17])
    zone, sizes = "Europe/Berlin", ["small", "large", "unused"]
    zoned = times.tz_localize(zone).to_pydatetime()
    updated = (times + pd.to_timedelta(days % 3 * 250, "ms")).to_pydatetime()
    prices = [Decimal(int(cents)).scaleb(-2) for cents in rng.integers(9999, size=ROW_COUNT)]
    return {
        "key": ([2**62 + 3 * row for row in range(ROW_COUNT)], "int64", pl.Int64),
        "number": (with_nulls(numbers, 9), "float64", pl.Float64),
        "single": (rng.random(ROW_COUNT).tolist(), "float32", pl.Float32),
        "count": (with_nulls(choose(*range(40)), 8), "Int64", pl.UInt8),
        "price": (with_nulls(prices, 11), object, pl.Decimal(8, 2)),
        "flag": (with_nulls(choose(True, False), 7), "boolean", pl.Boolean),
        "city": (with_nulls(choose("Åre", "a name beyond twelve bytes"), 6), "string", pl.String),
        "zip": (with_nulls(choose("010", "7", "22"), 10), "category", pl.Categorical),
        "size": (choose(*sizes[:2]), pd.CategoricalDtype(sizes, ordered=True), pl.Enum(sizes)),
        "day": ([date(2024, 1, 1) + timedelta(day) for day in days.tolist()], object, pl.Date),
        "created": (with_nulls(times.to_pydatetime(), 30), "M8[ns]", pl.Datetime("ns")),
        "updated": (list(updated), "M8[ms]", pl.Datetime("ms")),
        "zoned": (with_nulls(zoned, 40), pd.DatetimeTZDtype("us", zone), pl.Datetime("us", zone)),
        "wait": ([timedelta(seconds=s) for s in choose(*range(90))], "m8[us]", pl.Duration("us")),
        "tags": ([["a", "b"][: 1 + label] for label in labels], object, pl.List(pl.String)),
        "label": (np.array(["no", "yes"])[labels].tolist(), "string", pl.String),
    }


def make_wide_columns():
    rng = np.random.default_rng(1)
    labels = rng.integers(2, size=60)
    vectors = (rng.normal(size=(60, 4)) + labels[:, None]).tolist()
    texts = [f"please {['refund', 'ship'][y]} my order {row} today" for row, y in enumerate(labels)]
    return {
        "list": ([None, *vectors[1:]], object, pl.List(pl.Float64)),
        "array": ([*vectors[:-1], None], object, pl.Array(pl.Float64, 4)),
        "text": ([*texts[:5], None, *texts[6:]], "string", pl.String),
        "label": (labels.tolist(), "int64", pl.Int64),
    }


def build_frames(columns):
    items = columns.items()
    return (
        pd.DataFrame({name: pd.Series(values, dtype=dtype) for name, (values, dtype, _) in items}),
        pl.DataFrame([pl.Series(name, values, dtype) for name, (values, _, dtype) in items]),
    )


class StreamOnly:
    """A table of an unknown library, which has only the Arrow PyCapsule interface."""

    def __init__(self, frame):
        self.__frame = frame

    def __arrow_c_stream__(self, requested_schema=None):
        return self.__frame.__arrow_c_stream__(requested_schema)


CONVERTERS = {
    "polars": lambda frame: frame,
    "lazy": pl.DataFrame.lazy,
    "arrow": pl.DataFrame.to_arrow,
    "chunked_views": lambda frame: pa.concat_tables([pa.table(frame[:3]), pa.table(frame[3:])]),
    "reader": lambda frame: pa.table(frame).to_reader(),
    "stream": StreamOnly,
}
each_converter = pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
PANDAS_FRAME, POLARS_FRAME = build_frames(make_columns())


@pytest.fixture(scope="module")
def trained():
    return knnserve.train(PANDAS_FRAME[:210], "label", **TRAINING_OPTIONS)


@pytest.fixture(scope="module")
def pandas_audit():
    return knnserve.audit(PANDAS_FRAME[AUDITED_COLUMNS][:60], "label")


@pytest.fixture(scope="module")
def client(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("frames") / "model.joblib"
    trained.save(path)
    with start_server(path, "--expose-rows") as server, knnserve.Client(server.url) as client:
        yield client


@pytest.mark.parametrize("name", ["lazy", "arrow", "chunked_views"])
def test_training_gives_same_version(trained, name):
    card = knnserve.train(CONVERTERS[name](POLARS_FRAME[:210]), "label", **TRAINING_OPTIONS).card
    assert card["features"] == trained.card["features"]
    assert card["version"] == trained.card["version"]


@pytest.mark.parametrize("column", ["day", "created", "updated", "zoned"])
def test_date_feature_gives_same_version_and_neighbors(column):
    frames = PANDAS_FRAME[[column, "single", "label"]], POLARS_FRAME[[column, "single", "label"]]
    expected, actual = (knnserve.train(f, "label", search="quick", keep=column) for f in frames)
    assert "date" in [feature["type"] for feature in actual.card["features"]]
    assert actual.card["version"] == expected.card["version"]
    for rows in slice(3), slice(None):
        np.testing.assert_array_equal(*(actual.model.kneighbors(f[rows]) for f in frames))


def test_text_and_vector_columns_give_same_version_and_explanations():
    frames = build_frames(make_wide_columns())
    expected, actual = (knnserve.train(f, "label", search="quick", text="text") for f in frames)
    assert [feature["type"] for feature in actual.card["features"]] == ["vector", "vector", "text"]
    assert actual.card["version"] == expected.card["version"]
    model = actual.model
    for rows in slice(7), slice(None):
        np.testing.assert_array_equal(*(model.kneighbors(frame[rows]) for frame in frames))
    assert model.explain(CONVERTERS["reader"](frames[1][:1])) == model.explain(frames[0][:1])


def test_struct_column_gives_same_version():
    shops = [{"floor": row % 3, "area": row / 7} for row in range(40)]
    frames = build_frames({"shop": (shops, object, None), "y": ([0, 1] * 20, "int64", pl.Int64)})
    expected, actual = (knnserve.train(frame, "y", search="quick").card for frame in frames)
    assert actual["features"][0]["name"] == "shop.floor"
    assert actual["version"] == expected["version"]


@each_converter
@pytest.mark.parametrize("row_count", [0, 1, 12, ROW_COUNT])
def test_model_and_client_find_same_neighbors(trained, client, convert, row_count):
    expected = trained.model.kneighbors(PANDAS_FRAME[:row_count], same="day")
    for predictor in trained.model, client:
        actual = predictor.kneighbors(convert(POLARS_FRAME[:row_count]), same="day")
        np.testing.assert_array_equal(actual, expected)


@each_converter
def test_evaluate_and_add_give_same_result(trained, convert):
    expected, rows = PANDAS_FRAME[210:], POLARS_FRAME[210:]
    evaluation = knnserve.evaluate(
        trained, convert(rows.drop("label")), labels=convert(rows["key", "label"])
    )
    assert evaluation["accuracy"] == knnserve.evaluate(trained, expected)["accuracy"]
    versions = {knnserve.add(trained, frame).card["version"] for frame in (expected, convert(rows))}
    assert len(versions) == 1


def test_detect_drift_gives_same_report(trained):
    expected = knnserve.detect_drift(trained, PANDAS_FRAME)
    assert knnserve.detect_drift(trained, POLARS_FRAME.lazy()) == expected


def test_retrain_gives_same_version(trained):
    frames = PANDAS_FRAME[210:], POLARS_FRAME[210:].lazy()
    assert len({knnserve.retrain(trained, frame).card["version"] for frame in frames}) == 1


@pytest.mark.parametrize("convert", [pl.Series, pa.chunked_array])
def test_remove_takes_large_ids_from_series(trained, convert):
    assert knnserve.remove(trained, convert(POLARS_FRAME["key"][4:6])).rows == [4, 5]


@pytest.mark.parametrize(("name", "output_type"), [("lazy", pl.DataFrame), ("reader", pa.Table)])
def test_output_table_has_library_and_columns_of_input(trained, pandas_audit, name, output_type):
    ranked = knnserve.audit(CONVERTERS[name](POLARS_FRAME[:60, AUDITED_COLUMNS]), "label")
    assert type(ranked) is output_type
    for column in "row", "doubt", "label":
        assert pl.DataFrame(ranked)[column].to_list() == pandas_audit[column].tolist()

    frame = POLARS_FRAME.with_columns(single=POLARS_FRAME["single"].clone().scatter(2, 1e9))
    scored = trained.model.predict_table(CONVERTERS[name](frame), proba=True)
    assert type(scored) is output_type
    scored = pl.DataFrame(scored)
    assert scored[frame.columns].equals(frame)
    assert scored["prediction"][3:].to_list() == trained.model.predict(frame[3:]).tolist()
    assert (scored["prediction"][2], scored["novelty"][2]) == (None, None)
    assert scored["error"][2].startswith("single: expected a number from")


@pytest.mark.parametrize("convert", [pl.Series, pa.array, lambda texts: pa.chunked_array([texts])])
def test_series_is_only_feature(convert):
    cities = ["Oslo", "Bern"] * 20
    frame = pl.DataFrame({"city": cities, "label": [1, 0] * 20})
    model = knnserve.train(frame, "label", search="quick", as_is=True).model
    assert model.predict(convert(cities[:2])).tolist() == [1, 0]


@pytest.mark.parametrize(
    "ids",
    [
        pl.Series([UUID(int=row) for row in range(40)], dtype=pl.Object),
        pl.Series([2**100 + row for row in range(40)], dtype=pl.Int128),
    ],
)
def test_ids_without_arrow_type_are_preserved(ids):
    frame = POLARS_FRAME[:40, ["single", "label"]].with_columns(key=ids)
    model = knnserve.train(frame, "label", search="quick", id="key").model
    assert model.export_rows()["knnserve_id"].tolist() == list(map(str, ids))


@pytest.mark.parametrize("row_count", [2, 40])
@pytest.mark.parametrize("value", [True, date(1970, 1, 5), float("inf"), None])
def test_non_number_in_numeric_column_is_rejected(
    regression_file, regression_server, value, row_count
):
    frame = pl.DataFrame({"area": [80.0] * row_count, "age": [value] * row_count})
    with knnserve.Client(regression_server.url) as client:
        for predictor in knnserve.load(regression_file), client:
            with pytest.raises(knnserve.SampleError) as error_info:
                predictor.predict(frame)
            assert error_info.value.problems[0].feature == "age"


def test_header_rows_and_pandas_index_are_not_data():
    frame = PANDAS_FRAME.loc[::-3, ["single", "label"]].sample(frac=1, random_state=0)
    expected = knnserve.train(frame, "label", search="quick").card
    actual = knnserve.train(pa.Table.from_pandas(frame), "label", search="quick").card
    assert actual["version"] == expected["version"]
    units = pl.DataFrame({"single": ["mm"], "label": [None]}, {"single": str, "label": str})
    with_units = pl.concat([units, pl.from_pandas(frame).cast(pl.String)])
    assert len(knnserve.audit(with_units, "label", header_rows=2)) == len(frame)


@pytest.mark.parametrize("value", [{"a": [1]}, pl.Series([1]), "table.csv"])
def test_other_input_is_rejected(value):
    with pytest.raises(knnserve.KnnserveError, match="Polars DataFrame, or an Arrow table, found"):
        knnserve.train(value, "a")
