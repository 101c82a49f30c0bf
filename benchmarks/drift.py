"""False alarms, detection rates and estimated scores of drift detection, beside two peers.

python -m benchmarks.drift DATA_DIRECTORY [--only development|holdout] [--no-peers]

Prints the tables of "Drift detection" in docs/quality.md. DATA_DIRECTORY holds the text tables that
benchmarks/text_quality.py reads. Models and the peers' results are cached in build/drift.
"""

import argparse
import hashlib
import json
import os
import pickle
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import drift_batches
from benchmarks.drift_tables import (
    CACHE_DIRECTORY,
    DEVELOPMENT_TABLES,
    HOLDOUT_TABLES,
    DriftTable,
    load_table,
)
from benchmarks.environments import ensure_peer_python
from benchmarks.measurement import print_header, print_row
from knnserve.inference.prediction import PredictionBatch

#: The number of random batches of each size from each table, for knnserve and for a peer.
_BATCH_COUNTS = {100: (50, 3), 1000: (50, 3), 50_000: (5, 1)}
_PEERS = "evidently", "nannyml"
#: The peers take minutes on these wide tables, so only their estimates are measured.
_SLOW_TABLES = "lending_club", "spambase", "ames", "satimage"
_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "NML_DISABLE_USAGE_LOGGING": "1"}
#: NannyML is calibrated on further labelled rows: this fraction of the number of training rows.
_CALIBRATION_FRACTIONS = {"NannyML": 0.2, "NannyML, 5 times the labels": 1.0}
_MIN_CALIBRATION_ROWS = 150

Record = dict[str, Any]


def _run_peer(peer: str, job: dict[str, Any]) -> Any:
    """Return the cached output of a peer's script for `job`."""
    job_bytes = pickle.dumps(job)
    output_path = CACHE_DIRECTORY / f"{peer}-{hashlib.sha256(job_bytes).hexdigest()[:16]}.json"
    if not output_path.exists():
        job_path = output_path.with_suffix(".pickle")
        job_path.write_bytes(job_bytes)
        script = Path(__file__).parent / "peers" / f"{peer}_monitoring.py"
        command = [ensure_peer_python(peer), script, job_path, output_path]
        subprocess.run(
            command, env=os.environ | _NO_TELEMETRY, stdout=subprocess.DEVNULL, check=True
        )
        job_path.unlink()
    return json.loads(output_path.read_text())


def _decode_values(table: DriftTable, values: np.ndarray) -> dict[str, list[Any]]:
    """Return the columns of a table without texts. A category is a string."""
    return {
        feature.name: [None if code != code else f"c{code:.0f}" for code in column]
        if feature.category_count
        else column
        for feature, column in zip(table.model.schema.features, values.T.tolist(), strict=True)
    }


def _name_batch_kind(table: DriftTable, size: int) -> str:
    return f"{size:,} rows" + (", resampled" if size > len(table.values) else "")


def _measure_detection(table: DriftTable) -> Iterator[Record]:
    """Yield whether each random, corrupted or shuffled batch gives the expected alarm."""
    for size, (count, _) in _BATCH_COUNTS.items():
        for seed in range(count):
            report = table.report_rows(drift_batches.draw_random_rows(table, size, seed))
            yield {"batch": _name_batch_kind(table, size), "alarm": report["drifted"]}
    for batch in drift_batches.generate_corrupted_batches(table):
        first = table.report_batch(batch.values)["features"][0]
        alarm = first["drifted"] and first["name"] == batch.feature_name
        yield {"batch": batch.corruption, "alarm": alarm, "changed": batch.changed_fraction}
    for values in drift_batches.generate_shuffled_batches(table):
        yield {"batch": "Shuffled feature", "alarm": table.report_batch(values)["drifted"]}


def _measure_peer_detection(table: DriftTable) -> Iterator[Record]:
    """Yield the peers' alarms on the first few random batches and on one of each corruption."""
    cases = [
        (_name_batch_kind(table, size), None, table.values[indices])
        for size, (_, count) in _BATCH_COUNTS.items()
        for indices in (drift_batches.draw_random_rows(table, size, seed) for seed in range(count))
        if size <= len(table.values)
    ]
    corrupted = {
        batch.corruption: batch for batch in drift_batches.generate_corrupted_batches(table)
    }
    cases += [batch[:3] for batch in corrupted.values()]
    job = {
        "reference": _decode_values(table, table.model.state.reference_values),
        "batches": [_decode_values(table, values) for _, _, values in cases],
    }
    for peer in _PEERS:
        for (kind, feature_name, _), names in zip(cases, _run_peer(peer, job), strict=True):
            alarm = feature_name in names if feature_name else bool(names)
            is_majority = 2 * len(names) >= len(job["reference"])
            yield {"tool": peer, "batch": kind, "alarm": alarm, "majority": is_majority}


def _build_estimation_columns(table: DriftTable, indices: np.ndarray) -> dict[str, list[Any]]:
    batch = PredictionBatch(table.summary[indices], np.empty(0, np.uint8))
    y_true = table.y_true[indices].astype(batch.predictions.dtype)
    columns = {"y_pred": batch.predictions.tolist(), "y_true": y_true.tolist()}
    if not table.model.classes:
        return columns | _decode_values(table, table.values[indices])
    return columns | {f"y_{code}": p for code, p in enumerate(batch.probabilities.T.tolist())}


def _estimate_with_nannyml(
    table: DriftTable, calibration_count: int, batches: list[np.ndarray]
) -> list[float]:
    job: dict[str, Any] = {
        "reference": _build_estimation_columns(table, np.arange(calibration_count)),
        "batches": [_build_estimation_columns(table, indices) for indices in batches],
        "problem_type": "regression",
    }
    if (class_count := len(table.model.classes)) == 2:
        job |= {"problem_type": "classification_binary", "probability_columns": "y_1"}
    elif class_count:
        columns = {code: f"y_{code}" for code in range(class_count)}
        job |= {"problem_type": "classification_multiclass", "probability_columns": columns}
    return _run_peer("nannyml", job)


def _measure_estimation(table: DriftTable, with_peers: bool) -> Record:
    """Return each estimate's mean absolute error: in points of accuracy, or in % of the RMSE."""
    counts = {
        name: max(round(fraction * table.model.row_count), _MIN_CALIBRATION_ROWS)
        for name, fraction in _CALIBRATION_FRACTIONS.items()
    }
    batches = drift_batches.draw_shifted_rows(table, max(counts.values()))
    metric = "accuracy" if table.model.classes else "rmse"
    errors = np.array([table.summary[indices, 0] - table.y_true[indices] for indices in batches])
    actual = (errors == 0).mean(axis=1) if table.model.classes else (errors**2).mean(axis=1) ** 0.5
    scores = [table.report_rows(indices)["estimated_scores"][metric] for indices in batches]
    estimates = {"knnserve": [score["value"] for score in scores]}
    if with_peers:
        estimates |= {name: _estimate_with_nannyml(table, n, batches) for name, n in counts.items()}
    estimates["The card's score"] = table.model.card["test"][metric]
    unit = 0.01 * (1 if table.model.classes else actual)
    low, high = np.transpose([score["interval"] for score in scores])
    return {
        "Table": table.name,
        "metric": metric,
        **{name: np.mean(np.abs(value - actual) / unit) for name, value in estimates.items()},
        "Interval coverage, %": 100 * np.mean((low <= actual) & (actual <= high)),
    }


def _format_rate(alarms: pd.Series) -> str:
    return f"{alarms.mean():.1%} of {len(alarms):,}" if len(alarms) else ""


def _print_detection(records: pd.DataFrame) -> None:
    knnserve = records[records["tool"] == "knnserve"]
    evidently, nannyml = (records[records["tool"] == peer] for peer in _PEERS)
    selections = {
        "knnserve": knnserve["alarm"],
        "On holdout tables": knnserve["alarm"][knnserve["table"].isin(HOLDOUT_TABLES)],
        "If 5% of rows change": knnserve["alarm"][knnserve["changed"] >= 0.05],
        "Evidently": evidently["alarm"],
        "Evidently's verdict": evidently["majority"],
        "NannyML": nannyml["alarm"],
    }
    print_header("Batch", *selections)
    for kind in sorted(knnserve["batch"].unique(), key=lambda kind: "rows" not in kind):
        is_kind = records["batch"] == kind
        print_row(kind, *(_format_rate(alarms[is_kind]) for alarms in selections.values()))


def _print_estimation(records: pd.DataFrame) -> None:
    for metric, rows in records.groupby("metric"):
        errors = rows.drop(columns="metric").set_index("Table")
        complete = errors.dropna()
        errors.loc[f"Mean for {metric}"] = complete.mean()
        errors.loc["Mean of holdout tables"] = complete[complete.index.isin(HOLDOUT_TABLES)].mean()
        print_header("Table", *errors.columns)
        for name, row in errors.iterrows():
            print_row(str(name), *("fails" if np.isnan(value) else f"{value:.1f}" for value in row))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--only", choices=["development", "holdout"])
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    names = {"development": DEVELOPMENT_TABLES, "holdout": HOLDOUT_TABLES}
    detection, estimation = [], []
    for name in names.get(arguments.only, DEVELOPMENT_TABLES + HOLDOUT_TABLES):
        table = load_table(name, arguments.data_directory)
        records = list(_measure_detection(table))
        if not (arguments.no_peers or table.model.schema.text_names or name in _SLOW_TABLES):
            records += _measure_peer_detection(table)
        detection += [{"table": name, "tool": "knnserve", "majority": False} | r for r in records]
        estimation.append(_measure_estimation(table, not arguments.no_peers))
    _print_detection(pd.DataFrame(detection))
    _print_estimation(pd.DataFrame(estimation))


if __name__ == "__main__":
    main()
