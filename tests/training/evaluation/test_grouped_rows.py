"""Confidence intervals and warnings for evaluation tables whose rows are correlated in groups."""

import numpy as np
import pandas as pd
import pytest

import knnserve

VISIT_COUNT = 25


def make_visit_table(patient_count, seed):
    """Return near-identical visits of each patient, whose targets share one random effect."""
    rng = np.random.default_rng(seed)
    risk, effect = rng.normal(size=(2, patient_count)).repeat(VISIT_COUNT, axis=1)
    return pd.DataFrame(
        {
            "patient": [f"P{seed}-{index // VISIT_COUNT}" for index in range(len(risk))],
            "risk": risk + rng.normal(scale=0.01, size=len(risk)),
            "cost": 2 * risk + effect + rng.normal(scale=0.05, size=len(risk)),
        }
    )


def add_diagnosis(table):
    return table.assign(ill=np.where(table["cost"] > 0, "yes", "no")).drop(columns="cost")


def get_interval_width(scores):
    lower, upper = scores["intervals"]["rmse"]
    return upper - lower


@pytest.fixture(scope="module")
def regressor():
    return knnserve.train(make_visit_table(200, 0), "cost", group="patient", search="quick")


def test_interval_counts_each_group_as_one_observation(regressor):
    table = make_visit_table(60, 1)
    grouped, one_row_per_group, ungrouped = (
        get_interval_width(knnserve.evaluate(regressor, rows))
        for rows in (table, table[::VISIT_COUNT], table.drop(columns="patient"))
    )
    assert grouped == pytest.approx(one_row_per_group, rel=0.35)
    assert grouped > 3 * ungrouped


def test_single_group_has_the_interval_of_its_rows(regressor):
    table = make_visit_table(10, 2)
    first_patient = table[:VISIT_COUNT]
    expected = knnserve.evaluate(regressor, first_patient.drop(columns="patient"))["intervals"]
    assert knnserve.evaluate(regressor, first_patient)["intervals"] == expected
    subgroup = knnserve.evaluate(regressor, table, by="patient")["groups"][0]
    assert get_interval_width(subgroup) > 0


def test_random_groups_rarely_cause_a_degradation_warning():
    trained = knnserve.train(
        add_diagnosis(make_visit_table(400, 0)), "ill", group="patient", search="quick"
    )

    def has_warning(table):
        return any("Retrain" in note for note in knnserve.evaluate(trained, table)["notes"])

    tables = [add_diagnosis(make_visit_table(30, seed)) for seed in range(1, 21)]
    assert sum(map(has_warning, tables)) <= 1
    assert sum(has_warning(table.drop(columns="patient")) for table in tables) >= 5
    assert has_warning(tables[0].assign(risk=-tables[0]["risk"]))
