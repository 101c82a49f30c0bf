"""The conformal test that turns the rank of an outlier score into the outlier flag.

The prediction kernel compiles `is_outlier_rank`, so an edit to this module recompiles it. This
module does not import Numba, because the client imports it.
"""

from typing import Any

import numpy as np

from knnserve.utils.arrays import BoolArray, FloatArray


def is_outlier_rank(rank: Any, score_count: int, outlier_rate: float) -> Any:
    """Return whether a score's conformal p-value is at most `outlier_rate`.

    `rank`, a number or an array, counts those of the `score_count` calibration scores below it.
    """
    return (1 + score_count - rank) / (score_count + 1) <= outlier_rate


def flag_outliers(novelty: FloatArray, score_count: int, outlier_rate: float) -> BoolArray:
    """Return `is_outlier_rank` for each `novelty`, which is a rank divided by `score_count`."""
    return np.asarray(is_outlier_rank(np.rint(novelty * score_count), score_count, outlier_rate))
