"""Tests of Vertex AI's container contract against a running server."""

import pytest

from tests.deployment.processes import find_free_port, start_http_process
from tests.support import KNNSERVE_EXECUTABLE, MIXED_SAMPLE, start_server

#: Vertex AI's default routes.
HEALTH_ROUTE = "/v1/endpoints/123/deployedModels/456"
PREDICT_ROUTE = f"{HEALTH_ROUTE}:predict"
SAMPLE = {"area": 80, "age": 10, "district": "north", "rooms": 3}


@pytest.fixture(scope="module")
def client(mixed_file):
    """A client without the server's API key."""
    port = find_free_port()
    env = {
        "AIP_HTTP_PORT": port,
        "AIP_HEALTH_ROUTE": HEALTH_ROUTE,
        "AIP_PREDICT_ROUTE": PREDICT_ROUTE,
        "AIP_STORAGE_URI": mixed_file.parent,
        "KNNSERVE_API_KEY": "key",
        "KNNSERVE_TRUST_PLATFORM": "true",
        "KNNSERVE_DRAIN_SECONDS": 0,
    }
    with start_http_process([KNNSERVE_EXECUTABLE, "serve"], port, env=env) as server:
        yield server.client


def test_only_platform_routes_need_no_key(client):
    assert client.get(HEALTH_ROUTE).status_code == 200
    assert client.post(PREDICT_ROUTE, json={"instances": [MIXED_SAMPLE]}).status_code == 200
    assert client.post("/invocations", json={"instances": [MIXED_SAMPLE]}).status_code == 401
    assert client.get("/model").status_code == 401


@pytest.mark.parametrize(
    ("parameters", "native_path"),
    [
        (None, "/predict"),
        ({"max_error": 0.1}, "/predict?max_error=0.1"),
        ({"output": "proba", "coverage": 0.8}, "/proba?coverage=0.8"),
        ({"output": "neighbors", "k": 2.0, "same": ["ripe"]}, "/neighbors?k=2&same=ripe"),
        ({"output": "explain"}, "/explain"),
    ],
)
def test_predictions_equal_native_response(client, parameters, native_path):
    # Vertex AI stores every number as a double, including an integer category.
    samples = [MIXED_SAMPLE, MIXED_SAMPLE | {"grade": 1.0, "gappy": None}]
    expected = client.post(native_path, json=samples, headers={"Authorization": "Bearer key"})
    for instances in samples, [[*sample.values()] for sample in samples]:
        body = {"instances": instances, "parameters": parameters}
        assert client.post(PREDICT_ROUTE, json=body).json() == {"predictions": expected.json()}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"instances": [[1.0]]}, "expected an array of 6 values"),
        ({"instances": [MIXED_SAMPLE | {"schema": "west"}]}, '"schema"'),
        ({"parameters": [1]}, "expected parameters to be an object"),
        ({"parameters": {"output": ["proba"]}}, "parameters.output: expected one of"),
        ({"parameters": {"confidence": 0.5}}, "confidence"),
        ({"parameters": {"coverage": {"value": 0.5}}}, "coverage"),
        ({"parameters": {"errors": "each"}}, "parameters.errors is not supported"),
    ],
)
def test_invalid_request_gets_status_400(client, overrides, message):
    response = client.post(PREDICT_ROUTE, json={"instances": [MIXED_SAMPLE]} | overrides)
    assert (response.status_code, message in response.json()["error"]) == (400, True)


def test_custom_route_replaces_native_route_and_keeps_key(sales_file):
    env = {"AIP_PREDICT_ROUTE": "/predict", "KNNSERVE_API_KEY": "key"}
    with start_server(sales_file, "--expose-rows", env=env) as server:
        assert "KNNSERVE_TRUST_PLATFORM=true" in server.log
        body = {
            "instances": [SAMPLE | {"agent": "Cy"}],
            "parameters": {"output": "neighbors", "same": "agent"},
        }
        assert server.client.post("/predict", json=body).status_code == 401
        server.client.headers["Authorization"] = "Bearer key"
        expected = server.client.post("/neighbors?same=agent", json=body["instances"]).json()
        assert server.client.post("/predict", json=body).json() == {"predictions": expected}
