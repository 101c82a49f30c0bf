"""Detection of data leakage: features that encode the target or identify individuals."""

from typing import Literal

import numpy as np

from knnserve.errors import format_option, format_value
from knnserve.io import Table
from knnserve.utils.arrays import FloatArray
from knnserve_training.columns.name_heuristics import (
    is_entity_name,
    is_target_like_name,
    tokenize_name,
)
from knnserve_training.columns.roles import ColumnAssignment, ColumnRoles


def drop_leaking_features(
    table: Table, assignment: ColumnAssignment, targets: FloatArray, roles: ColumnRoles
) -> None:
    """Ignore each feature that is a copy of the target, and add a note for each suspected leak.

    `assignment` is modified in place.
    """
    names = table.column_names
    for index, values in list(assignment.features.items()):
        name = names[index]
        if index in (*roles.keep, *assignment.wide_columns) or name in assignment.date_components:
            continue
        leakage_kind = detect_target_leakage(values, targets)
        is_target_copy = leakage_kind is not None and is_target_like_name(
            name, names[roles.target_index], only_rescaled=leakage_kind != "recoded"
        )
        if is_target_copy and not table.as_is:
            assignment.ignored_reasons[index] = "target leakage: it maps one-to-one to the target"
            del assignment.features[index]
            assignment.categories.pop(index, None)
        elif leakage_kind is not None:
            assignment.notes.append(
                f"{format_value(name)} maps one-to-one to the target, which suggests target "
                "leakage. If it is unavailable at prediction time, pass "
                f"{format_option('drop', name)}."
            )
        elif roles.group_index is None and index in assignment.categories:
            category_count = len(assignment.categories[index])
            is_entity = category_count > 2 and is_entity_name(tokenize_name(name))
            if is_entity or _is_replicate_id(values, targets):
                assignment.notes.append(
                    f"{format_value(name)} is a feature, but may identify individuals. If so, the "
                    f"test metrics are optimistic for new individuals: pass "
                    f"{format_option('group', name)}."
                )


def detect_target_leakage(
    values: FloatArray, targets: FloatArray
) -> Literal["recoded", "rescaled"] | None:
    """Return the kind of one-to-one mapping from `values` to `targets`, or None.

    A "recoded" feature equals the target, or has ten rows or more per value on average. A
    "rescaled" feature is a monotonic function of the target.
    """
    values = np.nan_to_num(values, nan=-np.inf)  # Missing values count as one distinct value.
    # The first 200 rows reject nearly every feature, which avoids sorting the whole column.
    for rows in (slice(200), slice(None)):
        pair_count = _count_distinct_pairs(values[rows], targets[rows])
        if not pair_count == len(np.unique(values[rows])) == len(np.unique(targets[rows])):
            return None
    if (pair_count > 1 and len(values) >= 10 * pair_count) or np.array_equal(values, targets):
        return "recoded"
    differences = np.diff(targets[np.argsort(values)])
    is_monotonic = (differences >= 0).all() or (differences <= 0).all()
    return "rescaled" if pair_count >= 20 and is_monotonic else None


def _is_replicate_id(codes: FloatArray, targets: FloatArray) -> bool:
    """Return whether `codes` has many repeated categories, each with a single target value."""
    category_count = len(np.unique(codes))
    majority_count = np.unique(targets, return_counts=True)[1].max()
    is_pure = _count_distinct_pairs(np.nan_to_num(codes, nan=-1), targets) == category_count
    return bool(
        is_pure and 10 <= category_count <= len(codes) / 2 and majority_count <= 0.8 * len(codes)
    )


def _count_distinct_pairs(values: FloatArray, targets: FloatArray) -> int:
    # A complex number holds one pair, so that a one-dimensional sort is sufficient.
    return len(np.unique(values + 1j * targets))
