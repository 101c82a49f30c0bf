"""The check that rejects new rows in which a feature has collapsed to one value.

A constant feature is not a mistake by itself, since the rows of one store or one day have several.
The check therefore requires two things: the constant is improbable given the reference rows, and
the new rows are not a plausible subset of the rows that really have that value.
"""

from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from knnserve.drift.reference import compute_importances
from knnserve.drift.time_features import find_time_features
from knnserve.errors import TableError, format_option, format_value
from knnserve.inference.metadata_columns import select_columns_by_role
from knnserve.model import Model
from knnserve.schema.datetime import DatetimeFeature
from knnserve.schema.feature import Feature
from knnserve.schema.numeric import NumericFeature
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve_training.data.splits import (
    compute_duplicate_mask,
    encode_wide_features,
    factorize_rows,
    sample_indices,
)
from knnserve_training.evaluation.formatting import format_percent
from knnserve_training.updates.new_rows import NewRows
from knnserve_training.updates.recalibration import compute_reference_groups

_MIN_ROWS = 10
#: A smaller batch may have been selected or corrected by hand.
_MIN_LARGE_BATCH_ROWS = 100
#: A batch is a correction if this fraction of its rows are in the model already.
_MIN_CORRECTED_FRACTION = 0.9
_MAX_RUN_PROBABILITY = 1e-6
#: A feature that has the value in this fraction of the reference rows is nearly constant anyway.
_MAX_VALUE_FRACTION = 0.9
#: These compare the number of new rows with the number of reference rows that usually share a
#: value. A similar number suggests a new week or site, and a far larger one a collapse.
_TYPICAL_TIE_FACTOR, _COLLAPSED_TIE_FACTOR = 2, 10
#: The number of reference rows that are needed to describe the rows that have one value.
_MIN_SUBSET_ROWS = 20
#: A number that is too rare is represented by this fraction of the rows, nearest in value.
_NEAREST_FRACTION = 0.1
#: A number is continuous if it has this many values, and the constant is rarer than this.
_MIN_CONTINUOUS_VALUES, _MAX_CONTINUOUS_FRACTION = 30, 0.1
#: A feature is important if it has this fraction of the model's importance.
_MIN_IMPORTANCE = 0.05
_MAX_SAMPLED_ROWS = 1500
_MIN_Z_SCORE = 4.0
#: Infinity equals itself, unlike NaN, and valid values are finite.
_MISSING = np.inf


@dataclass(frozen=True)
class _Rows:
    """The reference rows and the new rows, with a column for each feature and for the target."""

    reference: FloatArray
    new: FloatArray
    #: The indices of the reference rows in the model's state.
    reference_indices: IntArray
    #: The number of distinct new rows. A repeated row is no further evidence.
    distinct_count: int

    def find_matches(self, feature_index: int) -> BoolArray:
        """Return a mask of the reference rows that have the first new row's value."""
        return np.asarray(self.reference[:, feature_index] == self.new[0, feature_index])


def check_collapsed_features(model: Model, new_rows: NewRows, replaced_count: int = 0) -> None:
    """Raise TableError if a feature was probably overwritten with one value in `new_rows`.

    `replaced_count` is the number of them that replace the reference row with their ID.
    """
    if _MIN_CORRECTED_FRACTION * len(new_rows.targets) <= replaced_count < _MIN_LARGE_BATCH_ROWS:
        return
    # Rows of a new class are left out, because no reference row shows what they should look like.
    values, targets = new_rows.encode_known_rows(model)
    if len(values) < _MIN_ROWS or not _find_constant_columns(values).any():
        return
    # Rows that the model already has, such as corrected labels, really have their values.
    is_duplicate = compute_duplicate_mask(values, model.state.reference_values)
    if is_duplicate.mean() >= _MIN_CORRECTED_FRACTION:
        return
    rows = _build_rows(model, values, targets)
    if min(rows.distinct_count, len(rows.reference)) < _MIN_ROWS:
        return
    features, time_names = model.schema.features, find_time_features(model.state)
    suspect_indices = [
        index
        for index in np.flatnonzero(_find_constant_columns(rows.new[:, :-1])).tolist()
        if not _is_time_dependent(features[index], time_names)
        and rows.find_matches(index).mean() < _MAX_VALUE_FRACTION
        and _is_run_improbable(rows, index, np.arange(len(rows.reference)))
    ]
    if not suspect_indices:
        return
    metadata_orders = _list_metadata_orders(model, rows)
    feature_orders = {i: np.argsort(rows.reference[:, i], kind="stable") for i in suspect_indices}
    for index in suspect_indices:
        # Sorting by a constant store explains its other constant attributes, such as its region.
        orders = [*metadata_orders, *(order for i, order in feature_orders.items() if i != index)]
        if all(_is_run_improbable(rows, index, order) for order in orders) and _is_overwritten(
            model, rows, index
        ):
            raise TableError(_format_message(model, new_rows, rows, index))


def _is_time_dependent(feature: Feature, time_names: frozenset[str]) -> bool:
    return feature.name in time_names or (isinstance(feature, NumericFeature) and feature.is_year)


def _find_constant_columns(values: FloatArray) -> BoolArray:
    return np.asarray((values == values[0]).all(axis=0) | np.isnan(values).all(axis=0))


def _build_rows(model: Model, values: FloatArray, targets: FloatArray) -> _Rows:
    """Pair the new `values` and `targets` with the reference rows of the same classes."""
    state = model.state
    reference_indices = model.get_row_indices()
    if model.classes:
        reference_indices = reference_indices[np.isin(state.targets[reference_indices], targets)]
    all_values = np.concatenate([state.reference_values[reference_indices], values])
    columns = encode_wide_features(all_values, model.schema)
    is_missing = model.schema.reduce_to_features(np.isnan(all_values))
    all_targets = np.concatenate([state.targets[reference_indices], targets])
    columns = np.column_stack([np.where(is_missing, _MISSING, columns), all_targets])
    reference, new = np.split(columns, [len(reference_indices)])
    return _Rows(reference, new, reference_indices, int(factorize_rows(values).max()) + 1)


def _list_metadata_orders(model: Model, rows: _Rows) -> list[IntArray]:
    """Return the orders of the reference rows by group, by time and by each date feature."""
    state = model.state
    keys = [
        column.numeric_values for column in select_columns_by_role(state.metadata_columns, "time")
    ]
    keys += [
        state.reference_values[:, columns.start]
        for feature, columns in zip(model.schema.features, model.schema.slices, strict=True)
        if isinstance(feature, DatetimeFeature)
    ]
    if select_columns_by_role(state.metadata_columns, "group"):
        keys.append(compute_reference_groups(state, model.card).astype(np.float64))
    return [np.argsort(key[rows.reference_indices], kind="stable") for key in keys]


def _is_run_improbable(rows: _Rows, feature_index: int, order: IntArray) -> bool:
    """Return whether as many consecutive reference rows in `order` would hardly share the value.

    The feature is modelled as a Markov chain. In a random order, the probability that the value
    repeats is its frequency. For a feature that changes once a day, it is near 1 in time order.
    """
    column = rows.reference[order, feature_index]
    is_repeated = column[1:] == column[:-1]
    is_match = column[:-1] == rows.new[0, feature_index]
    # The rate over all values is the prior for a value that is rare or new.
    repeat_probability = (is_repeated[is_match].sum() + is_repeated.mean()) / (is_match.sum() + 1)
    return bool(repeat_probability ** (rows.distinct_count - 1) < _MAX_RUN_PROBABILITY)


def _is_overwritten(model: Model, rows: _Rows, feature_index: int) -> bool:
    """Return whether the new rows are unlikely to really have the feature's constant value."""
    features = model.schema.features
    feature, value = features[feature_index], rows.new[0, feature_index]
    column, subset_mask = rows.reference[:, feature_index], rows.find_matches(feature_index)
    if value != _MISSING and subset_mask.sum() < _MIN_SUBSET_ROWS:
        if feature.category_count:
            return False  # A new or rare category may be a new store.
        _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        tie_factor = rows.distinct_count / max(subset_mask.sum(), np.median(counts[codes]))
        if tie_factor >= _COLLAPSED_TIE_FACTOR:
            return True
        if tie_factor <= _TYPICAL_TIE_FACTOR or not feature.is_numeric:
            return False
        distances = np.abs(column - value)
        subset_mask = distances <= np.quantile(distances, _NEAREST_FRACTION, method="lower")
    # The codes of a text or a vector have no order, so the forest cannot use them.
    input_indices = [
        i for i, other in enumerate(features) if other.width == 1 and i != feature_index
    ]
    is_presumed = value == _MISSING or _is_implausible_selection(model, rows, feature_index)
    return _is_different_from_subset(
        rows, subset_mask, [*input_indices, len(features)], is_presumed=is_presumed
    )


def _is_implausible_selection(model: Model, rows: _Rows, feature_index: int) -> bool:
    """Return whether a large batch has one value of an important continuous feature.

    Rows are collected by store or by week, but hardly by their exact age or price.
    """
    return bool(
        rows.distinct_count >= _MIN_LARGE_BATCH_ROWS
        and isinstance(model.schema.features[feature_index], NumericFeature)
        and len(np.unique(rows.reference[:, feature_index])) >= _MIN_CONTINUOUS_VALUES
        and rows.find_matches(feature_index).mean() < _MAX_CONTINUOUS_FRACTION
        and compute_importances(model.card)[feature_index] >= _MIN_IMPORTANCE
    )


def _is_different_from_subset(
    rows: _Rows, subset_mask: BoolArray, input_indices: list[int], *, is_presumed: bool
) -> bool:
    """Return whether the new rows resemble all reference rows more than those in `subset_mask`.

    A forest scores each row's membership in the subset from the columns `input_indices`. The new
    rows' mean score must be significantly below the subset's, and nearer to that of all rows. If
    `is_presumed`, the rows differ unless the forest shows that they resemble the subset.
    """
    inside, outside = (
        indices[sample_indices(len(indices), _MAX_SAMPLED_ROWS)]
        for indices in (np.flatnonzero(subset_mask), np.flatnonzero(~subset_mask))
    )
    if min(len(inside), len(outside)) < _MIN_SUBSET_ROWS:
        return is_presumed
    new = rows.new[sample_indices(len(rows.new), _MAX_SAMPLED_ROWS)]
    columns = np.concatenate([rows.reference[inside], rows.reference[outside], new])
    # Ranks are finite, and give every feature the same scale.
    ranks = np.column_stack([np.searchsorted(np.sort(c), c) for c in columns.T[input_indices]])
    is_inside = np.arange(len(inside) + len(outside)) < len(inside)
    forest = ExtraTreesRegressor(
        50, min_samples_leaf=5, max_features=0.5, bootstrap=True, oob_score=True, random_state=0
    ).fit(ranks[: len(is_inside)], is_inside)
    inside_scores, outside_scores = np.split(forest.oob_prediction_, [len(inside)])
    # The scores of all rows are lower than the subset's by `separation`.
    separation = (1 - subset_mask.mean()) * (inside_scores.mean() - outside_scores.mean())
    new_scores = forest.predict(ranks[len(is_inside) :])
    shortfall = inside_scores.mean() - new_scores.mean()
    standard_error = inside_scores.std() * np.sqrt(
        1 / min(len(new), rows.distinct_count) + 1 / len(inside)
    )
    min_difference = _MIN_Z_SCORE * standard_error
    if separation <= min_difference:
        return is_presumed
    return bool(shortfall > separation / 2 and (is_presumed or shortfall > min_difference))


def _format_message(model: Model, new_rows: NewRows, rows: _Rows, feature_index: int) -> str:
    feature = model.schema.features[feature_index]
    if rows.new[0, feature_index] == _MISSING:
        value = "a missing value"
    elif feature.width > 1:
        value = "the same value"
    else:
        value = format_value(feature.decode_value([rows.new[0, feature_index]]))
    return (
        f"{new_rows.table.name}, column {format_value(feature.name)}: expected varying values, "
        f"found {value} in all {len(rows.new):,} rows, against "
        f"{format_percent(rows.find_matches(feature_index).mean())} of the reference rows. Check "
        f"the source of this column or, if it is correct, pass {format_option('force', True)}."
    )
