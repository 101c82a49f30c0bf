"""Tests of kernel cache invalidation, and of the fallback without Numba's private API."""

import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from numba.extending import is_jitted

import knnserve
from knnserve import jit
from knnserve.jit.source_hash import find_dependencies

SOURCES = {
    "__init__.py": "",
    "constants.py": "OFFSET = 1",
    "aliases.py": "from . import constants\nOFFSET = constants.OFFSET",
    "subroutines.py": (
        "from knnserve.jit import compile_subroutine\n"
        "@compile_subroutine\n"
        "def scale(x): return x * 10"
    ),
    "unrelated.py": "VALUE = 1",
    "kernels.py": (
        "import knnserve.jit\n"
        "from knnserve.aliases import OFFSET\n"
        "from .subroutines import scale\n"
        "@knnserve.jit.compile_kernel\n"
        "def compute(x): return scale(x) + OFFSET"
    ),
}


@pytest.fixture
def package(tmp_path):
    """Create a package with a copy of the `jit` subpackage and one kernel."""
    directory = tmp_path / "knnserve"
    shutil.copytree(
        jit.__path__[0], directory / "jit", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name, source in SOURCES.items():
        (directory / name).write_text(source)
    return directory


def run_kernel(package, setup=""):
    """Call the kernel in a new process. Return its result, its cache hit count and stderr."""
    script = (
        f"{setup}\nfrom knnserve.kernels import compute\n"
        "print(compute(2), len(compute.stats.cache_hits))"
    )
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-B", "-c", script]
    process = subprocess.run(
        command, cwd=package.parent, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return *map(int, process.stdout.split()), process.stderr


def replace_text(path, old_text, new_text):
    path.write_text(path.read_text().replace(old_text, new_text))


def test_only_edits_to_dependencies_invalidate_the_cache(package):
    assert run_kernel(package) == (21, 0, "")
    replace_text(package / "unrelated.py", "1", "2")
    assert run_kernel(package) == (21, 1, "")
    replace_text(package / "constants.py", "1", "2")
    assert run_kernel(package) == (22, 0, "")
    replace_text(package / "subroutines.py", "10", "20")
    assert run_kernel(package) == (42, 0, "")


def test_unreadable_cache_index_is_replaced(package):
    run_kernel(package)
    (index_path,) = package.rglob("*.nbi")
    index_path.write_bytes(index_path.read_bytes()[:-20])
    assert run_kernel(package) == (21, 0, "")
    assert run_kernel(package) == (21, 1, "")


def test_kernels_run_uncached_if_the_private_api_is_missing(package):
    setup = "from numba.core import caching; del caching.InTreeCacheLocator"
    result, hit_count, stderr = run_kernel(package, setup)
    assert (result, hit_count) == (21, 0)
    assert "cannot cache its kernels" in stderr


def test_kernel_can_call_a_cached_kernel_through_a_subroutine(package):
    run_kernel(package)
    (package / "callers.py").write_text(
        "import numpy as np\n"
        "from knnserve.jit import compile_kernel, compile_subroutine\n"
        "from knnserve.kernels import compute\n"
        "@compile_subroutine\n"
        "def compute_twice(x): return compute(compute(x))\n"
        "@compile_kernel\n"
        "def fill_array(x): return np.full(x, compute_twice(x))"
    )
    setup = "from knnserve.callers import fill_array; assert list(fill_array(2)) == [211, 211]"
    assert run_kernel(package, setup) == (21, 1, "")
    assert run_kernel(package, f"{setup}; assert fill_array.stats.cache_hits") == (21, 1, "")


def test_other_numba_functions_work_before_and_after_a_kernel(package):
    replace_text(package / "subroutines.py", "x * 10", "max(x, 1) * 10")
    setup = (
        "import numba, numpy as np\n"
        "earlier = numba.njit(lambda x: np.ones(max(x, 1))); assert earlier(2).sum() == 2\n"
        "from knnserve.kernels import compute; compute(2)\n"
        "assert earlier(np.int32(3)).sum() == 3\n"
        "assert numba.njit(lambda x: earlier(x) * compute(x))(2).sum() == 42\n"
        "assert numba.cfunc('int64(int64)')(lambda x: max(x, 1)).ctypes(5) == 5"
    )
    assert run_kernel(package, setup) == (21, 0, "")
    assert run_kernel(package, setup) == (21, 1, "")


def test_concurrent_processes_compile_a_kernel_once(package):
    with ThreadPoolExecutor() as executor:
        results = sorted(executor.map(run_kernel, [package] * 2))
    assert results == [(21, 0, ""), (21, 1, "")]


def test_only_compilation_is_announced_on_a_terminal(package):
    setup = "import sys; sys.stderr.isatty = lambda: True"
    assert run_kernel(package, setup)[2].count("Compiling kernels") == 1
    assert run_kernel(package, setup) == (21, 1, "")


def test_dependencies_include_every_subroutine_that_a_kernel_module_can_call():
    checked_count = 0
    for entry in pkgutil.walk_packages(knnserve.__path__, "knnserve."):
        dependencies = set(find_dependencies(entry.name))
        for function in filter(is_jitted, vars(importlib.import_module(entry.name)).values()):
            assert Path(function.py_func.__code__.co_filename) in dependencies
            assert Path(jit.__file__) in dependencies
            checked_count += 1
    assert checked_count > 50
