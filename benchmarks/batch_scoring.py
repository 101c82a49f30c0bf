"""Batch inference by `knnserve predict` and by Polars with onnxruntime, for each file format."""

import gzip
import subprocess
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd

import knnserve
from benchmarks import request_bodies
from benchmarks.baseline_pipeline import fit_baseline_pipeline
from benchmarks.environments import ensure_peer_python
from benchmarks.measurement import (
    compile_bytecode,
    measure_medians,
    print_header,
    print_row,
    read_peak_megabytes,
)
from benchmarks.servers import KNNSERVE_EXECUTABLE

PEERS_DIRECTORY = Path(__file__).with_name("peers")
#: The number of distinct rows that an input file repeats.
DISTINCT_ROW_COUNT = 200_000
ROW_COUNT = 2_000_000
RESULT_COLUMNS = "knnserve, s", "knnserve peak, MB", "Baseline, s", "Baseline peak, MB", "Speed-up"
#: The baseline computes distances in float32, which resolves a few near ties differently.
_MAX_MISMATCH_FRACTION = 1e-4


def compare_commands(
    title: str, command: Sequence[object], baseline_command: Sequence[object], round_count: int
) -> None:
    """Print the duration and peak memory of two commands, and check that their predictions match.

    The last argument of each command must be its output path.
    """
    compile_bytecode()
    commands = {"knnserve": command, "baseline": baseline_command}
    peak_megabytes = {}

    def time_command(name: str) -> float:
        arguments = [str(argument) for argument in commands[name]]
        Path(arguments[-1]).unlink(missing_ok=True)
        start_time = time.perf_counter()
        process = subprocess.Popen(arguments, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            if megabytes := read_peak_megabytes(process.pid):
                peak_megabytes[name] = megabytes
            time.sleep(0.02)
        if process.returncode:
            raise RuntimeError(f"{arguments} exited with status {process.returncode}")
        return time.perf_counter() - start_time

    durations = measure_medians(
        {name: partial(time_command, name) for name in commands}, round_count
    )
    mismatch_fraction = np.mean(
        _read_predictions(str(command[-1])) != _read_predictions(str(baseline_command[-1]))
    )
    if mismatch_fraction > _MAX_MISMATCH_FRACTION:
        raise RuntimeError(
            f"{title}: expected at most {_MAX_MISMATCH_FRACTION:.2%} of the predictions to differ "
            f"from the baseline's, found {mismatch_fraction:.2%}"
        )
    speedup = f"{durations['baseline'] / durations['knnserve']:.1f}x"
    print_row(
        title,
        durations["knnserve"],
        peak_megabytes["knnserve"],
        durations["baseline"],
        peak_megabytes["baseline"],
        speedup,
    )


def _read_predictions(path: str) -> np.ndarray:
    if path.endswith(".parquet"):
        return pd.read_parquet(path, columns=["prediction"]).prediction.to_numpy()
    return pd.read_csv(path, usecols=["prediction"], engine="pyarrow").prediction.to_numpy()


def write_models(directory: Path) -> None:
    """Write the wine model as wine.joblib, and its baseline equivalent as model.onnx."""
    trained = knnserve.train()
    trained.save(directory / "wine.joblib")
    joblib.dump(fit_baseline_pipeline(trained.model), directory / "baseline.joblib")
    subprocess.run(
        [ensure_peer_python("bulk"), PEERS_DIRECTORY / "export.py"], cwd=directory, check=True
    )


def compare_with_polars(title: str, input_path: Path, *, decimal_comma: bool = False) -> None:
    """Benchmark both programs on `input_path`, with the models beside it, and then delete it."""
    suffix = ".parquet" if input_path.suffix == ".parquet" else ".csv"
    directory = input_path.parent
    command = [KNNSERVE_EXECUTABLE, "predict", directory / "wine.joblib", input_path]
    command += ["-o", directory / f"knnserve{suffix}"]
    flags = ["--decimal-comma"] if decimal_comma else []
    baseline_command = [ensure_peer_python("bulk"), PEERS_DIRECTORY / "polars_bulk.py", *flags]
    baseline_command += [directory / "model.onnx", input_path, directory / f"baseline{suffix}"]
    compare_commands(title, command, baseline_command, round_count=3)
    input_path.unlink()


def repeat_csv_rows(csv_text: str, row_count: int) -> bytes:
    """Repeat the `DISTINCT_ROW_COUNT` data rows of `csv_text` to make a CSV of `row_count` rows."""
    header_line, _, data_lines = csv_text.partition("\n")
    return f"{header_line}\n".encode() + data_lines.encode() * (row_count // DISTINCT_ROW_COUNT)


def main(directory: Path) -> None:
    write_models(directory)
    samples = request_bodies.make_wine_samples(DISTINCT_ROW_COUNT)
    csv_text = samples.to_csv(index=False)
    notes = np.resize(
        ["dry, with oak", 'sold as "reserve"', "", "Müller-Thurgau"], DISTINCT_ROW_COUNT
    )
    annotated = samples.assign(
        id=[f"W-{index:07}" for index in range(DISTINCT_ROW_COUNT)], note=notes
    )
    # The contents are generated lazily, so that only one file is in memory at a time.
    input_files = {
        "CSV with ids and quoted text": (
            "input.csv",
            lambda: repeat_csv_rows(annotated.to_csv(index=False), ROW_COUNT),
        ),
        "CSV with decimal commas": (
            "decimal_comma.csv",
            lambda: repeat_csv_rows(csv_text.translate(str.maketrans(",.", ";,")), ROW_COUNT),
        ),
        "CSV in gzip": (
            "input.csv.gz",
            lambda: gzip.compress(repeat_csv_rows(csv_text, ROW_COUNT), 1),
        ),
        "Parquet to Parquet": (
            "input.parquet",
            lambda: request_bodies.make_wine_samples(ROW_COUNT).to_parquet(),
        ),
        "JSON Lines": (
            "input.jsonl",
            lambda: (
                samples.to_json(orient="records", lines=True).encode()
                * (ROW_COUNT // DISTINCT_ROW_COUNT)
            ),
        ),
    }
    print_header(f"{ROW_COUNT:,} wines", *RESULT_COLUMNS)
    for title, (file_name, generate_content) in input_files.items():
        (directory / file_name).write_bytes(generate_content())
        compare_with_polars(
            title, directory / file_name, decimal_comma=file_name == "decimal_comma.csv"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
