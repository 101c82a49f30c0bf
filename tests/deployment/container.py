"""Tests that build and run the container image, run by `make container-test`.

They are slow, so the file name has no `test_` prefix and pytest does not collect it by default.
The variable ENGINE selects docker or buildah (the default, if it is installed). The variable
BASE_IMAGE is passed to the build as an argument.
"""

import json
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import psutil
import pytest

import knnserve
from tests.deployment.processes import find_free_port, start_http_process
from tests.support import MIXED_SAMPLE, REPOSITORY_ROOT, WINE_SAMPLE

CONTAINER_NAME = f"knnserve-test-{os.getpid()}"
IMAGE_NAME = f"localhost/{CONTAINER_NAME}"
PLATFORM_PORT = 8080


def run_command(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def is_platform_port(port, env):
    """Return whether a platform's contract selects `port`, instead of KNNSERVE_PORT."""
    return port == PLATFORM_PORT or "AIP_HTTP_PORT" in env


def build_flags(flag, separator, pairs):
    """Return one option for each item of `pairs`, such as ["-e", "A=1", "-e", "B=2"]."""
    return [
        argument
        for name, value in pairs.items()
        for argument in (flag, f"{name}{separator}{value}")
    ]


class DockerEngine:
    def build_image(self, options):
        run_command("docker", "build", *options)
        self.config = json.loads(run_command("docker", "image", "inspect", IMAGE_NAME))[0]["Config"]

    def build_run_command(self, port, env, volumes, command=()):
        container_port = port if is_platform_port(port, env) else 8000
        options = ["--read-only", "--cap-drop=ALL", "-p", f"127.0.0.1:{port}:{container_port}"]
        options += build_flags("-e", "=", env) + build_flags("-v", ":", volumes)
        options += ["--entrypoint="] if command else []
        return ["docker", "run", "--rm", "--name", CONTAINER_NAME, *options, IMAGE_NAME, *command]

    def build_exec_command(self, command):
        return ["docker", "exec", CONTAINER_NAME, *command]

    def terminate_server(self, _process):
        run_command("docker", "kill", "--signal=TERM", CONTAINER_NAME)

    def remove_image(self):
        run_command("docker", "rmi", IMAGE_NAME)


class BuildahEngine:
    """Runs containers on the host network. `buildah run` ignores ENTRYPOINT and CMD."""

    def build_image(self, options):
        run_command("buildah", "bud", "--format=docker", *options)
        image_metadata = json.loads(run_command("buildah", "inspect", "--type=image", IMAGE_NAME))
        self.config = image_metadata["Docker"]["config"]
        run_command("buildah", "from", "--pull-never", "--name", CONTAINER_NAME, IMAGE_NAME)

    def build_run_command(self, port, env, volumes, command=()):
        env = env | {"KNNSERVE_HOST": "127.0.0.1"}
        if not is_platform_port(port, env):
            env["KNNSERVE_PORT"] = port
        self._options = [
            "--network=host",
            *build_flags("-e", "=", env),
            *build_flags("-v", ":", volumes),
        ]
        return self.build_exec_command(command or self.config["Entrypoint"] + self.config["Cmd"])

    def build_exec_command(self, command):
        return ["buildah", "run", *self._options, CONTAINER_NAME, "--", *command]

    def terminate_server(self, process):
        descendants = psutil.Process(process.pid).children(recursive=True)
        (server,) = (child for child in descendants if child.name() in ("knnserve", "uvicorn"))
        server.terminate()

    def remove_image(self):
        run_command("buildah", "rm", CONTAINER_NAME)
        run_command("buildah", "rmi", IMAGE_NAME)


@pytest.fixture(scope="module")
def engine():
    name = os.environ.get("ENGINE") or ("buildah" if shutil.which("buildah") else "docker")
    assert shutil.which(name), f"{name} is not on PATH. Install Docker or buildah."
    engine = {"docker": DockerEngine, "buildah": BuildahEngine}[name]()
    base_image = os.environ.get("BASE_IMAGE")
    build_arguments = ["--build-arg", f"BASE_IMAGE={base_image}"] if base_image else []
    engine.build_image([*build_arguments, "-t", IMAGE_NAME, REPOSITORY_ROOT])
    yield engine
    engine.remove_image()


@pytest.fixture
def cache_directory(tmp_path_factory):
    """Return a directory to mount at /tmp, where Numba caches any kernels that it compiles."""
    directory = tmp_path_factory.mktemp("scratch")
    directory.chmod(0o777)
    return directory


@contextmanager
def start_container(engine, env, volumes, port=None):
    """Run the image's default command, and yield an HTTP client for it.

    The container must pass its health check, and exit with status 0 on SIGTERM.
    """
    port = port or find_free_port()
    with start_http_process(engine.build_run_command(port, env, volumes), port) as server:
        try:
            run_command(*engine.build_exec_command(engine.config["Healthcheck"]["Test"][1:]))
            yield server.client
        finally:
            engine.terminate_server(server.process)
        assert server.process.wait(60) == 0, server.log
        assert "Traceback" not in server.log, server.log


def test_image_serves_wine_model_as_non_root_without_write_access(engine, cache_directory):
    with start_container(engine, {}, {cache_directory: "/tmp:ro"}) as client:
        prediction = client.post("/neighbors", json=WINE_SAMPLE).json()
        assert prediction["label"] == "class_0"
        assert prediction["neighbors"][0]["row"] == 53
        assert prediction["neighbors"][0]["distance"] == pytest.approx(1.7932, abs=1e-4)
        for path in "/", "/docs":
            assert client.get(path).status_code == 200
        assert run_command(*engine.build_exec_command(["id", "-u"])) == "10001\n"


def test_training_module_and_factory_run_in_the_image(engine, cache_directory):
    port = find_free_port()
    script = (
        "python -m training -o /tmp/m.joblib --k 3 && KNNSERVE_MODEL=/tmp/m.joblib exec uvicorn "
        "--factory app.main:create_app --host $KNNSERVE_HOST --port ${KNNSERVE_PORT:-8000}"
    )
    command = engine.build_run_command(port, {}, {cache_directory: "/tmp"}, ["sh", "-c", script])
    with start_http_process(command, port) as server:
        try:
            assert server.client.get("/model").json()["selected"]["k"] == 3
        finally:
            engine.terminate_server(server.process)
        server.process.wait(60)


def test_healthcheck_fails_on_closed_port(engine):
    with start_container(engine, {}, {}):
        healthcheck_command = [
            "env",
            f"KNNSERVE_PORT={find_free_port()}",
            *engine.config["Healthcheck"]["Test"][1:],
        ]
        result = subprocess.run(
            engine.build_exec_command(healthcheck_command), capture_output=True, text=True
        )
    assert result.returncode == 1 and "no response" in result.stderr


@pytest.mark.parametrize(
    ("model_fixture", "sample"),
    [("mixed_file", MIXED_SAMPLE), ("regression_file", {"area": 80, "age": 10})],
)
def test_image_serves_mounted_model_with_api_key_without_compiling(
    engine, cache_directory, request, model_fixture, sample
):
    path = request.getfixturevalue(model_fixture)
    path.parent.chmod(0o755)
    path.chmod(0o644)  # A model trained on a DataFrame has mode 600, and the image runs as 10001.
    expected = knnserve.load(path).predict([sample])[0]
    env = {"KNNSERVE_MODEL": f"/models/{path.name}", "KNNSERVE_API_KEY": "key"}
    csv_body = f"{','.join(sample)}\n{','.join(map(str, sample.values()))}\n"
    volumes = {path.parent: "/models:ro", cache_directory: "/tmp"}
    with start_container(engine, env, volumes) as client:
        assert client.post("/predict", json=sample).status_code == 401
        client.headers["Authorization"] = "Bearer key"
        for route in "/predict", "/neighbors":
            assert client.post(route, json=sample).json()["prediction"] == expected
            for request_options in (
                {"json": [sample] * 5_000},
                {"content": csv_body, "headers": {"Content-Type": "text/csv"}},
            ):
                assert client.post(route, **request_options).json()[-1]["prediction"] == expected
    assert list(cache_directory.rglob("*.nbc")) == []


@pytest.mark.parametrize("mode", ["ro", "rw"])
def test_kernels_are_recompiled_for_different_cpu(engine, cache_directory, mode):
    with start_container(
        engine, {"NUMBA_CPU_NAME": "generic"}, {cache_directory: f"/tmp:{mode}"}
    ) as client:
        assert client.post("/predict", json=WINE_SAMPLE).json()["label"] == "class_0"
    assert any(cache_directory.rglob("*.nbc")) == (mode == "rw")


def test_standard_library_has_bytecode(engine):
    script = (
        "import asyncio, importlib.util as u, os; os.stat(u.cache_from_source(asyncio.__file__))"
    )
    run_command(*engine.build_run_command(find_free_port(), {}, {}, ["python", "-B", "-c", script]))


@pytest.fixture
def artifact_directory(regression_file, tmp_path):
    """Return a directory with one model, which the image's user can read."""
    directory = tmp_path / "artifacts"
    directory.mkdir()
    directory.chmod(0o755)
    shutil.copyfile(regression_file, directory / "model.joblib").chmod(0o644)
    return directory


def get_startup_error(engine, env, volumes):
    """Run the image's default command, which must fail, and return its message."""
    command = engine.build_run_command(find_free_port(), env, volumes)
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode != 0
    return " ".join(result.stderr.split())


def test_image_follows_vertex_contract(engine, artifact_directory, regression_file):
    port, route = find_free_port(), "/v1/endpoints/1/deployedModels/2"
    env = {
        "AIP_HTTP_PORT": port,
        "AIP_HEALTH_ROUTE": route,
        "AIP_PREDICT_ROUTE": f"{route}:predict",
        "AIP_STORAGE_URI": "/mnt",
        "KNNSERVE_TRUST_PLATFORM": "true",
    }
    with start_container(engine, env, {artifact_directory: "/mnt:ro"}, port) as client:
        client.headers["Host"] = "container.example"
        assert client.get(route).status_code == 200
        response = client.post(f"{route}:predict", json={"instances": [[80, 10]]})
        (expected,) = knnserve.load(regression_file).predict([[80, 10]])
        assert response.json()["predictions"][0]["prediction"] == expected
        assert client.get("/model").status_code == 403
    assert "AIP_STORAGE_URI" in get_startup_error(engine, env | {"AIP_STORAGE_URI": ""}, {})


# These tests are last, because buildah may leave the mount point /opt/ml/model in its container.
def test_image_follows_sagemaker_contract(engine, artifact_directory, regression_file):
    socket.create_server(("127.0.0.1", PLATFORM_PORT)).close()  # No other server has the port.
    env, volumes = {"KNNSERVE_TRUST_PLATFORM": "true"}, {artifact_directory: "/opt/ml/model:ro"}
    with start_container(engine, env, volumes, PLATFORM_PORT) as client:
        client.headers.update({"Host": "container.example", "Accept": "text/csv"})
        assert client.get("/ping").status_code == 200
        body, headers = "80,10\n120,35\n", {"Content-Type": "text/csv"}
        lines = client.post("/invocations", content=body, headers=headers).text.splitlines()
        expected = knnserve.load(regression_file).predict([[80, 10], [120, 35]])
        assert [*map(float, lines)] == expected.tolist()
        assert client.get("/model").status_code == 403


def test_image_does_not_start_without_readable_sagemaker_model(engine, artifact_directory):
    volumes = {artifact_directory: "/opt/ml/model:ro"}
    (artifact_directory / "model.joblib").chmod(0o600)
    assert "chmod a+r" in get_startup_error(engine, {}, volumes)
    (artifact_directory / "model.joblib").unlink()
    assert "found no files" in get_startup_error(engine, {}, volumes)
