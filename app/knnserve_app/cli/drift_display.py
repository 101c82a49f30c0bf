"""The terminal summary of `knnserve drift`."""

from knnserve.drift.report_types import DriftReport, FeatureDrift
from knnserve.utils.text_normalization import format_count
from knnserve_app.cli.display import print_line, print_notes, print_table
from knnserve_training.evaluation.formatting import format_percent
from knnserve_training.report import drift_summary

_MAX_FEATURES = 10
_MAX_RELATIONS = 3


def print_drift(report: DriftReport) -> None:
    print_line(
        f"Compared {format_count(report['rows'], 'row')} with the "
        f"{report['reference_rows']:,} reference rows of version {report['model_version']}."
    )
    if estimates := drift_summary.format_estimates(report):
        title = "Estimated scores" + ("" if report["estimate_reliable"] else " (unreliable)")
        print_table(title, ["score", "estimate", "95% interval", "reference"], estimates)

    print_line(f"\n{drift_summary.format_drift_status(report)}", style="bold")
    features = drift_summary.list_drifted_features(report)
    for feature in features[:_MAX_FEATURES]:
        print_line(_format_feature(feature))
    if len(features) > _MAX_FEATURES:
        print_line(f"and {len(features) - _MAX_FEATURES:,} more, which --json lists")

    novelty = " The rows are unusually far from the reference rows." * report["novelty"]["drifted"]
    print_line(f"\nOutliers: {format_percent(report['outlier_rate'])}.{novelty}")
    for relation in report["relations"][:_MAX_RELATIONS]:
        print_line(
            f"The correlation of {' and '.join(relation['features'])} changed from "
            f"{relation['reference']:z.2f} to {relation['current']:z.2f}."
        )
    print_notes(report["notes"])


def _format_feature(feature: FeatureDrift) -> str:
    counts = {"missing": feature["missing"], "unknown": feature["unknown"]}
    details = [
        f"distance {feature['distance']:.2f}",
        f"importance {format_percent(feature['importance'])}",
        *(f"{count:,} {kind}" for kind, count in counts.items() if count),
    ]
    return f"- {feature['name']}: {feature['description']} ({', '.join(details)})"
