"""The prediction kernel, and the other kernels that operate on encoded samples.

Embedding, search and vote are fused into one kernel, because each call from Python costs about a
microsecond.
"""

from typing import NamedTuple

import numpy as np
from numba import types
from numba.experimental import structref

from knnserve.inference.novelty import is_outlier_rank
from knnserve.inference.residuals import ResidualModel, apply_residual_scores
from knnserve.inference.voting import VoteParameters, compute_vote
from knnserve.jit import compile_inline, compile_kernel
from knnserve.jit.structs import StructProxy
from knnserve.search.candidates import DETAIL_SORTED
from knnserve.search.row_filter import RankArray, RowFilter
from knnserve.search.ties import TieKeyArray
from knnserve.search.traversal import find_nearest_neighbors
from knnserve.search.tree import SearchTree
from knnserve.search.unindexed import UnindexedRows, insert_unindexed_rows
from knnserve.transforms.kernel import TransformProgram, run_transform_program
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray, UInt8Array

#: A sample is an outlier if the conformal p-value of its outlier score is at most this.
OUTLIER_RATE = 0.01

# The values of a feature flag. An unflagged feature has 0.
EXTRAPOLATED_FLAG = 1
IMPUTED_FLAG = 2
UNKNOWN_FLAG = 3

# The columns of the summary array. It ends with one probability column for each class.
PREDICTION_COLUMN = 0
NOVELTY_COLUMN = 1
OUTLIER_COLUMN = 2
FLAGGED_COLUMN = 3
FIRST_PROBABILITY_COLUMN = 4


class KernelParameters(NamedTuple):
    """The parameters of a model that `run_prediction_kernel` reads."""

    #: Shape (2, features): the minimum and maximum of each feature.
    observed_ranges: FloatArray
    #: Shape (features,): EXTRAPOLATED_FLAG or UNKNOWN_FLAG, for a value outside its range.
    out_of_range_flags: UInt8Array
    embedding_program: TransformProgram
    tree: SearchTree
    reference_values: FloatArray
    targets: FloatArray
    residual_model: ResidualModel
    #: The outlier scores of the reference rows, ascending.
    outlier_scores: FloatArray
    vote_parameters: VoteParameters


@structref.register
class _KernelStateType(types.StructRef):  # type: ignore[misc]
    """The Numba type of `KernelState`."""


class KernelState(StructProxy):
    """A handle to kernel arguments in native memory, which avoids unboxing them at every call."""

    parameters: KernelParameters
    row_filter: RowFilter
    radii: FloatArray  # See `compute_vote`.
    unindexed: UnindexedRows
    reference_values: FloatArray  # Of the indexed and the unindexed rows.


structref.define_proxy(
    KernelState,
    _KernelStateType,
    ["parameters", "row_filter", "radii", "unindexed", "reference_values"],
)


@compile_kernel
def create_kernel_state(parameters: KernelParameters, row_filter: RowFilter) -> KernelState:
    """Return a state with empty `radii` and no unindexed rows."""
    tree, empty = parameters.tree, parameters.targets[:0]
    unindexed = UnindexedRows(
        len(tree.row_indices), tree.points[:0], tree.row_indices[:0], tree.tie_keys, empty
    )
    return KernelState(parameters, row_filter, empty, unindexed, parameters.reference_values)


@compile_kernel
def attach_row_filter(state: KernelState, ranks: RankArray, start: int, stop: int) -> KernelState:
    """Return a copy of `state` with the filter `RowFilter(ranks, start, stop)`."""
    previous = state.row_filter
    row_filter = RowFilter(ranks, start, stop, previous.deletion_revisions, previous.revision)
    return KernelState(
        state.parameters, row_filter, state.radii, state.unindexed, state.reference_values
    )


@compile_kernel
def attach_row_changes(
    state: KernelState,
    deletion_revisions: IntArray,
    revision: int,
    points: FloatArray,
    point_indices: IntArray,
    tie_keys: TieKeyArray,
    targets: FloatArray,
    reference_values: FloatArray,
) -> KernelState:
    """Return a copy of `state` with the deletions of a `RowFilter` and with `UnindexedRows`.

    The fields are separate arguments, because Numba is slow to unbox a named tuple.
    """
    previous = state.row_filter
    return KernelState(
        state.parameters,
        RowFilter(previous.ranks, previous.start, previous.stop, deletion_revisions, revision),
        state.radii,
        UnindexedRows(len(targets) - len(points), points, point_indices, tie_keys, targets),
        reference_values,
    )


@compile_kernel
def attach_radii(state: KernelState, radii: FloatArray) -> KernelState:
    """Return a copy of `state` that is valid only for the samples to which `radii` belong."""
    return KernelState(
        state.parameters, state.row_filter, radii, state.unindexed, state.reference_values
    )


_is_outlier_rank = compile_inline(is_outlier_rank)


@compile_inline
def _bisect_left(sorted_values: FloatArray, value: float) -> int:
    """Return the number of `sorted_values` that are less than `value`."""
    low, high = 0, len(sorted_values)
    while low < high:
        middle = (low + high) >> 1
        is_less = sorted_values[middle] < value
        low, high = (middle + 1, high) if is_less else (low, middle)
    return low


@compile_inline
def _is_same_sample(first: FloatArray, second: FloatArray) -> bool:
    """Return whether two samples are equal, where NaN equals NaN."""
    for column in range(len(first)):
        if first[column] != second[column] and not (
            np.isnan(first[column]) and np.isnan(second[column])
        ):
            return False
    return True


@compile_inline
def _cap_duplicate_scores(
    values: FloatArray,
    reference_values: FloatArray,
    neighbor_indices: IntArray,
    distances: FloatArray,
    max_score: float,
    outlier_scores: FloatArray,
) -> None:
    """Lower the outlier score of each sample that equals its nearest row to `max_score`."""
    for row in range(len(values)):
        if distances[row, 0] == 0 and _is_same_sample(
            values[row], reference_values[neighbor_indices[row, 0]]
        ):
            outlier_scores[row] = min(outlier_scores[row], max_score)


@compile_kernel
def run_prediction_kernel(
    state: KernelState, values: FloatArray, neighbor_count: int, detail_level: int
) -> tuple[FloatArray, UInt8Array, tuple[IntArray, FloatArray, FloatArray] | None]:
    """Return the summary array, the flags of `values`, and optionally the neighbours.

    The neighbours are row indices, distances and weights, each of shape
    (samples, max(neighbor_count, k)). They are None if `neighbor_count` is 0, because returning an
    array to Python costs as much as a small search. The novelty and the outlier flag are valid
    only if `detail_level` is `DETAIL_SORTED`.
    """
    parameters = state.parameters
    class_count = parameters.vote_parameters.class_count
    has_row_changes = len(state.unindexed.targets) > 0
    points = run_transform_program(
        parameters.embedding_program.instructions, parameters.embedding_program.parameters, values
    )
    neighbor_indices, distances, tie_accumulators = find_nearest_neighbors(
        parameters.tree,
        points,
        max(neighbor_count, parameters.vote_parameters.k),
        parameters.tree.row_indices[:0],
        state.row_filter,
        # The order of a sum affects its rounding, so it must not depend on the tree's shape.
        DETAIL_SORTED if has_row_changes else detail_level,
    )
    if has_row_changes:
        insert_unindexed_rows(
            state.unindexed, class_count, points, neighbor_indices, distances, tie_accumulators
        )
    predictions, probabilities, weights, outlier_scores = compute_vote(
        neighbor_indices,
        distances,
        tie_accumulators,
        state.radii,
        state.unindexed.targets if has_row_changes else parameters.targets,
        parameters.vote_parameters,
    )
    score_count = len(parameters.outlier_scores)
    if detail_level == DETAIL_SORTED and len(parameters.residual_model.column_indices):
        reference_values, k = state.reference_values, parameters.vote_parameters.k
        apply_residual_scores(
            parameters.residual_model, values, reference_values, neighbor_indices, k, outlier_scores
        )
        median_score = parameters.outlier_scores[score_count // 2]
        _cap_duplicate_scores(
            values, reference_values, neighbor_indices, distances, median_score, outlier_scores
        )
    summary = np.empty((len(values), FIRST_PROBABILITY_COLUMN + class_count))
    flags = np.empty(values.shape, np.uint8)
    for row in range(len(values)):
        outlier_rank = _bisect_left(parameters.outlier_scores, outlier_scores[row])
        combined_flags = 0
        for column in range(values.shape[1]):
            value = values[row, column]
            is_below = value < parameters.observed_ranges[0, column]
            is_above = value > parameters.observed_ranges[1, column]
            # Multiplying by booleans avoids branches. At most one term is nonzero.
            range_flag = parameters.out_of_range_flags[column] * (is_below | is_above)
            flag = range_flag + IMPUTED_FLAG * (value != value)
            flags[row, column] = flag
            combined_flags |= flag
        summary[row, PREDICTION_COLUMN] = predictions[row]
        summary[row, NOVELTY_COLUMN] = outlier_rank / score_count
        summary[row, OUTLIER_COLUMN] = _is_outlier_rank(outlier_rank, score_count, OUTLIER_RATE)
        summary[row, FLAGGED_COLUMN] = combined_flags
        for class_index in range(class_count):
            summary[row, FIRST_PROBABILITY_COLUMN + class_index] = probabilities[row, class_index]
    return summary, flags, (neighbor_indices, distances, weights) if neighbor_count else None


@compile_kernel
def fill_coalition_samples(
    sample: FloatArray,
    baselines: FloatArray,
    column_offsets: IntArray,
    player_features: IntArray,
    coalitions: BoolArray,
    start: int,
    output: FloatArray,
) -> None:
    """Fill `output` with the coalition samples from which Shapley values are computed.

    Each row of `baselines` defines a game, and the same row of `player_features` has its players'
    feature indices. A coalition sample takes its members' columns from `sample` and all others
    from the baseline. `column_offsets` delimits the columns of each feature. The samples are
    ordered by game and then by row of `coalitions`, and `output` begins with index `start`.
    """
    game, coalition = start // len(coalitions), start % len(coalitions)
    for row in range(len(output)):
        for column in range(len(sample)):
            output[row, column] = baselines[game, column]
        for player in range(player_features.shape[1]):
            is_member = coalitions[coalition, player]
            # Unsigned indices avoid Numba's check for negative indexing.
            feature_index = np.uint64(player_features[game, player])
            index = np.uint64(column_offsets[feature_index])
            stop = np.uint64(column_offsets[feature_index + np.uint64(1)])
            while index < stop:
                sample_value, baseline_value = sample[index], baselines[game, index]
                output[row, index] = sample_value if is_member else baseline_value
                index += np.uint64(1)
        coalition += 1
        if coalition == len(coalitions):
            game, coalition = game + 1, 0
