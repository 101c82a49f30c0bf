"""Tests that a platform's server loads the user's model, or else does not start."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from knnserve.errors import KnnserveError
from knnserve_app.server.platforms import environment
from knnserve_app.server.settings import read_settings
from tests.support import run_cli, start_server


@pytest.fixture
def image_environment(monkeypatch):
    """Set the default model, as the image does."""
    monkeypatch.setenv("KNNSERVE_DEFAULT_MODEL", "wine.joblib")


@pytest.fixture(params=["sagemaker", "vertex"])
def artifact_directory(request, image_environment, monkeypatch, tmp_path):
    """An empty directory of model artifacts, once for each platform."""
    if request.param == "sagemaker":
        monkeypatch.setattr(environment, "SAGEMAKER_MODEL_DIRECTORY", tmp_path)
    else:
        monkeypatch.setenv("AIP_STORAGE_URI", str(tmp_path))
    return tmp_path


def create_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).touch()


def test_default_model_is_served_without_platform(image_environment):
    settings = read_settings()
    assert (settings.platform, settings.port) == ("none", 8000)
    assert [*map(str, settings.model)] == ["wine.joblib"]


def test_only_model_among_artifacts_is_selected(artifact_directory):
    create_files(artifact_directory, ["model/a.joblib", "model/._a.joblib", "report.html"])
    settings = read_settings()
    assert (settings.model, settings.port) == ([artifact_directory / "model/a.joblib"], 8080)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "found no files"),
        (["model.tar.gz"], 'found "model.tar.gz"'),
        (["a.joblib", "old/b.joblib"], 'found "a.joblib", "old/b.joblib"'),
    ],
)
def test_missing_or_ambiguous_model_is_rejected(artifact_directory, names, message):
    create_files(artifact_directory, names)
    with pytest.raises(KnnserveError, match=f"expected exactly one model file.*{message}"):
        read_settings()


def test_explicit_settings_override_platform(artifact_directory):
    assert [*map(str, read_settings(model="mine.joblib").model)] == ["mine.joblib"]
    assert read_settings(platform="none").port == 8000


@pytest.mark.parametrize("variable", ["SAGEMAKER_BIND_TO_PORT", "AIP_HTTP_PORT"])
def test_platform_port_precedes_generic_port(monkeypatch, variable):
    monkeypatch.setenv("PORT", "1")
    monkeypatch.setenv(variable, "2")
    assert read_settings(model="m").port == 2
    assert read_settings(model="m", port=3).port == 3
    monkeypatch.setenv(variable, "x")
    with pytest.raises(KnnserveError, match=f"^{variable}: "):
        read_settings(model="m")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"SAGEMAKER_BATCH": "true"}, "absent: expected a readable directory"),
        ({"AIP_HTTP_PORT": "8080", "AIP_STORAGE_URI": ""}, "copy the model into the image"),
        ({"AIP_STORAGE_URI": "s3://bucket/model"}, "expected a gs:// URI"),
        ({"KNNSERVE_TRUST_PLATFORM": "true"}, "neither was detected"),
    ],
)
def test_incomplete_environment_is_rejected(
    image_environment, monkeypatch, tmp_path, variables, message
):
    monkeypatch.setattr(environment, "SAGEMAKER_MODEL_DIRECTORY", tmp_path / "absent")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(KnnserveError, match=message):
        read_settings()


def test_inaccessible_model_directory_selects_sagemaker(monkeypatch):
    # File modes do not restrict root, which may run the tests.
    directory = Mock(stat=Mock(side_effect=PermissionError))
    monkeypatch.setattr(environment, "SAGEMAKER_MODEL_DIRECTORY", directory)
    assert environment.detect_platform() == "sagemaker"


def test_invalid_model_file_stops_server(wine_file, tmp_path):
    (tmp_path / "model.joblib").write_text("not a model")
    env = {"AIP_STORAGE_URI": tmp_path, "KNNSERVE_DEFAULT_MODEL": wine_file}
    result = run_cli("serve", "--port", 0, env=env)
    assert result.returncode != 0 and "model.joblib" in result.stderr


def test_several_models_stop_server(wine_file, tmp_path):
    for name in "a.joblib", "b.joblib":
        shutil.copy(wine_file, tmp_path / name)
    result = run_cli("serve", tmp_path, "--port", 0, "--platform", "sagemaker")
    assert result.returncode != 0 and "expected one model on SageMaker, found 2" in result.stderr


class StorageHandler(BaseHTTPRequestHandler):
    """The read operations of Cloud Storage's JSON API, for a bucket named "public"."""

    def do_GET(self):
        url, objects = urlsplit(self.path), self.server.objects
        query = parse_qs(url.query)
        collection, _, name = unquote(url.path).partition("/o/")
        if "/b/public" not in collection:
            self.send_body(403, b'{"error": {"code": 403, "message": "Access denied."}}')
        elif not name:
            names = [name for name in objects if name.startswith(query["prefix"][0])]
            self.send_body(200, json.dumps({"items": [*map(self.describe_object, names)]}).encode())
        elif name not in objects:
            self.send_body(404, b"{}")
        elif query.get("alt") == ["media"]:
            self.send_body(200, objects[name])
        else:
            self.send_body(200, json.dumps(self.describe_object(name)).encode())

    def describe_object(self, name):
        size = len(self.server.objects[name])
        return {"bucket": "public", "name": name, "size": str(size), "generation": "1"}

    def send_body(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def build_storage_environment(regression_file):
    """Start a storage mock, and return a function from a path in it to the server's variables."""
    with ThreadingHTTPServer(("127.0.0.1", 0), StorageHandler) as storage:
        storage.objects = {
            "prices/model.joblib": regression_file.read_bytes(),
            "prices-old/model.joblib": b"",
        }
        threading.Thread(target=storage.serve_forever).start()
        address = f"127.0.0.1:{storage.server_port}"
        # The user name "anonymous" disables credentials discovery, and so any metadata lookup.
        yield lambda path: {
            "AIP_STORAGE_URI": f"gs://anonymous@{path}?scheme=http&endpoint_override={address}",
            "GCE_METADATA_ROOT": address,
            "no_proxy": "127.0.0.1",
        }
        storage.shutdown()


def test_model_is_downloaded_and_deleted_at_exit(build_storage_environment, tmp_path):
    env = build_storage_environment("public/prices/") | {"TMPDIR": tmp_path}
    with start_server(None, env=env) as server:
        assert server.client.get("/model").json()["target"] == "price"
        assert [*tmp_path.rglob("model.joblib")]
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("path", "message"), [("private/prices", "Access denied"), ("public/absent", "public/absent")]
)
def test_unreadable_storage_uri_stops_server(build_storage_environment, path, message):
    result = run_cli("serve", "--port", 0, env=build_storage_environment(path))
    assert result.returncode != 0 and "Traceback" not in result.stderr
    assert message in " ".join(result.stderr.split())
