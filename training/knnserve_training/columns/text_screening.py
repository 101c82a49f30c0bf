"""A quick cross-validated test of whether a text column improves on the other features.

A small forest predicts the target from the tabular features. A text column passes if ridge
regression on its TF-IDF vectors reduces the squared residuals of held-out rows. A categorical
column of phrases passes if that regression is more accurate than one on its categories.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix
from sklearn.ensemble import ExtraTreesRegressor

from knnserve.text.vocabulary import fit_vocabulary
from knnserve.utils.arrays import Float32Array, FloatArray, IntArray
from knnserve.utils.text_normalization import normalize_category
from knnserve_training.data.splits import sample_indices

#: Long texts are screened on fewer rows, and then truncated, to stay within this many characters.
_MAX_TOTAL_LENGTH = 600_000
_MIN_ROWS, _MAX_ROWS = 1500, 6000
_NUMBER_PATTERN = re.compile(r"\d+")
_MAX_CLASSES = 12
_FOLD_COUNT = 4
_TREE_COUNT = 32
_RIDGE_PENALTY = 4.0
#: Repeated texts converge more slowly than one-hot columns, so their comparison iterates longer.
_TEXT_ITERATION_COUNT, _PHRASE_ITERATION_COUNT = 8, 32

_Inputs: TypeAlias = csr_matrix | Float32Array


class _MinGain(NamedTuple):
    """The two thresholds that a column's reduction of the squared error must exceed."""

    fraction: float
    standard_errors: float


_MIN_TEXT_GAIN = _MinGain(0.005, 1.5)
#: This is higher, because a text feature does not reject an unknown value as a category does.
_MIN_PHRASE_GAIN = _MinGain(0.02, 3.0)


def screen_text_columns(
    candidates: Mapping[int, Sequence[str]],
    wide_features: Sequence[Sequence[str] | FloatArray],
    tabular_values: FloatArray,
    targets: FloatArray,
    *,
    class_count: int,
    groups: IntArray | None,
) -> set[int]:
    """Return the keys of the `candidates` that lower the validation loss.

    The other features are `wide_features`, each of which is texts or vectors, and `tabular_values`,
    of shape (rows, columns). The candidates are added greedily, so one that repeats a better one
    does not pass. Without `groups`, equal texts share a fold, so a column passes only if it
    generalises to new texts. A name that identifies repeated measurements does not.
    """
    rows, residuals = _sample_residuals(candidates, tabular_values, targets, class_count)
    for feature in wide_features:
        group_ids = rows if groups is None else groups[rows]
        residuals = _reduce_residuals(_vectorize(feature, rows), group_ids, residuals)
    remaining = {
        key: (
            _vectorize(texts, rows),
            _group_equal_texts(texts, rows) if groups is None else groups[rows],
        )
        for key, texts in candidates.items()
    }
    selected: set[int] = set()
    while remaining:
        reduced = {key: _reduce_residuals(*inputs, residuals) for key, inputs in remaining.items()}
        useful_keys = [
            key for key in reduced if _is_significant_gain(residuals, reduced[key], _MIN_TEXT_GAIN)
        ]
        if not useful_keys:
            break
        best_key = min(useful_keys, key=lambda key: (reduced[key] ** 2).sum())
        selected.add(best_key)
        residuals = reduced[best_key]
        remaining = {key: remaining[key] for key in useful_keys if key != best_key}
    return selected


def screen_phrase_categories(
    candidates: Mapping[int, Sequence[str]],
    tabular_values: FloatArray,
    targets: FloatArray,
    class_count: int,
) -> list[int]:
    """Return the keys of the `candidates` that have a lower validation loss as text than one-hot.

    `tabular_values` has the other features, of shape (rows, columns). The folds are random, so the
    held-out rows have rare and unknown values as often as new samples do.
    """
    rows, residuals = _sample_residuals(candidates, tabular_values, targets, class_count)

    def is_better_as_text(texts: Sequence[str]) -> bool:
        category_residuals, text_residuals = (
            _reduce_residuals(inputs, rows, residuals, _PHRASE_ITERATION_COUNT)
            for inputs in (_encode_one_hot(texts, rows), _vectorize(texts, rows))
        )
        return _is_significant_gain(category_residuals, text_residuals, _MIN_PHRASE_GAIN)

    return [key for key, texts in candidates.items() if is_better_as_text(texts)]


def _sample_residuals(
    candidates: Mapping[int, Sequence[str]],
    tabular_values: FloatArray,
    targets: FloatArray,
    class_count: int,
) -> tuple[IntArray, FloatArray]:
    """Return the indices of the rows to screen on, and their residuals after `tabular_values`."""
    mean_length = max(sum(map(len, texts)) / len(texts) for texts in candidates.values())
    row_count = int(np.clip(_MAX_TOTAL_LENGTH / mean_length, _MIN_ROWS, _MAX_ROWS))
    rows = sample_indices(len(targets), row_count)
    encoded_targets = _encode_targets(targets[rows], class_count)
    return rows, _compute_forest_residuals(tabular_values[rows], encoded_targets)


def _encode_targets(targets: FloatArray, class_count: int) -> FloatArray:
    """Return centred target columns: normalised ranks, or indicators of buckets of classes."""
    if class_count:
        codes = pd.factorize(targets)[0] % _MAX_CLASSES
        columns = np.asarray(codes[:, None] == np.unique(codes), np.float64)
    else:
        columns = np.asarray(pd.Series(targets).rank(pct=True), np.float64)[:, None]
    return np.asarray(columns - columns.mean(axis=0))


def _compute_forest_residuals(values: FloatArray, targets: FloatArray) -> FloatArray:
    """Return the out-of-bag residuals of a forest that predicts `targets` from `values`."""
    if not values.shape[1]:
        return targets
    ranks = pd.DataFrame(values).rank(pct=True).fillna(-0.2).to_numpy()
    forest = ExtraTreesRegressor(
        _TREE_COUNT,
        min_samples_split=7,
        max_features=min(50, 1 + ranks.shape[1] // 2),
        bootstrap=True,
        oob_score=True,
        random_state=0,
    ).fit(ranks, targets[:, 0] if targets.shape[1] == 1 else targets)
    return _subtract_predictions(targets, forest.oob_prediction_.reshape(targets.shape))


def _vectorize(feature: Sequence[str] | FloatArray, rows: IntArray) -> _Inputs:
    """Return the regression inputs at `rows`: TF-IDF for texts, or centred and scaled vectors."""
    if isinstance(feature, np.ndarray):
        vectors = np.nan_to_num(feature[rows])
        vectors -= vectors.mean(axis=0)
        return (vectors / (np.sqrt(vectors.var(axis=0).sum()) or 1.0)).astype(np.float32)
    texts = [feature[row] for row in rows.tolist()]
    if sum(map(len, texts)) > _MAX_TOTAL_LENGTH:
        texts = [text[: _MAX_TOTAL_LENGTH // len(rows)] for text in texts]
    # A serial number in a table that is sorted by its target would leak the target.
    texts = [_NUMBER_PATTERN.sub("0", text) for text in texts]
    return fit_vocabulary(texts).vectorize(texts)[0]


def _encode_one_hot(texts: Sequence[str], rows: IntArray) -> _Inputs:
    """Return the categories of `texts` at `rows`, one-hot with the norm of a TF-IDF vector."""
    codes = pd.factorize(np.array([normalize_category(texts[row]) for row in rows], object))[0]
    return csr_matrix((np.full(len(rows), 2**0.5, np.float32), (np.arange(len(rows)), codes)))


def _group_equal_texts(texts: Sequence[str], rows: IntArray) -> IntArray:
    """Return a group ID for each of `rows`. A missing text is a group by itself."""
    keys = [texts[row].strip() or row for row in rows.tolist()]
    return np.asarray(pd.factorize(np.array(keys, object))[0])


def _reduce_residuals(
    inputs: _Inputs,
    group_ids: IntArray,
    residuals: FloatArray,
    iteration_count: int = _TEXT_ITERATION_COUNT,
) -> FloatArray:
    """Return what remains of `residuals` after cross-validated ridge regression on `inputs`."""
    codes = pd.factorize(group_ids)[0]
    fold_ids = np.random.default_rng(0).permutation(codes.max() + 1)[codes] % _FOLD_COUNT
    predictions = np.zeros_like(residuals)
    for fold_id in np.unique(fold_ids):
        is_held_out = fold_ids == fold_id
        weights = _fit_ridge(inputs[~is_held_out], residuals[~is_held_out], iteration_count)
        predictions[is_held_out] = inputs[is_held_out] @ weights
    return _subtract_predictions(residuals, predictions)


def _subtract_predictions(targets: FloatArray, predictions: FloatArray) -> FloatArray:
    """Return `targets` minus the best non-negative multiple of `predictions`."""
    factor = (predictions * targets).sum() / ((predictions**2).sum() or 1.0)
    return np.asarray(targets - max(factor, 0.0) * predictions)


def _fit_ridge(inputs: _Inputs, targets: FloatArray, iteration_count: int) -> FloatArray:
    """Return ridge weights, by conjugate gradients on the dual problem of all targets at once."""
    residuals = targets.astype(np.float32)
    direction, coefficients = residuals.copy(), np.zeros_like(residuals)
    for _ in range(iteration_count):
        squared_norm = (residuals**2).sum()
        if not squared_norm:
            break
        product = inputs @ (inputs.T @ direction) + _RIDGE_PENALTY * direction
        step = squared_norm / (direction * product).sum()
        coefficients += step * direction
        residuals = residuals - step * product
        direction = residuals + (residuals**2).sum() / squared_norm * direction
    return np.asarray(inputs.T @ coefficients)


def _is_significant_gain(
    residuals: FloatArray, reduced_residuals: FloatArray, min_gain: _MinGain
) -> bool:
    errors = (residuals**2).sum(axis=1)
    gains = errors - (reduced_residuals**2).sum(axis=1)
    noise_margin = min_gain.standard_errors * gains.std() / len(gains) ** 0.5
    return bool(gains.mean() > max(noise_margin, min_gain.fraction * errors.mean()))
