"""Start-up of the server under uvicorn, in this process or in several workers."""

import os
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Protocol

import uvicorn

from knnserve.errors import KnnserveError
from knnserve_app.server.http.connection import Connection
from knnserve_app.server.http.uvicorn_internals import check_uvicorn_compatibility
from knnserve_app.server.monitoring import logs
from knnserve_app.server.process.workers import install_sighup_handler, run_workers, start_worker
from knnserve_app.server.registry.model_files import ModelSnapshots
from knnserve_app.server.runtime import SHUTDOWN_TIMEOUT_SECONDS, Runtime
from knnserve_app.server.settings import Settings

_LISTEN_BACKLOG = 2048
_LOGGING_CONFIG = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"messages": {"()": logs.AsyncLogHandler}},
    "root": {"handlers": ["messages"]},
}


class ServerApplication(Protocol):
    runtime: Runtime


def run_server(
    create_app: Callable[[Settings, ModelSnapshots | None], ServerApplication], settings: Settings
) -> None:
    """Load the models, bind the ports and serve until a signal stops the process."""
    check_uvicorn_compatibility()
    install_sighup_handler()
    with ExitStack() as stack:
        stack.callback(logs.stderr_writer.flush, 1)
        snapshots = None
        if settings.workers > 1:
            snapshots = ModelSnapshots(Path(stack.enter_context(_create_run_directory())))
            metrics_directory = settings.metrics_dir or snapshots.directory
            settings = settings.model_copy(update={"metrics_dir": metrics_directory})
        if settings.grpc_port is not None:
            grpc_address = stack.enter_context(
                reserve_port(settings.host, settings.grpc_port)
            ).getsockname()
            settings = settings.model_copy(update={"grpc_port": grpc_address[1]})
        # The parent process loads the models even when workers serve them, so that an error is
        # reported once and the compiled kernels are cached before the workers start.
        app = create_app(settings, snapshots)
        listener = stack.enter_context(create_listening_socket(settings.host, settings.port))
        if settings.grpc_port:
            logs.log_message(f"Serving gRPC on {_format_address(*grpc_address[:2])}")
        logs.log_message(_format_startup_message(app.runtime, *listener.getsockname()[:2]))
        if snapshots is None:
            uvicorn.Server(_build_uvicorn_config(app, settings)).run([listener])
        else:
            snapshots = ModelSnapshots(
                snapshots.directory, frozenset(app.runtime.model_store.models_by_stem)
            )
            del app
            factory = partial(
                start_worker, partial(create_app, settings, snapshots), snapshots.directory
            )
            run_workers(
                _build_uvicorn_config(factory, settings),
                listener,
                {snapshots.directory, metrics_directory},
            )


def _build_uvicorn_config(app: object, settings: Settings) -> uvicorn.Config:
    return uvicorn.Config(
        app,  # type: ignore[arg-type]
        factory=settings.workers > 1,
        workers=settings.workers,
        http=Connection,
        ws="none",
        lifespan="on",
        backlog=_LISTEN_BACKLOG,
        log_config=_LOGGING_CONFIG,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=settings.keep_alive_seconds,
        timeout_lame_duck=settings.drain_seconds,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        timeout_worker_healthcheck=30,
    )


def _format_startup_message(runtime: Runtime, host: str, port: int) -> str:
    catalog = runtime.model_store.catalog
    model = catalog.default_model
    description = (
        f"{model.name} (version {model.version})" if model else f"{len(catalog.models)} models"
    )
    return f"Serving {description} at http://{_format_address(host, port)}"


def _format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def create_listening_socket(host: str, port: int) -> socket.socket:
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            backlog=_LISTEN_BACKLOG,
            dualstack_ipv6=is_ipv6 and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        raise _build_listen_error(error, host, port, "--port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def reserve_port(host: str, port: int) -> socket.socket:
    """Bind a port for gRPC, whose own listeners would silently share a port that is in use."""
    reserved_socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    reserved_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        reserved_socket.bind((host, port))
    except OSError as error:
        reserved_socket.close()
        raise _build_listen_error(error, host, port, "--grpc-port") from None
    return reserved_socket


def _build_listen_error(error: OSError, host: str, port: int, option: str) -> KnnserveError:
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
    return KnnserveError(
        f"cannot listen on {host}, port {port} ({cause}). Specify a different --host or {option}."
    )


def _create_run_directory() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="knnserve-", ignore_cleanup_errors=True)
    except OSError:
        raise KnnserveError(
            "--workers requires a shared temporary directory, and none is writable. "
            "Mount one at /tmp, or set TMPDIR."
        ) from None
