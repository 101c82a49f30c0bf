"""The decimal that a float32 stands for: 0.1 instead of its exact value, 0.10000000149011612.

A measurement keeps its exact value. Anything that is compared for equality, such as a category, a
label, an ID or a filter value, is read as the decimal, so that it is equal in every format.
An integer is always exact.
"""

from math import frexp, isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnserve.utils.arrays import FloatArray

#: A float32 with at most this many significant digits, such as 1234567.125, may be meant exactly.
MAX_INTENDED_DIGITS = 10


def widen_floats(numbers: NDArray[Any]) -> NDArray[Any]:
    """Convert a float32 or float16 array to its decimals. Any other array is returned as it is."""
    if numbers.dtype.kind != "f" or numbers.itemsize >= 8:
        return numbers
    widened, is_fractional = numbers.astype(np.float64), numbers != np.trunc(numbers)
    widened[is_fractional] = numbers[is_fractional].astype(str).astype(np.float64)
    return widened


def widen_float(value: Any) -> Any:
    """Apply `widen_floats` to a NumPy float. Any other value is returned as it is."""
    return widen_floats(np.array([value])).item() if isinstance(value, np.floating) else value


def find_float32_twin(number: float) -> float | None:
    """Return the decimal of a float32's exact value, or the reverse. Otherwise return None."""
    if not isfinite(number) or number % 1 == 0:
        return None
    exact = float(np.float32(number))
    decimal = widen_float(np.float32(number))
    return {exact: decimal, decimal: exact}.get(number) if exact != decimal else None


def has_float32_precision(number: float) -> bool:
    """Return whether the significand of `number` fits in the 24 bits of a float32's."""
    return (frexp(number)[0] * 2**24).is_integer()


def restore_decimals(numbers: FloatArray) -> FloatArray:
    """Replace the values that were evidently converted from float32 by their decimals.

    Unlike `widen_floats`, this formats no strings, so it is fast enough for any column.
    """
    with np.errstate(over="ignore"):
        is_candidate = (numbers.astype(np.float32) == numbers) & (numbers != np.trunc(numbers))
    if not is_candidate.any():
        return numbers
    exact = numbers[is_candidate]
    scale = 10.0 ** (-1 - np.floor(np.log10(np.abs(exact))))

    def round_to_digits(digit_count: int) -> FloatArray:
        factor = np.rint(scale * 10.0**digit_count)
        return np.asarray(np.rint(exact * factor) / np.maximum(factor, 1))

    decimals, is_long = exact, round_to_digits(MAX_INTENDED_DIGITS) != exact
    # Nine digits identify every float32, and a decimal of fewer than six is also one of six.
    for rounded in map(round_to_digits, (9, 8, 7, 6)):
        decimals = np.where(is_long & (rounded.astype(np.float32) == exact), rounded, decimals)
    restored = numbers.copy()
    restored[is_candidate] = decimals
    return restored
