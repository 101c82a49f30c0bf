"""Validation of inference requests, and decoding of their input tensors to feature values."""

import math
from codecs import BOM_UTF8
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import chain
from threading import Lock
from typing import Annotated, Any, NotRequired

import orjson
from numpy.typing import NDArray
from pydantic import FailFast, Field, TypeAdapter, ValidationError
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import from_json
from typing_extensions import TypedDict

from knnserve.errors import SampleError, TooLargeError, format_value, truncate_text
from knnserve.schema.feature import Feature
from knnserve.schema.schema import Schema
from knnserve.utils.arrays import FloatArray
from knnserve.validation.decoder import (
    InputColumn,
    build_missing_issue,
    build_unknown_name_issue,
    check_values,
    create_sample_limit_error,
    decode_columns,
)
from knnserve.validation.json_input import Sample
from knnserve_app.server.errors import RequestError, create_bad_request_error
from knnserve_app.server.protocols.open_inference.tensors import (
    InputTensor,
    decode_exact_elements,
    decode_tensor,
    get_binary_size,
)
from knnserve_app.server.protocols.raw_columns import convert_columns_to_samples

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"

# Arrays, objects and keys use far more memory when parsed than their size in the text.
_MAX_STRUCTURES = 1_000_000
MAX_INPUTS = 10_000
_LARGE_JSON_BYTES = 1_000_000
_LARGE_JSON_LOCK = Lock()
UNSUPPORTED_EXTENSIONS = {
    "classification": "Omit class_count, and request the output predict_proba.",
    "shared_memory_region": "Transfer the tensors in the request and response bodies.",
}


class OutputParameters(TypedDict, total=False):
    binary_data: bool
    # These unsupported extensions are declared so that they are rejected instead of ignored.
    classification: SkipJsonSchema[Any]
    shared_memory_region: SkipJsonSchema[Any]


class RequestedOutput(TypedDict):
    name: str
    parameters: NotRequired[OutputParameters | None]


class RequestParameters(TypedDict, total=False):
    binary_data_output: bool


class InferenceRequest(TypedDict):
    id: NotRequired[str | None]
    parameters: NotRequired[RequestParameters | None]
    inputs: Annotated[list[InputTensor], Field(min_length=1, max_length=MAX_INPUTS), FailFast()]
    outputs: NotRequired[Annotated[list[RequestedOutput], Field(max_length=16)] | None]


REQUEST_ADAPTER = TypeAdapter(InferenceRequest)

#: Maps each input's name to its tensor and its binary data, if any.
InputsByName = dict[str, tuple[InputTensor, memoryview | None]]


def decode_request(
    schema: Schema, body: bytes, json_length: bytes | None, max_samples: int
) -> tuple[InferenceRequest, InputsByName, FloatArray]:
    """Return the parsed request, its inputs, and their values of shape (samples, features).

    `json_length` is the Inference-Header-Content-Length header: the offset of the binary data.
    """
    length = len(body)
    if json_length is not None:
        if not (json_length.isdigit() and len(json_length) < 20 and int(json_length) <= length):
            raise create_bad_request_error(
                f"expected {JSON_LENGTH_HEADER} to be an integer from 0 to the body size "
                f"({length}), found {format_value(json_length.decode('latin-1'))}"
            )
        length = int(json_length)
    text, binary_data = body[:length], memoryview(body)[length:]
    with limit_json_parsing(text, schema, max_samples):
        request = _parse_request(text)
        inputs = index_inputs_by_name(request, _split_binary_data(request["inputs"], binary_data))
        output_names = [output["name"] for output in request.get("outputs") or ()]
        return request, inputs, decode_inputs(schema, inputs, output_names, max_samples)


def limit_json_parsing(
    text: bytes, schema: Schema, max_samples: int, *, keys_per_sample: int = 0
) -> AbstractContextManager[object]:
    """Return the context manager to hold while parsing `text`, which is a lock if it is large.

    Raises `TooLargeError` if parsing would use too much memory. `keys_per_sample` object keys for
    each of `max_samples` are exempt from the limit.
    """
    if len(text) <= _LARGE_JSON_BYTES:
        return nullcontext()
    max_elements = max_samples * (schema.input_width + len(schema.ignored_names))
    extra_key_count = max(0, text.count(b":") - max_samples * keys_per_sample)
    if (structure_count := extra_key_count + sum(map(text.count, b"[{"))) > _MAX_STRUCTURES:
        raise TooLargeError(
            f"expected at most {_MAX_STRUCTURES:,} arrays, objects and keys, "
            f"found {structure_count:,}. Send the data in flat arrays."
        )
    if (element_count := text.count(b",")) > max_elements + _MAX_STRUCTURES:
        raise TooLargeError(
            f"expected at most {max_elements:,} elements, found about {element_count:,}. "
            "Send fewer samples."
        )
    # Parsing holds the GIL throughout, and consecutive parses would delay the health checks.
    return _LARGE_JSON_LOCK


def index_inputs_by_name(
    request: InferenceRequest, binary_data: Iterable[memoryview | None]
) -> InputsByName:
    """Pair each input with its `binary_data`. Reject duplicates and unsupported extensions."""
    _reject_unsupported_extensions(request)
    inputs: InputsByName = {}
    for tensor, tensor_data in zip(request["inputs"], binary_data, strict=True):
        name = tensor["name"]
        if name in inputs:
            raise create_bad_request_error(
                f"expected unique input names, found the duplicate name {format_value(name)}"
            )
        inputs[name] = tensor, tensor_data
    return inputs


def decode_inputs(
    schema: Schema, inputs: InputsByName, output_names: Collection[str], max_samples: int
) -> FloatArray:
    """Return the validated values of `inputs`, of shape (samples, features).

    A date input may be omitted only if `output_names` contains "imputed", which reports that.
    """
    if "imputed" not in output_names:
        schema = schema.without_optional_features()
    if len(inputs) == 1 and not _is_feature_tensor(schema, *inputs.values()):
        return _decode_matrix(schema, *next(iter(inputs.values())), max_samples)
    _check_input_names(schema, inputs)
    row_count = _get_row_count(schema, inputs)
    _check_sample_count(row_count, max_samples)
    columns: list[InputColumn] = [
        _reshape_for_feature(feature, decode_tensor(*inputs[feature.name]))
        if feature.name in inputs
        else None
        for feature in schema.features
    ]
    return decode_columns(schema, columns, row_count).validate_values()


def _is_feature_tensor(schema: Schema, entry: tuple[InputTensor, memoryview | None]) -> bool:
    """Return whether the only input is one named feature instead of a matrix of all features."""
    name, shape = entry[0]["name"], entry[0]["shape"]
    if name not in schema.names or len(schema.names) == 1:
        return False
    return shape[1:] in ([], [schema.features[schema.names.index(name)].input_width])


def _decode_matrix(
    schema: Schema, tensor: InputTensor, binary_data: memoryview | None, max_samples: int
) -> FloatArray:
    """Decode one tensor that has the columns of all features."""
    shape, width = tensor["shape"], schema.input_width
    if shape[1:] != [width] and shape != [width] and (width, len(shape)) != (1, 1):
        name = format_value(tensor["name"])
        raise create_bad_request_error(f"input {name}: expected shape [n, {width}], found {shape}")
    _check_sample_count(shape[0] if len(shape) == 2 or width == 1 else 1, max_samples)
    matrix = decode_tensor(tensor, binary_data).reshape(-1, width)
    if matrix.dtype != object and schema.is_numeric:
        return check_values(schema, matrix)
    # A tensor has one datatype, so numbers mixed with categories or dates must be sent as text.
    has_text_numbers = tensor["datatype"] == "BYTES" and not schema.is_numeric
    columns = _split_matrix(schema, matrix)
    return decode_columns(
        schema, columns, len(matrix), has_text_numbers=has_text_numbers
    ).validate_values()


def _split_matrix(schema: Schema, matrix: NDArray[Any]) -> list[NDArray[Any]]:
    pairs = zip(schema.features, schema.input_slices, strict=True)
    return [_reshape_for_feature(feature, matrix[:, columns]) for feature, columns in pairs]


def _reshape_for_feature(feature: Feature, elements: NDArray[Any]) -> NDArray[Any]:
    return (
        elements.ravel() if feature.input_width == 1 else elements.reshape(-1, feature.input_width)
    )


def extract_raw_samples(schema: Schema, inputs: InputsByName, sample_count: int) -> list[Sample]:
    """Return the raw values that the prediction log needs from already decoded `inputs`.

    These are the ignored columns, the texts and the features that accept unknown categories.
    """
    logged_names = {
        *schema.ignored_columns,
        *schema.text_names,
        *(feature.name for feature in schema.features if feature.accepts_unknown_categories),
    }
    columns = {}
    for name, (tensor, binary_data) in inputs.items():
        if len(inputs) == 1 and math.prod(tensor["shape"]) == sample_count * schema.input_width:
            matrix = decode_tensor(tensor, binary_data).reshape(sample_count, -1)
            columns = dict(zip(schema.names, _split_matrix(schema, matrix), strict=True))
        elif name in logged_names and tensor["shape"] in ([sample_count], [sample_count, 1]):
            with suppress(RequestError):  # An ignored column has not been validated.
                columns[name] = decode_exact_elements(tensor, binary_data)
    return convert_columns_to_samples(
        {name: columns[name].tolist() for name in columns if name in logged_names}, sample_count
    )


def _reject_unsupported_extensions(request: InferenceRequest) -> None:
    for tensor in *request["inputs"], *(request.get("outputs") or ()):
        parameters = tensor.get("parameters") or {}
        for key, remedy in UNSUPPORTED_EXTENSIONS.items():
            if parameters.get(key):
                raise create_bad_request_error(
                    f"tensor {format_value(tensor['name'])}: {key} is not supported. {remedy}"
                )


def _parse_request(text: bytes) -> InferenceRequest:
    text = text.removeprefix(BOM_UTF8)
    with suppress(orjson.JSONDecodeError):
        return validate_request(orjson.loads(text))
    try:
        # This slower parser accepts NaN and Infinity, so validation can name their feature.
        request = from_json(text)
    except ValueError as error:
        raise create_bad_request_error(f"expected JSON: {error}") from None
    return validate_request(request)


def validate_request(request: object) -> InferenceRequest:
    """Validate the structure of `request`, and raise a 400 error for the first violation."""
    try:
        return REQUEST_ADAPTER.validate_python(request, strict=True)
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        location = ".".join(truncate_text(str(part)) for part in first_error["loc"]) or "request"
        raise create_bad_request_error(f"{location}: {first_error['msg']}") from None


def _split_binary_data(
    tensors: list[InputTensor], binary_data: memoryview
) -> Iterator[memoryview | None]:
    """Yield each tensor's slice of `binary_data`, or None if its data is in the JSON."""
    offset = 0
    for tensor in tensors:
        size = get_binary_size(tensor)
        yield None if size is None else binary_data[offset : offset + size]
        offset += size or 0
    if offset != len(binary_data):
        raise create_bad_request_error(
            f"expected {offset} bytes after the JSON, found {len(binary_data)}"
        )


def _check_sample_count(sample_count: int, limit: int) -> None:
    if sample_count > limit:
        raise create_sample_limit_error(limit)


def _check_input_names(schema: Schema, inputs: InputsByName) -> None:
    """Raise `SampleError` for unknown input names and for missing required features."""
    missing = {
        feature.name: feature
        for feature in schema.features
        if feature.name not in inputs and feature.name not in schema.optional_names
    }
    unknown_names = sorted(inputs.keys() - {*schema.names, *schema.ignored_names})
    if missing or unknown_names:
        candidates = [*missing] or schema.names
        raise SampleError(
            chain(
                (build_unknown_name_issue(name, candidates, None) for name in unknown_names),
                (build_missing_issue(feature, None) for feature in missing.values()),
            )
        )


def _get_row_count(schema: Schema, inputs: InputsByName) -> int:
    """Return the row count of the named inputs, after checking that their shapes agree."""
    widths = {
        feature.name: feature.input_width for feature in schema.features if feature.name in inputs
    }
    widths = widths or dict.fromkeys(inputs, 1)
    leading_shape = inputs[next(iter(widths))][0]["shape"][:1]
    for name, width in widths.items():
        shape = inputs[name][0]["shape"]
        is_vector = width == 1 and shape == leading_shape
        if not leading_shape or not (is_vector or shape == [*leading_shape, width]):
            expected = "[n] or [n, 1]" if width == 1 else f"[n, {width}]"
            raise create_bad_request_error(
                f"input {format_value(name)}: expected shape {expected} with the same n for "
                f"every input, found {shape}"
            )
    return leading_shape[0]
