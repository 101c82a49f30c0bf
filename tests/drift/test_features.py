import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.drift.time_features import find_time_features
from tests.drift.support import (
    FIXED_SEARCH,
    get_feature,
    get_reasons,
    make_customer_table,
    report_frame,
)
from tests.support import make_temporal_table
from tests.text_support import make_ticket_table


@pytest.mark.parametrize("row_count", [30, 500, 20_000])
def test_rows_from_the_training_distribution_do_not_drift(model, row_count):
    report = report_frame(model, make_customer_table(row_count, seed=2))
    assert (report["drifted"], report["estimate_reliable"]) == (False, True)
    assert {entry["reason"] for entry in report["features"]} == {None}


@pytest.mark.parametrize(
    ("name", "corrupt", "reason", "description"),
    [
        ("contract", lambda _: "monthly", "constant", 'constant: always "monthly"'),
        ("complaints", lambda _: 0, "constant", "constant: every row has the same value"),
        ("tenure", lambda _: 1e6, "constant", "constant: every row has the same value"),
        ("charges", lambda column: column * 1.15, "scaled", "scaled by about 1.1"),
        ("charges", lambda column: column * 1000, "scaled", "scaled by about"),
        ("noise", lambda column: column * 3, "scaled", "scaled by about"),
        ("tenure", lambda column: column - 5.5, "shifted", "shifted by about -"),
        ("tenure", lambda column: column + 273, "shifted", "shifted by about +270"),
        ("noise", lambda column: np.sign(column), "distribution", "mean "),
        ("noise", lambda c: c.mask(c.index % 5 == 0), "missing", "20% missing, 0% in the"),
        ("region", lambda _: None, "missing", "100% missing"),
        ("region", lambda c: c.mask(c.index < 200, "west"), "unknown", "10% unknown or invalid"),
        ("contract", lambda c: c.replace("biennial", "annual"), "categories", '0% are "biennial"'),
    ],
)
def test_corrupted_feature_is_named_with_its_reason(model, name, corrupt, reason, description):
    batch = make_customer_table(2000, seed=1)
    report = report_frame(model, batch.assign(**{name: corrupt(batch[name])}))
    assert report["drifted"]
    assert get_reasons(report) == {name: reason}
    assert report["features"][0]["description"].startswith(description)


def test_significant_but_small_change_is_no_drift(model):
    batch = make_customer_table(20_000, seed=3)
    entry = get_feature(report_frame(model, batch.assign(noise=batch["noise"] + 0.15)), "noise")
    assert entry["p_value"] < 0.001
    assert not entry["drifted"]


def test_large_but_insignificant_change_is_no_drift(model, batch):
    entry = get_feature(report_frame(model, batch.assign(noise=batch["noise"] + 0.4)[:30]), "noise")
    assert entry["distance"] > 0.15
    assert not entry["drifted"]


def test_equal_changes_are_ordered_by_importance(model, batch):
    shifted = batch.assign(noise=batch["noise"] + 1, tenure=batch["tenure"] + 10)
    assert list(get_reasons(report_frame(model, shifted))) == ["tenure", "noise"]


def test_missing_invalid_and_out_of_range_values_are_counted(model, batch):
    cells = [None] * 3 + ["broken"] * 2 + ["1e9"] + ["40"] * 494
    entry = get_feature(report_frame(model, batch.assign(tenure=cells)), "tenure")
    assert (entry["missing"], entry["unknown"], entry["out_of_range"]) == (3, 2, 1)
    histogram = entry["histogram"]
    assert histogram["labels"][-2:] == ["(missing)", "(unknown)"]
    assert sum(histogram["reference"]) == pytest.approx(1, abs=1e-4)
    assert sum(histogram["current"]) == pytest.approx(1, abs=1e-4)


def test_shuffled_feature_changes_a_relation_but_no_histogram(model, batch):
    report = report_frame(model, batch.assign(charges=np.roll(batch["charges"], 1)))
    [relation] = report["relations"]
    assert (report["drifted"], get_reasons(report)) == (True, {})
    assert set(relation["features"]) == {"tenure", "charges"}
    assert relation["reference"] > 0.6
    assert abs(relation["current"]) < 0.15
    assert report["novelty"]["distance"] > 0.05


def test_rounding_to_float32_is_no_drift():
    table = make_customer_table(400).assign(complaints=lambda t: t["complaints"] / 10 + 0.1)
    model = knnserve.train(table, "churn", **FIXED_SEARCH).model
    rounded = table.assign(complaints=table["complaints"].astype(np.float32).astype(float))
    assert get_feature(report_frame(model, rounded), "complaints")["distance"] == 0


def test_new_categories_are_expected_where_many_occur_once():
    def make_table(seed):
        codes = np.random.default_rng(seed).zipf(1.3, 600)
        return make_customer_table(600, seed).assign(region=[f"city {code}" for code in codes])

    model = knnserve.train(make_table(0), "churn", categorical=["region"], **FIXED_SEARCH).model
    report = report_frame(model, make_table(1))
    assert get_feature(report, "region")["unknown"] > 60
    assert not report["drifted"]
    assert not report_frame(model, make_table(0))["drifted"]
    assert get_reasons(report_frame(model, make_table(1).assign(region="?!"))) == {
        "region": "unknown"
    }


def make_visit_table(patient_count, seed):
    """Return 40 rows for each patient, of which only `noise` is independent."""
    patients = make_customer_table(patient_count, seed).rename_axis("patient").reset_index()
    table = patients.loc[patients.index.repeat(40)].reset_index(drop=True)
    return table.assign(noise=np.random.default_rng(seed).normal(size=len(table)))


def test_grouped_rows_count_as_their_groups():
    model = knnserve.train(make_visit_table(40, 0), "churn", group="patient", **FIXED_SEARCH).model
    for seed in range(1, 6):
        assert not report_frame(model, make_visit_table(30, seed))["drifted"]
    batch = make_visit_table(30, 1)
    assert list(get_reasons(report_frame(model, batch.assign(noise=batch["noise"] + 0.5)))) == [
        "noise"
    ]


def test_duplicated_reference_rows_count_once():
    table = pd.concat([make_customer_table(60)] * 20, ignore_index=True)
    model = knnserve.train(table, "churn", no_group=True, **FIXED_SEARCH).model
    assert not report_frame(model, make_customer_table(5000, seed=1))["drifted"]


def test_time_features_drift_only_by_missing_values():
    def add_components(table):
        dates = table["day"].dt
        return table.assign(month=dates.month, year=dates.year - table.index % 5)

    table = add_components(make_temporal_table(weekend_effect=3))
    options = {"keep": ["day", "month", "year"], **FIXED_SEARCH}
    model = knnserve.train(table, "amount", **options).model
    later = add_components(make_temporal_table(300, seed=1).assign(day=pd.Timestamp("2026-03-07")))
    report = report_frame(model, later)
    assert not report["drifted"]
    time_names = {entry["name"] for entry in report["features"] if entry["is_time"]}
    assert time_names == {"day", "month", "year"}
    assert not report_frame(model, later.assign(year=table["year"]))["drifted"]
    broken = later.assign(day=None, year=0)
    assert get_reasons(report_frame(model, broken)) == {"day": "missing", "year": "constant"}


def test_quantities_with_calendar_names_are_not_time_features():
    table = make_customer_table(200)
    counts = table.index % 11
    table = table.assign(
        visits_per_month=counts, month=table["tenure"], hours=counts + 1, OrderMonth=12 - counts
    )
    model = knnserve.train(table, "churn", keep=list(table)[-4:], **FIXED_SEARCH).model
    assert find_time_features(model.state) == {"OrderMonth"}


def test_text_drifts_by_vocabulary_topic_and_collapse():
    table = make_ticket_table(400)
    model = knnserve.train(table, "team", text=["message"], search="quick").model
    batch = make_ticket_table(300, seed=1)
    assert not report_frame(model, batch)["drifted"]
    assert not report_frame(model, table)["drifted"]
    new_topic = np.where(batch.index % 4 == 0, " frozen widget", "")
    for changed, reason in [
        (batch.assign(message=[f"Привет {index}" for index in batch.index]), "unknown"),
        (batch.assign(message=batch["message"] + new_topic), "unknown"),
        (batch.assign(message=batch["message"][0]), "constant"),
        (batch[batch["team"] == batch["team"][0]], "distribution"),
    ]:
        report = report_frame(model, changed)
        assert get_reasons(report)["message"] == reason
        assert not any(text in str(report) for text in (table["message"][0], batch["message"][0]))


def test_vector_drifts_when_its_space_changes():
    def make_table(seed, transform=lambda vectors: vectors):
        vectors = np.random.default_rng(seed).normal(size=(300, 200)) / np.arange(1, 201) ** 0.5
        return pd.DataFrame({"vector": list(transform(vectors)), "amount": vectors[:, 0]})

    model = knnserve.train(make_table(0), "amount", vector=["vector"], search="quick").model
    assert not report_frame(model, make_table(1))["drifted"]
    for transform in np.fliplr, lambda vectors: 2 * vectors:
        report = report_frame(model, make_table(1, transform))
        assert get_reasons(report) == {"vector": "distribution"}


def test_placeholder_date_drifts_unlike_the_rows_of_one_day():
    table = make_customer_table(800)
    table["born"] = pd.Timestamp("1950-01-01") + pd.to_timedelta(table.index * 23, unit="D")
    table["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(table.index % 10 * 100, unit="D")
    model = knnserve.train(table, "churn", keep=["born", "day"], **FIXED_SEARCH).model
    assert not report_frame(model, table[table["day"] == "2020-01-01"])["drifted"]
    assert not report_frame(model, table.assign(day=pd.Timestamp("2026-01-01")))["drifted"]
    for name in "born", "day":
        report = report_frame(model, table[:100].assign(**{name: pd.Timestamp("1970-01-01")}))
        assert get_reasons(report) == {name: "constant"}


def test_number_with_a_large_offset_has_distinct_bins_and_is_shifted():
    table = make_customer_table(500)
    table["noise"] = 1.7e9 + 20 * table["noise"]
    model = knnserve.train(table, "churn", keep=["noise"], **FIXED_SEARCH).model
    assert len(get_feature(report_frame(model, table), "noise")["histogram"]["labels"]) >= 15
    for shift, description in (20, "shifted by about +20"), (2e6, "shifted by about +2000000"):
        report = report_frame(model, table.assign(noise=table["noise"] + shift))
        assert get_feature(report, "noise")["description"] == description
