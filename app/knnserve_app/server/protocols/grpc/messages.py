"""Conversion between ModelInfer's protobuf messages and the tensors shared with HTTP."""

from collections.abc import Collection
from typing import Any

import numpy as np
from open_inference.grpc.protocol import ModelInferRequest, ModelInferResponse

from knnserve.errors import format_value
from knnserve_app.server.errors import create_bad_request_error
from knnserve_app.server.inference import ScoringJob
from knnserve_app.server.protocols.open_inference import outputs
from knnserve_app.server.protocols.open_inference.request import (
    MAX_INPUTS,
    UNSUPPORTED_EXTENSIONS,
    InputsByName,
    index_inputs_by_name,
    validate_request,
)
from knnserve_app.server.protocols.open_inference.tensors import encode_array, get_datatype

#: The field of a tensor's contents that holds each datatype. FP16 has none.
_CONTENTS_FIELD_NAMES = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


def decode_infer_request(
    message: ModelInferRequest, default_output_names: list[str]
) -> tuple[InputsByName, Collection[str]]:
    """Return the input tensors by name, and the names of the requested outputs."""
    input_messages, raw_contents = message.inputs, message.raw_input_contents
    # A message may hold millions of inputs, and one more than the limit is enough to reject it.
    request = validate_request(
        {
            "inputs": [
                _convert_name_and_parameters(entry)
                | {"shape": entry.shape[:3], "datatype": entry.datatype}
                for entry in input_messages[: MAX_INPUTS + 1]
            ],
            "outputs": [*map(_convert_name_and_parameters, message.outputs[:MAX_INPUTS])],
        }
    )
    if raw_contents and (
        len(raw_contents) != len(input_messages)
        or any(entry.contents.ByteSize() for entry in input_messages)
    ):
        raise create_bad_request_error(
            f"expected raw_input_contents for all {len(input_messages)} inputs, "
            f"or the contents field in each input, found {len(raw_contents)} raw inputs"
        )
    inputs = index_inputs_by_name(
        request, map(memoryview, raw_contents) if raw_contents else [None] * len(input_messages)
    )
    if not raw_contents:
        for tensor, entry in zip(request["inputs"], input_messages, strict=True):
            tensor["data"] = _read_tensor_contents(entry)
    output_names = [output["name"] for output in request["outputs"] or ()]
    return inputs, dict.fromkeys(output_names or default_output_names)


def _convert_name_and_parameters(tensor: Any) -> dict[str, Any]:
    """Return a tensor message's name, and which unsupported extensions it requests."""
    if not tensor.parameters:
        return {"name": tensor.name}
    return {
        "name": tensor.name,
        "parameters": {key: key in tensor.parameters for key in UNSUPPORTED_EXTENSIONS},
    }


def _read_tensor_contents(tensor: ModelInferRequest.InferInputTensor) -> Any:
    """Return the elements in the typed `contents` field for the tensor's datatype."""
    expected_field = _CONTENTS_FIELD_NAMES.get(tensor.datatype, "raw_input_contents")
    populated_fields = {field.name: elements for field, elements in tensor.contents.ListFields()}
    if unexpected_fields := populated_fields.keys() - {expected_field}:
        reason = f"expected {tensor.datatype} in {expected_field}, found {min(unexpected_fields)}"
        raise create_bad_request_error(f"input {format_value(tensor.name)}: {reason}")
    elements = populated_fields.get(expected_field, [])
    if tensor.datatype != "BYTES":
        return [*elements] if tensor.datatype == "BOOL" else np.array(elements)
    try:
        return [element.decode() for element in elements]
    except UnicodeDecodeError as error:
        raise create_bad_request_error(
            f"input {format_value(tensor.name)}: expected strings encoded in UTF-8, "
            f"found the byte {error.object[error.start]:#04x}"
        ) from None


def build_infer_response(
    job: ScoringJob, output_names: Collection[str], request_id: str
) -> ModelInferResponse:
    """Score `job`, and return `output_names` in `raw_output_contents`.

    Triton's client reads only raw outputs.
    """
    loaded_model = job.loaded_model
    response = ModelInferResponse(
        model_name=loaded_model.name, model_version=loaded_model.version, id=request_id
    )
    for key, text in outputs.build_response_parameters(job).items():
        response.parameters[key].string_param = text
    for name, array in outputs.compute_output_arrays(job, output_names).items():
        response.outputs.add(name=name, datatype=get_datatype(array), shape=array.shape)
        response.raw_output_contents.append(encode_array(array))
    return response
