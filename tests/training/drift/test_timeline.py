"""The periods of the drift timeline, and the reservoir of rows to predict."""

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.drift.reference import DriftReference
from knnserve.io import convert_frame_to_table
from knnserve_training.drift.detection import compare_tables
from knnserve_training.drift.reservoir import Reservoir
from knnserve_training.drift.timeline import MAX_PERIOD_COUNT, PeriodCounts
from tests.support import make_temporal_table

HOUR, DAY = 3600, 86_400
START = pd.Timestamp("2024-01-01").timestamp()


@pytest.fixture(scope="module")
def model():
    return knnserve.train(make_temporal_table(), "amount", time="day", search="quick").model


def build_timeline(model, seconds, block_count):
    counts = PeriodCounts(DriftReference.from_model(model))
    values = np.resize(model.state.reference_values, (len(seconds), model.schema.width))
    for indices in np.array_split(np.arange(len(seconds)), block_count):
        counts.add_rows(values[indices], seconds[indices])
    assert counts.compute_total()[0] == len(seconds)
    return counts.build_timeline("time")


@pytest.mark.parametrize(
    ("span_seconds", "period_name", "period_count", "second_label"),
    [
        (20, "second", 20, "2024-01-01 00:00:01"),
        (24 * HOUR, "hour", 24, "2024-01-01 01:00"),
        (31 * DAY, "day", 31, "2024-01-02"),
        (140 * DAY, "week", 20, "2024-01-08"),
        (366 * DAY, "month", 12, "2024-02"),
        (3653 * DAY, "year", 10, "2025"),
    ],
)
def test_period_length_follows_the_span_in_any_row_order(
    model, span_seconds, period_name, period_count, second_label
):
    seconds = START + np.linspace(0, span_seconds, 3000, endpoint=False)
    timeline = build_timeline(model, seconds, 30)
    assert (timeline.period_name, len(timeline.periods)) == (period_name, period_count)
    assert timeline.periods[1].label == second_label
    shuffled = build_timeline(model, np.random.default_rng(0).permutation(seconds), 7)
    assert [(label, report["rows"]) for label, report in shuffled.periods] == [
        (label, report["rows"]) for label, report in timeline.periods
    ]


def test_stray_and_missing_times_do_not_lengthen_the_periods(model):
    seconds = np.r_[START + np.arange(1000) * DAY / 100, -6e10, 2.5e11, np.nan, np.inf]
    timeline = build_timeline(model, seconds, 3)
    assert timeline.period_name == "day"
    assert [report["rows"] for _, report in timeline.periods] == [1, *[100] * 10, 1]


def test_period_count_is_bounded_for_any_dates(model):
    seconds = np.random.default_rng(0).uniform(-6e10, 2.5e11, 3000)
    assert len(build_timeline(model, seconds, 5).periods) <= MAX_PERIOD_COUNT


@pytest.mark.parametrize("time", [START, np.nan])
def test_one_time_gives_no_timeline(model, time):
    assert build_timeline(model, np.full(200, time), 2) is None


def test_timeline_shows_when_drift_began(model):
    frame = make_temporal_table(2400, seed=1, day_count=84)
    frame["day"] += pd.Timedelta(weeks=104)
    frame.loc[frame["day"] >= "2024-02-26", "size"] += 2
    tables = [convert_frame_to_table(frame)]
    result = compare_tables(model, tables, with_timeline=True)
    drifted = [label for label, report in result.timeline.periods if report["drifted"]]
    assert drifted == ["2024-02-26", "2024-03-04", "2024-03-11", "2024-03-18"]
    assert result.report == compare_tables(model, tables).report


def draw_sample(capacity, row_count, block_count):
    reservoir = Reservoir(capacity, 1)
    for block in np.array_split(np.arange(float(row_count)), block_count):
        reservoir.add_rows(block[:, None], -block)
    values, seconds = reservoir.get_sample()
    assert np.array_equal(values[:, 0], -seconds)
    return values[:, 0].tolist()


@pytest.mark.parametrize("row_count", [0, 50, 100, 101, 20_000])
def test_reservoir_has_the_same_distinct_rows_for_any_blocks(row_count):
    sample = draw_sample(100, row_count, 1)
    assert len(set(sample)) == len(sample) == min(row_count, 100)
    assert draw_sample(100, row_count, 13) == sample


def test_reservoir_sample_is_uniform():
    counts, _ = np.histogram(draw_sample(5000, 100_000, 40), 10, (0, 100_000))
    assert counts == pytest.approx([500] * 10, abs=80)
