"""Detection of a managed platform, and the defaults and routes that its variables select.

The image's health check imports this module every few seconds, so it needs no other package.
"""

import os
from pathlib import Path
from typing import Literal

#: "auto" is replaced by one of the others when the settings are read.
Platform = Literal["auto", "sagemaker", "vertex", "none"]

PLATFORM_NAMES = {"sagemaker": "SageMaker", "vertex": "Vertex AI"}
#: The route that takes each platform's prediction requests.
PREDICTION_PATHS = {"sagemaker": "/sagemaker/invocations", "vertex": "/vertex/predict"}
SAGEMAKER_PING_PATH = "/sagemaker/ping"
SAGEMAKER_MODEL_DIRECTORY = Path("/opt/ml/model")
DEFAULT_PORT = 8000
#: The port that both platforms use unless a variable sets another.
_PLATFORM_PORT = 8080

_PORT_VARIABLES = "SAGEMAKER_BIND_TO_PORT", "AIP_HTTP_PORT", "PORT"
_VERTEX_VARIABLES = "AIP_HTTP_PORT", "AIP_HEALTH_ROUTE", "AIP_PREDICT_ROUTE", "AIP_STORAGE_URI"
_SAGEMAKER_VARIABLES = "SAGEMAKER_BIND_TO_PORT", "SAGEMAKER_BATCH"


def detect_platform() -> Platform:
    """Return the platform that started this process, or "none"."""
    if any(map(os.environ.get, _VERTEX_VARIABLES)):
        return "vertex"
    # A real-time endpoint may set no variable, so the model directory is the only evidence.
    if _can_have_model_directory() or any(map(os.environ.get, _SAGEMAKER_VARIABLES)):
        return "sagemaker"
    return "none"


def _can_have_model_directory() -> bool:
    """Return whether SageMaker's model directory exists, or its parent denies access to it."""
    try:
        SAGEMAKER_MODEL_DIRECTORY.stat()
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def find_port_variable() -> str | None:
    """Return the name of the variable in which a hosting platform has set the port, if any."""
    return next(filter(os.environ.get, _PORT_VARIABLES), None)


def get_default_port(platform: str) -> str:
    """Return the unvalidated HTTP port that applies on `platform` if no setting names one."""
    if variable := find_port_variable():
        return os.environ[variable]
    return str(DEFAULT_PORT if platform == "none" else _PLATFORM_PORT)


def is_batch_transform() -> bool:
    """Return whether this process runs in a SageMaker batch transform job."""
    return os.environ.get("SAGEMAKER_BATCH", "").lower() == "true"


def build_batch_transform_limits(default_body_bytes: int) -> dict[str, int]:
    """Return the request limits that admit every mini-batch of a batch transform job.

    SageMaker fills each request up to a size in bytes, regardless of the number of rows.
    """
    megabytes = os.environ.get("SAGEMAKER_MAX_PAYLOAD_IN_MB", "")
    body_bytes = max(default_body_bytes, int(megabytes) * 2**20 if megabytes.isdecimal() else 0)
    # The shortest row has one character and a line break.
    return {"max_body_bytes": body_bytes, "max_samples": body_bytes // 2}


def build_route_aliases(platform: Platform) -> dict[tuple[str, str], str]:
    """Return the route that handles each method and path that `platform` requests."""
    if platform == "sagemaker":
        return {
            ("GET", "/ping"): SAGEMAKER_PING_PATH,
            ("POST", "/invocations"): PREDICTION_PATHS[platform],
        }
    if platform == "vertex":
        routes = [
            ("GET", os.environ.get("AIP_HEALTH_ROUTE"), "/health/ready"),
            ("POST", os.environ.get("AIP_PREDICT_ROUTE"), PREDICTION_PATHS[platform]),
        ]
        return {(method, path): route for method, path, route in routes if path}
    return {}
