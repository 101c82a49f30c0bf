"""HTTP error responses, as FastAPI's `detail` list or in the KServe or MLflow format."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import orjson
from fastapi import Request, Response
from starlette.exceptions import HTTPException

from knnserve.errors import KnnserveError
from knnserve_app.server.errors import RequestError, to_request_error
from knnserve_app.server.http.request_context import RequestContext, get_request_context

_ROUTING_ERROR_MESSAGES = {
    404: "no endpoint matches this path. /docs lists the endpoints.",
    405: "this endpoint does not support the request method. /docs lists the endpoints.",
}
_MLFLOW_ERROR_CODES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "ENDPOINT_NOT_FOUND",
    408: "DEADLINE_EXCEEDED",
    413: "REQUEST_LIMIT_EXCEEDED",
    503: "TEMPORARILY_UNAVAILABLE",
}


def _format_detail_error(error: RequestError) -> tuple[int, dict[str, Any]]:
    return error.status, {"detail": error.details}


def _format_kserve_error(error: RequestError) -> tuple[int, dict[str, Any]]:
    status = 400 if error.status == 422 else error.status
    return status, {"error": str(error)}


def _format_mlflow_error(error: RequestError) -> tuple[int, dict[str, Any]]:
    status, _ = _format_kserve_error(error)
    code = _MLFLOW_ERROR_CODES.get(error.status, "BAD_REQUEST")
    return status, {"error_code": code, "message": str(error)}


#: The error formatter of each protocol, by the first path segment.
_ERROR_FORMATTERS: dict[str, Callable[[RequestError], tuple[int, dict[str, Any]]]] = {
    "v1": _format_kserve_error,
    "v2": _format_kserve_error,
    "vertex": _format_kserve_error,
    "invocations": _format_mlflow_error,
    "sagemaker": _format_mlflow_error,
}


def format_error(path: str, error: RequestError) -> tuple[int, dict[str, Any]]:
    """Return the status code and JSON body of `error` for the protocol that serves `path`."""
    first_segment = path[1:].partition("/")[0]
    return _ERROR_FORMATTERS.get(first_segment, _format_detail_error)(error)


def build_error_response(context: RequestContext, error: KnnserveError) -> Response:
    """Return the JSON response for `error`, in the format of the request's protocol."""
    request_error = to_request_error(error)
    status, content = format_error(context.path, request_error)
    return Response(orjson.dumps(content), status, request_error.headers, "application/json")


async def handle_exception(request: Request, error: Exception) -> Response:
    """Convert an `HTTPException` or a `KnnserveError` from a FastAPI route to a response."""
    if isinstance(error, HTTPException):
        status, phrase = error.status_code, HTTPStatus(error.status_code).phrase
        message = (
            _ROUTING_ERROR_MESSAGES.get(status, phrase) if error.detail == phrase else error.detail
        )
        error = RequestError(
            status, phrase.lower().replace(" ", "_"), message, headers=error.headers
        )
    assert isinstance(error, KnnserveError)
    return build_error_response(get_request_context(request.scope), error)
