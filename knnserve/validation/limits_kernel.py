"""A kernel that checks encoded values against their limits."""

from knnserve.jit import compile_kernel
from knnserve.utils.arrays import FloatArray


@compile_kernel
def is_within_limits(values: FloatArray, limits: FloatArray) -> bool:
    """Return whether all `values` are non-missing and within `limits`, of shape (2, columns).

    This is faster than the equivalent NumPy expression.
    """
    valid_count = 0
    for sample_index in range(len(values)):
        for column in range(values.shape[1]):
            value = values[sample_index, column]
            valid_count += (value >= limits[0, column]) & (value <= limits[1, column])
    return valid_count == values.size
