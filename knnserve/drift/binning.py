"""The bins of each feature's histograms, chosen from reference rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np

from knnserve.drift.kernel import (
    BIN_COUNT,
    CATEGORY_CHANNEL,
    NUMBER_CHANNEL,
    PROJECTION_CHANNEL,
    ChannelParameters,
)
from knnserve.io.time_zones import SECONDS_PER_DAY
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.datetime import DatetimeFeature
from knnserve.schema.feature import Feature, compute_range
from knnserve.schema.numeric import NumericFeature
from knnserve.utils.arrays import FloatArray, IntArray

OTHER_LABEL = "(other)"

_MAX_QUANTILE_BINS, _MIN_BIN_SIZE = 16, 5
#: A number that this fraction and this count of the rows have is given a bin of its own.
_MIN_TIE_FRACTION, _MIN_TIE_COUNT = 0.1, 5
#: Edges are moved by this fraction of their magnitude, so that rounding to float32 changes no bin.
_RELATIVE_TOLERANCE = 2e-7
_MIN_LABEL_DIGITS = 7
_MAX_NAMED_CATEGORIES = 24
#: Among more categories than that, only one with this fraction and count of the rows is named.
_MIN_NAMED_FRACTION, _MIN_NAMED_COUNT = 0.015, 20
_PROJECTION_COUNT = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class Channel:
    """How the kernel reduces a feature's columns to one number, and that number to a bin."""

    kind: int
    #: One label for each bin that is in use. The bins of infrequent categories share a label.
    labels: tuple[str, ...]
    #: The exclusive upper edge of each bin but the last. Empty for categories.
    edges: FloatArray = field(default_factory=lambda: np.empty(0))
    #: The bin of each category code, or the weights of a projection.
    table: FloatArray = field(default_factory=lambda: np.empty(0))
    center: float = 0.0
    scale: float = 1.0
    #: A text is unknown if a larger fraction of its n-grams, its last column, is not in the
    #: vocabulary.
    max_unknown_fraction: float = math.inf


def build_channels(feature: Feature, values: FloatArray) -> list[Channel]:
    """Return the channels of `feature`, fitted to its reference `values` of shape (rows, width)."""
    values = values[~np.isnan(values[:, 0])]
    if isinstance(feature, CategoricalFeature):
        return [build_category_channel(list(map(str, feature.categories)), values[:, 0])]
    if isinstance(feature, DatetimeFeature):
        unit = "D" if np.ptp(feature.observed) > 100 * SECONDS_PER_DAY else "m"
        return [build_number_channel(values[:, 0], feature.observed, _make_date_formatter(unit))]
    if isinstance(feature, NumericFeature):
        return [build_number_channel(values[:, 0], feature.observed)]
    channels = []
    for axis in _compute_principal_axes(values):
        projections = values @ axis
        channel = build_number_channel(projections, compute_rounded_range(projections))
        channels.append(replace(channel, kind=PROJECTION_CHANNEL, table=axis))
    return channels


def format_number(number: float, digit_count: int) -> str:
    """Return `number` with `digit_count` significant digits, and an exponent only if extreme."""
    return f"{float(f'{number:.{digit_count}g}'):.15g}"


def build_number_channel(
    numbers: FloatArray,
    bounds: tuple[float, float],
    format_edge: Callable[[float], str] | None = None,
) -> Channel:
    """Return a channel with quantile bins. Its first and last bin are outside `bounds`."""
    distinct, counts = np.unique(numbers, return_counts=True)
    is_tied = counts >= max(_MIN_TIE_FRACTION * len(numbers), _MIN_TIE_COUNT)
    tied_values = distinct[is_tied].tolist()
    # A boundary is a value, and -1 or 1 for the side of it on which the edge lies.
    boundaries = {(bounds[0], -1), (bounds[1], 1)}
    boundaries |= {(value, side) for value in tied_values for side in (-1, 1)}
    untied = np.repeat(distinct[~is_tied], counts[~is_tied])
    bin_count = min(_MAX_QUANTILE_BINS - len(tied_values), len(untied) // _MIN_BIN_SIZE)
    quantiles = np.unique(untied[np.arange(1, bin_count) * len(untied) // max(bin_count, 1)])
    rounded = _round_quantiles(quantiles.tolist(), [*bounds, *tied_values])
    boundaries |= {(value, -1) for value in rounded}
    ordered = sorted(pair for pair in boundaries if bounds[0] <= pair[0] <= bounds[1])
    values, sides = np.array(ordered).T
    min_gap = np.diff(np.unique(values)).min(initial=np.inf)
    spread = float(bounds[1] - bounds[0]) or abs(bounds[0]) or 1.0
    tolerances = np.minimum(_RELATIVE_TOLERANCE * np.abs(values) + 1e-12 * spread, min_gap / 4)
    format_edge = format_edge or _make_number_formatter(np.unique(values))
    inner_labels = [
        format_edge(low) if low == high else f"{format_edge(low)} to {format_edge(high)}"
        for low, high in pairwise(values.tolist())
    ]
    return Channel(
        kind=NUMBER_CHANNEL,
        labels=(f"< {format_edge(bounds[0])}", *inner_labels, f"> {format_edge(bounds[1])}"),
        edges=values + sides * np.maximum(tolerances, np.abs(np.spacing(values))),
        center=float(np.median(numbers)) if len(numbers) else 0.0,
        scale=spread,
    )


def _round_quantiles(quantiles: list[float], fixed_values: list[float]) -> list[float]:
    """Round each quantile as far as its neighbours allow, since it is a reference row's value."""
    values = np.array([*quantiles, *fixed_values])
    rounded = []
    for quantile in quantiles:
        gaps = np.abs(values - quantile)
        if gaps.any():
            rounded.append(round(quantile, -math.floor(math.log10(gaps[gaps > 0].min()))) + 0.0)
    return rounded


def compute_rounded_range(numbers: FloatArray) -> tuple[float, float]:
    """Return the range of `numbers`, widened to about two significant digits of its length."""
    low, high = compute_range(numbers) if len(numbers) else (0.0, 0.0)
    if low == high:
        return low, high
    digits = 1 - math.floor(math.log10(high - low))
    margin = 10.0**-digits / 2
    return round(low - margin, digits) + 0.0, round(high + margin, digits) + 0.0


def _make_number_formatter(edges: FloatArray) -> Callable[[float], str]:
    """Return a formatter with enough digits to distinguish the ascending `edges`."""
    max_ratio = (np.abs(edges[1:]) / np.diff(edges)).max(initial=1)
    digit_count = max(math.ceil(math.log10(max_ratio)) + 1, _MIN_LABEL_DIGITS)
    return partial(format_number, digit_count=digit_count)


def _make_date_formatter(unit: str) -> Callable[[float], str]:
    return lambda seconds: str(np.datetime64(int(seconds), "s").astype(f"M8[{unit}]"))


def build_category_channel(names: Sequence[str], codes: FloatArray) -> Channel:
    """Return a channel with a bin for each frequent category, most frequent first.

    The others share the remaining bins by their codes. Grouping them by frequency would fit the
    bins to the sampling noise of `codes`.
    """
    counts = np.bincount(codes[codes >= 0].astype(np.int64), minlength=len(names))
    named_codes = np.argsort(-counts, kind="stable")[:_MAX_NAMED_CATEGORIES]
    if len(names) > _MAX_NAMED_CATEGORIES:
        min_count = max(_MIN_NAMED_FRACTION * len(codes), _MIN_NAMED_COUNT)
        named_codes = named_codes[counts[named_codes] >= min_count]
    other_count = BIN_COUNT - len(named_codes)
    table = len(named_codes) + np.arange(len(names), dtype=np.float64) % other_count
    table[named_codes] = np.arange(len(named_codes))
    labels = (*(names[code] for code in named_codes), *[OTHER_LABEL] * other_count)
    return Channel(kind=CATEGORY_CHANNEL, labels=labels, table=table)


def _compute_principal_axes(values: FloatArray) -> FloatArray:
    """Return approximate principal axes, shape (axes, width), by subspace iteration."""
    axes = np.random.default_rng(0).standard_normal((values.shape[1], _PROJECTION_COUNT))
    if len(values):
        centered = values - values.mean(axis=0)
        centered /= np.abs(centered).max() or 1.0
        for _ in range(6):
            axes = np.linalg.qr(centered.T @ (centered @ axes))[0]
    return np.asarray(axes.T)


def pad_edges(edges: FloatArray) -> FloatArray:
    """Return `edges` with the length that the kernel's binary search requires."""
    return np.append(edges, np.full(BIN_COUNT - len(edges), np.inf))


def pack_channels(channels: Sequence[Channel], column_indices: IntArray) -> ChannelParameters:
    """Return the kernel's form of `channels`, which read the values from `column_indices` on."""
    lengths = np.array([len(channel.table) for channel in channels])
    kinds = [channel.kind for channel in channels]
    return ChannelParameters(
        descriptors=np.column_stack([kinds, column_indices, np.cumsum(lengths) - lengths, lengths]),
        tables=np.concatenate([channel.table for channel in channels]),
        edges=np.array([pad_edges(channel.edges) for channel in channels]),
        standardization=np.array([(channel.center, 1 / channel.scale) for channel in channels]),
        max_unknown_fractions=np.array([channel.max_unknown_fraction for channel in channels]),
    )
