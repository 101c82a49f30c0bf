"""Protection against overwriting files, and handling of errors on standard output."""

import os
import subprocess

import pytest
from typer.testing import CliRunner

import knnserve
from knnserve_app.cli.main import build_cli
from tests.support import KNNSERVE_EXECUTABLE, build_environment, make_regression_table

TRAIN_ARGUMENTS = ["train", "table.csv", "--target", "price", "--search", "quick"]


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch, regression_file):
    monkeypatch.chdir(tmp_path)
    make_regression_table(60).to_csv("table.csv", index=False)
    (tmp_path / "model.joblib").write_bytes(regression_file.read_bytes())
    return tmp_path


def invoke_cli(*arguments):
    assert CliRunner().invoke(build_cli(), arguments, catch_exceptions=False).exit_code == 0


def run_shell(line, **options):
    line = line.replace("knnserve", KNNSERVE_EXECUTABLE)
    return subprocess.run(
        line, shell=True, env=build_environment(), stderr=subprocess.PIPE, text=True, **options
    )


def test_wine_model_replaces_user_model_only_with_force(directory, regression_file):
    (directory / "link.joblib").symlink_to("model.joblib")
    for options in [], ["-o", "link.joblib"]:
        with pytest.raises(knnserve.KnnserveError, match=r"contains the model.*--force"):
            invoke_cli("train", *options)
    assert (directory / "model.joblib").read_bytes() == regression_file.read_bytes()
    invoke_cli("train", "--force")
    invoke_cli("train")
    assert knnserve.load("model.joblib").card["name"] == "wine"


def test_train_overwrites_only_model_files(directory):
    invoke_cli(*TRAIN_ARGUMENTS)
    assert knnserve.load("model.joblib").card["rows"]["total"] == 60
    (directory / "model.joblib").write_text("a forest")
    for arguments in TRAIN_ARGUMENTS, ["train"]:
        with pytest.raises(knnserve.KnnserveError, match="--force"):
            invoke_cli(*arguments)
    assert (directory / "model.joblib").read_text() == "a forest"


def test_model_on_stdout_excludes_card(directory):
    result = run_shell(
        f"knnserve {' '.join(TRAIN_ARGUMENTS)} -o /dev/stdout --json | cat > piped.joblib"
    )
    assert knnserve.load("piped.joblib").card["version"] in result.stderr
    assert (directory / "piped.joblib").read_bytes().endswith(b".")


def test_predict_appends_to_redirected_stdout(directory):
    (directory / "all.csv").write_text("earlier\n")
    for output in "-o /dev/stdout", "-o -":
        assert (
            run_shell(f"knnserve predict model.joblib table.csv {output} >> all.csv").returncode
            == 0
        )
    first_line, *lines = (directory / "all.csv").read_text().splitlines()
    assert (first_line, len(lines), lines[:61]) == ("earlier", 122, lines[61:])


def test_predict_rejects_appending_to_input(directory):
    original_bytes = (directory / "table.csv").read_bytes()
    assert (
        "same file as the input table"
        in run_shell("knnserve predict model.joblib table.csv >> table.csv").stderr
    )
    assert (directory / "table.csv").read_bytes() == original_bytes


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")
@pytest.mark.parametrize(
    "line",
    [
        "--version > /dev/full",
        "--version >&-",
        "--help > /dev/full",
        "train -o wine.joblib > /dev/full",
        "info model.joblib --json > /dev/full",
        "evaluate model.joblib table.csv > /dev/full",
        "predict model.joblib table.csv > /dev/full",
    ],
)
def test_full_disk_on_stdout_prints_one_error(line):
    result = run_shell(f"knnserve {line}")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: cannot write to standard output")
    assert "Traceback" not in result.stderr
    assert ("Saved wine.joblib" in result.stderr) == line.startswith("train")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_partial_write_to_stdout_fails(directory, unbuffered):
    (directory / "all.csv").write_bytes(bytes(2**20 - 100))  # The limit counts 512-byte blocks.
    command = "knnserve predict model.joblib table.csv >> all.csv"
    result = run_shell(f"ulimit -f 2048; PYTHONUNBUFFERED={unbuffered} {command}")
    assert (result.returncode, "incomplete" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    "line", ["--version", "info model.joblib", "predict model.joblib table.csv -o /dev/stdout"]
)
def test_closed_pipe_exits_without_message(line):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        result = run_shell(f"knnserve {line}", stdout=pipe)
    assert (result.returncode, result.stderr) == (1, "")


def test_import_error_prints_one_message(directory):
    (directory / "pyarrow.py").write_text("raise ImportError('pyarrow requires NumPy 2.0')")
    result = run_shell(
        "PYTHONPATH=.:$PYTHONPATH knnserve predict model.joblib table.csv -o out.parquet"
    )
    assert result.stderr.startswith("error: cannot load a library (pyarrow requires NumPy 2.0)")
    assert not (directory / "out.parquet").exists()
