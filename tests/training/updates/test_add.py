"""Adding labelled rows to a model with `knnserve.add`."""

from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve import GateError, ModelFileError, SampleError, TableError
from knnserve_training.settings import EMBEDDING_NAMES
from tests.support import REPOSITORY_ROOT
from tests.training.support import (
    make_blobs_table,
    make_fruit_table,
    make_linear_table,
    train_quick_model,
)

NEW_ROWS = make_fruit_table(60, first_id=300)


def round_trip_model(updated, directory: Path):
    updated.save(directory / "model.joblib")
    return knnserve.load(directory / "model.joblib")


def test_add_appends_rows_with_metadata_and_preserves_existing_rows(trained, tmp_path):
    new_rows = NEW_ROWS.assign(kind=NEW_ROWS["kind"].where(NEW_ROWS.index != 1))
    updated = knnserve.add(trained, new_rows)
    model, original = round_trip_model(updated, tmp_path), trained.model
    assert updated.evaluation["accuracy"] == knnserve.evaluate(trained, new_rows)["accuracy"]
    assert updated.rows == [300, *range(302, 360)]
    assert model.card["version"] != original.card["version"]
    assert model.card["rows"]["reference"] == 359
    np.testing.assert_array_equal(model.state.row_numbers[:300], original.state.row_numbers)
    points = model.embed_values(model.state.reference_values)
    np.testing.assert_array_equal(
        points[:300], original.embed_values(original.state.reference_values)
    )
    assert model.kneighbors(new_rows[2:3], 1)[1][0, 0] == 302
    metadata_values = [column[301] for column in model.state.metadata_columns]
    assert metadata_values == new_rows.loc[2, ["tag", "farm", "note"]].tolist()
    assert not updated.retraining_due
    assert knnserve.add(model, make_fruit_table(5, first_id=360)).rows[0] == 360
    assert "updates" not in original.card


@pytest.mark.parametrize("embedding_name", EMBEDDING_NAMES)
def test_add_supports_new_categories_and_classes_in_each_embedding(embedding_name, tmp_path):
    frame = make_fruit_table().drop(columns=["tag", "farm", "note"])
    frame.loc[frame["soil"] == "clay", "mass"] += 12
    frame.loc[::20, "soil"] = None
    original = knnserve.train(
        frame, "kind", search="quick", space=embedding_name, k=5, weights="distance"
    ).model
    # The two rows of each pair differ only in their new soil category.
    shifted_rows = make_fruit_table(20, first_id=1).eval("mass = mass + 70").dropna()
    paired_rows = (
        shifted_rows.assign(soil="chalk", kind="apple"),
        shifted_rows.assign(soil="peat", kind="pear"),
    )
    new_rows = pd.concat(paired_rows, ignore_index=True)
    updated = knnserve.add(original, new_rows)
    model, samples = round_trip_model(updated, tmp_path), new_rows.eval("mass = mass + 0.001")
    assert model.labels == ["apple", "fig", "pear", "plum"]
    assert model.kneighbors(samples, 1)[1][:, 0].tolist() == updated.rows
    assert (model.predict(samples) == samples["kind"]).mean() > 0.9
    assert (model.predict_table(samples)["unknown"] == "").all()
    pipeline = joblib.load(tmp_path / "model.joblib")
    np.testing.assert_allclose(
        pipeline.predict_proba(samples), model.predict_proba(samples), atol=1e-6
    )
    old_points, new_points = (
        version.embed_values(version.state.reference_values[:300]) for version in (original, model)
    )
    np.testing.assert_array_equal(new_points, np.c_[old_points, np.zeros((300, 2))])
    assert 'New categories of "soil": "chalk", "peat".' in updated.notes
    assert updated.retraining_due
    with pytest.raises(SampleError, match="Did you mean"):
        model.predict(samples[:1].assign(soil="chalck"))
    knnserve.write_report(model, tmp_path / "report.html")


def test_third_class_suspends_threshold(tmp_path):
    original = train_quick_model(make_blobs_table([80, 40]), threshold=0.2, k=9)
    two_class_update = knnserve.add(original, make_blobs_table([5, 5], seed=1))
    assert two_class_update.card["selected"] == original.card["selected"]
    three_class_update = knnserve.add(two_class_update, make_blobs_table([5, 5, 20], seed=2))
    assert "threshold" not in round_trip_model(three_class_update, tmp_path).card["selected"]
    assert any("threshold" in note for note in three_class_update.notes)
    samples = make_blobs_table([30, 30, 30], seed=3)
    for updated in (two_class_update, three_class_update):
        np.testing.assert_array_equal(
            updated.pipeline.predict(samples), updated.model.tolerating("all").predict(samples)
        )


def test_add_preserves_type_of_numeric_categories_and_classes():
    frame = make_blobs_table([60, 60]).assign(
        y=lambda rows: (rows.y == "a") * 5, code=np.arange(120) % 3
    )
    original = train_quick_model(frame, categorical=["code"])
    model = knnserve.add(
        original, frame[:2].assign(x0=[7.0, 8.0], y=[2, 5], code=["7.0", "1"])
    ).model
    assert (model.classes, model.schema.features[-1].categories) == ([0, 2, 5], (0, 1, 2, 7))
    assert model.state.targets[-2:].tolist() == [1, 2]
    with pytest.raises(TableError, match=r'"code": expected a number, .* found "many"'):
        knnserve.add(original, frame[:1].assign(code="many"))


def test_add_recomputes_limits_except_explicit_ranges():
    original = train_quick_model(make_linear_table(200), ranges={"x1": (0, 1)})
    updated = knnserve.add(
        original, make_linear_table(2, seed=1).assign(x0=[0.5, 3.0], x1=[0.5, 3.0])
    )
    derived_feature, fixed_feature = updated.card["features"][:2]
    assert (derived_feature["observed"][1], fixed_feature["limits"]) == (3, [0, 1])
    assert derived_feature["limits"][1] == pytest.approx(6, abs=0.1)
    assert updated.evaluation["refused"] == 0.5
    assert any('previous limits: "x0" (1), "x1" (1)' in note for note in updated.notes)


def test_add_recalibrates_coverage_and_novelty():
    def make_shifted_table(row_count, seed):
        frame = make_linear_table(row_count, seed=seed)
        noise = np.random.default_rng(seed).standard_t(3, row_count)
        return frame.assign(x1=frame.x1 + 1, y=frame.y + noise)

    updated = knnserve.add(train_quick_model(make_linear_table(150)), make_shifted_table(1500, 1))
    old_metrics, new_metrics = (
        knnserve.evaluate(version, make_shifted_table(2000, 2))
        for version in (train_quick_model(make_linear_table(150)), updated)
    )
    assert old_metrics["coverage"]["measured"] < 0.85
    assert new_metrics["coverage"]["measured"] == pytest.approx(0.9, abs=0.025)
    assert new_metrics["outliers"] < 0.02 < old_metrics["outliers"]
    assert updated.card["notes"][0].startswith("Retraining is due")


@pytest.mark.parametrize(
    ("new_rows", "error", "message"),
    [
        (make_fruit_table(3, first_id=299), TableError, 'already has the ID "tag-00299"'),
        (NEW_ROWS.assign(tag="same"), TableError, "occurs twice"),
        (
            NEW_ROWS.assign(mass=NEW_ROWS["mass"] * 10),
            TableError,
            "Convert the values to the model's unit",
        ),
        (
            NEW_ROWS.assign(mass=NEW_ROWS["mass"] / 1000),
            TableError,
            "Convert the values to the model's unit",
        ),
        (NEW_ROWS.assign(mass=["heavy", *NEW_ROWS["mass"][1:]]), TableError, 'found "heavy"'),
        (NEW_ROWS.assign(kind=NEW_ROWS["kind"][::-1].to_numpy()), GateError, "Check the labels"),
        (NEW_ROWS.assign(kind=None), TableError, "no row has a value"),
        (NEW_ROWS.drop(columns="kind"), TableError, "true target values"),
        (make_fruit_table().drop(columns="tag"), TableError, "already contains all 300 rows"),
    ],
)
def test_add_rejects_invalid_rows(trained, new_rows, error, message):
    with pytest.raises(error, match=message):
        knnserve.add(trained, new_rows)


def test_force_skips_unit_check(trained):
    assert (
        len(knnserve.add(trained, NEW_ROWS.assign(mass=NEW_ROWS["mass"] * 10), force=True).rows)
        == 60
    )


def test_add_accepts_repeated_id_if_model_ids_are_not_unique():
    frame = make_fruit_table().drop(columns=["tag", "note"])
    original = knnserve.train(frame, "kind", id="farm", search="quick")
    assert knnserve.add(original, frame[:2].assign(mass=[51.0, 52.0])).rows == [300, 301]
    with pytest.raises(TableError, match="already has the ID"):
        knnserve.add(original, frame[:2])


def test_add_makes_wine_model_private():
    original = knnserve.train()
    new_rows = pd.DataFrame(
        original.model.state.reference_values[:1] * 1.01, columns=original.model.schema.names
    )
    updated = knnserve.add(original, new_rows.assign(target="class_1"))
    assert (updated.card["public"], updated.rows, updated.model.classes) == (
        False,
        [178],
        [0, 1, 2],
    )


def test_add_accepts_format_1_unless_metadata_is_missing(tmp_path):
    directory = REPOSITORY_ROOT / "tests" / "persistence" / "format1"
    original = knnserve.load(directory / "regression.joblib")
    model = round_trip_model(
        knnserve.add(original, pd.DataFrame({"area": [300], "age": 5, "price": 900})), tmp_path
    )
    assert model.card["format"] == 3
    assert model.card["features"][0]["limits"][1] > original.card["features"][0]["limits"][1]
    with pytest.raises(ModelFileError, match="Retrain on"):
        knnserve.add(knnserve.load(directory / "classification.joblib"), NEW_ROWS)
