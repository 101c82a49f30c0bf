"""Tests of bulk scoring for a single input file."""

import io

import numpy as np
import pandas as pd
import pytest

import knnserve
from tests.support import make_regression_table

OUTPUT_COLUMNS = ["prediction", "novelty", "outlier", "extrapolated", "imputed", "unknown", "error"]


def parse_csv(output, **options):
    return pd.read_csv(io.StringIO(output), **options)


def parse_float_columns(output, names):
    """Return columns at full precision, since the float parser of pandas 2 rounds."""
    return parse_csv(output, dtype=object)[names].astype(float)


@pytest.fixture
def table(batch, tmp_path):
    batch.to_csv(tmp_path / "in.csv", index=False)
    return tmp_path / "in.csv"


def test_predict_keeps_input_columns_and_adds_predictions(predict, mixed_file, table, batch):
    status, output, stderr = predict(mixed_file, table, "--proba")
    model, output_table = knnserve.load(mixed_file), parse_csv(output)
    probability_columns = ["proba_fig", "proba_plum", "proba_梨"]
    assert status == 0
    assert list(output_table) == [*batch, *OUTPUT_COLUMNS, *probability_columns, "prediction_set"]
    for input_data, output_data in zip(
        table.read_text().splitlines(), output.splitlines(), strict=True
    ):
        assert output_data.startswith(input_data + ",")
    assert output_table["prediction"].tolist() == model.predict(batch).tolist()
    np.testing.assert_array_equal(
        parse_float_columns(output, probability_columns), model.predict_proba(batch)
    )
    assert (output_table["imputed"] == "gappy").tolist() == batch["gappy"].isna().tolist()
    assert all(
        row.prediction in row.prediction_set.split("; ") for row in output_table.itertuples()
    )
    assert "Scored 40 of 40 rows" in stderr


@pytest.mark.parametrize("source", ["csv", "parquet", "xlsx"])
def test_predict_matches_predict_table_for_each_format(
    predict, mixed_file, batch, tmp_path, source
):
    batch.loc[3, "schema"], path = "west", tmp_path / f"in.{source}"
    {"csv": batch.to_csv, "parquet": batch.to_parquet, "xlsx": batch.to_excel}[source](
        path, index=False
    )
    expected = knnserve.load(mixed_file).predict_table(batch, proba=True)
    assert predict(mixed_file, path, "--proba", "-o", tmp_path / "out.parquet")[0] == 3
    actual = pd.read_parquet(tmp_path / "out.parquet")
    assert list(actual) == list(expected)
    for name in ["酸度", "gappy", *expected.columns[len(batch.columns) :]]:
        assert actual[name].isna().tolist() == expected[name].isna().tolist()
        assert actual[name].dropna().tolist() == expected[name].dropna().tolist()
    output_data = parse_float_columns(predict(mixed_file, path)[1], ["gappy", "novelty"])
    np.testing.assert_array_equal(output_data, expected[["gappy", "novelty"]])


def test_invalid_rows_get_errors_and_valid_rows_are_scored(predict, mixed_file, batch, tmp_path):
    batch = batch.astype(object)
    batch.loc[1, "酸度"], batch.loc[2, "model_config"] = "about 2", 5000
    lines = batch.to_csv(index=False).splitlines()
    lines[4] += ",surplus"
    (tmp_path / "in.csv").write_text("\n".join(lines), encoding="utf-8")
    status, output, stderr = predict(mixed_file, tmp_path / "in.csv")
    output_table = parse_csv(output)
    assert status == 3
    assert output_table["error"].notna().tolist() == output_table["prediction"].isna().tolist()
    assert output_table["error"].dropna().index.tolist() == [1, 2, 3]
    assert output_table.loc[1, "酸度"] == "about 2"
    assert output_table.loc[1, "error"].startswith("酸度: expected a number")
    assert output_table.loc[3, "kind"].endswith(",surplus")
    assert "Scored 37 of 40 rows" in stderr
    assert "in.csv, line 3" in stderr


def test_summary_counts_values_in_wrong_unit(predict, regression_file, tmp_path):
    pd.DataFrame({"area": [90_000, 80_000, 205], "age": 10}).to_csv(tmp_path / "a.csv", index=False)
    stderr = predict(regression_file, tmp_path / "a.csv")[2]
    assert ["area", "2", "1", "0"] in [line.split() for line in stderr.splitlines()]


def test_regression_interval_widens_with_coverage(predict, regression_file, tmp_path):
    frame, path = make_regression_table(), tmp_path / "in.csv"
    frame.to_csv(path, index=False)
    outputs = (
        predict(regression_file, path, "--coverage", coverage)[1] for coverage in (0.5, 0.95)
    )
    narrow_intervals, wide_intervals = (
        parse_float_columns(output, ["prediction", "interval_low", "interval_high"])
        for output in outputs
    )
    assert (
        wide_intervals["prediction"].tolist()
        == knnserve.load(regression_file).predict(frame).tolist()
    )
    assert (wide_intervals["interval_low"] < narrow_intervals["interval_low"]).all()
    assert (narrow_intervals["interval_high"] < wide_intervals["interval_high"]).all()
    assert "no class probabilities" in predict(regression_file, path, "--proba")[2]


def test_output_columns_do_not_overwrite_input_columns(predict, mixed_file, batch, tmp_path):
    batch.assign(prediction="mine", error="mine").to_csv(tmp_path / "in.csv", index=False)
    output_table = parse_csv(predict(mixed_file, tmp_path / "in.csv")[1])
    assert set(output_table["prediction"]) == set(output_table["error"]) == {"mine"}
    assert output_table["prediction_2"].isin(["fig", "plum", "梨"]).all()


def test_formulas_are_escaped_and_numbers_are_not(predict, mixed_file, batch, tmp_path):
    cells = ["=1+1", "+cmd", "-A1", "@SUM(1)", "-2.5", "+7", 'a,"b"\nc', "007"]
    batch = batch.head(8).assign(**{"=name": cells, "gappy": [*cells[:4], *[0.5] * 4]})
    batch.to_csv(tmp_path / "in.csv", index=False)
    output_table = parse_csv(predict(mixed_file, tmp_path / "in.csv")[1], dtype=str)
    escaped_cells = [f"'{cell}" for cell in cells[:4]]
    assert output_table["'=name"].tolist() == escaped_cells + cells[4:]
    assert output_table["gappy"].tolist()[:4] == escaped_cells


def test_large_file_keeps_row_order_in_each_csv_dialect(predict, mixed_file, batch, tmp_path):
    large_frame = pd.concat([batch] * 300).assign(id=[f"r{row}" for row in range(12_000)])
    large_frame.iloc[9000, 0] = "=1+1"
    large_frame.to_csv(tmp_path / "plain.csv", index=False)
    large_frame.to_csv(tmp_path / "german.csv", index=False, sep=";", decimal=",")
    default_format, german_format = (
        predict(mixed_file, tmp_path / f"{n}.csv")[1] for n in ("plain", "german")
    )
    assert default_format.splitlines() == german_format.splitlines()
    assert parse_csv(default_format)["id"][8999:9002].tolist() == ["r8999", "'=1+1", "r9001"]
    assert (
        parse_csv(default_format)["prediction"].tolist()
        == knnserve.load(mixed_file).predict(large_frame).tolist()
    )


def test_late_read_error_leaves_no_output(predict, mixed_file, batch, tmp_path):
    source, target = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_bytes(pd.concat([batch] * 300).to_csv(index=False).encode() + b"\xff\n")
    target.write_text("earlier")
    status, _, stderr = predict(mixed_file, source, "-o", target)
    assert (status, target.read_text()) == (1, "earlier")
    assert "line 12002" in stderr
    assert sorted(tmp_path.iterdir()) == [source, target]
    assert predict(mixed_file, source)[:2] == (1, "")


def test_predict_rejects_output_linked_to_input(predict, mixed_file, table, tmp_path):
    original_input = table.read_bytes()
    (tmp_path / "link.csv").symlink_to(table)
    status, _, stderr = predict(mixed_file, table, "-o", tmp_path / "link.csv")
    assert (status, table.read_bytes()) == (1, original_input)
    assert "same file as the input table" in stderr


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_header_only_input_produces_header_only_output(predict, mixed_file, batch, tmp_path, name):
    batch.head(0).to_csv(tmp_path / "in.csv", index=False)
    assert predict(mixed_file, tmp_path / "in.csv", "-o", tmp_path / name)[0] == 0
    output_table = (pd.read_csv if name == "out.csv" else pd.read_parquet)(tmp_path / name)
    assert (list(output_table), len(output_table)) == ([*batch, *OUTPUT_COLUMNS], 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "out.xlsx"], ".csv or .parquet"),
        (["--coverage", "90"], "between 0 and 1"),
        (["--decimal", ";"], "--decimal"),
        (["--scheduler", "inproc://unused"], "expected a directory"),
    ],
)
def test_invalid_option_prints_error(predict, mixed_file, table, options, message):
    status, _, stderr = predict(mixed_file, table, *options)
    assert status == 1
    assert message in stderr


def test_headerless_model_scores_headerless_input(predict, tmp_path):
    frame = make_regression_table()[["price", "area", "age"]]
    frame.columns = ["column_1", "column_2", "column_3"]
    knnserve.train(frame, target=1, search="quick").save(tmp_path / "model.joblib")
    outputs = []
    for input_data in (frame, frame.iloc[:, 1:]):
        input_data.to_csv(tmp_path / "in.csv", header=False, index=False)
        outputs.append(parse_csv(predict(tmp_path / "model.joblib", tmp_path / "in.csv")[1]))
    assert len(outputs[0]) == len(frame)
    pd.testing.assert_frame_equal(outputs[0].iloc[:, 1:], outputs[1])


def test_predict_table_keeps_index_and_does_not_modify_frame(mixed_file, batch):
    batch.index = [7] * len(batch)
    original_input = batch.copy()
    output_table = knnserve.load(mixed_file).predict_table(batch)
    pd.testing.assert_frame_equal(batch, original_input)
    pd.testing.assert_frame_equal(output_table[list(batch)], original_input)
    assert output_table["error"].isna().all()


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_multiple_files_are_scored_as_one_table(predict, mixed_file, table, batch, tmp_path, name):
    batch[:15].to_csv(tmp_path / "a.csv", index=False)
    batch[15:].iloc[:, ::-1].to_csv(tmp_path / "b.csv", index=False, sep=";")
    read_output = pd.read_csv if name == "out.csv" else pd.read_parquet
    predict(mixed_file, table, "-o", tmp_path / name)
    expected = read_output(tmp_path / name)
    status, _, stderr = predict(
        mixed_file, *tmp_path.glob("a.*"), tmp_path / "b.csv", "-o", tmp_path / name
    )
    assert (status, "Scored 40 of 40 rows" in stderr) == (0, True)
    pd.testing.assert_frame_equal(read_output(tmp_path / name), expected)


def test_incompatible_input_files_are_rejected(predict, mixed_file, table, batch, tmp_path):
    batch.assign(extra=1).to_parquet(first_path := tmp_path / "a.parquet")
    batch.assign(extra=1.5).to_parquet(second_path := tmp_path / "b.parquet")
    (tmp_path / "parts").mkdir()
    batch.to_csv(tmp_path / "parts" / "a.csv", index=False)
    for arguments, message in [
        ([table, table], "listed twice"),
        ([table, first_path], 'also "extra"'),
        ([table, tmp_path / "parts"], "a single directory or only files"),
        ([first_path, second_path, "--format", "parquet"], "int64 in the first file and double"),
        ([first_path, second_path, "-o", second_path], "same file as the input table"),
    ]:
        status, output, stderr = predict(mixed_file, *arguments)
        assert (status, output, message in stderr) == (1, "", True), stderr


def test_arrow_and_python_csv_parsers_produce_same_output(
    predict, mixed_file, batch, tmp_path, monkeypatch
):
    comments = ["plain", "-2.5", "=1+1", "-A1", "é", ""] * 1000 + [
        "a, b",
        'say "so"',
        "x\ny",
    ] * 2000
    large_frame = pd.concat([batch] * 300, ignore_index=True).assign(note=comments).astype(object)
    large_frame.loc[5000, "酸度"], large_frame.loc[7000, "酸度"] = "about 2", "1,000.5"
    large_frame.to_csv(tmp_path / "in.csv", index=False)
    arguments = mixed_file, tmp_path / "in.csv", "--proba", "--neighbors", 2
    with_arrow = predict(*arguments)
    monkeypatch.setattr("knnserve.io.text_decoding._MIN_ARROW_LINES", 10**9)
    assert predict(*arguments) == with_arrow
    assert parse_csv(with_arrow[1])["note"][[2, 11_999]].tolist() == ["'=1+1", "x\ny"]


def test_decimal_commas_are_converted_without_changing_digits(predict, regression_file, tmp_path):
    (tmp_path / "in.csv").write_text("area;age\n100,50;10\n1.000,5;7,0\n90,5;x,y\n")
    output = predict(regression_file, tmp_path / "in.csv", "--tolerate", "limits")[1]
    actual = parse_csv(output, dtype=str)[["area", "age"]].to_numpy().tolist()
    assert actual == [["100.50", "10"], ["1000.5", "7.0"], ["90.5", "x,y"]]
