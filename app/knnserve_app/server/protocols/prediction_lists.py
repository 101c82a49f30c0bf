"""The request decoding and list-shaped responses of MLflow, KServe V1 and the platforms."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from orjson import dumps

from knnserve.responses.fields import PREDICTION_FIELDS
from knnserve.responses.json_schema import (
    BOOLEAN,
    STRING,
    JsonObject,
    add_description,
    create_array_schema,
    create_object_schema,
    describe_json_content,
)
from knnserve.responses.rendering import JsonRenderer, ResponseField
from knnserve_app.server.http.request_context import RequestContext
from knnserve_app.server.http.scoring_route import PendingResponse
from knnserve_app.server.http.streaming import EncodedResponse
from knnserve_app.server.inference import (
    ScoringJob,
    ScoringOptions,
    ScoringResult,
    compute_predictions,
)
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.protocols import json_payloads
from knnserve_app.server.protocols.named_samples import encode_json_array
from knnserve_app.server.protocols.substitutions import (
    SUBSTITUTION_DESCRIPTIONS,
    list_substituted_features,
)


def _get_prediction_field(loaded_model: LoadedModel) -> ResponseField:
    """Return the response field that holds the predicted class or value."""
    return next(field for field in PREDICTION_FIELDS if field.applies_to(loaded_model.model))


def render_predictions(scored: ScoringResult) -> list[Any]:
    """Return the predicted class or value of each sample, as JSON values."""
    return [
        *_get_prediction_field(scored.loaded_model).to_json(
            scored, scored.loaded_model.json_encoder
        )
    ]


def create_payload_job(
    payload_keys: Sequence[str], context: RequestContext, options: ScoringOptions, body: bytes
) -> ScoringJob:
    """Decode the samples under one of `payload_keys` in `body`, and return their scoring job."""
    schema = context.loaded_model.model.schema
    if not options.needs_explanations:  # Only an explanation reports imputation for each sample.
        schema = schema.without_optional_features()
    values, samples, _ = json_payloads.decode_payload(
        context.loaded_model, schema, body, payload_keys
    )
    return context.create_job(values, options, lambda: samples[:])


def create_list_response(
    job: ScoringJob, key: str = "predictions", render_objects: JsonRenderer | None = None
) -> PendingResponse:
    """Return the response that scores `job` and lists its predictions under `key`.

    With `render_objects`, the list has an object for each sample, which contains its own flags.
    Otherwise it has bare predictions, and further keys report abstention and substituted values.
    """
    abstain_flags: list[bool] = []
    lists_abstain = job.loaded_model.model.max_error and not render_objects

    def render_block(scored: ScoringResult) -> list[Any]:
        if lists_abstain:
            abstain_flags.extend(scored.predictions.abstain.tolist())
        return (render_objects or render_predictions)(scored)

    def encode_suffix() -> bytes:
        """Return the keys after the list. It must be called after the last block is scored."""
        members: JsonObject = {"abstain": abstain_flags} if lists_abstain else {}
        if not render_objects:
            members |= list_substituted_features(job)
        return b"," + dumps(members).removeprefix(b"{") if members else b"}"

    def append_suffix(chunks: Iterable[bytes]) -> Iterator[bytes]:
        yield from chunks
        yield encode_suffix()

    def build_response() -> EncodedResponse:
        # One sample always fits in a block, so `block_size` is not computed for it.
        is_streamed = len(job.values) > 1 and len(job.values) > job.block_size
        body, remaining_chunks, _ = encode_json_array(
            map(render_block, job.score_blocks()), is_streamed=is_streamed
        )
        prefix = b"{%b:" % dumps(key)
        if remaining_chunks:
            return EncodedResponse(prefix + body, append_suffix(remaining_chunks))
        return EncodedResponse(prefix + body + encode_suffix())

    return PendingResponse(job, build_response)


def describe_list_operation(
    loaded_model: LoadedModel, payload_keys: Sequence[str], example: JsonObject
) -> JsonObject:
    """Return the OpenAPI `requestBody` and `responses`, with `example` as the example request."""
    description = f"The samples, under exactly one of the keys {', '.join(payload_keys)}."
    request = describe_json_content({"type": "object"}, description)
    request["content"]["application/json"]["example"] = example
    response_schema = create_object_schema(
        {
            "predictions": create_array_schema(
                _get_prediction_field(loaded_model).get_schema(loaded_model.model)
            )
        },
        {
            key: add_description(create_array_schema(STRING), text)
            for key, text in SUBSTITUTION_DESCRIPTIONS.items()
        },
    )
    if loaded_model.model.max_error is not None:
        response_schema["properties"]["abstain"] = add_description(
            create_array_schema(BOOLEAN), "For each sample, whether a person should decide."
        )
    response = describe_json_content(response_schema, "A prediction for each sample, in order.")
    predictions = render_predictions(
        compute_predictions(loaded_model, loaded_model.example_values, ScoringOptions())
    )
    response["content"]["application/json"]["example"] = json.loads(
        dumps({"predictions": predictions})
    )
    return {
        "requestBody": request | {"required": True},
        "responses": {"200": response},
    }
