from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import knnserve
from knnserve.inference.held_out_predictions import REGRESSION_RECORDS_KEY, HeldOutPredictions
from tests.drift.support import FIXED_SEARCH, make_customer_table, report_frame
from tests.support import make_mixed_table


def make_price_table(row_count, seed=0):
    """Return a target whose noise is proportional to its value."""
    rng = np.random.default_rng(seed)
    area = rng.uniform(10, 200, row_count)
    return pd.DataFrame({"area": area, "price": area * rng.normal(1, 0.1, row_count)})


@pytest.fixture(scope="module")
def regressor():
    return knnserve.train(make_price_table(1500), "price", **FIXED_SEARCH)


def assert_scores_are_covered(report, actual_scores):
    assert list(report["estimated_scores"]) == list(actual_scores)
    for name, score in report["estimated_scores"].items():
        low, high = score["interval"]
        assert low <= actual_scores[name] <= high, name


def compute_macro_scores(y_true, y_pred):
    macro_scores = metrics.precision_recall_fscore_support(y_true, y_pred, average="macro")
    names = "precision_macro", "recall_macro", "f1_macro"
    return {"accuracy": np.mean(y_true == y_pred)} | dict(zip(names, macro_scores, strict=False))


def test_binary_scores_follow_a_covariate_shift(model):
    batch = make_customer_table(6000, seed=1).query("30 < tenure < 42")
    report = report_frame(model, batch)
    y_true, y_pred = batch["churn"] == "yes", model.predict(batch) == "yes"
    actual_scores = compute_macro_scores(y_true, y_pred) | {
        "precision": y_true[y_pred].mean(),
        "recall": y_pred[y_true].mean(),
        "false_positive_rate": y_pred[~y_true].mean(),
        "cost": np.mean(3 * (y_true & ~y_pred) + (y_pred & ~y_true)),
        "auc": metrics.roc_auc_score(y_true, model.predict_proba(batch)[:, 1]),
    }
    assert_scores_are_covered(report, actual_scores)
    accuracy = report["estimated_scores"]["accuracy"]
    assert accuracy["value"] == pytest.approx(actual_scores["accuracy"], abs=0.03)
    assert accuracy["value"] < accuracy["reference"] - 0.07
    assert report["estimate_reliable"]
    assert report["predictions"]["drifted"]


def test_multiclass_scores_follow_a_covariate_shift():
    model = knnserve.train(make_mixed_table(1500), "kind", **FIXED_SEARCH).model
    batch = make_mixed_table(4000, seed=1).query("4.5 < model_config < 7.5")
    report = report_frame(model, batch)
    actual_scores = compute_macro_scores(batch["kind"], model.predict(batch))
    assert_scores_are_covered(report, actual_scores)
    accuracy = report["estimated_scores"]["accuracy"]
    assert accuracy["value"] == pytest.approx(actual_scores["accuracy"], abs=0.03)
    assert accuracy["value"] < accuracy["reference"] - 0.03


def test_regression_scores_follow_a_covariate_shift(regressor):
    batch = make_price_table(3000, seed=1).query("area < 70")
    errors = regressor.model.predict(batch) - batch["price"]
    report = report_frame(regressor.model, batch)
    assert_scores_are_covered(
        report, {"rmse": np.mean(errors**2) ** 0.5, "mae": errors.abs().mean()}
    )
    rmse = report["estimated_scores"]["rmse"]
    assert rmse["value"] < rmse["reference"] / 2


def test_interval_narrows_with_more_rows(model, batch):
    scores = [report_frame(model, rows)["estimated_scores"] for rows in (batch[:30], batch)]
    few_width, many_width = (np.ptp(score["accuracy"]["interval"]) for score in scores)
    assert few_width > 2 * many_width > 0


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({"tenure": lambda table: table["tenure"] + 60}, "outside the reference rows"),
        ({"contract": "monthly"}, 'depends on "contract"'),
    ],
)
def test_estimate_is_unreliable_for_unfamiliar_or_corrupted_rows(model, batch, changes, note):
    report = report_frame(model, batch.assign(**changes))
    assert not report["estimate_reliable"]
    assert note in report["notes"][0]


def test_held_out_predictions_follow_save_add_remove_and_retrain(regressor, tmp_path):
    def get_row_numbers(model):
        return set(model.state.calibration[REGRESSION_RECORDS_KEY][:, 0])

    regressor.save(tmp_path / "model.joblib")
    model, batch = knnserve.load(tmp_path / "model.joblib"), make_price_table(100, seed=1)
    assert report_frame(model, batch) == report_frame(regressor.model, batch)
    assert get_row_numbers(model) == set(range(1500))
    added = knnserve.add(model, batch)
    assert get_row_numbers(added.model) > get_row_numbers(model)
    removed = knnserve.remove(added, row=[*added.rows, 7])
    assert get_row_numbers(removed.model) == get_row_numbers(model) - {7}
    retrained = knnserve.retrain(removed.model, batch).model
    held_out = HeldOutPredictions.from_state(retrained.state)
    assert len(held_out.predictions) == 1599
    assert np.corrcoef(held_out.predictions, held_out.y_true)[0, 1] > 0.95


@pytest.mark.parametrize("format_name", ["format1", "format2"])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_old_file_has_everything_but_estimates(format_name, task):
    model = knnserve.load(Path(__file__).parents[1] / f"persistence/{format_name}/{task}.joblib")
    frame = pd.DataFrame(model.schema.decode_rows(model.state.reference_values))
    report = report_frame(model, frame)
    assert (report["drifted"], report["estimate_reliable"]) == (False, False)
    assert (report["estimated_scores"], report["predictions"]) == ({}, None)
    assert report["notes"][-1].endswith("Train it again.")
    name = model.schema.names[0]
    assert report_frame(model, frame.assign(**{name: None}))["features"][0]["name"] == name


def test_removed_target_is_erased_from_the_predictions_of_its_neighbors():
    table = make_price_table(200)
    model = knnserve.train(table, "price", **FIXED_SEARCH | {"k": 1}).model
    predictions = HeldOutPredictions.from_state(model.state).predictions
    is_predicted = np.isin(table["price"], predictions)
    row_numbers = np.flatnonzero(is_predicted)[:10]
    removed = knnserve.remove(model, row=row_numbers.tolist()).model
    records = removed.state.calibration[REGRESSION_RECORDS_KEY]
    assert len(row_numbers) == 10
    assert len(records) > 150
    assert not np.isin(table["price"][row_numbers], records).any()


def test_unanimous_votes_for_distant_rows_are_no_evidence_of_a_better_score(model):
    batch = make_customer_table(300, seed=1)
    report = report_frame(model, batch.assign(tenure=batch["tenure"] * 1000))
    accuracy = report["estimated_scores"]["accuracy"]
    assert not report["estimate_reliable"]
    assert accuracy["interval"][0] <= accuracy["reference"] < accuracy["value"]
