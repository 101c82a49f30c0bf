import json

import pandas as pd
import pytest

import knnserve
from knnserve.errors import TableError
from tests.support import make_sales_table, run_cli, start_server

NEW_ROWS = make_sales_table(30, seed=1).assign(key=[f"new{index}" for index in range(30)])
SAMPLES, LABELS = NEW_ROWS.drop(columns="price"), NEW_ROWS[["key", "price"]]


@pytest.fixture(scope="module")
def model(sales_file):
    return knnserve.load(sales_file)


@pytest.fixture(scope="module")
def log_path(sales_file, tmp_path_factory):
    """A prediction log of two requests with 15 samples each, of which the first was retried."""
    path = tmp_path_factory.mktemp("log") / "predictions.jsonl"
    with start_server(sales_file, "--prediction-log", path) as server:
        for request_id, rows in ("a", SAMPLES[:15]), ("a", SAMPLES[:15]), ("b", SAMPLES[15:]):
            samples = json.loads(rows.to_json(orient="records"))
            headers = {"X-Request-Id": request_id}
            server.client.post("/predict", json=samples, headers=headers).raise_for_status()
    return path


def read_log(path):
    return pd.DataFrame(map(json.loads, path.read_text().splitlines()))


def test_labels_in_any_order_give_the_metrics_of_the_labelled_table(model):
    evaluation = knnserve.evaluate(model, SAMPLES, labels=LABELS[::-1])
    assert evaluation == knnserve.evaluate(model, NEW_ROWS)


def test_unmatched_and_repeated_keys_are_counted(model):
    extra = pd.DataFrame({"key": ["gone", None], "price": [1.0, 2.0]})
    labels = pd.concat([LABELS[:25], LABELS[:2], extra])
    evaluation = knnserve.evaluate(model, pd.concat([SAMPLES, SAMPLES[:1]]), labels=labels)
    assert evaluation["rows"]["scored"] == 25
    assert evaluation["notes"][-5:] == [
        "Repeated labels in labels were skipped: 2.",
        "Labels with no key in labels were skipped: 1.",
        'Labels whose key is not in table were skipped: 1. The first is "gone", at labels, row 27.',
        "Rows without a label in labels were skipped: 5.",
        "Rows with the key of a later row were skipped: 1.",
    ]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (pd.concat([LABELS, LABELS[3:4].assign(price=1)]), r'row 30: .*"new3".* labels, row 3\.'),
        (LABELS.assign(key=range(30)), "found none"),
        (LABELS.rename(columns={"key": "name"}), 'expected the key columns "key", or "request_id"'),
        (LABELS.rename(columns={"price": "cost"}), 'expected one column "price"'),
    ],
)
def test_unusable_labels_are_rejected(model, labels, message):
    with pytest.raises(TableError, match=message):
        knnserve.add(model, SAMPLES, labels=labels)


def test_add_joins_a_log_by_request_id_and_index(sales_file, model, log_path, tmp_path):
    labels = {"request_id": ["a"] * 15 + ["b"] * 15, "index": [*range(15)] * 2}
    pd.DataFrame(labels).assign(price=LABELS["price"]).to_csv(tmp_path / "labels.csv", index=False)
    output = tmp_path / "updated.joblib"
    result = run_cli("add", sales_file, log_path, "--labels", tmp_path / "labels.csv", "-o", output)
    assert result.returncode == 0, result.stderr
    expected = knnserve.add(model, NEW_ROWS).model.export_rows()
    pd.testing.assert_frame_equal(knnserve.load(output).export_rows(), expected)


def test_evaluate_joins_a_log_by_id(sales_file, model, log_path, tmp_path):
    LABELS.to_csv(tmp_path / "labels.csv", index=False)
    result = run_cli(
        "evaluate", sales_file, log_path, "--labels", tmp_path / "labels.csv", "--json"
    )
    assert json.loads(result.stdout)["rmse"] == knnserve.evaluate(model, NEW_ROWS)["rmse"]


def test_request_id_of_several_samples_is_ambiguous(model, log_path):
    labels = pd.DataFrame({"request_id": ["b"], "price": [100]})
    with pytest.raises(TableError, match='Add the column "index"'):
        knnserve.evaluate(model, read_log(log_path), labels=labels)


def test_records_of_other_models_are_skipped(model, log_path):
    log = read_log(log_path)
    log.loc[log["request_id"] == "a", "model"] = "other"
    assert knnserve.evaluate(model, log, labels=LABELS)["rows"]["scored"] == 15
