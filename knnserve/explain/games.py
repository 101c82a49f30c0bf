"""The games that explain one sample, and the prediction of their coalitions.

Each background sample is the baseline of a separate game. In that game, the features in a
coalition take their values from the explained sample and the others from the baseline.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from knnserve.explain import shapley
from knnserve.explain.background import Background, get_background
from knnserve.inference.kernel import fill_coalition_samples
from knnserve.inference.predictor import Predictor
from knnserve.schema.schema import Schema
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve.utils.parallel import run_parallel_tasks

#: The coalition samples of one chunk and their neighbours should fit in the CPU cache.
_MAX_CHUNK_ELEMENT_COUNT = 65_536
#: The multiply-adds per chunk, which limit the chunk size for an expensive model.
_MAX_CHUNK_COST = 2.5e9
#: A chunk has enough samples to benefit from a batched search.
_MIN_CHUNK_SIZE = 128


class GameGroup(NamedTuple):
    """Games with the same player count, and the coalitions to evaluate in each.

    The players of a game are the features in which the sample differs from the baseline.
    """

    background_indices: IntArray  # (games,)
    player_features: IntArray  # (games, players)
    coalitions: BoolArray  # (coalitions, players)

    @property
    def player_count(self) -> int:
        return len(self.coalitions[0])

    @property
    def value_indices(self) -> tuple[IntArray, IntArray]:
        """The indices of the games' players in an array of shape (background samples, features)."""
        return self.background_indices[:, None], self.player_features

    def select(self, games: BoolArray | slice, coalition_mask: BoolArray) -> "GameGroup":
        """Return a group with only some of the games and coalitions."""
        return GameGroup(
            self.background_indices[games],
            self.player_features[games],
            self.coalitions[coalition_mask],
        )


def build_game_groups(
    schema: Schema, background: Background, sample: FloatArray, coalition_budget: int
) -> Iterator[GameGroup]:
    """Yield the games of `sample`, grouped by descending player count."""
    is_missing_in_both = np.isnan(background.values) & np.isnan(sample)
    is_different = (background.values != sample) & ~is_missing_in_both
    is_player = np.take_along_axis(
        schema.reduce_to_features(is_different), background.feature_permutations, axis=1
    )
    player_counts = is_player.sum(axis=1)
    for player_count in sorted(set(player_counts.tolist()), reverse=True):
        indices = np.flatnonzero(player_counts == player_count)
        permutations = background.feature_permutations[indices]
        player_features = permutations[is_player[indices]].reshape(len(indices), player_count)
        if shapley.is_exact(player_count, coalition_budget):
            # Exact values do not depend on the player order. In column order, consecutive samples
            # have common prefixes, which the `Lookup` transform computes only once.
            player_features.sort()
        design = shapley.build_coalition_design(player_count, coalition_budget)
        yield GameGroup(indices, player_features, design.coalitions)


def is_vote_smooth(model: Predictor) -> bool:
    """Return whether the vote tolerates rounded distances, and makes many games almost additive."""
    return model.state.definition.vote_config.weights == "softmax"


class CoalitionEvaluator:
    """Predicts the coalition samples of `sample`: class `output_index`, or the regression value.

    `check_cancelled` is called before each chunk, and may raise to abort the computation.
    """

    def __init__(
        self,
        model: Predictor,
        sample: FloatArray,
        output_index: int,
        check_cancelled: Callable[[], None],
    ) -> None:
        self._model, self._sample, self._output_index = model, sample, output_index
        self._baselines, self._check_cancelled = get_background(model).values, check_cancelled
        is_sampled = len(model.schema.names) > shapley.MAX_EXACT_PLAYERS
        #: Whether to use float32 distances and pilot estimates.
        self.is_approximate = is_sampled and is_vote_smooth(model)
        if self.is_approximate:
            endpoints = np.vstack([self._baselines, sample])
            self._exact_outputs = model.predict_output(endpoints, output_index)

    def evaluate_groups(self, groups: Sequence[GameGroup]) -> list[FloatArray]:
        """Return the values of each group's coalitions, shape (games, coalitions)."""
        model = self._model

        def evaluate_chunk(task: tuple[GameGroup, int, FloatArray]) -> None:
            self._check_cancelled()
            group, start, outputs = task
            coalition_samples = np.empty((len(outputs), len(self._sample)))
            fill_coalition_samples(
                self._sample,
                self._baselines[group.background_indices],
                model.schema.column_offsets,
                group.player_features,
                group.coalitions,
                start,
                coalition_samples,
            )
            outputs[:] = model.predict_output(
                coalition_samples, self._output_index, is_approximate=self.is_approximate
            )

        results, tasks, chunk_size = [], [], _compute_chunk_size(model, len(self._sample))
        for group in groups:
            results.append(np.empty((len(group.background_indices), len(group.coalitions))))
            outputs = results[-1].ravel()
            starts = range(0, len(outputs), chunk_size)
            tasks += [(group, start, outputs[start : start + chunk_size]) for start in starts]
        run_parallel_tasks(evaluate_chunk, tasks, cost_per_task=chunk_size * model.cost_per_sample)
        if self.is_approximate:
            # With exact values for these coalitions, the contributions sum to the prediction.
            for (indices, _, coalitions), values in zip(groups, results, strict=True):
                values[:, ~coalitions.any(axis=1)] = self._exact_outputs[indices, None]
                values[:, coalitions.all(axis=1)] = self._exact_outputs[-1]
        return results


def _compute_chunk_size(model: Predictor, input_width: int) -> int:
    """Return the number of coalition samples that one task evaluates."""
    elements_per_sample = (
        3 * model.k + model.state.embedding.output_width + len(model.classes) + input_width
    )
    cache_limit = _MAX_CHUNK_ELEMENT_COUNT // elements_per_sample
    cost_limit = int(_MAX_CHUNK_COST / model.cost_per_sample)
    return max(_MIN_CHUNK_SIZE, min(cache_limit, cost_limit))
