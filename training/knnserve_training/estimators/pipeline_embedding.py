"""The embedding of a Pipeline: affine stages, each but the last followed by L2 normalisation."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer

from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import Linear, Scale, Transform
from knnserve.transforms.wide_steps import Normalize
from knnserve.utils.arrays import FloatArray
from knnserve_training.data.dataset import Dataset
from knnserve_training.estimators.affine_extraction import (
    extract_affine_embedding,
    extract_affine_steps,
)
from knnserve_training.estimators.pipeline_inspection import (
    NamedStep,
    PipelineStructure,
    is_normalizer,
    iterate_branches,
    make_step_error,
)

#: Relative to the points' median norm, the constant that gives a zero point a direction.
_ZERO_POINT_OFFSET = 1e-9


class _Stage(NamedTuple):
    """Consecutive affine steps, and the slices of their output that are then normalised."""

    steps: list[NamedStep]
    normalized_slices: list[slice]


def apply_steps(steps: Sequence[NamedStep], X: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):
        for _, step in steps:
            X = step.transform(X)
    return X


def to_dense_points(output: Any) -> FloatArray:
    return np.asarray(output.toarray() if issparse(output) else output, np.float64)


def extract_embedding(
    structure: PipelineStructure,
    restore_type: Callable[[pd.DataFrame], Any],
    frame: pd.DataFrame,
    dataset: Dataset,
) -> Embedding:
    """Return an embedding in which neighbours have the same order as in the Pipeline.

    Distances are equal, except that the cosine distance is half of the squared distance.
    `restore_type` converts rows of `frame` to the Pipeline's input. `dataset` is their encoding.
    """
    first, *later_stages = _split_stages(structure.transformers)

    def transform_rows(rows: pd.DataFrame) -> FloatArray:
        return to_dense_points(apply_steps(first.steps, restore_type(rows)))

    is_normalized = bool(later_stages) or structure.is_cosine
    embedding = extract_affine_embedding(transform_rows, frame, dataset, exact=is_normalized)
    slices = first.normalized_slices
    for stage in later_stages:
        width = embedding.output_width
        embedding = embedding.append_steps(_build_normalization(slices, width))
        if stage.steps:
            transform = partial(_apply_to_points, stage.steps)
            embedding = embedding.append_steps(*extract_affine_steps(transform, width))
        slices = stage.normalized_slices
    return _append_cosine_steps(embedding, dataset) if structure.is_cosine else embedding


def _apply_to_points(steps: Sequence[NamedStep], points: FloatArray) -> FloatArray:
    names = getattr(steps[0].step, "feature_names_in_", None)
    X = points if names is None else pd.DataFrame(points, columns=names)
    return to_dense_points(apply_steps(steps, X))


def _split_stages(steps: Sequence[NamedStep]) -> list[_Stage]:
    stages = [_Stage([], [])]
    for name, step in steps:
        if is_normalizer(step):
            slices = [slice(None)]
        else:
            affine_step, slices = _remove_final_normalizers(name, step)
            stages[-1].steps.append(NamedStep(name, affine_step))
        if slices:
            stages[-1].normalized_slices.extend(slices)
            stages.append(_Stage([], []))
    return stages


def _remove_final_normalizers(name: str, step: Any) -> tuple[Any, list[slice]]:
    """Return `step` without the Normalizers that end its branches, and their output columns."""
    replacements = {}
    if isinstance(step, ColumnTransformer) and not step.transformer_weights:
        replacements = {
            key: steps[:-1]
            for key, steps, _ in iterate_branches(name, step)
            if steps and is_normalizer(steps[-1].step)
        }
    if replacements:
        step = copy(step)
        step.transformers_ = [
            (key, _chain_steps(replacements[key]) if key in replacements else child, selector)
            for key, child, selector in step.transformers_
        ]
    for leaf_name, leaf in _iterate_leaves(name, step):
        if is_normalizer(leaf):
            requirement = (
                "have it at the top level, or last in an unweighted ColumnTransformer branch"
            )
            raise make_step_error(leaf_name, leaf, requirement)
    slices = [step.output_indices_[key] for key in replacements]
    return step, [columns for columns in slices if columns.stop > columns.start]


def _chain_steps(steps: Sequence[NamedStep]) -> Any:
    named_steps = [(str(index), step) for index, (_, step) in enumerate(steps)]
    return Pipeline(named_steps) if steps else FunctionTransformer(feature_names_out="one-to-one")


def _iterate_leaves(name: str, step: Any) -> Iterator[NamedStep]:
    if not isinstance(step, ColumnTransformer | FeatureUnion):
        yield NamedStep(name, step)
        return
    for _, steps, _ in iterate_branches(name, step):
        for child in steps:
            yield from _iterate_leaves(*child)


def _build_normalization(slices: Sequence[slice], width: int) -> Transform:
    starts, stops = np.array([columns.indices(width)[:2] for columns in slices]).T
    return Normalize(starts, stops, np.array([width]))


def _append_cosine_steps(embedding: Embedding, dataset: Dataset) -> Embedding:
    """Normalise the points. A zero point becomes orthogonal to all others, as in scikit-learn."""
    width = embedding.output_width
    norms = np.linalg.norm(embedding.transform(dataset.values), axis=1)
    if not norms.all():
        offset = _ZERO_POINT_OFFSET * np.median(norms[norms > 0])
        embedding = embedding.append_steps(
            Linear(np.eye(width, width + 1)),
            Scale(np.append(np.zeros(width), -offset), np.ones(width + 1)),
        )
    return embedding.append_steps(_build_normalization([slice(None)], embedding.output_width))
