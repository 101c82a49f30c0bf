"""ASGI middleware for all HTTP requests: access control, error formatting, metrics and logs."""

import re
from collections.abc import Awaitable, Sequence
from time import perf_counter

from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from knnserve.errors import KnnserveError
from knnserve_app.server.http import error_responses
from knnserve_app.server.http.request_context import RequestContext
from knnserve_app.server.http.scoring_route import ScoringRoute
from knnserve_app.server.platforms.environment import SAGEMAKER_PING_PATH
from knnserve_app.server.runtime import Runtime

_HEALTH_CHECK_PATHS = frozenset(
    [
        *("/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready"),
        *("/health", "/ping", SAGEMAKER_PING_PATH, "/execution-parameters"),
    ]
)
_STATIC_PAGE_PATHS = frozenset(["/", "/docs", "/docs/"])
_PUBLIC_PATH_PATTERN = re.compile(r"/static/.*|/models/[^/]+")


def is_public_path(path: str) -> bool:
    """Return whether `path` is a health check, static file or page that has no model data."""
    return (
        path in _HEALTH_CHECK_PATHS
        or path in _STATIC_PAGE_PATHS
        or _PUBLIC_PATH_PATTERN.fullmatch(path) is not None
    )


class Gateway:
    """Checks access, dispatches the request and records its outcome.

    A request for one of `scoring_routes` or `direct_routes` is dispatched directly, because
    FastAPI's routing and middleware take longer than a prediction. Every other request goes to
    `application`.
    """

    def __init__(
        self,
        runtime: Runtime,
        scoring_routes: Sequence[ScoringRoute],
        direct_routes: Sequence[Route],
        application: ASGIApp,
    ) -> None:
        self.runtime, self._application = runtime, application
        self._static_routes = {
            route.path: route for route in scoring_routes if "{" not in route.path
        }
        self._parameterized_routes = [route for route in scoring_routes if "{" in route.path]
        self._direct_routes = {
            (method, route.path): route for route in direct_routes for method in route.methods or ()
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._application(scope, receive, send)
            return
        start_time = perf_counter()
        context = scope["knnserve"] = RequestContext(self.runtime, scope)
        direct_route = self.find_route(context) or self._direct_routes.get(
            (scope["method"], context.path)
        )

        def send_with_headers(message: Message) -> Awaitable[None]:
            if "status" in message:
                context.status_code = message["status"]
                message["headers"] = [*message["headers"], *context.build_response_headers()]
            return send(message)

        try:
            _check_access(context)
            await (direct_route.handle if direct_route else self._application)(
                scope, receive, send_with_headers
            )
        except KnnserveError as error:
            await error_responses.build_error_response(context, error)(
                scope, receive, send_with_headers
            )
        finally:
            del scope["knnserve"]  # Break the reference cycle between scope and context.
            route = getattr(direct_route or scope.get("route"), "path", "other")
            client = scope.get("client")
            self.runtime.record_request(
                context.visible_model,
                client=client and client[0],
                method=scope["method"],
                route=route,
                status=context.status_code,
                duration_seconds=perf_counter() - start_time,
                sample_count=context.sample_count,
            )

    def find_route(self, context: RequestContext) -> ScoringRoute | None:
        """Return the scoring route that matches the request's method and path, if any."""
        if context.scope["method"] != "POST":
            return None
        path = context.path
        matching_routes = (
            route for route in self._parameterized_routes if route.path_regex.match(path)
        )
        return self._static_routes.get(path) or next(matching_routes, None)


def _check_access(context: RequestContext) -> None:
    """Raise `RequestError` if the caller is unauthorized or the named model does not exist."""
    if context.visible_model:
        return
    caller, catalog = context.caller, context.catalog
    # A caller without full access gets the static pages under any model name, so that the status
    # code does not reveal which models exist.
    if is_public_path(context.path) and not caller.can_access_private:
        return
    if context.model_name is not None or not catalog.is_authorized(caller):
        catalog.resolve_model(caller, context.model_name)
