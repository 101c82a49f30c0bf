"""Lazy import of the gRPC server, whose dependencies are an optional extra."""

import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from knnserve.errors import KnnserveError
from knnserve_app.server.runtime import Runtime


def import_grpc_server() -> Callable[[Runtime], AbstractAsyncContextManager[None]]:
    """Return `run_grpc_server`, or raise `KnnserveError` if the grpc extra is not installed."""
    # gRPC's C core would otherwise write directly to stderr, and block if that pipe is full.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        from knnserve_app.server.protocols.grpc.server import run_grpc_server
    except ModuleNotFoundError as error:
        raise KnnserveError(
            f"--grpc-port requires the package {error.name}, which is not installed. "
            "Install the extra: pip install 'knnserve[grpc]'."
        ) from None
    return run_grpc_server
