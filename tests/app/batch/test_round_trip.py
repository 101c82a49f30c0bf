"""Tests that bulk output has one row per input row and round-trips the input values."""

import io

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.io import ReadOptions, read_table
from knnserve.validation.column_alignment import build_read_options
from knnserve_training.evaluation.table_evaluation import evaluate_table

LABELS = ["-ve", "+ve", "'-ve", "'tis"]


def build_assay_table(row_count, seed=0):
    """Return a table whose labels, categories, IDs and column names require formula escaping."""
    random = np.random.default_rng(seed)
    class_indices = random.integers(len(LABELS), size=row_count)
    return pd.DataFrame(
        {
            "@id": [f"-s{seed}x{index}" for index in range(row_count)],
            "-log p": (10 * class_indices + random.random(row_count)).round(4),
            "=site": random.choice(["@home", "'@home", "'90s", "- none"], row_count),
            "+result": np.array(LABELS)[class_indices],
        }
    )


@pytest.fixture(scope="module")
def assay_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("assay") / "model.joblib"
    knnserve.train(build_assay_table(200), "+result", id="@id", search="quick").save(path)
    return path


def parse_output(text):
    return pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)


def evaluate_file(model_file, path):
    model = knnserve.load(model_file)
    return evaluate_table(model, read_table(path, build_read_options(model.schema, ReadOptions())))


@pytest.mark.parametrize("row_count", [60, 12_000])
def test_output_is_read_with_original_cells_and_names(predict, assay_file, tmp_path, row_count):
    frame = build_assay_table(row_count, seed=1).astype(str)
    frame.to_csv(tmp_path / "0.csv", index=False)
    for step in 0, 1, 2:
        path = tmp_path / f"{step}.csv"
        columns = read_table(path).columns[:4]
        assert {column.name: list(column.to_strings()) for column in columns} == frame.to_dict(
            "list"
        )
        assert predict(assay_file, path, "-o", tmp_path / f"{step + 1}.csv")[0] == 0
    output_table = parse_output((tmp_path / "1.csv").read_text())
    assert set(output_table["'+result"]) == {"'-ve", "'+ve", "''-ve", "'tis"}
    expected = evaluate_file(assay_file, tmp_path / "0.csv")["accuracy"]
    assert evaluate_file(assay_file, tmp_path / "1.csv")["accuracy"] == expected > 0.9


def test_escaped_labels_match_without_the_added_columns(predict, assay_file, tmp_path):
    frame = build_assay_table(80, seed=1)
    frame[frame["+result"] != "-ve"].to_csv(tmp_path / "in.csv", index=False)
    output_table = parse_output(predict(assay_file, tmp_path / "in.csv")[1])
    output_table.iloc[:, :4].to_csv(tmp_path / "trimmed.csv", index=False)
    assert evaluate_file(assay_file, tmp_path / "trimmed.csv")["accuracy"] > 0.9


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_predict_writes_one_output_row_per_input_row(predict, regression_file, tmp_path, suffix):
    header = ["area", "age", "price"]
    samples = [[50 + index, 10, 140 + index] for index in range(6)]
    rows = [["m2", "years", "EUR"], *samples[:3], [None] * 3, header, *samples[3:]]
    frame = pd.DataFrame(
        [*rows, ["Total", 60, 855], ["Source: survey", None, None]], columns=header
    )
    path = tmp_path / f"in.{suffix}"
    (frame.to_csv if suffix == "csv" else frame.to_excel)(path, index=False)

    status, output, _ = predict(regression_file, path)
    output_table = parse_output(output)
    assert status == 3
    assert output_table["area"].tolist() == frame["area"].fillna("").astype(str).tolist()
    assert np.flatnonzero(output_table["error"] == "").tolist() == [1, 2, 3, 6, 7, 8]
    assert np.flatnonzero(output_table["prediction"] != "").tolist() == [1, 2, 3, 6, 7, 8]

    (tmp_path / "out.csv").write_text(output)
    assert evaluate_file(regression_file, tmp_path / "out.csv")["rows"]["scored"] == 6


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
def test_empty_record_reports_error(predict, regression_file, tmp_path, suffix):
    records = ['{"area": 50, "age": 1}', "{}", '{"area": 60, "age": 2}', '{"area": null}']
    path, array = tmp_path / f"in.{suffix}", f"[{','.join(records)}]"
    frame = pd.read_json(io.StringIO(array))
    if suffix == "parquet":
        frame.to_parquet(path)
    else:
        path.write_text(array if suffix == "json" else "\n".join(records))
    expected = [False, True, False, True]
    assert (parse_output(predict(regression_file, path)[1])["error"] != "").tolist() == expected
    assert (
        knnserve.load(regression_file).predict_table(frame)["prediction"].isna().tolist()
        == expected
    )
