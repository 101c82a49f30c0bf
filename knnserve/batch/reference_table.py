"""A model's reference rows as a labelled table, in the units and spelling of its training table."""

from collections.abc import Sequence
from math import isnan
from typing import TYPE_CHECKING, Any

import numpy as np

from knnserve.inference.metadata_columns import MetadataColumn
from knnserve.inference.state import ModelState
from knnserve.io.date_parsing import DateFormat
from knnserve.io.output_escaping import EXPORTED_ID_COLUMN
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.datetime import DatetimeFeature, format_date
from knnserve.schema.feature import Feature
from knnserve.utils.arrays import FloatArray

if TYPE_CHECKING:
    import pandas as pd


def export_reference_rows(
    state: ModelState, row_ids: Sequence[str], column_order: Sequence[str]
) -> "pd.DataFrame":
    """Return the rows of `state` by row number, with their `row_ids` in the last column.

    The columns that are in `column_order` come first, in that order.
    """
    import pandas as pd

    columns = decode_reference_columns(state)
    names = dict.fromkeys([*(name for name in column_order if name in columns), *columns])
    frame = pd.DataFrame({name: columns[name] for name in names})
    frame[EXPORTED_ID_COLUMN] = list(row_ids)
    for feature in state.definition.features:
        if isinstance(feature, CategoricalFeature):
            frame[feature.name] = frame[feature.name].astype("category")
    return frame.take(np.argsort(state.row_numbers)).reset_index(drop=True)


def decode_reference_columns(state: ModelState) -> dict[str, Any]:
    """Return a list or an array for each feature, each metadata column and the target, by name."""
    schema, target = state.definition.schema, state.definition.target
    # An ID, a group or a text is exact only as it was written, even if it is a feature too.
    verbatim_columns = {
        column.spec.name: [text or None for text in column]
        for column in state.metadata_columns
        if column.spec.name and column.spec.role in ("id", "group", "text")
    }
    columns = {
        feature.name: _decode_feature(feature, state.reference_values[:, column_slice])
        for feature, column_slice in zip(schema.features, schema.slices, strict=True)
        if feature.name not in verbatim_columns
    } | verbatim_columns
    for column in state.metadata_columns:
        if column.spec.role in ("time", "shown") and column.spec.name not in columns:
            columns[column.spec.name] = _decode_metadata_column(column)
    columns[target.name] = (
        [target.classes[code] for code in state.targets.astype(np.int64).tolist()]
        if target.classes
        else state.targets
    )
    return columns


def _decode_feature(feature: Feature, values: FloatArray) -> Any:
    if isinstance(feature, DatetimeFeature):
        return _format_dates(values[:, 0], feature.date_format)
    return feature.decode_column(values)


def _decode_metadata_column(column: MetadataColumn) -> Any:
    spec = column.spec
    if spec.role == "time":
        seconds = column.numeric_values
        return _format_dates(seconds, spec.date_format) if spec.date_format else seconds
    if spec.column_type == "number":
        numbers = list(map(column.get_value, range(len(column))))
        if not any(isinstance(number, str) for number in numbers):
            return numbers
    return [text or None for text in column]


def _format_dates(seconds: FloatArray, date_format: DateFormat) -> list[str | None]:
    """Return ISO 8601 text, which keeps the UTC offsets that a datetime array would lose."""
    return [None if isnan(value) else format_date(value, date_format) for value in seconds.tolist()]
