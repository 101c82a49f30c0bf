"""Tests that the application factory runs under the uvicorn command."""

import sys

from tests.deployment.processes import find_free_port, start_http_process
from tests.support import MIXED_SAMPLE, REPOSITORY_ROOT


def test_uvicorn_factory_reads_settings_from_environment(mixed_file, mixed_server):
    port = find_free_port()
    command = [sys.executable, "-m", "uvicorn", "--factory", "app.main:create_app", "--port", port]
    env = {"KNNSERVE_MODEL": mixed_file, "KNNSERVE_API_KEY": "key"}
    with start_http_process(command, port, env=env, cwd=REPOSITORY_ROOT) as server:
        assert server.client.post("/predict", json=MIXED_SAMPLE).status_code == 401
        response = server.client.post(
            "/predict", json=MIXED_SAMPLE, headers={"Authorization": "Bearer key"}
        )
    assert response.json() == mixed_server.client.post("/predict", json=MIXED_SAMPLE).json()
