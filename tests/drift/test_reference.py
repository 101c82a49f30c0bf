import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.drift.reference import DriftReference
from knnserve.drift.report import build_report
from knnserve.rows.changes import RowChange
from knnserve.rows.live_rows import LiveRows
from tests.drift.support import FIXED_SEARCH, encode_frame, get_feature, report_frame


@pytest.fixture(scope="module")
def reference(model):
    return DriftReference.from_model(model)


def test_counts_do_not_depend_on_batching_or_memory_layout(model, reference, batch):
    values = encode_frame(model, batch)
    summary = model.predict_batch(values).summary
    whole, parts = reference.create_counts(), np.zeros((3, reference.size))
    reference.count_batch(whole, values, summary)
    values = np.asfortranarray(values)
    values.flags.writeable = False
    for counts, rows in zip(parts, [slice(0), slice(1), slice(1, None)], strict=True):
        reference.count_batch(counts, values[rows], summary[rows])
    np.testing.assert_allclose(parts.sum(axis=0), whole)
    assert build_report(reference, parts.sum(axis=0)) == report_frame(model, batch)


def test_rows_without_predictions_count_only_for_features(model, reference, batch):
    values, counts = encode_frame(model, batch), reference.create_counts()
    reference.count_batch(counts, values)
    assert build_report(reference, counts)["estimated_scores"] == {}
    reference.count_batch(counts, values, model.predict_batch(values[:100]).summary)
    report = build_report(reference, counts)
    assert (report["rows"], report["predicted_rows"]) == (1000, 100)


@pytest.mark.parametrize("row_count", [0, 1, 29])
def test_few_rows_have_no_verdict(model, reference, row_count):
    values, counts = np.full((row_count, 6), 1e9), reference.create_counts()
    reference.count_batch(counts, values)
    report = build_report(reference, counts)
    json.dumps(report, allow_nan=False)
    assert (report["rows"], report["drifted"], report["outlier_rate"]) == (row_count, False, 0)
    assert report["notes"] == ["Drift is tested only in 30 or more rows."]


def test_any_float_is_counted_once(reference):
    extremes = [np.nan, np.inf, -np.inf, -1, 0.5, 3, 1e308, -1e308, 5e-324]
    values, counts = np.random.default_rng(0).choice(extremes, (300, 6)), reference.create_counts()
    reference.count_batch(counts, values)
    report = build_report(reference, counts)
    json.dumps(report, allow_nan=False)
    for entry in report["features"]:
        assert sum(entry["histogram"]["current"]) == pytest.approx(1, abs=1e-4)


def test_arrays_of_another_model_are_rejected(reference):
    counts, values, summary = reference.create_counts(), np.zeros((1, 6)), np.zeros((1, 6))
    for arguments in (
        (counts[1:], values),
        (counts, values[:, 1:]),
        (counts, values, summary[:, 1:]),
    ):
        with pytest.raises(ValueError, match="expected the shape of counts"):
            reference.count_batch(*arguments)


@pytest.mark.parametrize("rate", [0.01, 0.2])
def test_outlier_rate_matches_the_predictions(model, batch, rate):
    model = model.with_rates(outlier_rate=rate)
    expected = model.predict_table(batch.drop(columns="churn"))["outlier"].mean()
    assert report_frame(model, batch)["outlier_rate"] == pytest.approx(expected)


def test_snapshot_is_matched_by_category_and_class_values(model, reference, batch):
    written = batch[:60].assign(region="east", churn="maybe", tenure=70.0, charges=140.0)
    live_rows = LiveRows(model)
    prepared = live_rows.prepare_rows(written.to_dict("records"))
    snapshot = live_rows.apply_changes(RowChange(n, *row) for n, row in enumerate(prepared, 1))
    values, counts = encode_frame(snapshot, pd.concat([written, batch])), reference.create_counts()
    predictions = snapshot.predict_batch(values)
    reference.create_accumulator(snapshot).count_batch(counts, values, predictions.summary)
    report = build_report(reference, counts)
    assert get_feature(report, "region")["unknown"] == 60
    histogram = report["predictions"]["histogram"]
    expected = pd.Series(snapshot.classes_[predictions.predictions]).value_counts(normalize=True)
    assert histogram["labels"] == ["no", "yes", "(other)"]
    assert histogram["current"] == pytest.approx(list(expected[["no", "yes", "maybe"]]), abs=1e-5)


@pytest.mark.parametrize("scale", [1e-90, 1e90])
def test_tiny_table_with_extreme_magnitudes_has_a_finite_report(scale):
    numbers = np.random.default_rng(0).normal(size=(2, 40))
    table = pd.DataFrame({"x": numbers[0] * scale, "y": numbers.sum(axis=0) * scale})
    model = knnserve.train(table[:20], "y", **FIXED_SEARCH | {"k": 3}).model
    report = report_frame(model, table)
    assert not report["drifted"]
    assert 0.1 < report["estimated_scores"]["rmse"]["value"] / scale < 10


def test_report_needs_no_heavy_import(wine_file):
    script = f"""
import sys, knnserve
from knnserve.drift.reference import DriftReference
from knnserve.drift.report import build_report
model = knnserve.load({str(wine_file)!r})
reference, values = DriftReference.from_model(model), model.state.reference_values
counts = reference.create_counts()
reference.count_batch(counts, values, model.predict_batch(values).summary)
assert build_report(reference, counts)["estimated_scores"]
print(sorted(sys.modules.keys() & {{"pandas", "pyarrow", "sklearn", "scipy.stats"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
