"""Permutation feature importance on held-out rows."""

import numpy as np

from knnserve.inference.predictor import Predictor
from knnserve.utils.arrays import FloatArray
from knnserve_training.evaluation.metrics import compute_metrics
from knnserve_training.evaluation.probability_metrics import compute_brier_scores

#: The number of predictions for all features together, and its bounds for each feature.
_SAMPLE_BUDGET = 15_000
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 20, 500


def compute_permutation_importances(
    model: Predictor, values: FloatArray, y_true: FloatArray
) -> list[float]:
    """Return how much the RMSE or the Brier score rises when each feature is permuted.

    `values` and `y_true` are held-out rows. Few rows are repeated, which averages over several
    permutations, and many are subsampled. All columns of a text or vector move together.
    """
    rng = np.random.default_rng(0)
    slices = model.schema.slices
    sample_count = np.clip(_SAMPLE_BUDGET // len(slices), _MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT)
    row_indices = np.resize(rng.permutation(len(values)), sample_count)
    samples, y_true = values[row_indices], y_true[row_indices]
    donors = values[rng.permutation(row_indices)]
    unpermuted_loss = _compute_loss(model, samples, y_true)
    importances = []
    for columns in slices:
        permuted_samples = samples.copy()
        permuted_samples[:, columns] = donors[:, columns]
        increase = _compute_loss(model, permuted_samples, y_true) - unpermuted_loss
        importances.append(float(f"{increase:.4g}"))
    return importances


def _compute_loss(model: Predictor, values: FloatArray, y_true: FloatArray) -> float:
    """Return the RMSE, or the Brier score, which unlike log loss is bounded for every row."""
    batch = model.predict_batch(values)
    if not model.classes:
        return compute_metrics(y_true, batch.predictions, 0)["rmse"]
    # For two classes, the Brier score counts only the positive one.
    divisor = 2 if len(model.classes) == 2 else 1
    return float(compute_brier_scores(y_true, batch.probabilities).mean() / divisor)
