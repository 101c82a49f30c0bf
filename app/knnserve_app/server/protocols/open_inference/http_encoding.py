"""The HTTP encoding of Open Inference Protocol requests and responses."""

from functools import partial
from typing import Any

import orjson

from knnserve_app.server.http.request_context import RequestContext, resolve_request_id
from knnserve_app.server.http.scoring_route import PendingResponse
from knnserve_app.server.http.streaming import EncodedResponse
from knnserve_app.server.inference import ScoringJob
from knnserve_app.server.protocols.open_inference import outputs
from knnserve_app.server.protocols.open_inference.request import (
    JSON_LENGTH_HEADER,
    InferenceRequest,
    decode_request,
    extract_raw_samples,
)
from knnserve_app.server.protocols.open_inference.tensors import encode_array, get_datatype

_JSON_LENGTH_KEY = JSON_LENGTH_HEADER.lower().encode()


def score_tensors(context: RequestContext, body: bytes) -> PendingResponse:
    """Decode an inference request, and return the response that will score its tensors."""
    loaded_model, json_length = context.loaded_model, context.headers.get(_JSON_LENGTH_KEY)
    schema = loaded_model.model.schema
    request, inputs, values = decode_request(
        schema, body, json_length, loaded_model.settings.max_samples
    )
    requested_outputs = _get_requested_outputs(request, outputs.list_default_outputs(loaded_model))
    client_id = request.get("id")
    if context.request_id and client_id and b"x-request-id" not in context.headers:
        context.request_id = resolve_request_id(client_id.encode())
    options = outputs.select_scoring_options(loaded_model, requested_outputs, len(values))
    job = context.create_job(
        values, options, partial(extract_raw_samples, schema, inputs, len(values))
    )
    return PendingResponse(job, partial(_build_response, job, requested_outputs, client_id))


def _get_requested_outputs(request: InferenceRequest, default_names: list[str]) -> dict[str, bool]:
    """Map the name of each requested output to whether it is to be sent as binary data."""
    is_binary = (request.get("parameters") or {}).get("binary_data_output", False)
    requested_outputs = {
        output["name"]: (output.get("parameters") or {}).get("binary_data", is_binary)
        for output in request.get("outputs") or ()
    }
    return requested_outputs or dict.fromkeys(default_names, is_binary)


def _build_response(
    job: ScoringJob, requested_outputs: dict[str, bool], client_id: str | None
) -> EncodedResponse:
    """Score `job`, and encode the outputs as JSON followed by any binary tensors."""
    tensors, binary_data = [], []
    for name, array in outputs.compute_output_arrays(job, requested_outputs).items():
        tensor: dict[str, Any] = {"name": name, "shape": array.shape}
        tensor["datatype"] = get_datatype(array)
        if requested_outputs[name]:
            binary_data.append(encode_array(array))
            tensor["parameters"] = {"binary_data_size": len(binary_data[-1])}
        else:
            tensor["data"] = array.ravel().tolist() if array.dtype == object else array.ravel()
        tensors.append(tensor)
    response: dict[str, Any] = {
        "model_name": job.loaded_model.name,
        "model_version": job.loaded_model.version,
    }
    if client_id is not None:
        response["id"] = client_id
    if parameters := outputs.build_response_parameters(job):
        response["parameters"] = parameters
    text = orjson.dumps({**response, "outputs": tensors}, option=orjson.OPT_SERIALIZE_NUMPY)
    if not binary_data:
        return EncodedResponse(text)
    headers = [
        (b"content-type", b"application/octet-stream"),
        (_JSON_LENGTH_KEY, b"%d" % len(text)),
    ]
    return EncodedResponse(b"".join([text, *binary_data]), headers=headers)
