"""The records of held-out predictions, on which abstention and drift detection rely."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from knnserve.inference.abstention import GROUP_ID, RECORDS_KEY, ROW_NUMBER, build_records
from knnserve.inference.held_out_predictions import (
    PREDICTED_VALUE,
    REGRESSION_RECORDS_KEY,
    UNKNOWN_TEXTS_KEY,
    UnknownTextBounds,
    build_regression_records,
)
from knnserve.inference.predictor import Predictor
from knnserve.inference.state import ModelState
from knnserve.schema.feature import index_by_column
from knnserve.schema.text import TextFeature
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import sample_indices
from knnserve_training.evaluation.metrics import (
    compute_effective_sample_size,
    compute_wilson_interval,
)

_MAX_PREDICTED_ROWS = 5000
#: This exceeds the rounding error of a weighted mean of equal targets.
_RELATIVE_TOLERANCE = 1e-12
_UNKNOWN_FRACTION_LIMITS = 0.15, 0.5


def compute_novelty(outlier_scores: FloatArray, sorted_scores: FloatArray) -> FloatArray:
    """Return the fraction of `sorted_scores` below each of `outlier_scores`."""
    return np.asarray(sorted_scores.searchsorted(outlier_scores) / len(sorted_scores))


def get_records_key(class_count: int) -> str:
    """Return the key of a model's records among its calibration arrays."""
    return RECORDS_KEY if class_count else REGRESSION_RECORDS_KEY


def build_held_out_records(
    *, y_true: FloatArray, probabilities: FloatArray, **columns: Any
) -> FloatArray:
    """Call `build_records` or, if `probabilities` has no classes, `build_regression_records`."""
    if probabilities.shape[1]:
        return build_records(y_true=y_true, probabilities=probabilities, **columns)
    return build_regression_records(**columns)


def assign_row_numbers(
    calibration: Mapping[str, FloatArray], row_numbers: IntArray
) -> dict[str, FloatArray]:
    """Return `calibration` with each record's row index replaced by its entry in `row_numbers`."""

    def convert_indices(records: FloatArray) -> FloatArray:
        records = records.copy()
        records[:, ROW_NUMBER] = row_numbers[records[:, ROW_NUMBER].astype(np.int64)]
        return records

    return _update_records(calibration, convert_indices)


def predict_records(
    model: Predictor, values: FloatArray, rows: TrainingSet, row_numbers: IntArray
) -> FloatArray:
    """Return the records of a sample of held-out `rows`, which `model` reads as `values`."""
    indices = sample_indices(len(rows), _MAX_PREDICTED_ROWS)
    batch = model.predict_batch(values[indices])
    return build_held_out_records(
        row_numbers=row_numbers[indices],
        group_ids=rows.groups[indices],
        y_true=rows.targets[indices],
        predictions=batch.predictions,
        probabilities=batch.probabilities,
        novelty=batch.novelty,
    )


def append_records(state: ModelState, new_records: FloatArray, group_ids: IntArray) -> ModelState:
    """Return `state` with those of `new_records` whose rows have no record yet.

    `group_ids` has an entry for each reference row. The new records use these IDs, which are
    translated so that the stored records do not change.
    """

    def append_new_records(records: FloatArray) -> FloatArray:
        appended = new_records[~np.isin(new_records[:, ROW_NUMBER], records[:, ROW_NUMBER])]
        row_indices = pd.Index(state.row_numbers).get_indexer(pd.Index(records[:, ROW_NUMBER]))
        stored_ids = np.arange(group_ids.max() + 1) + records[:, GROUP_ID].max(initial=-1) + 1
        stored_ids[group_ids[row_indices]] = records[:, GROUP_ID]
        appended[:, GROUP_ID] = stored_ids[appended[:, GROUP_ID].astype(np.int64)]
        return np.vstack([records, appended])

    return replace(state, calibration=_update_records(state.calibration, append_new_records))


def drop_records(state: ModelState, removed_mask: BoolArray) -> ModelState:
    """Return `state` without the records of the rows in `removed_mask`, or with their targets."""
    row_numbers = state.row_numbers[removed_mask]
    calibration = _update_records(
        state.calibration, lambda records: records[~np.isin(records[:, ROW_NUMBER], row_numbers)]
    )
    if (records := calibration.get(REGRESSION_RECORDS_KEY)) is not None:
        # A prediction from one neighbour, or from an exact match, is that neighbour's target.
        erased_targets = np.setdiff1d(state.targets[removed_mask], state.targets[~removed_mask])
        predictions = records[:, PREDICTED_VALUE]
        tolerances = _RELATIVE_TOLERANCE * np.abs(predictions)
        starts = erased_targets.searchsorted(predictions - tolerances)
        stops = erased_targets.searchsorted(predictions + tolerances, "right")
        calibration[REGRESSION_RECORDS_KEY] = records[starts == stops]
    return replace(state, calibration=calibration)


def _update_records(
    calibration: Mapping[str, FloatArray], update: Callable[[FloatArray], FloatArray]
) -> dict[str, FloatArray]:
    """Apply `update` to the records, unless the model has none."""
    keys = RECORDS_KEY, REGRESSION_RECORDS_KEY
    return {name: update(array) if name in keys else array for name, array in calibration.items()}


def measure_unknown_texts(
    state: ModelState, values: FloatArray, group_ids: IntArray
) -> dict[str, FloatArray]:
    """Return the calibration array of unknown texts, if any, from the held-out rows `values`."""
    bounds = [
        _compute_unknown_text_bounds(values[:, column_index + feature.width - 1], group_ids)
        for column_index, feature in index_by_column(state.definition.features, TextFeature).items()
    ]
    return {UNKNOWN_TEXTS_KEY: np.array(bounds)} if bounds else {}


def _compute_unknown_text_bounds(fractions: FloatArray, group_ids: IntArray) -> UnknownTextBounds:
    """Return bounds that few of the held-out texts, with these unknown `fractions`, exceed.

    A text on a new topic shares many n-grams with the old ones, so a fixed limit would miss it.
    """
    is_present = ~np.isnan(fractions)
    if not is_present.any():
        return UnknownTextBounds()
    fractions = fractions[is_present]
    limit = float(np.clip(2 * np.quantile(fractions, 0.9), *_UNKNOWN_FRACTION_LIMITS))
    _, max_rate = compute_wilson_interval(
        float(np.mean(fractions > limit)), compute_effective_sample_size(group_ids[is_present])
    )
    return UnknownTextBounds(limit, max_rate)
