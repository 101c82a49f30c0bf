"""The totals of the vote behind a list of neighbours: `listed_weight` and `votes`."""

from collections.abc import Iterator
from itertools import repeat
from typing import NamedTuple

import numpy as np

from knnserve.filtering.filtered_search import FilteredNeighbors
from knnserve.inference.prediction import PredictionBatch
from knnserve.inference.predictor import Predictor
from knnserve.inference.vote_totals import ROUNDING_TOLERANCE, sum_weights_by_class
from knnserve.responses.columns import NamedColumns
from knnserve.responses.dictionary_column import DictionaryColumn
from knnserve.responses.json_schema import (
    FRACTION,
    INTEGER,
    JsonObject,
    add_description,
    create_object_schema,
)
from knnserve.utils.arrays import FloatArray, IntArray

#: The listed neighbours and their vote, without or with a filter.
NeighborVote = PredictionBatch | FilteredNeighbors

CLASS_VOTE_SCHEMA = create_object_schema(
    {
        "count": add_description(
            INTEGER, "The class's rows among the K nearest and those that tie with the K-th."
        ),
        "weight": add_description(FRACTION, "Their fraction of the vote: the class's probability."),
        "listed_weight": add_description(FRACTION, "The part of `weight` that is in `neighbors`."),
    }
)


class ClassVotes(NamedTuple):
    """The arrays of `CLASS_VOTE_SCHEMA`, each of shape (samples, classes)."""

    counts: IntArray
    weights: FloatArray
    listed_weights: FloatArray

    @classmethod
    def from_vote(cls, model: Predictor, vote: NeighborVote) -> "ClassVotes":
        neighbor_classes = model.state.targets[vote.neighbors]
        listed_weights = sum_weights_by_class(neighbor_classes, vote.weights, vote.probabilities)
        return cls(vote.vote_counts, vote.probabilities, listed_weights)

    def to_json(self, labels: list[str]) -> Iterator[JsonObject]:
        """Return the field `votes` of each sample."""
        records = zip(*[array.ravel().tolist() for array in self], strict=True)
        entries = iter(
            [
                {"count": count, "weight": weight, "listed_weight": listed_weight}
                for count, weight, listed_weight in records
            ]
        )
        # Each `zip` takes the next entry for each label.
        return map(dict, map(zip, repeat(labels, len(self.counts)), repeat(entries)))

    def to_columns(self, labels: list[str]) -> NamedColumns:
        """Return the three bulk scoring columns of each class."""
        columns: NamedColumns = []
        for class_index, label in enumerate(labels):
            columns += [
                (f"vote_count_{label}", _encode_integers(self.counts[:, class_index])),
                (f"vote_weight_{label}", self.weights[:, class_index]),
                (f"vote_listed_weight_{label}", self.listed_weights[:, class_index]),
            ]
        return columns


def compute_listed_weights(vote: NeighborVote) -> FloatArray:
    """Return the listed neighbours' fraction of each sample's vote, shape (samples,)."""
    sums: FloatArray = np.add.reduce(vote.weights, axis=1)
    sums[sums > 1 - ROUNDING_TOLERANCE] = 1.0
    return sums


def serialize_vote_totals(model: Predictor, vote: NeighborVote) -> list[JsonObject]:
    """Return each sample's `listed_weight` and, for a classifier, `votes`."""
    totals: list[JsonObject] = [
        {"listed_weight": weight} for weight in compute_listed_weights(vote).tolist()
    ]
    if model.classes:
        class_votes = ClassVotes.from_vote(model, vote).to_json(model.labels)
        for sample_totals, votes in zip(totals, class_votes, strict=True):
            sample_totals["votes"] = votes
    return totals


def _encode_integers(values: IntArray) -> DictionaryColumn:
    # 0 is always included, so that the dictionary has a type even without any sample.
    dictionary, codes = np.unique(np.append(values, 0), return_inverse=True)
    return DictionaryColumn(dictionary.tolist(), codes[:-1])
