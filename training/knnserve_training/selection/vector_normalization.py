"""The choice of whether to L2-normalise vector features, by plain nearest-neighbour error."""

from dataclasses import replace

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.preprocessing import normalize

from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import sample_indices
from knnserve_training.data.wide_columns import VectorColumn

_MAX_ROWS = 2000
_NEIGHBOR_COUNT = 10
#: Normalising discards each vector's length, which is harmless for an embedding but not for a few
#: coordinates or measurements. From this many dimensions it is the default; below, it is not.
_MIN_EMBEDDING_DIMENSIONS = 32
#: The default is overridden if the alternative lowers the error by this many standard errors.
_MIN_STANDARD_ERRORS = 1.0


def select_vector_normalization(rows: TrainingSet, indices: IntArray) -> TrainingSet:
    """Return `rows` with one `is_normalized` for all its vectors, selected on `rows[indices]`."""
    columns = {i: c for i, c in rows.wide_columns.items() if isinstance(c, VectorColumn)}
    if not columns:
        return rows
    sample = rows[indices[sample_indices(len(indices), _MAX_ROWS)]]
    blocks = [np.nan_to_num(c.get_vectors(sample.values[:, i])) for i, c in columns.items()]
    raw_errors = _compute_leave_one_out_errors(blocks, sample)
    gains = raw_errors - _compute_leave_one_out_errors([*map(normalize, blocks)], sample)
    is_normalized = min(block.shape[1] for block in blocks) >= _MIN_EMBEDDING_DIMENSIONS
    if abs(gains.mean()) > _MIN_STANDARD_ERRORS * gains.std() / len(gains) ** 0.5:
        is_normalized = bool(gains.mean() > 0)
    columns = {i: replace(column, is_normalized=is_normalized) for i, column in columns.items()}
    return replace(rows, wide_columns={**rows.wide_columns, **columns})


def _compute_leave_one_out_errors(blocks: list[FloatArray], rows: TrainingSet) -> FloatArray:
    """Return each row's mean disagreement with the targets of its neighbours in other groups."""
    points = np.hstack([block / (np.sqrt(block.var(axis=0).sum()) or 1.0) for block in blocks])
    distances = euclidean_distances(points - points.mean(axis=0), squared=True)
    distances[rows.groups[:, None] == rows.groups] = np.inf
    neighbor_count = min(_NEIGHBOR_COUNT, len(rows) // 2)
    neighbor_indices = np.argpartition(distances, neighbor_count - 1, axis=1)[:, :neighbor_count]
    differences = np.abs(rows.targets[neighbor_indices] - rows.targets[:, None])
    return np.asarray((differences > 0 if rows.class_count else differences).mean(axis=1))
