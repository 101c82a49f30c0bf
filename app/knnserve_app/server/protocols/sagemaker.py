"""SageMaker's formats. CSV and JSON Lines have one line for each sample, in both directions."""

import csv
import io
from collections.abc import Callable
from contextlib import suppress
from email.message import Message
from email.utils import collapse_rfc2231_value
from functools import lru_cache

from orjson import dumps, loads

from knnserve.errors import TableError, format_value
from knnserve.io.output_escaping import escape_formula
from knnserve.responses.rendering import JsonRenderer
from knnserve.utils.text_normalization import normalize_column_name
from knnserve.validation.json_input import Sample
from knnserve_app.server.errors import RequestError, create_bad_request_error
from knnserve_app.server.http.request_context import RequestContext
from knnserve_app.server.http.scoring_route import PendingResponse
from knnserve_app.server.http.streaming import EncodedResponse
from knnserve_app.server.inference import ScoringJob, ScoringOptions, ScoringResult
from knnserve_app.server.platforms.environment import is_batch_transform
from knnserve_app.server.protocols import json_payloads, named_samples
from knnserve_app.server.protocols.json_payloads import DecodedPayload
from knnserve_app.server.protocols.prediction_lists import render_predictions
from knnserve_app.server.protocols.raw_columns import convert_columns_to_samples

CSV, JSON, JSON_LINES = "text/csv", "application/json", "application/jsonlines"
#: The format that each supported media type or range selects.
_FORMATS = {
    **dict.fromkeys([JSON, "application/*", "*/*"], JSON),
    **dict.fromkeys([CSV, "text/*"], CSV),
    **dict.fromkeys([JSON_LINES, "application/jsonl", "application/x-ndjson"], JSON_LINES),
}


@lru_cache(maxsize=32)
def _parse_media_type(value: bytes) -> tuple[str, dict[str, str]]:
    """Return the lower-case media type and the parameters of a header value."""
    message = Message()
    message["content-type"] = value.decode("latin-1").lower()
    parameters = {name: collapse_rfc2231_value(text) for name, text in message.get_params([])[1:]}
    return message.get_content_type(), parameters


@lru_cache(maxsize=32)
def select_response_media_type(accept: bytes) -> str:
    """Return the format that an Accept header prefers, or raise RequestError with status 406."""
    priorities = {}
    for entry in (accept.strip() or b"*/*").split(b","):
        media_type, parameters = _parse_media_type(entry.strip())
        with suppress(ValueError):
            if media_type in _FORMATS and (quality := float(parameters.get("q", 1))) > 0:
                priorities[media_type] = quality, "*" not in media_type
    if not priorities:
        actual = format_value(accept.decode("latin-1"))
        message = f"Accept: expected {JSON}, {JSON_LINES} or {CSV}, found {actual}"
        raise RequestError(406, "not_acceptable", message)
    return _FORMATS[max(priorities, key=priorities.__getitem__)]


def decode_json_body(context: RequestContext, body: bytes) -> DecodedPayload:
    """Decode one of MLflow's JSON payloads, or JSON Lines with an object or array on each line."""
    loaded_model = context.loaded_model
    schema = loaded_model.model.schema.without_optional_features()
    media_type, _ = _parse_media_type(context.headers.get(b"content-type", b""))
    if _FORMATS.get(media_type) != JSON_LINES:
        return json_payloads.decode_payload(loaded_model, schema, body, json_payloads.PAYLOAD_KEYS)
    lines = body.strip()
    # The line breaks are retained, so that a syntax error has the body's line number.
    instances = b'{"instances":[%b]}' % lines.replace(b"\n", b",\n")
    payload = json_payloads.decode_payload(loaded_model, schema, instances, ["instances"])
    if (line_count := lines.count(b"\n") + 1) != len(payload.values):
        raise create_bad_request_error(
            f"expected one sample on each of the {line_count:,} lines, "
            f"found {len(payload.values):,} samples"
        )
    return payload


def create_csv_job(context: RequestContext, options: ScoringOptions, body: bytes) -> ScoringJob:
    """Decode a CSV body, with or without a header, and return its scoring job."""
    # The imports are deferred, because the table reader is too slow for start-up.
    from knnserve.validation.csv_input import decode_csv_chunks, limit_row_count
    from knnserve.validation.headerless_csv import stream_headerless_body

    loaded_model = context.loaded_model
    schema = loaded_model.model.schema.without_optional_features()
    _, parameters = _parse_media_type(context.headers[b"content-type"])
    if _has_header(context, parameters, body):
        return named_samples.create_csv_job(context, schema, options, body)[0]

    def read_raw_samples() -> list[Sample]:
        return [
            sample
            for table in stream_headerless_body(schema, body, parameters.get("charset"))
            for sample in convert_columns_to_samples(
                {column.name: column.to_strings() for column in table.columns}, len(table)
            )
        ]

    chunks = stream_headerless_body(schema, body, parameters.get("charset"))
    values, _ = decode_csv_chunks(
        schema, limit_row_count(chunks, loaded_model.settings.max_samples)
    )
    return context.create_job(values, options, read_raw_samples)


def _has_header(context: RequestContext, parameters: dict[str, str], body: bytes) -> bool:
    """Return whether `body` has a header, which RFC 4180's `header` parameter may declare."""
    from knnserve.validation.headerless_csv import is_header, read_first_record

    declaration = parameters.get("header")
    if declaration not in (None, "present", "absent"):
        raise create_bad_request_error(
            "Content-Type: expected header=present or header=absent, "
            f"found {format_value(declaration)}"
        )
    if declaration == "absent":
        return False
    schema = context.loaded_model.model.schema
    if declaration == "present" and not is_batch_transform():
        return True
    cells = read_first_record(body, parameters.get("charset"))
    has_header = declaration == "present" or is_header(schema, cells)
    if has_header and is_batch_transform():
        # Only a file's first mini-batch has the header. The others are read in feature order.
        cell_keys = [*map(normalize_column_name, cells)]
        if cell_keys != [*map(normalize_column_name, schema.names)]:
            raise TableError(
                "in batch transform, expected no header, or a header of only the features in the "
                f"model's order, found {format_value(','.join(cells))}."
            )
    return has_header


def create_csv_response(job: ScoringJob) -> PendingResponse:
    """Return rows of the prediction and, if `max_error` applies, of `abstain`."""
    lists_abstain = job.options.max_error or job.loaded_model.model.max_error

    def encode_block(scored: ScoringResult) -> bytes:
        # A class is rendered as a fragment of encoded JSON, so it has to be parsed.
        columns = [loads(dumps(render_predictions(scored)))]
        if lists_abstain:
            columns.append(scored.predictions.abstain.tolist())
        text = io.StringIO()
        rows = zip(*(map(_format_cell, column) for column in columns), strict=True)
        csv.writer(text, lineterminator="\n").writerows(rows)
        return text.getvalue().encode()

    return _create_line_response(job, encode_block, f"{CSV}; charset=utf-8")


def _format_cell(value: object) -> str:
    return escape_formula(value) if isinstance(value, str) else dumps(value).decode()


def create_json_lines_response(job: ScoringJob, render_objects: JsonRenderer) -> PendingResponse:
    """Return one line for each object that `render_objects` creates."""

    def encode_block(scored: ScoringResult) -> bytes:
        return b"".join([dumps(result) + b"\n" for result in render_objects(scored)])

    return _create_line_response(job, encode_block, JSON_LINES)


def _create_line_response(
    job: ScoringJob, encode_block: Callable[[ScoringResult], bytes], content_type: str
) -> PendingResponse:
    if not len(job.values):
        raise create_bad_request_error("expected at least one sample, found none")

    def build_response() -> EncodedResponse:
        chunks = map(encode_block, job.score_blocks())
        remaining_chunks = chunks if len(job.values) > job.block_size else None
        headers = [(b"content-type", content_type.encode())]
        return EncodedResponse(next(chunks), remaining_chunks, headers)

    return PendingResponse(job, build_response)
