"""A brute-force model of a list of rows, in plain NumPy, and the models that it is compared with.

The features are small integers and one-hot categories, so squared distances are exact and rows
often tie.
"""

from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
import pandas as pd

import knnserve
from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import OneHot

COLORS = ("blue", "green", "red")
FEATURES = ("a", "b", "color")


def make_table(row_count, grid_size, task="classification"):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(grid_size, size=(row_count, 2)), columns=["a", "b"])
    table["color"], table["shop"] = rng.choice(COLORS, row_count), rng.choice(["x", "y"], row_count)
    table["key"] = [f"row{index}" for index in range(row_count)]
    signal = table["a"] + rng.integers(grid_size, size=row_count)
    labels = np.where(signal >= grid_size, "yes", "no")
    return table.assign(label=labels if task == "classification" else signal / 8)


def train_grid_model(table, **vote_config):
    """Return a model of all rows of `table` that has `vote_config` and an unscaled embedding."""
    task = "regression" if table["label"].dtype == float else "classification"
    options = {"id": "key", "show": ["shop"], "drop": ["shop"], "all_rows": True, "task": task}
    model = knnserve.train(table, "label", search="quick", k=3, **options).model
    definition = model.state.definition
    assert definition.schema.names == FEATURES
    vote_config = {"positive_index": None, "threshold": 0.5, **vote_config}
    state = replace(
        model.state,
        definition=replace(definition, vote_config=replace(definition.vote_config, **vote_config)),
        embedding=Embedding((OneHot(definition.schema.category_counts),)),
    )
    return knnserve.Model(state, model.card)


@dataclass(frozen=True)
class OracleRow:
    sample: dict
    row_number: int
    serial: int


def embed_sample(sample):
    return [sample["a"], sample["b"], *(sample["color"] == color for color in COLORS)]


class Oracle:
    """Searches and votes among `rows` with the trained model's `vote_config`."""

    def __init__(self, rows, vote_config, is_regression):
        self.rows, self.vote_config = rows, vote_config
        self._votes = {}
        self.points = np.array([embed_sample(row.sample) for row in rows], float)
        self.tie_keys = np.array([(row.serial + 1) * 2654435769 % 2**32 for row in rows])
        labels = np.array([row.sample["label"] for row in rows])
        self.classes = [] if is_regression else sorted(set(labels.tolist()))
        self.targets = labels[:, None] if is_regression else labels[:, None] == self.classes

    def compute_distances(self, sample):
        return np.sqrt(((self.points - embed_sample(sample)) ** 2).sum(axis=1))

    def find_neighbors(self, sample, count, is_match=None):
        """Return the indices and distances of the nearest rows whose sample `is_match`."""
        distances = self.compute_distances(sample)
        order = np.lexsort((self.tie_keys, distances))
        if is_match:
            order = order[[is_match(self.rows[index].sample) for index in order]]
        return order[:count], distances[order[:count]]

    def compute_vote(self, sample):
        """Return the class probabilities, or the regression value in an array."""
        point = tuple(embed_sample(sample))
        if point not in self._votes:
            self._votes[point] = self._compute_vote_from_distances(self.compute_distances(sample))
        return self._votes[point]

    def _compute_vote_from_distances(self, distances):
        k = min(self.vote_config.k, len(distances))
        kth_distance, min_distance = np.sort(distances)[[k - 1, 0]]
        is_nearer, is_tied = distances < kth_distance, distances == kth_distance
        weights = is_nearer + is_tied * (k - is_nearer.sum()) / is_tied.sum()
        if self.vote_config.weights == "softmax":
            weights *= np.exp(min_distance - distances)
        elif self.vote_config.weights == "distance":
            weights *= distances == 0 if min_distance == 0 else 1 / distances
        return weights @ self.targets / weights.sum()

    def select_class(self, probabilities):
        """Return the class for `probabilities`. The threshold applies to "yes" against "no"."""
        if self.classes == ["no", "yes"] and self.vote_config.positive_index is not None:
            return "yes" if probabilities[1] >= self.vote_config.threshold else "no"
        return self.classes[probabilities.argmax()]

    def compute_support(self, sample, neighbor_count, sharpness):
        """Return each class's conformity score."""
        indices, distances = self.find_neighbors(sample, neighbor_count)
        weights = np.exp(-sharpness * (distances - distances[0]) / (np.ptp(distances) or 1))
        return weights @ self.targets[indices] / weights.sum()

    def compute_shapley_values(self, sample, baseline, output_index):
        """Return each feature's mean marginal contribution over all orders of the features."""
        orders, values = list(permutations(FEATURES)), dict.fromkeys(FEATURES, 0.0)
        for order in orders:
            mixed, previous = dict(baseline), self.compute_vote(baseline)[output_index]
            for name in order:
                mixed[name] = sample[name]
                output = self.compute_vote(mixed)[output_index]
                values[name] += (output - previous) / len(orders)
                previous = output
        return np.array(list(values.values()))
