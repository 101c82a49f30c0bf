"""The ridge regression scores of a wide embedding, and their leave-one-out corrections."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array, hstack

from knnserve.utils.arrays import BoolArray, Float32Array
from knnserve_training.metric_learning.design_matrix import DesignMatrix, compute_radius
from knnserve_training.metric_learning.nca import NCAObjective
from knnserve_training.metric_learning.ridge import (
    compute_leave_one_out_shifts,
    estimate_leverages,
    solve_ridge,
    validate_ridge,
)

# Rows take their whole shifts once a class can fill a neighbourhood by itself. Smaller classes need
# every row near their centre, so their rows take only a fraction.
_MIN_LARGE_CLASS_SIZE, _SMALL_CLASS_SHIFT_FRACTION = 128, 0.5
# Above this validation R², a regression's residuals are mostly signal that the vote can use.
_MAX_SHIFTED_R2 = 0.7
# Without whole shifts, class scores with a lower penalty fit the reference rows too closely.
_MIN_UNSHIFTED_CLASS_PENALTY = 1.0
# The tabular points join the additive terms if they explain this much more of the target variance.
# A smaller gain is often the networks' overfitting of a noisy target.
_MIN_INTERACTION_R2, _INTERACTION_PENALTY = 0.35, 0.3


@dataclass(frozen=True, kw_only=True)
class WideScores:
    """A linear model whose scores of the training rows, once shifted, have an RMS radius of 1."""

    #: Shape (columns of the design matrix, scores).
    weights: Float32Array
    #: Shape (additive terms, scores).
    term_weights: Float32Array
    #: Shape (rows, scores). The change in a row's scores had it been held out, or a part of it.
    shifts: Float32Array
    #: The coefficient of determination on validation rows.
    r2: float


def fit_wide_scores(
    objective: NCAObjective,
    design: DesignMatrix,
    terms: csr_array | None,
    *,
    score_count: int,
    tabular_width: int,
    shift_mask: BoolArray,
) -> WideScores:
    """Fit scores for the regression target, or for the `score_count` most frequent classes.

    The first `tabular_width` dense columns of `design` are the tabular points. Any `terms`
    replace them unless the features interact. Only the rows in `shift_mask` can get a shift.
    """
    targets = objective.encode_targets(np.arange(len(design)))
    ngram_count, skipped_count = design.sparse_width, 0
    if terms is not None:
        if not _has_interactions(terms, design.dense[:, :tabular_width], targets):
            skipped_count = tabular_width
        sparse = csr_array(hstack([design.sparse, terms], "csr"))
        design = DesignMatrix(sparse, design.dense[:, skipped_count:].copy())
    penalty, r2 = validate_ridge(design, targets, objective.early_stopping_folds)
    is_classifier = bool(objective.training_set.class_count)
    shift_fraction = 0.0
    if score_count and shift_mask.any():
        shift_fraction = _select_shift_fraction(targets, r2, is_classifier=is_classifier)
    if is_classifier and shift_fraction < 1:
        penalty = max(penalty, _MIN_UNSHIFTED_CLASS_PENALTY)
    targets = targets[:, np.argsort(-targets.sum(axis=0), kind="stable")[:score_count]]
    weights = solve_ridge(design, targets, [penalty])
    fitted = design @ weights
    shifts = np.zeros_like(fitted)
    if shift_fraction:
        leverages = shift_mask * estimate_leverages(design, penalty)
        shifts = shift_fraction * compute_leave_one_out_shifts(fitted, targets, leverages)
    radius = compute_radius(fitted + shifts)
    table, term_weights, matrix = np.split(weights / radius, [ngram_count, design.sparse_width])
    return WideScores(
        weights=np.vstack([table, np.pad(matrix, ((skipped_count, 0), (0, 0)))]),
        term_weights=term_weights,
        shifts=shifts / radius,
        r2=r2,
    )


def _select_shift_fraction(targets: Float32Array, r2: float, *, is_classifier: bool) -> float:
    """Return the fraction of its leave-one-out shift that a row takes."""
    if not is_classifier:
        return 1.0 if r2 < _MAX_SHIFTED_R2 else 0.0
    has_large_class = targets.sum(axis=0).max() >= _MIN_LARGE_CLASS_SIZE
    return 1.0 if has_large_class else _SMALL_CLASS_SHIFT_FRACTION


def _has_interactions(terms: csr_array, points: Float32Array, targets: Float32Array) -> bool:
    """Return whether the tabular `points` fit `targets` much better than the additive `terms`.

    The points were fitted to these rows, so both errors are measured on them.
    """
    term_error, point_error = (
        (design @ solve_ridge(design, targets, [_INTERACTION_PENALTY]) - targets).var(axis=0).sum()
        for design in (DesignMatrix(terms, points[:, :0]), DesignMatrix(terms[:, :0], points))
    )
    return bool(term_error - point_error > _MIN_INTERACTION_R2 * targets.var(axis=0).sum())
