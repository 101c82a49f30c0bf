"""Tests that concurrent writes to a model file cause no lost updates."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import knnserve
from knnserve.persistence.locking import lock_model_file
from tests.support import KNNSERVE_EXECUTABLE, build_environment
from tests.training.support import make_blobs_table, train_quick_model

ADD = "add", "model.joblib"
TRAIN = "train", "--target", "y", "--search", "quick"


@pytest.fixture
def model_path(tmp_path):
    train_quick_model(make_blobs_table([30, 30], class_separation=6), all_rows=True).save(
        tmp_path / "model.joblib"
    )
    return tmp_path / "model.joblib"


def start_command(directory, *arguments):
    return subprocess.Popen(
        [KNNSERVE_EXECUTABLE, *arguments], cwd=directory, env=build_environment(), text=True,
        stdout=subprocess.DEVNULL, stderr=subprocess.PIPE,
    )  # fmt: skip


def count_rows(path):
    return len(knnserve.load(path).state.row_numbers)


@pytest.mark.parametrize(("first", "second", "expected"), [(ADD, TRAIN, 80), (TRAIN, ADD, 120)])
def test_overlapping_commands_apply_in_sequence(model_path, first, second, expected):
    directory = model_path.parent
    os.mkfifo(directory / "first.csv")
    make_blobs_table([40, 40], class_separation=6, seed=2).to_csv(
        directory / "second.csv", index=False
    )
    with start_command(directory, *first, "first.csv") as first_process:
        # Opening the FIFO blocks until the first command holds the lock and reads its table.
        with (directory / "first.csv").open("w") as fifo:
            second_process = start_command(directory, *second, "second.csv")
            message = second_process.stderr.readline()
            make_blobs_table([20, 20], class_separation=6, seed=1).to_csv(fifo, index=False)
        errors = [process.communicate()[1] for process in (first_process, second_process)]
    assert "Waiting for the write lock" in message
    assert (first_process.returncode, second_process.returncode) == (0, 0), errors
    assert count_rows(model_path) == expected


def test_save_waits_for_the_lock(model_path):
    retrained = train_quick_model(make_blobs_table([40, 40]), all_rows=True)
    with ThreadPoolExecutor() as executor:
        with lock_model_file(model_path):
            save_future = executor.submit(retrained.save, model_path)
            knnserve.remove(knnserve.load(model_path), row=0).save(model_path)
        save_future.result()
    assert count_rows(model_path) == 80


@pytest.mark.parametrize("writer", ["train", "remove", "rename"])
def test_stale_update_is_rejected(model_path, writer):
    link, other_path = model_path.with_name("link"), model_path.with_name("other.joblib")
    link.symlink_to(model_path)
    model = knnserve.load(model_path)
    stale_update = knnserve.add(model, make_blobs_table([2, 2], class_separation=6, seed=1))
    concurrent_update = (
        knnserve.remove(model, row=0)
        if writer == "remove"
        else train_quick_model(make_blobs_table([40, 40]))
    )
    concurrent_update.save(other_path if writer == "rename" else model_path)
    if writer == "rename":
        other_path.replace(model_path)
    expected = model_path.read_bytes()
    for path in (model_path, link):
        with pytest.raises(knnserve.ModelFileError, match="replaced after the model was loaded"):
            stale_update.save(path)
    assert model_path.read_bytes() == expected


def test_stale_update_does_not_restore_removed_rows(model_path):
    added = knnserve.add(
        knnserve.load(model_path), make_blobs_table([2, 2], class_separation=6, seed=1)
    )
    added.save(model_path)
    knnserve.remove(knnserve.load(model_path), row=added.rows).save(model_path)
    with pytest.raises(knnserve.ModelFileError, match="replaced after the model was loaded"):
        knnserve.remove(added, row=0).save(model_path)


def test_sequential_updates_and_other_destinations_are_saved(model_path):
    model, other_path = knnserve.load(model_path), model_path.with_name("other.joblib")
    first = knnserve.remove(model, row=0)
    second = knnserve.remove(first, row=1)
    for updated in (first, first, second):
        updated.save(model_path)
    for rows in ([2], [3, 4, 5]):
        knnserve.remove(model, row=rows).save(other_path)
    assert (count_rows(model_path), count_rows(other_path)) == (58, 57)
