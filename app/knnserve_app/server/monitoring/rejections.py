"""Counts of the samples that fail validation, and their part in a live drift report.

A feed whose unit has changed is mostly rejected by the range check. The scored samples alone
would then show no drift.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from typing_extensions import TypedDict

from knnserve.drift.report_types import DriftReport, FeatureDrift
from knnserve.errors import MAX_VALIDATION_ISSUES, ValidationIssue
from knnserve.utils.arrays import FloatArray

#: A feature has drifted if it is invalid in this many samples, and in this fraction of all.
MIN_DRIFTED_COUNT, MIN_DRIFTED_FRACTION = 10, 0.05

# The counts are the number of rejected samples, then these three columns for each feature.
_BELOW_RANGE, _ABOVE_RANGE, _OTHER = range(3)
_COLUMN_COUNT = 3
_COLUMNS_BY_ISSUE_TYPE = {"greater_than_equal": _BELOW_RANGE, "less_than_equal": _ABOVE_RANGE}


class FeatureRejections(TypedDict):
    """A feature's invalid values. `other` counts missing, unknown and malformed ones."""

    name: str
    fraction: float
    below_range: int
    above_range: int
    other: int


class Rejections(TypedDict):
    """The samples that got no prediction because of an invalid feature value in their request."""

    rows: int
    features: list[FeatureRejections]


class RejectionCounter:
    """Converts validation issues to an array of counts, and such an array to `Rejections`."""

    def __init__(self, feature_names: Sequence[str]) -> None:
        self._feature_indices = {name: index for index, name in enumerate(feature_names)}
        self.size = 1 + _COLUMN_COUNT * len(feature_names)

    def count_request(
        self, issues: Sequence[ValidationIssue], sample_count: int | None
    ) -> FloatArray:
        """Return the counts of a rejected request that had `sample_count` samples, if known.

        Validation stops at `MAX_VALIDATION_ISSUES`, so the remaining samples are assumed to have
        the same rate of issues as those up to the last issue.
        """
        listed_count = 1 + max(issue.row or 0 for issue in issues)
        sample_count = max(sample_count or 0, listed_count)
        checked_count = listed_count if len(issues) == MAX_VALIDATION_ISSUES else sample_count
        counts = np.zeros(self.size)
        for issue in issues:
            if index := self._find_count_index(issue):
                counts[0] = sample_count
                counts[index] += sample_count / (1 if issue.row is None else checked_count)
        return counts

    def count_samples(self, issues_by_sample: Iterable[Sequence[ValidationIssue]]) -> FloatArray:
        """Return the counts of samples that were rejected individually."""
        indices = []
        for issues in issues_by_sample:
            if sample_indices := [*filter(None, map(self._find_count_index, issues))]:
                indices += [0, *sample_indices]
        return np.bincount(indices, minlength=self.size).astype(np.float64)

    def _find_count_index(self, issue: ValidationIssue) -> int | None:
        """Return the index that counts `issue`, or None if it concerns no feature of the model."""
        if issue.feature not in self._feature_indices:
            return None
        column = _COLUMNS_BY_ISSUE_TYPE.get(issue.type, _OTHER)
        return 1 + _COLUMN_COUNT * self._feature_indices[issue.feature] + column

    def summarize_counts(self, counts: FloatArray, scored_count: int) -> Rejections:
        """Describe `counts`, with the features that have invalid values, most frequent first."""
        rejected_count = round(counts[0])
        table = counts[1:].reshape(-1, _COLUMN_COUNT).round().astype(int).tolist()
        features = [
            FeatureRejections(
                name=name,
                fraction=min(1.0, sum(row) / (scored_count + rejected_count)),
                below_range=row[_BELOW_RANGE],
                above_range=row[_ABOVE_RANGE],
                other=row[_OTHER],
            )
            for name, row in zip(self._feature_indices, table, strict=True)
            if any(row)
        ]
        features.sort(key=lambda feature: -feature["fraction"])
        return {"rows": rejected_count, "features": features}


def apply_rejections(report: DriftReport, rejections: Rejections) -> DriftReport:
    """Return `report` with each frequently rejected feature marked as drifted and listed first."""
    remaining = {feature["name"]: feature for feature in report["features"]}
    drifted = [
        _mark_rejected(remaining.pop(entry["name"]), entry)
        for entry in rejections["features"]
        if entry["fraction"] >= MIN_DRIFTED_FRACTION
        and entry["below_range"] + entry["above_range"] + entry["other"] >= MIN_DRIFTED_COUNT
    ]
    if not drifted:
        return report
    note = (
        f"Validation rejected {rejections['rows']:,} samples. "
        "The histograms and the estimated scores describe only the accepted ones."
    )
    return {
        **report,
        "drifted": True,
        "estimate_reliable": False,
        "features": [*drifted, *remaining.values()],
        "notes": [note, *report["notes"]],
    }


def _mark_rejected(feature: FeatureDrift, entry: FeatureRejections) -> FeatureDrift:
    _, cause = max(
        (entry["below_range"], "below the valid range"),
        (entry["above_range"], "above the valid range"),
        (entry["other"], "missing, unknown or malformed"),
    )
    return {
        **feature,
        "drifted": True,
        "distance": max(feature["distance"], entry["fraction"]),
        "reason": "rejected",
        "description": f"{entry['fraction']:.0%} rejected, mainly as {cause}",
    }
