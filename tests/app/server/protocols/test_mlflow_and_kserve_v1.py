"""MLflow's scoring protocol and KServe V1."""

import json
import shutil
from importlib.metadata import version

import pandas as pd
import pytest

import knnserve
from tests.support import (
    MIXED_SAMPLE,
    WINE_SAMPLE,
    make_mixed_table,
    make_regression_table,
    start_server,
)

FRAME = make_mixed_table(40, seed=5).drop(columns=["id", "kind"])
RECORDS = FRAME.to_dict("records")
V1_PREDICT = "/v1/models/table:predict"
PAYLOADS_BY_LAYOUT = {
    "records": RECORDS,
    "rows": FRAME.to_numpy().tolist(),
    "columns": FRAME.to_dict("list"),
    "columns of one": {name: FRAME[[name]].to_numpy().tolist() for name in FRAME},
    "a named matrix": {"x": FRAME.to_numpy().tolist()},
    "frames": [FRAME[:1].to_dict("list"), FRAME[1:].to_dict("list")],
}


def post_json(server, path, body):
    """Post `body` as MLflow's client does, with missing values encoded as NaN."""
    return server.client.post(path, content=json.dumps(body))


@pytest.fixture(scope="module")
def expected(mixed_file):
    assert FRAME["gappy"].isna().any()
    return {"predictions": knnserve.load(mixed_file).predict(FRAME).tolist(), "imputed": ["gappy"]}


@pytest.mark.parametrize("layout", PAYLOADS_BY_LAYOUT)
def test_instances_and_inputs_accept_every_layout(mixed_server, expected, layout):
    for path in "/invocations", V1_PREDICT:
        for key in "instances", "inputs":
            assert (
                post_json(mixed_server, path, {key: PAYLOADS_BY_LAYOUT[layout]}).json() == expected
            )


@pytest.mark.parametrize(
    "frame",
    [FRAME, FRAME.iloc[:, ::-1].assign(id="a", kind="fig", at="12:30")],
    ids=["exact", "extra"],
)
def test_dataframe_columns_are_matched_by_name(mixed_server, expected, frame):
    for orient in "split", "records":
        body = {f"dataframe_{orient}": frame.to_dict(orient), "params": {}}
        assert post_json(mixed_server, "/invocations", body).json() == expected
    table = {"content": frame.to_csv(), "headers": {"content-type": "text/csv"}}
    assert mixed_server.client.post("/invocations", **table).json() == expected


def test_unnamed_dataframe_columns_are_matched_by_index(mixed_server, expected):
    unnamed_split = pd.DataFrame(FRAME.to_numpy()).to_dict("split")
    for split in unnamed_split, {"data": unnamed_split["data"]}:
        assert (
            post_json(mixed_server, "/invocations", {"dataframe_split": split}).json() == expected
        )


def test_single_sample_and_empty_input_return_lists(wine_server):
    for sample in WINE_SAMPLE, [*WINE_SAMPLE.values()]:
        assert post_json(wine_server, "/invocations", {"inputs": sample}).json() == {
            "predictions": [0]
        }
    assert post_json(wine_server, "/invocations", {"inputs": []}).json() == {"predictions": []}


def test_large_batch_preserves_order(regression_server, regression_file):
    frame = make_regression_table(12_000, seed=3).drop(columns="price")
    rows = frame.to_numpy().tolist()
    result = post_json(regression_server, "/invocations", {"inputs": rows}).json()
    assert result["predictions"] == knnserve.load(regression_file).predict(frame).tolist()
    for invalid_value in "old", 1e9, True, 10**400:
        rows[11_000][1] = invalid_value
        message = post_json(regression_server, "/invocations", {"inputs": rows}).json()["message"]
        assert message.startswith('row 11000, feature "age": expected a number')


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        ("", "expected JSON"),
        ([MIXED_SAMPLE], "exactly one of the keys dataframe_split, dataframe_records"),
        ({"inputs": [MIXED_SAMPLE], "instances": [MIXED_SAMPLE]}, 'found "instances", "inputs"'),
        ({"inputs": [MIXED_SAMPLE], "params": {"predict_method": "predict_proba"}}, "/proba"),
        ({"inputs": None}, "found null"),
        ({"inputs": [[1, 2]]}, "row 0: expected an array of 6 values"),
        ({"inputs": [MIXED_SAMPLE, 3]}, "row 1: expected an object"),
        ({"inputs": {"ripe": [True], "grade": [1, 2]}}, 'column "grade": expected 1 values'),
        ({"instances": [MIXED_SAMPLE | {"schema": "nort"}]}, 'Did you mean "north"'),
        ({"instances": [MIXED_SAMPLE | {"colour": 1}]}, 'found "colour"'),
        ({"dataframe_records": MIXED_SAMPLE}, "to be an array"),
        ({"dataframe_split": [MIXED_SAMPLE]}, 'orient="split"'),
        ({"dataframe_split": {"columns": ["a", "a"], "data": []}}, 'the name "a" once'),
        ({"dataframe_split": {"columns": ["grades"], "data": [[1]]}}, 'Did you mean "grade"'),
        (json.dumps({"inputs": [MIXED_SAMPLE]})[:-3] + ', "grade": 1}]}', 'the name "grade" once'),
    ],
)
def test_invalid_body_returns_mlflow_error_format(mixed_server, body, expected_text):
    text = body if isinstance(body, str) else json.dumps(body)
    response = mixed_server.client.post("/invocations", content=text)
    assert (response.status_code, response.json()["error_code"]) == (400, "BAD_REQUEST")
    assert expected_text in response.json()["message"]


def test_v1_lists_models_and_uses_v1_error_format(mixed_server):
    client = mixed_server.client
    assert client.get("/v1/models").json() == {"models": ["table"]}
    assert client.get("/v1/models/table").json() == {"name": "table", "ready": True}
    assert client.get(V1_PREDICT).status_code == 405
    unknown_response = post_json(
        mixed_server, "/v1/models/other:predict", {"instances": [MIXED_SAMPLE]}
    )
    assert unknown_response.status_code == 404 and '"table"' in unknown_response.json()["error"]
    rejected = post_json(mixed_server, V1_PREDICT, MIXED_SAMPLE)
    assert rejected.status_code == 400 and "instances" in rejected.json()["error"]


def test_v1_explain_matches_explain_route(regression_server):
    samples = [{"area": 80, "age": 10}]
    result = post_json(regression_server, "/v1/models/table:explain", {"instances": samples}).json()
    assert result == {"explanations": post_json(regression_server, "/explain", samples).json()}


def test_access_policy_limits_and_metrics_apply_with_multiple_models(
    wine_file, mixed_file, tmp_path
):
    shutil.copy(wine_file, tmp_path / "open.joblib")
    shutil.copy(mixed_file, tmp_path / "secret.joblib")
    with start_server(tmp_path, "--max-samples", 2) as server:
        body = {"instances": [MIXED_SAMPLE]}
        paths = "/models/secret/invocations", "/v1/models/secret:predict"
        for path in paths:
            assert post_json(server, path, body).is_success
            assert post_json(server, path, {"instances": [MIXED_SAMPLE] * 3}).status_code == 413
        assert '"open", "secret"' in post_json(server, "/invocations", body).json()["message"]
        assert 'knnserve_samples_total{model="secret"} 2.0' in server.client.get("/metrics").text

        server.client.headers["via"] = "1.1 proxy"
        assert server.client.get("/ping").is_success
        assert server.client.get("/v1/models").json() == {"models": ["open"]}
        assert "secret" not in post_json(server, "/invocations", body).text
        for path in paths:
            private_response, absent_response = (
                post_json(server, path.replace("secret", name), body) for name in ("secret", "x")
            )
            assert (private_response.status_code, private_response.text.replace("secret", "x")) == (
                404,
                absent_response.text,
            )


@pytest.mark.parametrize("row_count", [1, 40, 2_000])
def test_pandas_default_json_error_suggests_records_orient(mixed_server, row_count):
    frame = make_mixed_table(row_count)
    for text in frame.to_json(), frame.set_index("id").to_json(indent=2):
        response = mixed_server.client.post("/predict", content=text)
        (detail,) = response.json()["detail"]
        assert response.status_code == 422 and 'orient="records"' in detail["msg"]
    assert "orient" not in mixed_server.client.post("/predict", json={"sample": MIXED_SAMPLE}).text


def test_health_equals_ping_and_version_is_plain_text(wine_server):
    client = wine_server.client
    assert client.get("/health").json() == client.get("/ping").json() == {"ready": True}
    assert client.get("/version").text == version("knnserve")
