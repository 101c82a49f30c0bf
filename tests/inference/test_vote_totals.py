"""The totals of the whole vote, compared with a brute-force count of the voting rows."""

import numpy as np
import pandas as pd
import pytest

from knnserve_training.settings import WEIGHT_FUNCTIONS
from tests.training.support import make_linear_table, train_quick_model

K, LABELS = 15, ["p", "q", "r"]
SAMPLES = pd.DataFrame({"a": [1, 1.3, 0.2, 3.9], "b": [1, 2.4, 3.1, 0.7]})


@pytest.fixture(scope="module")
def grid_table():
    """Return about 24 rows at each of 25 points, so that most votes end in a tie."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(5, size=(600, 2)) * 1.0, columns=["a", "b"])
    return table.assign(y=rng.choice(LABELS, 600), batch=rng.integers(100, size=600))


@pytest.fixture(scope="module", params=WEIGHT_FUNCTIONS)
def model(request, grid_table):
    options = {"k": K, "weights": request.param, "drop": "batch", "show": "batch"}
    return train_quick_model(grid_table, all_rows=True, **options).model


def get_class_columns(output, prefix):
    return output[[f"{prefix}_{label}" for label in LABELS]].to_numpy(float)


@pytest.mark.parametrize("neighbor_count", [1, K, 100])
@pytest.mark.parametrize("where", [(), "batch<90", "batch<30", "batch<1"])
def test_totals_include_unlisted_ties(model, grid_table, where, neighbor_count):
    output = model.predict_table(SAMPLES, proba=True, neighbors=neighbor_count, where=where)
    distances, rows = model.kneighbors(SAMPLES, len(grid_table), where=where)
    last_weights = model.predict_table(SAMPLES, neighbors=K, where=where)[[f"neighbor_{K}_weight"]]
    is_tied = (distances == distances[:, [K - 1]]) & (last_weights.to_numpy() > 0)
    is_voting = (rows >= 0) & ((np.arange(len(grid_table)) < K) | is_tied)
    row_labels = grid_table["y"].to_numpy(str)[rows]
    expected_counts = [(is_voting & (row_labels == label)).sum(axis=1) for label in LABELS]
    assert get_class_columns(output, "vote_count").T.tolist() == np.array(expected_counts).tolist()

    weights = output.filter(regex=r"neighbor_\d+_weight").fillna(0).to_numpy()
    expected_listed = [
        (weights * (row_labels[:, :neighbor_count] == label)).sum(axis=1) for label in LABELS
    ]
    listed_weights = get_class_columns(output, "vote_listed_weight")
    np.testing.assert_allclose(listed_weights.T, expected_listed, atol=1e-12)
    np.testing.assert_allclose(output["listed_weight"], listed_weights.sum(axis=1))
    class_weights = get_class_columns(output, "vote_weight")
    np.testing.assert_allclose(class_weights.sum(axis=1), 1)
    if not where:
        assert (class_weights == get_class_columns(output, "proba")).all()
    if neighbor_count == 100:
        np.testing.assert_allclose(listed_weights, class_weights, atol=1e-12)


def test_totals_are_zero_without_matching_rows(model):
    output = model.predict_table(SAMPLES, neighbors=2, same="a", where="batch>100")
    assert (output.filter(regex="^vote_|^listed_weight") == 0).all(axis=None)
    assert output["neighbor_1_weight"].isna().all()


def test_regression_neighbor_weights_reproduce_prediction():
    table = make_linear_table(200)
    model = train_quick_model(table, k=5, weights="softmax").model
    output = model.predict_table(table[:10], neighbors=5)
    weights, values = (output.filter(regex=rf"neighbor_\d_{key}") for key in ("weight", "value"))
    np.testing.assert_allclose((weights.to_numpy() * values).sum(axis=1), output["prediction"])
    np.testing.assert_allclose(output["listed_weight"], 1)
    assert output.filter(like="vote_").empty
