"""The web UI's HTTP routes, tested without a browser."""

import subprocess
import sys

import numpy as np
import pytest
from sklearn.decomposition import PCA

import knnserve
from tests.app.web.browser_actions import API_KEY
from tests.support import MIXED_SAMPLE, WINE_SAMPLE


@pytest.mark.parametrize("path", ["/", "/docs", "/static/page.js", "/static/swagger-ui.css"])
def test_static_files_are_public_and_model_independent(authenticated_server, wine_server, path):
    response = authenticated_server.client.get(path)
    assert response.status_code == 200
    assert response.content == wine_server.client.get(path).content
    assert response.headers["x-content-type-options"] == "nosniff"
    policy = response.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy
    conditional_response = authenticated_server.client.get(
        path, headers={"If-None-Match": response.headers["etag"]}
    )
    assert conditional_response.status_code == 304


def test_page_routes_require_api_key_and_are_excluded_from_openapi(authenticated_server):
    client = authenticated_server.client
    assert client.get("/page/summary").status_code == 401
    assert client.post("/page/map", json={}).status_code == 401
    paths = client.get("/openapi.json", headers={"Authorization": f"Bearer {API_KEY}"}).json()[
        "paths"
    ]
    assert not [path for path in paths if path.startswith(("/page", "/static", "/docs"))]


@pytest.mark.parametrize("name", ["", "nothing.js", "..%2Fpage.html", "%2E%2E", "%00"])
def test_static_route_rejects_unlisted_files(wine_server, name):
    assert wine_server.client.get(f"/static/{name}").status_code == 404


def test_projection_requires_expose_rows(mixed_server):
    response = mixed_server.client.post("/page/map", json=MIXED_SAMPLE)
    assert response.status_code == 404
    assert "--expose-rows" in response.text


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"", 422), (b"{", 422), (b"[]", 422), (b"7", 422), (b'{"ash": NaN}', 422), (None, 413)],
)
def test_projection_rejects_invalid_body(wine_server, body, status):
    content = b" " * (2**24 + 1) if body is None else body
    assert wine_server.client.post("/page/map", content=content).status_code == status


def test_projection_matches_pca(wine_server, wine_file):
    projection = wine_server.client.post("/page/map", json=WINE_SAMPLE).json()
    model = knnserve.load(wine_file)
    points, rows = model.embed_values(model.state.reference_values), model.state.row_numbers
    pca = PCA(2).fit(points)
    coordinates_by_row = {int(point[3]): point[:2] for point in projection["rows"]}
    sample = model.embed_values(np.array([[*WINE_SAMPLE.values()]]))
    expected = pca.transform(np.vstack([points, sample]))
    actual = np.array([*map(coordinates_by_row.get, rows), projection["sample"]])
    assert actual * np.sign(actual[0] * expected[0]) == pytest.approx(expected, abs=1e-9)
    assert projection["spread"] == pytest.approx(pca.explained_variance_ratio_.sum())
    assert [point[3] for point in projection["neighbors"]] == model.kneighbors([WINE_SAMPLE])[1][
        0
    ].tolist()


def test_summary_imports_jinja_lazily_and_no_other_heavy_module(wine_file):
    script = """
import sys, app.main, knnserve, knnserve_training.report
heavy = {"jinja2", "sklearn", "matplotlib", "pandas", "fastapi_offline"}
print(*heavy & sys.modules.keys())
knnserve_training.report.render_summary(knnserve.load(sys.argv[1]))
print(*heavy & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script, wine_file]) == b"\njinja2\n"
