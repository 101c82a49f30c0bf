"""Files of format 3 and row stores of schema 1. They are users' data, so never regenerate them."""

import json
import shutil
from pathlib import Path

import pandas as pd
import psycopg
import pytest

import knnserve
from knnserve.persistence import format3
from knnserve.persistence.restricted_unpickler import read_object_states
from tests.persistence.test_storage_schema import STORED_STEPS
from tests.support import start_server

MODEL_DIRECTORY = Path(__file__).parent / "format3"
STORE_DIRECTORY = Path(__file__).parent / "row_store1"
MODEL_NAMES = ["tickets", "sales", "adverts", "images"]
STORED_MODEL_NAMES = ["tickets", "images"]
WRITE_KEY = "write-key-of-the-released-row-store"


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def load_released_model(name):
    return knnserve.load(MODEL_DIRECTORY / f"{name}.joblib")


def convert_to_columns(frame):
    columns = json.loads(frame.to_json(double_precision=15, date_format="iso"))
    return {name: [*values.values()] for name, values in columns.items()}


def compute_outputs(model, samples):
    """Return the results that depend on each stored part of `model`."""
    options = {"proba": bool(model.card["classes"]), "coverage": 0.8, "neighbors": 3}
    return {
        "predictions": convert_to_columns(model.predict_table(pd.DataFrame(samples), **options)),
        "rows": convert_to_columns(model.export_rows()),
    }


def compute_store_outputs(model, store_url):
    return convert_to_columns(model.export_rows(row_store=store_url))


def assert_columns_match(actual, expected):
    """Compare the `expected` columns. Text is encoded in float32, which limits the precision."""
    actual, expected = pd.DataFrame(actual)[[*expected]], pd.DataFrame(expected)
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5, atol=1e-7)


def read_header(name):
    with (MODEL_DIRECTORY / f"{name}.joblib").open("rb") as file:
        return format3.read_header(read_object_states(file)[-1]["knnserve_"])


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_file_reproduces_its_card_predictions_and_rows(name):
    model, recorded = load_released_model(name), read_json(MODEL_DIRECTORY / f"{name}.json")
    assert model.card == recorded["card"]
    outputs = compute_outputs(model, recorded["samples"])
    for key, expected in recorded["outputs"].items():
        assert_columns_match(outputs[key], expected)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_file_supports_drift_detection_and_updates(name):
    model = load_released_model(name)
    rows = model.export_rows()
    report = knnserve.detect_drift(model, rows)
    assert not report["drifted"] and report["estimated_scores"]
    updated = knnserve.remove(model, row=int(model.state.row_numbers[0]))
    assert len(updated.model.export_rows()) == len(rows) - 1


def test_file_is_retrained_with_its_stored_options_and_encoder():
    model = load_released_model("tickets")
    retrained = knnserve.retrain(model)
    assert retrained.card["provenance"]["options"] == model.card["provenance"]["options"]
    assert retrained.card["features"][0]["text_encoder"] == "tiny-encoder"


def test_files_contain_every_step_and_feature_type():
    headers = [read_header(name) for name in MODEL_NAMES]
    features = [feature for header in headers for feature in header["definition"]["features"]]
    assert {step for header in headers for step in header["steps"]} == set(STORED_STEPS)
    assert {feature["type"] for feature in features} == {
        "numeric", "categorical", "datetime", "text", "vector",
    }  # fmt: skip
    assert any(feature.get("static") for feature in features)
    assert any(feature.get("offsets") for feature in features)


@pytest.fixture
def released_store_url(store_url):
    """The URL of a copy of the released row store, once for each database."""
    if store_url.startswith("postgresql://"):
        with psycopg.connect(store_url) as connection:
            connection.execute((STORE_DIRECTORY / "postgres.sql").read_bytes())
    else:
        shutil.copyfile(STORE_DIRECTORY / "rows.db", store_url)
    return store_url


@pytest.mark.parametrize("name", STORED_MODEL_NAMES)
def test_row_store_reproduces_its_rows(released_store_url, name):
    actual = compute_store_outputs(load_released_model(name), released_store_url)
    database = "postgres" if released_store_url.startswith("postgresql://") else "sqlite"
    assert_columns_match(actual, read_json(STORE_DIRECTORY / f"{database}.json")[name])


def test_row_store_is_served_and_continues_its_revisions(released_store_url):
    paths = [MODEL_DIRECTORY / f"{name}.joblib" for name in STORED_MODEL_NAMES]
    env = {"KNNSERVE_WRITE_KEY": WRITE_KEY, "KNNSERVE_ROW_STORE": released_store_url}
    with start_server(*paths, env=env) as server:
        client = server.client
        client.headers["Authorization"] = f"Bearer {WRITE_KEY}"
        assert client.get("/models/tickets/rows/2027%2F1").json()["team"] == "mobile"
        assert client.get("/models/tickets/rows/t0-1").status_code == 404
        assert client.get("/models/images/rows").json()["stored_rows"] == 2
        assert client.get("/models/images/rows/8").status_code == 404
        assert client.delete("/models/tickets/rows/2027%2F1").json() == {"revision": 6}
        assert client.delete("/models/images/rows/7").json() == {"revision": 4}
