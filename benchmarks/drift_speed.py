"""Duration, CPU time and peak memory of `knnserve drift` and of Evidently, as whole commands.

Both read a CSV file, compare it with the same reference rows, and write an HTML report.
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import knnserve
from benchmarks.datasets import DatasetSpec
from benchmarks.environments import ensure_peer_python
from benchmarks.measurement import compile_bytecode, print_header, print_row, read_peak_megabytes
from benchmarks.servers import KNNSERVE_EXECUTABLE

DATASETS = [
    DatasetSpec("modeldata/wa_churn", "churn"),
    DatasetSpec("ggplot2/diamonds", "price", "regression"),
]
ROW_COUNT = 1_000_000
#: A file repeats this many rows, which are drawn from the half of a dataset not used in training.
BLOCK_ROW_COUNT = 100_000
PEER_SCRIPT = Path(__file__).with_name("peers") / "evidently_drift.py"


class Usage(NamedTuple):
    """The resources that one command used."""

    seconds: float
    cpu_seconds: float
    peak_megabytes: float


def measure_command(command: Sequence[object]) -> Usage:
    start_time = time.perf_counter()
    # Evidently sends usage statistics unless DO_NOT_TRACK is set.
    process = subprocess.Popen(
        [str(argument) for argument in command],
        stdout=subprocess.DEVNULL,
        env=os.environ | {"DO_NOT_TRACK": "1"},
    )
    peak_megabytes = 0.0
    # A child's `ru_maxrss` includes the memory of this process, so the peak is polled instead.
    while not (status := os.wait4(process.pid, os.WNOHANG))[0]:
        peak_megabytes = read_peak_megabytes(process.pid) or peak_megabytes
        time.sleep(0.01)
    process.returncode = os.waitstatus_to_exitcode(status[1])
    if process.returncode:
        raise RuntimeError(f"{command} exited with status {process.returncode}")
    cpu_seconds = status[2].ru_utime + status[2].ru_stime
    return Usage(time.perf_counter() - start_time, cpu_seconds, peak_megabytes)


def write_rows(frame: pd.DataFrame, row_count: int, path: Path) -> None:
    block = frame.sample(BLOCK_ROW_COUNT, replace=True, random_state=np.random.default_rng(0))
    header, _, lines = block.to_csv(index=False).partition("\n")
    with path.open("w") as file:
        file.writelines([header, "\n", *[lines] * (row_count // BLOCK_ROW_COUNT)])


def compare_on_dataset(spec: DatasetSpec, directory: Path, peer_python: str) -> None:
    frame = spec.load()
    train, test = frame[::2], frame[1::2].drop(columns="y")
    model, reference, current, report = (
        directory / name for name in ("model.joblib", "reference.csv", "current.csv", "report.html")
    )
    knnserve.train(train, "y", task=spec.task).save(model)
    train.drop(columns="y").to_csv(reference, index=False)
    command = [KNNSERVE_EXECUTABLE, "drift", model, current, "--report", report]
    write_rows(test, BLOCK_ROW_COUNT, current)
    measure_command(command)  # This compiles the kernels if they are not cached.
    for row_count in (2 * ROW_COUNT, ROW_COUNT):
        write_rows(test, row_count, current)
        usage = measure_command(command)
        print_row(spec.name, f"{row_count:,}", "knnserve", *usage, "")
    peer = measure_command([peer_python, PEER_SCRIPT, reference, current, report])
    ratios = f"{peer.seconds / usage.seconds:.1f}x; {peer.cpu_seconds / usage.cpu_seconds:.1f}x"
    print_row(spec.name, f"{ROW_COUNT:,}", "Evidently", *peer, ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", choices=[spec.name for spec in DATASETS], help="Use only one.")
    parser.add_argument("--peer-python", help="An interpreter that has Evidently installed.")
    arguments = parser.parse_args()
    peer_python = arguments.peer_python or ensure_peer_python("evidently")
    compile_bytecode()
    print_header("Dataset", "Rows", "Program", "s", "CPU s", "Peak, MB", "Ratio of s; of CPU s")
    for spec in DATASETS:
        if arguments.dataset in (None, spec.name):
            with tempfile.TemporaryDirectory() as directory:
                compare_on_dataset(spec, Path(directory), peer_python)


if __name__ == "__main__":
    main()
