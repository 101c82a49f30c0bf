"""Detection of label errors by `knnserve.audit`."""

import numpy as np
import pandas as pd
import pytest

import knnserve
from tests.support import make_regression_table, make_temporal_table

AUDIT_COLUMNS = ["row", "suggested", "doubt", "suspect", "disagrees_with"]


def make_cluster_table(row_count=120):
    rng = np.random.default_rng(0)
    class_indices = np.arange(row_count) % 3
    values = rng.normal(size=(row_count, 3)) + 8 * np.eye(3)[class_indices]
    return pd.DataFrame(values, columns=[*"abc"]).assign(kind=np.array([*"xyz"])[class_indices])


@pytest.fixture(scope="module")
def mislabeled_audit():
    """Audit a table whose rows 3 and 40 are mislabelled, 5 is unlabelled and 120 duplicates 7."""
    frame = pd.concat(
        [make_cluster_table(), make_cluster_table().iloc[[7]].assign(kind="z")], ignore_index=True
    )
    frame.loc[[3, 40, 5], "kind"] = "y", "x", None
    frame.index += 1000
    return frame, knnserve.audit(frame, "kind")


def test_mislabeled_rows_rank_first_with_correct_suggestions(mislabeled_audit):
    result = mislabeled_audit[1]
    suspects = result[result["suspect"]]
    assert dict(zip(suspects["row"], suspects["suggested"], strict=True)) == {
        3: "x",
        40: "y",
        120: "y",
    }
    assert result["suspect"].iloc[:3].all()
    assert result["doubt"].dropna().is_monotonic_decreasing
    assert result["doubt"].dropna().between(0, 1).all()


def test_audit_preserves_table_and_ranks_unlabeled_rows_last(mislabeled_audit):
    frame, result = mislabeled_audit
    assert [*result] == [*frame, *AUDIT_COLUMNS]
    pd.testing.assert_frame_equal(result[[*frame]].sort_index(), frame)
    assert (result["row"] == result.index - 1000).all()
    assert result.iloc[-1][["row", "suspect"]].tolist() == [5, False]
    assert result.iloc[-1][["suggested", "doubt"]].isna().all()


def test_conflicting_duplicates_reference_each_other(mislabeled_audit):
    assert mislabeled_audit[1].set_index("row")["disagrees_with"].dropna().to_dict() == {
        7: 120,
        120: 7,
    }


def test_duplicate_majority_overrides_neighbors():
    frame = make_cluster_table(27)
    frame = pd.concat([frame, frame.iloc[[0, 0]].assign(kind="z")], ignore_index=True)
    result = knnserve.audit(frame, "kind")
    assert result.loc[0, ["suspect", "suggested"]].tolist() == [True, "z"]


def test_duplicates_and_group_are_excluded_from_neighbors():
    rng = np.random.default_rng(0)
    frame = make_cluster_table(45).assign(specimen=range(45))
    frame.loc[[0, 1], "kind"] = "z"
    frame = frame.loc[frame.index.repeat(4)].reset_index(drop=True)
    frame.loc[4:, [*"abc"]] += rng.normal(0, 0.01, (176, 3))
    result = knnserve.audit(frame, "kind", group="specimen")
    assert sorted(result["row"][result["suspect"]]) == [*range(8)]


def test_unpredictable_rare_class_is_mostly_not_flagged():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(600, 3)), columns=[*"abc"])
    frame["fraud"] = rng.random(600) < 0.03 * np.exp(frame["a"] / 2)
    assert knnserve.audit(frame, "fraud")["suspect"].sum() <= frame["fraud"].sum() / 3


def test_corrupted_targets_are_flagged_without_biasing_suggestions():
    clean_frame = make_regression_table(200)
    frame = clean_frame.copy()
    frame.loc[[4, 9, 30], "price"] = frame["price"][4] * 10, -frame["price"][9], 999_999_999
    result = knnserve.audit(frame, "price")
    assert sorted(result["row"][result["suspect"]]) == [4, 9, 30]
    assert (result["suggested"] - clean_frame["price"]).abs().max() < 80


def test_target_inconsistent_with_date_ranks_first():
    frame = make_temporal_table(200, trend=30)
    early_index = frame["day"].sort_values().index[10]
    frame.loc[early_index, "amount"] += 20
    assert knnserve.audit(frame, "amount").index[0] == early_index


def test_audit_is_deterministic_and_renames_colliding_columns():
    frame = make_cluster_table(24).rename(columns={"a": "doubt"})
    result = knnserve.audit(frame, "kind")
    assert [*result][-3] == "doubt_2"
    pd.testing.assert_frame_equal(result, knnserve.audit(frame, "kind"))


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (make_cluster_table(6), {}, "at least 10 labelled rows"),
        (make_cluster_table().assign(kind="x"), {}, "at least 2 distinct target values"),
        (make_cluster_table().assign(site=[0, 1] * 60), {"group": "site"}, "at least 3 groups"),
    ],
)
def test_audit_rejects_insufficient_table(frame, options, message):
    with pytest.raises(knnserve.TableError, match=message):
        knnserve.audit(frame, "kind", **options)
