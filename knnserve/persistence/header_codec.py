"""Conversion between the in-memory classes and the records in a model file's JSON header."""

from collections.abc import Mapping
from typing import Any

from knnserve.inference.metadata_columns import ColumnSpec
from knnserve.inference.state import (
    AdditionRecord,
    ModelDefinition,
    RowNote,
    SuspendedThreshold,
    TrainingRecord,
    UpdateHistory,
)
from knnserve.inference.voting import VoteConfig
from knnserve.io.sentinels import Sentinels
from knnserve.persistence.feature_codec import (
    FeatureRecord,
    decode_date_format,
    decode_feature,
    encode_date_format,
    encode_feature,
)
from knnserve.persistence.records import (
    ColumnSpecRecord,
    HistoryRecord,
    Record,
    RowAdditionRecord,
    RowNoteRecord,
    SentinelsRecord,
    StoredTolerance,
    SuspendedThresholdRecord,
    TargetRecord,
    TrainingRunRecord,
    VoteRecord,
)
from knnserve.persistence.text_codec import TextFeatureDecoder, TextFeatureRecord
from knnserve.schema.target import Target


class DefinitionRecord(Record):
    features: tuple[FeatureRecord, ...]
    ignored: tuple[str, ...]
    target: TargetRecord
    vote: VoteRecord
    markers: SentinelsRecord
    tolerate: tuple[StoredTolerance, ...] | None
    max_error: float | None
    outlier_rate: float


class HeaderRecord(Record):
    #: The model card, whose keys are public and are stored as they are.
    card: Any
    definition: DefinitionRecord
    steps: tuple[str, ...]
    kept: tuple[ColumnSpecRecord, ...]
    history: HistoryRecord
    #: The shape of each stored array, by name.
    shapes: dict[str, tuple[int, ...]]


def encode_definition(definition: ModelDefinition) -> DefinitionRecord:
    target, vote, sentinels = definition.target, definition.vote_config, definition.sentinels
    return DefinitionRecord(
        features=tuple(map(encode_feature, definition.features)),
        ignored=definition.ignored_columns,
        target=TargetRecord(
            name=target.name, task=target.task, classes=target.classes, labels=target.labels
        ),
        vote=VoteRecord(
            k=vote.k,
            weights=vote.weights,
            positive=vote.positive_index,
            threshold=vote.threshold,
            cost=vote.error_costs,
            is_threshold_tuned=vote.is_threshold_tuned,
        ),
        markers=SentinelsRecord(
            gap=sentinels.missing_tokens,
            below_limit=sentinels.below_limit_tokens,
            below_values=sentinels.below_limit_values,
            durations=sentinels.duration_columns,
            not_gap=sentinels.non_missing_tokens,
            header_cells=sentinels.header_cells,
        ),
        tolerate=definition.validation_policy,
        max_error=definition.max_error,
        outlier_rate=definition.outlier_rate,
    )


def decode_definition(record: DefinitionRecord, buffers: Mapping[str, bytes]) -> ModelDefinition:
    text_decoder = TextFeatureDecoder(buffers)
    target, vote, sentinels = record.target, record.vote, record.markers
    return ModelDefinition(
        features=tuple(
            text_decoder.decode_feature(feature)
            if isinstance(feature, TextFeatureRecord)
            else decode_feature(feature)
            for feature in record.features
        ),
        ignored_columns=record.ignored,
        target=Target(
            name=target.name, task=target.task, classes=target.classes, labels=target.labels
        ),
        vote_config=VoteConfig(
            k=vote.k,
            weights=vote.weights,
            positive_index=vote.positive,
            threshold=vote.threshold,
            error_costs=vote.cost,
            is_threshold_tuned=vote.is_threshold_tuned,
        ),
        sentinels=Sentinels(
            missing_tokens=sentinels.gap,
            below_limit_tokens=sentinels.below_limit,
            below_limit_values=sentinels.below_values,
            duration_columns=sentinels.durations,
            non_missing_tokens=sentinels.not_gap,
            header_cells=sentinels.header_cells,
        ),
        validation_policy=record.tolerate,
        max_error=record.max_error,
        outlier_rate=record.outlier_rate,
    )


def encode_column_spec(spec: ColumnSpec) -> ColumnSpecRecord:
    date_format = encode_date_format(spec.date_format) if spec.date_format else None
    return ColumnSpecRecord(
        name=spec.name, role=spec.role, kind=spec.column_type, dates=date_format
    )


def decode_column_spec(record: ColumnSpecRecord) -> ColumnSpec:
    date_format = decode_date_format(record.dates) if record.dates else None
    return ColumnSpec(
        name=record.name, role=record.role, column_type=record.kind, date_format=date_format
    )


def encode_history(history: UpdateHistory) -> HistoryRecord:
    additions = tuple(
        RowAdditionRecord(
            first_row=addition.first_row_number,
            tolerances=addition.tolerances,
            retraining_reasons=addition.retraining_reasons,
        )
        for addition in history.additions
    )
    suspended_threshold = None
    if suspended := history.suspended_threshold:
        suspended_threshold = SuspendedThresholdRecord(
            classes=suspended.classes,
            positive_index=suspended.positive_index,
            threshold=suspended.threshold,
        )
    training = None
    if training_record := history.training_record:
        training = TrainingRunRecord(
            first_added_row=training_record.first_added_row_number,
            date_components=dict(training_record.date_components),
            selected_dates=training_record.selected_dates,
            held_out_rows=training_record.held_out_rows,
        )
    return HistoryRecord(
        first_unfitted_row=history.first_unfitted_row_number,
        additions=additions,
        suspended_threshold=suspended_threshold,
        retraining_reasons=history.retraining_reasons,
        update_notes=history.update_notes,
        row_notes=tuple(
            RowNoteRecord(text=note.text, rows=note.row_numbers) for note in history.row_notes
        ),
        training=training,
    )


def decode_history(record: HistoryRecord) -> UpdateHistory:
    additions = tuple(
        AdditionRecord(
            first_row_number=addition.first_row,
            tolerances=addition.tolerances,
            retraining_reasons=addition.retraining_reasons,
        )
        for addition in record.additions
    )
    suspended_threshold = None
    if suspended := record.suspended_threshold:
        suspended_threshold = SuspendedThreshold(
            classes=suspended.classes,
            positive_index=suspended.positive_index,
            threshold=suspended.threshold,
        )
    training_record = None
    if training := record.training:
        training_record = TrainingRecord(
            first_added_row_number=training.first_added_row,
            date_components=training.date_components,
            selected_dates=training.selected_dates,
            held_out_rows=training.held_out_rows,
        )
    return UpdateHistory(
        first_unfitted_row_number=record.first_unfitted_row,
        additions=additions,
        suspended_threshold=suspended_threshold,
        retraining_reasons=record.retraining_reasons,
        update_notes=record.update_notes,
        row_notes=tuple(
            RowNote(text=note.text, row_numbers=note.rows) for note in record.row_notes
        ),
        training_record=training_record,
    )
