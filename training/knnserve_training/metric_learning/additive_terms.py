"""One-hot and spline terms of the tabular features, for the linear scores of a wide embedding.

The neural embedding's points were fitted to the targets, so a regression on them would trust them
more than they deserve. These terms use no target, and give every category a weight.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import linalg
from scipy.sparse import block_diag, csr_array, hstack

from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import Linear, Lookup, Relu
from knnserve.utils.arrays import Float32Array, FloatArray
from knnserve_training.metric_learning.wide_inputs import NO_LOWER_BOUND

_MAX_KNOT_COUNT = 7
#: The norm of one column's terms, and the limit for all columns together. A text has a norm of 1.
_COLUMN_NORM, _MAX_TOTAL_NORM = 0.5, 1.5


@dataclass(frozen=True)
class AdditiveTerms:
    """Terms that the `Lookup` of a neural embedding can evaluate, in further output columns."""

    embedding: Embedding
    #: The terms of the training rows, of shape (rows, terms).
    matrix: csr_array
    #: The terms at each category and knot of the `Lookup`, of shape (table rows, terms).
    table_terms: csr_array

    @classmethod
    def from_embedding(cls, embedding: Embedding, values: FloatArray) -> Self:
        """Return the terms of the rows `values`, to which the neural `embedding` was fitted."""
        lookup = embedding.steps[-3]
        assert isinstance(lookup, Lookup)
        columns = Embedding(embedding.steps[:-3]).transform(values).T
        knots_by_column = np.split(lookup.knots, np.cumsum(lookup.knot_counts)[:-1])
        norm = np.float32(min(_COLUMN_NORM, _MAX_TOTAL_NORM / len(columns) ** 0.5))
        row_blocks, table_blocks = [], []
        for column, count, knots in zip(
            columns, lookup.category_counts, knots_by_column, strict=True
        ):
            if count:
                row_blocks.append(norm * _encode_one_hot(column, count))
                table_blocks.append(norm * _encode_one_hot(np.arange(count, dtype=float), count))
            else:
                row_blocks.append(norm * _encode_splines(column, knots))
                table_blocks.append(norm * _encode_splines(knots, knots))
        return cls(embedding, csr_array(hstack(row_blocks)), csr_array(block_diag(table_blocks)))

    def append_scores(self, weights: Float32Array) -> Embedding:
        """Return the embedding with the terms times `weights` (terms, scores) after its points."""
        *earlier_steps, lookup, relu, linear = self.embedding.steps
        assert isinstance(lookup, Lookup) and isinstance(relu, Relu) and isinstance(linear, Linear)
        score_count = weights.shape[1]
        return Embedding(
            (
                *earlier_steps,
                replace(lookup, table=np.hstack([lookup.table, self.table_terms @ weights])),
                Relu(np.append(relu.lower_bounds, np.full(score_count, NO_LOWER_BOUND))),
                Linear(linalg.block_diag(linear.matrix, np.eye(score_count))),
            )
        )


def _encode_one_hot(codes: FloatArray, category_count: int) -> csr_array:
    """Return (rows, categories), with a row of zeros for an unknown category."""
    row_indices = np.flatnonzero(codes >= 0)
    coordinates = row_indices, codes[row_indices].astype(np.int64)
    ones = np.ones(len(row_indices), np.float32)
    return csr_array((ones, coordinates), (len(codes), category_count))


def _encode_splines(values: FloatArray, knots: FloatArray) -> csr_array:
    """Return the linear B-splines of `values`, on a few of the inner `knots`."""
    indices = np.unique(np.linspace(1, len(knots) - 2, _MAX_KNOT_COUNT).round().astype(np.int64))
    splines = [np.interp(values, knots[indices], heights) for heights in np.eye(len(indices))]
    return csr_array(np.column_stack(splines), dtype=np.float32)
