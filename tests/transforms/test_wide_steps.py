"""Tests of the steps that select, append and normalise columns."""

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline

from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import Scale
from knnserve.transforms.wide_steps import AppendColumns, Normalize, SelectColumns
from knnserve_training.metric_learning.standard import scale_embedding


def make_step(step_type, *arrays):
    return step_type(*(np.array(array, np.float64) for array in arrays))


def test_normalize_changes_only_its_ranges():
    step = make_step(Normalize, [0, 3], [2, 5], [6])
    values = np.array(
        [[3, 4, 7, 0, -2, 9], [0, 0, np.nan, np.nan, np.nan, 1], [1e100, 0, 0, 1e-20, 0, 0]]
    )
    expected = [[0.6, 0.8, 7, 0, -1, 9], [0, 0, np.nan, 0, 0, 1], [1, 0, 0, 1e-20, 0, 0]]
    np.testing.assert_allclose(Embedding((step,)).transform(values), expected)
    np.testing.assert_allclose(step.to_sklearn().transform(values), expected)


def test_appended_columns_bypass_the_earlier_steps():
    values = np.random.default_rng(0).normal(size=(40, 5))
    select, scale = make_step(SelectColumns, [4, 0], [5]), make_step(Scale, [0, 0], [2, 3])
    append = make_step(AppendColumns, [1, 2, 3], [2])
    expected = values[:, [4, 0, 1, 2, 3]] * [2, 3, 1, 1, 1]
    np.testing.assert_allclose(Embedding((select, scale, append)).transform(values), expected)
    union = append.to_sklearn(make_pipeline(select.to_sklearn(), scale.to_sklearn()))
    np.testing.assert_allclose(union.transform(values), expected)


def test_embedding_that_ends_in_normalize_can_be_scaled():
    embedding = scale_embedding(Embedding((make_step(Normalize, [0], [2], [2]),)), 10)
    np.testing.assert_allclose(embedding.transform(np.array([[3.0, 4.0]])), [[6, 8]])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (make_step(SelectColumns, [3], [3]), "column_indices"),
        (make_step(AppendColumns, [-1], [3]), "column_indices"),
        (make_step(Normalize, [0], [4], [3]), "ranges"),
        (make_step(Normalize, [0, 1], [2, 3], [3]), "ranges"),
        (make_step(Normalize, [2], [1], [3]), "ranges"),
        (make_step(Normalize, [0, 1], [1], [3]), "equal length"),
    ],
)
def test_out_of_bounds_step_is_rejected(step, message):
    with pytest.raises(ValueError, match=message):
        Embedding((step,))
