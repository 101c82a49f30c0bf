"""The duration and peak memory of training.

python -m benchmarks.training [--only catboost search scale shapes] [--tables NAME...] [--resume]

The section "catboost" saves each measurement in build/training, and --resume reuses those.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.datasets import load_wine, make_classification
from sklearn.metrics import f1_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import knnserve
from benchmarks.datasets import DEVELOPMENT_DATASETS, HOLDOUT_DATASETS, LARGE_DATASETS
from benchmarks.environments import REPOSITORY_ROOT
from benchmarks.measurement import (
    compile_bytecode,
    make_timer,
    measure_medians,
    print_header,
    print_row,
)
from knnserve.io import convert_frame_to_table
from knnserve_training.columns import ColumnOptions, build_dataset
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import split_rows
from knnserve_training.selection.hyperparameter_search import (
    QUICK_K_VALUES,
    QUICK_WEIGHTS,
    select_hyperparameters,
)
from knnserve_training.settings import TrainingSettings

# A child process inherits its parent's ru_maxrss, so a small intermediate process starts the
# command. It prints the wall seconds, the CPU seconds and the peak resident set size.
_LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""
_DATASETS = {
    dataset.name: dataset for dataset in [*DEVELOPMENT_DATASETS, *HOLDOUT_DATASETS, *LARGE_DATASETS]
}
#: Every fifth dataset of the quality benchmark, which avoids a selection by result.
_DEFAULT_TABLE_NAMES = [dataset.name for dataset in [*DEVELOPMENT_DATASETS, *HOLDOUT_DATASETS][::5]]
_CACHE_DIRECTORY = REPOSITORY_ROOT / "build" / "training"
_CATBOOST_SCRIPT = REPOSITORY_ROOT / "benchmarks" / "peers" / "catboost_training.py"


class ResourceUsage(NamedTuple):
    """What one command used."""

    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


def make_classification_table(
    row_count: int, feature_count: int, class_count: int = 3
) -> pd.DataFrame:
    """Return a synthetic classification dataset with numeric features and the target "y"."""
    features, targets = make_classification(
        row_count,
        feature_count,
        n_informative=min(feature_count - 3, 12),
        n_classes=class_count,
        random_state=0,
    )
    return pd.DataFrame(features.round(5)).add_prefix("x").assign(y=targets)


def _make_high_cardinality_table(row_count: int, category_count: int) -> pd.DataFrame:
    """Return a binary dataset with two numeric features and an informative categorical feature."""
    rng = np.random.default_rng(0)
    codes = rng.integers(category_count, size=row_count)
    numbers = rng.normal(size=(row_count, 2)).round(2)
    scores = rng.normal(size=category_count)[codes] + numbers[:, 0] + rng.normal(0, 0.5, row_count)
    frame = pd.DataFrame(numbers).add_prefix("x")
    return frame.assign(shop=[f"s{code}" for code in codes], y=(scores > 0).astype(int))


def _benchmark_quick_search() -> None:
    """Compare the quick search with a loop that refits a Pipeline for each candidate."""
    frame = make_classification_table(20_000, 13)
    dataset = build_dataset(convert_frame_to_table(frame), ColumnOptions(target="y"))
    groups = np.arange(len(frame))
    split = split_rows(dataset, groups, 42)
    training_set = TrainingSet.from_dataset(dataset, groups)
    train, validation, reference = (
        training_set[split.train_indices],
        training_set[split.validation_indices],
        training_set[split.reference_indices],
    )

    def score_with_quick_search() -> list[float]:
        selection = select_hyperparameters(
            reference, TrainingSettings("quick"), train_row_count=len(train)
        )
        return [trial.metrics["f1_macro"] for trial in selection.candidate_results.values()]

    def score_by_refitting() -> list[float]:
        scores = []
        for k, weights in itertools.product(QUICK_K_VALUES, QUICK_WEIGHTS):
            pipeline = make_pipeline(StandardScaler(), KNeighborsClassifier(k, weights=weights))
            y_pred = pipeline.fit(train.values, train.targets).predict(validation.values)
            scores.append(f1_score(validation.targets, y_pred, average="macro"))
        return scores

    np.testing.assert_allclose(score_with_quick_search(), score_by_refitting())
    baseline = "refitting a Pipeline per candidate"
    calls: dict[str, Callable[[], object]] = {
        baseline: score_by_refitting,
        "the quick search": score_with_quick_search,
        "all of train(search='quick')": lambda: knnserve.train(frame, "y", search="quick"),
    }
    durations = measure_medians({name: make_timer(call) for name, call in calls.items()})
    print_header("20,000 x 13, 14 candidates", "Seconds", "Speed-up")
    for name, duration in durations.items():
        print_row(name, duration, f"{durations[baseline] / duration:.1f}x")


def _measure_command(*arguments: str | Path) -> ResourceUsage:
    """Run the Python interpreter with `arguments`, and exit if it fails."""
    command = [sys.executable, "-c", _LAUNCHER_SCRIPT, sys.executable, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{' '.join(map(str, arguments))} failed: {process.stderr}")
    wall_seconds, cpu_seconds, max_rss = map(float, process.stdout.split())
    # ru_maxrss is in bytes on macOS and in KiB on Linux.
    return ResourceUsage(
        wall_seconds, cpu_seconds, max_rss / (2**20 if sys.platform == "darwin" else 2**10)
    )


def _load_or_measure(name: str, *arguments: str | Path, resume: bool) -> ResourceUsage:
    """Measure a command and save the result as `name`. With `resume`, a saved one is returned."""
    path = _CACHE_DIRECTORY / f"{name}.json"
    if not (resume and path.exists()):
        _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(_measure_command(*arguments)))
    return ResourceUsage(*json.loads(path.read_text()))


def _compare_with_catboost(table_names: Sequence[str], *, resume: bool) -> None:
    """Compare `knnserve train` with a script that cross-validates and fits default CatBoost."""
    print_header("Dataset", "Rows x features", "Seconds", "CatBoost", "Speed-up", "CPU speed-up")
    speed_ups, cpu_speed_ups = [], []
    for name in table_names:
        frame, task = _DATASETS[name].load(), _DATASETS[name].task
        with tempfile.TemporaryDirectory() as directory:
            csv_path, model_path = Path(directory, "table.csv"), Path(directory, "model")
            frame.to_csv(csv_path, index=False)
            options = "--target", "y", "--task", task, "-o", model_path
            usage = _load_or_measure(
                f"{name} knnserve", "-m", "training", csv_path, *options, resume=resume
            )
            baseline = _load_or_measure(
                f"{name} CatBoost", _CATBOOST_SCRIPT, csv_path, task, model_path, resume=resume
            )
        speed_ups.append(baseline.wall_seconds / usage.wall_seconds)
        cpu_speed_ups.append(baseline.cpu_seconds / usage.cpu_seconds)
        shape = f"{len(frame):,} x {frame.shape[1] - 1}"
        ratios = f"{speed_ups[-1]:.2f}x", f"{cpu_speed_ups[-1]:.2f}x"
        print_row(name, shape, usage.wall_seconds, baseline.wall_seconds, *ratios)
    means = (f"{geometric_mean(values):.2f}x" for values in (speed_ups, cpu_speed_ups))
    print_row("geometric mean", "", "", "", *means)


def benchmark_train_command(dataset_factories: dict[str, Callable[[], pd.DataFrame]]) -> None:
    """Measure `knnserve train` with default options, from a CSV file to a saved model."""
    print_header("Rows x features", "Seconds", "CPU seconds", "Peak MB", "Model MB")
    with tempfile.TemporaryDirectory() as directory:
        csv_path, model_path = Path(directory, "table.csv"), Path(directory, "model.joblib")
        for name, make_dataset in dataset_factories.items():
            make_dataset().to_csv(csv_path, index=False)
            usage = _measure_command("-m", "training", csv_path, "--target", "y", "-o", model_path)
            print_row(name, *usage, model_path.stat().st_size / 2**20)
            model_path.unlink()


def _benchmark_row_counts() -> None:
    row_counts = 10_000, 100_000, 1_000_000
    benchmark_train_command(
        {
            f"{row_count:,} x 13": partial(make_classification_table, row_count, 13)
            for row_count in row_counts
        }
    )


def _benchmark_shapes() -> None:
    benchmark_train_command(
        {
            "wine, as a CSV file": lambda: load_wine(as_frame=True).frame.rename(
                columns={"target": "y"}
            ),
            "20,000 x 30": lambda: make_classification_table(20_000, 30),
            "17,000 x 3, 1,000 categories": lambda: _make_high_cardinality_table(17_000, 1_000),
            "20,000 x 16, 200 classes": lambda: make_classification_table(20_000, 16, 200),
            "5,000 x 500": lambda: make_classification_table(5_000, 500),
            "2,000 x 2,000": lambda: make_classification_table(2_000, 2_000),
        }
    )


def main() -> None:
    sections = {
        "catboost": lambda: _compare_with_catboost(arguments.tables, resume=arguments.resume),
        "search": _benchmark_quick_search,
        "scale": _benchmark_row_counts,
        "shapes": _benchmark_shapes,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument(
        "--tables", nargs="+", choices=_DATASETS, default=_DEFAULT_TABLE_NAMES, metavar="NAME"
    )
    parser.add_argument("--resume", action="store_true", help="reuse the saved measurements")
    arguments = parser.parse_args()
    compile_bytecode()
    # Fill the kernel cache, so that no measurement includes compilation.
    knnserve.train()
    knnserve.train(make_classification_table(100, 8), "y", task="regression", space="neural")
    for name in arguments.only:
        sections[name]()


if __name__ == "__main__":
    main()
