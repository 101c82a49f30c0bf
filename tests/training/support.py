"""Generated tables and training helpers for the tests. The default target column is "y"."""

import numpy as np
import pandas as pd
from sklearn.datasets import load_wine

import knnserve


def build_frame(features, targets):
    return pd.DataFrame(features).add_prefix("x").assign(y=targets)


def load_wine_table():
    return load_wine(as_frame=True).frame.rename(columns={"target": "y"})


def make_blobs_table(class_sizes, *, class_separation=2.0, feature_count=4, seed=0):
    """Return a table with one Gaussian class for each of `class_sizes`, labelled "a", "b", ..."""
    rng = np.random.default_rng(seed)
    targets = rng.permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
    features = rng.normal(size=(len(targets), feature_count))
    features[:, 0] += class_separation * targets
    return build_frame(features, [chr(ord("a") + class_index) for class_index in targets])


def make_linear_table(row_count, *, seed=0):
    """Return a table whose target is linear in x0, with noise that increases with x0."""
    rng = np.random.default_rng(seed)
    features = rng.random((row_count, 5))
    return build_frame(features, 10 * features[:, 0] + rng.normal(0, 0.1 + features[:, 0]))


def train_quick_model(frame, **options):
    return knnserve.train(frame, "y", search="quick", **{"all_rows": False} | options)


def select_held_out_rows(trained, frame):
    """Return the rows of `frame` that are not reference rows of `trained`."""
    return frame.drop(index=trained.model.state.row_numbers)


def has_note(trained, substring):
    return any(substring in note for note in trained.card["notes"])


def make_fruit_table(row_count=300, *, first_id=0, class_labels=("fig", "plum")):
    """Return a table with ID, group, text, categorical and numeric columns, and missing values.

    No numeric value occurs twice.
    """
    rng = np.random.default_rng(first_id)
    class_indices = rng.integers(len(class_labels), size=row_count)
    ids = range(first_id, first_id + row_count)
    return pd.DataFrame(
        {
            "tag": [f"tag-{row_id:05}" for row_id in ids],
            "farm": [f"farm-{row_id // 3:04}" for row_id in ids],
            "note": [f"picked by hand {row_id:05}" for row_id in ids],
            "mass": rng.normal(50 + 25 * class_indices, 6),
            "sugar": np.where(rng.random(row_count) < 0.1, np.nan, rng.uniform(8, 20, row_count)),
            "soil": rng.choice(["clay", "loam", "sand"], row_count),
            "kind": np.array(class_labels)[class_indices],
        }
    )
