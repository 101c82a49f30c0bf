"""The FastAPI route class for POST routes that score samples, and their ASGI request handling."""

from asyncio import CancelledError
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, NamedTuple, TypeVar, get_type_hints

from fastapi import APIRouter, Body
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from knnserve.errors import KnnserveError
from knnserve.responses.json_schema import JsonObject
from knnserve_app.server.errors import RequestError
from knnserve_app.server.http.query import EmptyQuery, parse_query
from knnserve_app.server.http.request_context import RequestContext, get_request_context
from knnserve_app.server.http.streaming import (
    DISCONNECTED,
    TIMED_OUT,
    BodyStream,
    EncodedResponse,
    create_body_too_large_error,
)
from knnserve_app.server.inference import ScoringJob, ScoringOptions
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.scheduler import Reservation

RawBody = Annotated[bytes, Body()]
#: Maps single-sample request bodies and their request IDs to response bodies. The response body
#: is None for a sample that fails validation.
MicroBatchScorer = Callable[[list[bytes], list[str]], list[bytes | None]]

_Handler = TypeVar("_Handler", bound=Callable[..., Any])


class PendingResponse(NamedTuple):
    """A decoded request. `build` scores `job` and encodes the response, possibly on a thread."""

    job: ScoringJob
    build: Callable[[], EncodedResponse]


@dataclass(frozen=True)
class ScoringConfig:
    """The settings of a scoring route that `router.post` has no parameter for.

    Use an instance as a decorator, below `@router.post`.
    """

    #: Takes the model and the default options, and returns the OpenAPI `requestBody` and
    #: `responses`. Without it the route is undocumented.
    describe_operation: Callable[[LoadedModel, ScoringOptions], JsonObject] | None = None
    #: Returns the reason why a model does not support the route, or None if it does.
    get_unsupported_reason: Callable[[LoadedModel], str | None] = lambda loaded_model: None
    #: Returns the cost in multiply-adds of decoding a body of `size` bytes.
    estimate_decode_cost: Callable[[RequestContext, int], float] = lambda context, size: (
        size * context.loaded_model.decode_cost_per_byte
    )
    #: Takes the context and the query. Returns None if such requests cannot be micro-batched.
    create_micro_batch_scorer: Callable[[RequestContext, Any], MicroBatchScorer | None] = (
        lambda context, query: None
    )

    def __call__(self, handler: _Handler) -> _Handler:
        vars(handler)["scoring_config"] = self
        return handler


class ScoringRoute(APIRoute):
    """A route whose function has the parameters `(context, query, body)`.

    The function decodes the body and returns a `PendingResponse`, or an `EncodedResponse`. The
    ASGI path and the fast path both call it directly, because FastAPI's dependency injection takes
    longer than a prediction and puts no bounds on queued work.
    """

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        # The schemas depend on the loaded model, so the OpenAPI route generates them on request.
        options |= {"response_model": None, "include_in_schema": False}
        super().__init__(path, endpoint, **options)
        self.decode_request: Callable[
            [RequestContext, Any, bytes], PendingResponse | EncodedResponse
        ] = endpoint
        self.config: ScoringConfig = vars(endpoint)["scoring_config"]
        self.query_type: type[EmptyQuery] = get_type_hints(endpoint)["query"]

    def validate_head(self, context: RequestContext) -> EmptyQuery:
        """Check the model, the headers and the query string, and return the parsed query."""
        loaded_model = context.loaded_model
        if reason := self.config.get_unsupported_reason(loaded_model):
            raise RequestError(404, "not_found", reason)
        check_body_headers(context)
        return parse_query(self.query_type, context.scope["query_string"], loaded_model)

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Read the body, decode and score it under the scheduler, and send the response."""
        if scope["method"] != "POST":
            await super().handle(scope, receive, send)  # FastAPI responds with status 405.
            return
        context = get_request_context(scope)
        query = self.validate_head(context)
        stream = BodyStream(context.runtime.settings, receive, send)
        try:
            with Reservation(context.runtime.scheduler, stream.cancel_on_disconnect) as reservation:
                body = await stream.read_body(reservation.reserve_bytes)
                cost = self.config.estimate_decode_cost(context, len(body))
                decode = partial(self.decode_request, context, query, body)
                decoded = await reservation.run_task(
                    cost,
                    decode,
                    is_single_sample=len(body) <= context.loaded_model.max_sample_bytes,
                )
                del body, decode  # A large body is freed before scoring starts.
                if isinstance(decoded, EncodedResponse):
                    await stream.send_response(decoded, partial(reservation.run_task, cost))
                else:
                    run_task = partial(reservation.run_job, decoded.job)
                    response = await run_task(decoded.build)
                    reservation.reserve_response_bytes(len(response.body))
                    await stream.send_response(response, run_task)
        except KnnserveError as error:
            # The fast path retries an invalid request here, so this counts it exactly once.
            if monitor := context.drift_monitor:
                monitor.record_error(error)
            raise
        except CancelledError as error:
            if (
                error.args not in ((DISCONNECTED,), (TIMED_OUT,))
                and not context.runtime.is_draining
            ):
                raise
            stream.task.uncancel()
            if error.args == (DISCONNECTED,) or stream.has_started_response:
                context.status_code = 499
            elif error.args == (TIMED_OUT,):
                raise create_timeout_error() from None
            else:
                raise _create_shutdown_error() from None
        finally:
            stream.close()


def check_body_headers(context: RequestContext) -> None:
    """Raise KnnserveError if the headers announce a body that is too large or compressed."""
    headers, max_body_bytes = context.headers, context.runtime.settings.max_body_bytes
    if int(headers.get(b"content-length", 0)) > max_body_bytes:
        raise create_body_too_large_error(max_body_bytes)
    if headers.get(b"content-encoding", b"").lower() not in (b"", b"identity"):
        raise create_content_encoding_error()


def list_scoring_routes(routers: Sequence[APIRouter]) -> list[ScoringRoute]:
    """Return the scoring routes that are declared directly on `routers`."""
    return [
        route for router in routers for route in router.routes if isinstance(route, ScoringRoute)
    ]


def create_timeout_error() -> RequestError:
    message = "reading the request body timed out. Retry the request."
    return RequestError(408, "timeout", message, ["body"], {"Connection": "close"})


def create_content_encoding_error() -> RequestError:
    message = "expected a body that is not compressed. Send it without Content-Encoding."
    return RequestError(415, "content_encoding", message, ["header", "content-encoding"])


def _create_shutdown_error() -> RequestError:
    message = "the service is shutting down. Retry the request."
    return RequestError(503, "shutting_down", message, headers={"Retry-After": "1"})
