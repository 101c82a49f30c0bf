"""Tests of a vector feature in the Python API, the Pipeline, bulk scoring and updates."""

import json

import joblib
import numpy as np
import pandas as pd
import pyarrow as arrow
import pyarrow.parquet
import pytest
from typer.testing import CliRunner

import knnserve
from knnserve.explain.background import get_background
from knnserve_app.cli.main import build_cli
from tests.vector_support import DIMENSION_COUNT, build_model_pair, make_vector_table

LABELED_FRAME = make_vector_table(40, seed=1)
FRAME = LABELED_FRAME.drop(columns="amount")
SAMPLES = FRAME.to_dict("records")
MATRIX = np.array(FRAME["embedding"].tolist(), np.float32)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return build_model_pair(make_vector_table(), tmp_path_factory.mktemp("mixed"), tolerate="all")


@pytest.fixture(scope="module")
def single_pair(tmp_path_factory):
    frame = make_vector_table()[["embedding", "amount"]]
    return build_model_pair(frame, tmp_path_factory.mktemp("single"))


def invoke_cli(*arguments):
    return CliRunner().invoke(build_cli(), [*map(str, arguments)], catch_exceptions=False).output


@pytest.mark.parametrize("convert", [list, tuple, np.float32, lambda cell: [*np.float32(cell)]])
def test_python_input_is_predicted(pair, convert):
    frame, expected = (
        FRAME.assign(embedding=FRAME["embedding"].map(convert)),
        pair.predict_expected(FRAME),
    )
    for X in frame, frame.to_dict("records"), frame.to_numpy().tolist():
        assert pair.model.predict(X).tolist() == expected
    assert pair.model.predict(frame[:1]).tolist() == expected[:1]
    assert pair.model.predict_table(frame)["prediction"].tolist() == expected


def test_matrix_is_accepted_if_the_only_feature_is_a_vector(single_pair):
    model, expected = single_pair.model, single_pair.predict_expected(FRAME[["embedding"]])
    for X in MATRIX, MATRIX.tolist(), list(MATRIX), FRAME["embedding"], FRAME[["embedding"]].values:
        assert model.predict(X).tolist() == expected
    with pytest.raises(knnserve.SampleError, match=r"embedding.*\(samples, 6\), .* \(40, 5\)"):
        model.predict(MATRIX[:, :5])
    with pytest.raises(knnserve.SampleError, match=r"row 1.*embedding.*found NaN at index 2"):
        model.predict(np.array([[0] * 6, [0, 0, np.nan, 0, 0, 0]]))


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        ([1.0], "found an array of 1 value"),
        ([0.5] * 7, "found an array of 7 values"),
        ([0, 0, 0, np.inf, 0, 0], "found Infinity at index 3"),
        ([np.nan, 0, 0, 0, 0, 0], "found NaN at index 0"),
        ([0.5, 0, 0, 0, 0, None], "at index 5"),
        ("north", 'found "north"'),
    ],
)
def test_invalid_vector_is_reported_once_under_the_feature_name(pair, vector, message):
    samples = [SAMPLES[0], SAMPLES[1] | {"embedding": vector}]
    for X in samples, pd.DataFrame(samples):
        with pytest.raises(knnserve.SampleError, match=f"6 finite numbers.*{message}") as exc_info:
            pair.model.predict(X)
        (issue,) = exc_info.value.problems
        assert (issue.row, issue.feature, issue.type) == (1, "embedding", "vector_type")


def test_components_are_not_flagged_but_a_distant_vector_is_an_outlier(pair):
    vectors = [[1.2, 0, 0, 0, 0, 0], [9] * 6, None]
    frame = pd.DataFrame([SAMPLES[0] | {"embedding": vector} for vector in vectors])
    result = pair.model.predict_table(frame)
    assert result["extrapolated"].tolist() == ["", "", ""]
    assert result["imputed"].tolist() == ["", "", "embedding"]
    assert result["outlier"].tolist() == [False, True, False]


def test_explanation_computes_one_shapley_value_per_feature(pair):
    model, vector_columns = pair.model, list(range(1, 7))
    sample = model.sample_validator.decode_mappings(SAMPLES[:1])
    background = get_background(model)
    # The exact Shapley value of the vector's columns, over all coalitions of columns 0 and 7.
    shapley_value = 0.0
    for coalition, weight in ([], 1 / 3), ([0], 1 / 6), ([7], 1 / 6), ([0, 7], 1 / 3):
        for sign, columns in (1, coalition + vector_columns), (-1, coalition):
            masked_samples = np.where(np.isin(range(8), columns), sample, background.values)
            predictions = model.predict_batch(masked_samples).predictions
            shapley_value += sign * weight * background.cluster_weights @ predictions
    (explanation,) = model.explain(SAMPLES[:1])
    contributions = explanation["contributions"]
    assert list(contributions) == ["size", "embedding", "color"]
    assert contributions["embedding"] == pytest.approx(shapley_value)
    total = explanation["base"] + sum(contributions.values())
    assert total == pytest.approx(explanation["prediction"])


def test_pipeline_accepts_lists_arrays_and_missing_vectors(pair):
    frame = FRAME[:4].assign(embedding=[MATRIX[0], MATRIX[1].tolist(), None, np.nan])
    np.testing.assert_allclose(joblib.load(pair.path).predict(frame), pair.model.predict(frame))


def test_card_and_summary_describe_the_feature(pair):
    entry = pair.model.card["features"][1]
    assert (entry["type"], entry["dimensions"]) == ("vector", DIMENSION_COUNT)
    assert "6 dimensions" in invoke_cli("info", pair.path)


def test_bulk_scoring_preserves_a_parquet_list_column(pair, tmp_path):
    list_type = arrow.list_(arrow.float32(), DIMENSION_COUNT)
    table = arrow.Table.from_pandas(FRAME).set_column(
        1, "embedding", arrow.array(list(MATRIX), list_type)
    )
    arrow.parquet.write_table(table, tmp_path / "input.parquet")
    for name in "output.parquet", "output.csv":
        invoke_cli("predict", pair.path, tmp_path / "input.parquet", "--output", tmp_path / name)
    output = arrow.parquet.read_table(tmp_path / "output.parquet")
    assert output["embedding"].equals(table["embedding"])
    assert output["prediction"].to_pylist() == pair.predict_expected(FRAME)
    cells = pd.read_csv(tmp_path / "output.csv")["embedding"]
    assert [*map(json.loads, cells)] == MATRIX.tolist()


def test_bulk_scoring_writes_json_arrays_as_json(pair, tmp_path):
    FRAME.to_json(tmp_path / "input.jsonl", orient="records", lines=True)
    invoke_cli("predict", pair.path, tmp_path / "input.jsonl", "--output", tmp_path / "output.csv")
    output = pd.read_csv(tmp_path / "output.csv")
    assert [*map(json.loads, output["embedding"])] == MATRIX.tolist()
    assert output["prediction"].tolist() == pytest.approx(pair.predict_expected(FRAME))


def test_bulk_scoring_rejects_only_the_invalid_csv_row(pair, tmp_path):
    FRAME.assign(embedding=[MATRIX[0, :5], *MATRIX[1:]]).to_csv(tmp_path / "input.csv", index=False)
    invoke_cli("predict", pair.path, tmp_path / "input.csv", "--output", tmp_path / "output.csv")
    output = pd.read_csv(tmp_path / "output.csv")
    assert output["embedding"].equals(pd.read_csv(tmp_path / "input.csv")["embedding"])
    assert "found an array of 5 values" in output["error"][0]
    assert output["prediction"][1:].tolist() == pytest.approx(pair.predict_expected(FRAME[1:]))


def test_rows_are_added_and_removed(pair):
    frame = LABELED_FRAME.assign(color=["green"] * 10 + LABELED_FRAME["color"][10:].tolist())
    added = knnserve.add(pair.model, frame).model
    distances, row_numbers = added.kneighbors(frame, 1)
    assert distances.max() == 0
    removed = knnserve.remove(added, row=row_numbers.ravel().tolist()).model
    assert removed.predict(FRAME).tolist() == pair.predict_expected(FRAME)
    assert removed.schema.features[1] == pair.model.schema.features[1]


def test_evaluation_reads_vectors(pair):
    errors = pair.predict_expected(FRAME) - LABELED_FRAME["amount"]
    evaluation = knnserve.evaluate(pair.model, LABELED_FRAME)
    assert evaluation["mae"] == pytest.approx(errors.abs().mean(), rel=1e-3)


def test_trained_model_with_dates_survives_new_categories_and_removal(tmp_path):
    frame = make_vector_table(240)
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(240), "D")
    frame["amount"] += 3 * (frame["day"].dt.day_of_week >= 5)
    frame.loc[::20, "embedding"] = None
    frame.loc[200:, "color"] = "green"
    trained = knnserve.train(frame[:200], "amount", search="quick", no_time=True, keep=["day"])
    types = [entry["type"] for entry in trained.model.card["features"]]
    assert types == ["number", "vector", "category", "date"]
    updated = knnserve.remove(knnserve.add(trained, frame[200:], force=True), row=range(20))
    updated.save(tmp_path / "model.joblib")
    model, samples = knnserve.load(tmp_path / "model.joblib"), frame[:20]
    assert model.kneighbors(frame[200:], 1)[1].ravel().tolist() == [*range(200, 240)]
    np.testing.assert_allclose(updated.pipeline.predict(samples), model.predict(samples))
