"""Tests of date features in every prediction interface."""

import csv
import io

import pandas as pd
import pytest

import knnserve
from tests.support import build_json_inputs, make_temporal_table, run_cli, start_server

SAMPLE = {"size": 0.1, "day": "2031-05-03T10:30:00+02:00", "shop": "north"}
SAMPLE_WITHOUT_DATE = {"size": 0.1, "shop": "north"}


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("dated") / "model.joblib"
    knnserve.train(
        make_temporal_table(trend=4, weekend_effect=3), "amount", time="day", search="quick"
    ).save(path)
    return path


@pytest.fixture(scope="module")
def client(model_file):
    with start_server(model_file, "--expose-rows") as server:
        yield server.client


@pytest.mark.parametrize("sample", [SAMPLE, SAMPLE_WITHOUT_DATE])
def test_all_interfaces_return_same_prediction(client, model_file, sample):
    result = client.post("/predict", json=sample).json()
    assert result["imputed"] == (["day"] if sample is SAMPLE_WITHOUT_DATE else [])
    assert result["extrapolated"] == []
    assert client.post("/predict", json=[sample] * 2).json() == [result] * 2
    frame = pd.DataFrame([sample])
    text = frame.to_csv(index=False)
    headers = {"content-type": "text/csv"}
    assert client.post("/predict", content=text, headers=headers).json() == [result]
    inputs = build_json_inputs(sample)
    request = {"inputs": inputs, "outputs": [{"name": "predict"}, {"name": "imputed"}]}
    outputs = client.post("/v2/models/table/infer", json=request).json()["outputs"]
    assert outputs[0]["data"] == [result["prediction"]]
    typed_frame = frame.assign(day=pd.to_datetime(frame["day"])) if "day" in sample else frame
    with knnserve.Client(str(client.base_url)) as remote_client:
        for predictor in knnserve.load(model_file), remote_client:
            for samples in typed_frame, typed_frame.to_dict("records"):
                assert predictor.predict(samples).tolist() == [result["prediction"]]
    (output_row,) = csv.DictReader(
        io.StringIO(run_cli("predict", model_file, "-", input=text).stdout)
    )
    assert (output_row.get("day"), float(output_row["prediction"])) == (
        sample.get("day"),
        result["prediction"],
    )


@pytest.mark.parametrize(
    "day", ["03/05/2031", "soon", "2031-02-30", 7, True, [], "9" * 5000, 10**400]
)
def test_invalid_or_ambiguous_date_is_rejected(client, day):
    response = client.post("/predict", json=SAMPLE | {"day": day})
    assert response.status_code == 422
    assert response.json()["detail"][0]["loc"] == ["body", "day"]


def test_misspelled_date_key_is_not_treated_as_omitted(client):
    for body in (
        SAMPLE_WITHOUT_DATE | {"dya": "2031-05-03"},
        [SAMPLE_WITHOUT_DATE | {"dya": "2031-05-03"}],
    ):
        assert '"dya"' in client.post("/predict", json=body).json()["detail"][0]["msg"]


def test_neighbors_include_and_filter_on_date(client):
    result = client.post("/neighbors", params={"where": "day<=2022-02"}, json=SAMPLE).json()
    days = [neighbor["features"]["day"] for neighbor in result["neighbors"]]
    assert days
    assert all("2022-01-03" <= day <= "2022-02-28" and len(day) == 10 for day in days)


def test_date_is_explained_as_one_feature(client):
    result = client.post("/explain", json=SAMPLE).json()
    assert max(result["contributions"], key=result["contributions"].get) == "day"
    assert result["unusual"] == []


def test_metadata_describes_optional_date(client):
    sample = client.get("/openapi.json").json()["components"]["schemas"]["Sample"]
    assert sample["required"] == ["size", "shop"]
    example = sample["properties"]["day"]["anyOf"][0]["examples"][0]
    assert client.post("/predict", json=SAMPLE | {"day": example}).status_code == 200
    assert client.get("/v2/models/table").json()["inputs"][1]["datatype"] == "BYTES"
    day = client.get("/page/summary").json()["features"][1]
    assert (day["type"], day["span"][0], day["typical"]) == ("date", "2022-01-03", example)


@pytest.mark.parametrize("dtype", ["string", "datetime64[ns]"])
def test_pandas_null_is_treated_as_omitted_date(client, model_file, dtype):
    expected = client.post("/predict", json=SAMPLE_WITHOUT_DATE).json()["prediction"]
    frame = pd.DataFrame([SAMPLE | {"day": None}] * 2).astype({"day": dtype})
    with knnserve.Client(str(client.base_url)) as remote_client:
        for predictor in knnserve.load(model_file), remote_client:
            for samples in frame, frame.to_numpy(), [dict(row) for _, row in frame.iterrows()]:
                assert predictor.predict(samples).tolist() == [expected] * 2
