"""The dataset of a model's rows, in which every column has the role that training gave it."""

import numpy as np

from knnserve.card import Card
from knnserve.errors import format_value
from knnserve.inference.reference_samples import get_text_columns
from knnserve.inference.state import ModelState, TrainingRecord
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.datetime import DatetimeFeature
from knnserve.schema.text import TextFeature
from knnserve.schema.vector import VectorFeature
from knnserve.utils.arrays import FloatArray
from knnserve_training.columns.metadata import compute_stored_group_ids
from knnserve_training.data.dataset import Dataset
from knnserve_training.data.wide_columns import TextColumn, VectorColumn, WideColumn
from knnserve_training.updates.row_merging import drop_empty_classes, take_reference_rows


def rebuild_dataset(state: ModelState, card: Card, record: TrainingRecord) -> Dataset:
    """Return the rows of `state` as `build_dataset` would, in order of row number.

    Roles are not inferred again, so no row or column is dropped and none changes its type.
    """
    state = drop_empty_classes(take_reference_rows(state, np.argsort(state.row_numbers)))
    definition = state.definition
    columns, wide_columns = _encode_features(state)
    # Training adds these dates to the features after it has split the rows.
    selected_dates = {name: columns.pop(name) for name in record.selected_dates}
    all_columns = columns | selected_dates
    groups, placeholder_count = compute_stored_group_ids(state.metadata_columns, card)
    placeholder_note = (
        f"The {placeholder_count:,} rows with the most frequent value of "
        f"{format_value(card['data']['group_column'])} were not grouped."
    )
    return Dataset(
        name=card["name"],
        target_name=definition.target.name,
        task=definition.target.task,
        task_reason=card["task_reason"],
        feature_names=list(columns),
        categories={
            feature.name: feature.categories
            for feature in definition.features
            if isinstance(feature, CategoricalFeature)
        },
        wide_columns=wide_columns,
        values=np.column_stack(list(columns.values())),
        targets=state.targets,
        row_numbers=state.row_numbers,
        classes=list(definition.target.classes),
        labels=list(definition.target.labels),
        metadata_columns=tuple(
            column for column in state.metadata_columns if column.spec.role != "text"
        ),
        groups=groups,
        group_column_name=card["data"]["group_column"],
        date_columns={
            feature.name: (feature.date_format, all_columns[feature.name])
            for feature in definition.features
            if isinstance(feature, DatetimeFeature)
        },
        date_components=dict(record.date_components),
        selected_dates=selected_dates,
        ignored_columns={entry["name"]: entry["reason"] for entry in card["ignored_columns"]},
        column_names=card["columns"],
        unlabeled_count=card["data"]["unlabelled_rows"],
        sentinels=definition.sentinels,
        notes=[placeholder_note] if placeholder_count else [],
    )


def _encode_features(state: ModelState) -> tuple[dict[str, FloatArray], dict[str, WideColumn]]:
    """Return each feature's column of `Dataset.values`, and each wide feature's dictionary."""
    schema = state.definition.schema
    columns: dict[str, FloatArray] = {}
    wide_columns: dict[str, WideColumn] = {}
    for feature, column_slice in zip(schema.features, schema.slices, strict=True):
        name, values = feature.name, state.reference_values[:, column_slice]
        if isinstance(feature, TextFeature):
            texts = list(get_text_columns(state)[name])
            static_embedding = feature.encoder.static_embedding
            wide_columns[name], columns[name] = TextColumn.from_texts(name, texts, static_embedding)
        elif isinstance(feature, VectorFeature):
            vectors = np.ascontiguousarray(values)
            wide_columns[name], columns[name] = VectorColumn.from_vectors(name, vectors)
        else:
            columns[name] = values[:, 0]
    return columns, wide_columns
