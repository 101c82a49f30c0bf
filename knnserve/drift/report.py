"""The drift report: a pure function of a reference and an array of counts."""

import math
from functools import partial
from itertools import pairwise

import numpy as np

from knnserve.drift.binning import OTHER_LABEL
from knnserve.drift.estimation import RegressionEstimator
from knnserve.drift.features import compare_feature
from knnserve.drift.kernel import CELL_SHAPE, NOVELTY_EDGES, PREDICTED_COUNT
from knnserve.drift.reference import CountViews, DriftReference
from knnserve.drift.report_types import DistributionDrift, DriftReport, FeatureDrift, RelationDrift
from knnserve.drift.two_sample import (
    MIN_ROW_COUNT,
    NO_EVIDENCE,
    SampleSizes,
    build_distribution_drift,
    compare_histograms,
    compare_proportions,
    compute_distance,
    normalize_counts,
)
from knnserve.errors import format_value
from knnserve.utils.arrays import FloatArray

# Bonferroni's correction gives the features 80% of the significance level, and the relations and
# the novelty 10% each.
_FEATURE_FRACTION, _RELATION_FRACTION, _NOVELTY_FRACTION = 0.8, 0.1, 0.1
#: Novelty is calibrated on folds and rescaled to the final model, so it has an error of its own.
_MIN_NOVELTY_EFFECT_SIZE = 0.5
#: Only the fractions of rows above these many of the highest `NOVELTY_EDGES` are tested.
_NOVELTY_TAIL_COUNT = 4
#: With this fraction of its values out of range, a time feature can explain novel rows.
_MIN_ADVANCED_FRACTION = 0.05
_MAX_LISTED_CLASSES = 20
#: A feature with one of these reasons no longer means what it did in training.
_CORRUPTION_REASONS = frozenset({"constant", "missing", "unknown", "scaled"})
#: The estimate is unreliable if corrupted values affect this fraction of the model's importance.
_MAX_CORRUPTED_IMPORTANCE = 0.01

_CONCEPT_DRIFT_NOTE = (
    "The estimated scores assume that the relation between the features and the target is "
    "unchanged. Only labels can show a change in it."
)
_NO_ESTIMATE_NOTE = (
    "No score is estimated, because the model has no held-out predictions, as in files of formats "
    "1 and 2. Train it again."
)


def build_report(reference: DriftReference, counts: FloatArray) -> DriftReport:
    """Compare the rows that were accumulated into `counts` with `reference`.

    Parameters
    ----------
    reference : DriftReference
    counts : ndarray of shape (reference.size,)
        Any sum of arrays that `reference` has accumulated rows into.

    Returns
    -------
    DriftReport
        A JSON object without NaN or infinity, even for no rows.
    """
    views = reference.split_counts(counts)
    features = _compare_features(reference, views)
    relations = _compare_relations(reference, views, features)
    novelty = _compare_novelty(reference, views.novelty)
    features = sorted(features, key=partial(_compute_severity, len(features)), reverse=True)
    estimator, scores = reference.estimator, {}
    if estimator and views.cells.max() >= 1:
        shift = max(entry["distance"] * entry["drifted"] for entry in features)
        scores = estimator.estimate_scores(views.cells, views.classes[:-1], shift)
    unreliable_reason = _find_unreliable_reason(features, novelty) if scores else None
    if unreliable_reason:
        # Distant rows often get unanimous votes, which would give a narrow interval near 100%.
        for score in scores.values():
            bounds = [*score["interval"], score["reference"]]
            score["interval"] = [min(bounds), max(bounds)]
    if _has_time_advanced(features, views.row_count):
        # Time explains the novelty, so it is no drift, although it makes the estimate unreliable.
        novelty["drifted"] = False
    notes = []
    if views.row_count < MIN_ROW_COUNT:
        notes.append(f"Drift is tested only in {MIN_ROW_COUNT} or more rows.")
    if unreliable_reason:
        notes.append(f"The estimated scores are unreliable, because {unreliable_reason}.")
    if scores or not estimator:
        notes.append(_CONCEPT_DRIFT_NOTE if scores else _NO_ESTIMATE_NOTE)
    return DriftReport(
        model_version=reference.model_version,
        rows=round(views.row_count),
        predicted_rows=round(views.novelty.sum()),
        reference_rows=reference.row_count,
        drifted=bool(relations) or any(entry["drifted"] for entry in (*features, novelty)),
        estimated_scores=scores,
        estimate_reliable=bool(scores) and not unreliable_reason,
        features=features,
        relations=relations,
        novelty=novelty,
        outlier_rate=round(views.outlier_count / max(float(views.novelty.sum()), 1), 6),
        predictions=_compare_predictions(reference, views),
        notes=notes,
    )


def _compare_features(reference: DriftReference, views: CountViews) -> list[FeatureDrift]:
    triples = zip(reference.features, views.features, reference.importances.tolist(), strict=True)
    return [
        compare_feature(
            feature_reference,
            counts,
            importance=importance,
            is_time=feature_reference.feature.name in reference.time_names,
            test_count=len(reference.features) / _FEATURE_FRACTION,
        )
        for feature_reference, counts, importance in triples
    ]


def _compute_severity(feature_count: int, entry: FeatureDrift) -> tuple[bool, float]:
    """Return the sort key. A large change in an unimportant feature outranks a marginal one."""
    return entry["drifted"], entry["distance"] * math.sqrt(entry["importance"] + 1 / feature_count)


def _compare_relations(
    reference: DriftReference, views: CountViews, features: list[FeatureDrift]
) -> list[RelationDrift]:
    """Return the changed relations, except those that a feature's own change explains."""
    changed = []
    for relation, counts in zip(reference.relations, views.relations, strict=True):
        entries = [features[index] for index in relation.feature_indices]
        if views.row_count < MIN_ROW_COUNT or any(e["drifted"] or e["is_time"] for e in entries):
            continue
        effect = max(reference.features[index].design_effect for index in relation.feature_indices)
        sizes = SampleSizes(relation.counts.sum() / effect, max(views.row_count / effect, 1))
        evidence = relation.compare_counts(counts, sizes)
        if evidence.adjust_p_values(len(reference.relations) / _RELATION_FRACTION).is_drift:
            changed.append(
                RelationDrift(
                    features=[entry["name"] for entry in entries],
                    reference=round(relation.compute_correlation(relation.counts), 2),
                    current=round(relation.compute_correlation(counts), 2),
                )
            )
    return sorted(changed, key=lambda entry: -abs(entry["current"] - entry["reference"]))


def _compute_sample_sizes(
    reference: DriftReference, reference_counts: FloatArray, counts: FloatArray
) -> SampleSizes:
    """Return the sizes for a model output, which is taken to be as clustered as the features."""
    effects = [feature.design_effect for feature in reference.features]
    effect = max(float(reference.importances @ effects), 1)
    return SampleSizes(*(max(array.sum() / effect, 1) for array in (reference_counts, counts)))


def _compare_novelty(reference: DriftReference, counts: FloatArray) -> DistributionDrift:
    """Test only for an excess of novel rows, since rows that resemble the reference do no harm."""
    expected, current = map(normalize_counts, (reference.novelty_counts, counts))
    expected_tails, tails = (np.cumsum(array[::-1]) for array in (expected, current))
    tails = np.maximum(tails, expected_tails)
    evidence = NO_EVIDENCE
    if counts.sum() >= MIN_ROW_COUNT:
        evidence = compare_proportions(
            expected_tails[:_NOVELTY_TAIL_COUNT],
            tails[:_NOVELTY_TAIL_COUNT],
            _compute_sample_sizes(reference, reference.novelty_counts, counts),
            _MIN_NOVELTY_EFFECT_SIZE,
        ).adjust_p_values(1 / _NOVELTY_FRACTION)
    labels = [f"{low:g} to {high:g}" for low, high in pairwise([0, *NOVELTY_EDGES, 1])]
    distance = float((tails - expected_tails).max())
    return build_distribution_drift(labels, expected, current, distance, evidence)


def _has_time_advanced(features: list[FeatureDrift], row_count: float) -> bool:
    """Return whether a numeric time feature, such as a year, has left its reference range."""
    return any(
        entry["is_time"] and entry["out_of_range"] >= _MIN_ADVANCED_FRACTION * row_count
        for entry in features
    )


def _compare_predictions(reference: DriftReference, views: CountViews) -> DistributionDrift | None:
    if (estimator := reference.estimator) is None:
        return None
    if isinstance(estimator, RegressionEstimator):
        labels, reference_counts = list(estimator.labels), estimator.prediction_counts
        counts = views.cells.reshape(CELL_SHAPE).sum(axis=(0, 2))[: len(labels)]
        ordered_bin_count = len(labels)
    else:
        labels = [*reference.definition.target.labels, OTHER_LABEL]
        reference_counts = np.append(estimator.prediction_counts, 0)
        counts, ordered_bin_count = views.classes[:, PREDICTED_COUNT], 0
    expected, current = map(normalize_counts, (reference_counts, counts))
    evidence = NO_EVIDENCE
    if counts.sum() >= MIN_ROW_COUNT:
        sizes = _compute_sample_sizes(reference, reference_counts, counts)
        evidence = compare_histograms(expected, current, sizes, ordered_bin_count)
    distance = compute_distance(expected, current, ordered_bin_count)
    if not ordered_bin_count and len(labels) > _MAX_LISTED_CLASSES + 1:
        order = np.argsort(-np.maximum(expected, current), kind="stable")
        labels = [labels[index] for index in order[:_MAX_LISTED_CLASSES]]
        labels += [OTHER_LABEL] * (len(order) - len(labels))
        expected, current = expected[order], current[order]
    return build_distribution_drift(labels, expected, current, distance, evidence)


def _find_unreliable_reason(features: list[FeatureDrift], novelty: DistributionDrift) -> str | None:
    """Return why the held-out errors do not apply to the current rows, or None if they do."""
    if novelty["drifted"]:
        return "many of the rows lie outside the reference rows"
    corrupted = [entry for entry in features if entry["reason"] in _CORRUPTION_REASONS]
    if sum(e["importance"] * e["distance"] for e in corrupted) < _MAX_CORRUPTED_IMPORTANCE:
        return None
    name = max(corrupted, key=lambda entry: entry["importance"] * entry["distance"])["name"]
    return f"the model depends on {format_value(name)}, whose values appear to be corrupted"
