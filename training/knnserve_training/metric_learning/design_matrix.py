"""A design matrix with sparse and dense columns, which the wide linear models share."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from knnserve.utils.arrays import Float32Array, IntArray

_MIN_RADIUS = 1e-3


@dataclass(frozen=True)
class DesignMatrix:
    """The matrix `[sparse | dense]`. Indexing selects rows, and copies them."""

    sparse: csr_array
    dense: Float32Array

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, row_indices: IntArray) -> "DesignMatrix":
        return DesignMatrix(self.sparse[row_indices], self.dense[row_indices])

    @property
    def sparse_width(self) -> int:
        return int(self.sparse.shape[1])

    @property
    def width(self) -> int:
        return self.sparse_width + int(self.dense.shape[1])

    def __matmul__(self, weights: Float32Array) -> Float32Array:
        split_index = self.sparse_width
        return np.asarray(self.sparse @ weights[:split_index] + self.dense @ weights[split_index:])

    def multiply_transposed(self, values: Float32Array) -> Float32Array:
        """Return the transpose of this matrix times `values`, which has shape (rows, outputs)."""
        return np.vstack([self.sparse.T @ values, self.dense.T @ values])


def compute_radius(points: Float32Array) -> float:
    """Return the RMS distance of `points` from their mean, with a positive lower bound."""
    return max(float(points.var(axis=0).sum()) ** 0.5, _MIN_RADIUS)
