"""Detection of a time column: a date column along which the prediction error increases."""

import numpy as np

from knnserve.errors import format_option, format_value
from knnserve.utils.arrays import FloatArray
from knnserve_training.columns.datetime_columns import RECENCY_COMPONENT, SECONDS_PER_YEAR
from knnserve_training.columns.name_heuristics import is_age_name, is_birth_date_name
from knnserve_training.data.dataset import Dataset
from knnserve_training.temporal.surrogate_forest import SurrogateFold, SurrogateForest

#: An increase in the mean error is significant if it exceeds both of these thresholds.
_MIN_ERROR_RATIO = 1.1
_MIN_STANDARD_ERRORS = 3.0


def find_time_column(
    dataset: Dataset, surrogate: SurrogateForest, date_seconds: dict[str, FloatArray]
) -> tuple[str, str] | None:
    """Return the date column along which errors increase most, and a note for the model card.

    Return None if no column of `date_seconds` shows a significant increase or target drift.
    """
    candidates = [
        name
        for name in date_seconds
        if name in dataset.date_columns and not _is_birth_date(dataset, name)
    ]
    if not candidates or not (shuffled_folds := surrogate.build_random_folds()):
        return None
    baseline_errors = surrogate.compute_errors(shuffled_folds)
    error_ratios: dict[str, float] = {}
    for name in candidates:
        folds = surrogate.build_time_series_folds(date_seconds[name])
        period_errors = [surrogate.compute_errors([fold]) for fold in folds]
        if not period_errors:
            continue
        # The last period is also tested alone, because a distribution shift may be recent.
        for errors in (np.concatenate(period_errors), period_errors[-1]):
            if _is_significantly_larger(errors, baseline_errors):
                ratio = errors.mean() / max(baseline_errors.mean(), 1e-12)
                error_ratios[name] = max(error_ratios.get(name, 0), ratio)
    if not error_ratios:
        return _find_drift_column(surrogate, candidates, shuffled_folds, baseline_errors)
    name = max(error_ratios, key=error_ratios.__getitem__)
    factor = "at least 10" if error_ratios[name] >= 10 else f"{error_ratios[name]:.1f}"
    return name, (
        f"The prediction error increases with {format_value(name)}: on the reference rows, the "
        f"error of a time series split was {factor} times that of a random split. This column is "
        f"used as the time column; {format_option('no_time', True)} selects a random split."
    )


def _find_drift_column(
    surrogate: SurrogateForest,
    candidates: list[str],
    folds: list[SurrogateFold],
    baseline_errors: FloatArray,
) -> tuple[str, str] | None:
    """Return the first candidate whose recency reduces the error on random `folds`, and a note.

    This leakage inflates the score of a nearest-neighbour model more than that of the surrogate
    forest, so the forest's errors on later rows may not reveal it.
    """
    for name in candidates:
        increase = surrogate.compute_errors(folds, ((name, RECENCY_COMPONENT),)) - baseline_errors
        noise_margin = _MIN_STANDARD_ERRORS * increase.std() / len(increase) ** 0.5
        if increase.mean() > max(noise_margin, (_MIN_ERROR_RATIO - 1) * baseline_errors.mean()):
            return name, (
                f"The target drifts with {format_value(name)}: on the reference rows, the error "
                "increased significantly without its recency, so a random split would be "
                f"optimistic. This column is used as the time column; "
                f"{format_option('no_time', True)} selects a random split."
            )
    return None


def _is_significantly_larger(errors: FloatArray, baseline_errors: FloatArray) -> bool:
    # Both samples use the larger variance, which a small sample of skewed errors underestimates.
    variance = max(errors.var(), baseline_errors.var())
    standard_error = np.sqrt(variance * (1 / len(errors) + 1 / len(baseline_errors)))
    increase = errors.mean() - baseline_errors.mean()
    return bool(
        increase > _MIN_STANDARD_ERRORS * standard_error
        and errors.mean() > _MIN_ERROR_RATIO * baseline_errors.mean()
    )


def _is_birth_date(dataset: Dataset, name: str) -> bool:
    """Return whether column `name` gives the age of a row's subject, rather than an event time.

    Young subjects may be hard to predict from old ones, but new rows will include all ages.
    """
    seconds = dataset.date_columns[name][1]
    has_date = np.isfinite(seconds)
    if is_birth_date_name(name):
        return True
    if np.ptp(seconds[has_date]) < 10 * SECONDS_PER_YEAR:
        return False
    for feature_name, column in zip(dataset.feature_names, dataset.values.T, strict=True):
        has_both = has_date & ~np.isnan(column)
        if not (is_age_name(feature_name) and has_both.any()):
            continue
        dates, ages = seconds[has_both], column[has_both]
        if np.ptp(ages) and np.ptp(dates) and np.corrcoef(dates, ages)[0, 1] < -0.8:
            return True
    for _, other_seconds in dataset.date_columns.values():
        has_both = has_date & np.isfinite(other_seconds)
        if (
            has_both.any()
            and np.median(other_seconds[has_both] - seconds[has_both]) > 10 * SECONDS_PER_YEAR
        ):
            return True
    # Event times stay dense up to the export date, whereas the latest birth dates are sparse.
    first, last = seconds[has_date].min(), seconds[has_date].max()
    return bool(np.mean(seconds[has_date] > last - (last - first) / 10) < 0.025)
