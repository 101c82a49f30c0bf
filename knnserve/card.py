"""The model card: a model's configuration, training data and test metrics.

This module holds the types of the card's JSON and its HTML summary for notebooks. The class names
are OpenAPI schema names. A key is `NotRequired` if an earlier file format lacks it, or if it
applies only to some models.
"""

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from knnserve.io.sentinels import Sentinels
from knnserve.schema.category_encoder import Scalar
from knnserve.schema.feature import Feature
from knnserve.schema.target import Task
from knnserve.schema.validation_policy import Tolerance


class RowCounts(TypedDict):
    total: int
    #: The number of reference rows in the saved model.
    reference: int
    test: int


class MarkerEntry(TypedDict):
    """The tokens that denote missing or censored values, and the duration columns."""

    gap: list[str]
    below_limit: list[str]
    below_values: dict[str, float]
    durations: list[str]


def build_sentinel_entry(sentinels: Sentinels) -> MarkerEntry:
    """Return the card's `data.markers` entry for `sentinels`."""
    return {
        "gap": list(sentinels.missing_tokens),
        "below_limit": list(sentinels.below_limit_tokens),
        "below_values": dict(sentinels.below_limit_values),
        "durations": list(sentinels.duration_columns),
    }


class Data(TypedDict):
    gaps: int
    infinities: int
    repeated_rows: int
    unlabelled_rows: int
    group_column: str | None
    #: The column that orders the time series splits for selection, calibration and testing.
    time_column: NotRequired[str | None]
    split: dict[str, int]
    class_counts: NotRequired[dict[str, list[int]]]
    #: The sentinel tokens in numeric columns, if training found any.
    markers: NotRequired[MarkerEntry]


class IgnoredColumn(TypedDict):
    name: str
    reason: str


class ClassEntry(TypedDict):
    value: Scalar
    label: str


class FeatureEntry(TypedDict):
    name: str
    type: Literal["number", "category", "date", "text", "vector"]
    observed: NotRequired[list[float]]
    limits: NotRequired[list[float]]
    categories: NotRequired[list[Scalar]]
    #: For a date: the earliest and latest value, and the components that the embedding uses.
    span: NotRequired[list[str]]
    parts: NotRequired[list[str]]
    #: For timestamps: the IANA time zone of the training column, or else its UTC offsets.
    time_zone: NotRequired[str]
    utc_offsets: NotRequired[list[str]]
    #: For a text: the number of n-grams, and the name of the pretrained encoder if it has one.
    vocabulary_size: NotRequired[int]
    text_encoder: NotRequired[str]
    #: For a vector: its length.
    dimensions: NotRequired[int]
    nullable: bool
    #: The kinds of value that are accepted and flagged although no reference row has them.
    tolerates: NotRequired[list[Tolerance]]
    #: Its fraction of the squared distance between two reference rows.
    weight: float
    #: The permutation importance: the rise in RMSE or Brier score on the test set.
    importance: NotRequired[float]


def build_feature_entry(feature: Feature, weight: float, importance: float | None) -> FeatureEntry:
    """Return the card's entry for `feature`. Formats 1 and 2 have no `importance`."""
    entry = {
        "name": feature.name,
        "type": feature.type_name,
        "nullable": feature.nullable,
        "tolerates": list(feature.tolerates),
        "weight": weight,
    }
    if importance is not None:
        entry["importance"] = importance
    return cast(FeatureEntry, entry | feature.build_card_fields())


def rebuild_feature_entries(card: "Card", features: Iterable[Feature]) -> list[FeatureEntry]:
    """Return the entries of `features`, with the weights and importances that `card` has."""
    return [
        build_feature_entry(feature, entry["weight"], entry.get("importance"))
        for entry, feature in zip(card["features"], features, strict=True)
    ]


def rank_features(card: "Card") -> list[FeatureEntry]:
    """Return the card's features by descending importance, and then by descending weight."""
    return sorted(
        card["features"], key=lambda entry: (-entry.get("importance", 0), -entry["weight"])
    )


class Selected(TypedDict):
    k: int
    weights: str
    space: str
    #: For binary classification: the class predicted when its probability reaches `threshold`.
    positive: NotRequired[Scalar]
    threshold: NotRequired[float]


class Scores(TypedDict, total=False):
    """Metrics: `rmse`, `mae`, `mape` and `r2` for regression, and the others for classification."""

    accuracy: float
    precision_macro: float
    recall_macro: float
    f1_macro: float
    #: For a binary model: the rates of its positive class, and the mean cost if it has costs.
    precision: float
    recall: float
    false_positive_rate: float
    cost: float
    #: None if undefined: all rows have the same class, or no row has the positive class.
    auc: float | None
    average_precision: float | None
    log_loss: float
    brier: float
    rmse: float
    mae: float
    #: The mean absolute error as a fraction of the target, if every target is positive.
    mape: float
    r2: float


class CandidateEntry(Selected, Scores):
    loss: NotRequired[float]


class ClassScores(TypedDict):
    label: str
    support: int
    precision: float
    recall: float
    f1: float
    coverage: float | None


class Histogram(TypedDict):
    edges: list[float]
    #: Indexed as [actual bin][predicted bin].
    counts: list[list[int]]


class CalibrationBin(TypedDict):
    rows: int
    #: The mean predicted probability in the bin, and the observed rate.
    predicted: float
    observed: float
    interval: list[float]


class CalibrationCurve(TypedDict):
    #: The positive class. None for multiclass, where the curve uses each row's predicted class.
    label: str | None
    bins: list[CalibrationBin]


class Coverage(TypedDict):
    nominal: float
    measured: float
    mean_size: NotRequired[float]
    mean_width: NotRequired[float]


class AutomationScores(TypedDict):
    #: The number and the fraction of the rows that do not abstain.
    automated_rows: int
    automated: float
    #: The error rate of those rows. None if there are none.
    error_rate: float | None


class RiskCoveragePoint(AutomationScores):
    max_error: float


class AbstentionScores(RiskCoveragePoint):
    #: For two classes: the scores of the rows with each predicted label.
    by_prediction: NotRequired[dict[str, AutomationScores]]


class Abstention(TypedDict):
    max_error: float
    calibration_rows: int
    #: By predicted label, the probability below which a sample abstains. A prediction of any other
    #: label always abstains.
    min_probabilities: dict[str, float]


class Assessment(Scores):
    """A model's metrics on labelled rows that were not used to train it."""

    intervals: dict[str, list[float]]
    #: The metric on which the model is compared with the baseline.
    judged_by: NotRequired[str]
    calibration: NotRequired[CalibrationCurve]
    #: The number of rows whose true class has a predicted probability of 0.
    zero_shares: NotRequired[int]
    confusion: NotRequired[list[list[int]]]
    per_class: NotRequired[list[ClassScores]]
    predicted_vs_actual: NotRequired[Histogram]
    coverage: Coverage
    risk_coverage: NotRequired[list[RiskCoveragePoint]]
    #: The scores at the `max_error` that applies, if any.
    abstention: NotRequired[AbstentionScores]
    refused: float
    outliers: float


class Updates(TypedDict):
    """The changes that `add` and `remove` have made since training."""

    added: int
    removed: int
    #: The row number of the next added row.
    next_row: int
    #: The reasons to retrain, if any.
    retraining_due: list[str]


class RowStoreRevision(TypedDict):
    id: str
    revision: int


class RowRange(TypedDict):
    """The row numbers from `first_row` on, which the model `version` was the first to use."""

    first_row: int
    version: str


class Provenance(TypedDict):
    """How a model was made. It contains no path or user name, and does not affect the version."""

    created_at: str
    knnserve_version: str
    #: The training options by their Python names. None if they are unknown.
    options: dict[str, Any] | None
    #: A hash of the decoded rows that the model was trained on. None if they are unknown.
    data_sha256: str | None
    #: The model that `add`, `remove` or `retrain` started from.
    parent_version: str | None
    #: The ID of the lineage, which a model inherits from its parent.
    origin: str
    #: The row numbers that `add` and `retrain` have assigned since then, in ascending order.
    row_ranges: list[RowRange]
    #: The row store whose changes `retrain` has included, up to and including `revision`.
    row_store: RowStoreRevision | None


class Card(TypedDict):
    format: int
    name: str
    #: A hash of all state that affects predictions.
    version: str
    task: Task
    task_reason: str
    target: str
    #: True only for the built-in example, whose rows are public data.
    public: bool
    sklearn_version: str
    rows: RowCounts
    data: Data
    columns: list[str]
    ignored_columns: list[IgnoredColumn]
    classes: list[ClassEntry]
    features: list[FeatureEntry]
    range_margin: float
    search: str
    selection: str
    candidates: list[CandidateEntry]
    selected: Selected
    uncalibrated_classes: list[str]
    #: Present if the model has a default `max_error`.
    abstention: NotRequired[Abstention]
    outlier_rate: NotRequired[float]
    test: Assessment
    baseline: Scores
    beats_baseline: bool
    updates: NotRequired[Updates]
    provenance: NotRequired[Provenance]
    notes: list[str]


_MAX_SUMMARY_FEATURES = 10


def render_summary_html(card: Card) -> str:
    """Render the test metrics, most important features and notes of `card` for a notebook."""
    selected, row_counts, features = card["selected"], card["rows"], card["features"]
    description = (
        f"predicts {card['target']} by {card['task']}, from the {selected['k']} nearest of "
        f"{row_counts['reference']:,} reference rows in the {selected['space']} embedding. "
        f"Version {card['version']}."
    )
    test_metrics: Mapping[str, Any] = card["test"]
    metric_rows = [
        [
            name,
            _format_metric(test_metrics[name]),
            " to ".join(map(_format_metric, test_metrics["intervals"].get(name, ()))),
            _format_metric(baseline_value),
        ]
        for name, baseline_value in card["baseline"].items()
    ]
    metric_header = [f"On {row_counts['test']:,} test rows", "Model", "95% interval", "Baseline"]
    top_features = rank_features(card)[:_MAX_SUMMARY_FEATURES]
    feature_rows = [
        [
            entry["name"],
            entry["type"],
            _format_metric(entry.get("importance")),
            f"{entry['weight']:.1%}",
        ]
        for entry in top_features
    ]
    feature_header = [
        f"Most important of {len(features):,} features",
        "Type",
        "Importance",
        "Weight",
    ]
    return (
        f"<div><p><b>{escape(card['name'])}</b> {escape(description)}</p>"
        + _render_table(metric_header, metric_rows)
        + _render_table(feature_header, feature_rows)
        + "".join(f"<p>{escape(note)}</p>" for note in card["notes"])
        + "</div>"
    )


def _format_metric(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, int | float) else ""


def _render_table(header: list[str], rows: Iterable[list[str]]) -> str:
    body = "".join(_render_table_row("td", row) for row in rows)
    return f"<table><thead>{_render_table_row('th', header)}</thead><tbody>{body}</tbody></table>"


def _render_table_row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
