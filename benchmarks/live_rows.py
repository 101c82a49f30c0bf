"""The in-memory cost of row changes: of one write, and of predictions with changed rows.

python -m benchmarks.live_rows [LARGEST_ROW_COUNT]
"""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, islice
from statistics import median
from threading import Thread

import numpy as np

import knnserve
from benchmarks.measurement import measure_medians, print_header, print_row
from benchmarks.training import make_classification_table
from knnserve.model import Model
from knnserve.rows.changes import RowChange
from knnserve.rows.live_rows import LiveRows

STORED_ROW_COUNT, WRITE_COUNT, QUERY_COUNT = 10_000, 200, 1000


class Workload:
    """Models of any size with one embedding, and samples from their distribution."""

    def __init__(self, max_row_count: int) -> None:
        table = make_classification_table(max_row_count + 2 * STORED_ROW_COUNT, 13)
        trained = knnserve.train(table[:2000], "y", search="quick", k=15, weights="distance")
        self._model = trained.model.tolerating("all")
        self._values = table[list(self._model.schema.names)].to_numpy(float).copy(order="C")
        self._targets = self._model.classes_.searchsorted(table["y"]).astype(float)
        self._samples = table[max_row_count:].to_dict("records")
        self.queries = self._values[-QUERY_COUNT:]

    def build_model(self, row_count: int) -> Model:
        state = replace(
            self._model.state,
            reference_values=self._values[:row_count],
            targets=self._targets[:row_count],
            row_numbers=np.arange(row_count),
        )
        return Model(state, self._model.card)

    def generate_changes(self, rows: LiveRows) -> Iterator[RowChange]:
        """Yield new rows and, as every fourth change, a replacement of a trained row."""
        for revision in count(1):
            row_ids = [str(revision)] if revision % 4 == 0 else None
            [(row_id, sample)] = rows.prepare_rows([self._samples[revision]], row_ids)
            yield RowChange(revision, row_id, sample)


def _measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def _measure_longest_pause(function: Callable[[], object]) -> float:
    """Run `function` on a thread, and return the longest that this thread could not run."""
    thread, longest_pause = Thread(target=function), 0.0
    thread.start()
    while thread.is_alive():
        start_time = time.perf_counter()
        time.sleep(0.001)
        longest_pause = max(longest_pause, time.perf_counter() - start_time - 0.001)
    return longest_pause


def _benchmark_writes(workload: Workload, row_count: int) -> None:
    rows = LiveRows(workload.build_model(row_count))
    changes = workload.generate_changes(rows)

    def write_and_predict() -> None:
        rows.apply_changes([next(changes)]).predict_batch(workload.queries[:1])

    write_seconds = [
        median(_measure_cpu_seconds(function) for _ in range(WRITE_COUNT))
        for function in (lambda: rows.apply_changes([next(changes)]), write_and_predict)
    ]
    start_time = time.process_time()
    pause_seconds = _measure_longest_pause(rows.compact)
    compaction_seconds = time.process_time() - start_time
    microseconds = [seconds * 1e6 for seconds in write_seconds]
    print_row(f"{row_count:,}", *microseconds, compaction_seconds, pause_seconds * 1e3)


def _benchmark_predictions(workload: Workload, row_count: int) -> None:
    rows = LiveRows(workload.build_model(row_count))
    changes = workload.generate_changes(rows)
    rows.apply_changes(list(islice(changes, STORED_ROW_COUNT)))
    models = {"no changes": rows.trained_model, f"{STORED_ROW_COUNT:,} stored rows": rows.compact()}
    rows.apply_changes(list(islice(changes, int(rows.compaction_threshold / 1.25))))
    models["the same, just before the next compaction"] = rows.model

    def make_timers(model: Model) -> list[Callable[[], float]]:
        samples = workload.queries[:, None]
        return [
            lambda: _measure_cpu_seconds(lambda: list(map(model.predict_batch, samples))),
            lambda: _measure_cpu_seconds(lambda: model.predict_batch(workload.queries)),
        ]

    seconds = measure_medians(
        {
            (name, mode): timer
            for name, model in models.items()
            for mode, timer in enumerate(make_timers(model))
        },
        round_count=15,
    )
    print_header(f"{row_count:,} rows, samples per CPU second", "Single", "In a batch")
    for name in models:
        print_row(name, *(QUERY_COUNT / seconds[name, mode] for mode in range(2)))


def main() -> None:
    max_row_count = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    workload = Workload(max_row_count)
    print_header(
        "Rows",
        "Write (CPU µs)",
        "Write and prediction (CPU µs)",
        "Compaction (CPU s)",
        "Longest pause during it (ms)",
    )
    for row_count in 10_000, max_row_count:
        _benchmark_writes(workload, row_count)
    _benchmark_predictions(workload, min(100_000, max_row_count))


if __name__ == "__main__":
    main()
