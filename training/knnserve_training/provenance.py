"""The record of a training run's options and data, for the card's `provenance`."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from knnserve.card import Provenance
from knnserve.inference.state import ModelState
from knnserve.provenance import create_provenance
from knnserve.schema.target import Target
from knnserve_training.data.dataset import Dataset
from knnserve_training.data.wide_columns import TextColumn, VectorColumn
from knnserve_training.settings import TrainingSettings

#: The fields of `ReadOptions` that knnserve sets itself, and the user cannot.
_INTERNAL_FIELDS = frozenset(
    {
        "keep_all_rows",
        "expected_columns",
        "expected_header",
        "known_categories",
        "text_columns",
        "min_column_count",
    }
)


def build_provenance(state: ModelState, dataset: Dataset, settings: TrainingSettings) -> Provenance:
    """Return the provenance of the model `state`, which was trained on `dataset`."""
    options = {**dataset.options, **record_options(settings)}
    # No options reproduce a model that was converted from a Pipeline.
    is_reproducible = state.update_history.training_record is not None
    return create_provenance(options if is_reproducible else None, compute_data_hash(dataset))


def record_options(*option_sets: Any) -> dict[str, object]:
    """Return every field of the dataclass instances `option_sets` as a JSON value, by name."""
    options = {
        field.name: getattr(option_set, field.name)
        for option_set in option_sets
        for field in fields(option_set)
        if field.name not in _INTERNAL_FIELDS
    }
    # A directory's path may contain a user name, and the card is served to every client.
    encoder = options.get("text_encoder")
    if encoder and os.path.isdir(os.path.expanduser(encoder)):
        options["text_encoder"] = "(directory)"
    return dict(json.loads(json.dumps(options, default=_to_json_value)))


def restore_settings(options: Mapping[str, Any]) -> TrainingSettings:
    """Return the settings among the recorded `options`. Any that is absent gets its default."""
    names = {field.name for field in fields(TrainingSettings)} & options.keys()
    return TrainingSettings(**{name: _restore_tuples(options[name]) for name in names})


def drop_stale_positive(options: dict[str, Any] | None, target: Target) -> dict[str, Any] | None:
    """Return `options` without a positive class that `target` no longer has."""
    if options is None or options["positive"] is None:
        return options
    positive = options["positive"]
    labels = [label.casefold() for label in target.labels]
    is_present = positive in target.classes or str(positive).casefold() in labels
    return options if is_present else options | {"positive": None}


def _restore_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _restore_tuples(item) for key, item in value.items()}
    return tuple(value) if isinstance(value, list) else value


def _to_json_value(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return str(value)


def compute_data_hash(dataset: Dataset) -> str:
    """Return the SHA-256 of the decoded rows, which is independent of the table's file format."""
    wide_columns = dataset.wide_columns.values()
    texts = [column.texts for column in wide_columns if isinstance(column, TextColumn)]
    vectors = [column.vectors for column in wide_columns if isinstance(column, VectorColumn)]
    vocabulary = [dataset.feature_names, dataset.categories, dataset.classes, texts]
    digest = hashlib.sha256(json.dumps(vocabulary, sort_keys=True).encode())
    for array in (dataset.row_numbers, dataset.targets, *dataset.values.T, *vectors):
        # NaN has several bit patterns.
        digest.update(np.where(np.isnan(array), np.nan, array).astype("<f8", order="C").data)
    return digest.hexdigest()
