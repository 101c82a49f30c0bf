"""Warnings that a model performs worse on new labelled rows than its card states."""

from typing import NamedTuple

from scipy.special import bdtr, bdtrc

from knnserve.card import Assessment, Card
from knnserve.errors import format_value
from knnserve.utils.arrays import IntArray
from knnserve_training.evaluation.formatting import (
    LOSS_METRICS,
    METRIC_NAMES,
    extract_metrics,
    format_metric_values,
    format_percent,
)
from knnserve_training.evaluation.metrics import (
    compute_effective_sample_size,
    compute_wilson_interval,
)

#: A smaller shortfall in coverage is not reported, even if it is statistically significant.
_COVERAGE_TOLERANCE = 0.02
#: The same for one class's recall or coverage, which vary more between valid samples.
_CLASS_TOLERANCE = 0.05
#: The probability of a false warning about any class. It is divided among the classes.
_SIGNIFICANCE_LEVEL = 0.01
#: Outliers are reported if they significantly exceed this multiple of the nominal rate.
_OUTLIER_RATE_FACTOR = 3
_MAX_LISTED_CLASSES = 5


class _Degradation(NamedTuple):
    message: str
    is_significant: bool


def build_degradation_notes(
    metrics: Assessment, group_ids: IntArray, card: Card, outlier_rate: float
) -> list[str]:
    """Return notes on how `metrics` are worse than `card` or the nominal `outlier_rate` state.

    `group_ids` has each evaluated row's group. The significance tests count a group as one
    observation, and assume that the test set's rows were grouped alike.
    """
    sample_size = compute_effective_sample_size(group_ids)
    row_weight = sample_size / len(group_ids)
    checks = (
        _detect_metric_degradation(metrics, card),
        _detect_recall_degradation(metrics, row_weight, card),
        _detect_coverage_degradation(metrics, sample_size, card),
        _detect_class_coverage_degradation(metrics, row_weight, card),
        _detect_excess_outliers(metrics["outliers"], sample_size, outlier_rate),
        _detect_excess_errors(metrics, row_weight),
    )
    findings = [finding for finding in checks if finding is not None]
    notes = [finding.message for finding in findings]
    if any(finding.is_significant for finding in findings):
        remedy = "Retrain with these rows"
        if not card["data"].get("time_column"):
            remedy += ", and specify the time column if they are later than the training rows"
        notes[-1] += f" {remedy}."
    return notes


def is_significantly_degraded(metrics: Assessment, card: Card) -> bool:
    """Return whether the primary metric's confidence interval is entirely worse than the card's."""
    degradation = _detect_metric_degradation(metrics, card)
    return degradation is not None and degradation.is_significant


def _detect_metric_degradation(metrics: Assessment, card: Card) -> _Degradation | None:
    """Compare the primary metric with its confidence interval on the test set."""
    test_intervals = card["test"]["intervals"]
    name = metrics["judged_by"] if metrics["judged_by"] in test_intervals else "accuracy"
    value = extract_metrics(metrics)[name]
    test_lower, test_upper = test_intervals[name]
    lower, upper = metrics["intervals"][name]
    if name in LOSS_METRICS:
        is_worse, is_significant = value > test_upper, lower > test_upper
    else:
        is_worse, is_significant = value < test_lower, upper < test_lower
    if not is_worse:
        return None
    value_text, lower_text, upper_text = format_metric_values(name, [value, test_lower, test_upper])
    message = (
        f"Performance has degraded: {METRIC_NAMES[name]} is {value_text}, and the "
        f"95% confidence interval on the test set was {lower_text} to {upper_text}."
    )
    if not is_significant:
        message += " The difference is not statistically significant at this sample size."
    return _Degradation(message, is_significant)


def _detect_coverage_degradation(
    metrics: Assessment, sample_size: float, card: Card
) -> _Degradation | None:
    """Compare the empirical coverage of `sample_size` observations with the nominal coverage."""
    empirical, nominal = metrics["coverage"]["measured"], metrics["coverage"]["nominal"]
    if (
        compute_wilson_interval(empirical, sample_size)[1] >= nominal
        or empirical >= nominal - _COVERAGE_TOLERANCE
    ):
        return None
    region_type = "prediction sets" if card["classes"] else "prediction intervals"
    message = (
        "Coverage is below the nominal level: the empirical coverage of the "
        f"{format_percent(nominal)} {region_type} is {format_percent(empirical)} on these rows, "
        f"and was {format_percent(card['test']['coverage']['measured'])} on the test set."
    )
    return _Degradation(message, is_significant=True)


def _detect_recall_degradation(
    metrics: Assessment, row_weight: float, card: Card
) -> _Degradation | None:
    """Compare each class's recall with that on the test set, by Fisher's exact test."""
    test_entries = {entry["label"]: entry for entry in card["test"].get("per_class", ())}
    descriptions = []
    for entry in metrics.get("per_class", ()):
        test_entry = test_entries.get(entry["label"])
        if not test_entry or entry["recall"] > test_entry["recall"] - _CLASS_TOLERANCE:
            continue
        from scipy.stats import fisher_exact  # Importing it takes longer than most evaluations.

        counts = [
            _count_outcomes(each["recall"], each["support"] * row_weight)
            for each in (entry, test_entry)
        ]
        if fisher_exact(counts, "less").pvalue < _SIGNIFICANCE_LEVEL / len(test_entries):
            descriptions.append(
                f"{format_value(entry['label'])} {format_percent(entry['recall'])} "
                f"({format_percent(test_entry['recall'])} on the test set)"
            )
    return _describe_classes("Recall has degraded", descriptions)


def _detect_class_coverage_degradation(
    metrics: Assessment, row_weight: float, card: Card
) -> _Degradation | None:
    """Compare each calibrated class's coverage with the nominal one, by a binomial test."""
    nominal = metrics["coverage"]["nominal"]
    labels = {entry["label"] for entry in card["classes"]} - {*card["uncalibrated_classes"]}
    descriptions = []
    for entry in metrics.get("per_class", ()):
        if entry["label"] not in labels or (coverage := entry["coverage"]) is None:
            continue
        counts = _count_outcomes(coverage, entry["support"] * row_weight)
        p_value = bdtr(counts[0], sum(counts), nominal - _CLASS_TOLERANCE)
        if p_value < _SIGNIFICANCE_LEVEL / len(labels):
            descriptions.append(f"{format_value(entry['label'])} {format_percent(coverage)}")
    subject = f"Class coverage is below the nominal {format_percent(nominal)}"
    return _describe_classes(subject, descriptions)


def _detect_excess_outliers(rate: float, sample_size: float, nominal: float) -> _Degradation | None:
    if compute_wilson_interval(rate, sample_size)[0] <= _OUTLIER_RATE_FACTOR * nominal:
        return None
    message = (
        f"{format_percent(rate)} of the rows are outliers, against a nominal rate of "
        f"{format_percent(nominal)}. Check the units and the source of the features."
    )
    return _Degradation(message, is_significant=True)


def _detect_excess_errors(metrics: Assessment, row_weight: float) -> _Degradation | None:
    """Compare the error rates of the automated rows with `max_error`, by a binomial test."""
    if (scores := metrics.get("abstention")) is None:
        return None
    entries = {
        f" for predictions of {format_value(label)}": entry
        for label, entry in scores.get("by_prediction", {}).items()
    } or {"": scores}
    descriptions = []
    for suffix, entry in entries.items():
        error_rate = entry["error_rate"] or 0.0
        counts = _count_outcomes(error_rate, entry["automated_rows"] * row_weight)
        p_value = bdtrc(counts[0] - 1, sum(counts), scores["max_error"])
        if p_value < _SIGNIFICANCE_LEVEL / len(entries):
            descriptions.append(format_percent(error_rate) + suffix)
    subject = f"The error rate of the automated rows exceeds {format_percent(scores['max_error'])}"
    return _describe_classes(subject, descriptions)


def _count_outcomes(success_rate: float, sample_size: float) -> tuple[int, int]:
    """Return the rounded numbers of successes and failures."""
    success_count = round(success_rate * sample_size)
    return success_count, round(sample_size) - success_count


def _describe_classes(subject: str, descriptions: list[str]) -> _Degradation | None:
    if not descriptions:
        return None
    unlisted_count = len(descriptions) - _MAX_LISTED_CLASSES
    suffix = f" and {unlisted_count:,} more" if unlisted_count > 0 else ""
    listed_text = ", ".join(descriptions[:_MAX_LISTED_CLASSES])
    return _Degradation(f"{subject}: {listed_text}{suffix}.", is_significant=True)
