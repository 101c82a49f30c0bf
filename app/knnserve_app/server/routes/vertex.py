"""Vertex AI's prediction route, which `AIP_PREDICT_ROUTE` is an alias of."""

from typing import Annotated

from fastapi import APIRouter, Query

from knnserve_app.server.http.query import EmptyQuery
from knnserve_app.server.http.request_context import CurrentContext
from knnserve_app.server.http.scoring_route import (
    PendingResponse,
    RawBody,
    ScoringConfig,
    ScoringRoute,
)
from knnserve_app.server.platforms.environment import PREDICTION_PATHS
from knnserve_app.server.protocols.json_payloads import decode_payload
from knnserve_app.server.protocols.parameters import create_parameterized_job
from knnserve_app.server.protocols.prediction_lists import create_list_response

scoring_router = APIRouter(route_class=ScoringRoute)


@scoring_router.post(PREDICTION_PATHS["vertex"], name="vertex_predict")
@ScoringConfig()
def predict(
    context: CurrentContext, query: Annotated[EmptyQuery, Query()], body: RawBody
) -> PendingResponse:
    """Return the native API's object for each instance.

    Vertex AI passes on only the list `predictions`, so flags such as `abstain` must be inside it.
    """
    loaded_model = context.loaded_model
    payload = decode_payload(loaded_model, loaded_model.model.schema, body, ["instances"])
    job, response_type = create_parameterized_job(context, payload)
    return create_list_response(job, render_objects=loaded_model.get_renderer(response_type.fields))
