"""The fraction of labelled rows that abstention automates, and the error rate among them."""

from typing import Any, cast

import numpy as np

from knnserve.card import AbstentionScores, AutomationScores, RiskCoveragePoint
from knnserve.inference.predictor import Predictor
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve_training.evaluation.metrics import round_metric

#: The values of `max_error` on the risk-coverage curve, besides the model's own.
CURVE_MAX_ERRORS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3)


def evaluate_abstention(
    model: Predictor,
    y_true: IntArray,
    y_pred: IntArray,
    predicted_probabilities: FloatArray,
    is_outlier: BoolArray,
) -> dict[str, Any]:
    """Return the entries `risk_coverage` and, if `model` has a `max_error`, `abstention`."""
    if model.abstention.unsupported_reason:
        return {}
    definition, is_error = model.state.definition, y_true != y_pred
    max_errors = {*CURVE_MAX_ERRORS, definition.max_error or CURVE_MAX_ERRORS[0]}
    automated_masks = {
        max_error: ~model.abstention.flag_abstentions(
            y_pred,
            predicted_probabilities,
            is_outlier,
            max_error=max_error,
            outlier_rate=definition.outlier_rate,
        )
        for max_error in sorted(max_errors)
    }
    curve: dict[float, RiskCoveragePoint] = {
        max_error: {"max_error": max_error, **_score_automation(is_automated, is_error)}
        for max_error, is_automated in automated_masks.items()
    }
    if definition.max_error is None:
        return {"risk_coverage": [*curve.values()]}
    scores = cast(AbstentionScores, curve[definition.max_error].copy())
    if len(model.classes) == 2:
        is_automated = automated_masks[definition.max_error]
        scores["by_prediction"] = {
            label: _score_automation(is_automated[y_pred == index], is_error[y_pred == index])
            for index, label in enumerate(model.labels)
        }
    return {"risk_coverage": [*curve.values()], "abstention": scores}


def _score_automation(is_automated: BoolArray, is_error: BoolArray) -> AutomationScores:
    automated_count = int(np.count_nonzero(is_automated))
    if not automated_count:
        return {"automated_rows": 0, "automated": 0.0, "error_rate": None}
    return {
        "automated_rows": automated_count,
        "automated": round_metric("automated", is_automated.mean()),
        "error_rate": round_metric("error_rate", is_error[is_automated].mean()),
    }
