"""Generated tables with text and vector columns. The target column is "y"."""

import numpy as np
import pandas as pd

TOPIC_WORDS = {
    "billing": ["invoice", "refund", "payment", "charge", "receipt", "overdue", "discount"],
    "hardware": ["printer", "keyboard", "monitor", "cable", "battery", "laptop", "broken"],
    "access": ["password", "login", "locked", "permission", "token", "reset", "denied"],
}
_SYLLABLES = ["ka", "lo", "mi", "ren", "tu", "sa", "vor", "ni", "pe", "dal", "gu", "zo"]


def make_words(count, rng):
    return ["".join(rng.choice(_SYLLABLES, 3)) for _ in range(count)]


def make_noise_texts(row_count, *, word_count=6, seed=1):
    """Return sentences of invented words, which are independent of any target."""
    rng = np.random.default_rng(seed)
    return [" ".join(make_words(word_count, rng)) for _ in range(row_count)]


def make_ticket_table(row_count=240, *, seed=0):
    """Return a table whose column "text" has two words of the topic "y" among invented words."""
    rng = np.random.default_rng(seed)
    topics = rng.choice(list(TOPIC_WORDS), row_count)
    texts = [
        " ".join(rng.permutation([*rng.choice(TOPIC_WORDS[topic], 2), *make_words(4, rng)]))
        for topic in topics
    ]
    return pd.DataFrame({"text": texts, "y": topics})


def make_vectors(labels, *, dimension_count=40, seed=0):
    """Return a list with one vector for each of `labels`, near the centre of its class."""
    codes = np.unique(labels, return_inverse=True)[1]
    centers = np.random.default_rng(0).normal(size=(codes.max() + 1, dimension_count))
    noise = np.random.default_rng([1, seed]).normal(size=(len(codes), dimension_count))
    return list(centers[codes] + noise)


def get_feature_types(card):
    return {feature["name"]: feature["type"] for feature in card["features"]}
