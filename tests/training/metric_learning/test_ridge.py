"""Ridge regression by conjugate gradients."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.linear_model import Ridge, RidgeCV

from knnserve_training.metric_learning.design_matrix import DesignMatrix
from knnserve_training.metric_learning.ridge import (
    compute_leave_one_out_shifts,
    estimate_leverages,
    solve_ridge,
    validate_ridge,
)


def make_design(column_count):
    """Return 300 rows as a `DesignMatrix` with two dense columns, and as an array."""
    values = np.random.default_rng(0).random((300, column_count), np.float32)
    return DesignMatrix(csr_array(values[:, :-2]), values[:, -2:]), values


@pytest.mark.parametrize("column_count", [3, 30])
def test_weights_equal_those_of_scikit_learn(column_count):
    design, values = make_design(column_count)
    targets = values[:, :1] - values[:, -1:] + 5
    expected = [Ridge(penalty).fit(values, targets[:, 0]).coef_ for penalty in (0.3, 100.0)]
    np.testing.assert_allclose(solve_ridge(design, targets, [0.3, 100.0]).T, expected, atol=1e-3)


def test_constant_target_has_zero_weights():
    assert not solve_ridge(make_design(5)[0], np.ones((300, 1), np.float32), [1.0]).any()


def test_shifted_fit_is_close_to_the_exact_leave_one_out_predictions():
    design, values = make_design(200)
    targets = np.random.default_rng(1).standard_normal((300, 1), np.float32)
    exact = RidgeCV([10.0], scoring="r2", store_cv_results=True).fit(values, targets[:, 0])
    expected = exact.cv_results_
    fitted = design @ solve_ridge(design, targets, [10.0])
    shifts = compute_leave_one_out_shifts(fitted, targets, estimate_leverages(design, 10.0))
    assert (fitted + shifts - expected).std() < 0.15 * (fitted - expected).std()


def test_validation_penalizes_a_noisy_target_more():
    design, values = make_design(60)
    noise = np.random.default_rng(1).standard_normal((300, 1), np.float32)
    exact = validate_ridge(design, values[:, :1], np.arange(300) % 7)
    noisy = validate_ridge(design, noise, np.arange(300) % 7)
    assert exact.r2 > 0.99
    assert noisy.r2 < 0.1
    assert noisy.penalty >= 100 * exact.penalty
