"""`detect_drift` on tables: file formats, invalid input, and every feature type."""

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve import KnnserveError, SampleError, TableError
from knnserve_training.drift import detection
from knnserve_training.report.drift_summary import format_drift_status
from tests.support import REPOSITORY_ROOT, make_mixed_table

ROWS = make_mixed_table(400, seed=1).drop(columns="kind")


@pytest.fixture(scope="module")
def model():
    return knnserve.train(make_mixed_table(600), "kind", search="quick").model


def get_feature(report, name):
    return next(feature for feature in report["features"] if feature["name"] == name)


def list_drifted_names(report):
    return [feature["name"] for feature in report["features"] if feature["drifted"]]


def has_note(report, substring):
    return any(substring in note for note in report["notes"])


def test_rows_from_training_distribution_do_not_drift(model):
    report = knnserve.detect_drift(model, ROWS)
    assert (report["rows"], report["drifted"], report["estimate_reliable"]) == (400, False, True)
    accuracy = knnserve.evaluate(model, make_mixed_table(400, seed=1))["accuracy"]
    assert report["estimated_scores"]["accuracy"]["value"] == pytest.approx(accuracy, abs=0.06)


def test_files_of_any_format_equal_one_dataframe(model, tmp_path):
    frame = ROWS.assign(schema="north")
    paths = [tmp_path / name for name in ("a.csv.gz", "b.parquet", "c.jsonl", "empty.csv", "parts")]
    frame[:100].to_csv(paths[0], index=False, sep=";", decimal=",")
    frame[100:200][frame.columns[::-1]].assign(extra=1).to_parquet(paths[1])
    frame[200:300].to_json(paths[2], orient="records", lines=True)
    paths[3].touch()
    frame[300:].to_parquet(paths[4], partition_cols=["schema"], index=False)
    report, expected = knnserve.detect_drift(model, paths), knnserve.detect_drift(model, frame)
    assert list_drifted_names(report) == ["schema"]
    assert report == expected


def test_invalid_values_are_counted(model):
    frame = ROWS.astype({"model_config": object})
    frame.loc[:9, "model_config"] = 1e300
    frame.loc[10:14, "model_config"] = "broken"
    frame.loc[15:17, "model_config"] = None
    frame.loc[:99, "schema"] = "west"
    report = knnserve.detect_drift(model, frame)
    number, category = get_feature(report, "model_config"), get_feature(report, "schema")
    assert (number["unknown"], number["missing"], category["unknown"]) == (5, 3, 100)
    assert number["out_of_range"] >= 10
    assert (report["rows"], report["predicted_rows"]) == (400, 400)
    assert list_drifted_names(report)[0] == "schema"
    assert has_note(report, 'count as unknown: 5. The first is at table, row 10, column "model_c')
    assert not has_note(report, "broken")


def test_absent_column_counts_as_missing(model):
    report = knnserve.detect_drift(model, ROWS.rename(columns={"schema": "schemas"}))
    assert list_drifted_names(report) == ["schema"]
    assert get_feature(report, "schema")["missing"] == 400
    assert has_note(report, 'no column "schema", so it counts as missing')
    assert has_note(report, '"schemas"')


def test_table_without_most_features_is_an_error(model):
    with pytest.raises(SampleError, match="expected one column of this name"):
        knnserve.detect_drift(model, ROWS[["schema", "ripe"]])


def test_malformed_rows_are_skipped_and_counted(model, tmp_path):
    lines = ROWS.to_csv(index=False).splitlines(keepends=True)
    lines[200] = "s1,4.5\n"
    (tmp_path / "rows.csv").write_text("".join(lines), "utf-8")
    report = knnserve.detect_drift(model, tmp_path / "rows.csv")
    assert (report["rows"], report["drifted"]) == (399, False)
    assert has_note(report, "Malformed rows were skipped: 1.")
    assert has_note(report, "rows.csv, line 201")


def test_mostly_malformed_file_is_an_error(model, tmp_path):
    lines = ROWS.to_csv(index=False).splitlines()
    (tmp_path / "rows.csv").write_text(
        "\n".join(lines[:150] + [f"{x},1" for x in lines[150:]]), "utf-8"
    )
    with pytest.raises(TableError, match="line 151: expected a cell for each column"):
        knnserve.detect_drift(model, tmp_path / "rows.csv")
    lines = ROWS.to_json(orient="records", lines=True).splitlines()
    (tmp_path / "rows.jsonl").write_text("\n".join(lines[:150] + [x[:-1] for x in lines[150:]]))
    with pytest.raises(TableError, match="line 151: this is not valid JSON"):
        knnserve.detect_drift(model, tmp_path / "rows.jsonl")


@pytest.mark.parametrize("text", ["", ROWS[:0].to_csv(index=False)])
def test_input_without_rows_is_an_error(model, tmp_path, text):
    (tmp_path / "rows.csv").write_text(text, "utf-8")
    with pytest.raises(TableError, match="expected at least one row"):
        knnserve.detect_drift(model, tmp_path / "rows.csv")


def test_three_rows_give_no_verdict(model):
    report = knnserve.detect_drift(model, ROWS[:3].assign(schema="north"))
    assert (report["rows"], report["drifted"]) == (3, False)
    assert format_drift_status(report) == "Too few rows to test for drift."


def test_other_argument_type_is_an_error(model):
    with pytest.raises(KnnserveError, match="expected a DataFrame, a path or a list of paths"):
        knnserve.detect_drift(model, [{"schema": "north"}])


def test_training_rows_get_a_note(model):
    assert has_note(knnserve.detect_drift(model, make_mixed_table(600)), "equal a reference row")
    assert not has_note(knnserve.detect_drift(model, ROWS), "equal a reference row")


def test_sampled_predictions_represent_the_whole_table(model, monkeypatch):
    frame = make_mixed_table(4000, seed=2).sort_values("kind")
    expected = knnserve.detect_drift(model, frame)
    monkeypatch.setattr(detection, "MAX_PREDICTED_ROWS", 1000)
    monkeypatch.setattr(detection, "_MAX_BLOCK_ELEMENTS", 2000)
    report = knnserve.detect_drift(model, frame)
    assert (report["rows"], report["predicted_rows"]) == (4000, 1000)
    assert report["features"] == expected["features"]
    assert report["predictions"]["histogram"]["current"] == pytest.approx(
        expected["predictions"]["histogram"]["current"], abs=0.04
    )


def make_wide_table(row_count, seed):
    rng = np.random.default_rng(seed)
    is_urgent = rng.random(row_count) < 0.5
    words = np.array([["thanks", "later", "question", "idea"], ["outage", "down", "error", "now"]])
    return pd.DataFrame(
        {
            "message": [" ".join(rng.choice(words[int(flag)], 6)) for flag in is_urgent],
            "vector": list(rng.normal(is_urgent[:, None], 1, (row_count, 8))),
            "size": rng.normal(size=row_count),
            "urgent": is_urgent,
        }
    )


def test_text_and_vector_drift_is_found_without_quoting_text(tmp_path):
    options = {"text": "message", "vector": "vector", "search": "quick"}
    trained = knnserve.train(make_wide_table(400, 0), "urgent", **options)
    frame = make_wide_table(200, 1)
    assert not knnserve.detect_drift(trained, frame)["drifted"]
    frame = frame.assign(message="rechnung bitte senden", vector=frame["vector"] + 2)
    frame.to_parquet(tmp_path / "rows.parquet")
    report = knnserve.detect_drift(trained, tmp_path / "rows.parquet", report=tmp_path / "r.html")
    assert sorted(list_drifted_names(report)) == ["message", "vector"]
    output = (tmp_path / "r.html").read_text("utf-8") + str(report)
    assert "outage" not in output
    assert "rechnung" not in output


@pytest.mark.parametrize("format_name", ["format1", "format2"])
def test_released_formats_are_compared(format_name, tmp_path):
    for path in (REPOSITORY_ROOT / "tests" / "persistence" / format_name).glob("*.joblib"):
        model = knnserve.load(path)
        frame = model.export_rows()
        report = knnserve.detect_drift(model, frame, report=tmp_path / "report.html")
        assert (report["rows"], list_drifted_names(report)) == (len(frame), [])
    assert (tmp_path / "report.html").exists()
