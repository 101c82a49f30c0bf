"""Training sets for the tests of metric learning."""

import numpy as np

from knnserve_training.data.dataset import TrainingSet


def make_training_set(columns, targets, category_counts, groups=None, class_count=0) -> TrainingSet:
    return TrainingSet(
        values=np.column_stack(columns).astype(float),
        targets=np.asarray(targets, float),
        groups=np.arange(len(targets)) if groups is None else groups,
        category_counts=np.array(category_counts),
        has_missing_category=np.zeros(len(category_counts), bool),
        class_count=class_count,
    )


def make_mixed_training_set(seed, row_count=300) -> TrainingSet:
    """Return a skewed feature with missing values, a count, and two categorical features."""
    rng = np.random.default_rng(seed)
    skewed = np.where(rng.random(row_count) < 0.2, np.nan, rng.lognormal(size=row_count))
    columns = [skewed, rng.poisson(3, row_count), *rng.integers([[4], [150]], size=(2, row_count))]
    return make_training_set(columns, 10.0 * (columns[1] > 3), [0, 0, 4, 150])
