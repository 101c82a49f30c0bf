"""Tests that wheel and editable installs do not conflict with commonly named user modules."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.deployment.processes import find_free_port, start_http_process
from tests.support import REPOSITORY_ROOT, WINE_SAMPLE

PACKAGES = {"knnserve", "knnserve_app", "knnserve_training"}
COMMON_MODULE_NAMES = ["app", "training", "main", "benchmarks", "deploy", "docs"]


def run_command(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module", autouse=True)
def environment_without_pythonpath():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        yield


class Installation(NamedTuple):
    scripts_directory: Path
    site_packages: Path


def install_package(build_target, directory):
    """Install knnserve in a new virtual environment that reuses this one's dependencies.

    `build_target` is "wheel" or "editable".
    """
    build_script = f"from hatchling.build import *; print(build_{build_target}({str(directory)!r}))"
    wheel_name = run_command(sys.executable, "-c", build_script, cwd=REPOSITORY_ROOT).strip()
    venv.create(directory, symlinks=True)
    pip = sys.executable, "-m", "pip", "--python", directory / "bin/python"
    pip_options = "--no-deps", "--no-index", "--no-compile"
    run_command(*pip, "install", *pip_options, directory / wheel_name, cwd=directory)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    # Python processes .pth files in name order. This one must come first, because the editable
    # install's .pth file imports a dependency from the directory that it adds.
    (site_packages / "0.pth").write_text(sysconfig.get_path("purelib"))
    return Installation(directory / "bin", site_packages)


@pytest.fixture(scope="module")
def wheel_install(tmp_path_factory):
    installation = install_package("wheel", tmp_path_factory.mktemp("wheel"))
    # Copying Numba's cache avoids recompiling the kernels.
    for cache_file in REPOSITORY_ROOT.glob("knnserve/**/*.nb[ci]"):
        destination = installation.site_packages / cache_file.relative_to(REPOSITORY_ROOT)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(cache_file, destination)
    return installation


@pytest.fixture(scope="module")
def editable_install(tmp_path_factory):
    return install_package("editable", tmp_path_factory.mktemp("editable"))


def test_wheel_installs_only_knnserve_packages(wheel_install):
    site_packages = wheel_install.site_packages
    assert {name for name in os.listdir(site_packages) if "." not in name} == PACKAGES
    assert list(site_packages.glob("*.py")) == []


@pytest.mark.parametrize("fixture_name", ["wheel_install", "editable_install"])
def test_install_does_not_shadow_user_namespace_packages(request, fixture_name, tmp_path):
    for name in COMMON_MODULE_NAMES:
        (tmp_path / name).mkdir()
        (tmp_path / name / "models.py").touch()
    code = f"""
import {", ".join(f"{name}.models" for name in COMMON_MODULE_NAMES)}, {", ".join(PACKAGES)}
for package in {", ".join(COMMON_MODULE_NAMES)}:
    print(*package.__path__, sep="\\n")
"""
    python = request.getfixturevalue(fixture_name).scripts_directory / "python"
    stdout = run_command(python, "-c", code, cwd=tmp_path)
    assert stdout.splitlines() == [str(tmp_path / name) for name in COMMON_MODULE_NAMES]


def test_user_modules_do_not_shadow_wheel_modules(wheel_install, tmp_path):
    scripts_directory, site_packages = wheel_install
    for name in COMMON_MODULE_NAMES:
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('imported user module {name}.py')")
    code = (
        "import knnserve; trained = knnserve.train(); trained.save('model.joblib'); "
        "knnserve.write_report(trained.model, 'report.html'); print(knnserve.__file__)"
    )
    module_path = run_command(scripts_directory / "python", "-c", code, cwd=tmp_path)
    assert module_path.startswith(str(site_packages))
    port = find_free_port()
    executable = scripts_directory / "knnserve"
    command = executable, "serve", "model.joblib", "--workers", 2, "--port", port
    env = {"PYTHONPATH": tmp_path, "KNNSERVE_DRAIN_SECONDS": 0}
    with start_http_process(command, port, env=env, cwd=tmp_path) as server:
        assert server.client.post("/predict", json=WINE_SAMPLE).json()["label"] == "class_0"
        for path in "/", "/docs", "/static/page.js":
            assert server.client.get(path).status_code == 200
