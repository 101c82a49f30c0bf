"""Sliding windows: expiry, and sums over workers."""

import os

import pytest

from knnserve_app.server.monitoring import sliding_window
from knnserve_app.server.monitoring.sliding_window import (
    BUCKET_COUNT,
    SlidingWindow,
    delete_expired_files,
    delete_group_files,
)

WINDOW_SECONDS = 10 * BUCKET_COUNT


@pytest.fixture(autouse=True)
def set_time(monkeypatch):
    def set_seconds(seconds):
        monkeypatch.setattr(sliding_window, "time", lambda: seconds)

    set_seconds(1000)
    return set_seconds


def create_window(directory, count=0, group="model", size=2):
    """Return a window that has published `count` at index 1."""
    window = SlidingWindow(group, "scored", size, WINDOW_SECONDS, directory)
    add_count(window, count)
    window.publish_counts()
    return window


def add_count(window, count):
    with window as counts:
        counts[1] += count


def get_total(window):
    return window.sum_counts()[1]


def test_counts_expire_one_bucket_at_a_time(set_time):
    window = create_window(None, 1)
    set_time(1010)
    add_count(window, 10)
    for seconds, expected in (1119, 11), (1120, 10), (1130, 0):
        set_time(seconds)
        assert window.sum_counts().tolist() == [0, expected]


def test_file_size_is_bounded(set_time, tmp_path):
    window = create_window(tmp_path)
    for seconds in range(1000, 2000, 5):
        set_time(seconds)
        add_count(window, 1)
    window.publish_counts()
    (file,) = tmp_path.iterdir()
    assert file.stat().st_size == BUCKET_COUNT * 3 * 8
    assert get_total(window) == 2 * BUCKET_COUNT


def test_exited_worker_counts_once_until_it_expires(set_time, tmp_path):
    create_window(tmp_path, 1)
    set_time(1050)
    first, second = create_window(tmp_path, 10), create_window(tmp_path, 100)
    first.publish_counts()
    assert get_total(first) == get_total(second) == 111
    set_time(1120)
    assert get_total(first) == 110


def test_other_models_and_damaged_files_are_ignored(tmp_path):
    create_window(tmp_path, 1)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-3])
    create_window(tmp_path, 10, group="other model")
    create_window(tmp_path, 100, size=5)
    assert get_total(create_window(tmp_path, 1000)) == 1000


def test_deleting_a_group_keeps_windows_in_use(tmp_path):
    create_window(tmp_path, 1)
    create_window(tmp_path, 10, group="other model")
    running = create_window(tmp_path, 100)
    delete_group_files(tmp_path, "model")
    running.publish_counts()
    assert get_total(create_window(tmp_path)) == 100
    assert get_total(create_window(tmp_path, group="other model")) == 10


def test_publishing_resumes_when_the_directory_returns(tmp_path):
    directory = tmp_path / "deleted"
    window = create_window(directory, 1)
    assert get_total(window) == 1
    directory.mkdir()
    window.publish_counts()
    assert get_total(create_window(directory)) == 1


def test_only_expired_window_files_are_deleted(tmp_path):
    create_window(tmp_path, 1)
    (tmp_path / "metrics-0.json").touch()
    for file in tmp_path.iterdir():
        os.utime(file, (0, 999 - WINDOW_SECONDS))
    create_window(tmp_path, 10)
    delete_expired_files(tmp_path, WINDOW_SECONDS)
    assert get_total(create_window(tmp_path)) == 10
    assert (tmp_path / "metrics-0.json").exists()


def test_files_are_private(tmp_path, default_umask):
    create_window(tmp_path, 1)
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600]
