"""The /metrics route, which Prometheus scrapes."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from knnserve_app.server.errors import RequestError
from knnserve_app.server.http.error_responses import format_error
from knnserve_app.server.http.request_context import CurrentContext
from knnserve_app.server.protocols import grpc

router = APIRouter(tags=["status"])


@router.get(
    "/metrics", name="metrics", summary="Prometheus metrics", response_class=PlainTextResponse
)
async def get_metrics(request: Request, context: CurrentContext) -> Response:
    # The import is deferred to keep prometheus_client out of start-up.
    from knnserve_app.server.protocols.prometheus import format_metrics

    scoring_routes = request.app.state.scoring_routes
    paths = [route.path for route in scoring_routes if route.config.describe_operation]
    error_statuses = {path: format_error(path, RequestError(422, "", ""))[0] for path in paths}
    if context.runtime.settings.grpc_port is not None:
        error_statuses[f"/{grpc.SERVICE_NAME}/ModelInfer"] = 400
    row_service = context.runtime.row_service
    text = await asyncio.to_thread(
        format_metrics,
        context.runtime.metrics.aggregate_counts(),
        [*context.catalog.get_visible_models(context.caller).values()],
        error_statuses,
        is_trusted=context.caller.can_access_private,
        is_row_store_available=row_service.is_available if row_service else None,
    )
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")
