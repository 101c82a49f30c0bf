"""Decoding and encoding for /predict, /proba, /neighbors and /explain: JSON objects and CSV."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain

from orjson import dumps
from pydantic_core import from_json

from knnserve.errors import SampleError, ValidationIssue
from knnserve.responses import fields
from knnserve.responses.json_schema import JsonObject
from knnserve.responses.rendering import ResponseField
from knnserve.schema.schema import Schema
from knnserve.utils.arrays import FloatArray
from knnserve.validation.json_input import RejectedSamples
from knnserve_app.server import inference
from knnserve_app.server.errors import to_error_details, to_request_error
from knnserve_app.server.http.query import EmptyQuery
from knnserve_app.server.http.request_context import RequestContext
from knnserve_app.server.http.scoring_route import MicroBatchScorer, PendingResponse
from knnserve_app.server.http.streaming import JSON_HEADERS, EncodedResponse
from knnserve_app.server.inference import SampleOrigin, ScoringJob, ScoringOptions
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.monitoring.drift_monitor import is_excluded_from_drift
from knnserve_app.server.protocols import raw_columns

#: The response header that counts the title rows skipped in a CSV body.
SKIPPED_ROWS_HEADER = "X-Rows-Passed-Over"

#: A CSV body up to this size is cheap enough to parse on the event loop.
_MAX_INLINE_CSV_BYTES = 1024
#: The start of pandas' default `to_json()` output: a column name, then the first row's label.
_FIRST_COLUMN = re.compile(rb'\s*\{\s*"([^"]*)"\s*:\s*\{\s*"([^"]*)"')
_OPENING_BRACE = ord("{")


@dataclass(frozen=True)
class ResponseType:
    """The JSON object that a route returns for each sample."""

    schema_name: str
    fields: tuple[ResponseField, ...]
    requires_classes: bool = False

    def get_unsupported_reason(self, loaded_model: LoadedModel) -> str | None:
        if self.requires_classes and not loaded_model.classes:
            return "a regression model has no class probabilities. Use /predict for an interval."
        return None


PREDICTION = ResponseType("Prediction", fields.PREDICTION_FIELDS)
PROBABILITIES = ResponseType(
    "Probabilities", fields.PREDICTION_FIELDS + fields.PROBABILITY_FIELDS, requires_classes=True
)
NEIGHBORS = ResponseType(
    "Neighbors", fields.PREDICTION_FIELDS + fields.NEIGHBOR_FIELDS + fields.FILTER_FIELDS
)
EXPLANATION = ResponseType("Explanation", fields.PREDICTION_FIELDS + fields.EXPLANATION_FIELDS)
RESPONSE_TYPES = PREDICTION, PROBABILITIES, NEIGHBORS, EXPLANATION


def score_samples(
    context: RequestContext, query: EmptyQuery, body: bytes, response_type: ResponseType
) -> PendingResponse:
    """Decode a JSON or CSV body, and return the response that will score its samples."""
    loaded_model, rejected, headers = context.loaded_model, RejectedSamples(), [*JSON_HEADERS]
    options = query.to_options(loaded_model)
    collected_errors = rejected if options.reports_errors_per_sample else None
    if context.is_csv:
        schema = loaded_model.model.schema
        job, headers = create_csv_job(context, schema, options, body, collected_errors)
        is_array = True
    else:
        values, is_array = decode_json_samples(loaded_model, body, collected_errors)
        job = context.create_job(
            values, options, partial(raw_columns.read_raw_json_samples, body), rejected
        )
    job.filter_values = raw_columns.read_filter_values(context, options.row_filter, body, rejected)
    render = loaded_model.get_renderer(response_type.fields)
    if not is_array:
        return PendingResponse(
            job, lambda: EncodedResponse(dumps(render(next(job.score_blocks()))[0]))
        )
    blocks: Iterator[list[JsonObject]] = map(render, job.score_blocks())
    sample_count = len(job.values) + len(rejected)
    if rejected:
        if monitor := context.drift_monitor:
            monitor.record_rejected_samples(rejected.values())
        blocks = _insert_errors(chain.from_iterable(blocks), rejected, sample_count, job.block_size)
    is_streamed = sample_count > job.block_size
    return PendingResponse(
        job, lambda: encode_json_array(blocks, is_streamed=is_streamed)._replace(headers=headers)
    )


def create_micro_batch_scorer(
    response_type: ResponseType, context: RequestContext, query: EmptyQuery
) -> MicroBatchScorer | None:
    """Return a function that scores many single-sample JSON requests in one search.

    Returns None if the body is CSV, if one sample is as expensive as a batch, if the query's
    filter needs columns other than the features, or if the request is excluded from drift.
    """
    loaded_model, runtime = context.loaded_model, context.runtime
    options = query.to_options(loaded_model)
    is_cheap = context.create_job(loaded_model.example_values, options).is_single_sample
    if context.is_csv or not is_cheap or options.row_filter.non_feature_columns:
        return None
    if is_excluded_from_drift(context.headers):  # A micro-batch has requests with any headers.
        return None
    render = loaded_model.get_renderer(response_type.fields)

    def score_micro_batch(bodies: list[bytes], request_ids: list[str]) -> list[bytes | None]:
        array_indices = [index for index, body in enumerate(bodies) if body[0] != _OPENING_BRACE]
        samples = bodies.copy()
        for index in array_indices:
            samples[index] = samples[index][1:-1]
        values, rejected_indices = loaded_model.model.sample_validator.decode_sample_texts(samples)
        recorder = runtime.prediction_recorder
        origin = _create_origin(samples, request_ids, rejected_indices) if recorder else None
        scored = inference.score_batch(loaded_model, values, options, recorder, origin)
        responses: list[bytes | None] = [*map(dumps, render(scored))]
        for index in rejected_indices:
            responses.insert(index, None)
        for index in array_indices:
            if response := responses[index]:
                responses[index] = b"[%b]" % response
        return responses

    return score_micro_batch


def _create_origin(
    samples: list[bytes], request_ids: list[str], rejected: list[int]
) -> SampleOrigin:
    """Describe the accepted samples of a micro-batch for the prediction log."""
    if rejected:
        accepted = [index for index in range(len(samples)) if index not in rejected]
        samples = [samples[index] for index in accepted]
        request_ids = [request_ids[index] for index in accepted]
    return SampleOrigin(
        request_ids, [0] * len(samples), lambda rows: [*map(from_json, samples[rows])]
    )


def decode_json_samples(
    loaded_model: LoadedModel, body: bytes, rejected: RejectedSamples | None = None
) -> tuple[FloatArray, bool]:
    """Return the encoded values of one sample or an array of them, and whether it was an array."""
    validator = loaded_model.model.sample_validator
    try:
        return validator.decode_json(body, loaded_model.settings.max_samples, rejected)
    except SampleError as error:
        if _is_column_oriented_frame(loaded_model.model.schema, body):
            message = (
                "expected a sample or an array of samples, found an object of columns. "
                'From pandas, send to_json(orient="records").'
            )
            raise to_request_error(
                SampleError([ValidationIssue(None, None, "shape", message)])
            ) from None
        raise to_request_error(error, is_array=validator.is_array(body)) from None


def _is_column_oriented_frame(schema: Schema, body: bytes) -> bool:
    match = _FIRST_COLUMN.match(body)
    if not match or b"".join(body[-64:].split())[-2:] != b"}}":
        return False
    name, label = (group.decode(errors="replace") for group in match.groups())
    return name in schema.names or label not in (*schema.names, *schema.ignored_names)


@cache
def _load_csv_reader() -> Callable[..., tuple[FloatArray, int]]:
    """Import the CSV reader on first use, because the import is too slow for start-up."""
    from knnserve.validation.csv_input import decode_csv

    return decode_csv


def create_csv_job(
    context: RequestContext,
    schema: Schema,
    options: ScoringOptions,
    body: bytes,
    rejected: RejectedSamples | None = None,
) -> tuple[ScoringJob, list[tuple[bytes, bytes]]]:
    """Decode a CSV body, and return its scoring job and the response headers."""
    values, skipped_row_count = _load_csv_reader()(
        schema,
        body,
        max_rows=context.loaded_model.settings.max_samples,
        encoding=context.charset,
        rejected=rejected,
        single_row_only=context.is_fast_path and len(body) > _MAX_INLINE_CSV_BYTES,
    )
    read_raw_samples = partial(raw_columns.read_raw_csv_samples, schema, body, context.charset)
    job = context.create_job(values, options, read_raw_samples, rejected or ())
    return job, [*JSON_HEADERS, (SKIPPED_ROWS_HEADER.lower().encode(), b"%d" % skipped_row_count)]


def estimate_decode_cost(context: RequestContext, size: int) -> float:
    """Return the cost of decoding `size` bytes. An infinite cost moves the work to a thread.

    A CSV body is parsed on the event loop only if it is short and the reader is already imported.
    The fast path also accepts a longer body, provided that it is a single row of a wide model.
    """
    if context.is_csv:
        max_size = (
            context.loaded_model.max_sample_bytes if context.is_fast_path else _MAX_INLINE_CSV_BYTES
        )
        if size > max_size or not _load_csv_reader.cache_info().currsize:
            return math.inf
    return size * context.loaded_model.decode_cost_per_byte


def _insert_errors(
    results: Iterator[JsonObject], rejected: RejectedSamples, sample_count: int, block_size: int
) -> Iterator[list[JsonObject]]:
    """Yield blocks of `results`, with an error object at the index of each rejected sample."""
    for start in range(0, sample_count, block_size):
        yield [
            {"detail": to_error_details(rejected[index])} if index in rejected else next(results)
            for index in range(start, min(start + block_size, sample_count))
        ]


def encode_json_array(blocks: Iterator[Sequence[object]], *, is_streamed: bool) -> EncodedResponse:
    """Encode the blocks' items as one JSON array, lazily block by block if `is_streamed`."""

    def generate_chunks() -> Iterator[bytes]:
        prefix = b"["
        for block in blocks:
            yield prefix + memoryview(dumps(block))[1:-1]
            prefix = b","
        yield b"]"

    chunks = generate_chunks()
    return (
        EncodedResponse(next(chunks), chunks) if is_streamed else EncodedResponse(b"".join(chunks))
    )
