"""The card's description of abstention at the model's own `max_error`."""

import numpy as np

from knnserve.card import Card
from knnserve.errors import format_value
from knnserve.inference.abstention import CONFIDENCE_LEVEL, AbstentionCalibration
from knnserve.inference.state import ModelState


def set_abstention_entry(card: Card, state: ModelState) -> list[str]:
    """Write `abstention` to `card` if `state` has a `max_error`, and return the notes on it."""
    definition = state.definition
    if (max_error := definition.max_error) is None:
        return []
    labels = definition.target.labels
    calibration = AbstentionCalibration(state.calibration, len(labels), len(state.outlier_scores))
    thresholds = calibration.get_thresholds(max_error, definition.outlier_rate)
    min_probabilities = {
        label: float(threshold)
        for label, threshold in zip(labels, thresholds, strict=True)
        if np.isfinite(threshold)
    }
    card["abstention"] = {
        "max_error": max_error,
        "calibration_rows": calibration.row_count,
        "min_probabilities": min_probabilities,
    }
    if not min_probabilities:
        subject = "Every sample abstains"
    elif len(labels) == 2 and len(min_probabilities) == 1:
        (label,) = set(labels) - min_probabilities.keys()
        subject = f"Every prediction of {format_value(label)} abstains"
    else:
        return []
    return [
        f"{subject}: the {calibration.row_count:,} held-out rows do not support a max_error of "
        f"{max_error:g} with {CONFIDENCE_LEVEL:.0%} confidence. Raise max_error, or add rows."
    ]
