"""Access control: API keys, local requests, private models and CORS."""

import asyncio
import os
import re
import socket
import sys
from types import SimpleNamespace

import httpx
import pytest
from fastapi import routing

import knnserve
from knnserve import KnnserveError
from knnserve_app.application import create_app
from knnserve_app.server.auth import local_requests
from knnserve_app.server.auth.local_requests import is_trusted_local_peer
from knnserve_app.server.settings import Settings
from tests.app.server.raw_http import encode_request, start_in_process_server
from tests.support import (
    MIXED_SAMPLE,
    WINE_SAMPLE,
    make_mixed_table,
    run_cli,
    start_server,
    wait_until,
)

PUBLIC_PATHS = {
    "/models/x",
    "/",
    "/docs",
    "/docs/",
    "/ping",
    "/health",
    "/sagemaker/ping",
    "/execution-parameters",
    "/health/live",
    "/health/ready",
    "/v2/health/live",
    "/v2/health/ready",
}
API_KEY_ENVIRONMENT = {"KNNSERVE_API_KEY": "old-secret, new-secret"}


@pytest.fixture(scope="module")
def authenticated_server(mixed_file):
    with start_server(
        mixed_file, "--access-log", "--expose-rows", env=API_KEY_ENVIRONMENT
    ) as server:
        yield server


@pytest.fixture(scope="module")
def routes(mixed_file):
    """Return the method and path of every route, with "x" for each path parameter."""
    # Older FastAPI versions have no nested routers, and so no `iter_route_contexts`.
    iterate_routes = getattr(routing, "iter_route_contexts", iter)
    all_routes = [
        (method, re.sub(r"{.*?}", "x", route.path))
        for route in iterate_routes(create_app(Settings(model=mixed_file)).routes)
        for method in route.methods or ["GET"]
    ]
    assert {("POST", "/predict"), ("GET", "/metrics"), ("POST", "/v2/models/x/infer")} < {
        *all_routes
    }
    return [(method, path) for method, path in all_routes if not path.startswith("/static")]


def test_all_routes_except_probes_and_static_pages_require_access(
    authenticated_server, mixed_server, routes
):
    for server, headers, status in (
        (authenticated_server, {}, 401),
        (mixed_server, {"via": "1.1 proxy"}, 403),
    ):
        for method, path in [*routes, ("GET", "/nothing"), ("GET", "/health/live/%2e%2e/../model")]:
            response = server.client.request(method, path, headers=headers)
            if path in PUBLIC_PATHS:
                assert response.status_code < 400, path
            else:
                assert response.status_code == status, path
            assert "x-model-version" not in response.headers
            assert "酸度" not in response.text


@pytest.mark.parametrize("header", ["Bearer old-secret", "bearer  new-secret"])
def test_each_configured_api_key_is_accepted(authenticated_server, header):
    assert authenticated_server.client.post(
        "/predict", json=MIXED_SAMPLE, headers={"authorization": header}
    ).is_success


@pytest.mark.parametrize(
    "header", ["Bearer", "Bearer old", "Basic old-secret", "old-secret", b"Bearer \xff", "Bearer ,"]
)
def test_invalid_authorization_header_returns_401(authenticated_server, header):
    response = authenticated_server.client.get("/model", headers={"authorization": header})
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


def test_access_log_omits_api_keys_and_feature_values(authenticated_server):
    headers = {"authorization": "Bearer new-secret"}
    authenticated_server.client.post(
        "/predict?new-secret", json=MIXED_SAMPLE | {"gappy": 0.987654}, headers=headers
    )
    authenticated_server.client.get("/new-secret", headers=headers)
    authenticated_server.client.post(
        "/predict", json=MIXED_SAMPLE | {"gappy": 0.987654}, headers=headers
    )
    wait_until(lambda: '"route":"/predict","status":200' in authenticated_server.log)
    assert "secret" not in authenticated_server.log
    assert "0.987654" not in authenticated_server.log


@pytest.mark.parametrize(
    "headers",
    [{"host": "example.com"}, {"host": "127.0.0.1.example.com"}, {"host": "localhost:80:x"},
     {"x-forwarded-for": "127.0.0.1"}, {"forwarded": "for=x"}, {"x-real-ip": "127.0.0.1"},
     {"x-forwarded-host": "localhost"}],
)  # fmt: skip
def test_private_model_rejects_proxied_request_without_key(mixed_server, headers):
    response = mixed_server.client.post("/predict", json=MIXED_SAMPLE, headers=headers)
    assert response.status_code == 403
    assert "KNNSERVE_API_KEY" in response.text
    assert "--allow-anonymous" in response.text


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "[::1]:8000", "127.0.0.2"])
def test_loopback_host_header_is_accepted(mixed_server, host):
    assert mixed_server.client.get("/model", headers={"host": host}).is_success


@pytest.mark.parametrize(("peer", "status"), [("192.0.2.1", 403), ("::ffff:127.0.0.1", 200)])
def test_private_model_requires_loopback_peer(mixed_file, peer, status):
    transport = httpx.ASGITransport(create_app(Settings(model=mixed_file)), client=(peer, 1))
    client = httpx.AsyncClient(transport=transport, base_url="http://localhost")
    assert asyncio.run(client.get("/model")).status_code == status


@pytest.mark.parametrize(
    "setting", [{"host": "0.0.0.0"}, {"root_path": "/a"}, {"cors_origin": "*"}]
)
def test_exposing_private_model_without_key_fails_at_startup(mixed_file, wine_file, setting):
    with pytest.raises(KnnserveError, match=r"KNNSERVE_API_KEY.*--allow-anonymous"):
        create_app(Settings(model=mixed_file, **setting))
    app = create_app(Settings(model=wine_file, **setting))
    assert app.runtime.model_store.catalog.default_model.is_public


def test_cross_origin_request_requires_allowed_origin(mixed_server, mixed_file):
    def get_status(server, origin):
        return server.client.post(
            "/predict", json=MIXED_SAMPLE, headers={"origin": origin}
        ).status_code

    assert get_status(mixed_server, mixed_server.url) == 200
    for origin in "https://a.example", "null", "http://127.0.0.1:1":
        assert get_status(mixed_server, origin) == 403
    with start_server(mixed_file, "--cors-origin", "https://a.example") as server:
        assert [get_status(server, f"https://{name}.example") for name in "ab"] == [200, 403]


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="requires root on Linux")
def test_other_local_user_is_rejected(mixed_server):
    os.seteuid(65534)
    try:
        other_user_socket = socket.socket()
    finally:
        os.seteuid(0)
    with other_user_socket:
        other_user_socket.connect(("127.0.0.1", mixed_server.port))
        other_user_socket.sendall(encode_request("/predict", MIXED_SAMPLE))
        assert other_user_socket.recv(12) == b"HTTP/1.1 403"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports a socket's owner")
def test_peer_is_trusted_only_while_its_socket_is_open():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            accepted_socket, client = listener.accept()
            assert is_trusted_local_peer(client, listener.getsockname())
        with accepted_socket:
            assert not is_trusted_local_peer(client, listener.getsockname())


@pytest.fixture(params=["macOS", "gVisor"])
def unidentifiable_peers(request, monkeypatch):
    if request.param == "macOS":
        monkeypatch.setattr(local_requests, "sys", SimpleNamespace(platform="darwin"))
    else:
        # No netlink protocol has this number, so creating the socket fails as it does in gVisor.
        monkeypatch.setattr(local_requests, "_NETLINK_SOCK_DIAG", 255)


@pytest.mark.usefixtures("unidentifiable_peers")
def test_private_model_requires_key_where_peer_user_is_unknown(mixed_file, wine_file):
    with pytest.raises(KnnserveError, match=r"which user opened a connection.*KNNSERVE_API_KEY"):
        create_app(Settings(model=mixed_file))
    for settings, headers in (
        ({"model": mixed_file, "api_key": "key"}, {"authorization": "Bearer key"}),
        ({"model": mixed_file, "allow_anonymous": True}, {}),
        ({"model": wine_file}, {}),
    ):
        with start_in_process_server(**settings) as app, httpx.Client(trust_env=False) as client:
            assert client.get(f"http://127.0.0.1:{app.port}/model", headers=headers).is_success


@pytest.mark.usefixtures("unidentifiable_peers")
def test_reload_rejects_private_model_if_peer_user_is_unknown(mixed_file, wine_file):
    store = create_app(Settings(model=wine_file)).runtime.model_store
    with pytest.raises(KnnserveError, match="which user opened a connection"):
        store.load_model("model", mixed_file)


def test_reload_preserves_privacy_of_model_metrics(mixed_file, wine_file):
    with start_in_process_server(model=mixed_file) as app, httpx.Client(trust_env=False) as client:
        url, store = f"http://127.0.0.1:{app.port}", app.runtime.model_store
        client.post(f"{url}/predict", json=MIXED_SAMPLE | {"gappy": None}).raise_for_status()
        name = store.catalog.default_model.name
        app.call_on_loop(lambda: store.set_model("model", store.load_model("model", wine_file)))
        local_metrics, remote_metrics = (
            client.get(f"{url}/metrics", headers=headers).text for headers in ({}, {"via": "a"})
        )
    assert f'model="{name}"' in local_metrics
    assert f'model="{name}"' not in remote_metrics
    assert not re.search("gappy|fig|plum|梨", local_metrics + remote_metrics)
    assert 'knnserve_model_swaps_total{model="wine",result="refused"} 0.0' in remote_metrics


def test_user_model_named_wine_is_private(tmp_path):
    make_mixed_table().to_csv(tmp_path / "wine.csv", index=False)
    run_cli("train", "wine.csv", "--target", "kind", "--search", "quick", cwd=tmp_path)
    app = create_app(Settings(model=tmp_path / "model.joblib"))
    loaded_model = app.runtime.model_store.catalog.default_model
    assert loaded_model.model.card["name"] == "wine"
    assert not loaded_model.is_public
    assert not loaded_model.exposes_rows
    assert knnserve.train().card["public"]


def test_public_and_anonymous_models_accept_remote_requests(wine_server, mixed_file):
    headers = {"host": "example.com", "x-forwarded-for": "192.0.2.1"}
    assert wine_server.client.post("/predict", json=WINE_SAMPLE, headers=headers).is_success
    with start_server(mixed_file, "--allow-anonymous") as server:
        assert server.client.post("/predict", json=MIXED_SAMPLE, headers=headers).is_success


def test_cors_is_disabled_unless_origin_is_configured(wine_server, wine_file):
    origin, allow_origin_header = {"origin": "https://a.example"}, "access-control-allow-origin"
    assert allow_origin_header not in wine_server.client.get("/model", headers=origin).headers
    with start_server(
        wine_file, "--cors-origin", "https://a.example/", env=API_KEY_ENVIRONMENT
    ) as server:
        preflight_headers = {"access-control-request-method": "POST"}
        preflight_headers["access-control-request-headers"] = "authorization"
        preflight = server.client.options("/predict", headers=origin | preflight_headers)
        assert (preflight.status_code, preflight.headers[allow_origin_header]) == (
            200,
            origin["origin"],
        )
        rejected_response = server.client.post("/predict", json=WINE_SAMPLE, headers=origin)
        assert (rejected_response.status_code, rejected_response.headers[allow_origin_header]) == (
            401,
            origin["origin"],
        )
        other_origin_response = server.client.get(
            "/health/live", headers={"origin": "https://b.example"}
        )
        assert allow_origin_header not in other_origin_response.headers
        assert (
            server.client.get("/health/live").headers["vary"]
            == rejected_response.headers["vary"]
            == "Origin"
        )
