"""The classes, categories and neighbour counts of a model whose rows have changed."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

from knnserve.card import Card, rebuild_feature_entries
from knnserve.inference.state import ModelDefinition, ModelState
from knnserve.io.table import format_cell
from knnserve.rows.category_remapping import replace_categories
from knnserve.rows.class_remapping import reindex_card_classes, replace_classes
from knnserve.rows.decoding import NewCategory
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.category_encoder import Scalar
from knnserve.schema.feature import index_by_column


class DefinitionKey(NamedTuple):
    """Everything about a model's current rows that affects its definition and calibration."""

    classes: frozenset[Scalar]
    #: They follow the trained categories in this order, so an addition changes no row's code.
    new_categories: tuple[NewCategory, ...]
    max_neighbor_count: int

    @classmethod
    def from_rows(
        cls,
        trained_state: ModelState,
        classes: Collection[Scalar],
        new_categories: tuple[NewCategory, ...],
        row_count: int,
    ) -> "DefinitionKey":
        """Create the key of `row_count` rows that have these `classes` and `new_categories`."""
        neighbor_count = max(
            trained_state.definition.vote_config.k, int(trained_state.calibration["parameters"][0])
        )
        return cls(frozenset(classes), new_categories, min(neighbor_count, row_count))


def derive_state(trained_state: ModelState, key: DefinitionKey) -> ModelState:
    """Return `trained_state` without any rows, and with the definition that `key` describes.

    The embedding maps a new category like an unknown one, so no row's point moves. The result does
    not depend on earlier keys: a class that returns has its calibration and threshold again.
    """
    state = replace(
        trained_state,
        reference_values=trained_state.reference_values[:0],
        targets=trained_state.targets[:0],
    )
    state = _append_categories(_select_classes(state, key.classes), key.new_categories)
    return limit_neighbor_counts(state, key.max_neighbor_count)


def limit_neighbor_counts(state: ModelState, max_count: int) -> ModelState:
    """Return `state` with K and the calibration's neighbour count reduced to `max_count`."""
    vote_config = state.definition.vote_config
    vote_config = replace(vote_config, k=min(vote_config.k, max_count))
    parameters = state.calibration["parameters"].copy()
    parameters[0] = min(parameters[0], max_count)
    return replace(
        state,
        definition=replace(state.definition, vote_config=vote_config),
        calibration={**state.calibration, "parameters": parameters},
    )


def derive_card(trained_card: Card, definition: ModelDefinition) -> Card:
    """Return a copy of `trained_card` with the classes and categories of `definition`."""
    card = trained_card.copy()
    if definition.target.classes != tuple(entry["value"] for entry in card["classes"]):
        card = deepcopy(card)
        reindex_card_classes(card, definition.target, definition.vote_config)
    card["features"] = rebuild_feature_entries(card, definition.schema.features)
    return card


def _select_classes(state: ModelState, classes: frozenset[Scalar]) -> ModelState:
    target = state.definition.target
    if classes == set(target.classes):
        return state
    score_counts = dict(zip(target.classes, state.calibration["counts"], strict=True))
    if not any(score_counts.get(value) for value in classes):
        # Prediction sets need some calibration scores, which only the trained classes have.
        classes = classes.union(target.classes)
    sorted_classes = tuple(sorted(classes))
    trained_labels = dict(zip(target.classes, target.labels, strict=True))
    labels = tuple(trained_labels.get(value) or format_cell(value) for value in sorted_classes)
    return replace_classes(state, replace(target, classes=sorted_classes, labels=labels))


def _append_categories(state: ModelState, new_categories: Collection[NewCategory]) -> ModelState:
    features = list(state.definition.features)
    for column_index, feature in index_by_column(features, CategoricalFeature).items():
        appended = [category for index, category in new_categories if index == column_index]
        features[state.definition.schema.names.index(feature.name)] = replace(
            feature, categories=(*feature.categories, *appended)
        )
    return replace_categories(state, features)
