"""SageMaker's routes. On that platform, /invocations and /ping are aliases of them."""

import math
from typing import Annotated

from fastapi import APIRouter, Query, Response

from knnserve_app.server.errors import create_bad_request_error
from knnserve_app.server.http.query import EmptyQuery
from knnserve_app.server.http.request_context import CurrentContext, RequestContext
from knnserve_app.server.http.scoring_route import (
    PendingResponse,
    RawBody,
    ScoringConfig,
    ScoringRoute,
)
from knnserve_app.server.platforms.environment import PREDICTION_PATHS, SAGEMAKER_PING_PATH
from knnserve_app.server.protocols import sagemaker
from knnserve_app.server.protocols.named_samples import PREDICTION
from knnserve_app.server.protocols.parameters import create_parameterized_job, parse_parameters
from knnserve_app.server.protocols.prediction_lists import create_list_response

#: SageMaker's default size of a mini-batch, and its limit on all concurrent mini-batches.
_PAYLOAD_MEGABYTES, _MAX_TOTAL_MEGABYTES = 6, 100

scoring_router = APIRouter(route_class=ScoringRoute)
router = APIRouter(include_in_schema=False)


def _estimate_decode_cost(context: RequestContext, size: int) -> float:
    """Return an infinite cost for CSV, so that its reader is imported and run on a thread."""
    return math.inf if context.is_csv else size * context.loaded_model.decode_cost_per_byte


@scoring_router.post(PREDICTION_PATHS["sagemaker"], name="sagemaker_invocations")
@ScoringConfig(estimate_decode_cost=_estimate_decode_cost)
def predict(
    context: CurrentContext, query: Annotated[EmptyQuery, Query()], body: RawBody
) -> PendingResponse:
    """Score a CSV, JSON Lines or JSON body, and respond in the format that `Accept` selects."""
    loaded_model = context.loaded_model
    media_type = sagemaker.select_response_media_type(context.headers.get(b"accept", b""))
    has_parameters = False
    if context.is_csv:
        response_type, options = parse_parameters(loaded_model, None)
        job = sagemaker.create_csv_job(context, options, body)
    else:
        payload = sagemaker.decode_json_body(context, body)
        job, response_type = create_parameterized_job(context, payload)
        has_parameters = bool(payload.parameters)

    if media_type == sagemaker.CSV:
        if response_type is not PREDICTION:
            raise create_bad_request_error(
                f"parameters.output: expected predict, because Accept is {sagemaker.CSV}"
            )
        return sagemaker.create_csv_response(job)
    render_objects = loaded_model.get_renderer(response_type.fields)
    if media_type == sagemaker.JSON_LINES:
        return sagemaker.create_json_lines_response(job, render_objects)
    return create_list_response(job, render_objects=render_objects if has_parameters else None)


@router.get(SAGEMAKER_PING_PATH)
async def get_readiness(context: CurrentContext) -> Response:
    """Report readiness with an empty body, which batch transform requires."""
    return Response(status_code=503 if context.runtime.is_draining else 200)


@router.get("/execution-parameters")
async def get_execution_parameters(context: CurrentContext) -> dict[str, int | str]:
    """Return the defaults for a batch transform job."""
    settings = context.runtime.settings
    return {
        "MaxConcurrentTransforms": min(
            settings.workers, _MAX_TOTAL_MEGABYTES // _PAYLOAD_MEGABYTES
        ),
        "BatchStrategy": "MULTI_RECORD",
        "MaxPayloadInMB": max(1, min(_PAYLOAD_MEGABYTES, settings.max_body_bytes // 2**20)),
    }
