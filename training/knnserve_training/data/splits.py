"""Grouping of related rows, and the assignment of groups to splits and folds."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from knnserve.errors import TableError, format_option, format_value
from knnserve.schema.schema import Schema
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve_training.data.dataset import Dataset

#: One group each for the training, validation and test sets.
MIN_GROUPS = 3
TEST_FRACTION = 0.15
# From this size, 30% of a stratum is at least the 2 groups that the second stratified split needs.
_MIN_STRATUM_SIZE = 7
_PREFILTER_COLUMN_COUNT = 3
_MAX_SPLIT_ATTEMPTS = 20
#: A set of duplicates with more than this many times the rows of the median set is a point mass of
#: the distribution, such as a row of zeros for every inactive customer.
_POINT_MASS_RATIO = 32


@dataclass(frozen=True)
class RowGroups:
    """The row groups, each of which is assigned to a single split and fold."""

    #: Each row's group id. Ids start at 0, in order of first appearance.
    groups: IntArray
    #: The number of rows with the same features as an earlier row.
    duplicate_count: int
    #: Whether duplicates are treated as independent samples, and so are not grouped.
    has_independent_duplicates: bool
    #: The number of rows in a point mass, which are independent samples in any case.
    point_mass_row_count: int

    def recount_duplicates(self, values: FloatArray) -> "RowGroups":
        """Return the same groups with duplicates recounted in `values`, which has more features."""
        count = len(values) - int(factorize_rows(values).max()) - 1
        is_independent = self.has_independent_duplicates and count > 0
        return replace(self, duplicate_count=count, has_independent_duplicates=is_independent)


@dataclass(frozen=True)
class DatasetSplit:
    """The dataset's row indices for training, validation and testing."""

    train_indices: IntArray
    validation_indices: IntArray
    test_indices: IntArray
    #: The classes with too few rows or groups to appear in every partition.
    unsplit_class_indices: IntArray
    #: The rows that a time series split excludes: their time is missing or their group spans it.
    excluded_indices: IntArray = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def all_indices(self) -> IntArray:
        """The reference, test and excluded indices, in that order."""
        return np.concatenate([self.reference_indices, self.test_indices, self.excluded_indices])

    @property
    def reference_indices(self) -> IntArray:
        """The training indices followed by the validation indices."""
        return np.concatenate([self.train_indices, self.validation_indices])

    @property
    def warnings(self) -> list[str]:
        """A warning if the test set has under half or over twice `TEST_FRACTION` of the rows."""
        test_count = len(self.test_indices)
        row_count = len(self.reference_indices) + test_count
        if TEST_FRACTION / 2 <= test_count / row_count <= TEST_FRACTION * 2:
            return []
        return [
            f"The test set has {test_count:,} of the {row_count:,} rows instead of the expected "
            f"{TEST_FRACTION:.0%}, because groups, duplicate rows, equal timestamps and small "
            f"classes cannot be split. The test metrics may not generalize to other rows."
        ]


def group_dataset_rows(dataset: Dataset) -> RowGroups:
    return group_rows(dataset.values, dataset.targets, dataset.groups)


def group_rows(values: FloatArray, targets: FloatArray, group_ids: IntArray | None) -> RowGroups:
    """Group the rows that have equal `values` or equal `group_ids`, transitively.

    Duplicates are treated as independent samples if at least half of the rows are duplicates, both
    in `values` and with each column shuffled, because new samples will then be duplicates too. The
    same applies if duplicates would merge `group_ids` into a group far larger than any of them.
    The rows of a point mass are always independent.
    """
    row_count = len(values)
    duplicate_ids = factorize_rows(values)
    unique_count = int(duplicate_ids.max()) + 1
    is_independent = 2 * unique_count <= row_count
    if is_independent:
        shuffled_ids = factorize_rows(np.random.default_rng(0).permuted(values, axis=0))
        is_independent = 2 * (shuffled_ids.max() + 1) <= row_count
    is_point_mass = _find_point_mass_rows(duplicate_ids, targets)
    is_ungrouped = is_independent | is_point_mass
    groups = _factorize_keys(np.where(is_ungrouped, -1 - np.arange(row_count), duplicate_ids))
    if group_ids is not None:
        # Each row is an edge of a bipartite graph, from its duplicate id to its group id.
        group_nodes = row_count + _factorize_keys(group_ids)
        node_count = 2 * row_count
        graph = coo_array(
            (np.ones(row_count), (groups, group_nodes)), shape=(node_count, node_count)
        )
        groups = _factorize_keys(connected_components(graph, directed=False)[1][groups])
        max_group_size = max(TEST_FRACTION * row_count, 2 * np.bincount(group_nodes).max())
        if np.bincount(groups).max() > max_group_size:
            groups = group_nodes - row_count
            is_independent = True
    return RowGroups(
        groups, row_count - unique_count, bool(is_independent), int(is_point_mass.sum())
    )


def _find_point_mass_rows(duplicate_ids: IntArray, targets: FloatArray) -> BoolArray:
    """Return a mask of the rows in exceptionally large sets of duplicates with unequal targets.

    With equal targets, the rows may be copies of one record.
    """
    row_counts = np.bincount(duplicate_ids)
    sample_targets = np.empty(len(row_counts))
    sample_targets[duplicate_ids] = targets
    has_unequal_targets = np.bincount(duplicate_ids, targets != sample_targets[duplicate_ids]) > 0
    is_large = row_counts > _POINT_MASS_RATIO * np.median(row_counts)
    return np.asarray((is_large & has_unequal_targets)[duplicate_ids])


def _factorize_keys(keys: np.ndarray) -> IntArray:
    return pd.factorize(keys)[0].astype(np.int64)


def factorize_rows(values: FloatArray) -> IntArray:
    """Return an id for each row of `values`. Equal rows have equal ids, numbered from 0."""
    # Hashing avoids sorting the rows. A collision would only put two more rows in one group.
    hashes = np.zeros(len(values), np.uint64)
    for column in values.T:
        # All NaNs must have one bit pattern, and adding 0.0 converts -0.0 to 0.0.
        canonical = np.where(np.isnan(column), np.inf, column + 0.0)
        hashes = pd.util.hash_array(hashes ^ canonical.view(np.uint64))
    return _factorize_keys(hashes)


def encode_wide_features(values: FloatArray, schema: Schema) -> FloatArray:
    """Return a model's `values` with one column of codes for each wide feature, as in training."""
    if not schema.has_wide_features:
        return values
    blocks = (values[:, columns] for columns in schema.slices)
    return np.column_stack(
        [block if block.shape[1] == 1 else factorize_rows(block) for block in blocks]
    ).astype(np.float64)


def compute_duplicate_mask(values: FloatArray, reference_values: FloatArray) -> BoolArray:
    """Return a mask of the rows of `values` that equal a row of `reference_values`."""
    candidates = reference_values
    for index in range(values.shape[1])[-_PREFILTER_COLUMN_COUNT:]:
        # Filtering on a few columns is faster than hashing all the rows of a large model.
        candidates = candidates[pd.Series(candidates[:, index]).isin(values[:, index]).to_numpy()]
    ids = factorize_rows(np.concatenate([candidates, values]))
    return np.asarray(ids[len(candidates) :] <= ids[: len(candidates)].max(initial=-1))


def split_rows(
    dataset: Dataset, groups: IntArray, seed: int, *, ignore_class_order: bool = False
) -> DatasetSplit:
    """Split `groups` 70/15/15 into training, validation and test sets, stratified by class.

    With one group per row this equals `train_test_split`, whose result depends on the order of the
    class names. With `ignore_class_order`, classes are ordered by first appearance instead.
    """
    if ignore_class_order and dataset.classes:
        renumbered = replace(dataset, targets=factorize_classes(dataset.targets))
        split = split_rows(renumbered, groups, seed)
        original_classes = pd.unique(dataset.targets).astype(np.int64)
        unsplit_classes = np.sort(original_classes[split.unsplit_class_indices])
        return replace(split, unsplit_class_indices=unsplit_classes)
    strata, rare_classes = _assign_strata(dataset, groups)
    group_sizes = np.bincount(groups)
    if len(group_sizes) >= _MIN_STRATUM_SIZE:
        # A group this large would dominate the test set, so it is assigned to training.
        strata[group_sizes > 0.3 * len(groups)] = -1
    train_groups, validation_groups, test_groups = _draw_balanced_split(strata, group_sizes, seed)
    required_groups = _find_required_groups(dataset, groups, train_groups)
    train_groups = np.append(train_groups, required_groups)
    validation_groups = validation_groups[~np.isin(validation_groups, required_groups)]
    test_groups = test_groups[~np.isin(test_groups, required_groups)]
    if not (len(validation_groups) and len(test_groups)):
        raise _build_split_error(dataset, len(group_sizes))
    return DatasetSplit(
        _find_group_rows(groups, train_groups),
        _find_group_rows(groups, validation_groups),
        _find_group_rows(groups, test_groups),
        rare_classes,
    )


def _assign_strata(dataset: Dataset, groups: IntArray) -> tuple[IntArray, IntArray]:
    """Return each group's stratum, and the classes that occur in too few groups to be split.

    The stratum is the group's rarest class, or -1 if the group must be in the training set.
    """
    group_count = int(groups.max()) + 1
    class_count = len(dataset.classes)
    if not class_count:
        return np.zeros(group_count, np.int64), np.empty(0, np.int64)
    pairs = np.unique(groups * class_count + dataset.targets.astype(int))
    pair_groups, pair_classes = np.divmod(pairs, class_count)
    groups_per_class = np.bincount(pair_classes, minlength=class_count)
    # Each key encodes (frequency, class), so a group's minimum key identifies its rarest class.
    keys = groups_per_class[pair_classes] * class_count + pair_classes
    min_keys = np.full(group_count, np.iinfo(np.int64).max)
    np.minimum.at(min_keys, pair_groups, keys)
    strata = min_keys % class_count
    has_rare_class = groups_per_class[strata] < MIN_GROUPS
    # If groups mix classes, a frequent class may be the rarest in only one or two groups. Such
    # strata are pooled into an additional one.
    strata[np.bincount(strata)[strata] < MIN_GROUPS] = class_count
    strata[has_rare_class] = -1
    return strata, np.flatnonzero(groups_per_class < MIN_GROUPS)


def _draw_balanced_split(strata: IntArray, group_sizes: IntArray, seed: int) -> list[IntArray]:
    """Split the groups, retrying while a held-out set is far from `TEST_FRACTION` of the rows."""
    attempts = []
    for attempt_index in range(_MAX_SPLIT_ATTEMPTS if group_sizes.max() > 1 else 1):
        partitions = _split_groups(strata, (seed + attempt_index * 1_000_003) % 2**32)
        deviation = max(
            abs(group_sizes[partition].sum() / group_sizes.sum() - TEST_FRACTION)
            for partition in partitions[1:]
        )
        attempts.append((deviation, partitions))
        if deviation <= TEST_FRACTION / 3:
            break
    return min(attempts, key=lambda attempt: attempt[0])[1]


def _split_groups(strata: IntArray, seed: int) -> list[IntArray]:
    """Return the training, validation and test group ids of one stratified split."""
    # `evaluate` imports this module, and does not otherwise need scikit-learn.
    from sklearn.model_selection import train_test_split

    stratum_sizes = np.where(strata < 0, 0, np.bincount(strata + 1)[strata + 1])
    partitions: list[list[IntArray]] = [[], [], []]
    if len(group_ids := np.flatnonzero(stratum_sizes >= _MIN_STRATUM_SIZE)):
        is_stratified = len(np.unique(strata[group_ids])) > 1
        labels = strata[group_ids] if is_stratified else None
        train, held_out = train_test_split(
            group_ids, test_size=0.30, random_state=seed, stratify=labels
        )
        labels = strata[held_out] if is_stratified else None
        validation, test = train_test_split(
            held_out, test_size=0.50, random_state=seed, stratify=labels
        )
        partitions = [[train], [validation], [test]]
    # A small stratum contributes one group each to the validation and test sets.
    rng = np.random.default_rng(seed)
    is_small = (stratum_sizes >= MIN_GROUPS) & (stratum_sizes < _MIN_STRATUM_SIZE)
    for stratum in np.unique(strata[is_small]):
        members = rng.permutation(np.flatnonzero(strata == stratum))
        partitions[0].append(members[2:])
        partitions[1].append(members[1:2])
        partitions[2].append(members[:1])
    partitions[0].append(np.flatnonzero(stratum_sizes < MIN_GROUPS))
    return [np.concatenate([np.empty(0, np.int64), *chunks]) for chunks in partitions]


def _find_required_groups(dataset: Dataset, groups: IntArray, train_groups: IntArray) -> IntArray:
    """Return one group for each class and each feature that is absent from `train_groups`."""
    is_train = np.isin(groups, train_groups)
    is_present = ~np.isnan(dataset.values)
    row_masks: list[BoolArray] = list(is_present.T[~is_present[is_train].any(axis=0)])
    if dataset.classes:
        absent_classes = np.setdiff1d(dataset.targets, dataset.targets[is_train])
        row_masks += [dataset.targets == target for target in absent_classes]
    return np.unique(np.array([groups[mask][0] for mask in row_masks if mask.any()], np.int64))


def _find_group_rows(groups: IntArray, group_ids: IntArray) -> IntArray:
    """Return the indices of the rows in `group_ids`, in the order of those groups."""
    group_ranks = np.full(groups.max() + 1, -1)
    group_ranks[group_ids] = np.arange(len(group_ids))
    indices = np.flatnonzero(group_ranks[groups] >= 0)
    return indices[np.argsort(group_ranks[groups[indices]], kind="stable")]


def _build_split_error(dataset: Dataset, group_count: int) -> TableError:
    qualifier = " of some class" if dataset.classes else ""
    if dataset.group_column_name is not None:
        return TableError(
            f"{dataset.name}: too few groups in {format_value(dataset.group_column_name)} for a "
            f"test set: expected at least {MIN_GROUPS} groups{qualifier} that contain no rarer "
            f"class, found {group_count} groups in total. Add groups, choose another "
            f"{format_option('group')}, or pass {format_option('no_group', True)}."
        )
    return TableError(
        f"{dataset.name}: too few rows for a test set: expected at least {MIN_GROUPS} distinct "
        f"rows{qualifier}. Add rows, or check that {format_value(dataset.target_name)} is the "
        "target column."
    )


def assign_folds(
    targets: FloatArray,
    class_count: int,
    groups: IntArray,
    fold_count: int,
    rng: np.random.Generator,
) -> IntArray:
    """Return each row's fold index, by group and stratified by class or by target quantile."""
    _, first_indices, group_codes = np.unique(groups, return_index=True, return_inverse=True)
    group_count = len(first_indices)
    strata = targets[first_indices]
    if not class_count:
        strata = np.floor(np.argsort(np.argsort(strata, kind="stable")) / (2 * fold_count))
    group_folds = np.empty(group_count, np.int64)
    group_folds[np.lexsort((rng.random(group_count), strata))] = np.arange(group_count) % fold_count
    return group_folds[group_codes]


def factorize_classes(class_indices: FloatArray) -> FloatArray:
    """Renumber `class_indices` by first appearance, so that no result depends on class names."""
    return _factorize_keys(class_indices).astype(np.float64)


def sample_indices(row_count: int, max_count: int, seed: int = 0) -> IntArray:
    """Return a sorted random sample of at most `max_count` indices below `row_count`."""
    if row_count <= max_count:
        return np.arange(row_count)
    return np.sort(np.random.default_rng(seed).choice(row_count, max_count, replace=False))
