"""GET /drift and its gauges: which samples are counted, and who may read the counts."""

import re
import shutil

import grpc
import jsonschema
import numpy as np
import pandas as pd
import pytest

import knnserve
from tests.grpc_support import build_typed_inputs, call_model_infer
from tests.rows_support import get_error, parse_response
from tests.support import WINE_SAMPLE, make_regression_table, start_server
from tests.text_support import make_ticket_table

INVALID_SAMPLE = WINE_SAMPLE | {"proline": 1e6}
EXCLUSION_HEADERS = {"X-Exclude-From-Drift": "true"}
#: The proxy header makes a local client anonymous.
ANONYMOUS_HEADERS = {"X-Forwarded-For": "192.0.2.1"}


@pytest.fixture(scope="module")
def server(wine_file, regression_file, tmp_path_factory):
    """Serve the public wine model, a text model, and a regression model under several names."""
    directory = tmp_path_factory.mktemp("models")
    shutil.copy(wine_file, directory / "wine.joblib")
    for name in "idle", "shifted", "rescaled", "tiny":
        shutil.copy(regression_file, directory / f"{name}.joblib")
    tickets = make_ticket_table().drop(columns="ticket_id")
    knnserve.train(tickets, "team", text="message", search="quick").save(directory / "text.joblib")
    with start_server(directory, "--grpc-port", 0) as server:
        yield server


def fetch_report(server, name="wine"):
    return parse_response(server.client.get(f"/models/{name}/drift"))


def fetch_gauges(server, model_name, headers=None):
    """Return the model's drift gauges, by name and by the other label's value."""
    pattern = rf'^knnserve_(\w+){{(?:feature="(.*)",)?model="{model_name}"(?:,score="(.*)")?}} (.*)'
    matches = re.findall(pattern, server.client.get("/metrics", headers=headers).text, re.MULTILINE)
    return {(name, feature or score): float(value) for name, feature, score, value in matches}


def make_samples(row_count, seed=1):
    return make_regression_table(row_count, seed).drop(columns="price")


def post_frame(server, name, frame, query=""):
    return server.client.post(f"/models/{name}/predict{query}", json=frame.to_dict("records"))


def send_wine_samples(server, protocol, samples, headers=None):
    """Send `samples` to the wine model by `protocol`, and return whether they were accepted."""
    frame, headers = pd.DataFrame(samples), headers or {}
    if protocol == "grpc":
        metadata = [(name.lower(), value) for name, value in headers.items()]
        try:
            return bool(call_model_infer(server, "wine", build_typed_inputs(samples), (), metadata))
        except grpc.RpcError:
            return False
    if protocol == "csv":
        headers, content = headers | {"Content-Type": "text/csv"}, frame.to_csv(index=False)
        return server.client.post(
            "/models/wine/predict", content=content, headers=headers
        ).is_success
    tensor = {"name": "x", "datatype": "FP64", "shape": frame.shape, "data": frame.values.tolist()}
    path, body = {
        "json": ("/models/wine/predict", samples),
        "asgi": ("/models/wine/proba", samples),
        "v2": ("/v2/models/wine/infer", {"inputs": [tensor]}),
        "v1": ("/v1/models/wine:predict", {"instances": samples}),
        "mlflow": ("/models/wine/invocations", {"dataframe_records": samples}),
    }[protocol]
    if protocol == "asgi":  # The fast path serves only persistent connections.
        headers = headers | {"Connection": "close"}
    return server.client.post(path, json=body, headers=headers).is_success


def fetch_wine_counts(server):
    """Return the numbers of scored samples, rejected samples and values above their range."""
    report = fetch_report(server)
    above_count = sum(entry["above_range"] for entry in report["rejected"]["features"])
    return np.array([report["rows"], report["rejected"]["rows"], above_count])


@pytest.mark.parametrize("sample_count", [1, 60])
@pytest.mark.parametrize("protocol", ["json", "asgi", "csv", "v2", "v1", "mlflow", "grpc"])
def test_samples_count_once_unless_excluded(server, protocol, sample_count):
    initial_counts = fetch_wine_counts(server)
    for headers in None, EXCLUSION_HEADERS:
        assert send_wine_samples(server, protocol, [WINE_SAMPLE] * sample_count, headers)
        assert not send_wine_samples(server, protocol, [INVALID_SAMPLE] * sample_count, headers)
        assert (fetch_wine_counts(server) - initial_counts).tolist() == [sample_count] * 3


def test_streamed_batch_with_separate_errors_is_counted_exactly(server):
    initial_counts = fetch_wine_counts(server)
    samples = [WINE_SAMPLE] * 5000 + [INVALID_SAMPLE] * 30
    parse_response(server.client.post("/models/wine/predict?errors=each", json=samples))
    assert (fetch_wine_counts(server) - initial_counts).tolist() == [5000, 30, 30]


def test_explanation_counts_only_its_sample_and_metadata_counts_nothing(server):
    initial_counts = fetch_wine_counts(server)
    for path in "/models/wine/explain", "/models/wine/page/map":
        parse_response(server.client.post(path, json=WINE_SAMPLE))
    for path in "/models/wine/openapi.json", "/v2/models/wine", "/models/wine/page/summary":
        parse_response(server.client.get(path))
    for body in b"{", b"[1]":
        assert server.client.post("/models/wine/predict", content=body).status_code == 422
    assert (fetch_wine_counts(server) - initial_counts).tolist() == [1, 0, 0]


def test_empty_window_reports_no_drift(server):
    assert fetch_gauges(server, "idle")["drift_window_samples", ""] == 0
    report = fetch_report(server, "idle")
    assert (report["rows"], report["drifted"], report["estimated_scores"]) == (0, False, {})
    assert report["rejected"] == {"rows": 0, "features": []}
    assert fetch_gauges(server, "idle")["drift_detected", ""] == 0


def test_few_samples_and_mistakes_are_not_drift(server):
    parse_response(post_frame(server, "tiny", make_samples(2)))
    assert post_frame(server, "tiny", make_samples(3).assign(age="old")).status_code == 422
    report = fetch_report(server, "tiny")
    assert (report["rows"], report["drifted"]) == (2, False)
    assert report["rejected"]["features"] == [
        {"name": "age", "fraction": 0.6, "below_range": 0, "above_range": 0, "other": 3}
    ]


def test_shifted_feature_is_reported_as_offline(server, regression_file):
    clean, shifted = make_samples(300), make_samples(600, seed=2).assign(age=10.0)
    parse_response(post_frame(server, "shifted", clean))
    assert not fetch_report(server, "shifted")["drifted"]
    parse_response(post_frame(server, "shifted", shifted))
    with knnserve.Client(f"{server.url}/models/shifted") as client:
        report = client.fetch_drift()
    expected = knnserve.detect_drift(knnserve.load(regression_file), pd.concat([clean, shifted]))
    assert report.keys() - expected.keys() == {"window_seconds", "rejected"}
    assert [report["drifted"], report["features"][0]["name"]] == [True, "age"]
    assert report["features"] == expected["features"]
    rmse = report["estimated_scores"]["rmse"]
    assert rmse["value"] == pytest.approx(expected["estimated_scores"]["rmse"]["value"])

    gauges = fetch_gauges(server, "shifted")
    assert [gauges["drift_detected", ""], gauges["drift_window_samples", ""]] == [1, 900]
    assert [gauges["drift_feature_detected", name] for name in ("age", "area")] == [1, 0]
    assert gauges["drift_feature_distance", "age"] == report["features"][0]["distance"]
    assert gauges["estimated_score", "rmse"] == rmse["value"]


def test_changed_unit_is_drift_although_no_sample_is_accepted(server):
    samples = make_samples(500)
    parse_response(post_frame(server, "rescaled", samples))
    assert post_frame(server, "rescaled", samples.assign(area=1e4 * samples.area)).is_error
    report = fetch_report(server, "rescaled")
    assert (report["drifted"], report["estimate_reliable"]) == (True, False)
    assert [feature["drifted"] for feature in report["features"]] == [True, False]
    assert report["features"][0]["name"] == "area"
    assert report["features"][0]["description"] == "50% rejected, mainly as above the valid range"
    assert fetch_gauges(server, "rescaled")["drift_feature_rejection_rate", "area"] == 0.5


def test_text_drift_is_detected_without_quoting_any_text(server):
    samples = make_ticket_table(200, seed=1)[["message", "age"]]
    parse_response(post_frame(server, "text", samples.assign(message="zzyzx qwxjk")))
    response = server.client.get("/models/text/drift")
    assert [feature["drifted"] for feature in response.json()["features"]] == [True, False]
    assert response.json()["features"][0]["name"] == "message"
    assert not re.search("zzyzx|invoice|password", response.text)


def test_private_report_and_gauges_need_access(server):
    for path in "drift", "page/monitoring":
        response = server.client.get(f"/models/idle/{path}", headers=ANONYMOUS_HEADERS)
        assert get_error(response) == (404, "not_found")
    assert fetch_gauges(server, "idle", ANONYMOUS_HEADERS) == {}
    assert ("drift_detected", "") in fetch_gauges(server, "wine", ANONYMOUS_HEADERS)


def test_query_parameters_are_rejected(server):
    assert server.client.get("/models/wine/drift?window=5").status_code == 422


@pytest.mark.parametrize("name", ["idle", "wine"])
def test_report_matches_its_openapi_schema(server, name):
    send_wine_samples(server, "json", [INVALID_SAMPLE] * 1000)
    document = server.client.get(f"/models/{name}/openapi.json").json()
    content = document["paths"]["/drift"]["get"]["responses"]["200"]["content"]
    schema = content["application/json"]["schema"] | {"components": document["components"]}
    jsonschema.validate(fetch_report(server, name), schema)


def test_zero_window_disables_monitoring(wine_file):
    with start_server(wine_file, "--drift-window-seconds", 0) as server:
        statuses = [
            server.client.post("/predict", json=sample).status_code
            for sample in (WINE_SAMPLE, INVALID_SAMPLE)
        ]
        assert statuses == [200, 422]
        assert get_error(server.client.get("/drift")) == (404, "not_found")
        assert "knnserve_drift" not in server.client.get("/metrics").text
        assert "/drift" not in server.client.get("/openapi.json").json()["paths"]
