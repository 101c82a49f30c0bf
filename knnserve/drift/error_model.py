"""A model of a prediction's expected error, fitted to the held-out predictions.

It is a Bayesian generalised linear model of the kernel's cells. For classes it calibrates the
predicted probability, like Platt scaling. For regression it predicts the absolute or the squared
error. Random-walk priors let the error vary smoothly with the output bin and with the novelty.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from knnserve.drift.design_effects import compute_mean_design_effect
from knnserve.drift.kernel import BIN_COUNT, CELL_COUNT, CELL_SHAPE, NOVELTY_BIN_COUNT
from knnserve.utils.arrays import FloatArray, IntArray

_BIN_LOGITS = np.linspace(-3.5, 7, BIN_COUNT)
#: The edges of the bins of the predicted class's probability.
PROBABILITY_EDGES = 1 / (1 + np.exp(-(_BIN_LOGITS[:-1] + _BIN_LOGITS[1:]) / 2))

# The prior standard deviations of the coefficients.
_INTERCEPT_DEVIATION = 2.0
_SLOPE_DEVIATION = 0.3
_PROBABILITY_STEP_DEVIATION = 0.2
_REGRESSION_STEP_DEVIATION = 0.3
_NOVELTY_STEP_DEVIATION = 0.25
#: The standard deviation of the linear predictor's bias if all rows have moved.
_SHIFT_DEVIATION = 0.5
_ITERATION_COUNT = 25


@dataclass(frozen=True, eq=False)
class ErrorModel:
    #: Whether an error is 0 or 1, with the logit link. Other errors have the log link.
    is_binary: bool
    #: Shape (CELL_COUNT,): each cell's expected error.
    means: FloatArray
    #: A square root of the coefficients' posterior covariance.
    covariance_root: FloatArray
    #: The variance of an error that is not binary, divided by its mean.
    dispersion: float

    def draw_errors(
        self, row_counts: FloatArray, shift: float, draw_count: int, rng: np.random.Generator
    ) -> FloatArray:
        """Simulate the total error of each cell's rows. Returns shape (draws, CELL_COUNT).

        The draws include both the uncertainty of the model and the randomness of the targets.
        A subpopulation may have other errors than the model expects, so they vary more with
        `shift`, the fraction of the rows that have moved since training.
        """
        cells = np.flatnonzero(row_counts >= 0.5)
        means, sizes = self.means[cells], np.rint(row_counts[cells]).astype(np.int64)
        loadings = _build_design(self.is_binary)[cells] @ self.covariance_root
        loadings = np.column_stack([loadings, np.full(len(cells), _SHIFT_DEVIATION * shift)])
        factors = np.exp(rng.standard_normal((draw_count, loadings.shape[1])) @ loadings.T)
        if self.is_binary:
            factors /= 1 - means + means * factors
        draws = means * factors / factors.mean(axis=0)
        errors = np.zeros((draw_count, CELL_COUNT))
        if self.is_binary:
            errors[:, cells] = rng.binomial(sizes, draws.clip(0, 1))
        else:
            errors[:, cells] = rng.gamma(sizes * draws / self.dispersion, self.dispersion)
        return errors


@cache
def _build_design(is_binary: bool) -> FloatArray:
    """Return the cells' design matrix, scaled so that each coefficient's prior is N(0, 1)."""
    strata, output_bins, novelty_bins = np.indices(CELL_SHAPE).reshape(3, -1, 1)
    output_steps = (output_bins >= np.arange(1, BIN_COUNT)) - 0.5
    columns = [
        np.full((CELL_COUNT, 1), _INTERCEPT_DEVIATION),
        _NOVELTY_STEP_DEVIATION * ((novelty_bins >= np.arange(1, NOVELTY_BIN_COUNT)) - 0.5),
    ]
    if not is_binary:
        return np.hstack([*columns, _REGRESSION_STEP_DEVIATION * output_steps])
    # A unanimous vote has its own coefficient, since its logit is arbitrary.
    is_unanimous = output_bins == BIN_COUNT - 1
    columns += [_INTERCEPT_DEVIATION * is_unanimous, _SLOPE_DEVIATION * (2 * strata - 1)]
    columns += [_SLOPE_DEVIATION * _BIN_LOGITS[output_bins]]
    return np.hstack([*columns, _PROBABILITY_STEP_DEVIATION * output_steps])


def fit_error_model(
    cells: IntArray, errors: FloatArray, group_ids: IntArray, *, is_binary: bool
) -> ErrorModel:
    """Fit the model to held-out predictions, which have these `cells` and non-negative `errors`."""
    design = _build_design(is_binary)
    row_counts = np.bincount(cells, minlength=CELL_COUNT)
    error_sums = np.bincount(cells, errors, CELL_COUNT)
    # The prior mean is the uncalibrated probability, or the mean error.
    mean_error = max(float(errors.mean()), 1e-100)
    offsets = -_BIN_LOGITS[np.indices(CELL_SHAPE)[1].ravel()] if is_binary else np.log(mean_error)
    coefficients = np.zeros(design.shape[1])
    for _ in range(_ITERATION_COUNT):
        means = np.exp(offsets + design @ coefficients)
        if is_binary:
            means /= 1 + means
            variances, dispersion = means * (1 - means), 1.0
        else:
            squared_residuals = (errors - means[cells]) ** 2
            variances = means
            dispersion = max(squared_residuals.mean() / mean_error, 1e-3 * mean_error)
        precision = (design.T * (row_counts * variances / dispersion)) @ design
        precision += np.eye(len(precision))
        gradient = design.T @ (error_sums - row_counts * means) / dispersion - coefficients
        step = np.linalg.solve(precision, gradient)
        # Newton's method diverges if it changes a linear predictor by much more than 1.
        change = np.abs(design @ step).max()
        if change < 1e-3:
            break
        coefficients += step / max(change / 2, 1)
    design_effect = compute_mean_design_effect(errors - means[cells], group_ids)
    root = np.linalg.cholesky(design_effect * np.linalg.inv(precision))
    return ErrorModel(is_binary, means, root.astype(float), dispersion)
