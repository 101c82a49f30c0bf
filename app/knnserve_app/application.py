"""The FastAPI application. /predict, /proba, /neighbors and /explain are defined in
server/routes/predictions.py."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from knnserve.errors import KnnserveError
from knnserve_app import web
from knnserve_app.server.auth.policy import FULL_ACCESS
from knnserve_app.server.http import error_responses
from knnserve_app.server.http.fast_path import FastPath
from knnserve_app.server.http.gateway import Gateway
from knnserve_app.server.http.scoring_route import list_scoring_routes
from knnserve_app.server.protocols.grpc import loader
from knnserve_app.server.protocols.named_samples import SKIPPED_ROWS_HEADER
from knnserve_app.server.protocols.open_inference.request import JSON_LENGTH_HEADER
from knnserve_app.server.registry.model_files import ModelSnapshots
from knnserve_app.server.routes import (
    drift,
    kserve_v1,
    metrics,
    mlflow,
    open_inference,
    openapi,
    predictions,
    rows,
    sagemaker,
    status,
    vertex,
)
from knnserve_app.server.row_status import REVISION_HEADER
from knnserve_app.server.runtime import Runtime
from knnserve_app.server.settings import Settings, read_settings

_ROUTERS = (
    predictions.router,
    open_inference.scoring_router,
    kserve_v1.scoring_router,
    mlflow.scoring_router,
    sagemaker.scoring_router,
    vertex.scoring_router,
    rows.router,
    status.router,
    metrics.router,
    drift.router,
    openapi.router,
    open_inference.router,
    kserve_v1.router,
    mlflow.router,
    sagemaker.router,
    web.router,
)


class Application(FastAPI):
    """A FastAPI application that passes every request through the `Gateway` first."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(
            title="knnserve",
            openapi_url=None,
            redirect_slashes=False,
            lifespan=self._manage_lifespan,
            generate_unique_id_function=lambda route: route.name,
            # The server exposes Prometheus metrics and must not export telemetry.
            telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        )
        self.runtime = runtime
        self.state.scoring_routes = list_scoring_routes(_ROUTERS)
        for router in _ROUTERS:
            self.include_router(router)
        for exception_type in HTTPException, KnnserveError:
            self.add_exception_handler(exception_type, error_responses.handle_exception)

        self._gateway = Gateway(
            runtime, self.state.scoring_routes, [rows.write_route], super().__call__
        )
        self.fast_path = FastPath(self._gateway)
        self._cors: ASGIApp | None = None
        if runtime.settings.cors_origin:
            self._cors = CORSMiddleware(
                self._gateway,
                allow_origins=runtime.settings.cors_origin,
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                expose_headers=[
                    "X-Model-Version",
                    "Retry-After",
                    "X-Request-Id",
                    JSON_LENGTH_HEADER,
                    REVISION_HEADER,
                    SKIPPED_ROWS_HEADER,
                ],
            )

    @asynccontextmanager
    async def _manage_lifespan(self, app: object) -> AsyncIterator[None]:
        is_grpc_enabled = self.runtime.settings.grpc_port is not None
        async with (
            self.runtime.lifespan(app),
            loader.import_grpc_server()(self.runtime) if is_grpc_enabled else nullcontext(),
        ):
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Only some versions of Starlette add `Vary: Origin` when the request has no Origin header,
        # so such requests bypass the middleware and the gateway adds that header.
        if self._cors and b"origin" in dict(scope.get("headers", ())):
            await self._cors(scope, receive, send)
        else:
            await self._gateway(scope, receive, send)

    def openapi(self) -> dict[str, object]:
        """Return the OpenAPI document of the default model."""
        return openapi.build_openapi_document(
            self, self.runtime.model_store.catalog.resolve_model(FULL_ACCESS, None)
        )


def create_app(
    settings: Settings | None = None, snapshots: ModelSnapshots | None = None
) -> Application:
    """Load and warm up the models, and return the ASGI application that serves them.

    Without `settings`, the `KNNSERVE_*` environment variables are read. `snapshots` stores copies
    of the served model files, which are shared when there are several workers.
    """
    settings = settings or read_settings()
    if settings.grpc_port is not None:
        # Report a missing gRPC dependency before spending time on loading models.
        loader.import_grpc_server()
    return Application(Runtime(settings, snapshots))
