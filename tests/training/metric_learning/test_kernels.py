"""Tests of the compiled training step against NumPy in float64."""

import numpy as np
import pytest

from knnserve.jit import compile_kernel
from knnserve_training.metric_learning import nca
from knnserve_training.metric_learning.input_encoding import InputEncoder
from knnserve_training.metric_learning.kernels.layers import (
    Network,
    run_backward_pass,
    run_forward_pass,
)
from knnserve_training.metric_learning.kernels.updates import apply_muon_step
from knnserve_training.metric_learning.nca import NCAObjective, train_network
from knnserve_training.metric_learning.network import NetworkInputs, initialize_random_network
from knnserve_training.metric_learning.optimizer import OptimizerConfig
from knnserve_training.metric_learning.preprocessing import PreprocessedFeatures
from tests.training.metric_learning.support import make_mixed_training_set, make_training_set


def estimate_derivative(function, point, direction, step=1e-6):
    """Return the central difference of `function` at `point` along `direction`."""
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)


def compute_soft_vote(objective: NCAObjective, points):
    """Return each row's prediction from the other groups, and its encoded target."""
    groups, targets = (
        objective.training_set.groups,
        objective.encode_targets(np.arange(len(points))),
    )
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    weights = np.exp(-distances) * (groups[:, None] != groups) / objective.oversampling_counts
    return weights @ targets / weights.sum(axis=1, keepdims=True), targets


def make_objective(row_count, class_count) -> NCAObjective:
    """Return an objective with pairs of rows as groups and, for classes, an oversampled class."""
    rng, indices = np.random.default_rng(0), np.arange(row_count)
    targets = (indices % 2 + (indices % 40 == 1)) if class_count else rng.normal(size=row_count)
    return NCAObjective(make_training_set([indices], targets, [0], indices // 2, class_count))


@pytest.mark.parametrize(("row_count", "width"), [(7, 3), (64, 32), (77, 40)])
def test_classification_gradient_matches_finite_difference(row_count, width):
    objective = make_objective(row_count, 3)
    points, direction = np.random.default_rng(1).normal(size=(2, row_count, width))
    weights = 1 / objective.oversampling_counts

    def compute_smoothed_loss(values):
        predictions, targets = compute_soft_vote(objective, values)
        targets = targets + objective.label_smoothing * np.average(targets, 0, weights)
        return np.average(-(targets * np.log(predictions + 1e-3)).sum(axis=1), weights=weights)

    gradient = objective.compute_gradient(points.astype(np.float32), np.arange(row_count))
    expected = estimate_derivative(compute_smoothed_loss, points, direction)
    assert (gradient * direction).sum() == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize(("row_count", "width"), [(7, 3), (64, 32), (77, 40)])
def test_regression_gradient_matches_finite_difference(row_count, width):
    objective = make_objective(row_count, 0)
    points, direction = np.random.default_rng(1).normal(size=(2, row_count, width))
    centered, targets = points - points.mean(axis=0), objective.standardized_targets
    gram = centered.T @ centered
    coefficients = np.linalg.solve(
        gram + 0.1 * gram.diagonal().mean() * np.eye(width), centered.T @ targets
    )

    def compute_total_loss(values):
        vote_errors = compute_soft_vote(objective, values)[0][:, 0] - targets
        ridge_errors = (values - points.mean(axis=0)) @ coefficients - targets
        return np.sqrt((vote_errors**2).mean()) + np.sqrt((ridge_errors**2).mean())

    gradient = objective.compute_gradient(points.astype(np.float32), np.arange(row_count))
    expected = estimate_derivative(compute_total_loss, points, direction)
    assert (gradient * direction).sum() == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize("class_count", [0, 3])
def test_loss_covers_only_the_queries(class_count):
    objective, points = (
        make_objective(77, class_count),
        np.random.default_rng(1).normal(size=(77, 5)),
    )
    predictions, targets = (array[:35] for array in compute_soft_vote(objective, points))
    expected = np.sqrt(((predictions - targets) ** 2).mean())
    if class_count:
        losses = -np.log((predictions * targets).sum(axis=1) + 0.01)
        expected = np.average(losses, weights=1 / objective.oversampling_counts[:35])
    actual = objective.compute_loss(points.astype(np.float32), np.arange(77), 35)
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("piecewise_weight", [0, 1])
def test_passes_over_compact_rows_match_the_dense_network(piecewise_weight):
    rng = np.random.default_rng(0)
    features = PreprocessedFeatures.from_training_set(make_mixed_training_set(0))
    encoder = InputEncoder(
        features, importance_exponent=0.3, piecewise_weight=piecewise_weight, rank_weight=0.5
    )
    network = initialize_random_network(
        encoder.variances, hidden_unit_count=64, output_width=32, initial_scale=1.0, rng=rng
    )
    network.gate[:] = rng.uniform(0.5, 2, len(network.gate))
    inputs = encoder.expand_rows(np.arange(300)).astype(np.float64)
    dropout_mask = (2 * (rng.random((300, 64)) < 0.5)).astype(np.float32)
    point_gradient = rng.normal(size=(300, 32)).astype(np.float32)

    def compute_points(gate, skip, bias, output, hidden):
        return (
            inputs * gate @ skip + ((inputs * gate @ hidden + bias).clip(0) * dropout_mask) @ output
        )

    arguments = network, encoder.inputs.layout, encoder.inputs.rows, dropout_mask
    points, activations = run_forward_pass(*arguments)
    np.testing.assert_allclose(points, compute_points(*network), atol=1e-3)
    gradients = Network(*map(np.zeros_like, network))
    compile_kernel(run_backward_pass.py_func)(gradients, *arguments, activations, point_gradient)
    for name, values in network._asdict().items():

        def compute_objective(candidate, name=name):
            return (compute_points(*network._replace(**{name: candidate})) * point_gradient).sum()

        direction = rng.normal(size=values.shape)
        expected = estimate_derivative(compute_objective, values, direction, 1e-8)
        assert (getattr(gradients, name) * direction).sum() == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("input_count", [5, 200])
def test_muon_step_keeps_singular_vectors_and_equalizes_singular_values(input_count):
    rng = np.random.default_rng(0)
    momentum = (rng.normal(size=(input_count, 64)) * np.geomspace(1, 10, 64)).astype(np.float32)
    matrix = np.zeros_like(momentum)
    compile_kernel(apply_muon_step.py_func)(matrix, momentum, 1.0)
    left, _, right = np.linalg.svd(momentum, full_matrices=False)
    rotated = left.T @ -matrix @ right.T
    np.testing.assert_allclose(rotated, np.diag(rotated.diagonal()), atol=0.01)
    assert 0.6 < rotated.diagonal().min() <= rotated.diagonal().max() < 1.3


@pytest.mark.parametrize("class_count", [0, 3])
def test_trained_network_does_not_depend_on_the_steps_per_call(class_count, monkeypatch):
    objective, rng = make_objective(200, class_count), np.random.default_rng(0)
    matrix = rng.normal(size=(200, 4)) + objective.training_set.targets[:, None] * [1, 0, 0, 0]
    network = initialize_random_network(
        np.ones(4), hidden_unit_count=32, output_width=32, initial_scale=1.0, rng=rng
    )
    arguments = objective, network, NetworkInputs.from_matrix(matrix)
    config = OptimizerConfig(learning_rate=0.01)
    expected = train_network(*arguments, config, batch_size=50, seed=0)
    monkeypatch.setattr(nca, "_MAX_STEPS_PER_CALL", 1)
    actual = train_network(*arguments, config, batch_size=50, seed=0)
    assert not np.array_equal(expected.hidden, network.hidden)
    np.testing.assert_equal(actual, expected)
