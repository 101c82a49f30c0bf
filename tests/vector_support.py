"""Models with a vector feature, each with an equivalent model of scalar features."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

import knnserve
from knnserve.persistence.format3 import compute_model_version
from knnserve.persistence.model_file import save_model
from knnserve.schema.vector import VectorFeature
from knnserve_training.building.model_state import refit_features
from knnserve_training.card import build_feature_entries
from knnserve_training.export.sklearn_pipeline import build_sklearn_pipeline

DIMENSION_COUNT = 6
COMPONENT_NAMES = [f"x{index}" for index in range(DIMENSION_COUNT)]


def make_vector_table(row_count=200, seed=0):
    """Return a number, a vector, a category and a target. float32 holds the vectors exactly."""
    rng = np.random.default_rng(seed)
    vectors = rng.integers(-64, 64, (row_count, DIMENSION_COUNT)) / 64
    size, color = rng.uniform(-1, 1, row_count).round(3), rng.choice(["red", "blue"], row_count)
    amount = size + 3 * vectors[:, 0] - 2 * vectors[:, 1] + (color == "red")
    return pd.DataFrame(
        {"size": size, "embedding": vectors.tolist(), "color": color, "amount": amount}
    )


def split_vector_column(frame):
    """Return `frame` with one numeric column for each component in place of the vector."""
    components = pd.DataFrame(frame["embedding"].tolist(), frame.index, COMPONENT_NAMES)
    index = frame.columns.get_loc("embedding")
    return pd.concat([frame.iloc[:, :index], components, frame.iloc[:, index + 1 :]], axis=1)


@dataclass(frozen=True)
class ModelPair:
    """A saved model with a vector feature, and the same model with scalar features instead."""

    model: knnserve.Model
    scalar_model: knnserve.Model
    path: Path

    def predict_expected(self, frame):
        return self.scalar_model.predict(split_vector_column(frame)).tolist()


def build_model_pair(frame, directory, **options):
    """Train on the components of `frame["embedding"]`, and merge them into one feature."""
    scalar_model = knnserve.train(
        split_vector_column(frame), "amount", name="vectors", search="quick", **options
    ).model
    definition = scalar_model.state.definition
    start = scalar_model.schema.names.index(COMPONENT_NAMES[0])
    features = list(definition.features)
    vector = VectorFeature("embedding", dimension_count=DIMENSION_COUNT)
    features[start : start + DIMENSION_COUNT] = [vector]
    definition = replace(definition, features=tuple(features))
    state = refit_features(replace(scalar_model.state, definition=definition))
    card = scalar_model.card | {
        "features": build_feature_entries(state, [None] * len(features)),
        "columns": list(frame),
        "version": compute_model_version(state),
    }
    model, path = knnserve.Model(state, card), directory / "model.joblib"
    save_model(build_sklearn_pipeline(model), model, path)
    return ModelPair(knnserve.load(path), scalar_model, path)
