"""The choice of k. A smaller k is preferred, because its vote is faster and easier to review."""

from collections.abc import Mapping

from knnserve_training.selection.candidates import Candidate, CandidateResult

#: The fraction by which a smaller k may raise the loss.
_LOSS_TOLERANCE = 0.005
#: The amounts by which `reduce_wide_k` may worsen each of these measures.
_BRIER_TOLERANCE, _ACCURACY_TOLERANCE, _OVERCONFIDENCE_TOLERANCE = 0.005, 0.002, 0.015
#: Below this, encoding and tree traversal take most of the time, so a smaller k gains little.
_MIN_WIDE_K = 63


def select_smallest_k(results: Mapping[Candidate, CandidateResult]) -> Candidate:
    """Return the best embedding's smallest k whose loss is within `_LOSS_TOLERANCE` of it."""
    best = min(results, key=lambda candidate: results[candidate].metrics["loss"])
    max_loss = (1 + _LOSS_TOLERANCE) * results[best].loss
    eligible = [
        candidate
        for candidate, result in results.items()
        if candidate.space == best.space and result.loss <= max_loss
    ]
    return min(eligible, key=lambda candidate: (candidate.k, results[candidate].loss))


def reduce_wide_k(best: Candidate, results: Mapping[Candidate, CandidateResult]) -> Candidate:
    """Return the smallest k that predicts almost as well as `best`, for a multiclass wide model.

    An embedding of text or vectors gathers each class into a cluster, so a misclassified row's own
    class is absent from its neighbours until k exceeds the size of several classes. Log loss
    charges 36 for each such row, and therefore always prefers the largest k, at several times the
    search time. The Brier score is also a proper scoring rule, but is bounded. It barely
    changes when the absent classes' probability goes to the top class, so that is checked too.
    """
    max_brier_score = results[best].brier_score + _BRIER_TOLERANCE
    min_accuracy = results[best].metrics["accuracy"] - _ACCURACY_TOLERANCE
    max_overconfidence = results[best].overconfidence + _OVERCONFIDENCE_TOLERANCE
    eligible = [
        candidate
        for candidate, result in results.items()
        if (candidate.space, candidate.weights) == (best.space, best.weights)
        and candidate.k >= _MIN_WIDE_K
        and result.brier_score <= max_brier_score
        and result.metrics["accuracy"] >= min_accuracy
        and result.overconfidence <= max_overconfidence
    ]
    return min([best, *eligible], key=lambda candidate: candidate.k)
