"""The OpenAPI description of `/rows`, whose schemas depend on the served model."""

from collections.abc import Callable, Iterator
from typing import Any

from pydantic import TypeAdapter

from knnserve.errors import KnnserveError
from knnserve.io.output_escaping import EXPORTED_ID_COLUMN
from knnserve.responses.json_schema import (
    STRING,
    JsonObject,
    create_array_schema,
    create_reference,
    describe_json_content,
)
from knnserve_app.server.auth.policy import NO_ACCESS, create_read_only_key_error
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.routes import rows
from knnserve_app.server.row_store import errors

_ROW_PATH = "/rows/{id}"
_ID_PARAMETER = {"name": "id", "in": "path", "required": True, "schema": STRING}


def describe_row_schemas(loaded_model: LoadedModel, sample_schema: JsonObject) -> JsonObject:
    """Return the component schemas of `/rows`. A labelled sample extends `sample_schema`."""
    model, name = loaded_model.model, loaded_model.model.target.name
    properties = {
        # A write may introduce a category, so the known ones are not an enumeration.
        key: {"type": ["string", "number", "boolean", "null"]} if _has_enum(schema) else schema
        for key, schema in sample_schema["properties"].items()
    }
    description = "The ID of the row to replace, as `knnserve export` writes it."
    properties[EXPORTED_ID_COLUMN] = {
        "type": ["string", "integer", "null"],
        "description": description,
    }
    target_type = ["string", "number", "boolean"] if model.classes else "number"
    target = model.classes[0] if model.classes else float(model.trained_model.state.targets.mean())
    return {
        "LabelledSample": {
            "type": "object",
            "properties": properties | {name: {"type": target_type, "description": "The target."}},
            "required": [*sample_schema.get("required", ()), name],
            "additionalProperties": False,
            "examples": [loaded_model.example_sample | {name: target}],
        },
        **{
            response_type.__name__: TypeAdapter(response_type).json_schema()
            for response_type in (rows.RowsWritten, rows.RowDeleted, rows.RowSummary)
        },
    }


def _has_enum(schema: JsonObject) -> bool:
    return any("enum" in option for option in schema.get("anyOf", [schema]))


def describe_row_routes(loaded_model: LoadedModel) -> JsonObject:
    """Return the path items of `/rows`, without their error responses."""
    sample = create_reference("LabelledSample")
    batch = create_array_schema(sample, maxItems=loaded_model.settings.max_samples)
    body = describe_json_content({"oneOf": [sample, batch]}, "One labelled sample, or a batch.")
    body["content"]["text/csv"] = {"schema": STRING}
    force = rows.WriteQuery.describe_parameters(loaded_model)["force"]
    description = force.pop("description")
    force_parameter = {"name": "force", "in": "query", "description": description, "schema": force}
    return {
        rows.ROWS_PATH: {
            "post": _describe_operation(rows.add_rows, "RowsWritten", [force_parameter])
            | {"requestBody": body | {"required": True}},
            "get": _describe_operation(rows.get_row_summary, "RowSummary", []),
        },
        _ROW_PATH: {
            "get": _describe_operation(rows.get_row, "LabelledSample", [_ID_PARAMETER]),
            "delete": _describe_operation(rows.delete_row, "RowDeleted", [_ID_PARAMETER]),
        },
    }


def _describe_operation(
    endpoint: Callable[..., Any], schema_name: str, parameters: list[JsonObject]
) -> JsonObject:
    return {
        "tags": ["rows"],
        "summary": endpoint.__name__.replace("_", " ").capitalize(),
        "description": endpoint.__doc__,
        "operationId": endpoint.__name__,
        "parameters": parameters,
        "responses": {"200": describe_json_content(create_reference(schema_name), "Success.")},
        "security": [{"key": []}],
    }


def generate_row_error_examples(
    loaded_model: LoadedModel, method: str, path: str
) -> Iterator[tuple[str, KnnserveError]]:
    """Yield a description and an example of each error that is specific to `/rows`."""
    yield "The key is missing or invalid.", NO_ACCESS.build_access_error()
    yield "The key is not a write key.", create_read_only_key_error()
    if path == _ROW_PATH:
        yield "The row was not found.", errors.create_row_not_found_error("other")
    if method == "post":
        limit = loaded_model.settings.max_stored_rows
        yield "The row store is full.", errors.create_capacity_error(limit + 1, limit)
    if method == "delete":
        yield (
            "Too few rows would remain.",
            errors.create_deletion_error("too few rows would remain"),
        )
    if method != "get":
        yield "The row store is unavailable.", errors.create_unavailable_error()
