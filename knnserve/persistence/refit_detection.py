"""Detection of a Pipeline that was refitted or changed after its payload was saved.

This is the only module that reads scikit-learn's private attributes. If a release of scikit-learn
renames them, the comparison is limited to the public ones: K, the weights and the row count.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from knnserve.inference.predictor import Predictor
from knnserve.persistence.pipeline_targets import compute_pipeline_targets
from knnserve.persistence.restricted_unpickler import StoredArray
from knnserve.utils.arrays import FloatArray

_MAX_COMPARED_ROWS = 256


def get_fitted_arrays(attributes: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return the points and targets among a KNN estimator's `attributes`, each None if absent."""
    return attributes.get("_fit_X"), attributes.get("_y")


def is_refitted(states: Sequence[dict[str, Any]], model: Predictor) -> bool:
    """Return whether the KNN estimator in a file differs from `model`.

    `states` holds the attributes of each pickled object in the file, the outermost last.
    """
    estimator = next((state for state in reversed(states) if "n_samples_fit_" in state), None)
    if estimator is None or not _has_same_parameters(estimator, model):
        return True
    points, targets = get_fitted_arrays(estimator)
    if targets is not None and not _has_same_targets(targets, model):
        return True
    return points is not None and not _has_same_points(points, model)


def _has_same_parameters(estimator: Mapping[str, Any], model: Predictor) -> bool:
    weights, weighting = estimator.get("weights"), model.state.definition.vote_config.weights
    # A weighting that scikit-learn has no name for is stored as a callable.
    is_named = weighting in ("uniform", "distance")
    has_same_weights = weights == weighting if isinstance(weights, str) else not is_named
    actual = estimator.get("n_neighbors"), estimator["n_samples_fit_"]
    return has_same_weights and actual == (model.k, len(model.state.targets))


def _has_same_targets(stored_targets: object, model: Predictor) -> bool:
    if not isinstance(stored_targets, StoredArray):
        return False
    actual = stored_targets.read_rows()

    def is_equal(expected: FloatArray) -> bool:
        if model.classes:  # scikit-learn numbers only the classes that occur.
            expected = np.unique(expected, return_inverse=True)[1].astype(np.float64)
        return np.array_equal(actual, expected)

    # The Pipelines of formats 1 and 2 were fitted on the targets in their original order.
    return is_equal(model.state.targets) or is_equal(compute_pipeline_targets(model.state))


def _has_same_points(stored_points: object, model: Predictor) -> bool:
    """Compare the norms of a sample of points, since the dimensions may be in different orders."""
    reference_values = model.state.reference_values
    row_count = len(reference_values)
    if not isinstance(stored_points, StoredArray) or stored_points.shape[:1] != (row_count,):
        return False
    stride = row_count // _MAX_COMPARED_ROWS + 1
    with np.errstate(all="ignore"):
        actual = np.linalg.norm(stored_points.read_rows(stride), axis=1)
    expected = np.linalg.norm(model.embed_values(reference_values[::stride]), axis=1)
    return np.allclose(actual, expected, rtol=1e-5, atol=1e-5 * np.median(expected))
