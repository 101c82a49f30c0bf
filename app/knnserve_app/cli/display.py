"""Terminal output: progress, the model card and evaluation results."""

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap
from typing import TYPE_CHECKING, TypeVar

from rich import box
from rich.table import Table
from rich.text import Text

from knnserve.card import (
    AbstentionScores,
    Assessment,
    AutomationScores,
    CalibrationCurve,
    Card,
    ClassScores,
    FeatureEntry,
    Scores,
)
from knnserve.utils.text_normalization import format_count
from knnserve_app.console import stdout_console
from knnserve_training.evaluation.formatting import (
    METRIC_NAMES,
    RATE_METRICS,
    extract_metrics,
    format_metric_values,
    format_percent,
    format_range_bounds,
)
from knnserve_training.report import card_summary

if TYPE_CHECKING:
    from knnserve_training.evaluation.subgroups import SubgroupScores
    from knnserve_training.evaluation.table_evaluation import Evaluation

ResultT = TypeVar("ResultT")

_DECIMALS = 4
_MAX_TABLE_ROWS = 60
_MAX_CANDIDATES = 16
_MAX_CONFUSION_CLASSES = 12
_SUBGROUP_METRICS = ("accuracy", "f1_macro", *RATE_METRICS, "cost", "rmse", "mae", "mape")


def print_result(result: ResultT, as_json: bool, print_tables: Callable[[ResultT], None]) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print_tables(result)


def print_card(card: Card) -> None:
    rows, data, selected = card["rows"], card["data"], card["selected"]
    print_line(f"Model {card['name']}, version {card['version']}", style="bold")
    print_line(f"Predicts {card['target']} by {card['task']}: {card['task_reason'].rstrip('.')}.")
    print_line(
        f"Data: {rows['total']:,} rows, {format_count(len(card['features']), 'feature')}; "
        f"missing values: {data['gaps']:,}, infinities: {data['infinities']:,}, "
        f"duplicate rows: {data['repeated_rows']:,}, "
        f"unlabelled rows: {data['unlabelled_rows']:,}."
    )
    _print_features(card)
    _print_split(card)
    _print_candidates(card)
    print_line(
        f"\nSelected K={selected['k']}, {selected['weights']} weights, "
        f"{selected['space']} embedding; {rows['reference']:,} reference rows."
    )
    if decision := card_summary.format_decision_threshold(card):
        print_line("Predicts {} when its probability is at least {}.".format(*decision))
    _print_scores(f"Scores on {rows['test']:,} test rows", card["test"], card["baseline"])
    print_notes(card["notes"])


def print_evaluation(evaluation: "Evaluation") -> None:
    print_line(f"Model {evaluation['name']}, version {evaluation['version']}", style="bold")
    _print_scores(
        f"Scores on {format_count(evaluation['rows']['scored'], 'row')}",
        evaluation,
        evaluation["baseline"],
    )
    if "groups" in evaluation:
        _print_subgroups(evaluation["groups"], extract_metrics(evaluation))
    print_notes(evaluation["notes"])


def _print_subgroups(subgroups: list["SubgroupScores"], overall_metrics: dict[str, float]) -> None:
    names = [name for name in _SUBGROUP_METRICS if name in overall_metrics]
    if "recall" in names:
        names.remove("f1_macro")

    def format_row(subgroup: "SubgroupScores") -> list[str]:
        metrics = extract_metrics(subgroup)
        return [
            subgroup["value"] or "(empty)",
            f"{subgroup['rows']:,}",
            *(_format_metric(name, metrics[name]) if name in metrics else "" for name in names),
            format_percent(subgroup["coverage"]["measured"]),
        ]

    headers = ["value", "rows", *(METRIC_NAMES[name] for name in names), "coverage"]
    print_table("By subgroup", headers, map(format_row, subgroups))


def print_notes(notes: Sequence[str]) -> None:
    if notes:
        stdout_console.print()
    for note in notes:
        print_line(f"Note: {note}")


def _print_features(card: Card) -> None:
    def format_row(feature: FeatureEntry, importance: str) -> list[str]:
        if feature["type"] == "category":
            ranges = [format_count(len(feature["categories"]), "category", "categories"), ""]
        elif feature["type"] == "date":
            ranges = [" to ".join(end[:10] for end in feature["span"]), "any date"]
        elif feature["type"] == "text":
            ranges = [format_count(feature["vocabulary_size"], "n-gram"), "any text"]
        elif feature["type"] == "vector":
            ranges = [format_count(feature["dimensions"], "dimension"), "any vector"]
        else:
            ranges = [
                " to ".join(format_range_bounds(bounds))
                for bounds in (feature["observed"], feature["limits"])
            ]
        if {"categories", "limits"} & {*feature.get("tolerates", ())}:
            ranges[1] = f"any {feature['type']}"
        weight, nullable = format_percent(feature["weight"]), "yes" if feature["nullable"] else ""
        return [feature["name"], *ranges, importance, weight, nullable]

    headers = ["feature", "observed", "limits", "importance", "weight", "nullable"]
    print_table("Features", headers, starmap(format_row, card_summary.list_ranked_features(card)))
    if ignored := card["ignored_columns"]:
        rows = ([column["name"], column["reason"]] for column in ignored)
        print_table("Ignored columns", ["column", "reason"], rows, left_aligned_count=2)


def _print_split(card: Card) -> None:
    data = card["data"]
    counts = data.get("class_counts", {}).values()
    class_rows = list(zip((entry["label"] for entry in card["classes"]), *counts, strict=True))
    rows = [("all rows", *data["split"].values()), *class_rows]
    headers = ["", "total", *data["split"]]
    cells = [
        [label, *(f"{n:,}" for n in (sum(split_counts), *split_counts))]
        for label, *split_counts in rows
    ]
    if card["search"] == "thorough":
        headers = ["", "total", "reference", "test"]
        cells = [
            [label, f"{train + validation + test:,}", f"{train + validation:,}", f"{test:,}"]
            for label, train, validation, test in rows
        ]
    print_table("Split", headers, cells)


def _print_candidates(card: Card) -> None:
    candidates, title = card["candidates"], f"Candidates, scored by {card['selection']}"
    if len(candidates) > _MAX_CANDIDATES:
        title = (
            f"Best of {len(candidates)} candidates for each embedding, "
            f"scored by {card['selection']}"
        )
        candidates = card_summary.get_best_per_embedding(card)
    selected = card_summary.get_selected_candidate(card)
    rows = (
        [
            *(entry["space"], entry["weights"], str(entry["k"])),
            *(
                _format_metric(name, value)
                for name, value in card_summary.get_candidate_metrics(entry).items()
            ),
            "selected" if entry is selected else "",
        ]
        for entry in candidates
    )
    names = [
        card_summary.CANDIDATE_METRIC_NAMES[key]
        for key in card_summary.get_candidate_metrics(selected)
    ]
    print_table(title, ["embedding", "weights", "K", *names, ""], rows, left_aligned_count=2)


def _print_scores(title: str, scores: Assessment, baseline: Scores) -> None:
    lines = card_summary.format_metrics(scores, baseline, _DECIMALS).values()
    print_table(title, ["score", "model", "95% interval", "baseline"], lines)
    for note in card_summary.build_metric_notes(scores):
        print_line(note)
    if "calibration" in scores:
        _print_calibration(scores["calibration"])
    if "per_class" in scores:
        _print_class_scores(scores)
    coverage = scores["coverage"]
    kind, size = (
        ("prediction sets", f"size {coverage['mean_size']:.2f}")
        if "mean_size" in coverage
        else (
            "prediction intervals",
            f"width {_format_metric('mean_width', coverage['mean_width'])}",
        )
    )
    print_line(
        f"\nEmpirical coverage of the {coverage['nominal']:.0%} {kind}: "
        f"{format_percent(coverage['measured'])}, with mean {size}."
    )
    rejection_rate = format_percent(scores["refused"])
    outlier_rate = format_percent(scores["outliers"])
    print_line(f"Rejected by validation: {rejection_rate}. Flagged as outliers: {outlier_rate}.")
    if "abstention" in scores:
        _print_abstention(scores["abstention"])


def _print_abstention(scores: AbstentionScores) -> None:
    entries: list[tuple[str, AutomationScores]] = [("all", scores)]
    entries += [
        (f"predicted {label}", entry) for label, entry in scores.get("by_prediction", {}).items()
    ]
    rows = (
        [
            name,
            f"{entry['automated_rows']:,}",
            format_percent(entry["automated"]),
            "" if entry["error_rate"] is None else format_percent(entry["error_rate"]),
        ]
        for name, entry in entries
    )
    title = f"Abstention at a maximum error rate of {100 * scores['max_error']:g}%"
    print_table(title, ["rows", "automated", "share", "error rate"], rows)


def _print_calibration(calibration: CalibrationCurve) -> None:
    rows = (
        [
            *(format_percent(entry["predicted"]), format_percent(entry["observed"])),
            *(" to ".join(map(format_percent, entry["interval"])), f"{entry['rows']:,}"),
        ]
        for entry in calibration["bins"]
    )
    title = f"Calibration for {calibration['label'] or 'the predicted class'}"
    print_table(
        title,
        ["predicted probability", "observed rate", "95% interval", "rows"],
        rows,
        left_aligned_count=0,
    )


def _print_class_scores(scores: Assessment) -> None:
    def format_row(entry: ClassScores) -> list[str]:
        rates = entry["precision"], entry["recall"], entry["f1"], entry["coverage"] or 0
        formatted_rates = [_format_metric("f1", rate) for rate in rates] if entry["support"] else []
        return [entry["label"], f"{entry['support']:,}", *formatted_rates]

    classes = scores["per_class"]
    print_table(
        "By class",
        ["class", "rows", "precision", "recall", "F1", "coverage"],
        map(format_row, classes),
    )
    labels, confusion = [entry["label"] for entry in classes], scores["confusion"]
    if len(labels) > _MAX_CONFUSION_CLASSES:
        if misclassifications := card_summary.find_top_misclassifications(
            scores, _MAX_CONFUSION_CLASSES
        ):
            cells = (
                [item.actual, item.predicted, f"{item.row_count:,} of {item.support:,}"]
                for item in misclassifications
            )
            print_table(
                "Most frequent misclassifications",
                ["actual", "predicted", "rows"],
                cells,
                left_aligned_count=2,
            )
        return
    headers = labels
    if sum(len(label) + 2 for label in labels) + max(map(len, labels)) > stdout_console.width:
        headers = [f"({index + 1})" for index in range(len(labels))]
        labels = [f"{header} {label}" for header, label in zip(headers, labels, strict=True)]
    cells = ([label, *map(str, counts)] for label, counts in zip(labels, confusion, strict=True))
    print_table("Confusion matrix (rows: actual, columns: predicted)", ["", *headers], cells)


def _format_metric(name: str, value: float) -> str:
    return format_metric_values(name, [value], _DECIMALS)[0]


def _escape_text(text: str, style: str = "") -> Text:
    """Return `text` with control characters escaped, so that a terminal cannot interpret them."""
    characters = (
        char if char.isprintable() or (char.isspace() and char > "\x9f") else repr(char)[1:-1]
        for char in text
    )
    return Text("".join(characters), style)


def print_line(line: str, style: str = "") -> None:
    if line.startswith("\n"):
        stdout_console.print()
    stdout_console.print(_escape_text(line.removeprefix("\n"), style), soft_wrap=True)


def print_table(
    title: str, headers: Sequence[str], rows: Iterable[Sequence[str]], left_aligned_count: int = 1
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(
            _escape_text(header),
            justify="left" if index < left_aligned_count else "right",
            overflow="fold",
        )
    all_rows = list(rows)
    for row in all_rows[:_MAX_TABLE_ROWS]:
        table.add_row(*map(_escape_text, row))
    print_line(f"\n{title}", style="bold")
    stdout_console.print(table)
    if len(all_rows) > _MAX_TABLE_ROWS:
        print_line(f"and {len(all_rows) - _MAX_TABLE_ROWS:,} more, which --json lists")
