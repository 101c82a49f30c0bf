"""A small surrogate forest that quickly estimates how date components affect prediction error."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from knnserve.transforms.embedding import Embedding
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.columns.datetime_columns import RECENCY_COMPONENT, find_candidate_components
from knnserve_training.data.dataset import Dataset
from knnserve_training.data.extreme_values import clip_extreme_values
from knnserve_training.data.splits import sample_indices
from knnserve_training.temporal.date_components import build_date_transform

#: With fewer rows, no difference in error would be significant.
MIN_SURROGATE_ROWS = 40
_MAX_ROWS = 4000
_MAX_FEATURES = 24
_MAX_CLASSES = 8
_TREE_COUNT = 24
_PERIOD_QUANTILES = (0.55, 0.7, 0.85, 1.0)
_FOLD_COUNT = 5
#: Only as many random folds are evaluated as are needed to hold out this many rows.
_SUFFICIENT_HELD_OUT_ROWS = 1500
#: Features with more categories are target encoded, because trees need many splits for them.
_MAX_ORDINAL_CATEGORIES = 8
#: The pseudo-count that shrinks a category's mean target towards the global mean.
_TARGET_ENCODING_SMOOTHING = 3

#: The training indices and the test indices, both into the surrogate's sample.
SurrogateFold = tuple[IntArray, IntArray]
#: The name of a date column and the name of one of its components.
DateComponent = tuple[str, str]


@dataclass(frozen=True)
class SurrogateForest:
    """A sample of a dataset, encoded for ablation experiments with an extra-trees regressor."""

    #: The indices of the sampled rows in the dataset.
    row_indices: IntArray
    #: Shape (rows, columns): the features that are not dates, then the date components.
    feature_matrix: FloatArray
    #: Shape (rows, 1) in regression; otherwise one indicator column for each frequent class.
    target_matrix: FloatArray
    groups: IntArray
    #: The columns of `feature_matrix` that encode each date component.
    component_column_indices: dict[DateComponent, list[int]]
    #: The sampled values of each date column, by name.
    date_seconds: dict[str, FloatArray]
    #: The columns of `feature_matrix` that are target encoded in each fold.
    target_encoded_indices: list[int]

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        indices: IntArray,
        groups: IntArray,
        seconds_by_name: dict[str, FloatArray],
    ) -> "SurrogateForest":
        """Sample and encode the rows `indices`, with the date columns in `seconds_by_name`."""
        indices = indices[sample_indices(len(indices), _MAX_ROWS)]
        targets = _encode_targets(dataset.targets[indices], len(dataset.classes))
        non_date_indices = [
            index
            for index, name in enumerate(dataset.feature_names)
            if name not in seconds_by_name and name not in dataset.wide_columns
        ]
        category_counts = np.array(
            [
                len(dataset.categories.get(dataset.feature_names[index], ()))
                for index in non_date_indices
            ]
        )
        values = dataset.values[indices][:, non_date_indices]
        features = _scale_and_impute(clip_extreme_values(values, category_counts))
        selected_indices = _select_features(features, targets)
        encoded_indices = [
            index
            for index, count in enumerate(category_counts[selected_indices])
            if count > _MAX_ORDINAL_CATEGORIES
        ]

        blocks = [features[:, selected_indices]]
        column_count = len(selected_indices)
        component_columns = {}
        for name, seconds in seconds_by_name.items():
            column = seconds[indices, None]
            for component in (
                find_candidate_components(seconds)
                if name in dataset.date_columns
                else (RECENCY_COMPONENT,)
            ):
                block = Embedding((build_date_transform(column, {0: [component]}),)).transform(
                    column
                )
                end = column_count + block.shape[1]
                component_columns[name, component] = list(range(column_count, end))
                column_count = end
                blocks.append(_scale_and_impute(block))
        return cls(
            indices,
            np.hstack(blocks),
            targets,
            groups[indices],
            component_columns,
            {name: seconds[indices] for name, seconds in seconds_by_name.items()},
            encoded_indices,
        )

    def build_random_folds(self) -> list[SurrogateFold]:
        """Return random cross-validation folds that do not split any group."""
        codes = np.unique(self.groups, return_inverse=True)[1]
        fold_ids = np.random.default_rng(0).permutation(codes.max() + 1)[codes] % _FOLD_COUNT
        required_count = int(np.ceil(_FOLD_COUNT * _SUFFICIENT_HELD_OUT_ROWS / len(fold_ids)))
        folds = [
            (np.flatnonzero(fold_ids != fold_id), np.flatnonzero(fold_ids == fold_id))
            for fold_id in range(min(_FOLD_COUNT, required_count))
        ]
        return [fold for fold in folds if all(map(len, fold))]

    def build_time_series_folds(self, dataset_times: FloatArray) -> list[SurrogateFold]:
        """Return expanding-window folds. `dataset_times` has one value for each dataset row."""
        times = dataset_times[self.row_indices]
        boundaries = np.nanquantile(times, _PERIOD_QUANTILES, method="lower")
        folds = [
            (np.flatnonzero(times <= start), np.flatnonzero((times > start) & (times <= end)))
            for start, end in pairwise(boundaries)
        ]
        return [fold for fold in folds if all(map(len, fold))]

    def compute_errors(
        self, folds: list[SurrogateFold], excluded: tuple[DateComponent, ...] = ()
    ) -> FloatArray:
        """Return each held-out row's absolute error, or its Brier score in classification."""
        errors = np.abs(self.compute_residuals(folds, excluded))
        return np.asarray(errors[:, 0] if errors.shape[1] == 1 else (errors**2).sum(axis=1))

    def compute_residuals(
        self, folds: list[SurrogateFold], excluded: tuple[DateComponent, ...]
    ) -> FloatArray:
        """Return the residuals of forests fitted without the `excluded` components.

        The shape is (held-out rows, target columns), with rows in the order of `folds`.
        """
        excluded_indices = [
            index for component in excluded for index in self.component_column_indices[component]
        ]
        features = np.delete(self.feature_matrix, excluded_indices, axis=1)
        if not features.shape[1]:
            features = np.zeros((len(features), 1))
        residuals = []
        for train_indices, test_indices in folds:
            for index in self.target_encoded_indices:
                codes = self.feature_matrix[:, index]
                features[:, index] = _encode_categories(
                    codes, self.target_matrix[:, 0], train_indices
                )
            forest = _fit_forest(features[train_indices], self.target_matrix[train_indices])
            predictions = forest.predict(features[test_indices]).reshape(len(test_indices), -1)
            residuals.append(self.target_matrix[test_indices] - predictions)
        return np.concatenate(residuals)


def _encode_targets(targets: FloatArray, class_count: int) -> FloatArray:
    """Return standardized `targets`, or indicator columns for the most frequent classes."""
    if not class_count:
        return np.asarray((targets[:, None] - targets.mean()) / (targets.std() or 1.0))
    frequencies = np.bincount(targets.astype(np.int64), minlength=class_count)
    frequent_classes = np.argsort(-frequencies, kind="stable")[:_MAX_CLASSES]
    return np.asarray(targets[:, None] == frequent_classes, np.float64)


def _scale_and_impute(columns: FloatArray) -> FloatArray:
    """Scale `columns` to [0, 1], which is safe in float32, and set missing values to -0.2."""
    minima, maxima = np.fmin.reduce(columns, axis=0), np.fmax.reduce(columns, axis=0)
    scaled: FloatArray = (columns - minima) / np.where(maxima > minima, maxima - minima, 1)
    return np.nan_to_num(scaled, nan=-0.2)


def _encode_categories(
    codes: FloatArray, targets: FloatArray, train_indices: IntArray
) -> FloatArray:
    """Return the smoothed, centered target encoding of `codes`, fitted on `train_indices`."""
    categories = np.unique(codes, return_inverse=True)[1]
    centered_targets = targets[train_indices] - targets[train_indices].mean()
    sums = np.bincount(categories[train_indices], centered_targets, len(codes))
    counts = np.bincount(categories[train_indices], minlength=len(codes))
    return np.asarray((sums / (counts + _TARGET_ENCODING_SMOOTHING))[categories])


def _select_features(features: FloatArray, targets: FloatArray) -> IntArray:
    """Return the sorted indices of the `_MAX_FEATURES` most important columns of `features`."""
    if features.shape[1] <= _MAX_FEATURES:
        return np.arange(features.shape[1])
    indices = sample_indices(len(features), _MAX_ROWS // 2)
    with np.errstate(invalid="ignore", divide="ignore"):
        forest = _fit_forest(features[indices], targets[indices])
        importances = np.nan_to_num(forest.feature_importances_)
    return np.sort(np.argsort(-importances, kind="stable")[:_MAX_FEATURES])


def _fit_forest(features: FloatArray, targets: FloatArray) -> Any:
    max_features = min(50, features.shape[1], 2 + features.shape[1] // 2)
    forest = ExtraTreesRegressor(
        _TREE_COUNT, min_samples_split=7, max_features=max_features, random_state=0
    )
    return forest.fit(features, targets[:, 0] if targets.shape[1] == 1 else targets)
