"""The Open Inference Protocol (KServe V2) over HTTP, under /v2."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from typing_extensions import TypedDict

from knnserve_app.server.http.query import EmptyQuery
from knnserve_app.server.http.request_context import CurrentContext
from knnserve_app.server.http.scoring_route import (
    PendingResponse,
    RawBody,
    ScoringConfig,
    ScoringRoute,
)
from knnserve_app.server.protocols.open_inference import openapi_schemas, outputs
from knnserve_app.server.protocols.open_inference.http_encoding import score_tensors
from knnserve_app.server.routes import status

MODEL_PATH, VERSION_PATH = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"

scoring_router = APIRouter(tags=["Open Inference Protocol"], route_class=ScoringRoute)
router = APIRouter(tags=["Open Inference Protocol"])


class ModelReady(TypedDict):
    name: str
    ready: bool


@scoring_router.post(f"{VERSION_PATH}/infer", name="infer_version", summary="Infer")
@scoring_router.post(f"{MODEL_PATH}/infer", name="infer", summary="Infer")
@ScoringConfig(openapi_schemas.describe_infer_operation)
def run_inference(
    context: CurrentContext, query: Annotated[EmptyQuery, Query()], body: RawBody
) -> PendingResponse:
    """Run inference. With `Inference-Header-Content-Length`, binary tensors follow the JSON."""
    return score_tensors(context, body)


@router.get("/v2", name="server_metadata", summary="Server metadata")
async def get_server_metadata() -> outputs.ServerMetadata:
    return outputs.build_server_metadata()


router.add_api_route("/v2/health/live", status.get_liveness, name="server_live")
router.add_api_route(
    "/v2/health/ready",
    status.get_readiness,
    name="server_ready",
    responses=status.DRAINING_RESPONSES,
)


@router.get(VERSION_PATH, name="model_version_metadata")
@router.get(MODEL_PATH, name="model_metadata")
async def get_model_metadata(context: CurrentContext) -> outputs.ModelMetadata:
    return outputs.build_model_metadata(context.loaded_model)


@router.get(
    f"{VERSION_PATH}/ready", name="model_version_ready", responses=status.DRAINING_RESPONSES
)
@router.get(f"{MODEL_PATH}/ready", name="model_ready", responses=status.DRAINING_RESPONSES)
async def get_model_readiness(context: CurrentContext, response: Response) -> ModelReady:
    name = context.loaded_model.name
    return {"name": name, "ready": (await status.get_readiness(context, response))["ready"]}
