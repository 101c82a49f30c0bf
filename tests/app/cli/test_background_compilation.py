"""Tests of the process that compiles the search kernels during the first training."""

import subprocess
import sys

import numba
import psutil
import pytest

from knnserve_app.cli import background_compilation


@pytest.mark.parametrize("core_count", [1, 2])
def test_one_process_runs_from_the_first_compilation_to_the_end(core_count, monkeypatch):
    monkeypatch.setattr(background_compilation, "get_core_count", lambda: core_count)
    initial_children = set(psutil.Process().children())

    def count_new_children():
        return len(set(psutil.Process().children()) - initial_children)

    with background_compilation.compile_in_background():
        assert count_new_children() == 0
        increment = numba.njit(lambda value: value + 1)
        assert (increment(1), increment(0.5)) == (2, 1.5)
        assert count_new_children() == core_count - 1
    assert count_new_children() == 0


def test_module_runs_as_a_command():
    command = [sys.executable, "-P", "-m", background_compilation.__name__]
    assert subprocess.run(command).returncode == 0
