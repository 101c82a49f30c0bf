"""Comparison of a model with a baseline that ignores the features."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from knnserve.card import Assessment, Scores
from knnserve.inference.predictor import Predictor
from knnserve.inference.voting import MAJORITY_THRESHOLD, VoteConfig
from knnserve.utils.arrays import FloatArray
from knnserve_training.evaluation.formatting import (
    LOSS_METRICS,
    METRIC_NAMES,
    extract_metrics,
    format_metric_values,
)
from knnserve_training.evaluation.metrics import compute_metrics, round_metrics
from knnserve_training.evaluation.probability_metrics import compute_prior_metrics
from knnserve_training.evaluation.task_metrics import compute_task_metrics

#: Classes are imbalanced if one has at least this many times the rows of another.
_IMBALANCE_RATIO = 2
_BASELINE_DESCRIPTIONS = {
    "accuracy": "always predicting the most frequent class",
    "auc": "ranking the rows at random",
    "brier": "always predicting the class frequencies",
    "rmse": "always predicting the mean",
}


def get_positive_index(model: Predictor) -> int | None:
    """Return the index of a binary model's positive class, or None for any other model.

    Format 1 files do not store it, so it defaults to the minority class.
    """
    positive_index = model.state.definition.vote_config.positive_index
    if positive_index is not None or len(model.classes) != 2:
        return positive_index
    frequencies = _compute_class_frequencies(model)
    return int(frequencies[1] <= frequencies[0])


def get_vote_config(model: Predictor) -> VoteConfig:
    """Return the vote configuration, which has a positive class if `model` is binary."""
    return replace(model.state.definition.vote_config, positive_index=get_positive_index(model))


def select_primary_metric(model: Predictor, *, has_auc: bool) -> str:
    """Return the name of the metric by which `model` is compared with its baseline.

    Accuracy is unsuitable for imbalanced classes, where never predicting the minority class scores
    well, and for a custom threshold, which reduces accuracy deliberately.
    """
    if not model.classes:
        return "rmse"
    frequencies = _compute_class_frequencies(model)
    is_balanced = frequencies.max() < _IMBALANCE_RATIO * frequencies.min()
    if is_balanced and model.state.definition.vote_config.threshold == MAJORITY_THRESHOLD:
        return "accuracy"
    return "auc" if has_auc else "brier"


def compare_with_baseline(
    model: Predictor, y_true: FloatArray, metrics: Assessment
) -> tuple[Scores, bool]:
    """Return the baseline's metrics on `y_true`, and whether the model's `metrics` are better.

    The baseline predicts the mean of the reference targets or, for classification, their most
    frequent class, with the class frequencies as probabilities.
    """
    baseline: dict[str, Any] = {}
    if model.classes:
        frequencies = _compute_class_frequencies(model)
        class_count = max(len(model.classes), int(y_true.max()) + 1)
        y_pred = np.full(len(y_true), float(frequencies.argmax()))
        baseline |= round_metrics(compute_metrics(y_true, y_pred, class_count))
        baseline |= compute_prior_metrics(
            y_true.astype(np.int64), frequencies, get_positive_index(model)
        )
    else:
        y_pred = np.full(len(y_true), model.state.targets.mean())
        baseline |= round_metrics(compute_metrics(y_true, y_pred, 0))
    baseline |= compute_task_metrics(y_true, y_pred, len(model.classes), get_vote_config(model))
    metric_name = metrics["judged_by"]
    difference = extract_metrics(metrics)[metric_name] - baseline[metric_name]
    is_better = difference < 0 if metric_name in LOSS_METRICS else difference > 0
    return cast(Scores, baseline), is_better


def build_baseline_notes(metrics: Assessment, baseline: Scores, beats_baseline: bool) -> list[str]:
    """Return a note if the model is not significantly better than `baseline`."""
    name = metrics["judged_by"]
    baseline_value = extract_metrics(baseline)[name]
    lower, upper = metrics["intervals"][name]
    model_text, baseline_text = format_metric_values(
        name, [extract_metrics(metrics)[name], baseline_value]
    )
    comparison = (
        f"{METRIC_NAMES[name]} {model_text} against {baseline_text} "
        f"for {_BASELINE_DESCRIPTIONS[name]}"
    )
    if not beats_baseline:
        return [f"The model does not outperform its baseline: {comparison}."]
    if lower <= baseline_value <= upper:
        return [
            f"The model's improvement over its baseline is not statistically significant: "
            f"{comparison}."
        ]
    return []


def _compute_class_frequencies(model: Predictor) -> FloatArray:
    """Return each class's fraction of the reference rows."""
    class_indices = model.state.targets.astype(np.int64)
    return np.bincount(class_indices, minlength=len(model.classes)) / len(class_indices)
