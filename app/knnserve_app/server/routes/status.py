"""Routes for the model list, the model card and the health checks."""

import json
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Response
from fastapi.responses import RedirectResponse
from typing_extensions import TypedDict

from knnserve.card import Card
from knnserve_app.server.http.query import EmptyQuery, parse_query
from knnserve_app.server.http.request_context import CurrentContext
from knnserve_app.server.loaded_model import LoadedModel

router = APIRouter(tags=["status"])


class Live(TypedDict):
    live: bool


class Ready(TypedDict):
    ready: bool


class ModelSummary(TypedDict):
    name: str
    version: str
    task: str


DRAINING_RESPONSES: dict[int | str, dict[str, Any]] = {
    503: {
        "model": Ready,
        "description": "The service is shutting down.",
        "content": {"application/json": {"example": {"ready": False}}},
    }
}


async def _reject_query_parameters(context: CurrentContext) -> None:
    parse_query(EmptyQuery, context.scope["query_string"])


_NO_QUERY_DEPENDENCIES = [Depends(_reject_query_parameters)]


@router.get(
    "/models", name="models", summary="List the models", dependencies=_NO_QUERY_DEPENDENCIES
)
async def list_models(context: CurrentContext) -> list[ModelSummary]:
    """List the served models. Each model's routes, page and docs are under `/models/{name}/`."""
    return [*map(summarize_model, context.catalog.get_visible_models(context.caller).values())]


def summarize_model(loaded_model: LoadedModel) -> ModelSummary:
    """Return the entry for `loaded_model` in the /models response."""
    return {
        "name": loaded_model.name,
        "version": loaded_model.version,
        "task": loaded_model.model.card["task"],
    }


@router.get("/models/{name}", include_in_schema=False)
async def redirect_to_model_page(name: str) -> Response:
    """Redirect to the path with a trailing slash, which the page's relative URLs require."""
    return RedirectResponse(f"./{quote(name, safe='')}/")


@router.get(
    "/model",
    name="model_card",
    summary="The model card",
    response_model=Card,
    dependencies=_NO_QUERY_DEPENDENCIES,
)
async def get_model_card(context: CurrentContext) -> Response:
    """Return the model's features, selected hyperparameters and test metrics."""
    return Response(json.dumps(context.loaded_model.model.card), media_type="application/json")


@router.get("/health/live", name="live", summary="Liveness probe")
async def get_liveness() -> Live:
    return {"live": True}


@router.get(
    "/health/ready",
    name="ready",
    summary="Readiness probe",
    responses=DRAINING_RESPONSES,
)
async def get_readiness(context: CurrentContext, response: Response) -> Ready:
    response.status_code = 503 if context.runtime.is_draining else 200
    return {"ready": not context.runtime.is_draining}
