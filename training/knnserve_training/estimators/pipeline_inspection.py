"""Inspection of a fitted Pipeline: its structure, and whether every step is supported."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import decomposition, preprocessing, random_projection
from sklearn.compose import ColumnTransformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.feature_selection import SelectorMixin, VarianceThreshold
from sklearn.impute import SimpleImputer
from sklearn.neighbors import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    NeighborhoodComponentsAnalysis,
)
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils.validation import check_is_fitted

from knnserve.errors import KnnserveError

_ENCODER_TYPES = preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder
_SCALER_TYPES = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.RobustScaler,
)
_SUPERVISED_PROJECTION_TYPES = LinearDiscriminantAnalysis, NeighborhoodComponentsAnalysis
_PROJECTION_TYPES = (
    *_SUPERVISED_PROJECTION_TYPES,
    decomposition.PCA,
    decomposition.IncrementalPCA,
    decomposition.TruncatedSVD,
    decomposition.FactorAnalysis,
    decomposition.FastICA,
    random_projection.GaussianRandomProjection,
    random_projection.SparseRandomProjection,
)

#: For each column that a step reads or writes, the indices of the columns of X that it depends on.
_Sources = list[frozenset[int]]


class NamedStep(NamedTuple):
    #: The path to the step, as in `Pipeline.get_params`.
    name: str
    step: Any


class PipelineStructure(NamedTuple):
    """The steps of a supported Pipeline, and the input columns that they use."""

    #: The steps before `knn_estimator`, with nested Pipelines flattened.
    transformers: list[NamedStep]
    knn_estimator: Any
    #: The innermost transformers, including those in a ColumnTransformer.
    leaves: list[NamedStep]
    feature_count: int
    #: The indices of the input columns that the steps read, and of those that they encode.
    used_column_indices: list[int]
    categorical_column_indices: list[int]

    @property
    def is_cosine(self) -> bool:
        return bool(self.knn_estimator.effective_metric_ == "cosine")


def inspect_pipeline(estimator: Any) -> PipelineStructure:
    """Return the structure of `estimator`, or raise KnnserveError naming an unsupported step."""
    steps = flatten_steps("", estimator) or [NamedStep("estimator", estimator)]
    *transformers, (knn_name, knn_estimator) = steps
    _check_knn_estimator(knn_name, knn_estimator)
    # A step without this attribute takes no table, and is rejected below.
    feature_count = getattr(steps[0].step, "n_features_in_", 1)
    tracer = _ColumnTracer()
    sources: _Sources = [frozenset([index]) for index in range(feature_count)]
    used_indices = set(range(feature_count))
    for step_index, (name, step) in enumerate(transformers):
        sources = tracer.trace_step(name, step, sources)
        if step_index == 0:
            used_indices = set(tracer.read_indices)
    tracer.check_imputers()
    return PipelineStructure(
        transformers,
        knn_estimator,
        tracer.leaves,
        feature_count,
        sorted(used_indices),
        sorted(tracer.encoded_indices),
    )


def flatten_steps(name: str, estimator: Any) -> list[NamedStep]:
    """Return the consecutive steps of `estimator`, omitting those that change nothing."""
    estimator = getattr(estimator, "best_estimator_", estimator)
    if not isinstance(estimator, Pipeline):
        return [] if _is_passthrough(estimator) else [NamedStep(name or "estimator", estimator)]
    prefix = f"{name}__" if name else ""
    return [leaf for key, step in estimator.steps for leaf in flatten_steps(prefix + key, step)]


def iterate_branches(name: str, step: Any) -> Iterator[tuple[str, list[NamedStep], Any]]:
    """Yield the key, steps and column selector of each branch of a union or ColumnTransformer."""
    is_union = isinstance(step, FeatureUnion)
    for key, child, *selector in step.transformer_list if is_union else step.transformers_:
        if child != "drop":
            yield key, flatten_steps(f"{name}__{key}", child), (selector or [slice(None)])[0]


def is_encoder(step: Any) -> bool:
    return type(step) in _ENCODER_TYPES


def is_normalizer(step: Any) -> bool:
    return type(step) is preprocessing.Normalizer and step.norm == "l2"


def is_supervised(step: Any) -> bool:
    """Return whether the innermost `step` was fitted to the targets."""
    is_selector = isinstance(step, SelectorMixin) and type(step) is not VarianceThreshold
    return is_selector or type(step) in _SUPERVISED_PROJECTION_TYPES


def _check_fitted(name: str, step: Any) -> None:
    try:
        # A selector with `prefit` has no fitted attribute itself.
        check_is_fitted(step.estimator if getattr(step, "prefit", False) else step)
    except NotFittedError:
        raise make_step_error(name, step, "be fitted first") from None


def _check_knn_estimator(name: str, estimator: Any) -> None:
    if type(estimator) not in (KNeighborsClassifier, KNeighborsRegressor):
        requirement = "end with KNeighborsClassifier or KNeighborsRegressor"
        raise make_step_error(name, estimator, requirement)
    _check_fitted(name, estimator)
    metric, parameters = estimator.effective_metric_, estimator.effective_metric_params_
    has_parameters = any(value is not None and key != "p" for key, value in parameters.items())
    if metric not in ("euclidean", "l2", "cosine") or has_parameters:
        requirement = f"use the cosine or the unweighted Euclidean metric, not {metric}"
        raise make_step_error(name, estimator, requirement)
    if estimator.weights not in (None, "uniform", "distance"):
        requirement = f'use the weights "uniform" or "distance", not {estimator.weights!r}'
        raise make_step_error(name, estimator, requirement)


@dataclass
class _ColumnTracer:
    """Follows the columns of X through the steps, and checks that each step is supported."""

    leaves: list[NamedStep] = field(default_factory=list)
    read_indices: set[int] = field(default_factory=set)
    encoded_indices: set[int] = field(default_factory=set)
    #: Each SimpleImputer that replaces a number, with the columns of X that it reads.
    _number_imputers: list[tuple[NamedStep, frozenset[int]]] = field(default_factory=list)

    def trace_step(self, name: str, step: Any, sources: _Sources) -> _Sources:
        """Return the sources of the output columns of `step`, given those of its input."""
        if isinstance(step, ColumnTransformer | FeatureUnion):
            _check_fitted(name, step)
            return self._trace_branches(name, step, sources)
        _check_transformer(name, step)
        _check_fitted(name, step)
        indices = frozenset[int]().union(*sources)
        self.leaves.append(NamedStep(name, step))
        self.read_indices |= indices
        if is_encoder(step):
            self.encoded_indices |= indices
            # Encoding the output again would not make any other column of X categorical.
            return [frozenset()] * len(step.get_feature_names_out())
        if type(step) in _PROJECTION_TYPES:
            with warnings.catch_warnings(action="ignore"):  # The step may expect column names.
                return [indices] * step.transform(np.zeros((1, step.n_features_in_))).shape[1]
        if isinstance(step, SelectorMixin):
            return [sources[index] for index in step.get_support(indices=True)]
        if isinstance(step, SimpleImputer):
            if isinstance(step.missing_values, Real) and not pd.isna(step.missing_values):
                self._number_imputers.append((NamedStep(name, step), indices))
            return _trace_imputer(step, sources)
        return sources

    def _trace_branches(self, name: str, step: Any, sources: _Sources) -> _Sources:
        outputs: _Sources = []
        for _, steps, selector in iterate_branches(name, step):
            branch = [sources[index] for index in _resolve_selector(selector, step, len(sources))]
            self.read_indices.update(*branch)
            for child in steps if branch else ():
                branch = self.trace_step(*child, branch)
            outputs += branch
        return outputs

    def check_imputers(self) -> None:
        """Reject a number that marks missing values in a numeric column, which is not affine."""
        for (name, step), indices in self._number_imputers:
            if not indices <= self.encoded_indices:
                requirement = (
                    f"impute only NaN in numeric columns, not missing_values={step.missing_values}."
                    " Replace that number with NaN in X, and fit the pipeline again"
                )
                raise make_step_error(name, step, requirement)


def _check_transformer(name: str, step: Any) -> None:
    if isinstance(step, CountVectorizer | HashingVectorizer):
        requirement = "have no text vectoriser, because knnserve fits its own to a text column"
    elif getattr(step, "clip", False) is True:
        requirement = "contain only scalers that do not clip"
    elif type(step) is preprocessing.Normalizer:
        if is_normalizer(step):
            return
        requirement = f'normalise with norm="l2", not {step.norm!r}'
    elif isinstance(step, SelectorMixin) or type(step) in (
        *_ENCODER_TYPES,
        *_SCALER_TYPES,
        *_PROJECTION_TYPES,
        SimpleImputer,
    ):
        return
    else:
        requirement = (
            "contain only linear scalers, Normalizer, SimpleImputer, OneHotEncoder, "
            "OrdinalEncoder, feature selectors and linear projections such as PCA"
        )
    raise make_step_error(name, step, requirement)


def _trace_imputer(imputer: SimpleImputer, sources: _Sources) -> _Sources:
    """An imputer drops the columns that had no value, and may append indicator columns."""
    indices = np.flatnonzero(~pd.isna(imputer.statistics_) | imputer.keep_empty_features)
    indicator_indices: Sequence[int] = imputer.indicator_.features_ if imputer.add_indicator else ()
    return [sources[index] for index in (*indices, *indicator_indices)]


def _resolve_selector(selector: Any, transformer: Any, width: int) -> list[int]:
    """Return the indices of the columns that are selected by names, indices, a slice or a mask."""
    is_slice = isinstance(selector, slice)
    keys = [selector.start, selector.stop] if is_slice else np.ravel(selector).tolist()
    if any(isinstance(key, str) for key in keys):
        selected = pd.Series(range(width), transformer.feature_names_in_).loc[selector]
    else:
        selected = pd.Series(range(width)).iloc[selector if is_slice else keys]
    return list(map(int, np.ravel(selected)))


def _is_passthrough(step: Any) -> bool:
    if isinstance(step, preprocessing.FunctionTransformer):
        return step.func is None
    return step is None or step == "passthrough"


def make_step_error(name: str, step: Any, requirement: str) -> KnnserveError:
    return KnnserveError(
        f'cannot convert the step "{name}", a {type(step).__name__}: the pipeline must '
        f"{requirement}. Alternatively, learn an embedding from the rows with knnserve.train or "
        "knnserve.KNNClassifier."
    )
