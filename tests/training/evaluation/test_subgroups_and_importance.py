"""Subgroup scores, task-specific metrics, degradation warnings and permutation importance."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sklearn_metrics

import knnserve
from knnserve.errors import GateError, KnnserveError, TooLargeError
from tests.support import run_cli


def make_churn_table(row_count, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["usage", "tenure", "noise"])
    frame["segment"] = rng.choice(["senior", "other"], row_count, p=[0.3, 0.7])
    risk = 3 * frame.usage + frame.tenure + rng.normal(size=row_count)
    return frame.assign(churn=np.where(risk > 2, "yes", "no"))


def make_price_table(row_count, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["size", "age", "noise"])
    return frame.assign(price=100 + 10 * frame["size"] + 3 * frame.age)


@pytest.fixture(scope="module")
def classifier():
    return knnserve.train(make_churn_table(2000, 0), "churn", search="quick", cost=(3, 1))


@pytest.fixture(scope="module")
def regressor():
    return knnserve.train(make_price_table(1000, 0), "price", search="quick")


def test_positive_class_metrics_and_cost_match_confusion_matrix(classifier):
    frame = make_churn_table(500, 1)
    evaluation = knnserve.evaluate(classifier, frame)
    predictions = classifier.model.predict(frame)
    (tn, fp), (fn, tp) = sklearn_metrics.confusion_matrix(frame.churn, predictions)
    expected = {
        "precision": tp / (tp + fp),
        "recall": tp / (tp + fn),
        "false_positive_rate": fp / (fp + tn),
        "cost": (3 * fn + fp) / len(frame),
    }
    for name, value in expected.items():
        assert evaluation[name] == pytest.approx(value, abs=1e-4)
        lower, upper = evaluation["intervals"][name]
        assert lower < value < upper
    assert evaluation["baseline"]["cost"] == pytest.approx(3 * (tp + fn) / len(frame))
    assert expected.keys() <= classifier.card["test"].keys()


def test_mape_matches_sklearn_and_requires_positive_targets(regressor):
    frame = make_price_table(300, 1)
    predictions = regressor.model.predict(frame)
    expected = sklearn_metrics.mean_absolute_percentage_error(frame.price, predictions)
    evaluation = knnserve.evaluate(regressor, frame, require="mape<=5%")
    assert evaluation["mape"] == pytest.approx(expected, abs=1e-4)
    frame.loc[0, "price"] = 0
    with pytest.raises(GateError, match="requires positive targets"):
        knnserve.evaluate(regressor, frame, require="mape<=5%")


@pytest.mark.parametrize(
    ("passing", "failing"),
    [
        ("recall>=0.7", "recall>=0.999"),
        ("precision>0.5", "precision>0.99"),
        ("cost<0.5", "cost<1%"),
    ],
)
def test_gate_checks_positive_class_metrics(classifier, passing, failing):
    frame = make_churn_table(500, 1)
    knnserve.evaluate(classifier, frame, require=passing)
    with pytest.raises(GateError, match=failing[:4]):
        knnserve.evaluate(classifier, frame, require=failing)


def test_gate_rejects_positive_class_metric_for_three_classes():
    with pytest.raises(KnnserveError, match="expected 2 classes for recall, found 3"):
        knnserve.train(require="recall>=0.9")


def test_subgroup_scores_equal_evaluation_of_their_rows(classifier):
    frame = make_churn_table(600, 2)
    frame.loc[:9, "churn"] = None
    groups = knnserve.evaluate(classifier, frame, by="segment")["groups"]
    assert [group["value"] for group in groups] == ["other", "senior"]
    for group in groups:
        expected = knnserve.evaluate(classifier, frame[frame.segment == group["value"]])
        assert group["rows"] == expected["rows"]["scored"]
        for name in "accuracy", "false_positive_rate", "auc", "cost", "coverage":
            assert group[name] == expected[name]


def test_subgroup_column_may_be_target_or_have_empty_cells(classifier):
    frame = make_churn_table(200, 3).assign(region=["north", None, "north", "south"] * 50)
    frame.loc[0, "region"] = "single"
    groups = knnserve.evaluate(classifier, frame, by="region")["groups"]
    row_counts = {group["value"]: group["rows"] for group in groups}
    assert row_counts == {"north": 99, None: 50, "south": 50, "single": 1}
    negative_group, positive_group = knnserve.evaluate(classifier, frame, by="churn")["groups"]
    assert "recall" not in negative_group and "false_positive_rate" not in positive_group


def test_subgroup_column_errors_name_the_cause(classifier):
    frame = make_churn_table(200, 3)
    with pytest.raises(TooLargeError, match='100 distinct values in "usage", found 200'):
        knnserve.evaluate(classifier, frame, by="usage")
    with pytest.raises(KnnserveError, match=r'no column "segmnt".*segment'):
        knnserve.evaluate(classifier, frame, by="segmnt")


def test_evaluate_command_prints_subgroups(classifier, tmp_path):
    classifier.save(tmp_path / "model.joblib")
    make_churn_table(300, 4).to_csv(tmp_path / "later.csv", index=False)
    arguments = "evaluate", tmp_path / "model.joblib", tmp_path / "later.csv", "--by", "segment"
    groups = json.loads(run_cli(*arguments, "--json").stdout)["groups"]
    table_text = run_cli(*arguments).stdout.partition("By subgroup")[2]
    assert f"{groups[1]['false_positive_rate']:.4f}" in table_text and "senior" in table_text


def test_evaluate_warns_of_recall_class_coverage_and_outliers(classifier):
    frame = make_churn_table(1500, 5)
    frame.loc[(frame.churn == "yes") & (frame.index % 2 == 0), "usage"] -= 1.5
    frame.loc[frame.index % 4 == 0, "noise"] += 6
    notes = " ".join(knnserve.evaluate(classifier, frame)["notes"])
    assert 'Recall has degraded: "yes"' in notes
    assert 'Class coverage is below the nominal 90%: "yes"' in notes
    assert "of the rows are outliers, against a nominal rate of 1%" in notes


@pytest.mark.parametrize("row_count", [30, 300, 3000])
def test_evaluate_does_not_warn_of_training_distribution(classifier, row_count):
    notes = " ".join(knnserve.evaluate(classifier, make_churn_table(row_count, 6))["notes"])
    assert not any(text in notes for text in ("Recall has", "Class coverage", "are outliers"))


def test_importance_ranks_features_whose_weights_are_equal(regressor, classifier):
    entries = {entry["name"]: entry for entry in regressor.card["features"]}
    assert entries["size"]["weight"] == pytest.approx(entries["noise"]["weight"], abs=0.02)
    # Permuting a feature with coefficient 10 gives errors of about 10 * sqrt(2).
    assert 10 < entries["size"]["importance"] < 14
    assert 1 < entries["age"]["importance"] < 4
    assert abs(entries["noise"]["importance"]) < 0.5
    summary = regressor.model._repr_html_()
    assert summary.index("<td>size") < summary.index("<td>age") < summary.index("<td>noise")
    usage, tenure, *others = (entry["importance"] for entry in classifier.card["features"])
    assert usage > tenure > max(others)


def test_importance_survives_updates_and_tolerating(regressor):
    expected = [entry["importance"] for entry in regressor.card["features"]]
    for model in knnserve.remove(regressor, row=[1]).model, regressor.model.tolerating("all"):
        assert [entry["importance"] for entry in model.card["features"]] == expected
