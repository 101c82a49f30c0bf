"""Decoding and encoding of tensors, as JSON arrays or in the binary tensor data extension."""

import math
import struct
from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any, Literal, NotRequired

import numpy as np
from numpy.typing import NDArray
from pydantic import FailFast, Field
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from knnserve.errors import format_value
from knnserve_app.server.errors import create_bad_request_error

Datatype = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64",
    "FP16", "FP32", "FP64", "BYTES",
]  # fmt: skip

_JSON_TYPES: dict[str, tuple[type, ...]] = {"BYTES": (str,), "BOOL": (bool,)}
_LENGTH_PREFIX = struct.Struct("<I")
# Conversion holds the GIL, so it is done in chunks.
_ELEMENTS_PER_CHUNK = 100_000


class InputParameters(TypedDict, total=False):
    binary_data_size: Annotated[int, Field(ge=0)]
    shared_memory_region: SkipJsonSchema[Any]


class InputTensor(TypedDict):
    name: str
    shape: Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=2), FailFast()]
    datatype: Datatype
    parameters: NotRequired[InputParameters | None]
    # For a gRPC request, numeric data is a NumPy array instead of a list.
    data: NotRequired[Any]


def get_binary_size(tensor: InputTensor) -> int | None:
    """Return the size of the tensor's binary data in bytes, or None if its data is in the JSON."""
    parameters = tensor.get("parameters")
    return parameters.get("binary_data_size") if parameters else None


def decode_tensor(tensor: InputTensor, binary_data: memoryview | None) -> NDArray[Any]:
    """Return the elements as a 1-D array, read from `binary_data` if it is not None.

    Numbers become float64, with NaN for null. Strings and booleans become objects, with None for
    null.
    """
    element_count = math.prod(tensor["shape"])
    try:
        if binary_data is not None:
            return _decode_binary_elements(tensor["datatype"], element_count, binary_data)
        return _convert_elements(tensor["datatype"], element_count, _flatten_data(tensor))
    except (ValueError, OverflowError) as error:
        raise create_bad_request_error(f"input {format_value(tensor['name'])}: {error}") from None


def decode_exact_elements(tensor: InputTensor, binary_data: memoryview | None) -> NDArray[Any]:
    """Decode like `decode_tensor`, but preserve integers, because float64 would round a long ID."""
    elements = decode_tensor(tensor, binary_data)
    if "INT" not in tensor["datatype"]:
        return elements
    if binary_data is None:
        return np.array(_flatten_data(tensor), dtype=object)
    return np.frombuffer(binary_data, np.dtype(tensor["datatype"].lower()).newbyteorder("<"))


def encode_array(array: NDArray[Any]) -> bytes:
    """Return `array` as little-endian binary data. Each string has a 4-byte length prefix."""
    if array.dtype != object:
        return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    texts = [text.encode() for text in array.ravel().tolist()]
    return b"".join([_LENGTH_PREFIX.pack(len(text)) + text for text in texts])


def get_datatype(array: NDArray[Any]) -> Datatype:
    """Return the protocol's datatype for the dtype of `array`."""
    datatypes_by_kind: dict[str, Datatype] = {"b": "BOOL", "i": "INT64", "f": "FP64"}
    return datatypes_by_kind.get(array.dtype.kind, "BYTES")


def _flatten_data(tensor: InputTensor) -> list[Any] | NDArray[Any]:
    """Return the tensor's `data` in row-major order, after checking the length of nested rows."""
    data, shape = tensor.get("data"), tensor["shape"]
    if isinstance(data, np.ndarray):
        return data
    if not isinstance(data, list):
        raise ValueError(f'expected "data" to be an array, found {format_value(data)}')
    if data and isinstance(data[0], list):
        if len(shape) < 2 or not all(type(row) is list and len(row) == shape[1] for row in data):
            raise ValueError(f"expected nested data of shape {shape}, found {format_value(data)}")
        return list(chain.from_iterable(data))
    return data


def _convert_elements(
    datatype: str, element_count: int, data: list[Any] | NDArray[Any]
) -> NDArray[Any]:
    """Convert `data` to an array, after checking its length and element types."""
    if len(data) != element_count:
        raise ValueError(f"expected {element_count} elements for its shape, found {len(data)}")
    if isinstance(data, np.ndarray):
        return data.astype(np.float64, copy=False)
    allowed_types = {type(None), *_JSON_TYPES.get(datatype, (int, float))}
    array = np.empty(element_count, dtype=object if datatype in _JSON_TYPES else np.float64)
    for start in range(0, element_count, _ELEMENTS_PER_CHUNK):
        chunk = data[start : start + _ELEMENTS_PER_CHUNK]
        if not allowed_types.issuperset(map(type, chunk)):
            invalid_element = next(
                element for element in chunk if type(element) not in allowed_types
            )
            raise ValueError(
                f"expected elements of type {datatype}, found {format_value(invalid_element)}"
            )
        array[start : start + _ELEMENTS_PER_CHUNK] = chunk
    return array


def _decode_binary_elements(
    datatype: str, element_count: int, binary_data: memoryview
) -> NDArray[Any]:
    if datatype == "BYTES":
        return np.array([*_decode_strings(element_count, binary_data)], dtype=object)
    dtype_name = datatype.lower().replace("fp", "float")
    dtype = np.dtype(dtype_name).newbyteorder("<")
    expected_size = element_count * dtype.itemsize
    if len(binary_data) != expected_size:
        raise ValueError(f"expected {expected_size} bytes for its shape, found {len(binary_data)}")
    elements = np.frombuffer(binary_data, np.uint8 if datatype == "BOOL" else dtype)
    with np.errstate(invalid="ignore"):
        numbers = elements.astype(np.float64)
    return (numbers != 0).astype(object) if datatype == "BOOL" else numbers


def _decode_strings(element_count: int, binary_data: memoryview) -> Iterator[str]:
    """Yield `element_count` length-prefixed UTF-8 strings from `binary_data`."""
    offset = 0
    for _ in range(element_count):
        start = offset + _LENGTH_PREFIX.size
        offset = start + int.from_bytes(binary_data[offset:start], "little")
        if offset > len(binary_data):
            raise ValueError(
                f"expected {element_count} strings, found only {len(binary_data)} bytes"
            )
        try:
            yield str(binary_data[start:offset], "utf-8")
        except UnicodeDecodeError:
            raise ValueError(
                f"expected strings encoded in UTF-8, found invalid bytes at offset {start}"
            ) from None
    if offset != len(binary_data):
        raise ValueError(
            f"expected {element_count} strings, found {len(binary_data) - offset} extra bytes"
        )
