"""Decoding of labelled rows that may have categories and classes unknown to the model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from knnserve.errors import TableError, TooLargeError, format_value
from knnserve.inference.metadata_columns import ColumnSpec, MetadataColumn
from knnserve.inference.state import ModelState
from knnserve.io import Column, Table
from knnserve.io.options import MAX_MAGNITUDE
from knnserve.io.table import format_cell
from knnserve.model import Model
from knnserve.rows.category_remapping import compute_code_mapping, remap_category_codes
from knnserve.schema.categorical import UNKNOWN_CATEGORY, CategoricalFeature
from knnserve.schema.category_encoder import CategoryEncoder, Scalar, encode_categories
from knnserve.schema.feature import Feature, index_by_column
from knnserve.schema.numeric import NumericFeature
from knnserve.schema.target import MAX_CLASSES, Target
from knnserve.schema.validation_policy import TOLERANCES
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve.utils.text_normalization import (
    MISSING_LABEL_TOKENS,
    MISSING_TOKENS,
    find_name_indices,
    normalize_category,
)
from knnserve.validation.table_input import decode_table, decode_targets
from knnserve_training.columns.sentinels import check_sentinels


@dataclass(frozen=True, kw_only=True)
class NewRows:
    """The labelled rows of a table, encoded with the model's extended categories and classes."""

    table: Table
    features: tuple[Feature, ...]
    target: Target
    #: The index in `table` of each labelled row.
    row_indices: IntArray
    values: FloatArray
    targets: FloatArray
    metadata_columns: tuple[MetadataColumn, ...]
    #: The model's metadata columns that are absent from `table`. Their values are left empty.
    missing_column_names: list[str]

    def encode_known_rows(self, model: Model) -> tuple[FloatArray, FloatArray]:
        """Return the values and targets in the codes of `model`, without rows of a new class."""
        values = remap_category_codes(self.values, self.features, model.schema.features)
        if not model.classes:
            return values, self.targets
        class_codes = compute_code_mapping(self.target.classes, model.classes)
        targets = class_codes[self.targets.astype(np.int64)]
        return values[targets >= 0], targets[targets >= 0]

    def take_rows(self, indices: IntArray) -> "NewRows":
        return replace(
            self,
            row_indices=self.row_indices[indices],
            values=self.values[indices],
            targets=self.targets[indices],
            metadata_columns=tuple(column.take_rows(indices) for column in self.metadata_columns),
        )


def read_new_rows(state: ModelState, table: Table) -> NewRows:
    """Decode the labelled rows of `table` for addition to `state`.

    As in training, a single unparsable value in a labelled row raises TableError.
    """
    table.check_rows()
    definition = state.definition.replace_validation_policy(TOLERANCES)
    schema = definition.schema
    decoded = decode_table(schema, table)
    table, values = decoded.table, decoded.values
    targets = decode_targets(schema, definition.target, table)
    row_indices = np.flatnonzero(~targets.unlabeled_mask)
    for issue in decoded.iterate_issues():
        row_index = issue.row or 0
        # Prediction rejects a row whose values are all missing, but training accepts it.
        if issue.type != "all_null" and not targets.unlabeled_mask[row_index]:
            location = table.format_location(row_index, issue.feature)
            raise TableError(f"{location}: {issue.message}.")
    oversized_indices = np.flatnonzero(np.abs(targets.values) > MAX_MAGNITUDE)
    if len(oversized_indices):
        row_index = int(oversized_indices[0])
        raise TableError(
            f"{table.format_location(row_index, definition.target.name)}: expected a magnitude of "
            f"at most {MAX_MAGNITUDE:g}, found {targets.values[row_index]:g}."
        )

    numeric_indices = {
        feature.name: index
        for index, feature in index_by_column(schema.features, NumericFeature).items()
    }
    check_sentinels(
        replace(table, line_numbers=table.line_numbers[row_indices]),
        {name: values[row_indices, index] for name, index in numeric_indices.items()},
        schema.sentinels | table.sentinels,
        {name: state.reference_values[:, index] for name, index in numeric_indices.items()},
    )

    features = list(definition.features)
    for column_index, feature in index_by_column(features, CategoricalFeature).items():
        unknown_indices = row_indices[values[row_indices, column_index] == UNKNOWN_CATEGORY]
        if len(unknown_indices):
            feature_index = schema.names.index(feature.name)
            column = table.columns[decoded.column_indices[feature_index]]
            categories = _extend_categories(feature.categories, table, column, unknown_indices)
            features[feature_index] = replace(feature, categories=categories)
            values[:, column_index] = encode_categories(column, categories, MISSING_TOKENS)
    target, y_true = definition.target, targets.values
    if targets.unknown_label_counts:
        column = table.columns[find_name_indices(target.name, table.column_names)[0]]
        target, y_true = _extend_target(target, table, column, y_true, targets.unlabeled_mask)

    metadata_columns, missing_column_names = _read_metadata_columns(state, table, row_indices)
    return NewRows(
        table=table,
        features=tuple(features),
        target=target,
        row_indices=row_indices,
        values=values[row_indices],
        targets=y_true[row_indices],
        metadata_columns=metadata_columns,
        missing_column_names=missing_column_names,
    )


def _read_metadata_columns(
    state: ModelState, table: Table, row_indices: IntArray
) -> tuple[tuple[MetadataColumn, ...], list[str]]:
    """Return the model's metadata columns for `row_indices`, and the names absent from `table`."""
    metadata_columns, missing_names = [], []
    for spec in (existing.spec for existing in state.metadata_columns):
        if spec.role == "row_id":
            # Only the row store generates IDs.
            column = Column("", [""] * len(row_indices))
        elif column_indices := find_name_indices(spec.name, table.column_names):
            column = table.columns[column_indices[0]].take_rows(row_indices)
            if spec.role == "time":
                _check_time_column(spec, table, column, row_indices)
        else:
            column = Column("", [""] * len(row_indices))
            if spec.name not in missing_names:
                missing_names.append(spec.name)
        metadata_columns.append(MetadataColumn.from_column(spec, column))
    return tuple(metadata_columns), missing_names


def _check_time_column(
    spec: ColumnSpec, table: Table, column: Column, row_indices: IntArray
) -> None:
    """Raise TableError if `column`, the rows of `table` at `row_indices`, has an invalid time."""
    times = spec.date_format.parse_column(column) if spec.date_format else column.parse_numbers()
    invalid_indices = np.flatnonzero(np.isinf(times))
    if not len(invalid_indices):
        return
    cell = column.get_cell(int(invalid_indices[0]))
    if spec.date_format:
        message = spec.date_format.format_parse_error(cell)
    else:
        message = f"expected a number, found {format_value(cell)}"
    location = table.format_location(int(row_indices[invalid_indices[0]]), spec.name)
    raise TableError(f"{location}: {message}.")


def _extend_target(
    target: Target, table: Table, column: Column, y_true: FloatArray, unlabeled_mask: BoolArray
) -> tuple[Target, FloatArray]:
    """Return `target` with the new classes in `column`, and `y_true` recoded to match.

    `y_true` has the model's class indices, with NaN for both a missing and an unknown label.
    """
    unknown_indices = np.flatnonzero(np.isnan(y_true) & ~unlabeled_mask)
    classes = _extend_categories(target.classes, table, column, unknown_indices)
    if len(classes) > MAX_CLASSES:
        raise TooLargeError(
            f"{table.name}, column {format_value(target.name)}: expected at most "
            f"{MAX_CLASSES:,} classes including the model's, found {len(classes):,}. Check the "
            "column for mistyped labels."
        )
    labels_by_class = dict(zip(target.classes, target.labels, strict=True))
    labels = tuple(labels_by_class.get(value) or format_cell(value) for value in classes)
    code_mapping = np.append([classes.index(value) for value in target.classes], np.nan)
    y_true = code_mapping[np.nan_to_num(y_true, nan=-1).astype(np.int64)]
    y_true[unknown_indices] = encode_categories(
        column.take_rows(unknown_indices), classes, MISSING_LABEL_TOKENS
    )
    return replace(target, classes=classes, labels=labels), y_true


def _extend_categories(
    categories: Sequence[Scalar], table: Table, column: Column, row_indices: IntArray
) -> tuple[Scalar, ...]:
    """Return the sorted union of `categories` and the values of `column` at `row_indices`.

    Raises TableError if a value cannot be parsed as the type of `categories`.
    """
    cells, codes = column.take_rows(row_indices).factorize_cells()
    if isinstance(categories[0], str):
        # As in training, the most frequent variant represents all that normalize to the same key.
        rarest_first = reversed(Counter(cells[code] for code in codes).most_common())
        variants = {normalize_category(cell): cell for cell, _ in rarest_first}
        return tuple(sorted({*categories, *variants.values()}))

    is_boolean = isinstance(categories[0], bool)
    if is_boolean:
        encoder = CategoryEncoder((False, True), ())
        numbers = np.array([encoder.encode_value(cell) for cell in cells])
    else:
        numbers = column.number_format.parse_cells(cells)
    invalid_indices = row_indices[~np.isfinite(numbers[codes])]
    if len(invalid_indices):
        row_index = int(invalid_indices[0])
        expected = "true or false" if is_boolean else "a number"
        raise TableError(
            f"{table.format_location(row_index, column.name)}: expected {expected}, as in the "
            f"reference rows, found {format_value(column.get_cell(row_index))}. Correct the value, "
            "or retrain on all rows."
        )
    category_type = type(categories[0])
    new_categories: list[Scalar] = [
        category_type(number) if number.is_integer() else number for number in numbers.tolist()
    ]
    return tuple(sorted({*categories, *new_categories}))
