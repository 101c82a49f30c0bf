"""A float32 category, label, ID, missing-value code or filter value equals its decimal."""

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import knnserve
from knnserve.io import convert_frame_to_table, read_table
from knnserve.io.float32 import find_float32_twin, restore_decimals, widen_floats
from knnserve.schema.category_encoder import NO_MATCH, CategoryEncoder
from tests.support import start_server

EXACT = float(np.float32(0.1))
INDICES = np.arange(60)
DECIMALS = pd.DataFrame(
    {
        "id": (10 * INDICES + 1) / 10,
        "dose": np.array([0.1, 0.2, 0.7])[INDICES % 3],
        "size": np.where(INDICES == 7, -999.9, (INDICES % 10) / 10),
        "fee": np.array([1.1, 2.3])[INDICES % 2],
        "grade": np.array([0.3, 0.6])[INDICES % 3 // 2],
    }
)
SINGLES = DECIMALS.astype(np.float32)
OPTIONS = {"id": "id", "categorical": "dose", "show": "fee", "drop": "fee", "gap": "-999.9"}


@pytest.fixture(scope="module", params=["float32", "float64"])
def path(request, tmp_path_factory):
    path = tmp_path_factory.mktemp(request.param) / "model.joblib"
    frame = DECIMALS.astype(request.param)
    options = {"task": "classification", "search": "quick", "k": 3, "keep": "size", **OPTIONS}
    knnserve.train(frame, "grade", **options).save(path)
    return path


def list_inputs():
    """Return the table in both precisions, as frames, dicts and arrays."""
    scalars = [dict(zip(SINGLES, row, strict=True)) for row in SINGLES.to_numpy()]
    frames = DECIMALS, SINGLES, SINGLES.astype("Float32"), pl.from_pandas(SINGLES)
    return [*frames, DECIMALS.to_dict("records"), SINGLES.to_dict("records"), scalars]


def test_model_stores_decimals(path):
    model = knnserve.load(path)
    assert model.card["features"][0]["categories"] == [0.1, 0.2, 0.7]
    assert model.classes == ["0.3", "0.6"]
    assert model.card["features"][1]["observed"][0] == 0
    first_row = model.export_rows().iloc[0]
    assert (first_row["id"], first_row["fee"]) == ("0.1", 1.1)
    assert knnserve.remove(model, id=SINGLES["id"].to_numpy()[:2]).rows == [0, 1]


def test_both_precisions_are_accepted(path):
    model, expected = knnserve.load(path), DECIMALS["grade"].astype(str).tolist()
    for X in *list_inputs(), SINGLES[["dose", "size"]].to_numpy():
        assert model.predict(X).tolist() == expected
        assert model.predict(X[:8]).tolist() == expected[:8]
    for frame in DECIMALS, SINGLES:
        assert knnserve.evaluate(model, frame)["accuracy"] == 1
        assert joblib.load(path).predict(frame).tolist() == expected


@pytest.mark.parametrize(
    ("condition", "row_count"),
    [
        *[("size=0.1", 6), (f"size={EXACT}", 6), ("size<=0.1", 12), ("size>=0.7", 17)],
        *[("size>0.8", 6), ("fee=1.1", 30), ("dose=0.7", 20), ("id=0.1", 1), ("grade=0.6", 20)],
    ],
)
def test_where_compares_decimals(path, condition, row_count):
    _, rows = knnserve.load(path).kneighbors(DECIMALS[:1], 60, where=condition)
    assert (rows >= 0).sum() == row_count


@pytest.mark.parametrize("name", DECIMALS)
def test_same_compares_decimals(path, name):
    model = knnserve.load(path)
    for X in list_inputs():
        _, rows = model.kneighbors(X[:2], 60, same=name)
        assert set(rows[1]) - {-1} == {*np.flatnonzero(DECIMALS[name] == DECIMALS[name][1])}


def test_client_writes_decimals(path, tmp_path):
    sample = {"id": np.float32(0.1), "dose": np.float32(0.9), "size": np.float32(0.5)}
    with (
        start_server(
            path, "--row-store", tmp_path / "db", env={"KNNSERVE_WRITE_KEY": "a"}
        ) as server,
        knnserve.Client(server.url, "a") as client,
    ):
        assert client.add_rows([sample], np.float32([0.8]), force=True)["ids"] == ["0.1"]
        assert client.classes_.tolist() == ["0.3", "0.6", "0.8"]
        assert client.card["features"][0]["categories"][-1] == 0.9
        client.delete_row(np.float32(1.1))


@pytest.mark.parametrize("row_count", [3, 300])
def test_every_container_gives_decimal_cells(row_count, tmp_path):
    series = pd.Series(np.resize(np.float32([0.1, np.nan, 123456792]), row_count))
    pd.DataFrame({"a": series}).to_parquet(tmp_path / "a.parquet")
    dtypes = "float32", "Float32", "float32[pyarrow]", "category"
    frames = [pd.DataFrame({"a": series.astype(dtype)}) for dtype in dtypes]
    frames.append(pd.DataFrame({"a": pd.Series(list(series.to_numpy()), dtype=object)}))
    frames.append(pa.table({"a": pa.array(series).dictionary_encode()}))
    for table in *map(convert_frame_to_table, frames), read_table(tmp_path / "a.parquet"):
        (column,) = table.columns
        assert column.factorize_cells()[0] == [*column.to_strings()[:3]] == ["0.1", "", "123456792"]
        assert column.get_cell(0) == "0.1"


def test_encoder_matches_twin_only_without_exact_match():
    assert CategoryEncoder([EXACT, 0.5]).encode_value("0.1") == 0
    assert CategoryEncoder([str(EXACT)]).encode_value(0.1) == 0
    assert [*map(CategoryEncoder([0.1, EXACT]).encode_value, [0.1, EXACT])] == [0, 1]
    assert CategoryEncoder([0.1]).encode_value(0.100000001) == NO_MATCH
    assert CategoryEncoder([2**24 + 1]).encode_value(2**24) == NO_MATCH
    assert find_float32_twin(1e-60) is find_float32_twin(0.5) is None


def test_only_converted_float32_values_are_restored():
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=2000) * 10.0 ** rng.integers(-9, 1, 2000)
    singles = numbers.astype(np.float32)
    np.testing.assert_array_equal(restore_decimals(singles.astype(float)), widen_floats(singles))
    others = np.r_[numbers, 0, 1234567.125, 2500000.25, 2**40, 1e300, np.inf, np.nan]
    np.testing.assert_array_equal(restore_decimals(others), others)
