"""The prediction log, with one JSON line per scored sample. Labelled lines are training data."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from orjson import OPT_UTC_Z, JSONEncodeError, dumps

from knnserve.io.log_columns import EXCLUSION_KEY
from knnserve.responses.fields import PREDICTION_FIELDS, PROBABILITY_FIELDS
from knnserve.responses.json_schema import JsonObject
from knnserve.responses.rendering import JsonRenderer
from knnserve.utils.text_normalization import normalize_column_name
from knnserve.validation.raw_texts import extract_sample_texts
from knnserve_app.server.inference import SampleOrigin, ScoringResult
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.monitoring.log_file import JsonLinesFile
from knnserve_app.server.monitoring.logs import AsyncLineWriter, log_message
from knnserve_app.server.monitoring.metrics import MetricsRegistry

#: The maximum size of the lines that a worker buffers while the disk is slow.
_MAX_BUFFER_BYTES = 64 * 2**20
#: Each write takes the GIL from the event loop several times, so writes are batched.
_BATCH_DELAY_SECONDS = 0.02
_VALUES_PER_CHUNK = 20_000
_CLOSE_TIMEOUT_SECONDS = 5
_RECORD_KEYS = "time", "request_id", "index", "model", "model_version", "sample", "answer"


class PredictionLog:
    """Appends scored samples to the file at `path`, from a background thread."""

    def __init__(self, path: Path, metrics: MetricsRegistry) -> None:
        self._count_dropped_lines = partial(
            metrics.server_counters.increment_counter, "lost_lines", "predictions"
        )
        self._count_dropped_lines(0)  # Create the metric series with a value of zero.
        self._writer = AsyncLineWriter(
            JsonLinesFile(path, self._count_dropped_lines).write,
            self._count_dropped_lines,
            max_buffer_bytes=_MAX_BUFFER_BYTES,
            batch_delay_seconds=_BATCH_DELAY_SECONDS,
        )

    def record_batch(self, scored: ScoringResult, origin: SampleOrigin) -> None:
        """Enqueue one line per sample without blocking. This may be called from any thread."""
        for lines in _encode_lines(scored, origin):
            self._writer.enqueue_lines(lines)

    def close(self) -> None:
        """Flush the buffered lines, and log an error if that times out."""
        if not self._writer.flush(_CLOSE_TIMEOUT_SECONDS):
            log_message(
                f"error: flushing the prediction log timed out after {_CLOSE_TIMEOUT_SECONDS} s."
            )


def _encode_lines(scored: ScoringResult, origin: SampleOrigin) -> Iterator[bytes]:
    """Yield the JSON lines of `scored`, in chunks that limit how long the GIL is held."""
    loaded_model, options = scored.loaded_model, scored.options
    render = loaded_model.get_or_compute(
        _select_renderer, options.coverage is not None, options.needs_probabilities
    )
    template = loaded_model.get_or_compute(_build_line_template, options.is_excluded_from_drift)
    template = template.replace(b"\0", dumps(datetime.now(UTC), option=OPT_UTC_Z))
    predictions = render(scored)
    chunk_size = max(1, _VALUES_PER_CHUNK // loaded_model.model.schema.width)
    for start in range(0, len(predictions), chunk_size):
        rows = slice(start, start + chunk_size)
        samples = _build_samples(scored, origin, rows)
        try:
            encoded_samples = [*map(dumps, samples)]
        except JSONEncodeError:  # orjson rejects integers over 64 bits, which an ID may be.
            encoded_samples = [
                dumps({name: _ensure_serializable(value) for name, value in sample.items()})
                for sample in samples
            ]
        records = zip(  # noqa: B905 (strict is slow)
            map(dumps, origin.request_ids[rows]),
            origin.sample_indices[rows],
            encoded_samples,
            map(dumps, predictions[rows]),
        )
        yield b"".join(map(template.__mod__, records))


def _build_line_template(loaded_model: LoadedModel, is_excluded: bool) -> bytes:
    """Return a %-format template for one line, with a NUL byte in place of the timestamp.

    A key that collides with the model's target or an ignored column gets the prefix `log_`, so
    that training on the log cannot read it as a label, an ID or a date.
    """
    reserved_names = [*map(normalize_column_name, loaded_model.model.schema.ignored_names)]
    name, version = (
        dumps(text).replace(b"%", b"%%") for text in (loaded_model.name, loaded_model.version)
    )
    record = dict(
        zip(_RECORD_KEYS, [b"\0", b"%b", b"%d", name, version, b"%b", b"%b"], strict=True)
    )
    if is_excluded:
        record[EXCLUSION_KEY] = b"true"
    members = []
    for key, value in record.items():
        is_reserved = normalize_column_name(key) in reserved_names or (
            key == "answer" and any(column.startswith("answer ") for column in reserved_names)
        )
        prefix = b"log_" if is_reserved and key != "sample" else b""
        members.append(b'"%b%b":%b' % (prefix, key.encode(), value))
    return b"{%b}\n" % b",".join(members)


def _select_renderer(
    loaded_model: LoadedModel, has_coverage: bool, has_probabilities: bool
) -> JsonRenderer:
    """Return the renderer of the response fields to log.

    Neighbours and explanations are omitted, because they are large and expose reference rows.
    """
    excluded_names = []
    if not has_coverage:
        excluded_names += ["interval", "prediction_set"]
        if not has_probabilities:
            excluded_names.append("probabilities")
    fields = PREDICTION_FIELDS + PROBABILITY_FIELDS
    return loaded_model.get_renderer(
        tuple(field for field in fields if field.name not in excluded_names)
    )


def _build_samples(scored: ScoringResult, origin: SampleOrigin, rows: slice) -> list[JsonObject]:
    """Return the features as they were decoded, and texts and ignored columns as they were sent.

    A target in the request is omitted, because a placeholder could be mistaken for a true label.
    """
    schema, values = scored.loaded_model.model.schema, scored.values[rows]
    samples = schema.decode_rows(values)
    unknown_indices = [] if schema.is_numeric else np.argwhere(schema.find_unknown(values)).tolist()
    if unknown_indices or schema.ignored_columns or schema.text_names:
        raw_samples = origin.read_raw_samples(rows)
        for row_index, feature_index in unknown_indices:
            name = schema.names[feature_index]
            samples[row_index][name] = raw_samples[row_index][name]
        for name, texts in extract_sample_texts(schema, raw_samples).items():
            for sample, text in zip(samples, texts, strict=True):
                sample[name] = text or None
        for name in schema.ignored_columns:
            for sample, raw_sample in zip(samples, raw_samples, strict=True):
                if name in raw_sample:
                    sample[name] = raw_sample[name]
    return samples


def _ensure_serializable(value: Any) -> Any:
    """Return `value`, or its JSON text if orjson cannot serialize it."""
    try:
        dumps(value)
    except JSONEncodeError:
        return json.dumps(value)
    return value
