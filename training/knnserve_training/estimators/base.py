"""The implementation that `KNNClassifier` and `KNNRegressor` share."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from knnserve.errors import KnnserveError, SampleError
from knnserve.inference.predictor import Predictor
from knnserve.inference.voting import MAJORITY_THRESHOLD
from knnserve.schema.target import Task
from knnserve.schema.validation_policy import TOLERANCES
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve.validation.python_input import list_small_frame_samples
from knnserve_training.building.limits import build_features
from knnserve_training.building.model_state import build_model_state
from knnserve_training.columns import ColumnOptions
from knnserve_training.data.dataset import Dataset, TrainingSet
from knnserve_training.data.numeric_checks import check_magnitudes
from knnserve_training.data.sparse_columns import ProjectedFeature, SparseColumn
from knnserve_training.data.splits import group_dataset_rows
from knnserve_training.estimators import input_validation, sparse_input
from knnserve_training.reference_set import ReferenceSet
from knnserve_training.selection.hyperparameter_search import select_hyperparameters
from knnserve_training.settings import TrainingSettings, to_unique_tuple
from knnserve_training.trainer import build_trained_model, select_and_evaluate

_REPEATED_SEARCH_NOTE = (
    "The estimator's embedding was learned from every row, so the metrics come from repeating the "
    "search without the test rows."
)
#: The estimators' names for options of `train`.
_PARAMETER_NAMES = {"k": "n_neighbors", "seed": "random_state"}


class BaseKNN(BaseEstimator):  # type: ignore[misc]
    """An estimator that selects and fits a knnserve model for the task `_task`."""

    _task: ClassVar[Task]

    def __init__(
        self,
        n_neighbors: int | Sequence[int] | None = None,
        *,
        weights: str | Sequence[str] | None = None,
        space: str | Sequence[str] | None = None,
        search: str = "thorough",
        categorical_features: Sequence[str | int] | None = None,
        text_features: Sequence[str | int] | None = None,
        vector_features: Sequence[str | int] | None = None,
        text_encoder: str | os.PathLike[str] | None = None,
        random_state: Any = 42,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.space = space
        self.search = search
        self.categorical_features = categorical_features
        self.text_features = text_features
        self.vector_features = vector_features
        self.text_encoder = text_encoder
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Select the embedding, K and weights by validation on `X` and `y`, and fit the model.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            The training samples, which may have missing values. Every column is a feature. A list
            or Series of strings is one text feature, and a list of dicts is read as a DataFrame.
        y : array-like of shape (n_samples,)
            The class labels or regression targets.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        ValueError
            If `X`, `y` or a list of features is invalid.
        KnnserveError
            If another parameter of the estimator is invalid.
        """
        self.__dict__.pop("_predictor", None)  # If this fit fails, the estimator is not fitted.
        X = input_validation.convert_records(input_validation.to_pandas_input(X))
        dataset = self._build_dataset(X, input_validation.to_pandas_input(y))
        check_magnitudes(dataset)
        self._settings = settings = self._build_settings(dataset)
        training_set = TrainingSet.from_dataset(dataset, group_dataset_rows(dataset).groups)
        all_indices = np.arange(len(training_set))
        reference_set = ReferenceSet.from_dataset(dataset, training_set, all_indices, settings.seed)
        selection = select_hyperparameters(reference_set.training_set, settings)
        is_test_row = np.zeros(len(training_set), bool)
        features, _ = build_features(dataset, training_set, is_test_row, settings)
        components, _ = reference_set.calibrate_selection(selection)
        state = build_model_state(dataset, all_indices, features, components, TOLERANCES)
        # Sharing the state's array saves memory, but a wide feature's codes must be retained.
        values = dataset.values if dataset.wide_columns else state.reference_values
        self._dataset = replace(dataset, values=values)
        self._predictor = Predictor(state)
        self._selection = replace(selection, fold_embeddings=())
        self.space_, self.n_neighbors_, self.weights_ = selection.best_candidate
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_predictor")

    def _build_settings(self, dataset: Dataset) -> TrainingSettings:
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        try:
            return TrainingSettings(
                search=self.search,
                k=to_unique_tuple(self.n_neighbors),
                weights=to_unique_tuple(self.weights),
                space=to_unique_tuple(self.space),
                # scikit-learn requires `predict` to return the most probable class.
                threshold=MAJORITY_THRESHOLD if len(dataset.classes) == 2 else None,
                seed=int(seed),
            )
        except KnnserveError as error:
            option, separator, reason = str(error).partition(":")
            raise KnnserveError(_PARAMETER_NAMES.get(option, option) + separator + reason) from None

    def _build_dataset(self, X: Any, y: Any) -> Dataset:
        """Validate `X` and `y`, and record how `_encode_samples` must read later samples."""
        is_text = input_validation.is_text_sequence(X)
        samples = X = pd.DataFrame({"x0": list(X)}) if is_text else X
        declared_features = self.categorical_features, self.text_features, self.vector_features
        self._is_all_numeric = input_validation.is_all_numeric(X) and all(
            features is None for features in declared_features
        )
        is_wide = self._is_all_numeric and sparse_input.is_wide_sparse(X)
        if is_wide:
            samples = sparse_input.to_csr_array(X)
        elif self._is_all_numeric or issparse(X):
            samples = input_validation.to_float_array(X)
        validate_data(self, X.to_numpy() if is_text else X, y, skip_check_array=True)
        targets = self._validate_targets(samples, y)
        build_dataset = partial(
            input_validation.build_dataset_from_xy,
            y=targets,
            task=self._task,
            target_name=input_validation.get_target_name(y),
        )
        if is_wide:
            column, codes = SparseColumn.from_matrix("X", samples)
            dataset = build_dataset(
                codes[:, None], feature_names=[column.name], column_options=ColumnOptions()
            )
            return replace(dataset, wide_columns={column.name: column})
        self._feature_names = input_validation.get_feature_names(X, self.n_features_in_)
        column_options = self._build_column_options(is_text=is_text)
        return build_dataset(
            samples, feature_names=self._feature_names, column_options=column_options
        )

    def _validate_targets(self, X: Any, y: Any) -> NDArray[Any]:
        """Return `y` as a 1-D array, and set `classes_` for a classifier."""
        dtype = None if self._task == "classification" else np.float64
        y = check_array(
            column_or_1d(input_validation.to_target_array(y), warn=True),
            ensure_2d=False,
            dtype=dtype,
            ensure_min_samples=2,
            input_name="y",
        )
        check_consistent_length(X, y)
        if self._task == "classification":
            check_classification_targets(y)
            self.classes_ = np.unique(y)
        return np.asarray(y)

    def _build_column_options(self, *, is_text: bool) -> ColumnOptions:
        return ColumnOptions(
            categorical=self._resolve_names("categorical_features"),
            text=self._feature_names if is_text else self._resolve_names("text_features"),
            vector=self._resolve_names("vector_features"),
            text_encoder=None if self.text_encoder is None else os.fspath(self.text_encoder),
        )

    def _resolve_names(self, parameter: str) -> tuple[str, ...]:
        """Return the names of the columns that the estimator's `parameter` lists or masks."""
        value = getattr(self, parameter)
        if np.asarray(value).dtype == bool:
            if np.shape(value) != (self.n_features_in_,):
                raise ValueError(
                    f"{parameter}: expected a mask of shape ({self.n_features_in_},), "
                    f"found shape {np.shape(value)}."
                )
            value = np.flatnonzero(value)
        names_by_index = dict(enumerate(self._feature_names))
        names = [names_by_index.get(key, key) for key in to_unique_tuple(value)]
        if unknown_names := [name for name in names if name not in self._feature_names]:
            raise ValueError(
                f"{parameter}: expected column names of X, or column indices from 0, "
                f"found {unknown_names[0]!r}."
            )
        return tuple(names)

    def _encode_samples(self, X: Any) -> FloatArray:
        """Validate `X`, and return its encoded values, of shape (samples, features)."""
        check_is_fitted(self)
        X = input_validation.to_pandas_input(X)
        X = input_validation.convert_records(X, getattr(self, "feature_names_in_", ()))
        if not self._is_all_numeric and input_validation.is_text_sequence(X):
            X = pd.DataFrame(list(X))
        feature = self._predictor.schema.features[0]
        if isinstance(feature, ProjectedFeature):
            matrix = sparse_input.to_csr_array(X)
            validate_data(self, X, reset=False, skip_check_array=True)
            return feature.project_rows(matrix)
        samples = input_validation.to_float_array(X) if self._is_all_numeric or issparse(X) else X
        validate_data(self, X, reset=False, skip_check_array=True)
        if self._is_all_numeric:
            return samples
        frame = input_validation.to_named_frame(samples, self._feature_names)
        # The table decoder takes ten times as long for one row, but it accepts more.
        if rows := list_small_frame_samples(self._predictor.schema, frame):
            with suppress(SampleError):
                return self._predictor.sample_validator.decode_mappings(rows)
        return input_validation.decode_samples(self._predictor.schema, frame)

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the most probable class, or the regression target, of each sample.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            The samples, with the same columns as in `fit`.

        Returns
        -------
        numpy.ndarray of shape (n_samples,)
            Entries of `classes_`, or regression values.
        """
        values = self._encode_samples(X)
        predictions = self._predictor.predict_batch(values).predictions
        return self.classes_[predictions] if self._task == "classification" else predictions

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[FloatArray, IntArray] | IntArray:
        """Find the nearest training samples of each sample.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features), optional
            The samples, with the same columns as in `fit`. By default they are the training
            samples, and a sample is then not its own neighbour.
        n_neighbors : int, optional
            The number of neighbours to return. By default, `n_neighbors_`.
        return_distance : bool, default=True
            Whether to return the distances as well as the indices.

        Returns
        -------
        distances : numpy.ndarray of shape (n_samples, n_neighbors)
            The Euclidean distances in the embedding, in ascending order, if `return_distance`.
        indices : numpy.ndarray of shape (n_samples, n_neighbors)
            The indices of the neighbours among the samples passed to `fit`.

        Raises
        ------
        ValueError
            If `n_neighbors` is not an integer between 1 and the number of possible neighbours.
        """
        check_is_fitted(self)
        predictor = self._predictor
        max_count = predictor.row_count - (X is None)
        count = min(self.n_neighbors_, max_count) if n_neighbors is None else n_neighbors
        if not isinstance(count, Integral) or not 1 <= count <= max_count:
            raise ValueError(f"expected n_neighbors from 1 to {max_count}, found {count!r}")
        values = predictor.state.reference_values if X is None else self._encode_samples(X)
        batch = predictor.predict_batch(values, neighbor_count=int(count) + (X is None))
        distances, indices = batch.distances, batch.neighbors
        if X is None:
            is_other = indices != np.arange(len(indices))[:, None]
            # A sample with more duplicates than `count` may be absent from its own neighbours.
            is_other[is_other.all(axis=1), -1] = False
            distances, indices = (a[is_other].reshape(-1, count) for a in (distances, indices))
        return (distances, indices) if return_distance else indices

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file with the estimator's predictions and the default input validation.

        To get metrics for the model card, this repeats the search with a test set held out.

        Parameters
        ----------
        path : str or path-like
            The output file. An existing file is replaced atomically.

        Raises
        ------
        TableError
            If the training data is too small to hold out a test set.
        TooLargeError
            If `X` was a sparse matrix of more than 4,096 columns or 100 million cells.
        """
        check_is_fitted(self)
        state = self._predictor.state
        for column in self._dataset.wide_columns.values():
            if isinstance(column, SparseColumn):
                state = sparse_input.convert_to_vector_model(state, column.matrix)
        state = replace(state, definition=replace(state.definition, validation_policy=None))
        dataset = replace(self._dataset, notes=[*self._dataset.notes, _REPEATED_SEARCH_NOTE])
        _, run, _ = select_and_evaluate(dataset, replace(self._settings, all_rows=False))
        build_trained_model(state, replace(run, selection=self._selection)).save(path)
