"""The fast path, which serves small scoring requests without an asyncio task or an ASGI cycle.

A client sends the same request head (request line and headers) repeatedly, so routing,
authentication and query validation run once for each distinct head. Decoding, scoring and encoding
are done by the route, as on the ASGI path. Single samples that arrive in the same event loop
iteration are scored together as a micro-batch.

A request that is invalid or too expensive falls back to the ASGI path, which reports client errors
and schedules expensive work. Any other exception is a bug: it is logged and returns status 500.
"""

import asyncio
import logging
import re
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from time import perf_counter
from typing import NamedTuple, Protocol
from urllib.parse import unquote

import httptools

from knnserve.errors import KnnserveError
from knnserve_app.server import inference
from knnserve_app.server.http.gateway import Gateway
from knnserve_app.server.http.head_parser import InvalidHostError, RequestHead
from knnserve_app.server.http.query import EmptyQuery
from knnserve_app.server.http.request_context import (
    TRUSTED_PEER_STATE_KEY,
    RequestContext,
    resolve_request_id,
)
from knnserve_app.server.http.scoring_route import MicroBatchScorer, PendingResponse, ScoringRoute
from knnserve_app.server.http.streaming import JSON_HEADERS
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.scheduler import MAX_INLINE_COST

_logger = logging.getLogger(__name__)

_MAX_BODY_BYTES = 65_536
_MAX_HEAD_BYTES = 8_192
_MAX_CACHE_BYTES, _CACHE_ENTRY_BYTES = 2**22, 2_048
#: The budget in multiply-adds for one event loop iteration.
_ITERATION_BUDGET = 4 * MAX_INLINE_COST
#: The fixed cost of a request that is not micro-batched.
_REQUEST_OVERHEAD_COST = 1e6
#: Headers that differ in every request and do not affect routing, so the cache key omits them.
_TRACING_HEADERS = re.compile(
    rb"\r\n(?:x-request-id|x-request-start|x-correlation-id|traceparent|tracestate|baggage|b3"
    rb"|x-b3-\w+|x-amzn-trace-id|x-cloud-trace-context|x-datadog-[\w-]+|sentry-trace)"
    rb":[ -~]*(?=\r\n|\Z)",
    re.IGNORECASE,
)
#: Any POST but to /rows. Each write clears the plan cache, so the next would be routed twice.
_ELIGIBLE_REQUEST = re.compile(rb"POST (?!\S*/rows[ ?])/")
_REQUEST_ID_HEADER = re.compile(rb"\r\nx-request-id:([^\r]*)", re.IGNORECASE)
_RESPONSE_TEMPLATE = b"HTTP/1.1 200 OK\r\n%b%bcontent-length: %%d\r\n%b%%b%b\r\n%%b"
#: The sentinel for a response body after an unexpected exception. No real body is empty.
_FAILED = b""


class ClientConnection(Protocol):
    """The part of a connection that the fast path uses."""

    def get_client_host(self) -> str | None: ...

    def is_closing(self) -> bool: ...

    def encode_default_headers(self) -> bytes: ...

    def send_response(self, response: bytes, now: float) -> None: ...

    def send_internal_error(self) -> None: ...

    def fall_back_to_asgi(self) -> None: ...


#: The connection, the body, the client's X-Request-Id and the arrival time.
QueuedRequest = tuple[ClientConnection, bytes, bytes, float]
_Headers = Sequence[tuple[bytes, bytes]]


def _encode_headers(headers: _Headers) -> bytes:
    return b"".join([b"%b: %b\r\n" % header for header in headers])


class _ResponseWriter:
    """Sends, counts and logs the responses of one route and model, as the ASGI path would."""

    def __init__(self, context: RequestContext, route: ScoringRoute) -> None:
        self._runtime, self._loaded_model = context.runtime, context.loaded_model
        self._path = route.path
        version_lines = _encode_headers(self._loaded_model.version_headers)
        self._version_lines = version_lines.replace(b"%", b"%%")

    def write(
        self,
        requests: Sequence[QueuedRequest],
        request_ids: Sequence[str],
        bodies: Sequence[bytes | None],
        headers: _Headers = JSON_HEADERS,
        sample_count: int = 1,
    ) -> None:
        """Respond to each request with its body. None selects ASGI, and `_FAILED` status 500."""
        template = self._build_template(requests[0][0], headers)
        id_headers = [b"x-request-id: %b\r\n" % text.encode() for text in request_ids]
        access_log, now = self._runtime.access_log, perf_counter()
        success_count, total_seconds = 0, 0.0
        for (connection, _, _, start_time), id_header, body in zip(  # noqa: B905 (strict is slow)
            requests, id_headers or [b""] * len(bodies), bodies
        ):
            if body is None:
                connection.fall_back_to_asgi()
                continue
            if body:
                connection.send_response(template % (len(body), id_header, body), now)
                success_count, total_seconds = success_count + 1, total_seconds + now - start_time
            else:
                connection.send_internal_error()
                self._loaded_model.counters.record_requests(self._path, 500, now - start_time)
            if access_log:
                access_log.log_request(
                    client=connection.get_client_host(),
                    method="POST",
                    route=self._path,
                    status=200 if body else 500,
                    duration_seconds=now - start_time,
                    sample_count=sample_count,
                    model_name=self._loaded_model.name,
                    model_version=self._loaded_model.version,
                )
        if success_count:
            mean_seconds = total_seconds / success_count
            self._loaded_model.counters.record_requests(
                self._path, 200, mean_seconds, success_count
            )

    def log_exception(self) -> None:
        _logger.exception("unexpected exception on the fast path for POST %s", self._path)

    def _build_template(self, connection: ClientConnection, headers: _Headers) -> bytes:
        """Return a format string for the body's length, the request ID header and the body."""
        return _RESPONSE_TEMPLATE % (
            connection.encode_default_headers(),
            _encode_headers(headers),
            self._version_lines,
            b"vary: Origin\r\n" if self._runtime.settings.cors_origin else b"",
        )


class RequestQueue:
    """Requests with the same head, each passed to the route's function on the event loop."""

    def __init__(
        self, context: RequestContext, route: ScoringRoute, query: EmptyQuery, decode_cost: float
    ) -> None:
        self._context, self._route, self._query = context, route, query
        self._decode_cost = _REQUEST_OVERHEAD_COST + decode_cost
        self._writer = _ResponseWriter(context, route)
        self.requests: list[QueuedRequest] = []

    def process_requests(self, budget: float) -> float:
        """Respond to the queued requests within `budget`, and return the remaining budget."""
        requests, self.requests = self.requests, []
        context, results = self._context, []
        has_ids = bool(context.runtime.prediction_recorder)
        for request in requests:
            if has_ids:  # The route may replace this ID with one from the body.
                context.request_id = resolve_request_id(request[2])
            body, headers, cost = (
                self._call_route(request[1]) if budget > 0 else (None, JSON_HEADERS, 0)
            )
            budget -= cost
            results.append((request, context.request_id, body, (headers, context.sample_count)))
        # Consecutive socket writes cost less than writes interleaved with scoring, and responses
        # with the same headers and sample count share one template and one metrics update.
        for (headers, sample_count), group in groupby(results, itemgetter(3)):
            group_requests, request_ids, bodies, _ = zip(*group, strict=True)
            self._writer.write(
                group_requests, request_ids if has_ids else (), bodies, headers, sample_count
            )
        return budget

    def _call_route(self, body: bytes) -> tuple[bytes | None, _Headers, float]:
        """Return the response body (see `_ResponseWriter.write`), its headers and its cost."""
        try:
            decoded = self._route.decode_request(self._context, self._query, body)
            if (
                isinstance(decoded, PendingResponse)
                and (cost := decoded.job.cost) <= MAX_INLINE_COST
            ):
                response = decoded.build()  # A job this cheap is never streamed.
                return response.body, response.headers, self._decode_cost + cost
        except KnnserveError:
            pass  # The ASGI path formats client errors.
        except Exception:
            self._writer.log_exception()
            return _FAILED, JSON_HEADERS, self._decode_cost
        return None, JSON_HEADERS, self._decode_cost


class MicroBatchQueue:
    """Single-sample requests for one model, route and query, which are scored together."""

    def __init__(
        self,
        context: RequestContext,
        route: ScoringRoute,
        query: EmptyQuery,
        scorer: MicroBatchScorer,
    ) -> None:
        self._runtime, self._loaded_model = context.runtime, context.loaded_model
        self._scorer = scorer
        self._options = query.to_options(context.loaded_model)
        self._max_batch_size = context.create_job(
            context.loaded_model.example_values, self._options
        ).block_size
        self._writer = _ResponseWriter(context, route)
        self._thread_task: asyncio.Task[None] | None = None
        self.requests: list[QueuedRequest] = []

    def process_requests(self, budget: float) -> float:
        """Score the queue, on a thread if it exceeds `budget`, and return the remaining budget."""
        if self._thread_task:
            return budget
        requests = self.requests
        bodies = [request[1] for request in requests]
        cost = inference.estimate_scoring_cost(self._loaded_model, self._options, len(bodies))
        cost += sum(map(len, bodies)) * self._loaded_model.decode_cost_per_byte
        if cost > budget:
            self._thread_task = asyncio.create_task(self._process_on_thread())
            return budget
        self.requests, request_ids = [], self._assign_request_ids(requests)
        self._writer.write(requests, request_ids, self._score_bodies(bodies, request_ids))
        return budget - cost

    async def _process_on_thread(self) -> None:
        loop, executor = asyncio.get_running_loop(), self._runtime.scheduler.single_sample_executor
        while self.requests:
            batch = self.requests[: self._max_batch_size]
            del self.requests[: self._max_batch_size]
            if requests := [request for request in batch if not request[0].is_closing()]:
                bodies = [request[1] for request in requests]
                request_ids = self._assign_request_ids(requests)
                results = await loop.run_in_executor(
                    executor, self._score_bodies, bodies, request_ids
                )
                self._writer.write(requests, request_ids, results)
        self._thread_task = None

    def _assign_request_ids(self, requests: list[QueuedRequest]) -> list[str]:
        return (
            [resolve_request_id(request[2]) for request in requests]
            if self._runtime.prediction_recorder
            else []
        )

    def _score_bodies(self, bodies: list[bytes], request_ids: list[str]) -> list[bytes | None]:
        try:
            return self._scorer(bodies, request_ids)
        except KnnserveError:
            return [None] * len(bodies)
        except Exception:
            self._writer.log_exception()
        if len(bodies) == 1:
            return [_FAILED]
        # Scoring each sample separately keeps one client's sample from failing the others.
        return [
            self._score_bodies([body], request_ids[index : index + 1])[0]
            for index, body in enumerate(bodies)
        ]


class DispatchPlan(NamedTuple):
    """The queues for a request head. A request that fits neither takes the ASGI path."""

    content_length: int
    single_sample_queue: MicroBatchQueue | None
    default_queue: RequestQueue | None
    client_request_id: bytes


class _RetryLater(Exception):
    """The head cannot use the fast path yet, so that result must not be cached."""


class FastPath:
    """Caches a dispatch plan for each request head, and runs the queues that have requests."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self.runtime = gateway, gateway.runtime
        #: Indexed by whether the peer is a trusted local user, then by head. None means ASGI.
        self.plans: tuple[dict[bytes, DispatchPlan | None], ...] = {}, {}
        self._micro_batch_queues: dict[tuple[LoadedModel, str, bytes], MicroBatchQueue] = {}
        self._cache_bytes = 0
        self._ready_queues: list[MicroBatchQueue | RequestQueue] = []
        self.runtime.model_store.catalog_listeners.append(self._clear_cache)

    def get_plan(self, head: bytes, *, is_trusted_peer: bool) -> DispatchPlan | None:
        """Return the plan for `head`, which excludes the final blank line, and cache it."""
        if len(head) > _MAX_HEAD_BYTES or not _ELIGIBLE_REQUEST.match(head):
            return None
        key, plans = _TRACING_HEADERS.sub(b"", head), self.plans[is_trusted_peer]
        plan = plans[key] if key in plans else self._cache_plan(key, is_trusted_peer)
        if (
            plan
            and self.runtime.prediction_recorder
            and (request_ids := _REQUEST_ID_HEADER.findall(head))
        ):
            return plan._replace(client_request_id=request_ids[-1].strip(b" \t"))
        return plan

    def schedule_queue(self, queue: MicroBatchQueue | RequestQueue) -> None:
        """Process `queue` once the event loop has read all the sockets that are ready."""
        if not self._ready_queues:
            asyncio.get_running_loop().call_soon(self._process_queues)
        self._ready_queues.append(queue)

    def _process_queues(self) -> None:
        queues, self._ready_queues, budget = self._ready_queues, [], _ITERATION_BUDGET
        for queue in queues:
            if queue.requests:
                budget = queue.process_requests(budget)

    def _clear_cache(self) -> None:
        for plans in self.plans:
            plans.clear()
        self._micro_batch_queues.clear()
        self._cache_bytes = 0

    def _cache_plan(self, head: bytes, is_trusted_peer: bool) -> DispatchPlan | None:
        if self._cache_bytes > _MAX_CACHE_BYTES:
            self._clear_cache()
        try:
            plan = self._build_plan(RequestHead(head), is_trusted_peer)
        except _RetryLater:
            return None
        except (
            KnnserveError,
            InvalidHostError,
            UnicodeDecodeError,
            httptools.HttpParserError,
            httptools.HttpParserUpgrade,
        ):
            plan = None
        except Exception:
            _logger.exception("unexpected exception while routing a request on the fast path")
            plan = None
        self._cache_bytes += len(head) + _CACHE_ENTRY_BYTES
        self.plans[is_trusted_peer][head] = plan
        return plan

    def _build_plan(self, head: RequestHead, is_trusted_peer: bool) -> DispatchPlan | None:
        if not head.is_simple:
            return None
        url = httptools.parse_url(head.url)
        scope = {
            "method": "POST",
            "path": unquote(url.path.decode("ascii")),
            "query_string": url.query or b"",
            "headers": head.headers,
            "state": {TRUSTED_PEER_STATE_KEY: is_trusted_peer},
        }
        context = RequestContext(self.runtime, scope)
        context.is_fast_path = True
        route, headers = self._gateway.find_route(context), context.headers
        content_length = int(headers.get(b"content-length", 0))
        if not (route and 0 < content_length <= _MAX_BODY_BYTES):
            return None
        if b"origin" in headers and self.runtime.settings.cors_origin:
            return None
        query = route.validate_head(context)
        decode_cost = route.config.estimate_decode_cost(context, content_length)
        if decode_cost > MAX_INLINE_COST:
            if content_length <= context.loaded_model.max_sample_bytes:
                raise _RetryLater  # A short CSV body is expensive only until its reader is loaded.
            return None

        single_sample_queue = default_queue = None
        if scorer := route.config.create_micro_batch_scorer(context, query):
            key = context.loaded_model, route.path, url.query or b""
            if key not in self._micro_batch_queues:
                self._micro_batch_queues[key] = MicroBatchQueue(context, route, query, scorer)
            single_sample_queue = self._micro_batch_queues[key]
        # With errors=each even a cheap response can be long enough to need streaming.
        if not query.to_options(context.loaded_model).reports_errors_per_sample:
            default_queue = RequestQueue(context, route, query, decode_cost)
        return DispatchPlan(
            content_length, single_sample_queue, default_queue, headers.get(b"x-request-id", b"")
        )
