"""Tests of the quality gate options `require` and `must_beat`."""

import pandas as pd
import pytest

import knnserve
from knnserve import GateError, KnnserveError
from tests.training.support import make_blobs_table, make_linear_table, train_quick_model

HOLDOUT = make_blobs_table([50, 50], seed=1)


@pytest.fixture(scope="module")
def strong_model():
    return train_quick_model(make_blobs_table([100, 100], class_separation=3))


@pytest.fixture(scope="module")
def weak_model():
    return train_quick_model(make_blobs_table([100, 100], class_separation=3).drop(columns="x0"))


def test_require_passes_or_reports_failed_requirement(strong_model):
    assert knnserve.evaluate(
        strong_model, HOLDOUT, require=["AUC >= 0.7,refused<=1%", "log_loss<9"]
    )
    with pytest.raises(GateError, match=r"^Requirement accuracy>=0\.999: accuracy is 0\.\d+\.$"):
        knnserve.evaluate(strong_model, HOLDOUT, require=["auc>=0.7", "accuracy>=0.999"])
    with pytest.raises(GateError, match="auc is undefined"):
        knnserve.evaluate(strong_model, HOLDOUT[HOLDOUT.y == "a"], require="auc>=0.1")
    with pytest.raises(GateError):
        knnserve.add(strong_model, HOLDOUT, require="coverage>1")
    with pytest.raises(GateError):
        train_quick_model(make_linear_table(100), require="rmse<=0.01")


@pytest.mark.parametrize(
    ("require", "message"),
    [
        ("auc", "put it in quotes"),
        ("auc=0.8", "such as"),
        ("auc>=nan", "such as"),
        ("acuracy>=0.8", 'Did you mean "accuracy"'),
        ("rmse<=1", "has no rmse"),
    ],
)
def test_require_rejects_invalid_expression(strong_model, require, message):
    with pytest.raises(KnnserveError, match=message) as exception_info:
        knnserve.evaluate(strong_model, HOLDOUT, require=require)
    assert exception_info.type is KnnserveError


def test_must_beat_compares_on_rows_unseen_by_both_models(strong_model, weak_model):
    assert knnserve.evaluate(strong_model, HOLDOUT, must_beat=weak_model)
    updated_model = knnserve.add(weak_model, HOLDOUT[:40], force=True)
    with pytest.raises(GateError, match=r"does not outperform .* on 60 rows that neither"):
        knnserve.evaluate(updated_model, HOLDOUT, must_beat=strong_model)
    with pytest.raises(GateError, match="does not outperform"):
        knnserve.evaluate(strong_model, HOLDOUT, must_beat=strong_model)
    with pytest.raises(GateError, match=r"Too few rows .* found 10"):
        knnserve.evaluate(strong_model, HOLDOUT[:50], must_beat=updated_model)
    with pytest.raises(KnnserveError, match="found a regression model"):
        knnserve.evaluate(strong_model, HOLDOUT, must_beat=train_quick_model(make_linear_table(50)))


def test_train_compares_on_test_rows_unseen_by_champion():
    old_rows, new_rows = make_linear_table(300), make_linear_table(300, seed=1)
    champion = train_quick_model(old_rows.drop(columns="x0"), all_rows=True)
    (result,) = train_quick_model(
        pd.concat([old_rows, new_rows]), must_beat=champion, all_rows=True
    ).gate_results
    assert 30 < int(result.message.split(" on ")[1].split()[0]) < 60
    with pytest.raises(GateError, match="found 0"):
        train_quick_model(old_rows, must_beat=champion)


def test_must_beat_matches_classes_by_label(strong_model):
    frame = make_blobs_table([100, 100, 100], class_separation=3).replace({"c": "_first"})
    holdout = make_blobs_table([30, 30, 30], class_separation=3, seed=2).replace({"c": "_first"})
    assert knnserve.evaluate(train_quick_model(frame), holdout, must_beat=strong_model)
    with pytest.raises(GateError, match=r"against 0\.[89]"):
        knnserve.evaluate(strong_model, holdout, must_beat=train_quick_model(frame))


IMBALANCED = make_blobs_table([480, 120], class_separation=1.5)
IMBALANCED_HOLDOUT = make_blobs_table([800, 200], class_separation=1.5, seed=1)


def compute_mean_cost(trained, false_negative_cost):
    predicted, actual = trained.model.predict(IMBALANCED_HOLDOUT), IMBALANCED_HOLDOUT["y"]
    return ((predicted != actual) * actual.map({"a": 1, "b": false_negative_cost})).mean()


@pytest.mark.parametrize("options", [{"cost": (19, 1)}, {"threshold": 0.05}])
def test_must_beat_compares_costs_if_either_model_has_them(options, tmp_path):
    unweighted, weighted = (
        train_quick_model(IMBALANCED, k=15),
        train_quick_model(IMBALANCED, k=15, **options),
    )
    low, high = compute_mean_cost(weighted, 19), compute_mean_cost(unweighted, 19)
    f1_scores = [
        knnserve.evaluate(m, IMBALANCED_HOLDOUT)["f1_macro"] for m in (weighted, unweighted)
    ]
    assert low < high and f1_scores[0] < f1_scores[1]
    weighted.save(tmp_path / "model.joblib")
    loaded = knnserve.load(tmp_path / "model.joblib")

    assert knnserve.evaluate(loaded, IMBALANCED_HOLDOUT, must_beat=unweighted)
    with pytest.raises(GateError, match=rf"mean cost \(19:1\) {high:.3g} against {low:.3g},"):
        knnserve.evaluate(unweighted, IMBALANCED_HOLDOUT, must_beat=loaded)
    with pytest.raises(GateError, match="mean cost"):
        train_quick_model(IMBALANCED_HOLDOUT, k=15, must_beat=loaded)
    assert (
        train_quick_model(IMBALANCED_HOLDOUT, k=15, must_beat=unweighted, **options)
        .gate_results[0]
        .passed
    )


@pytest.mark.parametrize(
    ("options", "expected_costs"), [({"cost": (1, 1)}, "1:1"), ({"threshold": 0.2}, "2:1")]
)
def test_must_beat_prefers_explicit_costs_then_candidate_costs(options, expected_costs):
    champion = train_quick_model(IMBALANCED, k=15, cost=(2, 1))
    uninformative_model = train_quick_model(IMBALANCED.drop(columns="x0"), k=1, **options)
    with pytest.raises(GateError, match=rf"mean cost \({expected_costs}\)"):
        knnserve.evaluate(uninformative_model, IMBALANCED_HOLDOUT, must_beat=champion)


def test_must_beat_compares_macro_f1_if_threshold_was_tuned():
    tuned_model = knnserve.train(
        make_blobs_table([1100, 100], class_separation=1.5), "y", space="standard", k=50
    )
    assert tuned_model.card["selected"]["threshold"] < 0.5
    with pytest.raises(GateError, match="macro F1"):
        knnserve.evaluate(tuned_model, IMBALANCED_HOLDOUT, must_beat=tuned_model)
