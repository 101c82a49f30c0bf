"""Comparison of a converted model with the Pipeline that it was converted from."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import clone, is_classifier
from sklearn.decomposition import PCA

from knnserve.errors import KnnserveError, format_value
from knnserve.inference.predictor import Predictor
from knnserve.persistence.refit_detection import get_fitted_arrays
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.data.dataset import Dataset
from knnserve_training.data.splits import sample_indices
from knnserve_training.estimators.pipeline_embedding import apply_steps, to_dense_points
from knnserve_training.estimators.pipeline_inspection import PipelineStructure

_MAX_VERIFIED_ROWS = 1000


class PredictionChanges(NamedTuple):
    """The fractions of predictions in which the converted model differs from the Pipeline."""

    #: Among up to `_MAX_VERIFIED_ROWS` rows of X, and among as many new rows.
    seen_fraction: float
    unseen_fraction: float
    row_count: int
    cause: str

    def format_note(self) -> str:
        return (
            f"The model's predictions differ from the pipeline's for {self.seen_fraction:.1%} of "
            f"{self.row_count:,} rows of X, and for {self.unseen_fraction:.1%} of as many new rows "
            f"that mix their values, because {self.cause}."
        )


def check_targets(knn_estimator: Any, y: NDArray[Any]) -> None:
    """Raise KnnserveError if `knn_estimator` was not fitted on the labels or values `y`."""
    _, fitted_targets = get_fitted_arrays(vars(knn_estimator))
    if len(y) != knn_estimator.n_samples_fit_:
        raise make_data_error(f"{len(y):,} rows instead of {knn_estimator.n_samples_fit_:,}")
    if fitted_targets is None:
        return
    if is_classifier(knn_estimator):
        fitted_targets = knn_estimator.classes_[fitted_targets]
    pairs = zip(y.tolist(), np.ravel(fitted_targets).tolist(), strict=True)
    for row_index, (actual, expected) in enumerate(pairs):
        if actual != expected:
            mismatch = f"{format_value(actual)} instead of {format_value(expected)}"
            raise make_data_error(f"{mismatch} in row {row_index} of y")


def make_data_error(mismatch: str) -> KnnserveError:
    return KnnserveError(f"expected the X and y that the pipeline was fitted on, found {mismatch}.")


def compare_with_pipeline(
    model: Predictor,
    structure: PipelineStructure,
    restore_type: Callable[[pd.DataFrame], Any],
    frame: pd.DataFrame,
    dataset: Dataset,
) -> PredictionChanges:
    """Count the changed predictions, or raise KnnserveError if the neighbours' distances differ.

    The targets and weights are the same, so with equal distances only ties change a prediction.
    """
    row_indices = sample_indices(len(frame), _MAX_VERIFIED_ROWS)
    rows, values = _build_seen_and_unseen_rows(frame, dataset, row_indices)
    # scikit-learn breaks ties differently in sparse and in dense input, so this is not converted.
    points = apply_steps(structure.transformers, restore_type(rows))
    batch = model.predict_batch(values, neighbor_count=model.k)
    searcher = knn_estimator = structure.knn_estimator
    cause = (
        "rows tie at the K-th distance. scikit-learn picks some of them, and knnserve divides the "
        "vote among all"
    )
    if name := _find_randomized_pca(structure):
        all_points = apply_steps(structure.transformers, restore_type(frame))
        searcher = clone(knn_estimator).fit(all_points, dataset.targets)
        cause = f"the randomised solver of {format_value(name)} only approximates its own transform"
    with warnings.catch_warnings(action="ignore"):
        expected_distances, neighbor_indices = searcher.kneighbors(points)
        expected = np.ravel(knn_estimator.predict(points))
    points = to_dense_points(points)
    _check_distances(expected_distances, batch.distances, points, is_cosine=structure.is_cosine)
    _check_row_order(searcher, row_indices, points[: len(row_indices)])
    if model.classes:
        is_changed = knn_estimator.classes_[batch.predictions] != expected
    else:
        # A tolerance for all rows would let one extreme target hide the other rows' changes.
        tolerance = 1e-4 * np.ptp(dataset.targets[neighbor_indices], axis=1) + 1e-6 * abs(expected)
        is_changed = np.abs(batch.predictions - expected) > tolerance
    seen, unseen = np.split(is_changed, 2)
    return PredictionChanges(float(seen.mean()), float(unseen.mean()), len(seen), cause)


def _find_randomized_pca(structure: PipelineStructure) -> str | None:
    """Return the name of a PCA whose `fit_transform` differs from `transform`, if there is one."""
    names = (
        name
        for name, step in structure.leaves
        if isinstance(step, PCA) and getattr(step, "_fit_svd_solver", None) == "randomized"
    )
    return next(names, None)


def _build_seen_and_unseen_rows(
    frame: pd.DataFrame, dataset: Dataset, row_indices: IntArray
) -> tuple[pd.DataFrame, FloatArray]:
    """Return rows of `frame`, then a copy with each column permuted, and their encoded values."""
    rng = np.random.default_rng(0)
    indices_by_column = {
        name: np.append(row_indices, rng.permutation(row_indices)) for name in frame
    }
    rows = {
        name: frame[name].iloc[indices].reset_index(drop=True)
        for name, indices in indices_by_column.items()
    }
    columns = zip(dataset.feature_names, dataset.values.T, strict=True)
    values = np.column_stack([column[indices_by_column[name]] for name, column in columns])
    return pd.DataFrame(rows), values


def _check_row_order(knn_estimator: Any, row_indices: IntArray, points: FloatArray) -> None:
    """Reject a reordered `X`, which has the same distances but pairs rows with other targets."""
    fitted_points, _ = get_fitted_arrays(vars(knn_estimator))
    if fitted_points is None:
        return
    squared_errors = ((to_dense_points(fitted_points[row_indices]) - points) ** 2).sum(axis=1)
    tolerance = 1e-4 * points.var(axis=0).sum() + 1e-12 * (points**2).sum(axis=1)
    if len(mismatches := row_indices[squared_errors > tolerance]):
        raise make_data_error(f"different values in row {mismatches[0]} of X")


def _check_distances(
    expected: FloatArray, actual: FloatArray, points: FloatArray, *, is_cosine: bool
) -> None:
    squared_norms = (points**2).sum(axis=1, keepdims=True)
    expected = 2 * expected if is_cosine else expected**2
    # scikit-learn's rounding error is proportional to the squared norm, and it may use float32.
    tolerance = 1e-5 * expected[:, -1:] + 1e-6 * (1 if is_cosine else squared_norms) + 1e-12
    is_mismatch = (np.abs(expected - actual**2) > tolerance).any(axis=1)
    if is_cosine:
        # A zero point has no cosine with any row, so its neighbours are arbitrary.
        is_mismatch &= squared_norms[:, 0] > 0
    if is_mismatch.any():
        raise KnnserveError(
            f"the converted model does not match the pipeline: {is_mismatch.sum():,} of "
            f"{len(actual):,} rows have different neighbours. Check that the pipeline was fitted "
            "on X, and that no two categories differ only in case or whitespace."
        )
