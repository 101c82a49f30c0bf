"""Requests and responses of the Open Inference Protocol, with numbers as binary data."""

from collections.abc import Sequence
from datetime import date
from types import NoneType
from typing import Any

import httpx
import numpy as np
import orjson
from numpy.typing import NDArray

from knnserve.card import Card
from knnserve.client.connection import Headers
from knnserve.client.serialization import JsonObject, encode_json, has_infinity
from knnserve.validation.python_tensors import Tensors

_JSON_LENGTH_HEADER = "inference-header-content-length"
_OUTPUT_DTYPES: dict[str, Any] = {"FP64": "<f8", "INT64": "<i8", "BOOL": bool, "BYTES": object}
#: The server converts integer tensors to float64, which rounds larger integers.
_MAX_EXACT_INTEGER = 2**53


def encode_request(
    card: Card, tensors: Tensors, output_names: Sequence[str]
) -> tuple[bytes, Headers] | None:
    """Return the body and the headers, or None if a column has no datatype that preserves it."""
    names = [entry["name"] for entry in card["features"]]
    ignored_names = {entry["name"] for entry in card["ignored_columns"]}
    # The prediction log records ignored columns, but not the target.
    tensors = {name: tensors[name] for name in (*names, *ignored_names) if name in tensors}
    if all(tensor.dtype != object for tensor in tensors.values()):
        tensors = {"x": np.column_stack([*tensors.values()])}
    inputs, binary_data = [], []
    for name, tensor in tensors.items():
        entry: JsonObject = {"name": name, "shape": tensor.shape}
        if tensor.dtype == object:
            entry["data"] = tensor.tolist()
            entry["datatype"] = _select_datatype(entry["data"])
        else:
            binary_data.append(tensor.astype("<f8", copy=False).tobytes())
            entry["datatype"] = "FP64"
            entry["parameters"] = {"binary_data_size": len(binary_data[-1])}
        inputs.append(entry)
    if not all(entry["datatype"] for entry in inputs):
        return None
    # Strings are faster to encode and to parse as JSON, and a class may be a string.
    outputs = [
        {"name": name, "parameters": {"binary_data": name != "predict" or not card["classes"]}}
        for name in output_names
    ]
    text = encode_json({"inputs": inputs, "outputs": outputs})
    headers = {"Content-Type": "application/octet-stream", _JSON_LENGTH_HEADER: str(len(text))}
    return b"".join([text, *binary_data]), headers


def _select_datatype(values: list[Any]) -> str | None:
    value_types = set(map(type, values)) - {NoneType}
    if value_types == {float}:
        return None if has_infinity(values) else "FP64"
    if float in value_types and all(value != value for value in values if type(value) is float):
        value_types.remove(float)  # NaN is sent as null.
    if value_types == {int}:
        is_exact = not any(abs(value) > _MAX_EXACT_INTEGER for value in values if value)
        return "INT64" if is_exact else None
    if value_types == {bool}:
        return "BOOL"
    return "BYTES" if all(issubclass(cls, str | date) for cls in value_types) else None


def decode_outputs(response: httpx.Response) -> list[NDArray[Any]]:
    """Return the output tensors, in the order in which they were requested."""
    offset = int(response.headers.get(_JSON_LENGTH_HEADER, len(response.content)))
    arrays = []
    for output in orjson.loads(response.content[:offset])["outputs"]:
        dtype = _OUTPUT_DTYPES[output["datatype"]]
        if "data" in output:
            array = np.array(output["data"], dtype)
        else:
            start, offset = offset, offset + output["parameters"]["binary_data_size"]
            array = np.frombuffer(bytearray(memoryview(response.content)[start:offset]), dtype)
        arrays.append(array.reshape(output["shape"]))
    return arrays
