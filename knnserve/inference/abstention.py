"""Abstention at a maximum error rate.

A model stores its held-out predictions instead of thresholds, so a request may set any rate.
"""

from collections.abc import Mapping
from functools import lru_cache, partial
from numbers import Real

import numpy as np

from knnserve.errors import KnnserveError, format_option, format_value
from knnserve.inference.novelty import flag_outliers
from knnserve.inference.risk_control import compute_min_sample_size, select_threshold
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray

#: The probability that the error rate of the automated samples is at most `max_error`.
CONFIDENCE_LEVEL = 0.9

#: The key of the calibration array that has one record for each held-out prediction. Regression
#: models and files of formats 1 and 2 lack it.
RECORDS_KEY = "abstention"
# The columns of a record. The probability is that of the predicted class.
ROW_NUMBER, GROUP_ID, PREDICTED_CLASS, PROBABILITY, IS_ERROR, NOVELTY = range(6)
_RECORD_WIDTH = 6

MISSING_MAX_ERROR_MESSAGE = (
    "max_error: expected a number between 0 and 1, since the model has no default, found None."
)


def check_rate(name: str, rate: object) -> None:
    """Raise KnnserveError unless the option `name` is None or strictly between 0 and 1."""
    if rate is not None and not (isinstance(rate, Real) and 0 < float(rate) < 1):
        raise KnnserveError(
            f"{format_option(name)}: expected a number between 0 and 1, such as 0.05, found "
            f"{format_value(rate)}."
        )


def check_abstention_support(max_error: float | None, *, is_classifier: bool) -> None:
    """Raise KnnserveError if `max_error` is set for the training of a regression model."""
    _check_supported(max_error, _find_unsupported_reason(is_classifier, has_records=True))


def _check_supported(max_error: float | None, unsupported_reason: str | None) -> None:
    if max_error is not None and unsupported_reason:
        raise KnnserveError(f"{format_option('max_error')}: {unsupported_reason}")


def _find_unsupported_reason(is_classifier: bool, has_records: bool) -> str | None:
    """Return why a model cannot apply `max_error`, or None if it can."""
    if not is_classifier:
        return (
            "expected a classification model, found a regression model. Use the width of the "
            "prediction interval to select samples for review."
        )
    if not has_records:
        return (
            "expected a model that is calibrated for abstention, found one from a file of format 1 "
            "or 2. Train it again."
        )
    return None


def build_records(
    *,
    row_numbers: IntArray,
    group_ids: IntArray,
    y_true: FloatArray,
    predictions: FloatArray,
    probabilities: FloatArray,
    novelty: FloatArray,
) -> FloatArray:
    """Return the records of held-out predictions. `probabilities` has shape (rows, classes)."""
    predicted_probabilities = get_predicted_probabilities(predictions, probabilities)
    is_error = predictions != y_true
    return np.column_stack(
        [row_numbers, group_ids, predictions, predicted_probabilities, is_error, novelty]
    )


def get_predicted_probabilities(predictions: FloatArray, probabilities: FloatArray) -> FloatArray:
    """Return the probability of each predicted class, which a decision threshold may make low."""
    return np.asarray(probabilities[np.arange(len(predictions)), predictions.astype(np.int64)])


def remap_record_classes(records: FloatArray, code_mapping: FloatArray) -> FloatArray:
    """Return `records` with new class codes, and without the classes that map to -1."""
    records = records.copy()
    records[:, PREDICTED_CLASS] = code_mapping[records[:, PREDICTED_CLASS].astype(np.int64)]
    return np.asarray(records[records[:, PREDICTED_CLASS] >= 0])


def _compute_thresholds(
    records: FloatArray, class_count: int, score_count: int, max_error: float, outlier_rate: float
) -> FloatArray:
    """Return the minimum probability at which each predicted class is automated, or infinity."""
    # An outlier always abstains, so it must not count towards the error rate.
    records = records[~flag_outliers(records[:, NOVELTY], score_count, outlier_rate)]
    calibrated_classes = np.unique(records[:, PREDICTED_CLASS]).astype(np.int64)
    # Counting the calibrated classes keeps two classes' bounds when a written row adds a third.
    strata = calibrated_classes.reshape((-1, 1) if len(calibrated_classes) <= 2 else (1, -1))
    masks = [np.isin(records[:, PREDICTED_CLASS], class_indices) for class_indices in strata]
    # A stratum that is too small to pass even without errors leaves its significance to the other.
    # Its size does not depend on the labels, so the bounds still hold together.
    significance = 1 - CONFIDENCE_LEVEL
    min_row_count = compute_min_sample_size(max_error, significance / max(len(strata), 1))
    tested_indices = [index for index, mask in enumerate(masks) if mask.sum() >= min_row_count]
    thresholds = np.full(class_count, np.inf)
    for index in tested_indices:
        class_indices, stratum = strata[index], records[masks[index]]
        thresholds[class_indices] = select_threshold(
            stratum[:, PROBABILITY],
            stratum[:, IS_ERROR] > 0,
            stratum[:, GROUP_ID].astype(np.int64),
            max_error=max_error,
            significance=significance / len(tested_indices),
        )
    return thresholds


class AbstentionCalibration:
    """Decides which samples abstain, from the records among a model's calibration `arrays`."""

    def __init__(
        self, arrays: Mapping[str, FloatArray], class_count: int, outlier_score_count: int
    ) -> None:
        records = arrays.get(RECORDS_KEY, np.empty((0, _RECORD_WIDTH)))
        if not (
            records.shape[1:] == (_RECORD_WIDTH,)
            and np.isfinite(records).all()
            and np.isin(records[:, PREDICTED_CLASS], range(class_count)).all()
        ):
            raise ValueError(
                f"invalid abstention records: expected {_RECORD_WIDTH} finite columns and class "
                f"indices below {class_count}, found an array of shape {records.shape}"
            )
        #: Why the model cannot apply `max_error`, or None if it can.
        self.unsupported_reason = _find_unsupported_reason(class_count > 0, RECORDS_KEY in arrays)
        self.row_count = len(records)
        #: Returns each class's minimum probability for a `max_error` and an `outlier_rate`.
        self.get_thresholds = lru_cache(maxsize=64)(
            partial(_compute_thresholds, records, class_count, outlier_score_count)
        )

    def check_max_error(self, max_error: float | None) -> None:
        """Raise KnnserveError unless `max_error` is None or a rate that the model can apply."""
        check_rate("max_error", max_error)
        _check_supported(max_error, self.unsupported_reason)

    def flag_abstentions(
        self,
        predictions: IntArray,
        predicted_probabilities: FloatArray,
        is_outlier: BoolArray,
        *,
        max_error: float,
        outlier_rate: float,
    ) -> BoolArray:
        """Return whether each sample is an outlier or is below its predicted class's threshold."""
        thresholds = self.get_thresholds(max_error, outlier_rate)
        return np.asarray(is_outlier | (predicted_probabilities < thresholds[predictions]))
