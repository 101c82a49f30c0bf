"""Tests of the service behind an nginx reverse proxy, configured by deploy/nginx.conf."""

import re
import shutil
import ssl
import subprocess

import httpx
import pytest

from tests.deployment.nginx import requires_nginx, start_proxy
from tests.deployment.processes import find_free_port
from tests.support import MIXED_SAMPLE, start_server

AUTH_HEADERS = {"Authorization": "Bearer key"}

pytestmark = requires_nginx


@pytest.fixture(scope="module")
def prefixed_server(mixed_file):
    with start_server(mixed_file, "--root-path", "/knn", env={"KNNSERVE_API_KEY": "key"}) as server:
        yield server


@pytest.fixture(scope="module", params=[True, False], ids=["prefix stripped", "prefix preserved"])
def client(request, prefixed_server, tmp_path_factory):
    with start_proxy(
        prefixed_server, tmp_path_factory.mktemp("nginx"), strips_prefix=request.param
    ) as client:
        yield client


def test_proxied_response_matches_direct_response(client, mixed_server):
    # The second body exceeds nginx's default client_max_body_size, and its response is chunked.
    for body in MIXED_SAMPLE, [MIXED_SAMPLE] * 15_000:
        response = client.post("/knn/predict", json=body, headers=AUTH_HEADERS)
        assert response.status_code == 200
        assert response.content == mixed_server.client.post("/predict", json=body).content


@pytest.mark.skipif(shutil.which("openssl") is None, reason="openssl is not installed")
def test_proxy_terminates_tls(prefixed_server, mixed_server, tmp_path):
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    )
    subprocess.run(
        [*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True
    )
    port = find_free_port()
    ssl_context = ssl.create_default_context(cafile=tmp_path / "cert.pem")
    tls_directives = (
        f"listen 127.0.0.1:{port} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;"
    )
    origin = f"https://127.0.0.1:{port}"
    with (
        start_proxy(prefixed_server, tmp_path, extra_directives=tls_directives),
        httpx.Client(base_url=origin, verify=ssl_context, trust_env=False, timeout=120) as client,
    ):
        for body in MIXED_SAMPLE, [MIXED_SAMPLE] * 15_000:
            response = client.post(
                "/knn/predict", json=body, headers=AUTH_HEADERS | {"Origin": origin}
            )
            assert response.content == mixed_server.client.post("/predict", json=body).content
        assert client.post("/knn/predict", json=MIXED_SAMPLE).status_code == 401
        name = client.get("/knn/models", headers=AUTH_HEADERS).json()[0]["name"]
        page = client.get(f"/knn/models/{name}", follow_redirects=True)
        assert (page.status_code, page.url) == (200, f"{origin}/knn/models/{name}/")


def test_http_1_0_proxy_forwards_large_response(prefixed_server, mixed_server, tmp_path):
    body = [MIXED_SAMPLE] * 6_000
    with start_proxy(prefixed_server, tmp_path, minimal_config=True) as client:
        response = client.post("/knn/predict", json=body, headers=AUTH_HEADERS)
    assert response.content == mixed_server.client.post("/predict", json=body).content


def test_api_routes_require_key_except_health_probes(client):
    assert client.post("/knn/predict", json=MIXED_SAMPLE).status_code == 401
    for path in "/model", "/metrics", "/openapi.json", "/v2":
        assert client.get(f"/knn{path}").status_code == 401
        assert client.get(f"/knn{path}", headers=AUTH_HEADERS).status_code == 200
    assert client.get("/knn/health/ready").json() == {"ready": True}


def test_openapi_server_url_is_root_path(client):
    assert client.get("/knn/openapi.json", headers=AUTH_HEADERS).json()["servers"] == [
        {"url": "/knn"}
    ]


@pytest.mark.parametrize("path", ["/knn/", "/knn/docs"])
def test_page_assets_resolve_under_root_path(client, path):
    page = client.get(path)
    assert page.status_code == 200
    links = re.findall(r'<(?:script|link)\b[^>]*?\b(?:src|href)="(?!data:)([^"]+)"', page.text)
    assert links
    for url in map(page.url.join, links):
        assert str(url).startswith(str(page.url.join("/knn/")))
        assert client.get(url).status_code == 200


@pytest.mark.parametrize("minimal_config", [False, True])
def test_private_model_without_api_key_rejects_proxied_request(
    mixed_server, tmp_path, minimal_config
):
    with start_proxy(mixed_server, tmp_path, minimal_config=minimal_config) as client:
        response = client.post("/knn/predict", json=MIXED_SAMPLE)
    assert response.status_code == 403
    assert "KNNSERVE_API_KEY" in response.text and "--allow-anonymous" in response.text
    assert mixed_server.client.post("/predict", json=MIXED_SAMPLE).status_code == 200
