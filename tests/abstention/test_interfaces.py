import io

import pandas as pd
import pytest

import knnserve
from knnserve.errors import KnnserveError
from tests.grpc_support import build_typed_inputs, call_model_infer
from tests.support import WINE_SAMPLE, run_cli, start_server

RATES = {"max_error": 0.12, "outlier_rate": 0.1}


@pytest.fixture(scope="module")
def server(model_file):
    with start_server(model_file, "--grpc-port", 0) as server:
        yield server


@pytest.fixture(scope="module")
def frame(new_rows):
    return new_rows[:60].drop(columns="outcome")


@pytest.mark.parametrize("route", ["predict", "proba", "neighbors", "explain"])
@pytest.mark.parametrize("rates", [{}, RATES])
def test_routes_agree_with_the_model(server, trained, frame, route, rates):
    expected = trained.model.predict_table(frame, **rates)[["abstain", "outlier"]]
    assert 0 < expected["abstain"].sum() < len(frame)
    samples = frame.to_dict("records")
    batch = server.client.post(f"/{route}", params=rates, json=samples).json()
    assert pd.DataFrame(batch)[["abstain", "outlier"]].values.tolist() == expected.values.tolist()
    singles = [server.client.post(f"/{route}", params=rates, json=row).json() for row in samples]
    assert [result["abstain"] for result in singles] == expected["abstain"].tolist()
    if route == "explain":
        assert [bool(result["unusual"]) for result in batch] == expected["outlier"].tolist()


def test_protocols_report_the_default_abstention(server, trained, new_rows, frame):
    expected, name = trained.model.predict_abstention(frame).tolist(), trained.card["name"]
    samples = frame.to_dict("records")
    mlflow = server.client.post("/invocations", json={"dataframe_records": samples})
    assert mlflow.json()["abstain"] == expected
    tensor = {"name": "x", "shape": frame.shape, "datatype": "FP64", "data": frame.values.tolist()}
    response = server.client.post(f"/v2/models/{name}/infer", json={"inputs": [tensor]}).json()
    assert [output["name"] for output in response["outputs"]] == ["predict", "abstain"]
    assert response["outputs"][1]["data"] == expected
    _, abstain = call_model_infer(server, name, build_typed_inputs(samples))
    assert abstain.ravel().tolist() == expected
    # This many samples are streamed in several blocks.
    many_rows = pd.concat([new_rows] * 2).drop(columns="outcome")
    body = {"instances": many_rows.values.tolist()}
    streamed = server.client.post(f"/v1/models/{name}:predict", json=body).json()
    assert streamed["abstain"] == trained.model.predict_abstention(many_rows).tolist()


def test_client_agrees_with_the_model(server, trained, frame):
    with knnserve.Client(server.url) as client:
        for rates in {}, RATES:
            expected = trained.model.predict_abstention(frame, **rates)
            assert client.predict_abstention(frame, **rates).tolist() == expected.tolist()


def test_model_without_default_abstains_only_on_request(wine_server, wine_file):
    assert "abstain" not in wine_server.client.post("/predict", json=WINE_SAMPLE).json()
    for max_error, expected in (0.1, False), (0.001, True):
        response = wine_server.client.post(f"/predict?max_error={max_error}", json=WINE_SAMPLE)
        assert response.json()["abstain"] is expected
    with knnserve.Client(wine_server.url) as client:
        for model in client, knnserve.load(wine_file):
            with pytest.raises(KnnserveError, match="the model has no default"):
                model.predict_abstention([WINE_SAMPLE])


@pytest.mark.parametrize("name", ["max_error", "outlier_rate"])
@pytest.mark.parametrize("text", ["0", "1", "nan", "5%", ""])
def test_invalid_parameter_is_rejected(wine_server, name, text):
    response = wine_server.client.post("/predict", params={name: text}, json=WINE_SAMPLE)
    (detail,) = response.json()["detail"]
    assert (response.status_code, detail["loc"]) == (422, ["query", name])
    assert detail["msg"].startswith("expected a number between 0 and 1")


def test_regression_server_rejects_max_error(regression_server):
    response = regression_server.client.post("/predict?max_error=0.1", json={"area": 50, "age": 5})
    assert response.status_code == 422
    assert "found a regression model" in response.json()["detail"][0]["msg"]
    operation = regression_server.client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    names = [parameter["name"] for parameter in operation["parameters"]]
    assert names == ["coverage", "outlier_rate", "errors"]


def test_commands_take_the_rates(trained, model_file, new_rows, tmp_path):
    new_rows.to_csv(path := tmp_path / "rows.csv", index=False)
    expected = trained.model.predict_abstention(new_rows, **RATES)
    options = "--max-error", RATES["max_error"], "--outlier-rate", RATES["outlier_rate"]
    prediction = run_cli("predict", model_file, path, *options)
    assert pd.read_csv(io.StringIO(prediction.stdout))["abstain"].tolist() == expected.tolist()
    assert f"Abstained: {expected.sum():,}." in prediction.stderr
    evaluation = run_cli("evaluate", model_file, path, *options).stdout
    assert "Abstention at a maximum error rate of 12%" in evaluation
    assert f"{(~expected).sum():,}" in evaluation
