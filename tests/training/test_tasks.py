"""Tests of concurrent training tasks and of progress reports."""

import threading
from concurrent.futures import CancelledError

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve_training import tasks
from knnserve_training.tasks import advance_task, map_tasks, track_stage, track_subtask


@pytest.fixture(scope="module")
def frame():
    values = np.random.default_rng(0).normal(size=(80, 3))
    return pd.DataFrame(values).add_prefix("x").assign(y=values[:, 0] * values[:, 1])


def test_nested_tasks_report_their_fractions_of_the_stage():
    percentages = []

    def record_progress(stage, completed_count, step_count):
        percentages.append(completed_count)

    with track_stage("stage", record_progress), track_subtask(0.8):
        map_tasks(advance_task, [0.5, 0.25], is_concurrent=False)
    assert list(dict.fromkeys(percentages)) == [0, 20, 40, 50, 80, 100]


def test_failure_cancels_running_tasks(monkeypatch):
    monkeypatch.setattr(tasks, "get_core_count", lambda: 2)
    has_started, was_cancelled = threading.Event(), threading.Event()

    def run_task(should_fail):
        if should_fail:
            has_started.wait(60)
            raise ValueError("first task")
        has_started.set()
        with pytest.raises(CancelledError):
            while True:
                advance_task(0)
        was_cancelled.set()

    with pytest.raises(ValueError, match="first task"):
        map_tasks(run_task, [True, False])
    assert was_cancelled.is_set()


def test_model_does_not_depend_on_thread_count(frame, monkeypatch):
    versions = set()
    for core_count in 1, 6:
        monkeypatch.setattr(tasks, "get_core_count", lambda count=core_count: count)
        versions.add(knnserve.train(frame, "y", space="neural").card["version"])
    assert len(versions) == 1


@pytest.mark.parametrize("progress", [False, True])
def test_train_prints_plain_stage_names_only_on_request(frame, capsys, progress):
    knnserve.train(frame, "y", search="quick", progress=progress)
    expected = "Fitting embeddings...\nCalibrating and testing...\n" if progress else ""
    assert capsys.readouterr() == ("", expected)
