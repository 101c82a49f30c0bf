"""Detection of the group column, and the group IDs of rows."""

import numpy as np
import pytest

from tests.training.columns.support import KIND_LABELS, ROW_COUNT, build_small_dataset


def test_repeated_id_is_group_column_unless_overridden():
    columns = {
        "replicate_id": range(6),
        "specimen": [f"S{row // 6}" for row in range(ROW_COUNT)],
        "kind": np.repeat(KIND_LABELS, 6),
    }
    dataset = build_small_dataset(columns)
    assert dataset.group_column_name == "specimen"
    assert dataset.groups.tolist() == [row // 6 for row in range(ROW_COUNT)]
    assert build_small_dataset(columns, no_group=True).groups is None
    assert build_small_dataset(columns, group=1).group_column_name == "replicate_id"


def test_placeholder_id_does_not_form_group():
    dataset = build_small_dataset({"order_id": [0] * 30 + [row // 2 + 1 for row in range(30)]})
    assert np.bincount(dataset.groups).max() == 2
    assert "except the 30" in dataset.notes[0]
    assert build_small_dataset({"order_id": [0] * 40 + list(range(1, 21))}).groups is None


def test_id_with_too_few_groups_per_class_is_not_group_column():
    dataset = build_small_dataset({"patient": range(10), "kind": "abcde"})
    assert dataset.groups is None
    assert "too few distinct values for a grouped split" in dataset.notes[0]


def test_missing_group_values_form_separate_groups():
    dataset = build_small_dataset({"site": ["a", "b", ""]}, group="site")
    assert len(set(dataset.groups)) == 2 + ROW_COUNT // 3


@pytest.mark.parametrize(
    ("name", "template"),
    [("FileName", "rec_{}.txt"), ("recording", "r{}"), ("source_file", "{}"), ("x", "a{}.wav")],
)
def test_file_or_recording_name_is_detected_as_group_column(name, template):
    dataset = build_small_dataset({name: [template.format(row // 6) for row in range(ROW_COUNT)]})
    assert (dataset.group_column_name, dataset.feature_names) == (name, ["size"])


@pytest.mark.parametrize(
    ("name", "template", "count"),
    [("file_type", "t{}", 10), ("page", "p{}.html", 10), ("file", "f{}", 8), ("x", "{}.csv", 2)],
)
def test_category_that_resembles_a_file_name_is_a_feature(name, template, count):
    assert name in build_small_dataset({name: map(template.format, range(count))}).feature_names
