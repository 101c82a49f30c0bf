"""The kernel that adds a batch to an array of counts, and the layout of that array.

A *channel* is one number of a sample that has a histogram: a scalar feature's value, or one
projection of a text or vector.
"""

from typing import NamedTuple

import numpy as np
from numba import types
from numba.experimental import structref

from knnserve.inference.kernel import FIRST_PROBABILITY_COLUMN, NOVELTY_COLUMN, PREDICTION_COLUMN
from knnserve.jit import compile_inline, compile_kernel
from knnserve.jit.structs import StructProxy
from knnserve.utils.arrays import FloatArray, IntArray, UInt8Array

# A channel has `BIN_COUNT` bins for its values, two more bins, and two sums of standardised values.
BIN_COUNT = 32
MISSING_BIN, UNKNOWN_BIN, SUM_INDEX, SQUARE_SUM_INDEX, CHANNEL_SIZE = range(32, 37)
#: The number of groups of bins that each feature has in the joint histogram of a pair.
LEVEL_COUNT = 4
NOVELTY_EDGES = (0.2, 0.4, 0.6, 0.8, 0.9, 0.95, 0.99)
NOVELTY_BIN_COUNT = len(NOVELTY_EDGES) + 1
#: A *cell* is a stratum, a bin of the probability or of the regression value, and a novelty bin.
#: A binary model has one stratum for each predicted class, and other models use only the first.
CELL_SHAPE = (2, BIN_COUNT, NOVELTY_BIN_COUNT)
CELL_COUNT = 2 * BIN_COUNT * NOVELTY_BIN_COUNT
# The counts of each class. The last two are expected values.
PREDICTED_COUNT, FALSE_POSITIVE_COUNT, FALSE_NEGATIVE_COUNT, CLASS_SIZE = range(4)

# The array begins with these indices. The counts of the pairs and of the classes follow.
ROW_COUNT_INDEX, OUTLIER_COUNT_INDEX, NOVELTY_OFFSET = range(3)
CELL_OFFSET = NOVELTY_OFFSET + NOVELTY_BIN_COUNT
CHANNEL_OFFSET = CELL_OFFSET + CELL_COUNT

NUMBER_CHANNEL, CATEGORY_CHANNEL, PROJECTION_CHANNEL = range(3)
_MAX_STANDARDIZED_VALUE = 1e30
#: The kernel processes a channel at a time, in blocks of this many rows, which stay in the cache.
_BLOCK_SIZE = 128


class ChannelParameters(NamedTuple):
    #: Shape (channels, 4): the kind, the first column, and the start and length in `tables`.
    descriptors: IntArray
    #: The bin of each category code, or the weights of a projection.
    tables: FloatArray
    #: Shape (channels, BIN_COUNT): each bin's exclusive upper edge, padded with infinity.
    edges: FloatArray
    #: Shape (channels, 2): the center and the inverse scale of the standardised value.
    standardization: FloatArray
    #: Shape (channels,): see `Channel.max_unknown_fraction`.
    max_unknown_fractions: FloatArray


class CountingParameters(NamedTuple):
    channels: ChannelParameters
    #: Shape (pairs, 2): channel indices.
    pairs: IntArray
    #: Shape (channels, CHANNEL_SIZE): the level of each bin.
    levels: IntArray
    #: The lowest novelty of an outlier.
    outlier_novelty: float
    #: Shape (BIN_COUNT,): the edges of the probability or of the regression value.
    output_edges: FloatArray
    #: Shape (CELL_COUNT,): the probability that a predicted class is wrong.
    error_rates: FloatArray
    #: The reference's index of each class of the summary, or `class_count` if it has no such class.
    class_indices: IntArray
    class_count: int


@structref.register
class _CountingStateType(types.StructRef):  # type: ignore[misc]
    """The Numba type of `CountingState`."""


class CountingState(StructProxy):
    """A handle to `CountingParameters` in native memory, which are not unboxed at every call."""

    parameters: CountingParameters


structref.define_proxy(CountingState, _CountingStateType, ["parameters"])


@compile_kernel
def create_counting_state(parameters: CountingParameters) -> CountingState:
    return CountingState(parameters)


@compile_inline
def _find_bin(edges: FloatArray, value: float) -> int:
    """Return the number of `edges` that are at most `value`, by a branch-free binary search."""
    index = 16 * (value >= edges[15])
    index += 8 * (value >= edges[np.uint64(index + 7)])
    index += 4 * (value >= edges[np.uint64(index + 3)])
    index += 2 * (value >= edges[np.uint64(index + 1)])
    return int(index + (value >= edges[np.uint64(index)]))


@compile_inline
def _find_novelty_bin(novelty: float) -> int:
    index = 0
    for edge in NOVELTY_EDGES:
        index += novelty >= edge
    return index


@compile_inline
def _compute_dot_product(first: FloatArray, second: FloatArray) -> float:
    # Four independent sums hide the latency of an addition.
    sum0 = sum1 = sum2 = sum3 = 0.0
    for block in range(len(first) // 4):
        sum0 += first[4 * block] * second[4 * block]
        sum1 += first[4 * block + 1] * second[4 * block + 1]
        sum2 += first[4 * block + 2] * second[4 * block + 2]
        sum3 += first[4 * block + 3] * second[4 * block + 3]
    for index in range(len(first) // 4 * 4, len(first)):
        sum0 += first[index] * second[index]
    return sum0 + sum1 + sum2 + sum3


@compile_inline
def _read_numbers(
    channels: ChannelParameters, channel: int, values: FloatArray, numbers: FloatArray
) -> None:
    """Write each row's number to `numbers`: NaN if it is missing, and infinity if it is unknown."""
    kind, column = channels.descriptors[channel, 0], np.uint64(channels.descriptors[channel, 1])
    start, length = channels.descriptors[channel, 2], channels.descriptors[channel, 3]
    for row in range(len(values)):
        numbers[row] = values[row, column]
    if kind == CATEGORY_CHANNEL:
        for row in range(len(values)):
            is_unknown = (numbers[row] < 0) | (numbers[row] >= length)
            numbers[row] = np.inf if is_unknown else numbers[row]
    elif kind == PROJECTION_CHANNEL:
        weights = channels.tables[start : start + length]
        for row in range(len(values)):
            columns = values[row, column:]
            if columns[length - 1] > channels.max_unknown_fractions[channel]:
                numbers[row] = np.inf
            elif abs(columns[0]) < np.inf:
                numbers[row] = _compute_dot_product(weights, columns)


@compile_inline
def _measure_channel(
    channels: ChannelParameters,
    channel: int,
    values: FloatArray,
    bins: UInt8Array,
    numbers: FloatArray,
) -> None:
    """Write each row's bin to `bins`, and its standardised value, or else 0, to `numbers`."""
    _read_numbers(channels, channel, values, numbers)
    is_category = channels.descriptors[channel, 0] == CATEGORY_CHANNEL
    edges, table = channels.edges[channel], channels.tables[channels.descriptors[channel, 2] :]
    center, factor = channels.standardization[channel, 0], channels.standardization[channel, 1]
    for row in range(len(values)):
        number = numbers[row]
        if not abs(number) < np.inf:
            bins[row], numbers[row] = MISSING_BIN + (number == number), center
        elif is_category:
            bins[row] = table[np.uint64(np.int64(number))]
        else:
            bins[row] = _find_bin(edges, number)
    for row in range(len(values)):
        standardized = (numbers[row] - center) * factor
        numbers[row] = min(max(standardized, -_MAX_STANDARDIZED_VALUE), _MAX_STANDARDIZED_VALUE)


@compile_kernel
def measure_channels(
    channels: ChannelParameters, values: FloatArray
) -> tuple[UInt8Array, FloatArray]:
    """Return the bins and the standardised values, each of shape (channels, rows)."""
    shape = len(channels.descriptors), len(values)
    bins, numbers = np.empty(shape, np.uint8), np.empty(shape)
    for channel in range(len(bins)):
        _measure_channel(channels, channel, values, bins[channel], numbers[channel])
    return bins, numbers


@compile_inline
def _count_features(
    parameters: CountingParameters,
    counts: FloatArray,
    values: FloatArray,
    bins: UInt8Array,
    numbers: FloatArray,
) -> None:
    """Add `values` to the channels and pairs of `counts`. `bins` and `numbers` are work buffers."""
    for channel in range(len(bins)):
        _measure_channel(parameters.channels, channel, values, bins[channel], numbers)
        channel_counts = counts[CHANNEL_OFFSET + channel * CHANNEL_SIZE :]
        total = square_total = 0.0
        for row in range(len(values)):
            channel_counts[bins[channel, row]] += 1
            total += numbers[row]
            square_total += numbers[row] * numbers[row]
        channel_counts[SUM_INDEX] += total
        channel_counts[SQUARE_SUM_INDEX] += square_total
    for pair in range(len(parameters.pairs)):
        first, second = parameters.pairs[pair, 0], parameters.pairs[pair, 1]
        first_levels, second_levels = parameters.levels[first], parameters.levels[second]
        first_bins, second_bins = bins[first], bins[second]
        pair_counts = counts[CHANNEL_OFFSET + len(bins) * CHANNEL_SIZE + pair * LEVEL_COUNT**2 :]
        for row in range(len(values)):
            cell = first_levels[first_bins[row]] * LEVEL_COUNT + second_levels[second_bins[row]]
            pair_counts[np.uint64(cell)] += 1


@compile_inline
def _count_predictions(
    parameters: CountingParameters, counts: FloatArray, summary: FloatArray
) -> None:
    """Add the rows of a `PredictionBatch.summary` to `counts`."""
    class_count, class_indices = parameters.class_count, parameters.class_indices
    class_counts = counts[len(counts) - (class_count + 1) * CLASS_SIZE :]
    outlier_count = 0
    for row in range(len(summary)):
        novelty, output = summary[row, NOVELTY_COLUMN], summary[row, PREDICTION_COLUMN]
        outlier_count += novelty >= parameters.outlier_novelty
        cell = _find_novelty_bin(novelty)
        counts[np.uint64(NOVELTY_OFFSET + cell)] += 1
        if class_count:
            class_index = class_indices[np.uint64(np.int64(output))]
            class_counts[np.uint64(class_index * CLASS_SIZE + PREDICTED_COUNT)] += 1
            if class_index == class_count:
                continue
            cell += (class_count == 2) * class_index * BIN_COUNT * NOVELTY_BIN_COUNT
            output = summary[row, np.uint64(FIRST_PROBABILITY_COLUMN + np.int64(output))]
        cell += _find_bin(parameters.output_edges, output) * NOVELTY_BIN_COUNT
        counts[np.uint64(CELL_OFFSET + cell)] += 1
        if class_count > 2:
            error_rate = parameters.error_rates[np.uint64(cell)]
            _distribute_error(class_counts, class_indices, summary[row], error_rate)
    counts[OUTLIER_COUNT_INDEX] += outlier_count


@compile_inline
def _distribute_error(
    class_counts: FloatArray, class_indices: IntArray, summary_row: FloatArray, error_rate: float
) -> None:
    """Charge `error_rate` to the predicted class, and divide it among the others by their votes."""
    probabilities = summary_row[FIRST_PROBABILITY_COLUMN:]
    predicted_code = np.int64(summary_row[PREDICTION_COLUMN])
    class_counts[class_indices[predicted_code] * CLASS_SIZE + FALSE_POSITIVE_COUNT] += error_rate
    factor = error_rate / max(1 - probabilities[predicted_code], 1e-12)
    for code in range(len(class_indices)):
        index = np.uint64(class_indices[code] * CLASS_SIZE + FALSE_NEGATIVE_COUNT)
        class_counts[index] += factor * probabilities[code] * (code != predicted_code)


@compile_kernel
def add_batch(
    state: CountingState, counts: FloatArray, values: FloatArray, summary: FloatArray
) -> None:
    """Add the rows of `values` and of `summary` to `counts`. No shape is checked."""
    parameters = state.parameters
    counts[ROW_COUNT_INDEX] += len(values)
    block_size = min(len(values), _BLOCK_SIZE)
    bins, numbers = np.empty((len(parameters.levels), block_size), np.uint8), np.empty(block_size)
    for start in range(0, len(values), _BLOCK_SIZE):
        _count_features(parameters, counts, values[start : start + _BLOCK_SIZE], bins, numbers)
    _count_predictions(parameters, counts, summary)
