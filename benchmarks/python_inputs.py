"""The latency of `Model.predict` and `Client.predict` for each input type and row count."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

import knnserve
from benchmarks import request_bodies
from benchmarks.measurement import make_timer, print_header, print_row
from benchmarks.servers import build_knnserve_command, start_server

INPUT_TYPES = "Dicts", "Lists", "NumPy", "pandas", "Polars"
_TRAINING_ROW_COUNT = 1000


def _generate_datasets() -> Iterator[tuple[str, pd.DataFrame, tuple[int, ...]]]:
    """Yield the title, the features and the row counts to time of each synthetic dataset."""
    rng = np.random.default_rng(7)
    numbers = pd.DataFrame(rng.normal(size=(_TRAINING_ROW_COUNT, 200))).round(3).add_prefix("n")
    yield "13 numbers", numbers.iloc[:, :13], (1, 100, 100_000)
    categories = rng.choice(["north", "south", "east", "west"], (_TRAINING_ROW_COUNT, 4))
    mixed = numbers.iloc[:, :8].join(pd.DataFrame(categories).add_prefix("c"))
    mixed["day"] = pd.Timestamp("2022-01-01") + pd.to_timedelta(np.arange(len(mixed)), unit="D")
    yield "8 numbers, 4 categories, a date", mixed, (1, 100, 100_000)
    yield "200 numbers", numbers, (1, 100)


def _convert_to_each_type(frame: pd.DataFrame) -> list[object]:
    """Return `frame` as each of `INPUT_TYPES`."""
    polars_frame = pl.from_pandas(frame)
    rows = [list(row) for row in polars_frame.rows()]
    return [polars_frame.to_dicts(), rows, frame.to_numpy(), frame, polars_frame]


def _benchmark_dataset(frame: pd.DataFrame, row_counts: tuple[int, ...], directory: Path) -> None:
    signal = frame.n0 + frame.n1 + (frame.day.dt.day_of_week if "day" in frame else 0)
    labeled = frame.assign(y=signal > signal.median())
    trained = knnserve.train(labeled, "y", search="quick", k=15, keep=list(frame), no_time=True)
    trained.save(directory / "model.joblib")
    probe = request_bodies.build_csv_requests("/predict", [frame[:1]])
    with (
        start_server(
            build_knnserve_command(directory / "model.joblib"), probe, directory
        ) as server,
        knnserve.Client(server.url) as client,
    ):
        for row_count in row_counts:
            inputs = _convert_to_each_type(frame.sample(row_count, replace=True, random_state=0))
            for predictor in trained.model, client:
                for X in inputs:
                    predictor.predict(X[:200])
                durations = [make_timer(partial(predictor.predict, X), 0.1)() for X in inputs]
                title = f"`{type(predictor).__name__}`, {row_count:,}"
                print_row(title, *(1e3 * duration for duration in durations))


def main(directory: Path) -> None:
    for title, frame, row_counts in _generate_datasets():
        print_header(f"{title}; ms per call", *INPUT_TYPES)
        _benchmark_dataset(frame, row_counts, directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
