"""Summaries of a model card, shared by the terminal output and the HTML report."""

from heapq import nlargest
from operator import attrgetter, itemgetter
from typing import NamedTuple

from knnserve.card import Assessment, CandidateEntry, Card, FeatureEntry, Scores, rank_features
from knnserve.utils.text_normalization import format_count
from knnserve_training.evaluation.formatting import (
    METRIC_NAMES,
    extract_metrics,
    format_metric_values,
    format_percent,
)

CANDIDATE_METRIC_NAMES = {"loss": "loss", **METRIC_NAMES}


class FormattedMetric(NamedTuple):
    """A metric's display name and its formatted value, confidence interval and baseline."""

    name: str
    value: str
    interval: str
    baseline: str


class Misclassification(NamedTuple):
    """An off-diagonal entry of the confusion matrix."""

    actual: str
    predicted: str
    row_count: int
    #: The number of test rows of the actual class.
    support: int


def format_metrics(
    scores: Assessment, baseline: Scores, decimals: int = 3
) -> dict[str, FormattedMetric]:
    """Format each metric in `scores` with its interval and `baseline` value, by metric key."""
    formatted_metrics = {}
    for key, value in extract_metrics(scores).items():
        values = [value, *scores["intervals"][key], extract_metrics(baseline)[key]]
        value_text, low_text, high_text, baseline_text = format_metric_values(key, values, decimals)
        interval_text = f"{low_text} to {high_text}"
        formatted_metrics[key] = FormattedMetric(
            METRIC_NAMES[key], value_text, interval_text, baseline_text
        )
    return formatted_metrics


def build_metric_notes(scores: Assessment) -> list[str]:
    """Return notes on the choice of primary metric and on zero probabilities in the log loss."""
    notes = []
    if (key := scores.get("judged_by")) in ("auc", "brier"):
        notes.append(
            "Accuracy is misleading with imbalanced classes or a custom decision rule, so the "
            f"model is compared with its baseline by {METRIC_NAMES[key]}."
        )
    if zero_count := scores.get("zero_shares"):
        rows_text = format_count(zero_count, "row")
        notes.append(f"In {rows_text} the true class has probability 0, which inflates log loss.")
    return notes


def list_ranked_features(card: Card) -> list[tuple[FeatureEntry, str]]:
    """Return the features, most important first, each with its formatted importance or ""."""
    metric_name = "brier" if card["classes"] else "rmse"
    return [
        (
            entry,
            format_metric_values(metric_name, [entry["importance"]])[0]
            if "importance" in entry
            else "",
        )
        for entry in rank_features(card)
    ]


def get_candidate_metrics(entry: CandidateEntry) -> dict[str, float]:
    """Return the metrics of `entry`, preceded by its selection loss if it has one."""
    return ({"loss": entry["loss"]} if "loss" in entry else {}) | extract_metrics(entry)


def get_selected_candidate(card: Card) -> CandidateEntry:
    """Return the entry of `card["candidates"]` that has the selected hyperparameters."""
    get_parameters = itemgetter("space", "weights", "k")
    selected_parameters = get_parameters(card["selected"])
    return next(
        entry for entry in card["candidates"] if get_parameters(entry) == selected_parameters
    )


def get_best_per_embedding(card: Card) -> list[CandidateEntry]:
    """Return the selected candidate, then each other embedding's best, by ascending loss."""

    def get_loss(entry: CandidateEntry) -> float:
        return entry.get("loss", entry.get("rmse", -entry.get("f1_macro", 0)))

    best_by_embedding: dict[str, CandidateEntry] = {}
    for entry in get_selected_candidate(card), *sorted(card["candidates"], key=get_loss):
        best_by_embedding.setdefault(entry["space"], entry)
    return [*best_by_embedding.values()]


def find_top_misclassifications(scores: Assessment, limit: int) -> list[Misclassification]:
    """Return the `limit` largest non-zero, off-diagonal entries of the confusion matrix."""
    classes = scores["per_class"]
    misclassifications = (
        Misclassification(actual["label"], predicted["label"], row_count, actual["support"])
        for actual, counts in zip(classes, scores["confusion"], strict=True)
        for predicted, row_count in zip(classes, counts, strict=True)
        if row_count and actual is not predicted
    )
    return nlargest(limit, misclassifications, key=attrgetter("row_count"))


def format_decision_threshold(card: Card) -> tuple[str, str] | None:
    """Return the positive label and its formatted threshold, or None if the threshold is 0.5."""
    threshold = card["selected"].get("threshold", 0.5)
    if threshold == 0.5:
        return None
    return str(card["test"]["calibration"]["label"]), format_percent(threshold)
