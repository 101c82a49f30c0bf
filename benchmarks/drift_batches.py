"""The batches of the drift benchmark: random, corrupted, shuffled and under covariate shift."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.drift_tables import DriftTable
from knnserve.schema.feature import Feature

BATCH_SIZE = 500
#: The feature types to which each corruption applies.
CORRUPTIONS = {
    "Constant": ("number", "category", "text"),
    "Changed unit": ("number",),
    "Shift of 0.5 SD": ("number",),
    "Merged categories": ("category",),
    "20% missing": ("number", "category", "text"),
}
_CASES_PER_CORRUPTION = 10
_CENTIMETERS_PER_INCH = 2.54
_SHIFTED_FEATURE_COUNT = 5


class CorruptedBatch(NamedTuple):
    corruption: str
    feature_name: str
    values: np.ndarray
    #: The fraction of the rows that the corruption changed.
    changed_fraction: float


def draw_random_rows(table: DriftTable, size: int, seed: int) -> np.ndarray:
    """Return indices into the pool, with replacement only if it has fewer than `size` rows."""
    pool_size = len(table.values)
    return np.random.default_rng(seed).choice(pool_size, size, replace=size > pool_size)


def _corrupt_column(
    corruption: str, feature: Feature, column: np.ndarray, reference: np.ndarray
) -> np.ndarray:
    """Return the corrupted `column`, of shape (rows, width), whose rows are in random order."""
    if corruption == "Constant":
        # The median or the most frequent category is the least conspicuous constant.
        constant = column[0] if feature.type_name == "text" else feature.default_values
        return np.broadcast_to(constant, column.shape)
    if corruption == "Changed unit":
        return column * _CENTIMETERS_PER_INCH
    if corruption == "Shift of 0.5 SD":
        return column + np.nanstd(reference) / 2
    if corruption == "Merged categories":
        codes = pd.Series(reference[:, 0]).value_counts().index
        return np.where(np.isin(column, codes[1:2]), codes[0], column)
    return np.where(np.arange(len(column))[:, None] % 5 == 0, np.nan, column)


def generate_corrupted_batches(table: DriftTable) -> Iterator[CorruptedBatch]:
    """Apply each corruption to randomly chosen features, except those that move with time."""
    rng, schema = np.random.default_rng(0), table.model.schema
    for corruption, type_names in CORRUPTIONS.items():
        indices = [
            index
            for index, feature in enumerate(schema.features)
            if feature.type_name in type_names and feature.name not in table.reference.time_names
        ]
        for index in rng.permutation(indices)[:_CASES_PER_CORRUPTION]:
            feature, columns = schema.features[index], schema.slices[index]
            values = table.values[rng.choice(len(table.values), BATCH_SIZE, replace=False)]
            original = values[:, columns].copy()
            reference = table.model.state.reference_values[:, columns]
            values[:, columns] = _corrupt_column(corruption, feature, original, reference)
            is_equal = np.isclose(values[:, columns], original, 0, 0, equal_nan=True).all(axis=1)
            if not is_equal.all():
                yield CorruptedBatch(corruption, feature.name, values, 1 - is_equal.mean())


def _list_important_columns(table: DriftTable) -> np.ndarray:
    """Return the first column of each feature, most important first."""
    order = np.argsort(-table.reference.importances, kind="stable")
    return table.model.schema.column_offsets[order]


def generate_shuffled_batches(table: DriftTable) -> Iterator[np.ndarray]:
    """Shuffle each of the three most important features, which leaves every histogram unchanged."""
    if table.model.schema.has_wide_features:
        return
    for seed, column_index in enumerate(_list_important_columns(table)[:3]):
        values = table.values[draw_random_rows(table, BATCH_SIZE, seed)]
        values[:, column_index] = np.roll(values[:, column_index], 1)
        yield values


def draw_shifted_rows(table: DriftTable, first_index: int) -> list[np.ndarray]:
    """Return batches of the pool's rows from `first_index` on, whose labels stay with them.

    A batch favours the low or the high values of an important feature, or of a text's first
    columns: a row's weight is exp(-6 r) or exp(6 r), where r is its value's rank from 0 to 1.
    """
    rng, batches = np.random.default_rng(0), []
    column_indices = _list_important_columns(table)
    if table.model.schema.has_wide_features:
        column_indices = np.arange(table.values.shape[1])
    for column_index in column_indices[:_SHIFTED_FEATURE_COUNT]:
        ranks = pd.Series(table.values[first_index:, column_index]).rank(pct=True).fillna(0.5)
        for slope in -6, 6:
            keys = slope * ranks.to_numpy() + rng.gumbel(size=len(ranks))
            batches.append(first_index + np.argsort(-keys)[:BATCH_SIZE])
    return batches
