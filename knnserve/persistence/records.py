"""The records in the JSON header of format 3. Each field name here is a stored key.

No field has a default, so a missing key is an error, and so is an unknown one. The records of the
feature types are in `feature_codec`.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict

StoredScalar = bool | int | float | str
StoredTolerance = Literal["categories", "gaps", "limits"]
StoredRetrainingReason = Literal["new_class", "changed_rows", "new_categories", "degraded_score"]


class Record(BaseModel):
    """The base class of stored records."""

    # Deferring builds one validator for the whole header, instead of one for each record.
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class TimeZoneRecord(Record):
    names: tuple[str, ...]
    offsets: tuple[int, ...]


class DateFormatRecord(Record):
    order: Literal["dmy", "mdy", "ymd"] | None
    unit: Literal["excel", "s", "ms", "us", "ns"] | None
    local: bool
    time_zone: TimeZoneRecord | None
    first_year: int


class TargetRecord(Record):
    name: str
    task: Literal["classification", "regression"]
    classes: tuple[StoredScalar, ...]
    labels: tuple[str, ...]


class VoteRecord(Record):
    k: int
    weights: Literal["uniform", "distance", "softmax", "squared_distance"]
    positive: int | None
    threshold: float
    cost: tuple[float, float] | None
    is_threshold_tuned: bool


class SentinelsRecord(Record):
    gap: tuple[str, ...]
    below_limit: tuple[str, ...]
    below_values: dict[str, float]
    durations: tuple[str, ...]
    not_gap: tuple[str, ...]
    header_cells: tuple[tuple[str, ...], ...]


class ColumnSpecRecord(Record):
    name: str
    role: Literal["id", "group", "time", "shown", "row_id", "text"]
    kind: Literal["text", "number", "date"]
    dates: DateFormatRecord | None


class RowAdditionRecord(Record):
    first_row: int
    tolerances: tuple[tuple[int, StoredTolerance], ...]
    retraining_reasons: tuple[StoredRetrainingReason, ...]


class SuspendedThresholdRecord(Record):
    classes: tuple[StoredScalar, ...]
    positive_index: int
    threshold: float


class RowNoteRecord(Record):
    text: str
    rows: tuple[int, ...]


class TrainingRunRecord(Record):
    first_added_row: int
    date_components: dict[str, tuple[str, ...]]
    selected_dates: tuple[str, ...]
    held_out_rows: str


class HistoryRecord(Record):
    first_unfitted_row: int | None
    additions: tuple[RowAdditionRecord, ...]
    suspended_threshold: SuspendedThresholdRecord | None
    retraining_reasons: tuple[StoredRetrainingReason, ...]
    update_notes: tuple[str, ...]
    row_notes: tuple[RowNoteRecord, ...]
    training: TrainingRunRecord | None
