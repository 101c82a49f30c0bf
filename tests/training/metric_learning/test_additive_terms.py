"""The one-hot and spline terms that are evaluated by a neural embedding's `Lookup`."""

import numpy as np

from knnserve_training.data.dataset import TrainingSet
from knnserve_training.metric_learning.additive_terms import AdditiveTerms
from knnserve_training.metric_learning.neural import fit_neural_embedding


def test_appended_scores_equal_the_terms_times_the_weights_and_keep_the_points():
    rng = np.random.default_rng(0)
    numbers = np.where(np.arange(120) % 10, rng.exponential(size=120), np.nan)
    values = np.column_stack([numbers, rng.integers(30, size=120), np.ones(120)])
    training_set = TrainingSet(
        values=values,
        targets=rng.normal(size=120),
        groups=np.arange(120),
        category_counts=np.array([0, 30, 0]),
        has_missing_category=np.zeros(3, bool),
        class_count=0,
    )
    embedding = fit_neural_embedding(training_set, for_validation=True)
    terms = AdditiveTerms.from_embedding(embedding, values)
    weights = rng.standard_normal((terms.matrix.shape[1], 2), np.float32)
    expected = np.hstack([embedding.transform(values), terms.matrix @ weights])
    np.testing.assert_allclose(terms.append_scores(weights).transform(values), expected, atol=1e-5)
