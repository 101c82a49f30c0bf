"""The state of one HTTP request: its caller, normalized path, model and request ID."""

import os
import re
from collections.abc import Callable, Collection
from email.message import Message
from functools import lru_cache
from typing import Annotated

from fastapi import Depends, Request
from starlette.types import Scope

from knnserve.utils.arrays import FloatArray
from knnserve_app.server.auth.local_requests import (
    is_direct_request,
    is_loopback,
    is_trusted_local_peer,
)
from knnserve_app.server.auth.policy import FULL_ACCESS
from knnserve_app.server.inference import RawSamples, ScoringJob, ScoringOptions
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.monitoring.drift_monitor import DriftMonitor, is_excluded_from_drift
from knnserve_app.server.runtime import Runtime

#: The key in `scope["state"]` under which a connection caches `is_trusted_local_peer`.
TRUSTED_PEER_STATE_KEY = "knnserve.trusted_peer"

_MODEL_PREFIX_PATTERN = re.compile(r"(/models/([^/]+))(/.*)", re.DOTALL)
#: Matches the KServe V2 and V1 paths, which contain a model name and optionally a version.
_KSERVE_MODEL_PATTERN = re.compile(
    r"/v2/models/([^/]+)(?:/versions/([^/]+))?|/v1/models/([^/]+?)(?::\w+)?$"
)
_REQUEST_ID_PATTERN = re.compile(rb"[ -~]{1,200}")


class RequestContext:
    """Authenticates a request and resolves its model.

    The model catalog is captured on arrival, so a reload does not affect a request in flight.
    """

    sample_count = 0
    status_code = 500
    request_id = ""
    #: On the fast path, a request that raises `KnnserveError` is retried on the ASGI path.
    is_fast_path = False

    def __init__(self, runtime: Runtime, scope: Scope) -> None:
        self.runtime, self.scope = runtime, scope
        self.catalog = runtime.model_store.catalog
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        path, prefix = scope["path"], runtime.settings.root_path or scope.get("root_path", "")
        if prefix and path.startswith(f"{prefix}/"):  # A proxy may or may not have stripped it.
            path = path[len(prefix) :]
        is_local = runtime.access_policy.is_local_only and not prefix and self._is_local()
        authorization = self.headers.get(b"authorization", b"")
        self.caller = runtime.access_policy.authenticate_request(authorization, is_local=is_local)
        if runtime.route_aliases:
            path = runtime.route_aliases.get((scope["method"], path), path)
        if path == runtime.access_policy.trusted_path:
            self.caller = FULL_ACCESS

        #: The model name and version in the path, if any.
        self.model_name: str | None = None
        self._version: str | None = None
        if match := _MODEL_PREFIX_PATTERN.fullmatch(path):
            prefix, self.model_name, path = prefix + match[1], match[2], match[3]
        if match := _KSERVE_MODEL_PATTERN.match(path):
            self.model_name, self._version = match[1] or match[3], match[2]
        #: The path without a proxy's prefix or /models/NAME, and with a platform's alias resolved.
        self.path: str = path
        scope["root_path"], scope["path"] = prefix, prefix + path
        #: The requested model, or None if it does not exist or the caller may not access it.
        self.visible_model = self.catalog.get_model_or_none(self.caller, self.model_name)
        if runtime.prediction_recorder:
            self.request_id = resolve_request_id(self.headers.get(b"x-request-id", b""))

    def _is_local(self) -> bool:
        """Return whether the request comes directly from a trusted peer on this machine."""
        scope, origins = self.scope, self.runtime.settings.cors_origin
        if not is_direct_request(self.headers, scope.get("http_version", "1.1"), origins):
            return False
        is_trusted_peer: bool | None = scope.get("state", {}).get(TRUSTED_PEER_STATE_KEY)
        if is_trusted_peer is not None:
            return is_trusted_peer
        client, server = scope.get("client"), scope.get("server")
        if not client or not server:
            return False
        # A server address without a port indicates an in-process call, such as a test client's.
        return is_trusted_local_peer(client, server) if server[1] else is_loopback(client[0])

    @property
    def loaded_model(self) -> LoadedModel:
        """The requested model. Raises `RequestError` if it is unknown or inaccessible."""
        if self.visible_model and not self._version:
            return self.visible_model
        return self.catalog.resolve_model(self.caller, self.model_name, self._version)

    @property
    def is_model_index(self) -> bool:
        """Whether the path names no model and there is no default model."""
        return self.model_name is None and self.catalog.default_model is None

    @property
    def is_csv(self) -> bool:
        """Whether the Content-Type header declares a CSV body."""
        return _parse_content_type(self.headers.get(b"content-type", b""))[0] == "text/csv"

    @property
    def charset(self) -> str | None:
        """The charset that the Content-Type header declares, if any."""
        return _parse_content_type(self.headers.get(b"content-type", b""))[1]

    @property
    def drift_monitor(self) -> DriftMonitor | None:
        """The monitor that counts this request's samples, if any."""
        return None if is_excluded_from_drift(self.headers) else self.loaded_model.drift_monitor

    def create_job(
        self,
        values: FloatArray,
        options: ScoringOptions,
        read_raw_samples: Callable[[], RawSamples] = list,
        rejected_indices: Collection[int] = (),
    ) -> ScoringJob:
        """Return the scoring job for `values`, and record its sample count.

        `read_raw_samples` returns all of the request's samples, for the log and explanations,
        including those at `rejected_indices`, which are not in `values`.
        """
        self.sample_count, recorder = len(values), self.runtime.prediction_recorder
        if is_excluded_from_drift(self.headers):
            options = options._replace(is_excluded_from_drift=True)
        if not recorder and not options.needs_explanations:
            return ScoringJob(self.loaded_model, values, options)
        total_count = len(values) + len(rejected_indices)
        sample_indices = [index for index in range(total_count) if index not in rejected_indices]
        return ScoringJob(
            self.loaded_model,
            values,
            options,
            recorder,
            self.request_id,
            read_raw_samples,
            sample_indices,
        )

    def build_response_headers(self) -> list[tuple[bytes, bytes]]:
        """Return the headers that are added to every response to this request."""
        headers = [*self.visible_model.version_headers] if self.visible_model else []
        if self.request_id:
            headers.append((b"x-request-id", self.request_id.encode()))
        if self.runtime.settings.cors_origin and b"origin" not in self.headers:
            # Otherwise a cache could serve this response, which lacks CORS headers, to a browser.
            headers.append((b"vary", b"Origin"))
        return headers


@lru_cache(maxsize=32)
def _parse_content_type(content_type: bytes) -> tuple[str, str | None]:
    """Return the media type and the charset of a Content-Type header."""
    header = Message()
    header["content-type"] = content_type.decode("latin-1")
    return header.get_content_type(), header.get_content_charset()


def resolve_request_id(client_request_id: bytes) -> str:
    """Return `client_request_id` if it is 1 to 200 printable ASCII bytes, else a random ID."""
    return (
        client_request_id.decode()
        if _REQUEST_ID_PATTERN.fullmatch(client_request_id)
        else os.urandom(16).hex()
    )


def get_request_context(scope: Scope) -> RequestContext:
    """Return the context that the gateway stored in `scope`."""
    context: RequestContext = scope["knnserve"]
    return context


async def _get_current_context(request: Request) -> RequestContext:
    return get_request_context(request.scope)


CurrentContext = Annotated[RequestContext, Depends(_get_current_context)]
