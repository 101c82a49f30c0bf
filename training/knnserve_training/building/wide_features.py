"""Conversion from the dictionary codes of training to the wide columns that a model takes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace

import numpy as np

from knnserve.schema.feature import Feature
from knnserve.schema.schema import Schema
from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import DateComponents, Transform
from knnserve.transforms.wide_steps import AppendColumns, SelectColumns
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.data.extreme_values import mask_extreme_values
from knnserve_training.metric_learning.coded_embedding import CodedEmbedding


def convert_coded_embedding(
    embedding: CodedEmbedding, date_transform: DateComponents | None
) -> Embedding:
    """Return the equivalent of `embedding` whose input is a model's values, in feature order.

    If `date_transform` is not None, `embedding` was fitted to its output.
    """
    if date_transform is None:
        feature_count = embedding.input_width - sum(b.feature.width - 1 for b in embedding.blocks)
        feature_indices = np.arange(feature_count)
    else:
        feature_count, feature_indices = (
            date_transform.input_width[0],
            date_transform.column_indices,
        )
    code_indices = [block.column_index for block in embedding.blocks]
    widths = np.ones(feature_count, np.int64)
    widths[feature_indices[code_indices]] = [block.feature.width for block in embedding.blocks]
    starts, input_width = widths.cumsum() - widths, np.array([widths.sum()])
    tabular_indices = np.delete(np.arange(len(feature_indices)), code_indices)
    # This has the index in the model's values of each input column of `embedding.steps`.
    source_indices = np.concatenate(
        [
            starts[feature_indices[tabular_indices]],
            *(starts[index] + np.arange(widths[index]) for index in feature_indices[code_indices]),
        ]
    )

    steps = [_remap_appended_columns(step, source_indices) for step in embedding.steps]
    selected_indices = source_indices
    if isinstance(first_step := steps[0], SelectColumns):
        selected_indices = source_indices[first_step.column_indices]
        del steps[0]
    if date_transform is not None:
        # The first step selected the tabular columns, which the date transform now does.
        components = _select_components(date_transform, tabular_indices)
        steps.insert(
            0, replace(components, column_indices=selected_indices, input_width=input_width)
        )
    elif not np.array_equal(selected_indices, np.arange(widths.sum())):
        steps.insert(0, SelectColumns(selected_indices, input_width))
    return Embedding(tuple(steps))


def _remap_appended_columns(step: Transform, source_indices: IntArray) -> Transform:
    if not isinstance(step, AppendColumns):
        return step
    return replace(step, column_indices=source_indices[step.column_indices])


def _select_components(transform: DateComponents, indices: IntArray) -> DateComponents:
    """Return `transform` with only the output columns at `indices`."""
    names = [field.name for field in fields(transform) if field.name != "input_width"]
    return replace(transform, **{name: getattr(transform, name)[indices] for name in names})


def replace_placeholders(
    features: Sequence[Feature], wide_features: Mapping[str, Feature]
) -> tuple[Feature, ...]:
    """Return `features` with each of `wide_features` instead of the placeholder of that name."""
    return tuple(
        replace(wide_features[feature.name], tolerates=feature.tolerates)
        if feature.name in wide_features
        else feature
        for feature in features
    )


def fit_wide_statistics(
    features: Sequence[Feature], values: FloatArray, wide_names: Collection[str]
) -> tuple[Feature, ...]:
    """Return `features` with the statistics of those in `wide_names` computed from `values`."""
    return tuple(
        feature.with_statistics(values[:, columns], mask_extreme_values)
        if feature.name in wide_names
        else feature
        for feature, columns in zip(features, Schema(features).slices, strict=True)
    )
