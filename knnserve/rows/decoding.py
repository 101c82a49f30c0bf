"""Decoding of labelled samples, which may have categories and classes that the model lacks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from knnserve.errors import SampleError, ValidationIssue, format_value
from knnserve.inference.metadata_columns import ColumnSpec, MetadataColumn, select_columns_by_role
from knnserve.inference.reference_samples import decode_reference_rows
from knnserve.inference.row_ids import ROW_ID_SPEC
from knnserve.inference.state import ModelState
from knnserve.io.options import MAX_MAGNITUDE
from knnserve.io.table import format_cell
from knnserve.schema.categorical import UNKNOWN_CATEGORY, CategoricalFeature
from knnserve.schema.category_encoder import NO_MATCH, CategoryEncoder, Scalar
from knnserve.schema.datetime import format_date
from knnserve.schema.feature import index_by_column
from knnserve.schema.numeric import SIMPLE_NUMBER
from knnserve.schema.schema import Schema
from knnserve.schema.validation_policy import ValidationPolicy
from knnserve.utils.arrays import FloatArray
from knnserve.utils.text_normalization import MISSING_LABEL_TOKENS, normalize_text
from knnserve.validation.json_input import SampleValidator

Sample = Mapping[str, Any]
#: A column index in `values`, and a category of that column that the model was not trained on.
NewCategory = tuple[int, Scalar]

_BOOLEAN_ENCODER = CategoryEncoder((False, True), ())


class DecodedRow(NamedTuple):
    """A labelled sample, encoded for the model as it was trained."""

    #: Shape (columns,), with `UNKNOWN_CATEGORY` for each of `new_categories`.
    values: FloatArray
    new_categories: list[NewCategory]
    #: A class, which may be new, or a regression value.
    target: Scalar
    #: The text of each of the model's metadata columns.
    cells: list[str]


class RowDecoder:
    """Decodes labelled samples under the validation policy of `state`, extended by `tolerances`."""

    def __init__(self, state: ModelState, tolerances: ValidationPolicy) -> None:
        schema, self._target = state.definition.schema, state.definition.target
        # A sample's `knnserve_id` only names the row to replace, so it fills no column.
        self._specs = [
            replace(column.spec, name="") if column.spec == ROW_ID_SPEC else column.spec
            for column in state.metadata_columns
        ]
        ignored_names = dict.fromkeys(
            [*schema.ignored_names, *(spec.name for spec in self._specs), ROW_ID_SPEC.name]
        )
        self._validator = SampleValidator(
            Schema(
                [feature.with_policy(tolerances) for feature in schema.features],
                [name for name in ignored_names if name],
                sentinels=schema.sentinels,
            )
        )
        self._missing_numbers = schema.sentinels.missing_numbers
        self._categorical_features = index_by_column(schema.features, CategoricalFeature)
        self._class_encoders = [
            CategoryEncoder(names, MISSING_LABEL_TOKENS)
            for names in (self._target.classes, self._target.labels)
        ]
        #: The names of the columns that the model reads from a labelled sample.
        self.column_names = frozenset(
            [*schema.names, self._target.name, *(spec.name for spec in self._specs if spec.name)]
        )

    def decode_samples(self, samples: Sequence[Sample]) -> list[DecodedRow]:
        """Return a row for each sample, or raise SampleError."""
        values = self._validator.decode_mappings(samples)
        return list(map(self._decode_sample, range(len(samples)), samples, values))

    def _decode_sample(self, sample_index: int, sample: Sample, values: FloatArray) -> DecodedRow:
        name, new_categories, cells = self._target.name, [], []
        try:
            target = self._decode_target(sample.get(name))
            if target in self._missing_numbers and target not in self._target.classes:
                raise ValueError(
                    f"expected the target, found {format_value(target)}, a missing-value code"
                )
            for column_index, feature in self._categorical_features.items():
                if values[column_index] == UNKNOWN_CATEGORY:
                    name = feature.name
                    category = _parse_new_category(feature.categories, sample[name])
                    new_categories.append((column_index, category))
            for spec in self._specs:
                name = spec.name
                cells.append(_format_metadata_cell(spec, sample.get(name)))
        except ValueError as error:
            error_type = "value_error" if name in sample else "missing"
            issue = ValidationIssue(sample_index, name, error_type, str(error))
            raise SampleError([issue]) from None
        return DecodedRow(values, new_categories, target, cells)

    def _decode_target(self, value: object) -> Scalar:
        classes = self._target.classes
        if not classes:
            if not _is_bounded_number(value):
                raise ValueError(
                    f"expected the target, a number of magnitude at most {MAX_MAGNITUDE:g}, "
                    f"found {format_value(value)}"
                )
            return float(str(value))
        for encoder in self._class_encoders:
            code = encoder.encode_value(value)
            if math.isnan(code) or value != value:
                raise ValueError(f"expected the row's class, found {format_value(value)}")
            if code != NO_MATCH:
                return classes[int(code)]
        return _parse_new_category(classes, value)


def _is_bounded_number(value: object) -> bool:
    """Return whether `value` is a number, or its text, of magnitude at most `MAX_MAGNITUDE`."""
    if isinstance(value, str) and SIMPLE_NUMBER.fullmatch(value):
        value = float(value)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return is_number and abs(value) <= MAX_MAGNITUDE  # type: ignore[arg-type]


def _parse_new_category(categories: Sequence[Scalar], value: object) -> Scalar:
    """Return `value` in the type of `categories`, or raise ValueError."""
    if isinstance(categories[0], str):
        expected = "a string"
        if isinstance(value, str | int | float) and (text := normalize_text(format_cell(value))):
            return text
    elif isinstance(categories[0], bool):
        expected = "true or false"
        if (code := _BOOLEAN_ENCODER.encode_value(value)) in (0, 1):
            return bool(code)
    else:
        expected = "a number"
        if _is_bounded_number(value):
            text = str(value)
            number = int(text) if text.removeprefix("-").isdecimal() else float(text)
            return type(categories[0])(number) if number == int(number) else number
    raise ValueError(f"expected {expected}, as in the reference rows, found {format_value(value)}")


def _format_metadata_cell(spec: ColumnSpec, value: object) -> str:
    """Return `value` as a table cell, or raise ValueError if the column `spec` cannot hold it."""
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"expected a string, a number or null, found {format_value(value)}")
    cell = format_cell(value)
    if spec.role == "time":
        if spec.date_format and math.isinf(spec.date_format.parse_cell(cell)):
            raise ValueError(spec.date_format.format_parse_error(cell))
        if not spec.date_format and cell and not _is_bounded_number(value):
            raise ValueError(f"expected a number, found {format_value(value)}")
    return cell


def restore_sample(state: ModelState, row_index: int) -> dict[str, Any]:
    """Return the reference row at `row_index` as a labelled sample of JSON values."""
    definition = state.definition
    sample = {
        column.spec.name: _restore_time(column, row_index)
        for column in select_columns_by_role(state.metadata_columns, "time")
    }
    sample |= {
        column.spec.name: column.get_value(row_index)
        for column in state.metadata_columns
        if column.spec.name and column.spec.role in ("id", "group", "shown")
    }
    (features,) = decode_reference_rows(state, [row_index])
    sample |= {name: None if value != value else value for name, value in features.items()}
    target, encoded_target = definition.target, float(state.targets[row_index])
    sample[target.name] = target.classes[int(encoded_target)] if target.classes else encoded_target
    return sample


def _restore_time(column: MetadataColumn, row_index: int) -> str | float | None:
    """Return a time column's value as ISO 8601 text or a number, or None if it is missing."""
    seconds, date_format = float(column.numeric_values[row_index]), column.spec.date_format
    if date_format and not math.isnan(seconds):
        return format_date(seconds, date_format)
    return column.get_value(row_index)
