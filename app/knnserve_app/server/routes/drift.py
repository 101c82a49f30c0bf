"""The /drift route, which compares a model's recent samples with its reference rows."""

import json

from fastapi import APIRouter, Response
from pydantic import TypeAdapter

from knnserve.responses.json_schema import JsonObject, create_reference, describe_json_content
from knnserve_app.server.errors import RequestError
from knnserve_app.server.http.query import EmptyQuery, parse_query
from knnserve_app.server.http.request_context import CurrentContext
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.monitoring.drift_monitor import LiveDriftReport

DRIFT_PATH = "/drift"

router = APIRouter()


# FastAPI would build a declared response model at start-up, so `describe_drift_route` documents it.
@router.get(DRIFT_PATH, include_in_schema=False)
def get_drift(context: CurrentContext) -> Response:
    loaded_model = context.loaded_model
    parse_query(EmptyQuery, context.scope["query_string"])
    report = build_live_report(loaded_model)
    return Response(
        json.dumps(report), headers={"Cache-Control": "no-store"}, media_type="application/json"
    )


def build_live_report(loaded_model: LoadedModel) -> LiveDriftReport:
    """Return the model's drift report, or raise `RequestError`. This function blocks."""
    if loaded_model.drift_monitor is None:
        message = "drift monitoring is off. Set --drift-window-seconds to a positive number."
        raise RequestError(404, "not_found", message)
    if (report := loaded_model.drift_monitor.build_report()) is None:
        message = "drift monitoring failed for this model. See the server log for details."
        raise RequestError(500, "internal_error", message)
    return report


def describe_drift_route() -> JsonObject:
    """Return the OpenAPI path item of the route, by its path."""
    content = describe_json_content(create_reference(LiveDriftReport.__name__), "The drift report.")
    operation = {
        "tags": ["status"],
        "summary": "Data drift and estimated scores",
        "description": "Compare the recent samples of all workers with the reference rows.",
        "operationId": "drift",
        "responses": {"200": content},
    }
    return {DRIFT_PATH: {"get": operation}}


def describe_drift_schemas() -> JsonObject:
    """Return the OpenAPI schemas of the route's response, by name."""
    schema = TypeAdapter(LiveDriftReport).json_schema(ref_template="#/components/schemas/{model}")
    definitions: JsonObject = schema.pop("$defs")
    return definitions | {LiveDriftReport.__name__: schema}
