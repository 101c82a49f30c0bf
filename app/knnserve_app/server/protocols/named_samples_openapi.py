"""Route configuration and OpenAPI descriptions for /predict, /proba, /neighbors and /explain."""

import csv
import io
import json
from functools import partial

from orjson import dumps

from knnserve.responses.json_schema import (
    JsonObject,
    create_array_schema,
    create_reference,
    describe_json_content,
)
from knnserve.responses.rendering import describe_fields
from knnserve_app.server.http.scoring_route import ScoringConfig
from knnserve_app.server.inference import ScoringOptions, compute_predictions, estimate_scoring_cost
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.protocols.named_samples import (
    RESPONSE_TYPES,
    ResponseType,
    create_micro_batch_scorer,
    estimate_decode_cost,
)

#: The OpenAPI document bypasses the scheduler, so it omits an explanation that costs more.
_MAX_EXAMPLE_COST = 1e11


def configure_route(response_type: ResponseType) -> ScoringConfig:
    """Return the decorator for a route that takes named samples and returns `response_type`."""
    return ScoringConfig(
        describe_operation=partial(_describe_operation, response_type),
        get_unsupported_reason=response_type.get_unsupported_reason,
        estimate_decode_cost=estimate_decode_cost,
        create_micro_batch_scorer=partial(create_micro_batch_scorer, response_type),
    )


def describe_schemas(loaded_model: LoadedModel) -> JsonObject:
    """Return the OpenAPI component schemas of a sample and of each supported response."""
    sample_schema = loaded_model.model.sample_validator.build_json_schema() | {
        "examples": [loaded_model.example_sample]
    }
    return {
        "Sample": sample_schema,
        "Neighbor": loaded_model.neighbor_encoder.get_schema(),
        **{
            response_type.schema_name: describe_fields(response_type.fields, loaded_model.model)
            for response_type in RESPONSE_TYPES
            if not response_type.get_unsupported_reason(loaded_model)
        },
    }


def describe_csv_body(loaded_model: LoadedModel) -> JsonObject:
    """Return the OpenAPI media type object of a CSV request body."""
    text, sample = io.StringIO(), loaded_model.example_sample
    csv.writer(text, lineterminator="\n").writerows([sample, sample.values()])
    return {"schema": {"type": "string"}, "example": text.getvalue()}


def _describe_operation(
    response_type: ResponseType, loaded_model: LoadedModel, options: ScoringOptions
) -> JsonObject:
    batch = create_array_schema(
        create_reference("Sample"), maxItems=loaded_model.settings.max_samples
    )
    request = describe_json_content(
        {"oneOf": [create_reference("Sample"), batch]}, "One sample, or a batch."
    )
    request["content"]["application/json"]["examples"] = _describe_examples(
        loaded_model.example_sample
    )
    request["content"]["text/csv"] = describe_csv_body(loaded_model)

    result = create_reference(response_type.schema_name)
    response_schema = {
        "oneOf": [result, create_array_schema({"oneOf": [result, create_reference("Error")]})]
    }
    response = describe_json_content(response_schema, "A result for each sample, in order.")
    if example := get_example_response(response_type, loaded_model, options):
        response["content"]["application/json"]["examples"] = _describe_examples(example)
    return {"requestBody": request | {"required": True}, "responses": {"200": response}}


def get_example_response(
    response_type: ResponseType, loaded_model: LoadedModel, options: ScoringOptions
) -> JsonObject | None:
    """Return the result for the example sample, or None if it is too expensive to compute."""
    if (
        options.needs_explanations
        and estimate_scoring_cost(loaded_model, options, 1) >= _MAX_EXAMPLE_COST
    ):
        return None
    return loaded_model.get_or_compute(_score_example, response_type, options)


def _score_example(
    loaded_model: LoadedModel, response_type: ResponseType, options: ScoringOptions
) -> JsonObject:
    scored = compute_predictions(loaded_model, loaded_model.example_values, options)
    render = loaded_model.get_renderer(response_type.fields)
    example: JsonObject = json.loads(dumps(render(scored)[0]))
    return example


def _describe_examples(example: JsonObject) -> JsonObject:
    return {
        "one": {"summary": "One sample", "value": example},
        "batch": {"summary": "A batch", "value": [example, example]},
    }
