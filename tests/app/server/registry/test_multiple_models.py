"""Serving multiple models from one server."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import knnserve
from knnserve.utils.atomic_write import write_atomically
from tests.support import MIXED_SAMPLE, WINE_SAMPLE, run_cli, start_server, wait_until

PROXY_HEADERS = {"via": "1.1 proxy"}


@pytest.fixture(scope="module")
def multi_model_server(wine_file, mixed_file, regression_file, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    model_files = {"open": wine_file, "secret 梨": mixed_file, "prices": regression_file}
    for name, path in model_files.items():
        shutil.copy(path, directory / f"{name}.joblib")
    (directory / "broken.joblib").write_text("no model")
    (directory / "notes.txt").write_text("no model")
    with start_server(directory) as server:
        yield server


def list_model_names(server, **options):
    return [entry["name"] for entry in server.client.get("/models", **options).json()]


def test_files_are_served_by_name_and_corrupt_file_is_logged(multi_model_server, mixed_server):
    summaries = multi_model_server.client.get("/models").json()
    assert [(entry["name"], entry["task"]) for entry in summaries] == [
        ("open", "classification"),
        ("prices", "regression"),
        ("secret 梨", "classification"),
    ]
    assert "broken.joblib" in multi_model_server.log
    for path in "/predict", "/proba", "/neighbors":
        response = multi_model_server.client.post(f"/models/secret 梨{path}", json=MIXED_SAMPLE)
        assert response.content == mixed_server.client.post(path, json=MIXED_SAMPLE).content
        assert response.headers["x-model-version"] == summaries[2]["version"]
    assert multi_model_server.client.get("/v2/models/prices").json()["name"] == "prices"
    for path in "", "/", "/docs", "/static/page.js", "/page/summary", "/model", "/health/ready":
        assert multi_model_server.client.get(
            f"/models/prices{path}", follow_redirects=True
        ).is_success


def test_each_openapi_document_targets_its_model(multi_model_server):
    document = multi_model_server.client.get("/models/secret 梨/openapi.json").json()
    (server,) = document["servers"]
    tensors = document["components"]["schemas"]["InferenceRequest"]["examples"][0]
    assert multi_model_server.client.post(f"{server['url']}/predict", json=MIXED_SAMPLE).is_success
    infer_url = f"{server['url']}/v2/models/secret 梨/infer"
    assert (
        multi_model_server.client.post(infer_url, json=tensors).json()["model_name"] == "secret 梨"
    )


def test_root_route_and_unknown_name_list_available_models(multi_model_server):
    for path in "/predict", "/models/beer/predict", "/v2/models/beer/infer":
        response = multi_model_server.client.post(path, json=WINE_SAMPLE)
        assert response.status_code == 404
        assert all(name in response.text for name in list_model_names(multi_model_server))
    assert multi_model_server.client.get("/models/beer/").status_code == 404


def test_single_model_is_also_served_by_name(wine_server):
    assert list_model_names(wine_server) == ["wine"]
    named_response = wine_server.client.post("/models/wine/predict", json=WINE_SAMPLE)
    assert named_response.content == wine_server.client.post("/predict", json=WINE_SAMPLE).content


def test_remote_client_cannot_access_or_discover_private_model(multi_model_server):
    client = multi_model_server.client
    client.post("/models/prices/predict", json={"area": 100, "age": 20}).raise_for_status()
    assert client.post("/models/open/predict", json=WINE_SAMPLE, headers=PROXY_HEADERS).is_success
    assert list_model_names(multi_model_server, headers=PROXY_HEADERS) == ["open"]
    paths = [
        "/models/NAME" + suffix for suffix in ("", "/", "/docs", "/model", "/predict", "/metrics")
    ]
    paths += ["/v2/models/NAME" + suffix for suffix in ("", "/ready", "/infer", "/versions/1")]
    paths += ["/models/NAME/openapi.json", "/models/NAME/health/ready", "/models/NAME/nothing"]
    paths += ["/models/open/v2/models/NAME", "/models/NAME/v2/models/open", "/predict", "/models"]
    for method in "GET", "POST":
        for path in paths:
            outcomes = []
            for name in "prices", "absent":
                response = client.request(method, path.replace("NAME", name), headers=PROXY_HEADERS)
                version = response.headers.get("x-model-version")
                outcomes.append(
                    (response.status_code, version, response.text.replace(name, "NAME"))
                )
            assert outcomes[0] == outcomes[1], path
    remote_metrics, local_metrics = (
        client.get("/metrics", headers=headers).text for headers in (PROXY_HEADERS, {})
    )
    assert 'knnserve_samples_total{model="prices"} 1.0' in local_metrics
    assert 'model="open"' in remote_metrics
    assert not any(
        private_name in remote_metrics
        for private_name in ("prices", "secret", "broken", "area", "plum")
    )


def test_adding_and_removing_files_fails_no_request(wine_file, regression_file, tmp_path):
    shutil.copy(wine_file, tmp_path / "steady.joblib")
    other_path, stop_event = tmp_path / "other.joblib", Event()

    def send_requests(url):
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
            while not stop_event.wait(0.005):
                client.post("/models/steady/predict", json=WINE_SAMPLE).raise_for_status()

    def get_version():
        return server.client.get("/models/other/model").headers.get("x-model-version")

    with start_server(tmp_path, "--watch") as server, ThreadPoolExecutor() as pool:
        client_future = pool.submit(send_requests, server.url)
        try:
            other_path.write_text("no model")
            wait_until(lambda: "not served" in server.log)
            for source in regression_file, wine_file:
                with write_atomically(other_path) as temporary_path:
                    shutil.copy(source, temporary_path)
                expected_version = knnserve.load(source).card["version"]
                wait_until(lambda expected=expected_version: get_version() == expected)
            other_path.unlink()
            wait_until(lambda: list_model_names(server) == ["steady"])
        finally:
            stop_event.set()
        client_future.result(60)


def test_multiple_files_are_named_by_stem(wine_file, regression_file, tmp_path):
    red_path = shutil.copy(wine_file, tmp_path / "red.joblib")
    with start_server(red_path, regression_file) as server:
        assert list_model_names(server) == ["model", "red"]
    for paths, message in [
        ([wine_file, regression_file], 'found the duplicate name "model"'),
        ([tmp_path, wine_file], "found the directory"),
        ([tmp_path.parent], "found none"),
    ]:
        result = run_cli("serve", *paths)
        assert (result.returncode, message in result.stderr) == (1, True), result.stderr


def test_alert_counters_are_initialized_to_zero(wine_file, tmp_path):
    def read_counters():
        families = text_string_to_metric_families(
            server.client.get("/metrics", headers=auth_headers).text
        )
        samples = (s for family in families if family.type == "counter" for s in family.samples)
        return {(s.name, *s.labels.values()): s.value for s in samples}

    shutil.copy(wine_file, tmp_path / "red.joblib")
    auth_headers = {"authorization": "Bearer key"}
    with start_server(tmp_path, "--watch", env={"KNNSERVE_API_KEY": "key"}) as server:
        read_counters()
        initial_counters = read_counters()
        for path in "/predict", "/v2/models/red/infer", "/invocations", "/models/none/proba":
            for headers in auth_headers, {}:
                assert server.client.post(path, json={}, headers=headers).is_client_error
        server.client.post(
            "/predict", json=WINE_SAMPLE | {"ash": 4}, headers=auth_headers
        ).raise_for_status()
        (tmp_path / "new.joblib").write_text("no model")
        wait_until(lambda: "not served" in server.log)
        final_counters = read_counters()
    assert final_counters.keys() == initial_counters.keys()
    assert final_counters["knnserve_model_swaps_total", "", "refused"] == 1
