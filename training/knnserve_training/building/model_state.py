"""Assembly of a `ModelState` from a dataset and fitted components."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from knnserve.inference.residuals import NO_RESIDUAL_MODEL, ResidualModel
from knnserve.inference.state import ModelDefinition, ModelState
from knnserve.inference.voting import VoteConfig
from knnserve.rows.category_remapping import replace_categories
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.feature import Feature
from knnserve.schema.target import Target
from knnserve.schema.validation_policy import ValidationPolicy
from knnserve.transforms.embedding import Embedding
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.building.wide_features import fit_wide_statistics, replace_placeholders
from knnserve_training.data.dataset import Dataset
from knnserve_training.data.extreme_values import mask_extreme_values


@dataclass(frozen=True)
class FittedComponents:
    """An embedding and a vote configuration, with their calibration on held-out rows."""

    embedding: Embedding
    vote_config: VoteConfig
    outlier_scores: FloatArray
    calibration: dict[str, FloatArray]
    #: Its `column_indices` are feature indices, since a wide feature has one column in training.
    residual_model: ResidualModel = NO_RESIDUAL_MODEL
    #: The text and vector features by name, which are fitted together with the embedding.
    wide_features: Mapping[str, Feature] = field(default_factory=dict)


def build_target(dataset: Dataset) -> Target:
    return Target(dataset.target_name, dataset.task, tuple(dataset.classes), tuple(dataset.labels))


def build_model_state(
    dataset: Dataset,
    reference_indices: IntArray,
    features: tuple[Feature, ...],
    fitted: FittedComponents,
    validation_policy: ValidationPolicy = None,
) -> ModelState:
    """Return a model state whose reference rows are those of `dataset` at `reference_indices`."""
    codes = dataset.values[reference_indices]
    features = replace_placeholders(features, fitted.wide_features)
    metadata_columns = [column.take_rows(reference_indices) for column in dataset.metadata_columns]
    for name, column in zip(dataset.feature_names, codes.T, strict=True):
        if name in dataset.wide_columns:
            metadata_columns += dataset.wide_columns[name].build_metadata_columns(column)
    values = dataset.expand_values(codes, features)
    column_offsets = np.cumsum([0, *(feature.width for feature in features)])
    residual_columns = column_offsets[fitted.residual_model.column_indices]
    return ModelState(
        definition=ModelDefinition(
            features=fit_wide_statistics(features, values, fitted.wide_features),
            ignored_columns=tuple(dataset.ignored_columns),
            target=build_target(dataset),
            vote_config=fitted.vote_config,
            sentinels=dataset.sentinels,
            validation_policy=validation_policy,
        ),
        embedding=fitted.embedding,
        reference_values=values,
        targets=dataset.targets[reference_indices],
        row_numbers=dataset.row_numbers[reference_indices],
        metadata_columns=tuple(metadata_columns),
        outlier_scores=fitted.outlier_scores,
        residual_model=fitted.residual_model._replace(column_indices=residual_columns),
        calibration=fitted.calibration,
    )


def refit_features(state: ModelState) -> ModelState:
    """Return `state` with its categories, nullability and ranges recomputed from its rows."""
    slices = state.definition.schema.slices
    pruned_features = [
        feature.without_unused_categories(state.reference_values[:, columns.start])
        if isinstance(feature, CategoricalFeature)
        else feature
        for feature, columns in zip(state.definition.features, slices, strict=True)
    ]
    state = replace_categories(state, pruned_features)
    features = tuple(
        feature.with_statistics(state.reference_values[:, columns], mask_extreme_values)
        for feature, columns in zip(pruned_features, slices, strict=True)
    )
    return replace(state, definition=replace(state.definition, features=features))
