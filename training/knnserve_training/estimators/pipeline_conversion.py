"""Conversion of a fitted scikit-learn Pipeline to a model with the same predictions."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import column_or_1d

from knnserve.errors import KnnserveError, TooLargeError, format_value
from knnserve.inference.predictor import Predictor
from knnserve.inference.state import ModelState
from knnserve.inference.voting import VoteConfig, Weighting
from knnserve.io.frames import collect_input, convert_to_frame_type, is_frame, is_pandas_frame
from knnserve.transforms.embedding import Embedding
from knnserve.utils.arrays import IntArray
from knnserve_training.card import TrainingRun
from knnserve_training.columns import ColumnOptions
from knnserve_training.columns.dataset_builder import MAX_FEATURES
from knnserve_training.data.dataset import Dataset
from knnserve_training.estimators import input_validation
from knnserve_training.estimators.pipeline_embedding import apply_steps, extract_embedding
from knnserve_training.estimators.pipeline_inspection import (
    NamedStep,
    PipelineStructure,
    inspect_pipeline,
    is_encoder,
    is_supervised,
)
from knnserve_training.estimators.pipeline_verification import (
    check_targets,
    compare_with_pipeline,
    make_data_error,
)
from knnserve_training.estimators.sparse_input import densify_matrix
from knnserve_training.selection.fixed_candidate import evaluate_fixed_candidate
from knnserve_training.settings import TrainingSettings
from knnserve_training.trainer import Trained, build_trained_model, select_and_evaluate

_LEAKAGE_NOTE = (
    "The preprocessing steps and K come from a pipeline that was fitted on every row. If they "
    "were tuned on these rows, the metrics are optimistically biased."
)
_REFIT_NOTE = (
    "The step {name} was fitted to the targets, so the metrics come from fitting it again without "
    "the test rows. Prediction sets, intervals and abstention are calibrated on rows that it has "
    "seen, and may be optimistic."
)
_NO_REFIT_NOTE = (
    "The step {name} was fitted to the targets, and cannot be fitted again without the test rows, "
    "so the metrics, prediction sets, intervals and abstention may be optimistic."
)


def from_pipeline(pipeline: Any, X: Any, y: Any, *, name: str = "pipeline") -> Trained:
    """Convert a fitted scikit-learn Pipeline to a model that can be saved and served.

    The model is verified to find neighbours at the same distances as the Pipeline. The metrics in
    its card come from a held-out part of `X`.

    Parameters
    ----------
    pipeline : estimator
        A fitted Pipeline, or a fitted search over one, such as GridSearchCV. It must end with a
        KNeighborsClassifier or KNeighborsRegressor with the Euclidean or cosine metric. The earlier
        steps may be linear scalers, Normalizer, SimpleImputer, OneHotEncoder, OrdinalEncoder,
        feature selectors and linear projections such as PCA, optionally nested in a Pipeline,
        ColumnTransformer or FeatureUnion.
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        The samples that `pipeline` was fitted on.
    y : array-like of shape (n_samples,) or (n_samples, 1)
        The targets that `pipeline` was fitted on.
    name : str, default="pipeline"
        The name of the model in the model card.

    Returns
    -------
    Trained
        The converted model, as `train` returns it.

    Raises
    ------
    KnnserveError
        If a step is unsupported or unfitted, or `pipeline` was not fitted on `X` and `y`.

    Warns
    -----
    UserWarning
        With the share of predictions that differ from the Pipeline's, if ties change any.

    Examples
    --------
    >>> import knnserve
    >>> from sklearn.datasets import load_wine
    >>> from sklearn.neighbors import KNeighborsClassifier
    >>> from sklearn.pipeline import make_pipeline
    >>> from sklearn.preprocessing import StandardScaler
    >>> X, y = load_wine(return_X_y=True)
    >>> pipeline = make_pipeline(StandardScaler(), KNeighborsClassifier(7)).fit(X, y)
    >>> trained = knnserve.from_pipeline(pipeline, X, y)
    >>> trained.card["selected"]["k"], trained.model.predict(X[:3]).tolist()
    (7, [0, 0, 0])
    """
    X, y = collect_input(X), input_validation.to_pandas_input(y)
    structure = inspect_pipeline(pipeline)
    frame = _build_frame(X, structure.feature_count)
    dataset = replace(_build_dataset(structure, frame, y), name=name)
    restore_type = partial(_restore_type, X)
    embedding = extract_embedding(structure, restore_type, frame, dataset)
    state, run = _evaluate_embedding(structure, embedding, dataset)
    changes = compare_with_pipeline(Predictor(state), structure, restore_type, frame, dataset)
    notes = [_LEAKAGE_NOTE]
    if supervised_names := [key for key, step in structure.leaves if is_supervised(step)]:
        row_indices = run.dataset.row_numbers[run.split.reference_indices]
        refitted = _refit_on_rows(structure, supervised_names[0], X, frame, y, row_indices)
        if refitted:
            embedding = extract_embedding(refitted, restore_type, frame, dataset)
            _, refitted_run = _evaluate_embedding(refitted, embedding, dataset)
            run = replace(refitted_run, selection=run.selection)
        note = _REFIT_NOTE if refitted else _NO_REFIT_NOTE
        notes.append(note.format(name=format_value(supervised_names[0])))
    if changes.seen_fraction or changes.unseen_fraction:
        notes.append(changes.format_note())
        warnings.warn(notes[-1], stacklevel=2)
    run = replace(run, dataset=replace(run.dataset, notes=[*run.dataset.notes, *notes]))
    return build_trained_model(state, run)


def _build_frame(X: Any, feature_count: int) -> pd.DataFrame:
    """Return `X` as a pandas DataFrame whose columns have the names of the model's features."""
    if issparse(X) and feature_count > MAX_FEATURES:
        raise TooLargeError(
            f"X: expected at most {MAX_FEATURES:,} columns in a sparse matrix, found "
            f"{feature_count:,}. Include the encoder in the pipeline, and pass its input."
        )
    samples = densify_matrix(X) if issparse(X) else input_validation.to_pandas_input(X)
    if np.shape(samples)[1:] != (feature_count,):
        raise make_data_error(f"X of shape {np.shape(samples)} instead of {feature_count} columns")
    names = input_validation.get_feature_names(samples, feature_count)
    return input_validation.to_named_frame(samples, names)


def _build_dataset(structure: PipelineStructure, frame: pd.DataFrame, y: Any) -> Dataset:
    """Return the dataset of the columns that the Pipeline reads, after checking `y`."""
    if np.shape(y)[1:] not in ((), (1,)):
        raise KnnserveError(f"expected a pipeline with one target, found y of shape {np.shape(y)}.")
    if len(y) != len(frame):
        raise make_data_error(f"{len(frame):,} rows in X and {len(y):,} in y")
    names = list(frame.columns)
    used_names = [names[index] for index in structure.used_column_indices]
    dataset = input_validation.build_dataset_from_xy(
        frame[used_names],
        column_or_1d(y),
        "classification" if is_classifier(structure.knn_estimator) else "regression",
        feature_names=used_names,
        column_options=ColumnOptions(
            categorical=tuple(names[index] for index in structure.categorical_column_indices)
        ),
        target_name=input_validation.get_target_name(y),
    )
    check_targets(structure.knn_estimator, column_or_1d(y))
    unused_columns = {name: "not used by the pipeline" for name in names if name not in used_names}
    return replace(
        dataset,
        ignored_columns=dataset.ignored_columns | unused_columns,
        column_names=[*names, dataset.target_name],
    )


def _restore_type(X: Any, rows: pd.DataFrame) -> Any:
    """Convert `rows` to the type of `X`, which determines how the Pipeline reads them."""
    if is_pandas_frame(X):
        return rows.set_axis(X.columns, axis=1)
    if issparse(X):
        return type(X)(rows.to_numpy())
    return convert_to_frame_type(rows, X) if is_frame(X) else rows.to_numpy()


def _evaluate_embedding(
    structure: PipelineStructure, embedding: Embedding, dataset: Dataset
) -> tuple[ModelState, TrainingRun]:
    weights: Weighting = structure.knn_estimator.weights or "uniform"
    if weights == "distance" and structure.is_cosine:
        weights = "squared_distance"
    vote_config = VoteConfig(int(structure.knn_estimator.n_neighbors), weights)
    selector = partial(evaluate_fixed_candidate, embedding=embedding, vote_config=vote_config)
    return select_and_evaluate(dataset, TrainingSettings(), selector=selector)[:2]


def _refit_on_rows(
    structure: PipelineStructure,
    leaf_name: str,
    X: Any,
    frame: pd.DataFrame,
    y: Any,
    row_indices: IntArray,
) -> PipelineStructure | None:
    """Return `structure` refitted on `row_indices`, or None if it no longer fits the features.

    A selector may be prefitted, or may select other columns for a later step to encode or to read.
    """
    samples, targets = _restore_type(X, frame.iloc[row_indices]), column_or_1d(y)[row_indices]
    try:
        refitted = _refit_steps(structure, leaf_name, samples, targets)
        apply_steps(refitted.transformers, _restore_type(X, frame))
    except ValueError:
        return None
    is_compatible = {*refitted.categorical_column_indices} <= {
        *structure.categorical_column_indices
    }
    return refitted if is_compatible else None


def _refit_steps(structure: PipelineStructure, leaf_name: str, X: Any, y: Any) -> PipelineStructure:
    """Return `structure` with the step that contains `leaf_name`, and all later ones, refitted."""
    transformers, needs_refit = [], False
    with warnings.catch_warnings(action="ignore"):
        for name, step in structure.transformers:
            needs_refit = needs_refit or f"{leaf_name}__".startswith(f"{name}__")
            # A nested encoder must still know the categories that only the test rows have.
            categories = {
                f"{key.removeprefix(f'{name}__')}__categories": leaf.categories_
                for key, leaf in structure.leaves
                if is_encoder(leaf) and key.startswith(f"{name}__")
            }
            fitted = clone(step).set_params(**categories).fit(X, y) if needs_refit else step
            transformers.append(NamedStep(name, fitted))
            X = fitted.transform(X)
    return inspect_pipeline(Pipeline([*transformers, ("knn", structure.knn_estimator)]))
