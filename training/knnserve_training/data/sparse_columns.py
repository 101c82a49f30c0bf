"""A sparse matrix as one wide feature, which is learned like the n-grams of a text."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from knnserve.errors import TooLargeError
from knnserve.schema.feature import Feature
from knnserve.schema.vector import VectorFeature
from knnserve.utils.arrays import Float32Array, FloatArray, IntArray
from knnserve_training.data.wide_columns import WideColumn

#: Each fold learns about 130 numbers for every column that has a nonzero value.
MAX_USED_COLUMNS = 250_000


@dataclass(frozen=True, eq=False)
class ColumnScaler:
    """Selects the columns of a sparse matrix that training saw, and rescales them."""

    #: Shape (used columns,), ascending.
    column_indices: IntArray
    factors: FloatArray

    @classmethod
    def from_matrix(cls, matrix: csr_array) -> Self:
        """Scale the columns to an RMS of at most 1, which leaves TF-IDF and one-hot unchanged."""
        column_indices, inverse = np.unique(matrix.indices, return_inverse=True)
        if not len(column_indices):
            raise ValueError(f"X: expected a nonzero value, found none in shape {matrix.shape}.")
        if len(column_indices) > MAX_USED_COLUMNS:
            raise TooLargeError(
                f"X: expected at most {MAX_USED_COLUMNS:,} sparse columns with a nonzero value, "
                f"found {len(column_indices):,}. Limit the encoder with min_df, max_features or "
                "min_frequency, or pass the original text and categorical columns."
            )
        mean_squares = np.bincount(inverse, matrix.data**2) / matrix.shape[0]
        return cls(column_indices, np.maximum(mean_squares, 1) ** -0.5)

    def transform(self, matrix: csr_array) -> csr_array:
        # SciPy's column indexing allocates an array as long as a row, which hashing makes huge.
        indices = np.searchsorted(self.column_indices[:-1], matrix.indices)
        is_used = self.column_indices[indices] == matrix.indices
        scaled = csr_array(
            (matrix.data * self.factors[indices] * is_used, indices, matrix.indptr.copy()),
            shape=(matrix.shape[0], len(self.factors)),
        )
        scaled.eliminate_zeros()
        return scaled


@dataclass(frozen=True, kw_only=True, eq=False)
class ProjectedFeature(VectorFeature):
    """A sparse row times a learned table. A model file has a vector and a linear step instead."""

    scaler: ColumnScaler
    #: Shape (used columns, dimension_count).
    table: Float32Array

    def project_rows(self, matrix: csr_array) -> FloatArray:
        """Return the feature's values, of shape (rows, dimension_count)."""
        return np.asarray(self.scaler.transform(matrix).astype(np.float32) @ self.table, np.float64)


@dataclass(frozen=True, eq=False)
class SparseColumn(WideColumn):
    """The rows of a sparse matrix. A code is the index of the first row that is equal."""

    matrix: csr_array
    scaler: ColumnScaler

    @classmethod
    def from_matrix(cls, name: str, matrix: csr_array) -> tuple[Self, FloatArray]:
        """Return the dictionary of `matrix`, which must be canonical, and each row's code."""
        scaler, first_indices = ColumnScaler.from_matrix(matrix), dict[bytes, int]()
        keys = (
            matrix.indices[start:stop].tobytes() + matrix.data[start:stop].tobytes()
            for start, stop in pairwise(matrix.indptr.tolist())
        )
        codes = [first_indices.setdefault(key, index) for index, key in enumerate(keys)]
        return cls(name, matrix, scaler), np.array(codes, np.float64)

    def get_rows(self, codes: FloatArray) -> csr_array:
        return self.matrix[codes.astype(np.int64)]

    def expand_codes(self, codes: FloatArray, feature: Feature) -> FloatArray:
        assert isinstance(feature, ProjectedFeature)
        return feature.project_rows(self.get_rows(codes))
