"""MLflow's scoring protocol: /invocations, /ping, /health and /version."""

from importlib.metadata import version
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import PlainTextResponse

from knnserve.responses.json_schema import JsonObject
from knnserve_app.server.http.query import EmptyQuery
from knnserve_app.server.http.request_context import CurrentContext
from knnserve_app.server.http.scoring_route import (
    PendingResponse,
    RawBody,
    ScoringConfig,
    ScoringRoute,
)
from knnserve_app.server.inference import ScoringOptions
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.protocols import named_samples, prediction_lists
from knnserve_app.server.protocols.json_payloads import PAYLOAD_KEYS
from knnserve_app.server.protocols.named_samples_openapi import describe_csv_body
from knnserve_app.server.routes import status

scoring_router = APIRouter(tags=["MLflow"], route_class=ScoringRoute)
router = APIRouter(tags=["MLflow"])


def _describe_operation(loaded_model: LoadedModel, options: ScoringOptions) -> JsonObject:
    sample = loaded_model.example_sample
    example = {"dataframe_split": {"columns": [*sample], "data": [[*sample.values()]]}}
    operation = prediction_lists.describe_list_operation(loaded_model, PAYLOAD_KEYS, example)
    operation["requestBody"]["content"]["text/csv"] = describe_csv_body(loaded_model)
    return operation


@scoring_router.post("/invocations", name="invocations", summary="Predict")
@ScoringConfig(_describe_operation, estimate_decode_cost=named_samples.estimate_decode_cost)
def predict(
    context: CurrentContext, query: Annotated[EmptyQuery, Query()], body: RawBody
) -> PendingResponse:
    """Return a prediction for each sample of an MLflow JSON payload or a CSV table."""
    options = query.to_options(context.loaded_model)
    if not context.is_csv:
        return prediction_lists.create_list_response(
            prediction_lists.create_payload_job(PAYLOAD_KEYS, context, options, body)
        )
    schema = context.loaded_model.model.schema.without_optional_features()
    job, headers = named_samples.create_csv_job(context, schema, options, body)
    build_response = prediction_lists.create_list_response(job).build
    return PendingResponse(job, lambda: build_response()._replace(headers=headers))


for _name in "ping", "health":
    router.add_api_route(
        f"/{_name}", status.get_readiness, name=_name, responses=status.DRAINING_RESPONSES
    )


@router.get("/version", name="version", summary="Server version", response_class=PlainTextResponse)
async def get_server_version() -> str:
    """Return knnserve's version, as the bare text that MLflow's client reads."""
    return version("knnserve")
