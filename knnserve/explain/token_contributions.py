"""The division of a text feature's contribution among its tokens, by sampled Shapley values.

The players are the text's distinct tokens, and a coalition is the text without the other tokens.
Each sampled permutation adds the players one at a time, with the other features fixed as in one of
the games of `contributions`. The empty coalition has the value that makes the players' values add
up to the feature's contribution.
"""

from collections.abc import Callable
from itertools import compress, pairwise
from typing import TypedDict

import numpy as np

from knnserve.explain.background import get_background
from knnserve.inference.predictor import Predictor
from knnserve.schema.feature import index_by_column
from knnserve.schema.text import TextFeature
from knnserve.text.tokenization import find_token_spans, normalize_for_encoding
from knnserve.utils.arrays import FloatArray, IntArray

#: The limits for one text: the coalitions that are predicted, and their total length.
MAX_COALITION_COUNT, _CHARACTER_BUDGET = 1_024, 400_000
_MIN_PLAYER_COUNT, _MAX_PLAYER_COUNT = 4, 64
#: The number of permutations that the player count allows for, and the most that are sampled.
_TARGET_PERMUTATION_COUNT, _MAX_PERMUTATION_COUNT = 8, 64


class TokenContribution(TypedDict):
    """A token as it is written in the text, and its part of the text's contribution."""

    token: str
    contribution: float


def estimate_encoding_cost(model: Predictor) -> int:
    """Return the multiply-adds for encoding one sample's coalitions, if its texts are long."""
    features = index_by_column(model.schema.features, TextFeature).values()
    return _CHARACTER_BUDGET * sum(feature.encoder.cost_per_character for feature in features)


def compute_token_contributions(
    model: Predictor,
    sample: FloatArray,
    output_index: int,
    feature_index: int,
    text: str,
    contribution: float,
    check_cancelled: Callable[[], None],
) -> list[TokenContribution]:
    """Return the tokens of `text` in order, with values that sum to the feature's `contribution`.

    `sample` and `output_index` are as for `compute_contributions`.
    """
    feature, spans = model.schema.features[feature_index], find_token_spans(text)
    assert isinstance(feature, TextFeature)
    if not spans:
        return []
    tokens = [text[start:stop] for start, stop in spans]
    # Each segment is a token with the punctuation and whitespace that follow it.
    boundaries = [0, *(start for start, _ in spans[1:]), len(text)]
    segments = [text[start:stop] for start, stop in pairwise(boundaries)]
    coalition_budget = min(MAX_COALITION_COUNT, 2 * _CHARACTER_BUDGET // len(text))
    players = _assign_players(feature, tokens, coalition_budget)
    player_count = int(players.max()) + 1
    pair_count = min(max(coalition_budget // player_count, 2), _MAX_PERMUTATION_COUNT) // 2

    rng, values = np.random.default_rng(0), np.zeros(player_count)
    for context in _sample_contexts(model, sample, pair_count, rng):
        permutation = rng.permutation(player_count)
        # A permutation and its reverse have sampling errors that tend to cancel.
        for ranks in permutation, player_count - 1 - permutation:
            check_cancelled()
            coalitions = ranks[players] <= np.arange(player_count)[:, None]
            texts = ["".join(compress(segments, mask)) for mask in coalitions.tolist()]
            samples = np.tile(context, (player_count, 1))
            samples[:, model.schema.slices[feature_index]] = feature.encode_texts(texts)
            outputs = model.predict_output(samples, output_index)
            values += np.diff(outputs, prepend=outputs[-1] - contribution)[ranks]
    token_values = (values / (2 * pair_count * np.bincount(players)))[players]
    return [
        TokenContribution(token=token, contribution=value)
        for token, value in zip(tokens, token_values.tolist(), strict=True)
    ]


def _assign_players(feature: TextFeature, tokens: list[str], coalition_budget: int) -> IntArray:
    """Return each token's player index. In a long text, the weakest tokens form one player."""
    indices: dict[str, int] = {}
    keys = map(normalize_for_encoding, tokens)
    players = np.array([indices.setdefault(key, len(indices)) for key in keys])
    affordable_count = coalition_budget // _TARGET_PERMUTATION_COUNT
    max_count = min(max(affordable_count, _MIN_PLAYER_COUNT), _MAX_PLAYER_COUNT)
    if len(indices) <= max_count:
        return players
    # Training gives long vectors to the n-grams that separate the targets.
    learned_vectors = feature.encoder.encode([*indices])[:, : feature.encoder.table.shape[1]]
    order = np.argsort(-np.linalg.norm(learned_vectors, axis=1), kind="stable")
    return np.asarray(np.minimum(np.argsort(order), max_count - 1)[players])


def _sample_contexts(
    model: Predictor, sample: FloatArray, count: int, rng: np.random.Generator
) -> FloatArray:
    """Return `count` copies of `sample`, each with some features from a background sample."""
    background = get_background(model)
    baselines = rng.choice(background.values, count, p=background.cluster_weights)
    # In a random permutation, the fraction of features that precede the text is uniform.
    fractions = (np.arange(count)[:, None] + 0.5) / count
    is_from_sample = rng.random((count, len(model.schema.names))) < fractions
    return np.where(model.schema.expand_to_columns(is_from_sample), sample, baselines)
