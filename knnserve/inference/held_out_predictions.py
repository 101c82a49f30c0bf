"""What a model stores about its held-out rows, which drift detection compares new rows with."""

from typing import NamedTuple, Self

import numpy as np

from knnserve.inference.abstention import (
    GROUP_ID,
    NOVELTY,
    PREDICTED_CLASS,
    PROBABILITY,
    RECORDS_KEY,
    ROW_NUMBER,
)
from knnserve.inference.state import ModelState
from knnserve.utils.arrays import FloatArray, IntArray

#: The key of a regression model's calibration array that has one record for each held-out
#: prediction: the row number, the group ID, the predicted value and the novelty.
REGRESSION_RECORDS_KEY = "predictions"
PREDICTED_VALUE, _REGRESSION_RECORD_WIDTH = 2, 4
#: The key of the calibration array that has the `UnknownTextBounds` of each text feature.
UNKNOWN_TEXTS_KEY = "unknown_texts"


class UnknownTextBounds(NamedTuple):
    """When a text counts as unknown, and how often an ordinary new text does."""

    #: A text is unknown if a larger fraction of its n-grams is outside the vocabulary.
    max_unknown_fraction: float = 0.5
    #: An upper confidence bound on the fraction of new texts that are unknown.
    max_rate: float = 1.0


def get_unknown_text_bounds(state: ModelState, feature_name: str) -> UnknownTextBounds:
    """Return the bounds of a text feature, or the defaults if none were measured."""
    if (bounds := state.calibration.get(UNKNOWN_TEXTS_KEY)) is None:
        return UnknownTextBounds()
    return UnknownTextBounds(*bounds[state.definition.schema.text_names.index(feature_name)])


def build_regression_records(
    *, row_numbers: IntArray, group_ids: IntArray, predictions: FloatArray, novelty: FloatArray
) -> FloatArray:
    """Return the records of a regression model's held-out predictions."""
    return np.column_stack([row_numbers, group_ids, predictions, novelty])


class HeldOutPredictions(NamedTuple):
    """Predictions for reference rows, each by a model that had not seen the row's group."""

    #: Consecutive integers.
    group_ids: IntArray
    #: Class indices, or regression values.
    predictions: FloatArray
    y_true: FloatArray
    #: The probability of the predicted class. It is 1 for regression.
    probabilities: FloatArray
    novelty: FloatArray

    @classmethod
    def from_state(cls, state: ModelState) -> Self:
        """Return the stored predictions, of which files of formats 1 and 2 have none."""
        if (records := state.calibration.get(RECORDS_KEY)) is not None:
            columns = records[:, [ROW_NUMBER, GROUP_ID, PREDICTED_CLASS, NOVELTY, PROBABILITY]].T
        else:
            records = state.calibration.get(REGRESSION_RECORDS_KEY, np.empty(0))
            records = records.reshape(-1, _REGRESSION_RECORD_WIDTH)
            columns = np.vstack([records.T, np.ones(len(records))])
        _, record_indices, row_indices = np.intersect1d(
            columns[0], state.row_numbers, return_indices=True
        )
        _, group_ids, predictions, novelty, probabilities = columns[:, record_indices]
        group_ids = np.unique(group_ids, return_inverse=True)[1]
        return cls(group_ids, predictions, state.targets[row_indices], probabilities, novelty)


def validate_drift_arrays(state: ModelState) -> None:
    """Raise ValueError unless the calibration arrays of this module are absent or well formed."""
    for key in state.calibration.keys() & {REGRESSION_RECORDS_KEY, UNKNOWN_TEXTS_KEY}:
        array = state.calibration[key]
        expected_shape = (
            (*array.shape[:1], _REGRESSION_RECORD_WIDTH)
            if key == REGRESSION_RECORDS_KEY
            else (len(state.definition.schema.text_names), len(UnknownTextBounds()))
        )
        if array.shape != expected_shape or not np.isfinite(array).all():
            raise ValueError(
                f"expected a finite calibration array {key!r} of shape {expected_shape}, "
                f"found shape {array.shape}"
            )
