"""Location of the model file among a platform's model artifacts.

Every failure is an error, because a fallback would pass the health check with the wrong model.
"""

import atexit
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePath

from knnserve.errors import KnnserveError, format_value
from knnserve.persistence import MODEL_FILE_SUFFIX
from knnserve_app.server.platforms import environment

_MAX_LISTED_FILES = 5
#: The library's default is 15 minutes, which would outlast the platform's health checks.
_DOWNLOAD_RETRY_SECONDS = 30
_IMAGE_ADVICE = "copy the model into the image and set KNNSERVE_MODEL to its path"


def fetch_model_file(platform: environment.Platform) -> Path:
    """Return the local path of the one model that `platform` provides, or raise KnnserveError."""
    if platform == "sagemaker":
        return _find_local_model(environment.SAGEMAKER_MODEL_DIRECTORY)
    uri = os.environ.get("AIP_STORAGE_URI", "")
    if uri.startswith("gs://"):
        return _download_model(uri)
    if not uri or "://" in uri:
        raise KnnserveError(
            "AIP_STORAGE_URI: expected a gs:// URI or a local directory, found "
            f"{format_value(uri)}. Set the Vertex AI model's artifact URI, or {_IMAGE_ADVICE}."
        )
    return _find_local_model(Path(uri))


def _find_local_model(directory: Path) -> Path:
    def raise_read_error(error: OSError) -> None:
        raise KnnserveError(
            f"{error.filename}: expected a readable directory of model artifacts "
            f"({error.strerror}). Provide the artifacts, or {_IMAGE_ADVICE}."
        )

    paths = [
        Path(parent, name).relative_to(directory)
        for parent, _, names in os.walk(directory, onerror=raise_read_error)
        for name in names
    ]
    path = directory / _select_model(str(directory), paths)
    if not os.access(path, os.R_OK):
        raise KnnserveError(
            f"{path}: expected a file that the server's user can read. Run `chmod a+r` on the "
            "model before packaging it."
        )
    return path


def _download_model(uri: str) -> Path:
    """Copy the model under `uri` to a temporary directory, which is deleted at exit."""
    # The import is deferred to keep pyarrow out of every other start-up.
    from pyarrow import ArrowException, fs

    separator = "&" if "?" in uri else "?"
    try:
        storage, prefix = fs.FileSystem.from_uri(
            f"{uri}{separator}retry_limit_seconds={_DOWNLOAD_RETRY_SECONDS}"
        )
        entries = storage.get_file_info(fs.FileSelector(prefix, recursive=True))
        paths = [PurePath(entry.path).relative_to(prefix) for entry in entries if entry.is_file]
        model_path = _select_model(uri, paths)
        directory = tempfile.mkdtemp(prefix="knnserve-model-")
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
        local_path = Path(directory, model_path.name)
        with (
            storage.open_input_stream(str(prefix / model_path)) as source,
            local_path.open("wb") as destination,
        ):
            shutil.copyfileobj(source, destination)
    except (OSError, ArrowException) as error:
        raise KnnserveError(
            f"AIP_STORAGE_URI: cannot download the model from {uri} ({error}). Check the URI and "
            f"the service account's permissions, or {_IMAGE_ADVICE}."
        ) from None
    return local_path


def _select_model(location: str, paths: Sequence[PurePath]) -> PurePath:
    """Return the only model among `paths`, which are relative to `location`."""
    # On macOS, tar adds a hidden metadata file with the same suffix, such as ._model.joblib.
    visible_paths = [path for path in paths if not any(part[0] == "." for part in path.parts)]
    model_paths = [path for path in visible_paths if path.suffix == MODEL_FILE_SUFFIX]
    if len(model_paths) == 1:
        return model_paths[0]
    names = sorted(map(str, model_paths or visible_paths))[:_MAX_LISTED_FILES]
    actual = ", ".join(map(format_value, names)) or "no files"
    raise KnnserveError(
        f"{location}: expected exactly one model file named *{MODEL_FILE_SUFFIX}, found {actual}. "
        "Correct the model artifacts, or set KNNSERVE_MODEL to the path of a local file."
    )
