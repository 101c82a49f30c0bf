"""Expansion of date features into numeric components: recency, season, weekday and others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from knnserve.transforms.date_kernel import (
    COMPONENT_CYCLE_COSINE,
    COMPONENT_CYCLE_INDEX,
    COMPONENT_PASSTHROUGH,
    COMPONENT_RECENCY,
)
from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import NO_UPPER_BOUND, DateComponents
from knnserve.utils.arrays import BoolArray, FloatArray
from knnserve_training.building.model_state import FittedComponents
from knnserve_training.columns.datetime_columns import (
    DAY_OF_YEAR_COMPONENT,
    RECENCY_COMPONENT,
    SECONDS_PER_DAY,
    SECONDS_PER_YEAR,
)
from knnserve_training.data.dataset import Dataset, TrainingSet
from knnserve_training.temporal.time_series_split import compute_recency_upper_bounds

#: The start of March 1972, in days since the epoch. With this origin and a period of 365.25 days,
#: a calendar date has the same day index in every year from 1901 to 2099.
DAY_OF_YEAR_ORIGIN = 790 - 0.875


class _Axis(NamedTuple):
    """The parameters of one output column of the date transform."""

    kind: int
    column_index: int = 0
    tick_seconds: float = 1.0
    period: float = 1.0  # in ticks
    origin: float = 0.0
    upper_bound: float = NO_UPPER_BOUND


def _build_cyclic_axes(tick_seconds: float, period_ticks: float) -> list[_Axis]:
    """Return a cosine and a sine column, so that the end of a cycle is adjacent to its start."""
    return [
        _Axis(COMPONENT_CYCLE_COSINE, 0, tick_seconds, period_ticks, origin)
        for origin in (0, period_ticks / 4)
    ]


_PERIODIC_AXES = {
    "season": _build_cyclic_axes(SECONDS_PER_DAY, SECONDS_PER_YEAR / SECONDS_PER_DAY),
    DAY_OF_YEAR_COMPONENT: [
        _Axis(COMPONENT_CYCLE_INDEX, 0, SECONDS_PER_DAY, 365.25, DAY_OF_YEAR_ORIGIN)
    ],
    "weekday": [_Axis(COMPONENT_CYCLE_INDEX, 0, SECONDS_PER_DAY, 7, 3.5)],
    "hour": _build_cyclic_axes(60, 1440),
}


def build_date_transform(
    values: FloatArray,
    components: Mapping[int, Sequence[str]],
    time_feature_index: int | None = None,
) -> DateComponents:
    """Return the transform that expands the date columns of `values`.

    `components` maps the index of each date column to the names of its components. Recency is
    clipped to the latest date in `values`, so that later dates are not outliers. A missing value
    in column `time_feature_index` is imputed with that latest date.
    """
    axes = []
    for index in range(values.shape[1]):
        if index not in components:
            axes.append(_Axis(COMPONENT_PASSTHROUGH, index))
        elif RECENCY_COMPONENT in components[index]:
            latest_seconds = float(compute_recency_upper_bounds(values[:, index]))
            axes.append(
                _Axis(
                    COMPONENT_RECENCY if index == time_feature_index else COMPONENT_PASSTHROUGH,
                    index,
                    upper_bound=latest_seconds,
                )
            )
    axes += sorted(
        axis._replace(column_index=index)
        for index, names in components.items()
        for name in names
        if name != RECENCY_COMPONENT
        for axis in _PERIODIC_AXES[name]
    )
    kinds, columns, ticks, periods, origins, bounds = map(np.array, zip(*axes, strict=True))
    return DateComponents(
        kinds, columns, ticks, periods, origins, bounds, np.array([values.shape[1]])
    )


@dataclass(frozen=True)
class DateExpander:
    """Replaces date features with their components, which metric learning takes as input."""

    #: None if the dataset has no date features.
    date_transform: DateComponents | None

    @classmethod
    def from_dataset(cls, dataset: Dataset, values: FloatArray) -> "DateExpander":
        """Fit the expander on `values`, the rows on which the embedding will be fitted."""
        if not dataset.date_components:
            return cls(None)
        components = {
            dataset.feature_names.index(name): component_names
            for name, component_names in dataset.date_components.items()
        }
        time = dataset.time_column
        time_index = None
        if (
            time
            and time.spec.name in dataset.date_components
            and not np.isnan(time.numeric_values).any()
        ):
            time_index = dataset.feature_names.index(time.spec.name)
        return cls(build_date_transform(values, components, time_index))

    def expand_dates(self, rows: TrainingSet) -> TrainingSet:
        """Return `rows` with each date feature replaced by its components."""
        if self.date_transform is None:
            return rows
        source_indices = self.date_transform.column_indices
        is_categorical = self.date_transform.component_types == COMPONENT_CYCLE_INDEX
        values = Embedding((self.date_transform,)).transform(rows.values)
        has_missing = np.where(
            is_categorical, np.isnan(values).any(axis=0), rows.has_missing_category[source_indices]
        )
        counts = np.where(
            is_categorical,
            np.ceil(self.date_transform.periods) + has_missing,
            rows.category_counts[source_indices],
        )
        return replace(
            rows,
            values=values,
            category_counts=counts.astype(np.int64),
            has_missing_category=has_missing,
            wide_columns={
                index: rows.wide_columns[source_index]
                for index, source_index in enumerate(source_indices.tolist())
                if source_index in rows.wide_columns
            },
        )

    def get_recency_mask(self, rows: TrainingSet) -> BoolArray:
        """Return a mask of the recency columns of the expanded `rows`."""
        if self.date_transform is None:
            return np.zeros(len(rows.category_counts), bool)
        return self.date_transform.upper_bounds < NO_UPPER_BOUND

    def prepend_date_transform(self, fitted: FittedComponents) -> FittedComponents:
        """Return `fitted` with the date transform as the first step of its embedding."""
        if self.date_transform is None:
            return fitted
        return replace(fitted, embedding=Embedding((self.date_transform, *fitted.embedding.steps)))
