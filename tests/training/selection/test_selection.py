"""Tests of the hyperparameter search and its cross-validation."""

import numpy as np
import pytest
from sklearn.datasets import make_friedman1

import knnserve
from knnserve import KnnserveError
from knnserve.utils import parallel
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.wine import load_wine_dataset
from knnserve_training.metric_learning.standard import fit_standard_embedding
from knnserve_training.selection import cross_validation, hyperparameter_search
from knnserve_training.selection.candidates import evaluate_candidates
from knnserve_training.settings import TrainingSettings
from tests.training.support import (
    build_frame,
    has_note,
    load_wine_table,
    make_blobs_table,
    make_linear_table,
    select_held_out_rows,
    train_quick_model,
)


def test_default_search_is_thorough_and_selects_embedding_of_minimum_loss():
    card = knnserve.train(load_wine_table(), "y").card
    assert card["search"] == "thorough"
    assert {candidate["space"] for candidate in card["candidates"]} == {
        "neural",
        "standard",
        "blended",
    }
    assert max(candidate["k"] for candidate in card["candidates"]) == 149
    assert card["selected"]["space"] == min(card["candidates"], key=lambda c: c["loss"])["space"]


def test_thorough_search_selects_smallest_k_within_half_a_percent_of_minimum_loss():
    card = knnserve.train(
        make_blobs_table([300, 300], class_separation=0.7), "y", space="standard"
    ).card
    losses = {candidate["k"]: candidate["loss"] for candidate in card["candidates"]}
    eligible_k_values = [k for k, loss in losses.items() if loss <= 1.005 * min(losses.values())]
    assert card["selected"]["k"] == min(eligible_k_values)
    assert min(losses) < card["selected"]["k"] < min(losses, key=losses.get)


def test_learned_embedding_downweights_noise_features():
    table = load_wine_table()
    noise = np.random.default_rng(0).normal(size=(178, 50))
    frame = build_frame(np.hstack([table.drop(columns="y"), noise]), table["y"])
    card = knnserve.train(frame, "y").card
    (best_entry,) = (c for c in card["candidates"] if card["selected"].items() <= c.items())
    assert best_entry["accuracy"] > 0.93
    assert sum(feature["weight"] for feature in card["features"][:13]) > 0.6


def test_thorough_search_outperforms_quick_search_on_regression():
    frame = build_frame(*make_friedman1(400, noise=0.5, random_state=0))
    assert (
        knnserve.train(frame, "y").card["test"]["rmse"]
        < 0.8 * train_quick_model(frame).card["test"]["rmse"]
    )


def test_embedding_is_not_fitted_to_validation_rows():
    rng = np.random.default_rng(0)
    frame = build_frame(rng.normal(size=(120, 140)), rng.permutation(120) % 2)
    trained = knnserve.train(frame, "y", space=["discriminant", "neural"])
    assert max(candidate["accuracy"] for candidate in trained.card["candidates"]) < 0.68
    # Prediction sets calibrated on the embedding's training rows would each contain one class.
    assert trained.card["test"]["coverage"]["mean_size"] > 1.5


def test_model_version_is_independent_of_core_count():
    frame, versions = make_blobs_table([200, 200]), set()
    try:
        for process_count in (1, 1000):
            parallel.set_process_count(process_count)
            versions.add(knnserve.train(frame, "y", space="neural").card["version"])
    finally:
        parallel.set_process_count(1)
    assert len(versions) == 1


def test_large_table_validates_on_one_fold_and_retains_all_rows(monkeypatch):
    monkeypatch.setattr(cross_validation, "_MIN_VALIDATION_ROWS", 100)
    monkeypatch.setattr(cross_validation, "_MIN_VALIDATION_CLASS_ROWS", 10)
    monkeypatch.setattr(hyperparameter_search, "_MIN_ROWS_TO_REUSE_FOLD", 500)
    trained = knnserve.train(
        make_blobs_table([600, 400], class_separation=4), "y", space="discriminant"
    )
    assert trained.card["selection"].startswith("1 of the folds of 5-fold cross-validation on 170 ")
    assert trained.card["rows"]["reference"] == 1000
    assert trained.card["test"]["accuracy"] > 0.93


def test_out_of_fold_search_returns_only_reference_rows_of_other_groups():
    dataset = load_wine_dataset()
    training_set = TrainingSet.from_dataset(dataset, np.arange(178) // 2)
    fold = cross_validation.Fold(
        validation_indices=np.arange(90, 178), train_indices=np.arange(40, 100)
    )
    neighbors = cross_validation.find_out_of_fold_neighbors(
        training_set, [fold], [fit_standard_embedding(training_set)], np.array([90, 150]), 60
    )
    assert set(neighbors.indices[0]) == {-1, *range(40, 100)} - {90, 91}
    assert set(neighbors.indices[1]) == set(range(40, 100))


@pytest.mark.parametrize("class_sizes", [[130, 30], [40, 40, 40]])
def test_renaming_classes_does_not_change_predictions(class_sizes):
    frame, samples = (
        make_blobs_table(class_sizes, class_separation=1.5),
        make_blobs_table([100, 100], seed=1),
    )
    names = {"a": 9, "b": 5, "c": 7}
    first = knnserve.train(frame, "y").model
    second = knnserve.train(frame.assign(y=frame["y"].map(names)), "y").model
    assert [names[label] for label in first.predict(samples)] == second.predict(samples).tolist()
    order = np.argsort([names[label] for label in first.classes])
    np.testing.assert_array_equal(
        first.predict_proba(samples)[:, order], second.predict_proba(samples)
    )


@pytest.mark.parametrize("search", ["quick", "thorough"])
def test_options_restrict_candidates(search):
    card = knnserve.train(search=search, k=[4, 8], weights="distance", space="whitened").card
    candidates = [(c["space"], c["k"], c["weights"]) for c in card["candidates"]]
    assert candidates == [("whitened", 4, "distance"), ("whitened", 8, "distance")]


def test_quick_regression_selects_by_rmse_and_reports_mean_baseline():
    frame = make_linear_table(300)
    trained = train_quick_model(frame)
    card, test = trained.card, select_held_out_rows(trained, frame)
    assert card["selected"].items() <= min(card["candidates"], key=lambda c: c["rmse"]).items()
    for scores, predicted in (
        (card["test"], trained.model.predict(test)),
        (card["baseline"], frame["y"].drop(test.index).mean()),
    ):
        assert scores["rmse"] == pytest.approx(((test["y"] - predicted) ** 2).mean() ** 0.5, 1e-5)
    histogram = card["test"]["predicted_vs_actual"]
    edges = histogram["edges"]
    assert (
        np.histogram2d(test["y"], trained.model.predict(test), [edges] * 2)[0].tolist()
        == histogram["counts"]
    )
    assert (card["task"], card["classes"]) == ("regression", [])


def test_card_reports_model_that_does_not_outperform_baseline():
    trained = train_quick_model(make_blobs_table([270, 30], class_separation=0), k=1)
    assert trained.card["beats_baseline"] is False
    assert has_note(trained, "does not outperform its baseline")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search": "slow"}, "^search: expected one of quick, thorough"),
        ({"k": 0}, "^k:"),
        ({"k": 2.5}, "^k:"),
        ({"frame": make_blobs_table([900, 900]), "target": "y", "k": 1001}, "at most 1,000"),
        ({"weights": "equal"}, "^weights:"),
        ({"threshold": 1}, "^threshold: expected a number between 0 and 1"),
        ({"threshold": 0.3}, "^threshold: expected a target with two classes, found 3"),
        ({"cost": (5, 0)}, "^cost: expected two numbers above 0"),
        ({"cost": "5:1"}, "^cost: expected two numbers above 0"),
        ({"cost": (5, 1), "threshold": 0.2}, "^cost sets the threshold"),
        (
            {"frame": make_blobs_table([9, 9]), "target": "y", "positive": "c"},
            'expected "a" or "b"',
        ),
        ({"space": "pca"}, "^space:"),
        ({"target": "y"}, "require a DataFrame"),
        ({"frame": [[1, 2]]}, "expected a pandas or Polars DataFrame"),
    ],
)
def test_train_rejects_invalid_options(options, message):
    with pytest.raises(KnnserveError, match=message):
        knnserve.train(**options)


def test_neural_embedding_is_refitted_with_test_rows_after_evaluation():
    frame = make_linear_table(80)
    without_test_rows = knnserve.train(frame, "y", space="neural", all_rows=False)
    assert not has_note(without_test_rows, "refitted on all rows")
    modified = frame.assign(
        x1=frame["x1"].where(frame.index.isin(without_test_rows.model.state.row_numbers), 1.5)
    )
    first, second = (knnserve.train(table, "y", space="neural") for table in (frame, modified))
    assert first.card["candidates"] == second.card["candidates"]
    assert has_note(second, "refitted on all rows")
    # The last dimension is a row's distance outside the embedding's training range.
    assert np.ptp(second.model.embed_values(second.model.state.reference_values)[:, -1]) < 1e-6
    assert second.card["test"]["rmse"] != first.card["test"]["rmse"]


def test_k_fold_reference_rows_equal_train_rows():
    plan = cross_validation.build_k_fold_plan(
        TrainingSet.from_dataset(load_wine_dataset(), np.arange(178)), 0
    )
    assert len(plan.folds) == 5
    for fold in plan.folds:
        assert set(fold.train_indices) == set(range(178)) - set(fold.validation_indices)


def test_duplicates_lower_distance_scale_only_if_targets_conflict():
    rng = np.random.default_rng(0)
    values = np.repeat(rng.random((150, 2)), 2, axis=0)

    def compute_scale_ratio(noise):
        training_set = TrainingSet(
            values=values,
            targets=np.sin(9 * values).sum(axis=1) + noise,
            groups=np.arange(300) // 2,
            category_counts=np.zeros(2, int),
            has_missing_category=np.zeros(2, bool),
            class_count=0,
        )
        settings, plan = (
            TrainingSettings(space="standard", k=31),
            cross_validation.build_k_fold_plan(training_set, 0),
        )
        selection = hyperparameter_search.select_hyperparameters(
            training_set, settings, validation_plan=plan
        )
        neighbors = cross_validation.find_out_of_fold_neighbors(
            training_set,
            plan.folds,
            [fit_standard_embedding(training_set)] * 5,
            plan.validation_indices,
            31,
        )
        ((_, result),) = evaluate_candidates(
            "standard",
            neighbors,
            training_set.targets,
            training_set,
            k_values=[31],
            weight_functions=["softmax"],
        )
        return (
            selection.candidate_results[selection.best_candidate].distance_scale
            / result.distance_scale
        )

    assert compute_scale_ratio(np.repeat(rng.normal(0, 0.5, 150), 2)) == pytest.approx(1)
    assert compute_scale_ratio(np.tile([1, -1], 150)) < 0.8


def test_unreachable_rows_do_not_dominate_loss():
    training_set = TrainingSet(
        values=np.zeros((1000, 1)),
        targets=np.arange(1000.0) % 2,
        groups=np.arange(1000),
        category_counts=np.zeros(1, int),
        has_missing_category=np.zeros(1, bool),
        class_count=2,
    )

    def compute_losses(neighbor_classes):
        """Return the losses at k=3 and k=5 of 100 rows of class 0, given their neighbours."""
        neighbors = cross_validation.Neighbors(
            np.array(neighbor_classes), np.tile(np.arange(5.0), (100, 1))
        )
        results = evaluate_candidates(
            "",
            neighbors,
            np.zeros(100),
            training_set,
            k_values=[3, 5],
            weight_functions=["uniform"],
        )
        return [result.loss for _, result in results]

    low_entropy_classes, high_entropy_classes = [0, 0, 1, 0, 0], [0, 1, 1, 0, 0]
    assert (
        compute_losses([low_entropy_classes] * 98 + [[1] * 5] * 2)[1]
        < compute_losses([high_entropy_classes] * 100)[1]
    )
    # If only a larger k reaches the true class, the smaller k has the log loss of probability 0.
    loss_at_3, loss_at_5 = compute_losses([low_entropy_classes] * 98 + [[1, 1, 1, 1, 0]] * 2)
    assert loss_at_3 - loss_at_5 > 2 * 30 / 100
