"""Scoring a partitioned directory, locally and on a local Dask cluster."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pandas as pd
import psutil
import pytest

import knnserve
from tests.support import KNNSERVE_EXECUTABLE, make_mixed_table, run_cli, wait_until


@pytest.fixture
def input_directory(tmp_path):
    directory = tmp_path / "parts"
    (directory / "day=2").mkdir(parents=True)
    for seed in range(6):
        make_mixed_table(200, seed).to_csv(directory / f"part-{seed}.csv", index=False)
    make_mixed_table(200, 6).to_parquet(directory / "day=2" / "part-6.parquet")
    (directory / "_SUCCESS").touch()
    return directory


def read_directory(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def test_directory_output_matches_single_file_output(
    predict, mixed_file, input_directory, tmp_path
):
    stderr = predict(mixed_file, input_directory, "-o", tmp_path / "out")[2]
    expected_output = read_directory(tmp_path / "out")
    assert sorted(expected_output) == ["day=2/part-6.parquet", *(f"part-{n}.csv" for n in range(6))]
    assert (
        expected_output["part-3.csv"].decode()
        == predict(mixed_file, input_directory / "part-3.csv")[1]
    )
    assert "of 1,400 rows" in stderr


def test_format_option_converts_every_file(predict, mixed_file, input_directory, tmp_path):
    predict(mixed_file, input_directory, "-o", tmp_path / "out", "--format", "parquet")
    assert [data[:4] for data in read_directory(tmp_path / "out").values()] == [b"PAR1"] * 7


def test_unreadable_file_leaves_no_output_directory(predict, mixed_file, input_directory, tmp_path):
    (input_directory / "day=2/part-9.csv").write_bytes(b"other,columns\n1,\xff\n")
    status, _, stderr = predict(mixed_file, input_directory, "-o", tmp_path / "out")
    assert (status, list(tmp_path.iterdir())) == (1, [input_directory])
    assert "day=2/part-9.csv" in stderr


@pytest.mark.parametrize(
    ("output", "message"), [("parts/out", "outside the input directory"), (".", "contains")]
)
def test_output_directory_must_be_new_or_empty(
    predict, mixed_file, input_directory, tmp_path, output, message
):
    initial_state = read_directory(tmp_path)
    status, _, stderr = predict(mixed_file, input_directory, "-o", tmp_path / output)
    assert (status, read_directory(tmp_path)) == (1, initial_state)
    assert message in stderr


def test_linked_and_hidden_files_are_scored_and_skipped_paths_are_listed(
    predict, mixed_file, input_directory, tmp_path
):
    (input_directory / "day=2").rename(tmp_path / "elsewhere")
    (input_directory / "day=2").symlink_to(tmp_path / "elsewhere")
    for old_name, new_name in (
        ("part-0.csv", "_0.csv"),
        ("part-1.csv", ".1.csv"),
        ("part-2.csv", "2.bak"),
    ):
        (input_directory / old_name).rename(input_directory / new_name)
    stderr = predict(mixed_file, input_directory, "-o", tmp_path / "out")[2]
    assert {"_0.csv", ".1.csv", "day=2/part-6.parquet"} < read_directory(tmp_path / "out").keys()
    assert "of 1,200 rows" in stderr
    assert "Skipped 1 path (no table extension): 2.bak." in stderr


def test_skipped_rows_are_summed_across_files(predict, regression_file, tmp_path):
    (tmp_path / "in").mkdir()
    text = "Listings\nid,area,age\na,50,1\nb,60,2\nc,70,4\n"
    for part in range(22):
        (tmp_path / f"in/{part}.csv").write_text(text)
    stderr = predict(regression_file, tmp_path / "in", "-o", tmp_path / "out")[2]
    for expected_text in "Scored 66 of 66 rows", "Skipped: 22.", "Warnings omitted: 2.":
        assert expected_text in stderr


@pytest.mark.parametrize("output_format", ["csv", "parquet"])
@pytest.mark.parametrize("input_format", ["csv", "parquet"])
def test_partition_values_are_used_as_features(
    predict, mixed_file, batch, tmp_path, input_format, output_format
):
    for (region, grade), rows in batch.groupby(["schema", "grade"]):
        (directory := tmp_path / f"in/schema={region}/grade={grade}").mkdir(parents=True)
        rows = rows.drop(columns=["schema", "grade"])
        getattr(rows, f"to_{input_format}")(directory / f"0.{input_format}", index=False)
    output = tmp_path / "out"
    assert predict(mixed_file, tmp_path / "in", "-o", output, "--format", output_format)[0] == 0
    if output_format == "csv":
        output_table = pd.concat(map(pd.read_csv, output.rglob("*.csv"))).sort_values("id")
    else:
        output_table = pd.read_parquet(output).sort_values("id")
    expected = knnserve.load(mixed_file).predict_table(batch)
    for name in "schema", "grade", "prediction", "novelty":
        assert output_table[name].tolist() == pytest.approx(expected[name].tolist())


def test_empty_output_directory_is_filled_without_replacement(
    predict, mixed_file, input_directory, tmp_path
):
    (output := tmp_path / "out").mkdir(0o700)
    (output / "lost+found").mkdir()
    initial_state = output.stat()
    predict(mixed_file, input_directory, "-o", output)
    assert (output.stat().st_ino, output.stat().st_mode) == (
        initial_state.st_ino,
        initial_state.st_mode,
    )
    assert (len(read_directory(output)), list(output.glob(".*"))) == (7, [])


@pytest.mark.parametrize(
    ("signal_number", "output_exists"), [(signal.SIGTERM, False), (signal.SIGHUP, True)]
)
def test_termination_signal_removes_partial_output(
    mixed_file, input_directory, tmp_path, signal_number, output_exists
):
    os.mkfifo(input_directory / "part-9.csv")  # Reading the FIFO blocks the command midway.
    (tmp_path / "out").mkdir()
    output = tmp_path / "out" if output_exists else tmp_path / "out" / "new"
    with subprocess.Popen(
        [KNNSERVE_EXECUTABLE, "predict", mixed_file, input_directory, "-o", output],
        preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL),
    ) as process:
        wait_until(lambda: any(tmp_path.rglob(".part-9.*")))
        process.send_signal(signal_number)
    assert (process.returncode, os.listdir(tmp_path / "out")) == (-signal_number, [])


@contextmanager
def start_dask_process(directory, role, *options):
    command = [sys.executable, "-m", f"distributed.cli.dask_{role}", "--host", "127.0.0.1"]
    command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0", *options]
    devnull_streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    env = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(directory)}
    with subprocess.Popen(command, cwd=directory, env=env, **devnull_streams) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Yield the address of a Dask scheduler, and its two workers."""
    directory = tmp_path_factory.mktemp("cluster")
    file = directory / "scheduler.json"
    with ExitStack() as stack:
        stack.enter_context(
            start_dask_process(directory, "scheduler", "--port", "0", "--scheduler-file", file)
        )
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        address = json.loads(file.read_text())["address"]
        options = address, "--nthreads", "1", "--no-nanny"
        yield (
            address,
            [
                stack.enter_context(start_dask_process(directory, "worker", *options))
                for _ in range(2)
            ],
        )


def test_cluster_output_matches_local_output(
    predict, mixed_file, input_directory, tmp_path, cluster
):
    status, _, stderr = predict(mixed_file, input_directory, "-o", tmp_path / "local", "--proba")
    options = "--proba", "--scheduler", cluster[0]
    result = run_cli("predict", mixed_file, input_directory, "-o", tmp_path / "remote", *options)
    assert (result.returncode, result.stderr) == (status, stderr)
    assert read_directory(tmp_path / "remote") == read_directory(tmp_path / "local")


def test_cluster_reports_worker_error(mixed_file, input_directory, tmp_path, cluster):
    (input_directory / "part-9.csv").write_text("other,columns\n1,2\n")
    result = run_cli(
        "predict", mixed_file, input_directory, "-o", tmp_path / "out", "--scheduler", cluster[0]
    )
    assert (result.returncode, (tmp_path / "out").exists()) == (1, False)
    assert result.stderr.startswith("error: expected a header")


def test_cluster_retries_task_of_killed_worker(
    predict, mixed_file, input_directory, tmp_path, cluster
):
    address, workers = cluster
    status = predict(mixed_file, input_directory, "-o", tmp_path / "local")[0]
    # Replacing one input file with a FIFO blocks its worker during that task.
    part = input_directory / "part-2.csv"
    backup_path = part.rename(tmp_path / "saved.csv")
    os.mkfifo(part)
    arguments = (
        "predict",
        mixed_file,
        input_directory,
        "-o",
        tmp_path / "remote",
        "--scheduler",
        address,
    )

    def find_writing_worker():
        for worker in workers:
            if any("part-2" in file.path for file in psutil.Process(worker.pid).open_files()):
                return worker
        return None

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(run_cli, *arguments)
        with part.open("r+b", buffering=0):
            killed_worker = wait_until(find_writing_worker)
            backup_path.replace(part)
            killed_worker.kill()
            killed_worker.wait()
    assert result.result().returncode == status, result.result().stderr
    assert read_directory(tmp_path / "remote") == read_directory(tmp_path / "local")


def test_unreachable_scheduler_prints_error(mixed_file, input_directory, tmp_path):
    with socket.socket() as unconnected_socket:
        unconnected_socket.bind(("127.0.0.1", 0))
        options = "--scheduler", f"tcp://127.0.0.1:{unconnected_socket.getsockname()[1]}"
        short_timeout = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "0.2s"}
        result = run_cli(
            "predict",
            mixed_file,
            input_directory,
            "-o",
            tmp_path / "out",
            *options,
            env=short_timeout,
        )
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [input_directory])
    assert result.stderr.startswith("error: the Dask cluster at")
