"""Tests of SageMaker's container contract against a running server."""

import json

import pandas as pd
import pytest

import knnserve
from knnserve_app.server.auth.policy import AccessPolicy
from knnserve_app.server.settings import Settings
from tests.app.server.prediction_logs import wait_for_lines
from tests.deployment.processes import find_free_port, start_http_process
from tests.support import (
    KNNSERVE_EXECUTABLE,
    MIXED_SAMPLE,
    make_mixed_table,
    start_server,
)

FRAME = make_mixed_table(40, seed=1)[[*MIXED_SAMPLE]]
CSV_BODY = FRAME.to_csv(header=False, index=False)
ROW = CSV_BODY.splitlines()[0]


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "predictions.jsonl"


@pytest.fixture(scope="module")
def client(mixed_file, log_path):
    """A client that sends no key, and whose Host header is not local."""
    port = find_free_port()
    env = {
        "SAGEMAKER_BIND_TO_PORT": port,
        "KNNSERVE_MODEL": mixed_file,
        "KNNSERVE_TRUST_PLATFORM": "true",
        "KNNSERVE_PREDICTION_LOG": log_path,
        "KNNSERVE_MAX_SAMPLES": 100,
        "KNNSERVE_DRAIN_SECONDS": 0,
    }
    with start_http_process([KNNSERVE_EXECUTABLE, "serve"], port, env=env) as server:
        server.client.headers["Host"] = "container.example"
        yield server.client


@pytest.fixture(scope="module")
def expected(mixed_file):
    return knnserve.load(mixed_file).predict(FRAME).tolist()


def post_invocation(client, body, content_type="text/csv", accept="*/*"):
    headers = {"Content-Type": content_type, "Accept": accept}
    return client.post("/invocations", content=body, headers=headers)


def test_ping_has_empty_body(client):
    response = client.get("/ping")
    assert (response.status_code, response.content) == (200, b"")


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("text/csv", CSV_BODY),
        ("text/csv; header=absent", CSV_BODY),
        ("text/csv", FRAME.iloc[:, ::-1].to_csv(index=False)),
        ("text/csv; header=present", FRAME.to_csv(index=False)),
        ("application/jsonlines", FRAME.to_json(orient="records", lines=True)),
        ("application/json", f'{{"instances": {FRAME.to_json(orient="values")}}}'),
    ],
    ids=lambda value: value[:25],
)
def test_every_request_format_gives_every_response_format(client, expected, content_type, body):
    assert post_invocation(client, body, content_type).json()["predictions"] == expected
    assert post_invocation(client, body, content_type, "text/csv").text.splitlines() == expected
    lines = post_invocation(client, body, content_type, "application/jsonlines").text.splitlines()
    results = [*map(json.loads, lines)]
    assert [result["prediction"] for result in results] == expected
    assert [bool(result["imputed"]) for result in results] == FRAME["gappy"].isna().tolist()


@pytest.mark.parametrize(
    ("accept", "media_type"),
    [
        ("", "application/json"),
        ("*/*, text/csv", "text/csv"),
        ("text/csv;q=0.5, application/json", "application/json"),
        ("application/x-npy, Application/JSONLines", "application/jsonlines"),
    ],
)
def test_accept_header_selects_media_type(client, accept, media_type):
    response = post_invocation(client, ROW, accept=accept)
    assert (response.status_code, response.headers["content-type"].split(";")[0]) == (
        200,
        media_type,
    )


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"body": ROW, "accept": "application/x-npy"}, 406, "Accept: expected"),
        ({"body": f"{ROW}\ns1,{ROW}"}, 400, "line 2: expected 6 comma-separated values, found 7"),
        ({"body": ROW, "content_type": "text/csv; charset*=utf-8''x"}, 400, "known encoding"),
        (
            {"body": '{"instances": []}', "content_type": "", "accept": "text/csv"},
            400,
            "found none",
        ),
        ({"body": f"{ROW}\n" * 101}, 413, "at most 100 rows"),
        ({"body": ROW, "content_type": "text/csv; header=no"}, 400, "expected header=present"),
        (
            {"body": f"{json.dumps(MIXED_SAMPLE)},{json.dumps(MIXED_SAMPLE)}"}
            | {"content_type": "application/jsonlines"},
            400,
            "found 2 samples",
        ),
    ],
)
def test_invalid_request_is_rejected(client, options, status, message):
    response = post_invocation(client, **options)
    assert (response.status_code, message in response.json()["message"]) == (status, True)


def test_parameters_select_probabilities(client):
    body = json.dumps({"instances": [MIXED_SAMPLE], "parameters": {"output": "proba"}})
    (result,) = post_invocation(client, body, "application/json").json()["predictions"]
    assert sum(result["probabilities"].values()) == pytest.approx(1)
    assert post_invocation(client, body, "application/json", "text/csv").status_code == 400


def test_csv_response_reports_abstention(client):
    body = json.dumps({"instances": [MIXED_SAMPLE], "parameters": {"max_error": 0.1}})
    (result,) = post_invocation(client, body, "application/json").json()["predictions"]
    row = post_invocation(client, body, "application/json", "text/csv").text
    assert row == f"{result['prediction']},{json.dumps(result['abstain'])}\n"


def test_headerless_sample_is_logged_by_name(client, log_path):
    headers = {"Content-Type": "text/csv", "X-Request-Id": "logged"}
    client.post("/invocations", content=",".join(map(str, MIXED_SAMPLE.values())), headers=headers)
    assert wait_for_lines(log_path, "logged", 1)[0]["sample"] == MIXED_SAMPLE


def test_trust_applies_only_to_prediction_route(client):
    for path in "/predict", "/neighbors", "/vertex/predict":
        assert client.post(path, json=MIXED_SAMPLE).status_code == 403
    for path in "/model", "/metrics":
        assert client.get(path).status_code == 403


def test_private_model_requires_explicit_trust():
    policy = AccessPolicy(Settings(platform="sagemaker", host="0.0.0.0"))
    with pytest.raises(knnserve.KnnserveError, match=r"SageMaker .* KNNSERVE_TRUST_PLATFORM=true"):
        policy.check_model_exposure(is_public=False)


def test_headerless_csv_is_rejected_by_mlflow_route(mixed_server):
    response = post_invocation(mixed_server.client, CSV_BODY)
    assert (response.status_code, "expected a header" in response.text) == (400, True)


def test_batch_transform_scores_large_batch_and_rejects_reordered_header(regression_file):
    frame = pd.DataFrame({"area": [80, 120, 60] * 20_000, "age": [10, 35, 70] * 20_000})
    expected = knnserve.load(regression_file).predict(frame).tolist()
    with start_server(regression_file, env={"SAGEMAKER_BATCH": "true"}) as server:
        assert server.client.get("/execution-parameters").json() == {
            "MaxConcurrentTransforms": 1,
            "BatchStrategy": "MULTI_RECORD",
            "MaxPayloadInMB": 6,
        }
        body = frame.to_csv(header=False, index=False)
        response = post_invocation(server.client, body, accept="text/csv")
        assert [*map(float, response.text.splitlines())] == pytest.approx(expected)
        assert post_invocation(server.client, "area,age\n80,10").is_success
        response = post_invocation(server.client, "age,area\n10,80")
        assert (response.status_code, "in batch transform" in response.text) == (400, True)
