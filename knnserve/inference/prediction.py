"""The arrays that a model returns for a batch of samples."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knnserve.inference.kernel import (
    EXTRAPOLATED_FLAG,
    FIRST_PROBABILITY_COLUMN,
    IMPUTED_FLAG,
    NOVELTY_COLUMN,
    OUTLIER_COLUMN,
    PREDICTION_COLUMN,
    UNKNOWN_FLAG,
)
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray, UInt8Array

EMPTY_ARRAY: NDArray[Any] = np.empty((0, 0))


class PredictionBatch(NamedTuple):
    """Arrays with one row per sample. The arrays that were not requested are empty."""

    #: The columns are the prediction, the novelty, the outlier flag, a value that is nonzero if
    #: any feature is flagged, and the class probabilities.
    summary: FloatArray
    #: Shape (samples, features): 0, `EXTRAPOLATED_FLAG`, `IMPUTED_FLAG` or `UNKNOWN_FLAG`.
    feature_flags: UInt8Array
    #: Prediction sets as a mask (samples, classes), or prediction intervals (samples, 2).
    conformal_regions: NDArray[Any] = EMPTY_ARRAY
    #: Shape (samples, neighbor_count): indices of reference rows, nearest first.
    neighbors: IntArray = EMPTY_ARRAY
    distances: FloatArray = EMPTY_ARRAY
    weights: FloatArray = EMPTY_ARRAY
    #: Shape (samples, classes): the number of rows that vote, whether or not they are listed.
    vote_counts: IntArray = EMPTY_ARRAY
    #: Shape (samples,), if a `max_error` applies: whether a person should decide.
    abstain: BoolArray = EMPTY_ARRAY

    @property
    def has_abstain(self) -> bool:
        return self.abstain.ndim == 1

    @property
    def summary_rows(self) -> list[list[Any]]:
        """Each sample's `summary` row as a list, without the class probabilities."""
        rows: list[list[Any]] = self.summary[:, :FIRST_PROBABILITY_COLUMN].tolist()
        return rows

    @property
    def predictions(self) -> NDArray[Any]:
        """The class indices, or for regression the predicted values."""
        predictions = self.summary[:, PREDICTION_COLUMN]
        has_classes = self.summary.shape[1] > FIRST_PROBABILITY_COLUMN
        return predictions.astype(np.int64) if has_classes else predictions

    @property
    def probabilities(self) -> FloatArray:
        return self.summary[:, FIRST_PROBABILITY_COLUMN:]

    @property
    def novelty(self) -> FloatArray:
        return self.summary[:, NOVELTY_COLUMN]

    @property
    def outlier(self) -> BoolArray:
        return self.summary[:, OUTLIER_COLUMN] > 0

    @property
    def extrapolated(self) -> BoolArray:
        return np.equal(self.feature_flags, EXTRAPOLATED_FLAG)

    @property
    def imputed(self) -> BoolArray:
        return np.equal(self.feature_flags, IMPUTED_FLAG)

    @property
    def unknown(self) -> BoolArray:
        return np.equal(self.feature_flags, UNKNOWN_FLAG)

    @property
    def sets(self) -> BoolArray:
        return self.conformal_regions

    @property
    def intervals(self) -> FloatArray:
        return self.conformal_regions
