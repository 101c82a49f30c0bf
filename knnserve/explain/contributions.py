"""Feature contributions: the Shapley values of a prediction, relative to the background.

They are the weighted mean of the Shapley values of one game for each background sample. The games
sample different coalitions, so their approximation errors tend to cancel. Each game starts with
a pilot estimate, and its other coalitions are evaluated only if that estimate is noisy.
"""

from collections.abc import Callable

import numpy as np

from knnserve.explain import shapley
from knnserve.explain.background import get_background
from knnserve.explain.games import CoalitionEvaluator, build_game_groups
from knnserve.inference.predictor import Predictor
from knnserve.utils.arrays import BoolArray, FloatArray

#: The games that keep their pilot estimate have at most this fraction of all games' variance, or
#: else a joint standard error of at most this fraction of the contributions' norm.
_NEGLIGIBLE_VARIANCE_FRACTION, _NEGLIGIBLE_RELATIVE_ERROR = 0.01, 0.003


def compute_contributions(
    model: Predictor, sample: FloatArray, output_index: int, check_cancelled: Callable[[], None]
) -> tuple[float, FloatArray]:
    """Return the base value and each feature's Shapley value for `sample`.

    The explained output is the probability of class `output_index`, or the regression prediction.
    `check_cancelled` is called before each chunk, and may raise to abort the computation.
    """
    background, feature_count = get_background(model), len(model.schema.names)
    weights, budget = background.cluster_weights, shapley.compute_coalition_budget(feature_count)
    evaluator = CoalitionEvaluator(model, sample, output_index, check_cancelled)
    groups = list(build_game_groups(model.schema, background, sample, budget))
    pilots = [
        shapley.build_pilot_design(group.player_count, budget, is_reduced=evaluator.is_approximate)
        for group in groups
    ]
    pilot_values = evaluator.evaluate_groups(
        [group.select(slice(None), pilot.mask) for group, pilot in zip(groups, pilots, strict=True)]
    )
    base_values, variances = np.empty((2, len(weights)))
    shapley_values = np.zeros((len(weights), feature_count))
    for group, pilot, values in zip(groups, pilots, pilot_values, strict=True):
        indices = group.background_indices
        base_values[indices] = values[:, 0]  # The first coalition is the empty one.
        shapley_values[group.value_indices], variances[indices] = pilot.estimate_values(values)

    is_noisy = _find_noisy_games(weights**2 * variances, weights @ shapley_values)
    for group, pilot, values in zip(groups, pilots, pilot_values, strict=True):
        if (game_mask := is_noisy[group.background_indices]).any():
            noisy_group = group.select(game_mask, ~pilot.mask)
            all_values = np.empty((game_mask.sum(), len(pilot.mask)))
            all_values[:, pilot.mask] = values[game_mask]
            [all_values[:, ~pilot.mask]] = evaluator.evaluate_groups([noisy_group])
            design = shapley.build_coalition_design(group.player_count, budget)
            shapley_values[noisy_group.value_indices] = design.compute_shapley_values(all_values)
    return float(weights @ base_values), weights @ shapley_values


def _find_noisy_games(variances: FloatArray, contributions: FloatArray) -> BoolArray:
    """Return a mask of the games whose `variances` add appreciably to that of `contributions`."""
    negligible_variance = max(
        _NEGLIGIBLE_VARIANCE_FRACTION * variances.sum(),
        _NEGLIGIBLE_RELATIVE_ERROR**2 * (contributions @ contributions),
    )
    order, is_noisy = np.argsort(variances, kind="stable"), np.empty(len(variances), np.bool_)
    is_noisy[order] = variances[order].cumsum() > negligible_variance
    return is_noisy
