"""Sparse input of the estimators: a narrow matrix is densified, and a wide one stays sparse."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, issparse
from sklearn.utils import check_array

from knnserve.errors import TooLargeError
from knnserve.inference.state import ModelState
from knnserve.io.options import MAX_CELLS
from knnserve.io.vector_parsing import MAX_DIMENSION_COUNT
from knnserve.schema.vector import VectorFeature
from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import Linear
from knnserve_training.data.extreme_values import mask_extreme_values
from knnserve_training.data.sparse_columns import ProjectedFeature

#: A wider matrix has mostly rare columns, such as words, which standardisation would amplify.
MAX_DENSIFIED_COLUMNS = 500


def is_wide_sparse(X: Any) -> bool:
    """Return whether `X` is a sparse matrix that `fit` must not densify."""
    if not issparse(X) or X.ndim != 2:
        return False
    return bool(X.shape[1] > MAX_DENSIFIED_COLUMNS or X.shape[0] * X.shape[1] > MAX_CELLS)


def densify_matrix(matrix: Any) -> NDArray[Any]:
    """Return a sparse `matrix` as an array, or raise TooLargeError."""
    if np.prod(matrix.shape, dtype=np.float64) > MAX_CELLS:
        raise TooLargeError(
            f"X: expected at most {MAX_CELLS:,} cells in a sparse matrix that must be densified, "
            f"found shape {matrix.shape}. Pass fewer rows or columns."
        )
    return np.asarray(matrix.toarray())


def to_csr_array(X: Any) -> csr_array:
    """Validate `X`, and return a sparse copy in canonical format, with 0 for a missing value."""
    checked = check_array(X, accept_sparse="csr", dtype=np.float64, ensure_all_finite="allow-nan")
    matrix = csr_array(checked, copy=True)
    matrix.sum_duplicates()
    np.nan_to_num(matrix.data, copy=False)
    matrix.eliminate_zeros()
    return matrix


def convert_to_vector_model(state: ModelState, matrix: csr_array) -> ModelState:
    """Return the same model with a dense vector feature, since a model file has no sparse one.

    `matrix` has the reference rows. The learned table becomes the first step of the embedding.
    """
    (projected,), (row_count, column_count) = state.definition.features, matrix.shape
    assert isinstance(projected, ProjectedFeature)
    if column_count > MAX_DIMENSION_COUNT or row_count * column_count > MAX_CELLS:
        raise TooLargeError(
            f"cannot save this estimator: expected a sparse X of at most {MAX_DIMENSION_COUNT:,} "
            f"columns and {MAX_CELLS:,} cells, found shape {matrix.shape}. Fit it on the original "
            "text and categorical columns, limit the encoder with max_features or n_features, or "
            "pickle the Pipeline."
        )
    vectors = np.ascontiguousarray(matrix.toarray())
    feature = VectorFeature(projected.name, dimension_count=column_count)
    weights = np.zeros((column_count, projected.width))
    weights[projected.scaler.column_indices] = projected.scaler.factors[:, None] * projected.table
    return replace(
        state,
        definition=replace(
            state.definition, features=(feature.with_statistics(vectors, mask_extreme_values),)
        ),
        embedding=Embedding((Linear(weights), *state.embedding.steps)),
        reference_values=vectors,
    )
