from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.errors import KnnserveError
from knnserve.inference.abstention import GROUP_ID, RECORDS_KEY, ROW_NUMBER
from knnserve.rows.changes import RowChange
from knnserve.rows.live_rows import LiveRows
from tests.abstention.support import FIXED_SEARCH, make_loan_table
from tests.support import make_mixed_table, make_regression_table


def get_records(model):
    return model.state.calibration[RECORDS_KEY]


def make_disputed_rows(row_count):
    """Return rows of a third class, inside the range of the other two."""
    rng = np.random.default_rng(2)
    values = {name: rng.normal(12, 0.02, row_count) for name in ("debt", "income")}
    return pd.DataFrame(values | {"outcome": "disputed"})


@pytest.mark.parametrize("max_error", [0.03, 0.05, 0.1])
def test_bound_holds_for_each_predicted_class(trained, new_rows, max_error):
    table = trained.model.predict_table(new_rows, max_error=max_error)
    automated = table[~table["abstain"]]
    assert 0.3 < len(automated) / len(table) < 1
    error_rates = (automated["prediction"] != automated["outcome"]).groupby(automated["prediction"])
    assert error_rates.mean().max() <= max_error


def test_abstention_follows_the_card_and_changes_no_other_column(trained, new_rows):
    table = trained.model.predict_table(new_rows, proba=True)
    min_probabilities = trained.card["abstention"]["min_probabilities"]
    is_confident = (table["proba_default"] >= min_probabilities["default"]) | (
        table["proba_repaid"] >= min_probabilities["repaid"]
    )
    assert (is_confident & table["outlier"]).any()
    assert table["abstain"].tolist() == (~is_confident | table["outlier"]).tolist()
    assert table["abstain"].tolist() == trained.model.predict_abstention(new_rows).tolist()
    other = trained.model.predict_table(new_rows, proba=True, max_error=0.2)
    pd.testing.assert_frame_equal(other.drop(columns="abstain"), table.drop(columns="abstain"))


@pytest.mark.parametrize("outlier_rate", [0.002, 0.01, 0.1])
def test_outlier_rate_sets_the_false_alarm_rate(trained, new_rows, outlier_rate):
    table = trained.model.predict_table(new_rows, max_error=0.5, outlier_rate=outlier_rate)
    assert outlier_rate / 3 < table["outlier"].mean() < 2 * outlier_rate
    assert table["abstain"][table["outlier"]].all()
    assert table["abstain"][~table["outlier"]].mean() < 0.01


def test_rates_are_defaults_of_the_file_and_survive_retraining(tmp_path):
    rates = {"max_error": 0.2, "outlier_rate": 0.1}
    knnserve.train(make_loan_table(300), "outcome", **rates, **FIXED_SEARCH).save(tmp_path / "m")
    loaded = knnserve.load(tmp_path / "m")
    for model in loaded, knnserve.retrain(loaded).model:
        table = model.predict_table(make_loan_table(3000, seed=1))
        assert table["outlier"].mean() > 0.05
        assert model.card["outlier_rate"] == 0.1
        assert model.card["abstention"]["max_error"] == 0.2
        assert 0 < table["abstain"].mean() < 1


def test_unsupported_rate_abstains_and_is_noted_until_rows_are_added():
    table = make_loan_table(1000).assign(debt=lambda rows: rows.debt + 5 * (rows.outcome < "r"))
    trained = knnserve.train(table[:60], "outcome", max_error=0.05, **FIXED_SEARCH)
    assert trained.model.predict_abstention(table[:60]).all()
    assert trained.card["notes"][0].startswith("Every sample abstains: the 60 held-out rows")
    updated = knnserve.add(trained, table[60:])
    assert updated.model.predict_abstention(table[:60]).mean() < 0.2
    assert not any("abstains" in note for note in updated.card["notes"])


def test_duplicates_and_groups_add_no_evidence():
    table = make_loan_table(40).assign(debt=lambda rows: rows.debt + 9 * (rows.outcome < "r"))
    copies = pd.concat([table] * 20).rename_axis("customer").reset_index()
    jittered = copies.assign(debt=copies["debt"] + np.linspace(0, 0.01, len(copies)))
    for rows, options, is_supported in [
        (copies.drop(columns="customer"), {}, False),
        (jittered, {"group": "customer"}, False),
        (jittered.drop(columns="customer"), {"no_group": True, "no_time": True}, True),
    ]:
        card = knnserve.train(rows, "outcome", max_error=0.05, **options, **FIXED_SEARCH).card
        assert bool(card["abstention"]["min_probabilities"]) == is_supported


def test_removal_erases_records_and_undoes_an_addition(trained, new_rows):
    records = get_records(trained.model)
    row_numbers = records[:50, ROW_NUMBER].astype(int).tolist()
    removed = knnserve.remove(trained, row=row_numbers)
    np.testing.assert_array_equal(get_records(removed.model), records[50:])
    assert removed.card["abstention"]["calibration_rows"] == len(records) - 50
    added = knnserve.add(trained, new_rows[:100])
    added_records = get_records(added.model)
    assert len(np.unique(added_records[:, GROUP_ID])) == len(added_records) > len(records)
    restored = knnserve.remove(added, row=added.rows)
    np.testing.assert_array_equal(get_records(restored.model), records)


def test_written_class_abstains_and_other_classes_keep_their_thresholds(trained):
    rows, live_rows = make_disputed_rows(40), LiveRows(trained.model)
    prepared = live_rows.prepare_rows(rows.to_dict("records"))
    changes = [RowChange(revision, *row) for revision, row in enumerate(prepared, 1)]
    snapshot = live_rows.apply_changes(changes)
    assert set(snapshot.predict(rows)) == {"disputed"}
    assert snapshot.predict_abstention(rows, max_error=0.5).all()
    default, repaid = trained.model.abstention.get_thresholds(0.05, 0.01)
    assert snapshot.abstention.get_thresholds(0.05, 0.01).tolist() == [default, np.inf, repaid]


def test_multiclass_model_has_one_threshold_and_forgets_a_removed_class():
    table = make_mixed_table().drop(columns="id")
    trained = knnserve.train(table, "kind", max_error=0.3, **FIXED_SEARCH)
    min_probabilities = trained.card["abstention"]["min_probabilities"]
    assert (len(min_probabilities), len(set(min_probabilities.values()))) == (3, 1)
    removed = knnserve.remove(trained, row=np.flatnonzero(table["kind"] == "fig").tolist())
    assert list(removed.card["abstention"]["min_probabilities"]) == ["plum", "梨"]


def test_evaluation_matches_the_predictions(trained, new_rows):
    evaluation = knnserve.evaluate(trained, new_rows, max_error=0.07, outlier_rate=0.05)
    table = trained.model.predict_table(new_rows, max_error=0.07, outlier_rate=0.05)
    automated = table[~table["abstain"]]
    scores = evaluation["abstention"]
    assert scores["automated_rows"] == len(automated)
    assert scores["automated"] == pytest.approx(len(automated) / len(table), abs=1e-4)
    error_rate = (automated["prediction"] != automated["outcome"]).mean()
    assert scores["error_rate"] == pytest.approx(error_rate, abs=1e-4)
    counts = {label: entry["automated_rows"] for label, entry in scores["by_prediction"].items()}
    assert counts == automated["prediction"].value_counts().to_dict()
    curve = [point["automated"] for point in trained.card["test"]["risk_coverage"]]
    assert curve[0] < 0.5 < curve[-1]


def test_evaluation_warns_only_if_the_bound_is_exceeded(trained, new_rows):
    def list_warnings(rows):
        notes = knnserve.evaluate(trained, rows)["notes"]
        return [note for note in notes if "automated rows exceeds 5%" in note]

    assert list_warnings(new_rows) == []
    drifted_outcomes = new_rows["outcome"].mask(new_rows.index % 8 == 0, "default")
    (warning,) = list_warnings(new_rows.assign(outcome=drifted_outcomes))
    assert '"repaid"' in warning
    assert '"default"' not in warning


def test_regression_rejects_max_error_but_accepts_outlier_rate(regression_file):
    model, table = knnserve.load(regression_file), make_regression_table(seed=1)
    with pytest.raises(KnnserveError, match="max_error: expected a classification model"):
        knnserve.train(table, "price", max_error=0.1)
    with pytest.raises(KnnserveError, match="max_error: expected a classification model"):
        model.predict_table(table, max_error=0.1)
    assert model.predict_table(table, outlier_rate=0.3)["outlier"].mean() > 0.15


@pytest.mark.parametrize("directory", ["format1", "format2"])
def test_released_formats_ask_for_training(directory):
    path = Path(__file__).parents[1] / "persistence" / directory / "classification.joblib"
    with pytest.raises(KnnserveError, match="Train it again"):
        knnserve.load(path).with_rates(max_error=0.1)


@pytest.mark.parametrize("name", ["max_error", "outlier_rate"])
@pytest.mark.parametrize("rate", [0, 1, 5, -0.1, float("nan"), "0.1", True])
def test_invalid_rate_is_rejected(trained, new_rows, name, rate):
    message = f"{name}: expected a number between 0 and 1"
    with pytest.raises(KnnserveError, match=message):
        knnserve.train(**{name: rate})
    with pytest.raises(KnnserveError, match=message):
        trained.model.predict_abstention(new_rows, **{name: rate})
