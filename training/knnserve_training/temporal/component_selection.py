"""Selection of predictive date components, and their addition to a dataset's features."""

from dataclasses import replace

import numpy as np
import pandas as pd

from knnserve.utils.arrays import FloatArray
from knnserve_training.columns.datetime_columns import (
    DAY_OF_YEAR_COMPONENT,
    RECENCY_COMPONENT,
    SECONDS_PER_DAY,
    SECONDS_PER_YEAR,
)
from knnserve_training.data.dataset import Dataset
from knnserve_training.temporal.date_components import DAY_OF_YEAR_ORIGIN
from knnserve_training.temporal.surrogate_forest import (
    DateComponent,
    SurrogateFold,
    SurrogateForest,
)

#: A component is selected if its removal increases the mean error by more than both thresholds.
_MIN_RELATIVE_INCREASE = 0.005
_MIN_STANDARD_ERRORS = 2.0
#: Of two redundant components, the one that is listed first is eliminated.
_ELIMINATION_ORDER = ("recency", "season", "hour", "weekday")
#: Time series folds can evaluate the season if a larger fraction of rows follows the first year.
_MIN_FRACTION_AFTER_FIRST_YEAR = 0.15
_MIN_HOLIDAY_SPAN_DAYS = 900
#: The pseudo-count that shrinks the mean residual of a day of the year towards 0.
_SHRINKAGE = 1


def select_date_components(
    surrogate: SurrogateForest, folds: list[SurrogateFold], time_name: str | None
) -> list[DateComponent]:
    """Return the date components that reduce the error of `surrogate` on `folds`.

    `folds` must be time series folds if `time_name`, the name of the time column, is not None.
    """
    dropped = _eliminate_components(surrogate, folds)
    if (
        time_name
        and (time_name, "season") in dropped
        and _has_first_year_seasonality(surrogate, dropped, time_name)
    ):
        dropped = tuple(component for component in dropped if component != (time_name, "season"))
    selected = [
        component for component in surrogate.component_column_indices if component not in dropped
    ]
    return selected + [
        (name, DAY_OF_YEAR_COMPONENT)
        for name in surrogate.date_seconds
        if _has_holiday_effect(surrogate, dropped, name)
    ]


def _eliminate_components(
    surrogate: SurrogateForest, folds: list[SurrogateFold]
) -> tuple[DateComponent, ...]:
    """Return the components that backward elimination removes."""
    candidates: list[tuple[DateComponent, ...]] = []
    if len(surrogate.date_seconds) > 2:
        # Most of many date columns are uninformative, and one evaluation each can eliminate them.
        for name in surrogate.date_seconds:
            candidates.append(
                tuple(key for key in surrogate.component_column_indices if key[0] == name)
            )
    ordered = sorted(
        surrogate.component_column_indices, key=lambda key: _ELIMINATION_ORDER.index(key[1])
    )
    candidates += [(component,) for component in ordered]

    errors = surrogate.compute_errors(folds)
    dropped: tuple[DateComponent, ...] = ()
    for components in candidates:
        if components[0] not in dropped:
            ablation_errors = surrogate.compute_errors(folds, dropped + components)
            if not _is_significant_increase(ablation_errors - errors, errors):
                errors = ablation_errors
                dropped += components
    return dropped


def _has_first_year_seasonality(
    surrogate: SurrogateForest, dropped: tuple[DateComponent, ...], name: str
) -> bool:
    """Return whether time column `name` spans about one year and shows a seasonal effect.

    Time series folds cannot evaluate a season before it recurs. Instead, this tests whether an
    annual sinusoid explains the residuals on random folds better than a linear trend alone.
    """
    seconds = surrogate.date_seconds[name]
    if np.mean(seconds > np.nanmin(seconds) + SECONDS_PER_YEAR) > _MIN_FRACTION_AFTER_FIRST_YEAR:
        return False
    dated_indices = np.flatnonzero(~np.isnan(seconds))
    folds = [
        (np.intersect1d(train_indices, dated_indices), np.intersect1d(test_indices, dated_indices))
        for train_indices, test_indices in surrogate.build_random_folds()
    ]
    folds = [fold for fold in folds if all(map(len, fold))]
    if not folds:
        return False
    residuals = surrogate.compute_residuals(folds, (*dropped, (name, RECENCY_COMPONENT)))
    held_out_indices = np.concatenate([test_indices for _, test_indices in folds])
    years = (seconds[held_out_indices] - seconds[dated_indices].mean()) / SECONDS_PER_YEAR
    phases = 2 * np.pi * years
    trend_errors = _compute_ols_errors([years], residuals)
    seasonal_errors = _compute_ols_errors([years, np.cos(phases), np.sin(phases)], residuals)
    return _is_significant_increase(trend_errors - seasonal_errors, trend_errors)


def _compute_ols_errors(regressors: list[FloatArray], residuals: FloatArray) -> FloatArray:
    """Return each row's squared error after a least-squares fit of `residuals` on `regressors`."""
    design = np.column_stack([np.ones(len(residuals)), *regressors])
    coefficients = np.linalg.lstsq(design, residuals, None)[0]
    return np.asarray(((residuals - design @ coefficients) ** 2).sum(axis=1))


def _has_holiday_effect(
    surrogate: SurrogateForest, dropped: tuple[DateComponent, ...], name: str
) -> bool:
    """Return whether the residuals on a day of the year predict those in other years."""
    days = np.floor(surrogate.date_seconds[name] / SECONDS_PER_DAY)
    span_days = np.fmax.reduce(days) - np.fmin.reduce(days)
    has_weekday = (name, "weekday") in surrogate.component_column_indices
    if not (has_weekday and span_days >= _MIN_HOLIDAY_SPAN_DAYS):
        return False
    years, days_of_year = np.divmod(days - DAY_OF_YEAR_ORIGIN, 365.25)
    fold_ids = years % 3
    folds = [(np.flatnonzero(fold_ids != i), np.flatnonzero(fold_ids == i)) for i in range(3)]
    folds = [fold for fold in folds if all(map(len, fold))]
    if not folds:
        return False
    held_out_indices = np.concatenate([test_indices for _, test_indices in folds])
    # The season is excluded, because the forest would use it to fit part of each holiday effect.
    residuals = pd.DataFrame(surrogate.compute_residuals(folds, (*dropped, (name, "season"))))
    years = years[held_out_indices]
    days_of_year = np.floor(days_of_year[held_out_indices])
    residuals -= residuals.groupby([years, days_of_year // 14]).transform("median")

    all_years = residuals.groupby(days_of_year)
    same_year = residuals.groupby([days_of_year, years])
    shrunk_counts = all_years.transform("count") - same_year.transform("count") + _SHRINKAGE
    effects = (all_years.transform("sum") - same_year.transform("sum")) / shrunk_counts
    # Most days are not holidays, so an effect within three standard errors is treated as noise.
    effects = effects.where(effects.abs() > 3 * residuals.std() / shrunk_counts**0.5, 0)
    errors = (residuals**2).sum(axis=1).to_numpy()
    adjusted_errors = ((residuals - effects) ** 2).sum(axis=1).to_numpy()
    return _is_significant_increase(errors - adjusted_errors, errors)


def _is_significant_increase(increase: FloatArray, errors: FloatArray) -> bool:
    """Return whether the per-row `increase` is significant and large relative to `errors`."""
    noise_margin = _MIN_STANDARD_ERRORS * increase.std() / len(increase) ** 0.5
    return bool(increase.mean() > max(noise_margin, _MIN_RELATIVE_INCREASE * errors.mean()))


def add_date_features(
    dataset: Dataset, date_seconds: dict[str, FloatArray], components: list[DateComponent]
) -> Dataset:
    """Return `dataset` with the date columns of `components` as features, in table order."""
    components_by_name: dict[str, tuple[str, ...]] = {}
    for name, component in components:
        components_by_name[name] = (*components_by_name.get(name, ()), component)
    # A date that is a required feature retains all its components if none was selected.
    dataset = replace(dataset, date_components=dataset.date_components | components_by_name)
    added_names = [name for name in components_by_name if name not in dataset.feature_names]
    if not added_names:
        return dataset
    features = sorted([*dataset.feature_names, *added_names], key=dataset.column_names.index)
    columns = dict(zip(dataset.feature_names, dataset.values.T, strict=True)) | date_seconds
    reasons = {
        name: reason for name, reason in dataset.ignored_columns.items() if name not in added_names
    }
    return replace(
        dataset,
        feature_names=features,
        values=np.column_stack([columns[name] for name in features]),
        ignored_columns=reasons,
    )
