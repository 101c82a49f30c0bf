"""The reader of format 1, in which the card defined the model and the embedding was linear."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from knnserve.card import Card
from knnserve.inference.metadata_columns import ColumnSpec, MetadataColumn
from knnserve.inference.state import ModelDefinition, ModelState
from knnserve.inference.voting import VoteConfig
from knnserve.io import Column
from knnserve.persistence.array_codec import decode_arrays, decode_calibration
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.feature import Feature
from knnserve.schema.numeric import NumericFeature
from knnserve.schema.target import Target
from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import Impute, Linear, OneHot, Scale
from knnserve.utils.arrays import FloatArray

_HASHED_CARD_KEYS = ("task", "features", "classes", "selected")


def read_payload(payload: Mapping[str, Any]) -> tuple[ModelState, Card]:
    """Decode a payload of format 1, whose model version is also its checksum."""
    header = json.loads(payload["header"])
    card, arrays = header["card"], decode_arrays(payload["arrays"], header["shapes"])
    hashed_values = [header["ids"], *(card.get(key) for key in _HASHED_CARD_KEYS)]
    digest = hashlib.sha256(json.dumps(hashed_values, sort_keys=True).encode())
    for name in arrays:
        digest.update(payload["arrays"][name])
    if (checksum := digest.hexdigest()[:12]) != card["version"]:
        raise ValueError(f"expected checksum {card['version']}, computed {checksum}")

    entries = zip(card["features"], arrays["fills"].tolist(), strict=True)
    classes, labels = ([entry[key] for entry in card["classes"]] for key in ("value", "label"))
    definition = ModelDefinition(
        features=tuple(_decode_feature(entry, fill_value) for entry, fill_value in entries),
        ignored_columns=tuple(column["name"] for column in card["ignored_columns"]),
        target=Target(card["target"], card["task"], tuple(classes), tuple(labels)),
        vote_config=VoteConfig(int(card["selected"]["k"]), card["selected"]["weights"]),
    )
    encoding = Embedding((Impute(arrays["fills"]), OneHot(definition.schema.category_counts)))
    state = ModelState(
        definition=definition,
        embedding=_append_projection(encoding, arrays["centre"], arrays["matrix"]),
        reference_values=arrays["reference"],
        targets=arrays["targets"],
        row_numbers=arrays["rows"].astype(np.int64),
        metadata_columns=() if header["ids"] is None else (_build_id_column(header["ids"]),),
        outlier_scores=arrays["remoteness"],
        calibration=decode_calibration(arrays),
    )
    return state, card


def _build_id_column(ids: list[str]) -> MetadataColumn:
    """Return `ids` as a column with an empty name, since format 1 does not store the name."""
    return MetadataColumn.from_column(ColumnSpec("", "id"), Column("", ids))


def _decode_feature(entry: Mapping[str, Any], fill_value: float) -> Feature:
    name, nullable = str(entry["name"]), bool(entry["nullable"])
    if entry["type"] == "category":
        return CategoricalFeature(
            name, default_value=fill_value, nullable=nullable, categories=tuple(entry["categories"])
        )
    (minimum, maximum), (low, high) = map(float, entry["observed"]), map(float, entry["limits"])
    return NumericFeature(
        name,
        default_value=fill_value,
        nullable=nullable,
        observed=(minimum, maximum),
        limits=(low, high),
    )


def _append_projection(encoding: Embedding, center: FloatArray, matrix: FloatArray) -> Embedding:
    """Append `(x - center) @ matrix`. A `matrix` of one row holds the diagonal."""
    if len(matrix) < len(center):
        return encoding.append_steps(Scale(center, matrix[0]))
    return encoding.append_steps(Scale(center, np.ones(len(center))), Linear(matrix))
