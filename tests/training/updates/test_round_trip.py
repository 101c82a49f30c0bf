"""Property test: removing the rows that were added restores every response of the model."""

from functools import cache

import joblib
import numpy as np
import pandas as pd
import pytest

import knnserve
from tests.support import (
    REPOSITORY_ROOT,
    make_mixed_table,
    make_regression_table,
    make_temporal_table,
)
from tests.training.support import make_blobs_table, make_fruit_table, train_quick_model

NEW_LABEL, NEW_CATEGORY = "mislabel-secret", "category-secret"


def make_fruit_batch(row_count, seed):
    return make_fruit_table(row_count, first_id=1000 * seed)


def make_mixed_batch(row_count, seed):
    frame = make_mixed_table(row_count, seed)
    return frame.assign(id=frame["id"] + f"-{seed}")


def make_patient_table(row_count, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "key": [f"added-{seed}-{index}" for index in range(row_count)],
            "patient": [f"p{index}" for index in rng.integers(90, size=row_count)],
            "dose": rng.uniform(0.2, 7, row_count).round(2),
            "ward": rng.choice(["north", "south"], row_count),
            "smoker": rng.random(row_count) < 0.5,
            "result": rng.choice(["ill", "well"], row_count),
        }
    )


def make_dated_table(row_count, seed):
    return make_temporal_table(
        row_count, seed, trend=4, weekend_effect=1, day_count=400 + 20 * seed
    )


def make_singleton_table(row_count, seed):
    """Return rows in time order, the last of which is the only row of its class."""
    frame = make_blobs_table([row_count, row_count], seed=seed)[:row_count]
    return frame.assign(step=np.arange(row_count) + 1000 * seed, y=[*frame["y"][:-1], "last"])


#: By name: the function that generates rows, and the training options or a released file.
CASES = {
    "cost": (
        lambda row_count, seed: make_blobs_table([row_count, row_count // 4], seed=seed),
        {"target": "y", "cost": (1, 10), "k": 15},
    ),
    "groups": (
        make_fruit_batch,
        {"target": "kind", "id": "tag", "group": "farm", "show": "note", "threshold": 0.3},
    ),
    "mixed": (
        make_mixed_batch,
        {"target": "kind", "id": "id", "space": "learned", "all_rows": False},
    ),
    "regression": (make_regression_table, {"target": "price", "space": "neural"}),
    "dated": (make_dated_table, {"target": "amount", "time": "day"}),
    "test_only_class": (make_singleton_table, {"target": "y", "time": "step", "all_rows": False}),
    "format1": (make_regression_table, "format1/regression"),
    "format2_classification": (make_patient_table, "format2/classification"),
    "format2_regression": (make_dated_table, "format2/regression"),
}


@cache
def get_base_model(name):
    make_table, source = CASES[name]
    if isinstance(source, str):
        return knnserve.load(REPOSITORY_ROOT / "tests" / "persistence" / f"{source}.joblib")
    return knnserve.train(make_table(160, 0), search="quick", **source).model


def make_batch(name, seed):
    """Return rows with a random mix of new classes and categories, missing and extreme values."""
    model, rng = get_base_model(name), np.random.default_rng(seed)
    frame = CASES[name][0](int(rng.choice([5, 12, 70])), seed)

    def overwrite_cells(column, value):
        if rng.random() < 0.5:
            frame[column] = frame[column].astype(object).mask(rng.random(len(frame)) < 0.3, value)

    for feature in model.schema.features:
        if feature.category_count and isinstance(feature.categories[0], str):
            overwrite_cells(feature.name, f"{NEW_CATEGORY}-{seed}")
            overwrite_cells(feature.name, [f"{NEW_CATEGORY}-{seed}-{i}" for i in frame.index])
        elif feature.is_numeric:
            # The median is also the imputed value, which must be retained when this row is removed.
            overwrite_cells(feature.name, feature.default_value)
            overwrite_cells(feature.name, 3 * feature.limits[1] + 1)
        overwrite_cells(feature.name, None)
    if model.classes and seed % 2:
        frame.loc[0, model.target.name] = f"{NEW_LABEL}-{seed}"
    return frame


def round_trip_model(updated, path):
    updated.save(path)
    return knnserve.load(path)


def assert_same_responses(actual, expected, samples):
    assert actual.state.definition.vote_config == expected.state.definition.vote_config
    for key in ("features", "classes", "selected", "rows"):
        assert get_card_entry(actual, key) == get_card_entry(expected, key)
    for tolerate, coverage in [(None, 0.9), ("all", 0.5), ("all", 0.97)]:
        actual_table, expected_table = (
            model.tolerating(tolerate).predict_table(
                samples, proba=bool(model.classes), coverage=coverage, neighbors=3
            )
            for model in (actual, expected)
        )
        pd.testing.assert_frame_equal(actual_table, expected_table, check_exact=True)
    np.testing.assert_array_equal(actual.state.outlier_scores, expected.state.outlier_scores)
    for name, array in expected.state.calibration.items():
        np.testing.assert_array_equal(actual.state.calibration[name], array)


def get_card_entry(model, key):
    if key != "features":
        return model.card[key]
    # Released files estimated feature weights differently, and format 1 lists no tolerances.
    return [{"tolerates": [], **entry, "weight": None} for entry in model.card["features"]]


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("name", CASES)
def test_removing_added_rows_restores_every_response(name, seed, tmp_path):
    base, path = get_base_model(name), tmp_path / "model.joblib"
    batches = [make_batch(name, seed), make_batch(name, seed + 10)]
    samples = pd.concat([CASES[name][0](40, 30), *batches], ignore_index=True)
    models, added_rows = [base], []
    for batch in batches:
        updated = knnserve.add(models[-1], batch, force=True)
        models.append(round_trip_model(updated, path))
        added_rows.append(updated.rows)

    model = models.pop()
    for batch, rows, expected in zip(batches[::-1], added_rows[::-1], models[::-1], strict=True):
        # Each batch is removed in two steps, the second by id where the model has ids.
        model = knnserve.remove(model, row=rows[::2]).model
        ids = model.state.id_column
        selection = {"row": rows[1::2]} if ids is None else {"id": batch[ids.spec.name][1::2]}
        model = round_trip_model(knnserve.remove(model, **selection), path)
        assert_same_responses(model, expected, samples)
    assert model.card["updates"]["retraining_due"] == base.card.get("updates", {}).get(
        "retraining_due", []
    )
    assert b"-secret" not in path.read_bytes()


def test_removing_an_earlier_batch_first_restores_every_response():
    base = get_base_model("groups")
    first = knnserve.add(base, make_batch("groups", 1), force=True)
    second = knnserve.add(first, make_batch("groups", 3), force=True)
    model = knnserve.remove(knnserve.remove(second, row=first.rows), row=second.rows).model
    assert_same_responses(model, base, make_batch("groups", 5))


def test_restored_threshold_is_applied_to_pipeline(tmp_path):
    base, samples = get_base_model("cost"), make_blobs_table([50, 50], seed=9)
    added = knnserve.add(base, samples[:1].assign(y="c"), force=True)
    assert (added.model.predict(samples) != base.predict(samples)).any()
    knnserve.remove(added, row=added.rows).save(tmp_path / "model.joblib")
    pipeline = joblib.load(tmp_path / "model.joblib")
    np.testing.assert_array_equal(pipeline.predict(samples), base.predict(samples))


def test_suspended_threshold_does_not_retain_a_removed_class(tmp_path):
    frame = make_blobs_table([30, 30]).replace({"b": NEW_LABEL})
    added = knnserve.add(
        train_quick_model(frame, threshold=0.2), make_blobs_table([0, 0, 20], seed=1)
    )
    rows = np.intersect1d(frame.index[frame["y"] == NEW_LABEL], added.model.state.row_numbers)
    model = round_trip_model(knnserve.remove(added, row=rows), tmp_path / "model.joblib")
    assert (model.labels, "threshold" in model.card["selected"]) == (["a", "c"], False)
    assert NEW_LABEL.encode() not in (tmp_path / "model.joblib").read_bytes()


def test_imputed_value_shared_with_an_added_row_is_cleared(tmp_path):
    frame = make_blobs_table([30, 31])
    base = train_quick_model(frame, all_rows=True, space="standard")
    median = base.model.state.embedding.steps[0].fill_values[0]
    added = knnserve.add(base, make_blobs_table([1, 0], seed=1).assign(x0=median))
    updated = knnserve.remove(added, row=frame.index[frame["x0"] == median])
    knnserve.remove(updated, row=added.rows).save(tmp_path / "model.joblib")
    assert median.tobytes() not in (tmp_path / "model.joblib").read_bytes()
