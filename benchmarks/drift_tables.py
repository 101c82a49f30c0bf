"""The tables of the drift benchmark, each with a trained model and a pool of unseen rows."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

import knnserve
from benchmarks import datasets, text_datasets
from benchmarks.datasets import DatasetSpec
from benchmarks.environments import REPOSITORY_ROOT
from knnserve.drift.reference import DriftReference
from knnserve.drift.report import build_report
from knnserve.drift.report_types import DriftReport
from knnserve.io import convert_frame_to_table

CACHE_DIRECTORY = REPOSITORY_ROOT / "build" / "drift"
#: The thresholds were chosen on these tables. A name such as "magic:150" sets the training rows.
DEVELOPMENT_TABLES = [
    *("mlc_churn", "credit_data", "hpc_data", "lending_club", "spambase", "magic", "magic:150"),
    *("Fertility", "ames", "diamonds", "banking77"),
]
HOLDOUT_TABLES = [
    *("wa_churn", "Caravan", "nassCDS", "HealthInsurance", "letter", "satimage", "penbased:150"),
    *("military", "gss_wages", "flights", "hwu64", "stackoverflow_titles"),
]
_LARGE_DATASETS = [
    DatasetSpec("AER/Fertility", "morekids"),
    DatasetSpec("openintro/military", "gender"),
    DatasetSpec(
        "nycflights13/flights",
        "arr_delay",
        "regression",
        "year time_hour tailnum flight arr_time dep_time",
    ),
]
_MAX_TRAIN_ROWS, _MAX_POOL_ROWS = 2000, 150_000


@dataclass(frozen=True)
class DriftTable:
    name: str
    model: knnserve.Model
    #: The encoded rows that training did not see, their targets and the model's predictions.
    values: np.ndarray
    y_true: np.ndarray
    summary: np.ndarray

    @cached_property
    def reference(self) -> DriftReference:
        return DriftReference.from_model(self.model)

    def report_batch(self, values: np.ndarray, summary: np.ndarray | None = None) -> DriftReport:
        """Return the report for `values`, which are predicted unless `summary` is given."""
        if summary is None:
            summary = self.model.predict_batch(values).summary
        counts = self.reference.create_counts()
        self.reference.count_batch(counts, values, summary)
        return build_report(self.reference, counts)

    def report_rows(self, row_indices: np.ndarray) -> DriftReport:
        return self.report_batch(self.values[row_indices], self.summary[row_indices])


def _load_frame(name: str, data_directory: Path) -> tuple[pd.DataFrame, str]:
    """Return the shuffled rows, with the target in "y", and the task."""
    if text_dataset := text_datasets.DATASETS_BY_NAME.get(name):
        frame = pd.concat(text_dataset.load_split(data_directory), ignore_index=True)
        frame = frame.rename(columns={text_dataset.target: "y"})
        return frame.sample(frac=1, random_state=0), text_dataset.task
    specs = datasets.DEVELOPMENT_DATASETS + datasets.HOLDOUT_DATASETS + _LARGE_DATASETS
    spec = next(spec for spec in specs if spec.name == name)
    return spec.load(_MAX_TRAIN_ROWS + _MAX_POOL_ROWS), spec.task


def load_table(name: str, data_directory: Path) -> DriftTable:
    """Return a table, for which a model is trained with the quick search unless it is cached."""
    path = CACHE_DIRECTORY / name.replace(":", "_") / "model.joblib"
    pool_path = path.with_name("pool.npz")
    if not pool_path.exists():
        source_name, _, size = name.partition(":")
        frame, task = _load_frame(source_name, data_directory)
        train_count = int(size or min(_MAX_TRAIN_ROWS, len(frame) // 3))
        path.parent.mkdir(parents=True, exist_ok=True)
        knnserve.train(frame[:train_count], "y", task=task, search="quick").save(path)
        model, pool = knnserve.load(path).tolerating("all"), frame[train_count:]
        values = _encode_frame(model, pool)
        y_true = pd.Index(model.classes).get_indexer(pool["y"]) if model.classes else pool["y"]
        summary = model.predict_batch(values).summary
        np.savez(pool_path, values=values, y_true=np.array(y_true, float), summary=summary)
    return DriftTable(name, knnserve.load(path), **np.load(pool_path))


def _encode_frame(model: knnserve.Model, frame: pd.DataFrame) -> np.ndarray:
    columns = {column.name: column for column in convert_frame_to_table(frame, "pool").columns}
    return np.column_stack(
        [
            feature.encode_table_column(columns[feature.name], model.schema.sentinels)[0]
            for feature in model.schema.features
        ]
    )
