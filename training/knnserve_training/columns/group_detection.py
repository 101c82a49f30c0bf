"""Detection of the group column: a repeated ID that defines the groups of a grouped split."""

import numpy as np

from knnserve.errors import format_option, format_value
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray

#: Fewer groups than this cannot be split into a test set and cross-validation folds.
MIN_DETECTED_GROUPS = 5
#: A value in a larger fraction of the rows is a placeholder, such as 0 for "no coupon".
_MAX_GROUP_FRACTION = 0.25


def detect_group_column(
    group_ids_by_column: dict[int, IntArray],
    column_names: list[str],
    targets: FloatArray,
    class_count: int,
) -> tuple[int | None, IntArray | None, list[str]]:
    """Select the ID column with repeated values that is most informative about `targets`.

    Return its column index, each row's group ID and notes for the model card. The first two are
    None if no column qualifies. `class_count` is 0 for regression.
    """
    similarities = {
        index: _compute_target_similarity(group_ids, targets, class_count)
        for index, group_ids in group_ids_by_column.items()
        if group_ids.max() + 1 < len(group_ids)
    }
    if not similarities:
        return None, None, []
    column_index = max(similarities, key=similarities.__getitem__)
    name, group_ids = column_names[column_index], group_ids_by_column[column_index]
    group_ids, is_placeholder = split_dominant_groups(group_ids)
    if group_ids.max() + 1 == len(group_ids):
        return None, None, []
    prefix = f"The ID column {format_value(name)} has repeated values"
    if not _can_split_groups(group_ids, targets, class_count):
        note = (
            f"{prefix}, but too few distinct values for a grouped split. The test metrics may be "
            f"optimistic for new IDs; {format_option('group', name)} forces a grouped split."
        )
        return None, None, [note]
    exception = ""
    if is_placeholder.any():
        exception = f", except the {is_placeholder.sum():,} rows with its most frequent value"
    note = (
        f"{prefix}, so rows with the same ID are grouped in every split{exception}; "
        f"{format_option('no_group', True)} disables grouping."
    )
    return column_index, group_ids, [note]


def split_dominant_groups(group_ids: IntArray) -> tuple[IntArray, BoolArray]:
    """Split each group with over a quarter of the rows into single rows, and also mask those."""
    row_count, unused_id = len(group_ids), group_ids.max() + 1
    is_dominant = np.bincount(group_ids)[group_ids] > _MAX_GROUP_FRACTION * row_count
    group_ids = np.where(is_dominant, unused_id + np.arange(row_count), group_ids)
    return np.unique(group_ids, return_inverse=True)[1], is_dominant


def _can_split_groups(group_ids: IntArray, targets: FloatArray, class_count: int) -> bool:
    """Return whether there are enough groups, and 90% of rows have a class in 3 or more groups."""
    class_indices = targets.astype(np.int64) if class_count else np.zeros(len(group_ids), np.int64)
    stride = class_count or 1
    groups_per_class = np.bincount(np.unique(group_ids * stride + class_indices) % stride)
    has_enough_groups = group_ids.max() + 1 >= MIN_DETECTED_GROUPS
    return bool(has_enough_groups and np.mean(groups_per_class[class_indices] >= 3) >= 0.9)


def _compute_target_similarity(group_ids: IntArray, targets: FloatArray, class_count: int) -> float:
    """Return the chance-corrected number of within-group row pairs whose targets agree."""
    # The rows are shuffled because adjacent rows of a sorted table agree in any grouping.
    permutation = np.random.default_rng(0).permutation(len(group_ids))
    order = permutation[np.argsort(group_ids[permutation], kind="stable")]
    differences = np.diff(targets[order])[np.diff(group_ids[order]) == 0]
    if class_count:
        class_fractions = np.bincount(targets.astype(np.int64)) / len(targets)
        gini_impurity = 1 - (class_fractions**2).sum()
        return float(len(differences) - np.count_nonzero(differences) / (gini_impurity or 1))
    return float(len(differences) - (differences**2).sum() / (2 * targets.var() or 1))
