"""Exact and approximate Shapley values, from the values of a game's coalitions.

A `CoalitionDesign` lists the coalitions to evaluate, and maps their values to Shapley values that
sum to the value of the full coalition minus that of the empty one. It depends only on the player
count and the coalition budget, so it can be reused across games.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from itertools import combinations
from math import comb
from typing import NamedTuple

import numpy as np

from knnserve.utils.arrays import BoolArray, FloatArray, IntArray

#: Up to this many players, every coalition is evaluated and the values are exact.
MAX_EXACT_PLAYERS = 10
#: Above this player count, solving the regression takes longer than evaluating its coalitions.
_MAX_KERNEL_SHAP_PLAYERS = 100
_MIN_SAMPLED_COALITION_COUNT = 256
#: A pilot has this range of fractions of the coalitions, and at least this many for each player.
_MIN_PILOT_FRACTION, _MAX_PILOT_FRACTION, _PILOT_COALITIONS_PER_PLAYER = 0.25, 0.5, 3


class CoalitionDesign(NamedTuple):
    """The coalitions to evaluate, and the linear map from their values to Shapley values."""

    #: Shape (coalitions, players). The first is empty and the last is full.
    coalitions: BoolArray
    #: Maps coalition values, shape (games, coalitions), to Shapley values, shape (games, players).
    compute_shapley_values: Callable[[FloatArray], FloatArray]


class PilotDesign(NamedTuple):
    """A subset of a design's coalitions, which gives a first estimate of the Shapley values."""

    #: Shape (coalitions,). It includes the empty and the full coalition.
    mask: BoolArray
    #: Maps the subset's values to Shapley values, and to each game's sum of their variances. The
    #: variances are 0 if the subset is the whole design.
    estimate_values: Callable[[FloatArray], tuple[FloatArray, FloatArray]]


def compute_coalition_budget(player_count: int) -> int:
    """Return the number of coalitions to evaluate for a game of `player_count` players."""
    if player_count <= MAX_EXACT_PLAYERS:
        return 1 << player_count
    if player_count <= _MAX_KERNEL_SHAP_PLAYERS:
        return max(_MIN_SAMPLED_COALITION_COUNT, 4 * player_count)
    return 2 * player_count + 2


def build_coalition_design(player_count: int, coalition_budget: int) -> CoalitionDesign:
    """Return a design with at most `coalition_budget` coalitions.

    `coalition_budget` must be the `compute_coalition_budget` of at least `player_count` players.
    """
    if is_exact(player_count, coalition_budget):
        return _build_exact_design(player_count)
    if player_count > _MAX_KERNEL_SHAP_PLAYERS or coalition_budget < 4 * player_count:
        return _build_permutation_design(player_count)
    return _build_kernel_shap_design(player_count, _compute_pair_count(coalition_budget))


def build_pilot_design(
    player_count: int, coalition_budget: int, *, is_reduced: bool
) -> PilotDesign:
    """Return a pilot for `build_coalition_design`: the whole design, unless `is_reduced`."""
    design = build_coalition_design(player_count, coalition_budget)
    pair_count = _compute_pair_count(coalition_budget)
    fraction = max(
        _MIN_PILOT_FRACTION, _PILOT_COALITIONS_PER_PLAYER * player_count / 2 / max(pair_count, 1)
    )
    has_pilot = player_count <= _MAX_KERNEL_SHAP_PLAYERS and fraction <= _MAX_PILOT_FRACTION
    if is_reduced and has_pilot and not is_exact(player_count, coalition_budget):
        return _build_kernel_shap_pilot(player_count, pair_count, fraction)
    return PilotDesign(
        np.ones(len(design.coalitions), np.bool_),
        lambda values: (design.compute_shapley_values(values), np.zeros(len(values))),
    )


def _compute_pair_count(coalition_budget: int) -> int:
    return min(coalition_budget, 1 << MAX_EXACT_PLAYERS) // 2 - 1


def is_exact(player_count: int, coalition_budget: int) -> bool:
    """Return whether every coalition is evaluated, so that the Shapley values are exact."""
    return player_count <= MAX_EXACT_PLAYERS and 1 << player_count <= coalition_budget


@cache
def _build_exact_design(player_count: int) -> CoalitionDesign:
    """Return the design that applies Shapley's formula to all coalitions.

    The coalitions are in binary counting order, so consecutive ones usually share a prefix.
    """
    coalitions = np.arange(1 << player_count)[:, None] >> np.arange(player_count)[::-1] & 1 == 1
    weights = np.array(
        [1 / (player_count * comb(player_count - 1, size)) for size in range(player_count)]
    )
    matrix = (
        np.where(coalitions, 1, -1) * weights[coalitions.sum(axis=1, keepdims=True) - coalitions]
    )
    return CoalitionDesign(coalitions, lambda coalition_values: coalition_values @ matrix)


def _build_permutation_design(player_count: int) -> CoalitionDesign:
    """Return the design of one player permutation and its reverse (antithetic sampling)."""
    prefixes = np.tri(player_count + 1, player_count, -1, dtype=np.bool_)

    def average_marginal_contributions(coalition_values: FloatArray) -> FloatArray:
        forward, backward = map(np.diff, np.split(coalition_values, 2, axis=-1))
        return np.asarray((forward + backward[..., ::-1]) / 2)

    return CoalitionDesign(np.vstack([prefixes, prefixes[:, ::-1]]), average_marginal_contributions)


@lru_cache(maxsize=64)
def _build_kernel_shap_design(player_count: int, pair_count: int) -> CoalitionDesign:
    """Return the Kernel SHAP design (Lundberg and Lee, 2017), with paired sampling."""
    coalitions, matrix = _solve_regression(*_sample_coalition_pairs(player_count, pair_count))
    return CoalitionDesign(coalitions, lambda coalition_values: coalition_values @ matrix.T)


@lru_cache(maxsize=64)
def _build_kernel_shap_pilot(player_count: int, pair_count: int, fraction: float) -> PilotDesign:
    """Return the pilot with the first `fraction` of the design's coalitions of each size."""
    sampled_coalitions, weights = _sample_coalition_pairs(player_count, pair_count)
    sizes, pair_mask = sampled_coalitions.sum(axis=1), np.zeros(len(weights), np.bool_)
    for size in np.unique(sizes):
        indices = np.flatnonzero(sizes == size)
        selected_count = max(1, round(fraction * len(indices)))
        pair_mask[indices[:selected_count]] = True
        weights[indices] *= len(indices) / selected_count
    coalitions, matrix = _solve_regression(sampled_coalitions[pair_mask], weights[pair_mask])
    count = int(pair_mask.sum())
    smaller, larger = slice(1, count + 1), slice(count + 1, -1)
    # This is the sandwich estimator of the variance, corrected for the fitted parameters.
    variance_factors = (matrix[:, smaller] ** 2).sum(axis=0) * count / (count - player_count + 1)

    def estimate_values(coalition_values: FloatArray) -> tuple[FloatArray, FloatArray]:
        shapley_values = coalition_values @ matrix.T
        residuals = coalition_values - shapley_values @ coalitions.T
        # Only the difference within a pair affects the estimate.
        variances = (residuals[:, smaller] - residuals[:, larger]) ** 2 @ variance_factors
        return shapley_values, variances

    return PilotDesign(np.concatenate([[True], pair_mask, pair_mask, [True]]), estimate_values)


def _solve_regression(
    sampled_coalitions: BoolArray, weights: FloatArray
) -> tuple[BoolArray, FloatArray]:
    """Return the coalitions of a design, and the matrix that maps their values to Shapley values.

    They are the empty one, `sampled_coalitions`, the complements of those, and the full one.
    """
    player_count = sampled_coalitions.shape[1]
    full_coalition = np.ones((1, player_count), np.bool_)
    coalitions = np.vstack(
        [~full_coalition, sampled_coalitions, ~sampled_coalitions, full_coalition]
    )
    # Each player starts with an equal fraction of the total, and the fit only redistributes it.
    # This enforces the efficiency constraint.
    fractions = coalitions.mean(axis=1)
    sqrt_weights = np.sqrt(np.concatenate([[0], weights, weights, [0]]))
    centered = (coalitions - fractions[:, None]) * sqrt_weights[:, None]
    matrix = np.linalg.pinv(centered.T @ centered, 1e-9, hermitian=True) @ centered.T * sqrt_weights
    total_coefficients = 1 / player_count - matrix @ fractions
    matrix[:, 0], matrix[:, -1] = -total_coefficients - matrix.sum(axis=1), total_coefficients
    return coalitions, matrix


def _sample_coalition_pairs(player_count: int, pair_count: int) -> tuple[BoolArray, FloatArray]:
    """Sample complementary pairs, and return the smaller coalition and the weight of each.

    Sampling is stratified by size. Small coalitions come first, because they have the largest
    Shapley kernel weights and are few enough to enumerate.
    """
    rng = np.random.default_rng(player_count)
    sizes = np.arange(1, player_count // 2 + 1)
    # A coalition of half the players has a complement of the same size, so it is counted twice.
    multiplicities = np.where(2 * sizes == player_count, 2, 1)
    kernel_weights = 1 / (sizes * (player_count - sizes) * multiplicities)
    coalitions, weights = [np.empty((0, player_count), np.bool_)], [np.empty(0)]
    for size_index, size in enumerate(sizes.tolist()):
        allocations = np.sqrt(kernel_weights[size_index:])
        coalition_count = max(1, int(pair_count * allocations[0] / allocations.sum()))
        members = _sample_coalition_members(player_count, size, coalition_count, rng)
        coalitions.append((members[:, :, None] == np.arange(player_count)).any(axis=1))
        weights.append(np.full(len(members), kernel_weights[size_index] / len(members)))
        pair_count -= len(members)
    return np.vstack(coalitions), np.concatenate(weights)


def _sample_coalition_members(
    player_count: int, size: int, max_count: int, rng: np.random.Generator
) -> IntArray:
    """Return the player indices of at most `max_count` coalitions, shape (coalitions, size).

    The coalitions are cut from random permutations, so all players occur about equally often.
    """
    distinct_count = comb(player_count, size) // (2 if 2 * size == player_count else 1)
    if max_count >= distinct_count:
        return np.array(list(combinations(range(player_count), size))[:distinct_count])
    coalitions_per_permutation = player_count // size
    permutations = np.argsort(
        rng.random((-(-max_count // coalitions_per_permutation), player_count))
    )
    return permutations[:, : coalitions_per_permutation * size].reshape(-1, size)[:max_count]
