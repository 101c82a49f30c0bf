"""Decoding of tables and prediction logs for drift detection, in which no value is rejected."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from knnserve.errors import format_suggestion, format_value
from knnserve.inference.metadata_columns import select_columns_by_role
from knnserve.io import Column, Table
from knnserve.io.date_parsing import DateFormat
from knnserve.io.log_columns import EXCLUSION_KEY, find_log_column
from knnserve.model import Model
from knnserve.schema.datetime import DatetimeFeature
from knnserve.schema.feature import index_by_column
from knnserve.schema.schema import Schema
from knnserve.utils.arrays import BoolArray, FloatArray
from knnserve.utils.text_normalization import find_name_indices
from knnserve.validation.table_input import decode_table

MALFORMED_SUBJECT = "Malformed rows were skipped"
_LOG_NOTE = "A prediction log has no record of the samples that the server rejected."


class Occurrences(NamedTuple):
    """The rows or cells of one kind that a note counts."""

    subject: str
    total: int
    first_location: str


class Timestamps(NamedTuple):
    """The rows' times, in seconds since 1970. An unknown time is not finite."""

    #: The column's name, for the timeline's axis.
    name: str
    seconds: FloatArray


@dataclass(frozen=True)
class SampleBlock:
    """Consecutive rows of a table, encoded for a model."""

    #: Shape (rows, schema.width). A cell that could not be encoded is infinite.
    values: FloatArray
    timestamps: Timestamps | None
    notes: list[str]
    occurrences: list[Occurrences]


def is_prediction_log(table: Table) -> bool:
    return all(find_log_column(table, key) for key in ("request_id", "model", "model_version"))


def list_absent_features(schema: Schema, table: Table) -> list[str]:
    """Return the names of the features for which the aligned `table` has no column."""
    names = table.column_names
    inexact_names = set(schema.names).difference(names)
    return [n for n in schema.names if n in inexact_names and not find_name_indices(n, names)]


def has_feature_majority(schema: Schema, table: Table) -> bool:
    """Return whether `table` has at least half of the features. Otherwise it is another table."""
    return 2 * len(list_absent_features(schema, table)) <= len(schema.names)


def decode_samples(model: Model, table: Table, *, with_timestamps: bool) -> SampleBlock:
    """Encode the aligned `table`. An absent column is missing, and a malformed row is skipped.

    Raises SampleError if a column is repeated, or if most of the features are absent.
    """
    schema = model.schema
    notes, occurrences = [], []
    if table.row_errors:
        location = table.format_location(min(table.row_errors))
        occurrences.append(Occurrences(MALFORMED_SUBJECT, len(table.row_errors), location))
        table = table.take_rows(np.setdiff1d(np.arange(len(table)), list(table.row_errors)))
    if (is_excluded := _find_excluded_records(table)).any():
        location = table.format_location(int(is_excluded.argmax()))
        subject = "Records of requests that were excluded from drift were skipped"
        occurrences.append(Occurrences(subject, int(is_excluded.sum()), location))
        table = table.take_rows(np.flatnonzero(~is_excluded))
    if has_feature_majority(schema, table):
        absent_names = list_absent_features(schema, table)
        notes += [_describe_absent_feature(schema, table, name) for name in absent_names]
        empty_columns = [Column(name, [""] * len(table)) for name in absent_names]
        table = replace(table, columns=[*table.columns, *empty_columns])
    decoded = decode_table(schema, table)
    values = decoded.values
    if (is_unparsable := schema.reduce_to_features(np.isinf(values))).any():
        row_index, feature_index = np.argwhere(is_unparsable)[0].tolist()
        location = table.format_location(row_index, schema.names[feature_index])
        subject = "Cells that cannot be parsed count as unknown"
        occurrences.append(Occurrences(subject, int(is_unparsable.sum()), location))
    if is_prediction_log(table):
        notes.append(_LOG_NOTE)
        occurrences += _count_other_versions(model, table)
    timestamps = _read_timestamps(model, table, values) if with_timestamps else None
    return SampleBlock(values, timestamps, [*notes, *decoded.table.messages], occurrences)


def _find_excluded_records(table: Table) -> BoolArray:
    """Return a mask of a prediction log's records of probes and of the web page's requests."""
    column = find_log_column(table, EXCLUSION_KEY)
    if column is None or not is_prediction_log(table):
        return np.zeros(len(table), bool)
    texts, codes = column.factorize_cells()
    return np.asarray(np.array([text.lower() == "true" for text in texts], bool)[codes])


def _describe_absent_feature(schema: Schema, table: Table, name: str) -> str:
    known_names = {*schema.names, *schema.ignored_names}
    hint = format_suggestion(name, [n for n in table.column_names if n not in known_names])
    return f"{table.name} has no column {format_value(name)}, so it counts as missing{hint or '.'}"


def _count_other_versions(model: Model, log: Table) -> list[Occurrences]:
    column = find_log_column(log, "model_version")
    assert column is not None
    versions, codes = column.factorize_cells()
    indices = np.flatnonzero(np.array([v != model.card["version"] for v in versions], bool)[codes])
    if not len(indices):
        return []
    subject = "Records of other model versions were predicted again by this one"
    return [Occurrences(subject, len(indices), log.format_location(int(indices[0])))]


def _read_timestamps(model: Model, table: Table, values: FloatArray) -> Timestamps | None:
    """Return a log's times, or else the model's time column, or else its first date feature."""
    if is_prediction_log(table) and (column := find_log_column(table, "time")):
        return Timestamps("Time of the request (UTC)", DateFormat().parse_column(column))
    for spec in (c.spec for c in select_columns_by_role(model.state.metadata_columns, "time")):
        if spec.date_format and (indices := find_name_indices(spec.name, table.column_names)):
            return Timestamps(spec.name, spec.date_format.parse_column(table.columns[indices[0]]))
    for column_index, feature in index_by_column(model.schema.features, DatetimeFeature).items():
        return Timestamps(feature.name, values[:, column_index])
    return None
