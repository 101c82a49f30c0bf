import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline

import knnserve
from knnserve.errors import GateError, ModelFileError, TableError
from knnserve_training.updates.recalibration import compute_reference_groups
from tests.support import (
    REPOSITORY_ROOT,
    make_mixed_table,
    make_regression_table,
    make_sales_table,
    make_temporal_table,
)

MIXED, SALES = make_mixed_table(), make_sales_table(200)
SALES_OPTIONS = {"id": "key", "drop": ["agent", "sold", "fee"], "show": ["agent", "sold", "fee"]}


def make_dirty_table():
    """Return rows with sentinels, unlabelled rows, duplicates and an extreme target."""
    table = make_regression_table().astype({"age": object})
    table.loc[::17, "age"] = "<LOD"
    table.loc[::23, "area"] = -999
    table.loc[::31, "price"] = np.nan
    table.loc[5, "price"] = 1e15
    return pd.concat([table, table[40:50]])


def make_placeholder_id_table():
    """Return rows with a repeated ID, which is the placeholder 0 in 40% of them."""
    table = make_regression_table()
    indices = np.arange(len(table))
    return table.assign(customer_id=np.where(indices % 5 < 2, 0, 1000 + indices // 5))


def make_wide_table(row_count=90):
    rng = np.random.default_rng(0)
    classes = rng.integers(2, size=row_count)
    words = np.array([["refund", "money", "back", "please"], ["parcel", "late", "where", "=now"]])
    table = pd.DataFrame(
        {
            "message": [" ".join(rng.choice(words[code], 5)) for code in classes],
            "size": rng.normal(classes),
            "image": list(rng.normal(classes[:, None], size=(row_count, 6))),
            "topic": np.array(["billing", "delivery"])[classes],
        }
    )
    table.loc[3, "message"] = table.loc[4, "image"] = None
    return table


WIDE_OPTIONS = {"text": ["message"], "vector": ["image"]}
PERIODS = make_temporal_table(trend=3).assign(day=lambda rows: rows["day"].dt.day_of_year // 10)
CASES = {
    "categories": (MIXED, "kind", {"categorical": ["grade"], "seed": 3, "tolerate": "none"}),
    "learned": (MIXED[:120], "kind", {"search": "thorough", "space": "learned"}),
    "cost": (MIXED, "ripe", {"cost": (5, 1), "positive": True, "ranges": {"酸度": (-9, 9)}}),
    "metadata": (SALES, "price", SALES_OPTIONS),
    "groups": (SALES.assign(key=np.arange(200) // 4), "price", {"group": "key"}),
    "placeholder group": (make_placeholder_id_table(), "price", {}),
    "frequent group": (make_placeholder_id_table(), "price", {"group": "customer_id"}),
    "dirty": (make_dirty_table(), "price", {"gap": -999, "below_limit": "<LOD"}),
    "selected date": (make_temporal_table(weekend_effect=2), "amount", {}),
    "detected time": (make_temporal_table(trend=4), "amount", {}),
    "numeric time": (PERIODS, "amount", {"time": "day"}),
    "required date": (SALES, "price", {"keep": ["sold"]}),
    "wide": (make_wide_table(), "topic", WIDE_OPTIONS),
}


def reload(trained, directory):
    trained.save(directory / "model.joblib")
    return knnserve.load(directory / "model.joblib")


@pytest.fixture(scope="module")
def sales_model():
    return knnserve.train(SALES, "price", search="quick", **SALES_OPTIONS).model


@pytest.mark.parametrize("all_rows", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_retraining_without_new_rows_repeats_the_training(case, all_rows, tmp_path):
    table, target, options = CASES[case]
    trained = knnserve.train(table, target, all_rows=all_rows, **{"search": "quick"} | options)
    if case in ("selected date", "detected time", "numeric time"):
        assert trained.model.state.update_history.training_record.selected_dates == ("day",)
    retrained = knnserve.retrain(reload(trained, tmp_path))
    for key in trained.card.keys() | retrained.card.keys():
        if key not in ("notes", "provenance"):
            assert retrained.card[key] == trained.card[key], key
    expected = trained.card["provenance"] | {"parent_version": trained.card["version"]}
    assert retrained.card["provenance"] | {"created_at": expected["created_at"]} == expected


def test_retraining_reports_the_rows_of_a_placeholder_id():
    table = make_placeholder_id_table()
    notes = knnserve.retrain(knnserve.train(table, "price", search="quick")).card["notes"]
    row_count = (table["customer_id"] == 0).sum()
    assert any(note.startswith(f"The {row_count} rows with the most frequent") for note in notes)


@pytest.mark.parametrize(("group", "is_grouped"), [(None, False), ("customer_id", True)])
def test_updates_group_a_placeholder_id_only_if_the_column_was_given(group, is_grouped):
    table = make_placeholder_id_table()
    model = knnserve.train(table, "price", group=group, search="quick").model
    group_sizes = np.bincount(compute_reference_groups(model.state, model.card))
    assert group_sizes.max() == ((table["customer_id"] == 0).sum() if is_grouped else 3)


def test_wine_model_stays_public_only_without_new_rows(wine_file):
    model = knnserve.load(wine_file)
    card = knnserve.retrain(model).card
    assert (card["version"], card["public"]) == (model.card["version"], True)
    assert not knnserve.retrain(model, model.export_rows()[:1].assign(ash=2.0)).card["public"]


def test_retraining_with_a_table_equals_training_on_all_rows():
    trained = knnserve.train(MIXED[:200], "kind", search="quick", seed=5)
    new_rows = MIXED[200:].replace({"schema": {"east": "centre"}, "kind": {"fig": "apple"}})
    expected = knnserve.train(pd.concat([MIXED[:200], new_rows]), "kind", search="quick", seed=5)
    assert knnserve.retrain(trained, new_rows).card["version"] == expected.card["version"]
    updated = knnserve.add(trained, new_rows)
    assert "Run `knnserve retrain`." in updated.notes[-1]
    retrained = knnserve.retrain(updated)
    assert retrained.card["version"] == expected.card["version"]
    assert "updates" not in retrained.card


def test_row_numbers_survive_and_are_never_reused(sales_model):
    retrained = knnserve.retrain(knnserve.remove(sales_model, row=[*range(60), 199]))
    assert sorted(retrained.model.state.row_numbers) == list(range(60, 199))
    updated = knnserve.add(retrained, SALES[:1])
    assert (updated.rows, updated.retraining_due) == ([200], [])


def test_replace_can_relabel_every_row(sales_model):
    labels = SALES[["key"]].assign(price=SALES["price"] + 1)
    with pytest.raises(TableError, match="already has the ID"):
        knnserve.retrain(sales_model, SALES)
    rows = knnserve.retrain(sales_model, labels, replace=True).model.export_rows()
    pd.testing.assert_frame_equal(rows, sales_model.export_rows().assign(price=labels["price"]))


def test_removed_test_row_leaves_the_file(tmp_path):
    table = SALES.assign(key=[f"patient-{index:03}" for index in range(200)])
    trained = knnserve.train(table, "price", search="quick", all_rows=False, **SALES_OPTIONS)
    removed_id, added_id, *_ = sorted({*table["key"]} - {*trained.model.export_rows()["key"]})
    updated = knnserve.add(knnserve.remove(trained, removed_id), table[table["key"] == added_id])
    model = reload(updated, tmp_path)
    assert removed_id.encode() not in (tmp_path / "model.joblib").read_bytes()
    assert knnserve.retrain(model).card["rows"]["total"] == 199


def test_third_class_suspends_the_recorded_costs():
    table = MIXED[MIXED["kind"] != "fig"]
    trained = knnserve.train(table, "kind", search="quick", cost=(4, 1))
    retrained = knnserve.retrain(trained, MIXED[MIXED["kind"] == "fig"])
    assert "threshold" not in retrained.card["selected"]
    restored = knnserve.retrain(knnserve.remove(retrained, MIXED["id"][MIXED["kind"] == "fig"]))
    assert restored.card["version"] == trained.card["version"]


def test_removed_class_leaves_the_options_and_the_test_rows(tmp_path):
    table = MIXED.replace({"plum": "secret-class"})
    is_fig = table["kind"] == "fig"
    trained = knnserve.train(
        table[~is_fig], "kind", search="quick", positive="secret-class", all_rows=False
    )
    rows = trained.model.export_rows()
    added = knnserve.add(trained, table[is_fig])
    model = reload(knnserve.remove(added, rows["id"][rows["kind"] == "secret-class"]), tmp_path)
    assert b"secret-class" not in (tmp_path / "model.joblib").read_bytes()
    assert knnserve.retrain(model).card["rows"]["total"] == (table["kind"] != "secret-class").sum()


def test_quality_gates_apply(sales_model):
    with pytest.raises(GateError, match="r2"):
        knnserve.retrain(sales_model, require="r2>=0.9999")
    weak_model = knnserve.train(SALES[:20], "price", search="quick", **SALES_OPTIONS)
    (result,) = knnserve.retrain(sales_model, must_beat=weak_model).gate_results
    assert result.passed


@pytest.mark.parametrize("format_name", ["format1", "format2"])
def test_released_formats_must_be_trained_again(format_name):
    model = knnserve.load(REPOSITORY_ROOT / "tests/persistence" / format_name / "regression.joblib")
    for parent in model, knnserve.remove(model, row=int(model.state.row_numbers[0])):
        with pytest.raises(ModelFileError, match="Train it again"):
            knnserve.retrain(parent)


def test_converted_pipeline_must_be_trained_again():
    X, y = SALES[["area", "age"]], SALES["price"]
    trained = knnserve.from_pipeline(make_pipeline(KNeighborsRegressor()).fit(X, y), X, y)
    assert trained.card["provenance"]["options"] is None
    with pytest.raises(ModelFileError, match="Train it again"):
        knnserve.retrain(trained)
