"""The permutation test that detects labels which are independent of their rows' features.

Its statistic is the log-likelihood of the labels. Permutations keep the distribution of the labels,
so a batch of one class, or of only high targets, gives no evidence either way.
"""

import numpy as np
from scipy.stats import t as student_t

from knnserve.model import Model
from knnserve.utils.arrays import FloatArray
from knnserve_training.data.splits import sample_indices
from knnserve_training.updates.corrections import MIN_ASSOCIATION_Z_SCORE, estimate_probabilities
from knnserve_training.updates.new_rows import NewRows

#: The cost is quadratic in the row count.
_MAX_SAMPLED_ROWS = 300
#: The number of standard deviations by which the statistic must be below that of correct labels.
_MIN_Z_SCORE_DEFICIT = 3
#: A heavy-tailed distribution of the residuals limits the effect of an extreme target.
_DEGREES_OF_FREEDOM = 3
_SINKHORN_ITERATION_COUNT = 30


def are_labels_shuffled(model: Model, new_rows: NewRows) -> bool:
    """Return whether the labels fit `model` no better than a permutation of them does.

    This is true only if correct labels for these rows would fit significantly better.
    """
    sample = new_rows.take_rows(sample_indices(len(new_rows.targets), _MAX_SAMPLED_ROWS))
    values, y_true = sample.encode_known_rows(model)
    if len(y_true) < 2:
        return False
    log_likelihoods = _compute_log_likelihoods(model, values, y_true)
    # After double centring, the trace has the mean 0 and this deviation over all permutations.
    centered = log_likelihoods - log_likelihoods.mean(axis=0)
    centered -= centered.mean(axis=1, keepdims=True)
    deviation = np.sqrt((centered**2).sum() / (len(y_true) - 1))
    observed = np.trace(centered)
    expected = (_estimate_assignment_probabilities(log_likelihoods) * centered).sum()
    return bool(
        observed < MIN_ASSOCIATION_Z_SCORE * deviation
        and expected - observed > _MIN_Z_SCORE_DEFICIT * deviation
        and not np.isclose(deviation, 0)
    )


def _compute_log_likelihoods(model: Model, values: FloatArray, y_true: FloatArray) -> FloatArray:
    """Return a matrix whose [i, j] is the log-likelihood that row i has the label of row j."""
    if model.classes:
        return np.log(estimate_probabilities(model, values)[:, y_true.astype(np.int64)])
    residuals = y_true - model.predict_batch(values).predictions[:, None]
    scale = model.card["test"]["rmse"] or 1
    return np.asarray(student_t.logpdf(residuals / scale, _DEGREES_OF_FREEDOM))


def _estimate_assignment_probabilities(log_likelihoods: FloatArray) -> FloatArray:
    """Return the probability that each row has each label, given that it has exactly one of them.

    Sinkhorn's algorithm approximates it, by scaling the likelihoods to a doubly stochastic matrix.
    """
    probabilities = np.exp(log_likelihoods) + np.finfo(np.float32).tiny
    for _ in range(_SINKHORN_ITERATION_COUNT):
        probabilities /= probabilities.sum(axis=0)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
    return np.asarray(probabilities)
