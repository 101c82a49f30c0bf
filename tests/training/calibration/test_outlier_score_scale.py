"""The factor that converts a fold's outlier scores to those of the final embedding."""

import numpy as np
import pytest

from knnserve.inference.voting import VoteConfig
from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import Linear
from knnserve_training.calibration.out_of_fold import estimate_embedding_scale
from knnserve_training.data.dataset import TrainingSet


def test_scale_is_not_reduced_by_a_direction_in_which_collinear_rows_do_not_vary():
    numbers = np.random.default_rng(0).normal(size=300)
    rows = TrainingSet(
        values=np.column_stack([numbers, numbers]),
        targets=numbers,
        groups=np.arange(300),
        category_counts=np.zeros(2, np.int64),
        has_missing_category=np.zeros(2, bool),
        class_count=0,
    )
    fold_embedding = Embedding((Linear(np.array([[1.0, 50.0], [1.0, -50.0]])),))
    final_matrix = np.array([[3.0, 0.0], [3.0, 0.0]])
    vote_parameters = VoteConfig(5, "softmax").to_parameters(0)

    scale = estimate_embedding_scale(
        fold_embedding, Embedding((Linear(final_matrix),)), rows, vote_parameters
    )

    assert scale == pytest.approx(3)
