"""End-to-end tests of the neural embedding."""

import numpy as np
import pandas as pd
import pytest

import knnserve
from tests.training.support import train_quick_model


def make_orders(row_count, seed):
    """Return a table whose target is a step function plus one of 400 shop effects."""
    rng, shop_effects = np.random.default_rng(seed), np.random.default_rng(9).normal(size=400)
    shop, (size, age, noise) = rng.integers(400, size=row_count), rng.uniform(1, 2, (3, row_count))
    y = 4.0 * ((size > 1.5) & (age < 1.6)) + shop_effects[shop] + rng.normal(0, 0.1, row_count)
    shops = [f"s{shop_index}" for shop_index in shop]
    return pd.DataFrame({"size": size, "age": age, "noise": noise, "shop": shops, "y": y})


@pytest.fixture(scope="module")
def trained():
    return train_quick_model(
        make_orders(2500, 0), space="neural", weights="softmax", k=31, tolerate="all"
    )


def test_neural_embedding_learns_step_function_and_category_effects(trained):
    samples = make_orders(500, 1)
    # Learning only the step function or only the shop effects gives an RMSE of at least 1.
    assert np.sqrt(((trained.model.predict(samples) - samples["y"]) ** 2).mean()) < 0.75


def test_pipeline_matches_model_and_output_width_is_bounded(trained, tmp_path):
    samples = make_orders(100, 2).drop(columns="y")
    samples.loc[0, "shop"], samples.loc[1, "size"] = "new", np.nan
    trained.save(tmp_path / "model.joblib")
    model = knnserve.load(tmp_path / "model.joblib")
    np.testing.assert_allclose(trained.pipeline.predict(samples), model.predict(samples), atol=1e-5)
    assert model.state.embedding.output_width <= 32


def test_out_of_range_value_in_ignored_feature_is_outlier(trained):
    samples = make_orders(100, 3)
    assert knnserve.evaluate(trained.model, samples)["outliers"] < 0.06
    assert (
        knnserve.evaluate(trained.model, samples.assign(noise=samples["noise"] * 10))["outliers"]
        == 1
    )
