"""`Embedding`: the sequence of transforms that maps encoded values to points."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from knnserve.transforms.kernel import TransformProgram, run_transform_program
from knnserve.transforms.steps import AppendTransform, Transform
from knnserve.utils.arrays import FloatArray, concatenate_chunks, ensure_c_contiguous
from knnserve.utils.parallel import map_chunks

#: Below this cost per row, concatenating chunks takes as long as transforming them.
_MIN_PARALLEL_COST_PER_ROW = 2000


@dataclass(frozen=True, eq=False)
class Embedding:
    """A sequence of transforms.

    The kernel has no bounds checks, so the constructor raises ValueError for inconsistent `steps`.
    """

    steps: tuple[Transform, ...]

    def __post_init__(self) -> None:
        widths = [step.get_widths() for step in self.steps]
        if not widths or min(map(min, widths)) < 1:
            raise ValueError(f"expected at least one step and positive widths, found {widths}")
        for (_, output_width), (input_width, _) in pairwise(widths):
            if input_width != output_width:
                raise ValueError(
                    f"expected an input width of {output_width}, the previous step's output width, "
                    f"found {input_width}"
                )
        for step in self.steps:
            if (
                isinstance(step, AppendTransform)
                and not np.isin(step.column_indices, range(self.input_width)).all()
            ):
                raise ValueError(
                    f"expected column_indices in [0, {self.input_width}), "
                    f"found {step.column_indices}"
                )

    def append_steps(self, *steps: Transform) -> "Embedding":
        """Return a new embedding that applies `steps` after the current ones."""
        return Embedding((*self.steps, *steps))

    @cached_property
    def input_width(self) -> int:
        return self.steps[0].get_widths()[0]

    @property
    def output_width(self) -> int:
        return self.steps[-1].get_widths()[1]

    @cached_property
    def cost_per_row(self) -> int:
        """The worst-case number of multiply-adds to transform one row."""
        return len(self.program.parameters)

    @cached_property
    def program(self) -> TransformProgram:
        """The steps in the form that `run_transform_program` interprets."""
        parameters = [step.kernel_parameters for step in self.steps]
        offsets = np.cumsum([0, *map(len, parameters)])
        instructions = [
            (step.opcode, *step.get_widths(), offset)
            for step, offset in zip(self.steps, offsets, strict=False)
        ]
        return TransformProgram(np.array(instructions, np.int64), np.concatenate(parameters))

    def transform(self, values: FloatArray) -> FloatArray:
        """Map `values` of shape (rows, input_width) to points of shape (rows, output_width)."""
        values = ensure_c_contiguous(values, np.float64)
        program = self.program
        if values.shape[1:] != (self.input_width,):
            raise ValueError(f"expected {self.input_width} columns, found shape {values.shape}")
        if self.cost_per_row < _MIN_PARALLEL_COST_PER_ROW:
            return run_transform_program(*program, values)
        chunks = map_chunks(
            lambda row_slice: [run_transform_program(*program, values[row_slice])],
            len(values),
            cost_per_row=self.cost_per_row,
            elements_per_row=1,
        )
        return concatenate_chunks(chunks)[0]
