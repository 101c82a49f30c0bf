"""Nearest-neighbour search and voting among the reference rows that match a filter."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knnserve.filtering.filters import NeighborFilter
from knnserve.inference.predictor import Predictor
from knnserve.inference.subset_cache import MISSING_KEY, RangeCondition
from knnserve.utils.arrays import FloatArray, IntArray, concatenate_chunks
from knnserve.utils.parallel import map_chunks


class FilteredNeighbors(NamedTuple):
    """A filtered search's result, padded with index -1, infinite distance and weight 0."""

    #: Shape (samples, neighbor_count): indices of reference rows, nearest first.
    neighbors: IntArray
    distances: FloatArray
    weights: FloatArray
    #: Shape (samples,): a class index or a regression value. NaN if no row matches.
    predictions: FloatArray
    #: Shape (samples, classes): the fraction of the vote, and the number of rows that vote.
    probabilities: FloatArray
    vote_counts: IntArray

    @classmethod
    def create_empty(
        cls, sample_count: int, neighbor_count: int, class_count: int = 0
    ) -> "FilteredNeighbors":
        """Create a result in which no row matches any sample."""
        shape = sample_count, neighbor_count
        return cls(
            np.full(shape, -1),
            np.full(shape, np.inf),
            np.zeros(shape),
            np.full(sample_count, np.nan),
            np.zeros((sample_count, class_count)),
            np.zeros((sample_count, class_count), np.int64),
        )


def find_filtered_neighbors(
    model: Predictor,
    values: FloatArray,
    neighbor_filter: NeighborFilter,
    *,
    neighbor_count: int,
    filter_values: FloatArray | None = None,
    with_vote: bool = True,
) -> FilteredNeighbors:
    """Return each sample's `neighbor_count` nearest rows among those that match the filter.

    `filter_values`, shape (samples, columns), holds the samples' encoded values in
    `neighbor_filter.non_feature_columns`, and is required if there are any. The vote needs a second
    search; without `with_vote`, the weights are 0 and the predictions are NaN.
    """
    if neighbor_filter.non_feature_columns and filter_values is None:
        raise ValueError("expected filter_values for the non-feature columns in same, found None")
    radii = model.compute_vote_radii(values) if with_vote else None
    if not neighbor_filter.same:
        return _search_and_vote(model, values, neighbor_filter.where, neighbor_count, radii)
    non_feature_values = iter(() if filter_values is None else filter_values.T)
    key_columns = [
        column.to_keys(
            next(non_feature_values)
            if column.column_index is None
            else values[:, column.column_index]
        )
        for column in neighbor_filter.same
    ]
    keys = np.reshape(key_columns, (len(key_columns), len(values))).T
    # Samples with equal values in the `same` columns have the same conditions and one search.
    groups = []
    for key, sample_indices in group_indices_by_key(np.where(np.isnan(keys), MISSING_KEY, keys)):
        equality_conditions = (
            RangeCondition(column.sorted_index, value, value)
            for column, value in zip(neighbor_filter.same, key, strict=True)
        )
        groups.append((sample_indices, (*equality_conditions, *neighbor_filter.where)))
    return search_sample_groups(model, values, groups, neighbor_count, radii)


def search_sample_groups(
    model: Predictor,
    values: FloatArray,
    groups: Iterable[tuple[IntArray, tuple[RangeCondition, ...]]],
    neighbor_count: int,
    radii: FloatArray | None = None,
) -> FilteredNeighbors:
    """Search for each group of samples among the rows that match the group's conditions.

    A group is a pair of sample indices and conditions. The vote is skipped if `radii` is None.
    """
    class_count = 0 if radii is None else len(model.classes)
    result = FilteredNeighbors.create_empty(len(values), neighbor_count, class_count)
    for sample_indices, conditions in groups:
        group_radii = None if radii is None else radii[sample_indices]
        group_result = _search_and_vote(
            model, values[sample_indices], conditions, neighbor_count, group_radii
        )
        for array, group_array in zip(result, group_result, strict=True):
            array[sample_indices] = group_array
    return result


def search_matching_rows(
    model: Predictor,
    values: FloatArray,
    conditions: tuple[RangeCondition, ...],
    neighbor_count: int,
) -> Sequence[NDArray[Any]]:
    """Return neighbour indices and distances among the rows that match `conditions`.

    The first two items of the result are those arrays. No filtered prediction is computed.
    """
    subset = model.find_subset(conditions, len(values))
    if isinstance(subset, np.ndarray):
        return model.search_rows(subset, values, neighbor_count)
    result = model.predict_batch(values, neighbor_count=neighbor_count, subset=subset)
    return result.neighbors, result.distances


def _search_and_vote(
    model: Predictor,
    values: FloatArray,
    conditions: tuple[RangeCondition, ...],
    neighbor_count: int,
    radii: FloatArray | None,
) -> FilteredNeighbors:
    if radii is None:
        row_indices, distances, *_ = search_matching_rows(model, values, conditions, neighbor_count)
        result = FilteredNeighbors.create_empty(*row_indices.shape)
        return result._replace(neighbors=row_indices, distances=distances)
    subset = model.find_subset(conditions, len(values))
    if isinstance(subset, np.ndarray) and not len(subset):
        return FilteredNeighbors.create_empty(len(values), neighbor_count, len(model.classes))
    elements_per_row = (
        model.state.embedding.output_width
        + 2 * len(model.classes)
        + 3 * max(neighbor_count, model.k)
    )
    chunks = map_chunks(
        lambda chunk: model.compute_filtered_vote(
            values[chunk], radii[chunk], subset, neighbor_count
        ),
        len(values),
        # `search_subset` is already parallel, so a cost of 0 keeps its chunks on this thread.
        cost_per_row=0 if isinstance(subset, np.ndarray) else model.cost_per_sample,
        elements_per_row=elements_per_row,
    )
    return FilteredNeighbors._make(concatenate_chunks(chunks))


def group_indices_by_key(keys: FloatArray) -> Iterator[tuple[list[float], IntArray]]:
    """Return an iterator over each distinct row of `keys` and the indices at which it occurs."""
    if not keys.size or len(keys) == 1:
        return zip(keys[:1].tolist(), [np.arange(len(keys))], strict=False)
    sort_order = np.lexsort(keys.T)
    group_starts = np.flatnonzero((keys[sort_order[1:]] != keys[sort_order[:-1]]).any(axis=1)) + 1
    return zip(
        keys[sort_order[np.append(0, group_starts)]].tolist(),
        np.split(sort_order, group_starts),
        strict=True,
    )
