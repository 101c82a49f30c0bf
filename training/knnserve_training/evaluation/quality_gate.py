"""The quality gate: metric requirements, and comparison with a champion model.

Binary models that have misclassification costs are compared by their mean cost.
"""

import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from knnserve.card import Assessment, Card
from knnserve.errors import GateError, KnnserveError, format_option, format_suggestion, format_value
from knnserve.inference.predictor import Predictor
from knnserve.io import Table
from knnserve.model import Model
from knnserve.schema.category_encoder import CategoryEncoder
from knnserve.schema.target import Target
from knnserve.schema.validation_policy import TOLERANCES
from knnserve.utils.arrays import BoolArray, FloatArray
from knnserve.utils.text_normalization import normalize_column_name
from knnserve.validation.table_input import decode_table, decode_targets
from knnserve_training.data.splits import compute_duplicate_mask
from knnserve_training.evaluation.formatting import (
    METRIC_NAMES,
    RATE_METRICS,
    extract_metrics,
    format_distinct_values,
    format_metric_values,
    format_number,
)
from knnserve_training.evaluation.metrics import compute_metrics
from knnserve_training.evaluation.task_metrics import ErrorCosts, get_error_costs

#: With fewer rows, sampling noise would determine which model is better.
MIN_COMPARISON_ROWS = 20

_REQUIREMENT_PATTERN = re.compile(r"\s*(\w+)\s*([<>]=?)\s*([^\s%]+)\s*(%?)\s*")
_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_REGRESSION_METRICS = ("rmse", "mae", "mape", "r2")
#: What a model and its rows need in order to have a metric.
_PRECONDITIONS = {
    "mape": "positive targets",
    "cost": "a binary model trained with misclassification costs",
    **dict.fromkeys(RATE_METRICS, "a binary model, and rows of both classes"),
}
_TASK_INDEPENDENT_METRICS = ("coverage", "refused", "outliers")


@dataclass(frozen=True)
class GateResult:
    """The result of one check of the quality gate."""

    passed: bool
    message: str


#: Runs every check of a quality gate on a model and its metrics.
GateEvaluator = Callable[[Predictor, Assessment], list[GateResult]]


@dataclass(frozen=True)
class MetricRequirement:
    """A bound on one metric, such as `auc>=0.8`."""

    metric_name: str
    comparison_operator: str
    bound: float

    @classmethod
    def from_string(cls, text: str) -> "MetricRequirement":
        """Parse `text`, whose bound may be a percentage. Raises KnnserveError if it is invalid."""
        match = _REQUIREMENT_PATTERN.fullmatch(text)
        bound = _parse_bound(match[3], is_percentage=bool(match[4])) if match else math.nan
        if not match or not math.isfinite(bound):
            raise KnnserveError(
                f"{format_option('require')}: expected a metric, >= or <=, and a number, such as "
                f"'auc>=0.8', found {format_value(text)}. In a shell, put it in quotes."
            )
        name = match[1].lower()
        valid_names = [*METRIC_NAMES, *_TASK_INDEPENDENT_METRICS]
        if name not in valid_names:
            raise KnnserveError(
                f"{format_option('require')}: expected one of {', '.join(valid_names)}, "
                f"found {format_value(name)}" + (format_suggestion(name, valid_names) or ".")
            )
        return cls(name, match[2], bound)

    def __str__(self) -> str:
        return f"{self.metric_name}{self.comparison_operator}{self.bound:.12g}"

    def check_metrics(self, metrics: Assessment) -> GateResult:
        """Return whether `metrics` satisfy this requirement. An undefined metric fails it."""
        values = extract_metrics(metrics) | {
            "coverage": metrics["coverage"]["measured"],
            "refused": metrics["refused"],
            "outliers": metrics["outliers"],
        }
        actual = values.get(self.metric_name)
        if actual is None:
            message = f"Requirement {self}: {self.metric_name} is undefined on the evaluated rows."
            if precondition := _PRECONDITIONS.get(self.metric_name):
                message += f" It requires {precondition}."
            return GateResult(False, message)
        passed = _OPERATORS[self.comparison_operator](actual, self.bound)
        return GateResult(passed, f"Requirement {self}: {self.metric_name} is {actual:.12g}.")


@dataclass(frozen=True)
class QualityGate:
    """The conditions that a model must satisfy before it is saved."""

    requirements: tuple[MetricRequirement, ...] = ()
    champion_model: Model | None = None

    @classmethod
    def from_options(cls, require: Iterable[str], champion: Model | None) -> "QualityGate":
        """Parse `require`, in which each string holds one or more comma-separated requirements."""
        expressions = (expression for text in require for expression in str(text).split(","))
        return cls(tuple(map(MetricRequirement.from_string, expressions)), champion)

    def build_evaluator(self, target: Target, table: Table | None) -> GateEvaluator:
        """Return the function that checks a model of `target`, evaluated on rows of `table`.

        A check that could never be evaluated raises KnnserveError now, before training starts.
        """
        is_regression = target.task == "regression"
        for requirement in self.requirements:
            if requirement.metric_name in _TASK_INDEPENDENT_METRICS:
                continue
            if (requirement.metric_name in _REGRESSION_METRICS) != is_regression:
                raise KnnserveError(
                    f"{format_option('require')}: {format_value(target.name)} is predicted by "
                    f"{target.task}, which has no {requirement.metric_name}. Require another "
                    "metric."
                )
            if requirement.metric_name in (*RATE_METRICS, "cost") and len(target.classes) != 2:
                raise KnnserveError(
                    f"{format_option('require')}: expected 2 classes for "
                    f"{requirement.metric_name}, found {len(target.classes):,}. Require a macro "
                    "average, such as recall_macro."
                )
        compare = (
            None
            if self.champion_model is None
            else _prepare_comparison(self.champion_model, target, table)
        )

        def run_checks(model: Predictor, metrics: Assessment) -> list[GateResult]:
            results = [requirement.check_metrics(metrics) for requirement in self.requirements]
            return results if compare is None else [*results, compare(model)]

        return run_checks


def enforce_quality_gate(results: Sequence[GateResult]) -> None:
    """Raise GateError with the messages of the failed `results`, if there are any."""
    if messages := [result.message for result in results if not result.passed]:
        raise GateError(" ".join(messages))


def is_same_target(first: Target, second: Target) -> bool:
    """Return whether two targets have the same normalised name and the same task."""
    has_same_name = normalize_column_name(first.name) == normalize_column_name(second.name)
    return has_same_name and first.task == second.task


def compute_baseline_grade(card: Card) -> int:
    """Return 2 if the model significantly outperforms its baseline, 1 if insignificantly, or 0."""
    if not card["beats_baseline"]:
        return 0
    name = card["test"].get("judged_by") or ("accuracy" if card["classes"] else "rmse")
    lower, upper = card["test"]["intervals"][name]
    return 1 if lower <= extract_metrics(card["baseline"])[name] <= upper else 2


def _parse_bound(text: str, *, is_percentage: bool) -> float:
    """Return `text` as a number, or NaN if it is not one."""
    try:
        return float(text) / (100 if is_percentage else 1)
    except ValueError:
        return math.nan


def _prepare_comparison(
    champion: Model, target: Target, table: Table | None
) -> Callable[[Predictor], GateResult]:
    """Validate `champion`, and return the function that compares a model with it on `table`."""
    if table is None:
        raise KnnserveError(
            f"{format_option('must_beat')}: expected a labelled table on which to compare the "
            f"models, found none. Pass a table, or omit this option."
        )
    if not is_same_target(champion.target, target):
        raise KnnserveError(
            f"{format_option('must_beat')}: expected a {target.task} model with the target "
            f"{format_value(target.name)}, found a {champion.target.task} model with the target "
            f"{format_value(champion.target.name)}."
        )
    return partial(_compare_models, champion, table, _encode_unseen_rows(champion, table))


def _compare_models(
    champion: Model, table: Table, champion_rows: tuple[FloatArray, BoolArray], model: Predictor
) -> GateResult:
    """Compare `model` with `champion` on the labelled rows that are valid and unseen for both."""
    values, is_unseen = _encode_unseen_rows(model, table)
    champion_values, is_unseen_by_champion = champion_rows
    targets = decode_targets(model.schema, model.target, table)
    row_mask = is_unseen & is_unseen_by_champion & ~targets.unlabeled_mask
    row_count = int(row_mask.sum())
    champion_name = f"version {champion.card['version']}"
    if row_count < MIN_COMPARISON_ROWS:
        return GateResult(
            False,
            f"Too few rows to compare the model with {champion_name}: expected at least "
            f"{MIN_COMPARISON_ROWS} that neither model contains, found {row_count}. "
            "Compare the models with `knnserve evaluate` on newer rows.",
        )
    y_true = targets.values[row_mask]
    y_pred = model.predict_batch(values[row_mask]).predictions
    y_champion = champion.predict_batch(champion_values[row_mask]).predictions
    class_count, costs = 0, None
    if model.classes:
        # The common numbering has the model's classes, then those that only the champion has, and
        # then one class for labels that neither has.
        class_mapping = _map_champion_classes(model, champion)
        class_count = len(model.classes) + len(class_mapping) + 1
        champion_targets = decode_targets(champion.schema, champion.target, table).values[row_mask]
        champion_codes = np.nan_to_num(champion_targets, nan=-1).astype(np.int64)
        fallback_codes = np.append(class_mapping, class_count - 1)[champion_codes]
        y_true = np.where(np.isnan(y_true), fallback_codes, y_true)
        y_champion = class_mapping[y_champion]
        identity_mapping = np.arange(class_count, dtype=np.float64)
        known_costs = [
            get_error_costs(model.state.definition.vote_config, identity_mapping),
            get_error_costs(champion.state.definition.vote_config, class_mapping),
        ]
        # Explicit costs take precedence over inferred ones, and then the model's do.
        costs = max(filter(None, known_costs), key=lambda entry: entry.is_explicit, default=None)
    passed, summary = _compare_predictions(y_true, (y_pred, y_champion), class_count, costs)
    return GateResult(
        passed,
        f"The model {'outperforms' if passed else 'does not outperform'} {champion_name}: "
        f"{summary}, on {row_count:,} rows that neither model contains.",
    )


def _map_champion_classes(model: Predictor, champion: Model) -> FloatArray:
    """Return each champion class's index in `model`, or a new index if `model` lacks it."""
    indices = np.array([*map(CategoryEncoder(model.classes, ()).encode_value, champion.classes)])
    return np.where(np.isfinite(indices), indices, len(model.classes) + np.arange(len(indices)))


def _compare_predictions(
    y_true: FloatArray,
    predictions: Sequence[FloatArray],
    class_count: int,
    costs: ErrorCosts | None,
) -> tuple[bool, str]:
    """Return whether the first of two `predictions` is better, and a summary of both metrics.

    The metric is the mean cost if there are `costs`, and otherwise macro F1 or RMSE.
    """
    if costs is None:
        name = "f1_macro" if class_count else "rmse"
        values = [compute_metrics(y_true, y_pred, class_count)[name] for y_pred in predictions]
        is_better = values[0] > values[1] if class_count else values[0] < values[1]
        display_name, formatted = METRIC_NAMES[name], format_metric_values(name, values)
    else:
        values = [float(costs.compute_row_costs(y_true, y_pred).mean()) for y_pred in predictions]
        is_better = values[0] < values[1]
        display_name = (
            f"mean cost ({costs.false_negative_cost:.4g}:{costs.false_positive_cost:.4g})"
        )
        formatted = format_distinct_values(values, format_number, 3)
    return is_better, f"{display_name} {' against '.join(formatted)}"


def _encode_unseen_rows(model: Predictor, table: Table) -> tuple[FloatArray, BoolArray]:
    """Return the encoded `table`, and a mask of its valid rows that match no reference row."""
    batch = decode_table(model.state.definition.replace_validation_policy(TOLERANCES).schema, table)
    is_seen = compute_duplicate_mask(batch.values, model.state.reference_values)
    return batch.values, batch.accepted_mask & ~is_seen
