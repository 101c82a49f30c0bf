"""Joining a table of labels to unlabelled samples, such as a prediction log."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from knnserve.errors import TableError, format_option, format_value
from knnserve.inference.row_ids import RowIds
from knnserve.io import Column, ReadOptions, Table
from knnserve.io.log_columns import create_model_name_error, find_log_column
from knnserve.model import Model
from knnserve.utils.text_normalization import (
    MISSING_TOKENS,
    find_name_indices,
    normalize_category,
    normalize_text,
)
from knnserve.validation.column_alignment import align_columns
from knnserve.validation.table_input import decode_table, decode_targets
from knnserve_training.data.splits import factorize_rows

_REQUEST_ID, _SAMPLE_INDEX = "request_id", "index"

#: The cells of a row's key columns.
_Key = tuple[str, ...]


def build_label_read_options(model: Model) -> ReadOptions:
    """Return the options for reading a table of keys and labels for `model`."""
    id_names = [column.spec.name for column in [model.state.id_column] if column is not None]
    return ReadOptions(
        expected_columns=(model.target.name, *id_names, _REQUEST_ID, _SAMPLE_INDEX),
        known_categories=(model.target.classes,),
    )


def join_labels(model: Model, table: Table, labels: Table) -> Table:
    """Return the rows of `table` that have a key in `labels`, with the target from `labels`.

    The key is the request ID and sample index of a prediction log if both tables have them, and
    otherwise the model's ID column. The result's messages count the rows that were left out.
    """
    labels.check_rows()
    table = _select_model_records(model, align_columns(model.schema, table))
    sample_columns, label_columns = _find_key_columns(model, table, labels)
    key_name = " and ".join(column.name for column in label_columns)
    label_indices, notes = _index_labels(model, labels, _read_keys(label_columns), key_name)
    sample_keys = _read_keys(sample_columns)
    matched_indices = np.flatnonzero([key in label_indices for key in sample_keys])
    if not len(matched_indices):
        raise TableError(
            f"{format_option('labels')}: expected a labelled {key_name} of {labels.name} to occur "
            f"in {table.name}, found none. Check that both spell the keys in the same way."
        )
    keys = [sample_keys[index] for index in matched_indices.tolist()]
    if label_columns[0].name == _REQUEST_ID:
        _check_equal_samples(model, table.take_rows(matched_indices), keys, key_name)
    last_indices = dict(zip(keys, matched_indices.tolist(), strict=True))
    last_indices = dict(sorted(last_indices.items(), key=lambda item: item[1]))

    if unmatched_keys := [key for key in label_indices if key not in last_indices]:
        notes.append(
            f"Labels whose {key_name} is not in {table.name} were skipped: "
            f"{len(unmatched_keys):,}. The first is {_format_key(unmatched_keys[0])}, at "
            f"{labels.format_location(label_indices[unmatched_keys[0]])}."
        )
    if unlabeled_count := len(table) - len(keys):
        notes.append(f"Rows without a label in {labels.name} were skipped: {unlabeled_count:,}.")
    if repeated_count := len(keys) - len(last_indices):
        notes.append(f"Rows with the {key_name} of a later row were skipped: {repeated_count:,}.")
    joined = table.take_rows(np.array(list(last_indices.values())))
    target_name = model.target.name
    target_column = labels.columns[
        find_name_indices(target_name, labels.column_names)[0]
    ].take_rows(np.array([label_indices[key] for key in last_indices]))
    replaced_indices = find_name_indices(target_name, joined.column_names)
    columns = [column for i, column in enumerate(joined.columns) if i not in replaced_indices]
    return replace(
        joined,
        columns=[*columns, replace(target_column, name=target_name)],
        messages=[*joined.messages, *labels.messages, *notes],
    )


def _select_model_records(model: Model, table: Table) -> Table:
    """Return `table` without the records of other models, if it is a log that several share."""
    column = find_log_column(table, "model")
    if column is None or find_log_column(table, "model_version") is None:
        return table
    logged_names, codes = column.factorize_cells()
    if len(logged_names) < 2:
        return table
    names = model.lineage.list_serving_names(model.card)
    name = next((name for name in names if name in logged_names), None)
    if name is None:
        raise create_model_name_error(table.name, names[0], logged_names)
    return table.take_rows(np.flatnonzero(codes == logged_names.index(name)))


def _find_key_columns(
    model: Model, table: Table, labels: Table
) -> tuple[list[Column], list[Column]]:
    """Return the key columns of `table` and of `labels`. The latter have their standard names."""
    sample_columns, label_columns = [], []
    for key in _REQUEST_ID, _SAMPLE_INDEX:
        sample_column = find_log_column(table, key)
        indices = [] if key == model.target.name else find_name_indices(key, labels.column_names)
        if sample_column is None or not indices:
            break
        sample_columns.append(sample_column)
        label_columns.append(replace(labels.columns[indices[0]], name=key))
    id_name = RowIds.from_state(model.state).id_column_name
    if id_name and len(sample_columns) < 2:
        sample_indices = find_name_indices(id_name, table.column_names)
        label_indices = find_name_indices(id_name, labels.column_names)
        if sample_indices and label_indices:
            return [table.columns[sample_indices[0]]], [labels.columns[label_indices[0]]]
    if not sample_columns:
        expected = f"{format_value(id_name)}, or " if id_name else ""
        raise TableError(
            f'{format_option("labels")}: expected the key columns {expected}"{_REQUEST_ID}" and '
            f'"{_SAMPLE_INDEX}" in both {table.name} and {labels.name}, found '
            f"{', '.join(map(format_value, labels.column_names[:10]))} in {labels.name}."
        )
    return sample_columns, label_columns


def _read_keys(columns: Sequence[Column]) -> list[_Key]:
    return list(zip(*(map(normalize_text, c.to_strings()) for c in columns), strict=True))


def _format_key(key: _Key) -> str:
    return ", ".join(map(format_value, key))


def _index_labels(
    model: Model, labels: Table, keys: Sequence[_Key], key_name: str
) -> tuple[dict[_Key, int], list[str]]:
    """Return the row of `labels` for each key, and notes. Conflicting labels raise TableError."""
    # Without `has_header`, the table would be aligned as if it had the model's features.
    targets = decode_targets(model.schema, model.target, replace(labels, has_header=True))
    column = labels.columns[find_name_indices(model.target.name, labels.column_names)[0]]
    cells = list(map(normalize_text, column.to_strings()))
    # A class that the model lacks has no code, so it is compared by its text.
    values = [
        normalize_category(cell) if value != value else value
        for value, cell in zip(targets.values.tolist(), cells, strict=True)
    ]
    indices_by_key: dict[_Key, int] = {}
    repeated_count = keyless_count = 0
    for row_index in np.flatnonzero(~targets.unlabeled_mask).tolist():
        key = keys[row_index]
        if not MISSING_TOKENS.isdisjoint(key):
            keyless_count += 1
            continue
        first_index = indices_by_key.setdefault(key, row_index)
        repeated_count += first_index != row_index
        if values[first_index] != values[row_index]:
            raise TableError(
                f"{labels.format_location(row_index)}: expected one label for the {key_name} "
                f"{_format_key(key)}, found {format_value(cells[row_index])} here and "
                f"{format_value(cells[first_index])} at {labels.format_location(first_index)}. "
                "Remove the wrong label."
            )
    counts = {"Repeated labels": repeated_count, f"Labels with no {key_name}": keyless_count}
    return indices_by_key, [
        f"{subject} in {labels.name} were skipped: {count:,}."
        for subject, count in counts.items()
        if count
    ]


def _check_equal_samples(model: Model, table: Table, keys: Sequence[_Key], key_name: str) -> None:
    """Raise TableError if rows of `table` have the same key but different features.

    A retried request repeats its samples. A reused request ID does not, so its label is ambiguous.
    """
    if len(set(keys)) == len(keys):
        return
    sample_ids = factorize_rows(decode_table(model.schema, table).values)
    first_indices: dict[_Key, int] = {}
    for row_index, key in enumerate(keys):
        first_index = first_indices.setdefault(key, row_index)
        if sample_ids[first_index] != sample_ids[row_index]:
            remedy = (
                "Remove the sample that the label is not for"
                if len(key) > 1
                else f'Add the column "{_SAMPLE_INDEX}" to the labels'
            )
            raise TableError(
                f"{table.format_location(row_index)}: expected one sample for the {key_name} "
                f"{_format_key(key)}, found another at {table.format_location(first_index)}. "
                f"{remedy}."
            )
