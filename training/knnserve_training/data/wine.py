"""The built-in example: the UCI Wine data of Forina and Aeberhard, loaded from scikit-learn."""

import numpy as np
from sklearn.datasets import load_wine

from knnserve_training.data.dataset import Dataset


def load_wine_dataset() -> Dataset:
    """Return the Wine classification dataset: 178 rows, 13 features and 3 classes."""
    data = load_wine()
    return Dataset(
        name="wine",
        target_name="target",
        task="classification",
        task_reason="the target names one of three cultivars",
        feature_names=list(data.feature_names),
        categories={},
        values=np.ascontiguousarray(data.data, dtype=np.float64),
        targets=data.target.astype(np.float64),
        row_numbers=np.arange(len(data.target)),
        classes=list(range(len(data.target_names))),
        labels=data.target_names.tolist(),
        is_public=True,
    )
