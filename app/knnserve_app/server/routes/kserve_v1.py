"""KServe's V1 protocol, under /v1/models."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response
from typing_extensions import TypedDict

from knnserve.responses.json_schema import (
    JsonObject,
    create_array_schema,
    create_object_schema,
    create_reference,
    describe_json_content,
)
from knnserve_app.server.http.query import EmptyQuery, V1ExplainQuery
from knnserve_app.server.http.request_context import CurrentContext
from knnserve_app.server.http.scoring_route import (
    PendingResponse,
    RawBody,
    ScoringConfig,
    ScoringRoute,
)
from knnserve_app.server.inference import ScoringOptions
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.protocols import prediction_lists
from knnserve_app.server.protocols.named_samples import EXPLANATION
from knnserve_app.server.protocols.named_samples_openapi import get_example_response
from knnserve_app.server.routes import status
from knnserve_app.server.routes.open_inference import ModelReady, get_model_readiness

MODELS_PATH, MODEL_PATH = "/v1/models", "/v1/models/{name}"
_PAYLOAD_KEYS = "instances", "inputs"

scoring_router = APIRouter(tags=["KServe V1"], route_class=ScoringRoute)
router = APIRouter(tags=["KServe V1"])


class ModelNames(TypedDict):
    models: list[str]


def _describe_operation(loaded_model: LoadedModel, options: ScoringOptions) -> JsonObject:
    return prediction_lists.describe_list_operation(
        loaded_model, _PAYLOAD_KEYS, {"instances": [loaded_model.example_sample]}
    )


def _describe_explain_operation(loaded_model: LoadedModel, options: ScoringOptions) -> JsonObject:
    explanations = create_array_schema(create_reference(EXPLANATION.schema_name))
    response = describe_json_content(
        create_object_schema({"explanations": explanations}),
        "An explanation for each sample, in order.",
    )
    if example := get_example_response(EXPLANATION, loaded_model, options):
        response["content"]["application/json"]["example"] = {"explanations": [example]}
    return _describe_operation(loaded_model, options) | {"responses": {"200": response}}


@scoring_router.post("/v1/models/{name}:predict", name="v1_predict", summary="Predict")
@ScoringConfig(_describe_operation)
def predict(
    context: CurrentContext, query: Annotated[EmptyQuery, Query()], body: RawBody
) -> PendingResponse:
    """Return a prediction for each instance."""
    job = prediction_lists.create_payload_job(
        _PAYLOAD_KEYS, context, query.to_options(context.loaded_model), body
    )
    return prediction_lists.create_list_response(job)


@scoring_router.post("/v1/models/{name}:explain", name="v1_explain", summary="Explain")
@ScoringConfig(_describe_explain_operation)
def explain_predictions(
    context: CurrentContext, query: Annotated[V1ExplainQuery, Query()], body: RawBody
) -> PendingResponse:
    """Return the same object as /explain for each instance."""
    job = prediction_lists.create_payload_job(
        _PAYLOAD_KEYS, context, query.to_options(context.loaded_model), body
    )
    return prediction_lists.create_list_response(
        job, "explanations", context.loaded_model.get_renderer(EXPLANATION.fields)
    )


@router.get(MODELS_PATH, name="v1_models", summary="List the model names")
async def list_model_names(context: CurrentContext) -> ModelNames:
    return {"models": [*context.catalog.get_visible_models(context.caller)]}


@router.get(
    MODEL_PATH, name="v1_model_ready", summary="Model ready", responses=status.DRAINING_RESPONSES
)
async def get_v1_model_readiness(context: CurrentContext, response: Response) -> ModelReady:
    # The router treats these suffixes as part of the model's name.
    if context.path.endswith((":predict", ":explain")):
        raise HTTPException(405, headers={"Allow": "POST"})
    return await get_model_readiness(context, response)
