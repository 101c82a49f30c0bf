"""Remapping of category codes, so that a model's categories can change without refitting.

The learned steps of any embedding are wrapped in two more. `RemapCategories` translates the current
codes to those from training, and `AppendIndicators` adds a dimension for each new category.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from knnserve.inference.state import ModelState
from knnserve.schema.categorical import UNKNOWN_CATEGORY, CategoricalFeature
from knnserve.schema.category_encoder import Scalar
from knnserve.schema.feature import Feature, index_by_column
from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import AppendIndicators, RemapCategories, Transform
from knnserve.utils.arrays import FloatArray

#: The column index, category code and scale of a new category's dimension.
Indicator = tuple[int, float, float]


def compute_code_mapping(old_values: Sequence[Scalar], new_values: Sequence[Scalar]) -> FloatArray:
    """Return the index in `new_values` of each of `old_values`, or `UNKNOWN_CATEGORY` if absent."""
    new_codes = dict(zip(new_values, range(len(new_values)), strict=True))
    return np.array([new_codes.get(value, UNKNOWN_CATEGORY) for value in old_values], np.float64)


def find_changed_categories(
    old_features: Sequence[Feature], new_features: Sequence[Feature]
) -> dict[int, tuple[tuple[Scalar, ...], tuple[Scalar, ...]]]:
    """Return the old and new categories wherever they differ, by column index in `values`."""
    new_by_column = index_by_column(new_features, CategoricalFeature)
    return {
        index: (feature.categories, new_by_column[index].categories)
        for index, feature in index_by_column(old_features, CategoricalFeature).items()
        if feature.categories != new_by_column[index].categories
    }


def remap_category_codes(
    values: FloatArray, old_features: Sequence[Feature], new_features: Sequence[Feature]
) -> FloatArray:
    """Return `values` with the category codes of `old_features` converted to `new_features`."""
    changed_categories = find_changed_categories(old_features, new_features)
    values = values.copy() if changed_categories else values
    for column_index, (old_categories, new_categories) in changed_categories.items():
        has_code = values[:, column_index] >= 0
        code_mapping = compute_code_mapping(old_categories, new_categories)
        values[has_code, column_index] = code_mapping[
            values[has_code, column_index].astype(np.int64)
        ]
    return values


def replace_categories(state: ModelState, features: Sequence[Feature]) -> ModelState:
    """Return `state` with `features`, whose categories may differ from the current ones.

    The embedded points do not move. A new category is embedded like an unknown one.
    """
    old_features = state.definition.features
    changed_categories = find_changed_categories(old_features, features)
    state = replace(state, definition=replace(state.definition, features=tuple(features)))
    if not changed_categories:
        return state
    codes_by_column, learned_steps, indicators = split_embedding(state.embedding)
    for column_index, (old_categories, new_categories) in changed_categories.items():
        learned_codes = codes_by_column.get(column_index, np.arange(len(old_categories)))
        old_codes = compute_code_mapping(new_categories, old_categories).astype(np.int64)
        codes_by_column[column_index] = np.append(learned_codes, UNKNOWN_CATEGORY)[old_codes]
    code_mappings = {
        column_index: compute_code_mapping(*pair)
        for column_index, pair in changed_categories.items()
    }
    indicators = [
        (
            column_index,
            code_mappings[column_index][int(code)] if column_index in code_mappings else code,
            scale,
        )
        for column_index, code, scale in indicators
    ]
    embedding = assemble_embedding(
        codes_by_column,
        learned_steps,
        [indicator for indicator in indicators if indicator[1] != UNKNOWN_CATEGORY],
    )
    return replace(
        state,
        embedding=embedding,
        reference_values=remap_category_codes(state.reference_values, old_features, features),
    )


def split_embedding(
    embedding: Embedding,
) -> tuple[dict[int, FloatArray], list[Transform], list[Indicator]]:
    """Return the code mapping of each remapped column, the learned steps and the indicators."""
    first_step, last_step = embedding.steps[0], embedding.steps[-1]
    indicators: list[Indicator] = []
    if isinstance(last_step, AppendIndicators):
        indicators += zip(
            map(int, last_step.column_indices),
            last_step.category_codes,
            last_step.indicator_scales,
            strict=True,
        )
    learned_steps = [
        step for step in embedding.steps if not isinstance(step, RemapCategories | AppendIndicators)
    ]
    codes_by_column = first_step.codes_by_column if isinstance(first_step, RemapCategories) else {}
    return codes_by_column, learned_steps, indicators


def assemble_embedding(
    codes_by_column: dict[int, FloatArray],
    learned_steps: list[Transform],
    indicators: list[Indicator],
) -> Embedding:
    """Return the embedding that remaps codes, applies `learned_steps` and appends `indicators`."""
    learned_embedding = Embedding(tuple(learned_steps))
    category_counts = np.array(
        [
            len(codes_by_column.get(column_index, ()))
            for column_index in range(learned_embedding.input_width)
        ]
    )
    codes = np.concatenate(
        [codes_by_column[column_index] for column_index in sorted(codes_by_column)]
    )
    embedding = Embedding((RemapCategories(category_counts, codes), *learned_steps))
    if not indicators:
        return embedding
    column_indices, category_codes, scales = map(np.array, zip(*indicators, strict=True))
    return embedding.append_steps(
        AppendIndicators(
            column_indices, category_codes, scales, np.array([learned_embedding.output_width])
        )
    )
