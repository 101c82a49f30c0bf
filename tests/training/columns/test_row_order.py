"""Tests that column roles are independent of row order, except for row counter detection."""

import numpy as np
import pandas as pd
import pytest

from knnserve.io import read_table
from knnserve_training.columns import ColumnOptions, build_dataset


def make_random_table(rng):
    row_count = int(rng.integers(15, 250))

    def sample_column(*values):
        return rng.choice(values, row_count)

    days = pd.to_datetime(rng.integers(15_000, 20_000, row_count), unit="D")
    columns = {
        "revenue": np.rint(rng.lognormal(5, 2.5, row_count)).astype(int),
        "costs": rng.pareto(0.7, row_count).round(2),
        "education": rng.permutation(row_count) % 21,
        "rank": rng.permutation(row_count) + 1,
        "built": rng.integers(1900, 2020, row_count),
        "depth": np.where(rng.random(row_count) < 0.6, "", rng.normal(size=row_count).round(2)),
        "smoker": sample_column("x", ""),
        "insured": sample_column("Y", "N"),
        "region": sample_column("NA", "EU", "APAC"),
        "doors": sample_column("2", "3", "4", "5more"),
        "zip": sample_column("02134", "60614", "00501"),
        "ward_id": rng.integers(6, size=row_count),
        "patient": rng.integers(row_count // 2, size=row_count),
        "tag": [f"T{n}-x" for n in rng.permutation(row_count)],
        "seen": days.strftime(str(rng.choice(["%d/%m/%Y", "%d%b%Y", "%Y%m%d"]))),
        "comment": [f"it was left on day {n}" if n % 3 else "" for n in range(row_count)],
    }
    selected_names = rng.permutation(list(columns))[:7]
    return pd.DataFrame({name: columns[name] for name in selected_names}).assign(
        y=sample_column("low", "high")
    )


def infer_roles(frame):
    dataset = build_dataset(
        read_table(frame.to_csv(index=False).encode()), ColumnOptions(target="y")
    )
    return len(dataset.targets), dataset.feature_names, dataset.categories, dataset.ignored_columns


@pytest.mark.parametrize("seed", range(25))
def test_sorting_or_shuffling_changes_neither_rows_nor_roles(seed):
    frame = make_random_table(np.random.default_rng(seed))
    expected = infer_roles(frame)
    assert expected[0] == len(frame)
    assert infer_roles(frame.sample(frac=1, random_state=seed)) == expected
    for name in frame:
        for ascending in (True, False):
            assert infer_roles(frame.sort_values(name, ascending=ascending)) == expected, name
