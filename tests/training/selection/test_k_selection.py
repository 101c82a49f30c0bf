"""The reduction of k for multiclass models with text or vector features."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve_training.selection.candidates import Candidate, CandidateResult
from knnserve_training.selection.k_selection import reduce_wide_k


def build_results(errors_by_k):
    return {
        Candidate("neural", k, "softmax"): CandidateResult(
            metrics={"accuracy": 1 - error_rate},
            loss=1 / k,
            standard_error=0.0,
            brier_score=brier_score,
            distance_scale=1.0,
            probabilities=None,
        )
        for k, (brier_score, error_rate) in errors_by_k.items()
    }


@pytest.mark.parametrize(
    ("errors_by_k", "expected_k"),
    [
        ({31: (0.2, 0.1), 63: (0.204, 0.101), 127: (0.2, 0.1), 511: (0.2, 0.1)}, 63),
        ({63: (0.21, 0.1), 127: (0.204, 0.1), 511: (0.2, 0.1)}, 127),
        ({63: (0.2, 0.105), 511: (0.2, 0.1)}, 511),
        ({63: (0.1, 0.05), 15: (0.2, 0.1)}, 15),
    ],
)
def test_k_is_reduced_only_within_both_tolerances(errors_by_k, expected_k):
    results = build_results(errors_by_k)
    assert reduce_wide_k(list(results)[-1], results).k == expected_k


def test_k_is_not_reduced_to_an_overconfident_vote():
    results = build_results(dict.fromkeys([63, 127, 511], (0.4, 0.3)))
    results = {
        candidate: replace(result, overconfidence=excess)
        for (candidate, result), excess in zip(results.items(), [0.04, 0.02, 0.01], strict=True)
    }
    assert reduce_wide_k(list(results)[-1], results).k == 127


def test_a_few_mislabelled_vectors_do_not_select_the_largest_k():
    rng = np.random.default_rng(0)
    labels = np.arange(480) % 4
    vectors = 8 * np.eye(4, 8)[labels] + rng.normal(size=(480, 8))
    labels[:8] = (labels[:8] + 1) % 4
    frame = pd.DataFrame({"vector": list(vectors), "y": np.array([*"abcd"])[labels]})
    trained = knnserve.train(frame, "y", space="standard")
    assert min(trained.card["candidates"], key=lambda entry: entry["loss"])["k"] >= 255
    assert trained.model.k == 63
    assert "with K then reduced from" in trained.card["selection"]
