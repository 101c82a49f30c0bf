"""HTTP requests to a server: connection pooling, retries, and errors as exceptions."""

import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import urlencode

import httpx
import orjson

from knnserve.errors import KnnserveError, SampleError, ServiceError, TooLargeError, ValidationIssue

Headers = Mapping[str, str]

_MAX_RETRY_DELAY_SECONDS = 30.0
_MAX_CACHED_ROUTES = 16


class Connection:
    """A thread-safe pool of connections to `url`. The parameters are those of `Client`."""

    def __init__(self, url: str, key: str | None, timeout: float, max_retries: int) -> None:
        if max_retries < 0:
            raise KnnserveError(f"retries: expected at least 0, found {max_retries}.")
        headers = {"Content-Type": "application/json"}
        if key is not None:
            key = key.strip()
            # The error of httpx would quote the key.
            if not (key.isascii() and key.isprintable()):
                raise KnnserveError("key: expected printable ASCII, found another character.")
            headers["Authorization"] = f"Bearer {key}"
        self._http = httpx.Client(base_url=url, headers=headers, timeout=timeout)
        self.url, self.max_retries = str(url), max_retries
        # httpx takes a fifth of a request's time to join a route to the base URL.
        self._resolve_route = lru_cache(_MAX_CACHED_ROUTES)(self._build_url)

    def _build_url(self, route: str) -> httpx.URL:
        return self._http.build_request("GET", route).url

    def close(self) -> None:
        self._http.close()

    def fetch_json(self, method: str, route: str, body: bytes | None = None) -> Any:
        """Return the parsed body of the response to `send_request`."""
        response = self.send_request(method, route, body)
        try:
            return orjson.loads(response.content)
        except orjson.JSONDecodeError:
            message = f"{response.url}: expected JSON, found another response body."
            raise ServiceError(message, response.status_code) from None

    def send_request(
        self,
        method: str,
        route: str,
        body: bytes | None,
        headers: Headers | None = None,
        start_index: int = 0,
    ) -> httpx.Response:
        """Return a 200 response or raise, retrying after each 503 response's Retry-After delay.

        `start_index` is the index in `X` of the request's first sample.
        """
        url = self._resolve_route(route)
        for remaining_retries in range(self.max_retries, -1, -1):
            try:
                response = self._http.request(method, url, content=body, headers=headers)
            except httpx.HTTPError as error:
                cause = str(error) or type(error).__name__
                raise ServiceError(f"{self.url}: no response ({cause}).") from error
            # Repeating a write that may have been committed could add its rows twice.
            is_retryable = (
                response.status_code == 503 and b'"write_unconfirmed"' not in response.content
            )
            if not (is_retryable and remaining_retries):
                break
            retry_after = response.headers.get("retry-after", "")
            delay_seconds = float(retry_after) if retry_after.isdecimal() else 1.0
            time.sleep(min(delay_seconds, _MAX_RETRY_DELAY_SECONDS))
        if response.status_code != 200:
            raise _parse_error_response(response, start_index)
        return response


def format_route(path: str, parameters: Mapping[str, Any]) -> str:
    """Append `parameters` as a query. A list repeats its parameter, and None omits it."""
    query = urlencode({key: value for key, value in parameters.items() if value is not None}, True)
    return f"{path}?{query}" if query else path


def _parse_error_response(response: httpx.Response, start_index: int) -> KnnserveError:
    """Return the exception for an error `response`, of the type that `Model` would raise."""
    url, status = response.url, response.status_code
    try:
        details = [
            (detail["loc"], detail["type"], detail["msg"])
            for detail in orjson.loads(response.content)["detail"]
        ]
        location, _, message = details[0]
    except (ValueError, TypeError, LookupError):
        message = f"{url}: expected HTTP status 200, found {status}."
        return TooLargeError(message) if status == 413 else ServiceError(message, status)
    if status == 413:
        return TooLargeError(message)
    if status != 422:
        return ServiceError(f"{url}: {message}", status)
    if location[0] != "body":
        return KnnserveError(f"{location[-1]}: {message}")
    issues = []
    # A location is "body", then optionally a sample index, then optionally a feature name.
    for (_, *path), error_type, message in details:
        row_index = start_index + path.pop(0) if path and isinstance(path[0], int) else None
        issues.append(ValidationIssue(row_index, path[0] if path else None, error_type, message))
    return SampleError(issues)
