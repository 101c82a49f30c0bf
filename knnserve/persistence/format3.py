"""Format 3, the current one: a JSON header, raw arrays and text columns, under one checksum."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from knnserve.card import Card
from knnserve.inference.metadata_columns import MetadataColumn
from knnserve.inference.state import ModelState
from knnserve.persistence.array_codec import (
    decode_arrays,
    decode_calibration,
    decode_residual_model,
    decode_steps,
    encode_arrays,
    encode_step,
)
from knnserve.persistence.header_codec import (
    HeaderRecord,
    decode_column_spec,
    decode_definition,
    decode_history,
    encode_column_spec,
    encode_definition,
    encode_history,
)
from knnserve.persistence.text_codec import index_text_tables, restore_encoded_texts
from knnserve.transforms.embedding import Embedding

FORMAT_VERSION = 3


def write_payload(state: ModelState, card: Card) -> dict[str, Any]:
    """Return the payload, a dict of strings and bytes that is saved on the Pipeline."""
    arrays = encode_arrays(state)
    header = HeaderRecord(
        card=card,
        definition=encode_definition(state.definition),
        steps=_get_step_names(state),
        kept=tuple(encode_column_spec(column.spec) for column in state.metadata_columns),
        history=encode_history(state.update_history),
        shapes={name: array.shape for name, array in arrays.items()},
    )
    payload = {
        "format": FORMAT_VERSION,
        "header": json.dumps(header.model_dump(), allow_nan=False),
        "arrays": {name: array.tobytes() for name, array in arrays.items()}
        | _encode_text_tables(state),
        "texts": [column.text_buffer for column in state.metadata_columns],
    }
    return payload | {"checksum": compute_checksum(payload)}


def read_payload(payload: Mapping[str, Any]) -> tuple[ModelState, Card]:
    """Decode a payload of format 3. A missing or unknown key raises ValueError or KeyError."""
    return decode_payload(read_header(payload), payload)


def read_header(payload: Mapping[str, Any]) -> Any:
    """Verify the checksum of `payload` and return its parsed JSON header."""
    if (checksum := compute_checksum(payload)) != payload["checksum"]:
        raise ValueError(f"expected checksum {payload['checksum']!s:.12}, computed {checksum:.12}")
    return json.loads(payload["header"])


def decode_payload(header_json: Any, payload: Mapping[str, Any]) -> tuple[ModelState, Card]:
    """Build the model state from a header of format 3 and the arrays and texts of `payload`."""
    header = HeaderRecord.model_validate(header_json)
    arrays = decode_arrays(payload["arrays"], header.shapes)
    metadata_columns = tuple(
        MetadataColumn(
            spec=decode_column_spec(spec), text_buffer=text, numeric_values=arrays[f"kept/{index}"]
        )
        for index, (spec, text) in enumerate(zip(header.kept, payload["texts"], strict=True))
    )
    definition = decode_definition(header.definition, payload["arrays"])
    state = ModelState(
        definition=definition,
        embedding=Embedding(decode_steps(header.steps, arrays)),
        reference_values=restore_encoded_texts(
            definition.schema, arrays["reference"], metadata_columns
        ),
        targets=arrays["targets"],
        row_numbers=arrays["rows"].astype(np.int64),
        metadata_columns=metadata_columns,
        outlier_scores=arrays["remoteness"],
        residual_model=decode_residual_model(arrays),
        calibration=decode_calibration(arrays),
        update_history=decode_history(header.history),
    )
    known_names = {*encode_arrays(state), *index_text_tables(definition.features)}
    if unknown_names := payload["arrays"].keys() - known_names:
        raise ValueError(f"unknown arrays {sorted(unknown_names)}")
    return state, header.card


def compute_checksum(payload: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(payload["header"].encode())
    for buffer in (*payload["arrays"].values(), *payload["texts"]):
        digest.update(buffer)
    return digest.hexdigest()


def compute_model_version(state: ModelState) -> str:
    """Return a short hash of the stored form of everything that can affect a prediction.

    The names of the target and of the ignored columns do not contribute, nor does the history.
    """
    definition = encode_definition(state.definition).model_dump()
    del definition["ignored"], definition["target"]["name"]
    digest = hashlib.sha256(
        json.dumps([definition, _get_step_names(state)], sort_keys=True).encode()
    )
    for column in state.metadata_columns:
        digest.update(column.text_buffer)
    for array in encode_arrays(state).values():
        digest.update(array.reshape(-1).data)
    for buffer in _encode_text_tables(state).values():
        digest.update(buffer)
    return digest.hexdigest()[:12]


def _encode_text_tables(state: ModelState) -> dict[str, bytes]:
    owners = index_text_tables(state.definition.features)
    return {name: owner.table_bytes for name, owner in owners.items()}


def _get_step_names(state: ModelState) -> tuple[str, ...]:
    return tuple(encode_step(step)[0] for step in state.embedding.steps)
