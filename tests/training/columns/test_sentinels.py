"""Tests of sentinels: numbers such as -200 that encode a missing value."""

import json

import httpx
import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.errors import SampleError, TableError
from knnserve.io import ReadOptions, read_table
from knnserve_training.columns import ColumnOptions, build_dataset
from knnserve_training.columns.sentinels import find_sentinels
from tests.support import make_regression_table, start_server
from tests.training.columns.support import SIZE_VALUES, build_csv, build_small_dataset

TEMPERATURES = np.linspace(-10, 40, 77).tolist()


def make_table(code=-200):
    frame = make_regression_table(100)
    frame.loc[:4, "area"], frame.loc[3:8, "price"] = code, code
    return frame


@pytest.fixture(scope="module")
def trained():
    return knnserve.train(make_table(), "price", search="quick", gap="-200")


@pytest.mark.parametrize("code", [-200, -99, -999, -9999, -999.9, -999.25, 999, 9999, -32768])
def test_repeated_isolated_code_is_a_sentinel(code):
    assert find_sentinels(np.array([*TEMPERATURES, code, code, np.nan])) == [code]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2, 3, 4, 5, 98, 98, 99, 99], [98, 99]),
        ([*range(2, 1500), -200, -200], [-200]),
        ([*range(-9, 30), -9, -8, -999, -999], [-999]),
        ([*SIZE_VALUES, 9999999], []),
        ([*SIZE_VALUES, 5000, 5000], []),
        ([*range(900), 999, 999], []),
        ([*range(-190, 50), -200, -200], []),
        ([92, 95, 99] * 5, []),
        ([199, 249, 399, 999] * 5, []),
        ([-100, 0, 50] * 5, []),
        ([0, 999] * 5, []),
        ([np.nan], []),
    ],
)
def test_only_codes_outside_the_distribution_are_sentinels(values, expected):
    assert find_sentinels(np.array(values, float)) == expected


@pytest.mark.parametrize("column", ["area", "price"])
def test_training_rejects_sentinel_and_suggests_both_options(column):
    frame = make_regression_table(100)
    frame.loc[3:5, column] = -200
    with pytest.raises(TableError, match=rf'row 3, column "{column}".*gap=-200.*not_gap=-200'):
        knnserve.train(frame, "price")


def test_dropped_and_categorical_columns_are_not_checked():
    columns = {"answer": [1, 2, 3, 99]}
    dataset = build_small_dataset(columns, categorical=["answer"])
    assert dataset.categories["answer"] == (1, 2, 3, 99)
    assert build_small_dataset(columns, drop=["answer"]).feature_names == ["size"]


@pytest.mark.parametrize("cell", ["-200", "-200,0", "-200,00", "-2E2"])
def test_declared_sentinel_matches_by_value(cell):
    text = f"a;y\n{cell};1,5\n2,5;{cell}\n3,5;2,5\n4,5;0,5\n".encode()
    dataset = build_dataset(read_table(text, ReadOptions(gap=["-200"])), ColumnOptions(target="y"))
    np.testing.assert_array_equal(dataset.values[:, 0], [np.nan, 3.5, 4.5])
    assert dataset.unlabeled_count == 1


def test_sentinel_is_not_a_class_but_zero_is():
    text = build_csv({"size": SIZE_VALUES, "y": [0, 1, 0, 1, 0, -999]})
    with pytest.raises(TableError, match="gap=-999"):
        build_dataset(read_table(text), ColumnOptions(target="y"))
    table = read_table(text, ReadOptions(gap=["-999", "0"]))
    dataset = build_dataset(table, ColumnOptions(target="y"))
    assert (dataset.classes, dataset.unlabeled_count) == ([0, 1], 10)


def test_evaluation_treats_a_sentinel_class_label_as_missing():
    frame = pd.DataFrame({"size": SIZE_VALUES, "y": [0, 1, 0, 1, 0, -999] * 10})
    classifier = knnserve.train(frame, "y", search="quick", gap="-999")
    assert knnserve.evaluate(classifier, frame)["rows"]["unlabelled"] == 10


def test_declared_sentinel_is_missing_in_every_python_input(trained):
    model, frame = trained.model, make_table()[["area", "age"]]
    expected = model.predict(frame.replace(-200, np.nan))
    for samples in frame, frame.to_numpy(), frame.to_dict("records"):
        np.testing.assert_array_equal(model.predict(samples), expected)
    np.testing.assert_allclose(trained.pipeline.predict(frame)[:5], expected[:5])
    assert knnserve.evaluate(trained, make_table())["rows"]["unlabelled"] == 6
    with pytest.raises(SampleError, match="no missing values"):
        model.predict([{"area": 50, "age": -200}])


def test_declared_sentinel_is_missing_in_every_protocol(trained, tmp_path):
    trained.save(tmp_path / "model.joblib")
    expected = trained.model.predict([{"area": None, "age": 30}])[0]
    sample = {"area": -200, "age": 30}
    tensor = {"name": "x", "datatype": "FP64", "shape": [1, 2], "data": [-200, 30]}
    requests = [
        ("/predict", sample),
        ("/predict", [sample]),
        ("/invocations", {"instances": [sample]}),
        (f"/v2/models/{trained.model.card['name']}/infer", {"inputs": [tensor]}),
    ]
    with start_server(tmp_path / "model.joblib") as server:
        for path, body in requests:
            response = httpx.post(server.url + path, json=body)
            assert response.status_code == 200, response.text
            assert json.dumps(expected) in response.text


@pytest.mark.parametrize(
    ("command", "column"), [(knnserve.evaluate, "price"), (knnserve.add, "area")]
)
def test_new_sentinel_in_a_later_table_is_rejected(trained, command, column):
    frame = make_regression_table(30, seed=1)
    frame.loc[:2, column] = -999
    with pytest.raises(TableError, match=rf'"{column}".*gap=-999'):
        command(trained, frame)
    updated = knnserve.add(trained, frame, gap=-999)
    assert updated.model.state.targets.min() > -999
    assert np.nanmin(updated.model.state.reference_values) >= 0


def test_value_declared_non_sentinel_is_accepted_in_later_tables():
    result = knnserve.train(make_table(), "price", search="quick", not_gap=-200)
    assert result.model.schema.features[0].observed[0] == -200
    assert knnserve.evaluate(result, make_table())["rows"]["unlabelled"] == 0
    assert len(knnserve.audit(make_table(), "price", as_is=True)) == 100


@pytest.mark.parametrize("options", [{"not_gap": ["ND"]}, {"not_gap": ["-9"], "gap": ["-9.0"]}])
def test_invalid_not_gap_option_is_rejected(options):
    with pytest.raises(TableError, match="not_gap"):
        ReadOptions(**options)
