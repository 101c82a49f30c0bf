"""Explanations, compared with the Shapley formula evaluated on the scikit-learn Pipeline."""

import pickle
from math import comb

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.explain import games, shapley
from knnserve.explain.background import MIN_CLUSTER_SIZE, get_background
from knnserve_training.settings import EMBEDDING_NAMES
from tests.support import WINE_SAMPLE, make_mixed_table, make_regression_table


def compute_exact_shapley_values(coalition_values):
    """Return the Shapley values for `coalition_values`, which is indexed by membership bitmask."""
    player_count = len(coalition_values).bit_length() - 1
    bitmasks = np.arange(len(coalition_values))
    sizes = np.array([int(bitmask).bit_count() for bitmask in bitmasks])
    weights = np.array(
        [1 / (player_count * comb(player_count - 1, size)) for size in range(player_count)]
    )
    masks_without_player = [
        (1 << player, bitmasks[bitmasks >> player & 1 == 0]) for player in range(player_count)
    ]
    return [
        weights[sizes[masks]] @ (coalition_values[masks + bit] - coalition_values[masks])
        for bit, masks in masks_without_player
    ]


def explain_with_pipeline(trained, sample, prediction):
    """Return the base value and exact contributions for `sample`, using `trained.pipeline`."""
    model, names = trained.model, trained.model.schema.names
    coalitions = np.arange(1 << len(names))[:, None] >> np.arange(len(names)) & 1 == 1
    background_rows = [
        [
            feature.decode_value([value])
            for feature, value in zip(model.schema.features, row, strict=True)
        ]
        for row in get_background(model).values.tolist()
    ]
    values = np.where(
        coalitions, sample[list(names)].to_numpy(), np.array(background_rows, object)[:, None]
    )
    frame = pd.DataFrame(values.reshape(-1, len(names)), columns=names).infer_objects()
    if model.classes:
        coalition_values = trained.pipeline.predict_proba(frame)[:, model.classes.index(prediction)]
    else:
        coalition_values = trained.pipeline.predict(frame)
    coalition_values = get_background(model).cluster_weights @ coalition_values.reshape(
        len(background_rows), -1
    )
    return coalition_values[0], compute_exact_shapley_values(coalition_values)


def assert_contributions_are_exact(trained, samples):
    for (_, sample), explanation in zip(
        samples.iterrows(), trained.model.explain(samples), strict=True
    ):
        base, contributions = explain_with_pipeline(trained, sample, explanation["prediction"])
        assert explanation["base"] == pytest.approx(base, abs=1e-7)
        assert list(explanation["contributions"].values()) == pytest.approx(contributions, abs=1e-7)


def make_wide_table(feature_count, row_count=200):
    values = np.random.default_rng(feature_count).normal(size=(row_count, feature_count))
    return pd.DataFrame(values).add_prefix("x").assign(y=3 * values[:, 0] + values[:, 1] ** 2)


@pytest.mark.parametrize("embedding_name", EMBEDDING_NAMES)
def test_contributions_are_exact_in_every_embedding(embedding_name):
    trained = knnserve.train(make_mixed_table(), "kind", categorical="grade", space=embedding_name)
    assert_contributions_are_exact(
        trained, make_mixed_table(4, seed=3).assign(gappy=[np.nan, 0.2, 0.5, 0.9])
    )


@pytest.mark.parametrize("feature_count", [2, 10])
def test_regression_contributions_are_exact(feature_count):
    table = make_wide_table(feature_count)
    assert_contributions_are_exact(knnserve.train(table[2:], "y", search="quick"), table[:2])


def test_sampled_contributions_approximate_exact_values():
    trained = knnserve.train()
    (explanation,) = trained.model.explain([WINE_SAMPLE])
    _, exact_values = explain_with_pipeline(
        trained, pd.Series(WINE_SAMPLE), explanation["prediction"]
    )
    error = np.subtract(list(explanation["contributions"].values()), exact_values)
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(exact_values)


@pytest.mark.parametrize("player_count", [0, 1, 2, 3, 9, 10, 11, 16, 64, 100, 101, 300])
def test_design_is_exact_for_pairwise_game_within_budget(player_count):
    interactions = np.random.default_rng(player_count).normal(size=(player_count, player_count))
    coalitions, compute_shapley_values = shapley.build_coalition_design(
        player_count, shapley.compute_coalition_budget(max(player_count, 1))
    )
    assert len(coalitions) <= shapley.compute_coalition_budget(max(player_count, 1))
    coalition_values = 7 + ((coalitions @ interactions) * coalitions).sum(axis=1)
    np.testing.assert_allclose(
        compute_shapley_values(coalition_values),
        (interactions + interactions.T).sum(axis=1) / 2,
        atol=1e-6,
    )


@pytest.mark.parametrize("feature_count", [20, 120])
def test_sampled_contributions_are_deterministic_and_sum_to_prediction(feature_count):
    table = make_wide_table(feature_count)
    model = knnserve.train(table[3:], "y", space="weighted").model
    explanations = model.explain(table[:3])
    assert pickle.loads(pickle.dumps(model)).explain(table[2:3]) == explanations[2:]
    for entry, value in zip(explanations, model.predict(table[:3]), strict=True):
        assert entry["prediction"] == value
        assert entry["base"] + sum(entry["contributions"].values()) == pytest.approx(value)
    assert (
        pd.DataFrame(entry["contributions"] for entry in explanations).abs().sum().idxmax() == "x0"
    )


def test_background_aggregates_clusters_without_exposing_rows():
    model = knnserve.train(make_regression_table(60), "price", search="quick").model
    background = get_background(model)
    assert len(background.values) > 1
    assert (background.cluster_weights * 60).round().min() >= MIN_CLUSTER_SIZE
    assert not (background.values[:, None] == model.state.reference_values).all(axis=2).any()


def test_unusual_lists_outlier_features_by_decreasing_effect(wine_file):
    samples = [
        WINE_SAMPLE,
        WINE_SAMPLE | {"ash": 4.9},
        WINE_SAMPLE | {"hue": 2.2, "magnesium": 250},
    ]
    explanations = knnserve.load(wine_file).explain(samples)
    assert [entry["unusual"] for entry in explanations] == [[], ["ash"], ["magnesium", "hue"]]


def test_contrast_is_nearest_row_of_another_class(mixed_file):
    model, table, samples = (
        knnserve.load(mixed_file),
        make_mixed_table(),
        make_mixed_table(40, seed=1),
    )
    explanations = model.explain(samples)
    distances, row_numbers = model.kneighbors(samples, len(table))
    for entry, sample_distances, sample_rows in zip(
        explanations, distances, row_numbers, strict=True
    ):
        rank = np.argmax(table["kind"].to_numpy()[sample_rows] != entry["prediction"])
        expected = sample_rows[rank], table["kind"][sample_rows[rank]], sample_distances[rank]
        assert tuple(entry["contrast"].values())[:3] == expected
        assert rank < model.k or entry["contrast"]["weight"] == 0


def test_predict_table_explanations_match_explain(mixed_file):
    model, samples = knnserve.load(mixed_file), make_mixed_table(4, seed=1)
    output_table = model.predict_table(
        samples.assign(ripe=["?!", *samples["ripe"][1:]]), explain=True
    )
    assert output_table.loc[0, "base":].isna().all()
    for (_, row), entry in zip(
        output_table[1:].iterrows(), model.explain(samples[1:]), strict=True
    ):
        assert (row["base"], row["contrast_row"]) == (entry["base"], entry["contrast"]["row"])
        assert row.filter(like="contribution_").tolist() == list(entry["contributions"].values())


@pytest.mark.parametrize("coalition_budget", [256, 400])
def test_pilot_is_exact_for_pairwise_game(coalition_budget):
    for player_count in range(70):
        interactions = np.random.default_rng(player_count).normal(size=(player_count, player_count))
        design = shapley.build_coalition_design(player_count, coalition_budget)
        pilot = shapley.build_pilot_design(player_count, coalition_budget, is_reduced=True)
        coalitions = design.coalitions[pilot.mask]
        coalition_values = 7 + ((coalitions @ interactions) * coalitions).sum(axis=1)
        (values,), (variance,) = pilot.estimate_values(coalition_values[None])
        expected = (interactions + interactions.T).sum(axis=1) / 2
        np.testing.assert_allclose(values, expected, atol=1e-6)
        assert variance == pytest.approx(0, abs=1e-12)


def test_pilot_variance_predicts_squared_error():
    design = shapley.build_coalition_design(16, 256)
    pilot = shapley.build_pilot_design(16, 256, is_reduced=True)
    # In each game, only coalitions with three given players have a value, which they share equally.
    is_required = np.random.default_rng(0).permuted(np.tile(np.arange(16) < 3, (500, 1)), axis=1)
    coalition_values = 1.0 * (1 * is_required @ design.coalitions[pilot.mask].T == 3)
    values, variances = pilot.estimate_values(coalition_values)
    assert pilot.mask.mean() < 0.3
    assert 0.5 < variances.sum() / ((values - is_required / 3) ** 2).sum() < 2


@pytest.mark.parametrize("has_classes", [False, True])
def test_softmax_contributions_are_close_to_those_of_all_coalitions(has_classes, monkeypatch):
    table = make_wide_table(12, 400)
    if has_classes:
        table["y"] = table["y"] > 1
    model = knnserve.train(table[3:], "y", space="neural", k=127, weights="softmax").model
    explanations = model.explain(table[:3])
    monkeypatch.setattr(games, "is_vote_smooth", lambda model: False)
    for actual, expected in zip(explanations, model.explain(table[:3]), strict=True):
        values, expected_values = (
            [*entry["contributions"].values()] for entry in (actual, expected)
        )
        assert actual["base"] == pytest.approx(expected["base"], abs=1e-12)
        assert sum(values) == pytest.approx(sum(expected_values), abs=1e-12)
        error = np.linalg.norm(np.subtract(values, expected_values))
        assert 0 < error < 0.02 * np.linalg.norm(expected_values)
