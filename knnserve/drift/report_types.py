"""The JSON object of `knnserve drift` and `GET /drift`. Class names are OpenAPI schema names."""

from typing import Literal

from typing_extensions import TypedDict

DriftReason = Literal[
    "constant", "missing", "unknown", "scaled", "shifted", "categories", "distribution", "rejected"
]


class DriftHistogram(TypedDict):
    """The fraction of the reference rows and of the current rows in each bin."""

    labels: list[str]
    reference: list[float]
    current: list[float]


class DistributionDrift(TypedDict):
    #: Whether the change is both significant and large enough to matter.
    drifted: bool
    #: From 0 to 1: the fraction of the rows that moved.
    distance: float
    #: Corrected for the number of tests.
    p_value: float
    histogram: DriftHistogram


class FeatureDrift(DistributionDrift):
    name: str
    type: Literal["number", "category", "date", "text", "vector"]
    #: Its fraction of the model's permutation importance.
    importance: float
    #: Whether it moves with time by nature, so that only missing and unknown values are tested.
    is_time: bool
    #: Numbers of current rows. Unknown values include those that cannot be parsed.
    missing: int
    unknown: int
    out_of_range: int
    #: The kind of change and a phrase that describes it. None unless the feature has drifted.
    reason: DriftReason | None
    description: str | None


class RelationDrift(TypedDict):
    """Two features that have not drifted, but whose correlation has changed."""

    features: list[str]
    reference: float
    current: float


class EstimatedScore(TypedDict):
    value: float
    #: The 95% interval of the score on the current rows.
    interval: list[float]
    #: The score of the model's held-out predictions.
    reference: float


class DriftReport(TypedDict):
    """A comparison of unlabelled rows with a model's reference rows."""

    model_version: str
    rows: int
    #: The number of rows that `estimated_scores`, `novelty` and `predictions` describe.
    predicted_rows: int
    reference_rows: int
    #: Whether a feature, a relation or the novelty has drifted.
    drifted: bool
    #: By the card's metric names, beginning with `accuracy` or `rmse`. Empty if unavailable.
    estimated_scores: dict[str, EstimatedScore]
    estimate_reliable: bool
    #: All features, worst first.
    features: list[FeatureDrift]
    #: The changed relations, worst first.
    relations: list[RelationDrift]
    #: It drifts if the rows are farther from the reference rows than held-out rows are.
    novelty: DistributionDrift
    outlier_rate: float
    #: It does not affect `drifted`. None if the model has no held-out predictions.
    predictions: DistributionDrift | None
    notes: list[str]
