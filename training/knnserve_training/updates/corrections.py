"""The statistical test that tells a batch of corrections from a batch of wrong labels.

A model scores badly on both. But its errors are near misses: the true class is common among the
row's neighbours, or the true value still follows the prediction. Shuffled labels are independent of
the features.
"""

import numpy as np
import pandas as pd
from scipy.special import xlogy

from knnserve.model import Model
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.data.splits import sample_indices
from knnserve_training.updates.new_rows import NewRows

_MAX_SAMPLED_ROWS = 1000
#: The probabilities come from this many neighbours, because a model with a small K gives most
#: classes the probability 0.
_NEIGHBOR_COUNT = 32
#: The weight of the class frequencies in the probabilities, which bounds the effect of one row.
_SMOOTHING = 0.05
#: Wrong labels reach this log-likelihood ratio with a probability of about exp(-4), or 2%.
_MIN_LOG_LIKELIHOOD_RATIO = 4
#: The z-score of an association that shuffled labels exceed with a probability of 0.5%.
MIN_ASSOCIATION_Z_SCORE = 2.6
#: A target in another unit, or with an offset, has residuals of almost only one sign.
_MIN_SIGN_FRACTION = 0.1
#: In multiples of the test RMSE, the largest median residual of a model's worst errors.
_MAX_MEDIAN_RESIDUAL = 4


def are_plausible_corrections(model: Model, new_rows: NewRows) -> bool:
    """Return whether `new_rows` look like correctly labelled rows that `model` often gets wrong."""
    # The model has no evidence for or against a new class.
    sample = new_rows.take_rows(sample_indices(len(new_rows.targets), _MAX_SAMPLED_ROWS))
    values, y_true = sample.encode_known_rows(model)
    if not model.classes:
        return _are_plausible_residuals(model, model.predict_batch(values).predictions, y_true)
    return bool(len(y_true)) and (
        _compute_log_likelihood_ratio(model, values, y_true.astype(np.int64))
        > _MIN_LOG_LIKELIHOOD_RATIO
    )


def estimate_probabilities(model: Model, values: FloatArray) -> FloatArray:
    """Return smoothed class probabilities, of shape (samples, classes). None of them is 0."""
    batch = model.predict_batch(values, neighbor_count=min(_NEIGHBOR_COUNT, model.row_count))
    neighbor_classes = model.state.targets[batch.neighbors].astype(np.int64)
    fractions = _compute_class_fractions(neighbor_classes, len(model.classes))
    return (1 - _SMOOTHING) * fractions + _SMOOTHING * _compute_priors(model)


def _compute_priors(model: Model) -> FloatArray:
    """Return the Laplace-smoothed class frequencies of the current rows."""
    targets = model.state.targets[model.get_row_indices()].astype(np.int64)
    counts = np.bincount(targets, minlength=len(model.classes)) + 1
    return np.asarray(counts / counts.sum())


def _compute_log_likelihood_ratio(model: Model, values: FloatArray, y_true: IntArray) -> float:
    """Compare the hypothesis that the labels are true with the likelier of shuffled and swapped.

    If the labels are true, the batch is a sample in which the model's errors are overrepresented.
    Each error is therefore weighted by the ratio of the batch's error rate to the model's, and each
    correct prediction likewise.
    """
    class_count, priors = len(model.classes), _compute_priors(model)
    probabilities = estimate_probabilities(model, values)[np.arange(len(y_true)), y_true]
    error_count = int((model.predict_batch(values).predictions != y_true).sum())
    counts = np.array([error_count, len(y_true) - error_count])
    error_rate = _estimate_error_rate(model, priors)
    selection_weights = counts / len(y_true) / [error_rate, 1 - error_rate]
    true_likelihood = np.log(probabilities).sum() + xlogy(counts, selection_weights).sum()
    shuffled_likelihood = np.log(priors[y_true]).sum()
    swapped_likelihood = np.log((1 - probabilities) / (class_count - 1)).sum()
    return float(true_likelihood - max(shuffled_likelihood, swapped_likelihood))


def _compute_class_fractions(neighbor_classes: IntArray, class_count: int) -> FloatArray:
    """Return each class's fraction of a vote in which the weights fall with a neighbour's rank."""
    row_count, neighbor_count = neighbor_classes.shape
    weights = 1 / (np.arange(neighbor_count) + 2)
    fractions = np.zeros((row_count, class_count))
    np.add.at(fractions, (np.arange(row_count)[:, None], neighbor_classes), weights / weights.sum())
    return fractions


def _estimate_error_rate(model: Model, priors: FloatArray) -> float:
    """Return the error rate that the smoothed probabilities imply for a typical sample.

    The reference rows understate it if the embedding overfits, so the test error is a lower bound.
    """
    state = model.state
    row_indices = model.get_row_indices()[sample_indices(model.row_count, _MAX_SAMPLED_ROWS)]
    values = state.reference_values[row_indices]
    batch = model.predict_batch(values, neighbor_count=min(_NEIGHBOR_COUNT + 1, model.row_count))
    # The nearest neighbour of a reference row is the row itself.
    neighbor_classes = state.targets[batch.neighbors[:, 1:]].astype(np.int64)
    fractions = _compute_class_fractions(neighbor_classes, len(priors))
    error_rate = 1 - min(fractions.max(axis=1).mean(), model.card["test"]["accuracy"])
    prior_error_rate = 1 - priors[fractions.argmax(axis=1)].mean()
    return float((1 - _SMOOTHING) * error_rate + _SMOOTHING * prior_error_rate)


def _are_plausible_residuals(model: Model, predictions: FloatArray, y_true: FloatArray) -> bool:
    """Return whether the targets correlate with `predictions`, or were selected as large errors.

    Shuffled targets have neither property, since some of them match their prediction by chance.
    """
    residuals = y_true - predictions
    if min((residuals > 0).mean(), (residuals < 0).mean()) < _MIN_SIGN_FRACTION:
        return False
    ranks = pd.DataFrame({"prediction": predictions, "target": y_true}).rank()
    z_score = ranks.corr().to_numpy()[0, 1] * np.sqrt(len(y_true) - 1)
    lowest_decile, median = np.quantile(np.abs(residuals), [0.1, 0.5])
    has_only_errors = median < min(
        2 * lowest_decile, _MAX_MEDIAN_RESIDUAL * model.card["test"]["rmse"]
    )
    return bool(z_score > MIN_ASSOCIATION_Z_SCORE or has_only_errors)
