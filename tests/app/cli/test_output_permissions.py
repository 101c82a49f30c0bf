"""Tests that commands and Python functions restrict outputs to their inputs' permissions."""

import os
import stat
import sys
from pathlib import Path

import pytest

import knnserve
from knnserve_app.cli import main as cli
from tests.support import make_regression_table

pytestmark = pytest.mark.usefixtures("default_umask")


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture(scope="module")
def trained():
    return knnserve.train(make_regression_table()[:80], "price", search="quick")


@pytest.fixture
def run_command(trained, tmp_path, monkeypatch):
    """Return a function that runs a command in a directory of input files with mode 644."""
    monkeypatch.chdir(tmp_path)
    trained.save("model")
    os.chmod("model", 0o644)
    Path("parts/key=a").mkdir(parents=True)
    for path in ("table.csv", "parts/key=a/0.csv"):
        make_regression_table()[80:140].to_csv(path, index=False)

    def invoke_command(command):
        monkeypatch.setattr(sys, "argv", ["knnserve", *command.split()])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        assert exit_info.value.code in (0, 3)

    return invoke_command


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
@pytest.mark.parametrize(
    ("command", "input_name", "outputs"),
    [
        ("train table.csv --target price --search quick -o a --report b", "table.csv", "a b"),
        ("audit table.csv --target price -o a", "table.csv", "a"),
        ("predict model table.csv -o a", "table.csv", "a"),
        ("predict model table.csv -o a", "model", "a"),
        ("add model table.csv", "table.csv", "model"),
        ("add model table.csv -o a", "model", "a"),
        ("remove model --row 0 -o a", "model", "a"),
    ],
)
def test_command_output_has_the_mode_of_its_input(run_command, command, input_name, outputs, mode):
    os.chmod(input_name, mode)
    run_command(command)
    assert set(map(get_mode, outputs.split())) == {mode}


@pytest.mark.parametrize("private_input", ["parts", "parts/key=a/0.csv"])
def test_output_directories_are_restricted(run_command, private_input):
    os.chmod(private_input, get_mode(private_input) & 0o700)
    run_command("predict model parts -o out")
    assert list(map(get_mode, ["out", "out/key=a", "out/key=a/0.csv"])) == [0o700, 0o700, 0o600]


def test_redirected_standard_output_is_restricted(run_command, capfd):
    os.chmod("table.csv", 0o600)
    os.chmod(1, 0o644)  # capfd has redirected descriptor 1 to a temporary file.
    run_command("predict model table.csv")
    assert get_mode(1) == 0o600


def test_outputs_of_a_data_frame_are_private(trained, run_command):
    trained.save("trained")
    knnserve.write_report(trained.model, "report")
    knnserve.add(knnserve.load("model"), make_regression_table()[80:90]).save("added")
    assert set(map(get_mode, ["trained", "report", "added"])) == {0o600}


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_outputs_of_a_loaded_model_have_its_mode(run_command, mode):
    os.chmod("model", mode)
    model = knnserve.load("model")
    knnserve.write_report(model, "report")
    knnserve.remove(model, row=0).save("removed")
    assert set(map(get_mode, ["report", "removed"])) == {mode}


def test_built_in_model_is_not_restricted(tmp_path):
    knnserve.train(search="quick").save(tmp_path / "wine")
    assert get_mode(tmp_path / "wine") == 0o644
