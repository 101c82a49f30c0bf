"""The OpenAPI document. It is built on request, because it depends on the served model."""

import json
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi

from knnserve.errors import MAX_VALIDATION_ISSUES, KnnserveError, SampleError
from knnserve.responses.json_schema import (
    STRING,
    JsonObject,
    create_array_schema,
    create_object_schema,
    create_reference,
    describe_json_content,
)
from knnserve.validation.decoder import build_missing_issue, create_sample_limit_error
from knnserve_app.server.auth.policy import NO_ACCESS, PUBLIC_ACCESS
from knnserve_app.server.errors import to_request_error
from knnserve_app.server.http.error_responses import format_error
from knnserve_app.server.http.gateway import is_public_path
from knnserve_app.server.http.query import parse_query
from knnserve_app.server.http.request_context import CurrentContext
from knnserve_app.server.http.scoring_route import (
    ScoringRoute,
    create_content_encoding_error,
    create_timeout_error,
)
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.protocols.named_samples_openapi import describe_schemas
from knnserve_app.server.protocols.open_inference import openapi_schemas, outputs
from knnserve_app.server.registry.catalog import build_model_not_found_error
from knnserve_app.server.routes import drift, kserve_v1, open_inference, rows, status
from knnserve_app.server.routes.rows_openapi import (
    describe_row_routes,
    describe_row_schemas,
    generate_row_error_examples,
)
from knnserve_app.server.scheduler import create_overload_error

_DESCRIPTION = (
    "Post one sample to get one result, or an array of samples to get an array. "
    "A `text/csv` body is parsed as a table and returns an array."
)
_ERROR_DETAIL_SCHEMA = create_object_schema(
    {"loc": create_array_schema({"type": ["string", "integer"]}), "msg": STRING, "type": STRING}
)
#: The name and schema of each protocol's error body, by the first key of that body.
_ERROR_SCHEMAS = {
    "detail": (
        "Error",
        create_object_schema(
            {
                "detail": create_array_schema(
                    _ERROR_DETAIL_SCHEMA, minItems=1, maxItems=MAX_VALIDATION_ISSUES
                )
            }
        ),
    ),
    "error": ("InferenceError", create_object_schema({"error": STRING})),
    "error_code": ("MlflowError", create_object_schema({"error_code": STRING, "message": STRING})),
}

router = APIRouter()


@router.get("/openapi.json", include_in_schema=False)
def get_openapi_document(request: Request, context: CurrentContext) -> Response:
    document = build_openapi_document(request.app, context.loaded_model)
    if prefix := request.scope.get("root_path"):
        document["servers"] = [{"url": quote(prefix)}]
    return Response(json.dumps(document), media_type="application/json")


def build_openapi_document(app: FastAPI, loaded_model: LoadedModel) -> JsonObject:
    """Return the OpenAPI document of `app`, with the schemas and examples of `loaded_model`."""
    title = f"knnserve: {loaded_model.name}"
    document = get_openapi(
        title=title, version=loaded_model.version, description=_DESCRIPTION, routes=app.routes
    )
    components = document["components"]
    components["schemas"] |= (
        describe_schemas(loaded_model)
        | openapi_schemas.describe_infer_schemas(loaded_model)
        | dict(_ERROR_SCHEMAS.values())
    )
    if loaded_model.settings.api_key or loaded_model.row_status:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    paths = document["paths"] = (
        _describe_scoring_routes(app.state.scoring_routes, loaded_model) | document["paths"]
    )
    if loaded_model.row_status:
        components["schemas"] |= describe_row_schemas(loaded_model, components["schemas"]["Sample"])
        paths |= describe_row_routes(loaded_model)
    if loaded_model.drift_monitor:
        components["schemas"] |= drift.describe_drift_schemas()
        paths |= drift.describe_drift_route()
    for path, example in _build_response_examples(loaded_model).items():
        paths[path]["get"]["responses"]["200"]["content"]["application/json"]["example"] = example
    for path, operations in paths.items():
        for method, operation in operations.items():
            _add_path_parameters(operation, loaded_model, path)
            _add_error_responses(operation, loaded_model, method, path)
            if loaded_model.settings.api_key and not is_public_path(path):
                operation["security"] = [{"key": []}]
    return document


def _add_path_parameters(operation: JsonObject, loaded_model: LoadedModel, path: str) -> None:
    """Document `{name}` and `{version}` in `path`, with the model's values as defaults."""
    for name, value in ("name", loaded_model.name), ("version", loaded_model.version):
        if f"{{{name}}}" in path:
            schema = {"type": "string", "default": value, "examples": [value]}
            parameter = {"name": name, "in": "path", "required": True, "schema": schema}
            operation.setdefault("parameters", []).append(parameter)


def _add_error_responses(
    operation: JsonObject, loaded_model: LoadedModel, method: str, path: str
) -> None:
    for description, error in _generate_error_examples(loaded_model, method, path):
        status_code, example = format_error(path, to_request_error(error))
        schema_name, _ = _ERROR_SCHEMAS[next(iter(example))]
        response = describe_json_content(create_reference(schema_name), description)
        response["content"]["application/json"]["example"] = example
        operation["responses"][str(status_code)] = response


def _build_response_examples(loaded_model: LoadedModel) -> JsonObject:
    """Return an actual response for each GET path. Swagger UI's generated examples are invalid."""
    examples = {
        "/model": loaded_model.model.card,
        "/models": [status.summarize_model(loaded_model)],
        "/v2": outputs.build_server_metadata(),
        kserve_v1.MODELS_PATH: {"models": [loaded_model.name]},
        kserve_v1.MODEL_PATH: {"name": loaded_model.name, "ready": True},
    }
    for path in open_inference.MODEL_PATH, open_inference.VERSION_PATH:
        examples[path] = outputs.build_model_metadata(loaded_model)
        examples[f"{path}/ready"] = {"name": loaded_model.name, "ready": True}
    return examples


def _describe_scoring_routes(
    routes: Iterable[ScoringRoute], loaded_model: LoadedModel
) -> JsonObject:
    """Return the OpenAPI path items of the documented routes that `loaded_model` supports."""
    paths = {}
    for route in routes:
        if not route.config.describe_operation or route.config.get_unsupported_reason(loaded_model):
            continue
        default_options = parse_query(route.query_type, b"").to_options(loaded_model)
        operation = {
            "tags": route.tags,
            "summary": route.summary,
            "description": route.description,
            **route.config.describe_operation(loaded_model, default_options),
            "operationId": route.name,
            "parameters": [
                {
                    "name": name,
                    "in": "query",
                    "description": schema.pop("description"),
                    "schema": schema,
                }
                for name, schema in route.query_type.describe_parameters(loaded_model).items()
            ],
        }
        paths[route.path] = {"post": operation}
    return paths


def _generate_error_examples(
    loaded_model: LoadedModel, method: str, path: str
) -> Iterator[tuple[str, KnnserveError]]:
    """Yield a description and an example of each error that the operation can return."""
    if not is_public_path(path):
        if loaded_model.settings.api_key:
            yield "The API key is missing or invalid.", NO_ACCESS.build_access_error()
        else:
            yield "Only the local user may access the model.", PUBLIC_ACCESS.build_access_error()
    if "{" in path:
        yield "The model was not found.", build_model_not_found_error("other", [loaded_model.name])
    if method == "post":
        yield "Reading the request body timed out.", create_timeout_error()
        yield (
            "The request exceeds a size limit.",
            create_sample_limit_error(loaded_model.settings.max_samples),
        )
        yield "The body is compressed.", create_content_encoding_error()
        issue = build_missing_issue(loaded_model.model.schema.features[0], 0)
        yield "The input is not valid.", SampleError([issue])
        yield "The queue is full. Retry after `Retry-After` seconds.", create_overload_error()
    if path.startswith(rows.ROWS_PATH):  # These replace the earlier errors of the same status.
        yield from generate_row_error_examples(loaded_model, method, path)
