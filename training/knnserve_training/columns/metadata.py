"""Construction of the metadata columns that are stored with the reference rows."""

from collections.abc import Iterable

from knnserve.card import Card
from knnserve.inference.metadata_columns import (
    ColumnSpec,
    MetadataColumn,
    MetadataRole,
    select_columns_by_role,
)
from knnserve.io import Column, Table
from knnserve.io.date_parsing import detect_date_format
from knnserve.utils.arrays import IntArray
from knnserve_training.columns.column_profile import ColumnProfile
from knnserve_training.columns.date_formats import infer_date_format
from knnserve_training.columns.group_detection import split_dominant_groups


def build_metadata_columns(
    table: Table,
    row_indices: IntArray,
    *,
    id_index: int | None,
    group_index: int | None,
    shown_indices: Iterable[int],
) -> tuple[MetadataColumn, ...]:
    """Return the ID, group and shown columns of `table`, restricted to `row_indices`."""
    roles: list[tuple[MetadataRole, int | None]] = [("id", id_index), ("group", group_index)]
    roles += [("shown", index) for index in sorted(shown_indices)]
    metadata_columns = []
    for role, index in roles:
        if index is not None:
            column = table.columns[index].take_rows(row_indices)
            metadata_columns.append(MetadataColumn.from_column(_infer_spec(column, role), column))
    return tuple(metadata_columns)


def compute_stored_group_ids(
    metadata_columns: tuple[MetadataColumn, ...], card: Card
) -> tuple[IntArray | None, int]:
    """Return each row's group ID as in training, and the number of rows with a placeholder value.

    The IDs are None without a group column. Only a column that is known to have been detected,
    rather than given as an option, can have placeholders.
    """
    for column in select_columns_by_role(metadata_columns, "group"):
        group_ids = ColumnProfile(Column(column.spec.name, list(column))).compute_group_ids()
        options = card["provenance"]["options"] if "provenance" in card else None
        if options is None or options.get("group") is not None:
            return group_ids, 0
        group_ids, is_placeholder = split_dominant_groups(group_ids)
        return group_ids, int(is_placeholder.sum())
    return None, 0


def _infer_spec(column: Column, role: MetadataRole) -> ColumnSpec:
    """Return the spec of `column`. Only a shown column has its type inferred."""
    if role != "shown":
        return ColumnSpec(column.name, role)
    if date_format := detect_date_format(column):
        return ColumnSpec(column.name, role, "date", infer_date_format(date_format, column))
    profile = ColumnProfile(column)
    is_text = profile.is_text or profile.has_numeric_codes
    return ColumnSpec(column.name, role, "text" if is_text else "number")
