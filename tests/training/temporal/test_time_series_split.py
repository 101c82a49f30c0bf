"""Time series splits: no row is predicted from later rows, and time columns are detected."""

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.io import convert_frame_to_table
from knnserve_training.columns import ColumnOptions, build_dataset
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.reference_set import ReferenceSet
from knnserve_training.selection.hyperparameter_search import select_hyperparameters
from knnserve_training.settings import TrainingSettings
from knnserve_training.temporal.time_series_split import split_by_time
from tests.support import make_temporal_table

FAST_OPTIONS = {"space": "standard", "k": 7}


def train_model(frame, target="amount", **options):
    return knnserve.train(frame, target, **FAST_OPTIONS | options)


def build_reference_set(frame, **roles):
    dataset = build_dataset(
        convert_frame_to_table(frame), ColumnOptions(target="amount", time="day", **roles)
    )
    split = split_by_time(
        dataset.time_column.numeric_values, dataset.groups, 0, separate_validation_groups=False
    )
    rows = TrainingSet.from_dataset(dataset, np.arange(len(frame)))
    return dataset, split, ReferenceSet.from_dataset(dataset, rows, split.reference_indices, 0)


@pytest.mark.parametrize("day_count", [3, 8, 400])
@pytest.mark.parametrize("groups", ["none", "visits", "panel"])
def test_held_out_rows_are_later_and_in_disjoint_groups(day_count, groups):
    frame = make_temporal_table(day_count=day_count)
    week = (frame["day"] - frame["day"].min()).dt.days // 7
    frame["unit"] = frame.index % 12 + (100 * week if groups == "visits" else 0)
    dataset, split, reference_set = build_reference_set(
        frame, group=None if groups == "none" else "unit"
    )
    reference_indices = split.reference_indices
    pairs = [
        (reference_indices[fold.train_indices], reference_indices[fold.validation_indices])
        for fold in reference_set.validation_plan.folds
    ]
    for earlier, later in (reference_indices, split.test_indices), *pairs:
        assert frame["day"][earlier].max() < frame["day"][later].min()
        assert groups == "none" or not {*frame["unit"][earlier]} & {*frame["unit"][later]}
    assert sorted(split.all_indices) == list(range(len(dataset.targets)))


@pytest.mark.parametrize("search", ["quick", "thorough"])
def test_fold_embedding_is_independent_of_later_rows(search):
    def fit_first_embedding(frame):
        reference_set = build_reference_set(frame, keep=["day"])[2]
        settings = TrainingSettings(search=search, space="weighted", k=5, weights="uniform")
        return select_hyperparameters(
            reference_set.training_set, settings, validation_plan=reference_set.validation_plan
        ).fold_embeddings[0]

    frame = make_temporal_table(200)
    is_late = frame["day"] > frame["day"].quantile(0.6)
    perturbed = frame.assign(
        size=frame["size"] + 50 * is_late, amount=frame["amount"] * (1 - 2 * is_late)
    )
    expected_steps, actual_steps = (
        fit_first_embedding(table).steps for table in (frame, perturbed)
    )
    for expected, actual in zip(expected_steps, actual_steps, strict=True):
        for name, array in expected.arrays.items():
            assert np.array_equal(array, actual.arrays[name])


def test_latest_rows_are_evaluated_before_refit():
    frame = make_temporal_table(trend=4)
    trained = train_model(frame, time="day", all_rows=False)
    is_reference = np.isin(frame.index, trained.model.state.row_numbers)
    assert frame["day"][is_reference].max() < frame["day"][~is_reference].min()
    assert trained.card["data"]["time_column"] == "day"
    assert "forward validation" in trained.card["selection"]
    error = trained.model.predict(frame[~is_reference]) - frame["amount"][~is_reference]
    assert trained.card["test"]["rmse"] == pytest.approx((error**2).mean() ** 0.5, rel=1e-4)
    assert train_model(frame, time="day").card["test"] == trained.card["test"]


def test_rows_without_time_are_retained_and_excluded_from_test_set():
    frame = make_temporal_table(trend=4)
    frame.loc[:19, "day"] = pd.NaT
    trained = train_model(frame, time="day")
    assert trained.card["rows"]["reference"] == len(frame)
    assert sum(trained.card["data"]["split"].values()) == len(frame) - 20
    assert any("20 rows without a value" in note for note in trained.card["notes"])


@pytest.mark.parametrize("start", [1, 2015])
def test_numeric_time_column_clips_later_values(start):
    frame = make_temporal_table(trend=8, day_count=8)
    frame["day"] = start + (frame["day"] - frame["day"].min()).dt.days
    model = train_model(frame, time="day").model
    last, later = model.predict(
        [{"size": 0, "shop": "north", "day": start + offset} for offset in (7, 100)]
    )
    assert last == later > 5


@pytest.mark.parametrize("search", ["quick", "thorough"])
@pytest.mark.parametrize("classes", [["low", "high"], ["all", "all"]])
def test_late_class_counts_as_errors_and_is_in_final_model(search, classes):
    frame = make_temporal_table()
    is_late = (frame["day"] > frame["day"].quantile(0.9)) & (frame["size"] > 0.5)
    labels = np.where(is_late, "new", np.take(classes, frame.pop("amount") > 0))
    if len(set(classes)) == 1:
        with pytest.raises(knnserve.TableError, match="too few rows with distinct targets"):
            train_model(frame.assign(kind=labels), "kind", time="day", search=search)
        return
    trained = train_model(frame.assign(kind=labels), "kind", time="day", search=search)
    new_class = next(
        entry for entry in trained.card["test"]["per_class"] if entry["label"] == "new"
    )
    assert (new_class["support"], new_class["recall"]) == (is_late.sum(), 0)
    assert any('count as errors: "new"' in note for note in trained.card["notes"])
    assert trained.model.predict_proba(frame[is_late])[:, 2].min() > 0


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["2024-01-01", "2024-01-02"], {}, "at least 3 distinct times.* found 2"),
        (["01/02/2024", "03/04/2024", "05/06/2024"], {}, "ambiguous day-month order"),
        (["spring", "summer", "autumn"], {}, "expected a date such as 2024-01-31, or a number"),
        (["2024-01-01", "2024-01-02", "2024-01-03", "soon"], {}, 'row 3.*found "soon"'),
        ([1, 2, 3], {"no_time": True}, "mutually exclusive"),
    ],
)
def test_invalid_time_column_is_rejected(cells, options, message):
    with pytest.raises(knnserve.TableError, match=message):
        train_model(
            make_temporal_table(60).assign(day=cells * (60 // len(cells))), time="day", **options
        )


def test_time_column_is_detected_from_drift():
    card = train_model(make_temporal_table(trend=8)).card
    assert card["data"]["time_column"] == "day"
    assert any('error increases with "day"' in note for note in card["notes"])


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (make_temporal_table(), {}),
        (make_temporal_table(weekend_effect=3), {}),
        (make_temporal_table(trend=8), {"no_time": True}),
        (make_temporal_table(trend=8), {"drop": ["day"]}),
        (make_temporal_table(trend=8), {"as_is": True}),
    ],
)
def test_split_is_random_without_drift_or_when_disabled(table, options):
    assert train_model(table, **options).card["data"]["time_column"] is None


@pytest.mark.parametrize("scenario", ["dob", "BirthDate", "age", "visit", "normal_ages"])
def test_birth_date_is_feature_and_not_time_column(scenario):
    frame, rng = make_temporal_table(), np.random.default_rng(1)
    if scenario == "normal_ages":
        age = rng.normal(50, 12, len(frame))
    else:
        age = rng.uniform(20, 80, len(frame))
    birth_dates = (frame["day"] - pd.to_timedelta(365 * age, "D")).dt.date
    column_name = scenario if scenario in ("dob", "BirthDate") else "d1"
    frame = frame.assign(amount=frame["amount"] + age / 5, **{column_name: birth_dates})
    if scenario == "age":
        frame = frame.assign(age=age.round(-1))
    card = train_model(frame if scenario == "visit" else frame.drop(columns="day")).card
    assert card["data"]["time_column"] is None
    assert any("recency" in entry.get("parts", ()) for entry in card["features"])


def test_intervals_account_for_variance_between_periods():
    frame = make_temporal_table(3000, day_count=500)
    day = (frame["day"] - frame["day"].min()).dt.days
    is_noisy = day.between(255, 320) | (day >= 450)
    frame["amount"] += is_noisy * np.random.default_rng(1).normal(0, 0.5, len(frame))
    time_split_trained, random_split_trained = (
        train_model(frame[day < 450], **options) for options in ({"time": "day"}, {"no_time": True})
    )
    metrics, shuffled_metrics = (
        knnserve.evaluate(trained, frame[day >= 450])
        for trained in (time_split_trained, random_split_trained)
    )
    assert metrics["coverage"]["measured"] >= 0.85 > shuffled_metrics["coverage"]["measured"]
    assert metrics["rmse"] <= time_split_trained.card["test"]["intervals"]["rmse"][1]
    assert not any("Performance has degraded" in note for note in metrics["notes"])
    assert shuffled_metrics["notes"][0].startswith("Performance has degraded: RMSE is")
    assert shuffled_metrics["notes"][1].startswith("Coverage is below the nominal level")


def test_add_calibrates_on_later_rows_and_remove_erases_date(tmp_path):
    frame = make_temporal_table(trend=8).sort_values("day").rename_axis("key").reset_index()
    frame.loc[499, "day"] += pd.Timedelta(seconds=4321)
    frame.loc[500:, "day"] += pd.Timedelta(days=1)
    trained = train_model(frame[50:500], id="key", time="day", show=["day"], space="neural")
    counts = [
        result.model.state.calibration["counts"][0]
        for result in (
            trained,
            *(knnserve.add(trained, rows) for rows in (frame[:50], frame[500:])),
        )
    ]
    assert counts[0] == counts[1] < counts[2]
    timestamp = frame["day"][499]
    byte_patterns = (
        np.float64(timestamp.timestamp()).tobytes(),
        timestamp.strftime("%H:%M:%S").encode(),
    )
    for model, is_present in (
        (trained, True),
        (knnserve.remove(trained, int(frame["key"][499])), False),
    ):
        model.save(tmp_path / "model.joblib")
        assert [
            pattern in (tmp_path / "model.joblib").read_bytes() for pattern in byte_patterns
        ] == [is_present] * 2


def test_add_stores_times_and_groups_and_rejects_ambiguous_date():
    frame = make_temporal_table(300).sort_values("day", ignore_index=True)
    frame["order"] = frame.index // 2
    trained = train_model(frame[:250], time="day", group="order")
    model = knnserve.add(trained, frame[250:]).model
    last = frame["day"].max().date()
    for where, rows in (f"day>={last}", frame["day"].dt.date == last), ("order=140", [280, 281]):
        indices = model.kneighbors(frame[:1], where=where)[1][0]
        assert sorted(indices[indices >= 0]) == frame.index[rows].tolist()
    with pytest.raises(knnserve.TableError, match=r"row 0.*ambiguous day-month order"):
        knnserve.add(trained, frame[250:].assign(day="03/05/2031"))


def test_slow_drift_in_panel_is_detected():
    frame = pd.DataFrame({"shop": [*"abcdefgh"] * 50, "month": np.repeat(np.arange(50), 8)})
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(30 * frame["month"], "D")
    frame["amount"] = (1 + frame.index % 8) ** 2 * (1 + frame.pop("month") / 49)
    assert train_model(frame).card["data"]["time_column"] == "day"


@pytest.mark.parametrize(("early_noise", "expected_note"), [(0, False), (2, True)])
def test_chance_note_uses_the_reported_forward_interval(early_noise, expected_note):
    frame = make_temporal_table()
    is_early = frame["day"] < frame["day"].quantile(0.55)
    frame["amount"] += is_early * np.random.default_rng(0).normal(0, early_noise, len(frame))
    card = train_model(frame, time="day").card
    low, high = card["test"]["intervals"]["rmse"]
    assert card["beats_baseline"]
    assert (low <= card["baseline"]["rmse"] <= high) == expected_note
    assert (
        any("baseline is not statistically significant" in note for note in card["notes"])
        == expected_note
    )
