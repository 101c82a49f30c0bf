"""The transforms for features that own many columns, such as vectors.

To embed such a feature beside others, `SelectColumns` passes the other features to the ordinary
steps, `AppendColumns` concatenates the wide feature with their output, and further steps transform
the concatenation.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from knnserve.transforms import wide_kernel
from knnserve.transforms.sklearn_steps import (
    make_column_selector,
    make_range_normalizer,
)
from knnserve.transforms.steps import AppendTransform, Transform, get_common_length
from knnserve.utils.arrays import FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class SelectColumns(Transform):
    """Compute `x[:, column_indices]`."""

    name, opcode = "select", wide_kernel.OP_SELECT_COLUMNS
    column_indices: IntArray  # (output_width,)
    input_width: IntArray  # (1,)

    def get_widths(self) -> tuple[int, int]:
        (input_width,) = map(int, self.input_width)
        if not np.isin(self.column_indices, range(input_width)).all():
            raise ValueError(
                f"expected column_indices in [0, {input_width}), found {self.column_indices}"
            )
        return input_width, get_common_length(self.column_indices)

    def to_sklearn(self) -> Any:
        return make_column_selector(self.column_indices)


@dataclass(frozen=True, eq=False)
class AppendColumns(AppendTransform):
    """Append columns of the embedding's input, which bypass the earlier steps."""

    name, opcode = "append", wide_kernel.OP_APPEND_COLUMNS
    input_width: IntArray  # (1,)

    def get_widths(self) -> tuple[int, int]:
        (input_width,) = map(int, self.input_width)
        return input_width, input_width + get_common_length(self.column_indices)

    def make_sklearn_steps(self) -> list[Any]:
        return []


@dataclass(frozen=True, eq=False)
class Normalize(Transform):
    """Divide each range of columns by its L2 norm, and leave the other columns unchanged.

    Within a range, a missing value counts as 0. A range of zeros stays zero.
    """

    name, opcode = "normalize", wide_kernel.OP_NORMALIZE
    starts: IntArray  # (ranges,); ascending
    stops: IntArray  # (ranges,); exclusive, and at most the next start
    input_width: IntArray  # (1,)

    @property
    def kernel_parameters(self) -> FloatArray:
        return np.concatenate([[len(self.starts)], self.starts, self.stops], dtype=np.float64)

    def get_widths(self) -> tuple[int, int]:
        (width,) = map(int, self.input_width)
        get_common_length(self.starts, self.stops)
        is_valid = (
            np.isin([self.starts, self.stops], range(width + 1)).all()
            and (self.starts < self.stops).all()
            and (self.stops[:-1] <= self.starts[1:]).all()
        )
        if not is_valid:
            raise ValueError(
                f"expected ascending, disjoint, non-empty ranges in [0, {width}], "
                f"found starts {self.starts} and stops {self.stops}"
            )
        return width, width

    def to_sklearn(self) -> Any:
        ranges = list(map(range, map(int, self.starts), map(int, self.stops)))
        return make_range_normalizer(ranges, self.get_widths()[0])
