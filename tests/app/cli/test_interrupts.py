"""Tests of SIGINT handling while an entry point imports its libraries."""

import os
import subprocess
import sys

import pytest

from tests.support import KNNSERVE_EXECUTABLE, REPOSITORY_ROOT, build_environment

#: A sitecustomize module that sends SIGINT to the process group when a given module is imported.
IMPORT_HOOK = """
import os, signal, sys, time

def interrupt():
    os.killpg(0, signal.SIGINT)
    time.sleep(0.5)

def interrupt_extension_module():
    try:
        interrupt()
    except KeyboardInterrupt:
        sys.excepthook(*sys.exc_info())
    raise ImportError("initialization failed")

def interrupt_finalizer():
    type("Finalized", (), dict(__del__=lambda self: interrupt()))()

class Finder:
    def find_spec(self, name, *_):
        if name == {module!r} and ("--multiprocessing-fork" in sys.orig_argv) == {in_worker}:
            sys.meta_path.remove(self)
            {action}()

sys.meta_path.insert(0, Finder())
"""


def run_command_with_interrupt(command, directory, module, action="interrupt", *, in_worker=False):
    hook = IMPORT_HOOK.format(module=module, action=action, in_worker=in_worker)
    (directory / "sitecustomize.py").write_text(hook)
    search_path = os.pathsep.join(
        [str(directory), str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH", "")]
    )
    result = subprocess.run(
        command,
        env=build_environment({"PYTHONPATH": search_path, "KNNSERVE_DRAIN_SECONDS": 0}),
        cwd=directory,
        start_new_session=True,
        capture_output=True,
        text=True,
        timeout=120,
    )
    return result.returncode, result.stderr


@pytest.mark.parametrize(
    ("command", "module"),
    [
        ([KNNSERVE_EXECUTABLE, "--help"], "knnserve"),
        ([KNNSERVE_EXECUTABLE, "predict", "model.joblib", "table.csv"], "typer"),
        ([KNNSERVE_EXECUTABLE, "serve", "--port=0"], "pydantic"),
        ([KNNSERVE_EXECUTABLE, "train"], "numba"),
        ([sys.executable, "-m", "training"], "typer"),
    ],
)
def test_interrupted_import_exits_silently(command, module, tmp_path):
    assert run_command_with_interrupt(command, tmp_path, module) == (130, "")


@pytest.mark.parametrize("action", ["interrupt_extension_module", "interrupt_finalizer"])
def test_converted_or_discarded_interrupt_exits_silently(action, tmp_path):
    assert run_command_with_interrupt(
        [KNNSERVE_EXECUTABLE, "train"], tmp_path, "numba", action
    ) == (130, "")
    assert not (tmp_path / "model.joblib").exists()


def test_interrupted_worker_import_shuts_down_without_traceback(wine_file, tmp_path):
    command = [KNNSERVE_EXECUTABLE, "serve", wine_file, "--port=0", "--workers=2"]
    status, stderr = run_command_with_interrupt(command, tmp_path, "uvicorn", in_worker=True)
    assert status == 0
    assert "Traceback" not in stderr
