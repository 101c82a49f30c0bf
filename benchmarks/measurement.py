"""Timing helpers and Markdown table output for the benchmarks."""

import compileall
import statistics
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import TypeVar

KeyT = TypeVar("KeyT")


def compile_bytecode() -> None:
    """Compile knnserve to bytecode. pip does so for its peers, but not for an editable install."""
    for name in "knnserve", "knnserve_app", "knnserve_training":
        compileall.compile_dir(import_module(name).__path__[0], quiet=1)


def measure_medians(
    measurements: Mapping[KeyT, Callable[[], float]], round_count: int = 5
) -> dict[KeyT, float]:
    """Return the median result of each measurement over `round_count` rounds.

    The measurements are interleaved, so that a temporary slowdown affects all of them equally.
    """
    results = [[measure() for measure in measurements.values()] for _ in range(round_count)]
    return dict(zip(measurements, map(statistics.median, zip(*results, strict=True)), strict=True))


def make_timer(function: Callable[[], object], min_seconds: float = 0.15) -> Callable[[], float]:
    """Return a timer that measures the mean duration of a call to `function`, in seconds.

    The timer calls `function` once, and then repeatedly until `min_seconds` have elapsed.
    """

    def measure_mean_seconds() -> float:
        call_count = 0
        start_time = time.perf_counter()
        while not call_count or time.perf_counter() - start_time < min_seconds:
            function()
            call_count += 1
        return (time.perf_counter() - start_time) / call_count

    return measure_mean_seconds


def read_peak_megabytes(process_id: int) -> float | None:
    """Return a process's peak resident set size, or None if it has exited but was not reaped."""
    _, field_name, remainder = Path(f"/proc/{process_id}/status").read_text().partition("VmHWM:")
    return int(remainder.split()[0]) / 1000 if field_name else None


def format_number(value: float) -> str:
    """Format `value` with three significant digits."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def print_header(*column_names: str) -> None:
    """Print the header of a Markdown table."""
    print(f"\n| {' | '.join(column_names)} |\n{'|---' * len(column_names)}|", flush=True)


def print_row(*cells: str | float) -> None:
    """Print a row of a Markdown table, with numbers rounded to three significant digits."""
    texts = (cell if isinstance(cell, str) else format_number(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)
