"""Parsing of a `POST /rows` body into labelled samples. `LiveRows` validates their values."""

import json
from collections import Counter
from typing import Any, NoReturn

import orjson

from knnserve.errors import SampleError, ValidationIssue, truncate_text
from knnserve.inference.state import ModelState
from knnserve.schema.numeric import NumericFeature
from knnserve.validation.decoder import create_sample_limit_error
from knnserve.validation.json_input import Sample


def parse_json_rows(body: bytes, max_samples: int) -> tuple[list[Sample], bool]:
    """Return the one sample or the array of samples in `body`, and whether it was an array."""
    try:
        payload = json.loads(
            body.decode("utf-8-sig"),
            object_pairs_hook=_build_object,
            parse_constant=_reject_constant,
        )
        # The store's encoder rejects lone surrogates, deep nesting and integers above 64 bits.
        orjson.dumps(payload)
    except SampleError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        message = (
            f"expected JSON: {error}. Send UTF-8 JSON, or a table with Content-Type: text/csv."
        )
        raise SampleError([ValidationIssue(None, None, "json_invalid", message)]) from None
    if not isinstance(payload, list):
        return [payload], False
    if len(payload) > max_samples:
        raise create_sample_limit_error(max_samples)
    return payload, True


def _build_object(pairs: list[tuple[str, Any]]) -> Sample:
    sample = dict(pairs)
    if len(sample) < len(pairs):
        [(name, count)] = Counter(name for name, _ in pairs).most_common(1)
        message = f"expected one value, found {count}"
        raise SampleError([ValidationIssue(None, truncate_text(name), "repeated_key", message)])
    return sample


def _reject_constant(text: str) -> NoReturn:
    raise ValueError(f"{text} is not a JSON number")


def parse_csv_rows(
    state: ModelState, body: bytes, charset: str | None, max_samples: int
) -> list[Sample]:
    """Return the features, the target and the metadata columns of each row in a CSV `body`."""
    # These imports are too slow for start-up.
    from knnserve.validation.column_alignment import align_columns
    from knnserve.validation.csv_input import stream_limited_csv_body
    from knnserve.validation.table_serialization import list_label_columns, serialize_table

    schema, target = state.definition.schema, state.definition.target
    specs = [column.spec for column in state.metadata_columns]
    label_columns = list_label_columns(target.name, target.task, [spec.name for spec in specs])
    # Only the table knows its decimal and thousands separators. These entries replace the text.
    label_columns += [
        NumericFeature(spec.name)
        for spec in specs
        if spec.column_type == "number" and spec.role in ("shown", "time")
    ]
    samples: list[Sample] = []
    for table in stream_limited_csv_body(schema, body, charset, max_samples):
        table.check_rows()
        samples += serialize_table(schema, align_columns(schema, table), label_columns)
    # A spreadsheet saves an empty row as a line of delimiters.
    return [sample for sample in samples if not all(map(_is_missing, sample.values()))]


def _is_missing(value: object) -> bool:
    return value is None or value != value
