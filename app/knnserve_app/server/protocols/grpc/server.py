"""A worker's gRPC server, which applies access control, limits and metrics to every call."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from time import perf_counter
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from knnserve.errors import KnnserveError
from knnserve_app.server.auth.local_requests import is_direct_request, is_trusted_local_peer
from knnserve_app.server.errors import create_bad_request_error, to_request_error
from knnserve_app.server.http.request_context import resolve_request_id
from knnserve_app.server.http.scoring_route import create_timeout_error
from knnserve_app.server.http.streaming import create_body_too_large_error
from knnserve_app.server.monitoring.drift_monitor import is_excluded_from_drift
from knnserve_app.server.protocols.grpc import SERVICE_NAME
from knnserve_app.server.protocols.grpc.methods import (
    COPY_COST_PER_BYTE,
    RPC_METHODS,
    CallContext,
    RpcMethod,
)
from knnserve_app.server.row_status import REVISION_HEADER
from knnserve_app.server.runtime import SHUTDOWN_TIMEOUT_SECONDS, Runtime
from knnserve_app.server.scheduler import Reservation

ServicerContext = Any  # The type stubs of grpc.aio.ServicerContext are incomplete.

#: The gRPC code for each HTTP status of the /v2 routes. The metrics record the HTTP status.
_GRPC_STATUS_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    500: StatusCode.INTERNAL,
    503: StatusCode.UNAVAILABLE,
}
#: Clients drop trailers larger than 8 KiB, and percent-encoding can triple the size.
_MAX_DETAIL_BYTES = 2_400
_MAX_INLINE_MESSAGE_BYTES = 65_536
_MAX_CONCURRENT_STREAMS = 128
_MAX_PENDING_CALLS = 32_768
_GOAWAY_MARGIN_SECONDS = 0.2


@asynccontextmanager
async def run_grpc_server(runtime: Runtime) -> AsyncIterator[None]:
    """Serve gRPC on `grpc_port` while the context is active, then shut down gracefully."""
    settings = runtime.settings
    options = {
        "grpc.max_receive_message_length": settings.max_body_bytes,
        # A client queues the calls past this limit, so one connection cannot exceed max_queue.
        "grpc.max_concurrent_streams": min(_MAX_CONCURRENT_STREAMS, settings.max_queue),
        # By default a finished stream counts against that limit until it is deallocated. The
        # client cannot know when that is, so gRPC would reject the queued calls that follow.
        "grpc.http.overload_protection": 0,
        # By default gRPC cancels calls at random once 1,000 wait for the event loop.
        "grpc.server.max_pending_requests": _MAX_PENDING_CALLS,
        "grpc.server.max_pending_requests_hard_limit": _MAX_PENDING_CALLS,
        "grpc.max_connection_idle_ms": min(settings.keep_alive_seconds * 1000, 2**31 - 1),
        "grpc.compression_enabled_algorithms_bitset": 1 << grpc.Compression.NoCompression,
        # `metrics_dir` is set when there are several workers, which all listen on the same port.
        "grpc.so_reuseport": int(settings.metrics_dir is not None),
    }
    server = grpc.aio.server(options=[*options.items()])
    # gRPC would bind every address of a host name, whereas the HTTP server binds only one.
    host = f"[{settings.host}]" if ":" in settings.host else socket.gethostbyname(settings.host)
    port = server.add_insecure_port(f"{host}:{settings.grpc_port}")
    dispatcher = _CallDispatcher(runtime, host.strip("[]"), port)
    # A unary request has the same wire format as a stream of one message. A streaming handler
    # can authorize the call before it reads that message.
    handlers: dict[str, Any] = {
        name: grpc.stream_unary_rpc_method_handler(
            partial(dispatcher.handle_call, f"/{SERVICE_NAME}/{name}", method)
        )
        for name, method in RPC_METHODS.items()
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])
    await server.start()
    drain_task = asyncio.create_task(_drain_server(runtime, server, dispatcher))
    try:
        yield
    finally:
        await (drain_task if runtime.is_draining else server.stop(SHUTDOWN_TIMEOUT_SECONDS))
        drain_task.cancel()


async def _drain_server(
    runtime: Runtime, server: grpc.aio.Server, dispatcher: "_CallDispatcher"
) -> None:
    """Stop accepting calls when HTTP stops listening, so that both have the same deadline."""
    while not runtime.is_draining:
        await asyncio.sleep(0.1)
    await asyncio.sleep(runtime.settings.drain_seconds)
    # gRPC cancels a call that races with its GOAWAY frame, and clients do not retry it. A client
    # that is waiting for a response starts no new call, so responses are delayed from shortly
    # before the GOAWAY until shortly after it.
    dispatcher.resume_event = asyncio.Event()
    await asyncio.sleep(_GOAWAY_MARGIN_SECONDS)
    asyncio.get_running_loop().call_later(_GOAWAY_MARGIN_SECONDS, dispatcher.resume_event.set)
    await server.stop(SHUTDOWN_TIMEOUT_SECONDS)


def _format_error(error: KnnserveError) -> tuple[int, str]:
    """Return the HTTP status code and the message for `error`.

    This is a separate function because a local variable holding the error, in a frame of its
    traceback, would form a reference cycle that keeps the request and the model alive.
    """
    request_error = to_request_error(error)
    status = request_error.status if request_error.status in _GRPC_STATUS_CODES else 400
    return status, str(request_error)


class _CallDispatcher:
    """Authenticates each call, runs its handler and records the outcome."""

    def __init__(self, runtime: Runtime, host: str, port: int) -> None:
        self._runtime, self._address = runtime, (host, port)
        #: During shutdown, responses are delayed until this event is set.
        self.resume_event: asyncio.Event | None = None

    async def handle_call(
        self, route: str, method: RpcMethod, _: object, context: ServicerContext
    ) -> bytes:
        """Return the serialized response to one call, after any delay for shutdown."""
        response = await self._process_call(route, method, context)
        if self.resume_event:
            await self.resume_event.wait()
        return response

    async def _process_call(self, route: str, method: RpcMethod, context: ServicerContext) -> bytes:
        """Return the serialized response, or set an error status on `context` and return b""."""
        runtime, start_time = self._runtime, perf_counter()
        status = 499  # This is recorded if the client cancels the call.
        metadata = {
            key.encode(): value.encode() if isinstance(value, str) else value
            for key, value in context.invocation_metadata()
        }
        is_local = runtime.access_policy.is_local_only and self._is_local(context, metadata)
        caller = runtime.access_policy.authenticate_request(
            metadata.get(b"authorization", b""), is_local=is_local
        )
        reservation = Reservation(runtime.scheduler)
        client_request_id = metadata.get(b"x-request-id", b"")
        call = CallContext(
            runtime,
            runtime.model_store.catalog,
            caller,
            reservation,
            client_request_id,
            is_excluded_from_drift(metadata),
        )
        if runtime.prediction_recorder:
            call.request_id = resolve_request_id(client_request_id)
        try:
            with reservation:
                if not (method.is_public or call.catalog.is_authorized(caller)):
                    raise caller.build_access_error()
                response = await method.handler(call, await _read_request(call, method, context))
            status = 200
            return response.SerializeToString()
        except KnnserveError as error:
            status, detail = _format_error(error)
        except Exception:
            logging.exception("A gRPC call failed")
            status, detail = 500, "internal server error. See the server log for details."
        finally:
            if trailing_metadata := _build_trailing_metadata(call):
                context.set_trailing_metadata(trailing_metadata)
            runtime.record_request(
                call.loaded_model,
                client=_parse_peer_address(context)[0] if runtime.access_log else None,
                method="POST",
                route=route,
                status=status,
                duration_seconds=perf_counter() - start_time,
                sample_count=call.sample_count,
            )
        context.set_code(_GRPC_STATUS_CODES[status])
        context.set_details(detail.encode()[:_MAX_DETAIL_BYTES].decode(errors="ignore"))
        return b""

    def _is_local(self, context: ServicerContext, metadata: dict[bytes, bytes]) -> bool:
        """Return whether the call comes directly from a trusted peer on this machine.

        gRPC does not identify connections, so the operating system is queried for every call. It
        does not expose the Host header either, which is safe because browsers cannot call gRPC.
        """
        is_direct = is_direct_request(metadata | {b"host": b"localhost"}, "2", ())
        return is_direct and is_trusted_local_peer(_parse_peer_address(context), self._address)


def _build_trailing_metadata(call: CallContext) -> list[tuple[str, str]]:
    metadata = [("x-request-id", call.request_id)] if call.request_id else []
    if call.loaded_model and (row_status := call.loaded_model.row_status):
        metadata.append((REVISION_HEADER.lower(), str(row_status.revision)))
    return metadata


def _parse_peer_address(context: ServicerContext) -> tuple[str, int]:
    """Return the host and port from a peer such as ipv4:127.0.0.1:5000 or ipv6:%5B::1%5D:5000."""
    host, _, port = unquote(context.peer().partition(":")[2]).rpartition(":")
    return host.strip("[]"), int(port or 0)


async def _read_request(call: CallContext, method: RpcMethod, context: ServicerContext) -> Message:
    """Read and parse the request message, enforcing the I/O timeout and the size limits."""
    settings = call.runtime.settings
    try:
        async with asyncio.timeout(settings.stall_seconds):
            body = await context.read()
    except TimeoutError:
        raise create_timeout_error() from None
    if body is grpc.aio.EOF:  # The message was too large for gRPC, or the client disconnected.
        raise create_body_too_large_error(settings.max_body_bytes)
    call.message_bytes = len(body)
    try:
        if call.message_bytes <= _MAX_INLINE_MESSAGE_BYTES:
            return method.request_type.FromString(body)
        call.reservation.reserve_bytes(call.message_bytes - _MAX_INLINE_MESSAGE_BYTES)
        parse_message = partial(method.request_type.FromString, body)
        return await call.reservation.run_task(
            call.message_bytes * COPY_COST_PER_BYTE, parse_message
        )
    except DecodeError:
        raise create_bad_request_error(
            f"expected a message of the type {method.request_type.__name__}, "
            f"found {len(body):,} bytes that do not parse as one"
        ) from None
