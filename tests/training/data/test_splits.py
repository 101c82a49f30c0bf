"""Grouping of duplicate rows, and the training, validation and test split."""

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve import TableError
from knnserve.io import convert_frame_to_table
from knnserve_training.columns import ColumnOptions, build_dataset
from knnserve_training.data.splits import assign_folds, group_rows, split_rows
from tests.training.support import (
    build_frame,
    has_note,
    load_wine_table,
    make_blobs_table,
    make_linear_table,
    select_held_out_rows,
    train_quick_model,
)


def make_specimen_table(specimen_count=60, replicate_count=5):
    """Return clusters of near-identical replicates, with labels independent of the features."""
    rng = np.random.default_rng(0)
    specimen_ids = np.repeat(np.arange(specimen_count), replicate_count)
    features = rng.normal(size=(specimen_count, 4))[specimen_ids] + rng.normal(
        0, 0.01, (len(specimen_ids), 4)
    )
    labels = rng.choice(["a", "b"], specimen_count)[specimen_ids]
    return build_frame(features, labels).assign(
        specimen_id=[f"s{number}" for number in specimen_ids]
    )


def test_duplicates_are_not_split_across_partitions():
    frame = pd.concat([make_blobs_table([40, 40], class_separation=0)] * 4, ignore_index=True)
    trained = train_quick_model(frame)
    assert set(select_held_out_rows(trained, frame)["x0"]).isdisjoint(
        trained.model.state.reference_values[:, 0]
    )
    assert trained.card["data"]["repeated_rows"] == 240
    assert trained.card["test"]["accuracy"] < 0.8
    assert trained.model.state.outlier_scores.min() > 0


def test_duplicates_match_across_nan_and_zero_signs():
    values = np.array([[0.0, np.nan], [-0.0, -np.nan], [np.nan, 0.0], [1, 2], [2, 1]])
    assert group_rows(values, np.zeros(5), None).groups.tolist() == [0, 0, 1, 2, 3]


def test_duplicates_merge_groups():
    values = np.array([[1.0], [2], [2], [3], [4]])
    assert group_rows(values, np.zeros(5), np.array([7, 7, 8, 8, 9])).groups.tolist() == [
        0,
        0,
        0,
        0,
        1,
    ]


def test_duplicates_do_not_merge_all_groups():
    rng = np.random.default_rng(0)
    group_ids, values = np.repeat(np.arange(20), 10), rng.integers(300, size=(200, 1)) / 1
    assert group_rows(values, np.zeros(200), group_ids).groups.tolist() == group_ids.tolist()


@pytest.mark.parametrize("seed", range(8))
def test_uneven_groups_produce_expected_test_fraction(seed):
    site = np.repeat(np.arange(24), [60] * 4 + [4] * 20)
    table = convert_frame_to_table(make_linear_table(len(site)).assign(site=site))
    dataset = build_dataset(table, ColumnOptions(target="y", group="site"))
    split = split_rows(dataset, dataset.groups, seed)
    assert not split.warnings
    assert set(site[split.test_indices]).isdisjoint(site[split.reference_indices])


def test_unexpected_test_fraction_is_first_note():
    frame = make_linear_table(200).assign(site=[0] * 186 + list(range(1, 15)))
    notes = train_quick_model(frame, group="site").card["notes"]
    assert notes[0].startswith("The test set has 3 of the 200 rows")


def test_independent_duplicates_are_not_grouped():
    features = np.random.default_rng(0).integers(2, size=(400, 2))
    trained = train_quick_model(build_frame(features, features[:, 0] ^ features[:, 1]))
    assert trained.card["rows"]["test"] == 60
    assert trained.card["test"]["accuracy"] == 1
    assert has_note(trained, "treated as independent samples")


@pytest.mark.parametrize("options", [{}, {"group": "specimen_id", "search": "quick"}])
def test_grouped_replicates_do_not_inflate_scores(options):
    frame = make_specimen_table()
    trained = knnserve.train(frame, "y", space="standard", all_rows=False, **options)
    test_ids = select_held_out_rows(trained, frame)["specimen_id"]
    assert set(test_ids.value_counts()) == {5}
    assert max(candidate["accuracy"] for candidate in trained.card["candidates"]) < 0.9
    outlier_scores = trained.model.state.outlier_scores
    assert outlier_scores.min() > 0.1 * np.median(outlier_scores)
    low, high = trained.card["test"]["intervals"]["accuracy"]
    assert high - low > 0.45  # The effective sample size is 9 specimens, not 45 rows.


def test_no_group_disables_grouping():
    assert train_quick_model(make_specimen_table(), no_group=True).card["test"]["accuracy"] > 0.95


def test_few_groups_with_mixed_classes_are_split():
    frame = make_blobs_table([60, 60]).assign(site=list("pqrs") * 30)
    trained = knnserve.train(frame, "y", group="site", all_rows=False)
    assert select_held_out_rows(trained, frame)["site"].nunique() == 1
    assert trained.card["rows"]["test"] == 30


def test_folds_are_grouped_and_stratified():
    groups = np.repeat(np.arange(50), 2)
    targets = (groups < 10).astype(float)
    folds = assign_folds(targets, 2, groups, 5, np.random.default_rng(0))
    assert (folds[::2] == folds[1::2]).all()
    assert np.bincount(folds, targets).tolist() == [4] * 5


@pytest.mark.parametrize("search", ["quick", "thorough"])
def test_reference_set_includes_rare_classes(search):
    trained = knnserve.train(
        make_blobs_table([40, 30, 4, 2, 1]), "y", search=search, all_rows=False
    )
    assert trained.card["data"]["class_counts"]["test"][2:] == [1, 0, 0]
    assert trained.model.classes == list("abcde")
    assert trained.card["uncalibrated_classes"] == list("cde")
    assert has_note(trained, 'excluded from the test set: "d", "e"')


def test_sparse_feature_has_value_in_reference_set():
    frame = make_blobs_table([30, 30])
    frame.loc[select_held_out_rows(train_quick_model(frame), frame).index[:2], "rare"] = [5.0, 6.0]
    assert train_quick_model(frame, keep=["rare"]).card["features"][-1]["observed"] == [5, 5]


@pytest.mark.parametrize("search", ["quick", "thorough"])
def test_k_is_capped_by_row_count(search):
    frame = make_blobs_table([5, 5], class_separation=9)
    trained = knnserve.train(frame, "y", search=search)
    assert max(candidate["k"] for candidate in trained.card["candidates"]) < 8
    assert has_note(trained, "No sample can be flagged")
    capped_trained = knnserve.train(frame, "y", search=search, k=50)
    assert capped_trained.model.k <= 8
    assert has_note(capped_trained, "K was capped")


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (make_blobs_table([4, 4]), {}, "at least 10 labelled rows, found 8"),
        (make_blobs_table([30]), {}, '"y"'),
        (make_blobs_table([2] * 8), {"task": "classification"}, "too few rows"),
        (
            make_blobs_table([20, 20]).assign(site=["p", "q"] * 20),
            {"group": "site"},
            "found 2 groups",
        ),
    ],
)
def test_unsplittable_table_is_rejected(frame, options, message):
    with pytest.raises(TableError, match=message):
        train_quick_model(frame, **options)


def test_user_wine_table_has_builtin_split_but_is_not_public():
    builtin_trained, user_trained = (
        knnserve.train(),
        train_quick_model(load_wine_table(), name="wine"),
    )
    assert (
        user_trained.model.state.row_numbers.tolist()
        == builtin_trained.model.state.row_numbers.tolist()
    )
    assert user_trained.card["public"] is False
