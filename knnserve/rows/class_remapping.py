"""Remapping of the class codes in a model's state and card when its set of classes changes."""

from dataclasses import replace
from typing import Any

import numpy as np

from knnserve.card import Card, ClassScores
from knnserve.inference.abstention import RECORDS_KEY, remap_record_classes
from knnserve.inference.state import ModelState, SuspendedThreshold
from knnserve.inference.voting import MAJORITY_THRESHOLD, VoteConfig
from knnserve.rows.category_remapping import compute_code_mapping
from knnserve.schema.target import Target


def replace_classes(state: ModelState, target: Target) -> ModelState:
    """Return `state` with the classes of `target`, and its targets and calibration recoded.

    Every reference row's class must be in `target.classes`. Both class lists must be sorted.
    """
    definition, calibration = state.definition, state.calibration
    if target == definition.target:
        return state
    code_mapping = compute_code_mapping(definition.target.classes, target.classes)
    is_retained = code_mapping >= 0
    counts = np.zeros(len(target.classes))
    counts[code_mapping[is_retained].astype(np.int64)] = calibration["counts"][is_retained]
    scores = calibration["scores"][np.repeat(is_retained, calibration["counts"].astype(np.int64))]
    calibration = {**calibration, "scores": scores, "counts": counts}
    if RECORDS_KEY in calibration:
        calibration[RECORDS_KEY] = remap_record_classes(calibration[RECORDS_KEY], code_mapping)
    vote_config, suspended = _transfer_threshold(state, target)
    return replace(
        state,
        definition=replace(definition, target=target, vote_config=vote_config),
        targets=code_mapping[state.targets.astype(np.int64)],
        calibration=calibration,
        update_history=replace(state.update_history, suspended_threshold=suspended),
    )


def _transfer_threshold(
    state: ModelState, target: Target
) -> tuple[VoteConfig, SuspendedThreshold | None]:
    """Return the vote configuration for the classes of `target`, and any suspended threshold.

    A decision threshold applies to exactly two classes. It is suspended while the model has
    additional classes, and discarded when either of the two is removed.
    """
    vote_config = state.definition.vote_config
    suspended = state.update_history.suspended_threshold
    if vote_config.positive_index is not None:
        classes = state.definition.target.classes
        suspended = SuspendedThreshold(classes, vote_config.positive_index, vote_config.threshold)
    if suspended and suspended.classes == target.classes:
        restored = replace(
            vote_config, positive_index=suspended.positive_index, threshold=suspended.threshold
        )
        return restored, None
    if suspended and not set(suspended.classes) <= set(target.classes):
        suspended = None
    return replace(vote_config, positive_index=None, threshold=MAJORITY_THRESHOLD), suspended


def reindex_card_classes(card: Card, target: Target, vote_config: VoteConfig) -> None:
    """Reindex the per-class lists of `card` in place to match `target`, with 0 for a new class."""
    previous_classes = [entry["value"] for entry in card["classes"]]
    previous_indices = compute_code_mapping(target.classes, previous_classes).astype(int)
    if previous_indices.tolist() == list(range(len(card["classes"]))):
        return

    def reindex_entries(entries: list[Any], default: Any = 0) -> list[Any]:
        # A new class has the index -1, which selects `default`.
        padded_entries = [*entries, default]
        return [padded_entries[index] for index in previous_indices]

    test = card["test"]
    card["classes"] = [
        {"value": value, "label": label}
        for value, label in zip(target.classes, target.labels, strict=True)
    ]
    for split, counts in card["data"]["class_counts"].items():
        card["data"]["class_counts"][split] = reindex_entries(counts)
    confusion_rows = reindex_entries(test["confusion"], [0] * len(test["confusion"]))
    test["confusion"] = [reindex_entries(row) for row in confusion_rows]
    empty_scores = ClassScores(label="", support=0, precision=0, recall=0, f1=0, coverage=None)
    entries = zip(reindex_entries(test["per_class"], empty_scores), target.labels, strict=True)
    test["per_class"] = [entry | {"label": label} for entry, label in entries]
    if "calibration" in test and test["calibration"]["label"] not in (None, *target.labels):
        del test["calibration"]
    if "abstention" in test:
        test["abstention"].pop("by_prediction", None)
    if "abstention" in card:
        min_probabilities = card["abstention"]["min_probabilities"]
        for label in min_probabilities.keys() - set(target.labels):
            del min_probabilities[label]
    card["selected"].pop("positive", None)
    card["selected"].pop("threshold", None)
    if vote_config.positive_index is not None:
        card["selected"]["positive"] = target.classes[vote_config.positive_index]
        card["selected"]["threshold"] = vote_config.threshold
