"""The `parameters` object of a platform's request, which replaces the path and the query string.

SageMaker and Vertex AI forward every request to one route.
"""

from typing import Any
from urllib.parse import urlencode

from knnserve.errors import format_value
from knnserve.filtering.filters import extract_sample_filter_values
from knnserve_app.server.errors import RequestError, create_bad_request_error
from knnserve_app.server.http import query
from knnserve_app.server.http.request_context import RequestContext
from knnserve_app.server.inference import ScoringJob, ScoringOptions
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.protocols import named_samples
from knnserve_app.server.protocols.json_payloads import DecodedPayload
from knnserve_app.server.protocols.named_samples import ResponseType

#: The response and the query of the native route that each value of `output` names.
_OUTPUTS: dict[str, tuple[ResponseType, type[query.EmptyQuery]]] = {
    "predict": (named_samples.PREDICTION, query.PredictQuery),
    "proba": (named_samples.PROBABILITIES, query.ProbaQuery),
    "neighbors": (named_samples.NEIGHBORS, query.NeighborsQuery),
    "explain": (named_samples.EXPLANATION, query.ExplainQuery),
}
#: Validation takes time for each parameter, and no valid request has this many bytes of them.
_MAX_QUERY_BYTES = 65_536


def parse_parameters(
    loaded_model: LoadedModel, parameters: Any
) -> tuple[ResponseType, ScoringOptions]:
    """Return the response type and the options that `parameters` selects. None is the default."""
    if not isinstance(parameters, dict | None):
        raise create_bad_request_error(
            f"expected parameters to be an object, found {format_value(parameters)}"
        )
    # Vertex AI stores every number as a double, so an integer such as `k` may arrive as 3.0.
    values = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in (parameters or {}).items()
    }
    output = values.pop("output", "predict")
    if not isinstance(output, str) or output not in _OUTPUTS:
        raise create_bad_request_error(
            f"parameters.output: expected one of {', '.join(_OUTPUTS)}, "
            f"found {format_value(output)}"
        )
    response_type, query_type = _OUTPUTS[output]
    if reason := response_type.get_unsupported_reason(loaded_model):
        raise create_bad_request_error(f"parameters.output: {reason}")
    if "errors" in values:
        raise create_bad_request_error("parameters.errors is not supported. Remove it.")
    query_string = urlencode(values, doseq=True).encode()
    if len(query_string) > _MAX_QUERY_BYTES:
        raise create_bad_request_error(
            f"expected at most {_MAX_QUERY_BYTES:,} bytes of parameters, "
            f"found {len(query_string):,}"
        )
    try:
        parsed_query = query.parse_query(query_type, query_string, loaded_model)
    except RequestError as error:
        # The platforms' error formats have no `loc`, so the message must name the parameter.
        name = error.details[0]["loc"][-1]
        raise RequestError(error.status, "bad_request", f"parameters.{name}: {error}") from None
    return response_type, parsed_query.to_options(loaded_model)


def create_parameterized_job(
    context: RequestContext, payload: DecodedPayload
) -> tuple[ScoringJob, ResponseType]:
    """Return the job for the samples of `payload`, and the response type that it requests."""
    response_type, options = parse_parameters(context.loaded_model, payload.parameters)
    job = context.create_job(payload.values, options, lambda: payload.samples[:])
    if options.row_filter.non_feature_columns:
        job.filter_values = extract_sample_filter_values(options.row_filter, payload.samples[:])
    return job, response_type
