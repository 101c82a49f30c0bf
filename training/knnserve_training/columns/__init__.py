"""Assignment of a role to each table column: target, feature, ID, group, time or ignored.

`build_dataset` is imported on first use, so that `evaluate` does not import scikit-learn.
"""

from typing import TYPE_CHECKING

from knnserve_training.columns.roles import ColumnOptions

if TYPE_CHECKING:
    from knnserve_training.columns.dataset_builder import build_dataset

__all__ = ["ColumnOptions", "build_dataset"]


def __getattr__(name: str) -> object:
    if name != "build_dataset":
        raise AttributeError(name)
    from knnserve_training.columns.dataset_builder import build_dataset

    return build_dataset
