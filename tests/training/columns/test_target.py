"""Parsing of the target column, and task inference."""

import pytest

from knnserve.errors import TableError
from tests.training.columns.support import (
    KIND_LABELS,
    ROW_COUNT,
    SHUFFLED_INDICES,
    SIZE_VALUES,
    build_small_dataset,
)


def test_inferred_classification_of_counts_adds_note():
    assert 'task="regression"' in build_small_dataset({"kind": range(10, 25)}).notes[0]
    assert not build_small_dataset({"kind": range(10, 25)}, task="classification").notes


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["NA", "None", "007"], ["007", "NA", "None"]),
        (["NA", "None"], ["NA", "None"]),
        (["007", "7"], ["007", "7"]),
        (["10", "2", "-1"], [-1, 2, 10]),
        (["1.0", "2.0", "NA"], [1, 2]),
        (["1", "2", "other"], ["1", "2", "other"]),
        (["True", "false"], [False, True]),
        (["梨", "Яблоко"], ["Яблоко", "梨"]),
        (["a", "A"], ["A", "a"]),
    ],
)
def test_labels_preserve_value_and_type(cells, classes):
    dataset = build_small_dataset({"kind": cells})
    assert dataset.task == "classification"
    assert [(c, type(c)) for c in dataset.classes] == [(c, type(c)) for c in classes]


def test_label_variants_are_merged_with_note():
    dataset = build_small_dataset({"kind": ["Fig", " fig ", *KIND_LABELS]})
    assert dataset.classes == ["fig", "kiwi", "plum"]
    assert dataset.targets[:3].tolist() == [0, 0, 0]
    assert '"Fig" was read as "fig"' in dataset.notes[0]


def test_unlabeled_rows_are_counted_and_row_numbers_preserved():
    dataset = build_small_dataset({"id": range(ROW_COUNT), "kind": ["fig", "", "plum", "?"]})
    assert dataset.unlabeled_count == ROW_COUNT // 2
    assert dataset.row_numbers.tolist() == list(range(0, ROW_COUNT, 2))
    assert list(dataset.metadata_columns[0])[:2] == ["0", "2"]
    assert dataset.values[:, 0].tolist() == SIZE_VALUES[::2]


@pytest.mark.parametrize(
    ("cells", "task_option", "expected_task", "reason"),
    [
        (SIZE_VALUES[::-1], None, "regression", "non-integer"),
        (SHUFFLED_INDICES, None, "regression", "60 distinct numbers"),
        ([3, 4, 5], None, "classification", "3 distinct integers"),
        ([3, 4, 5], "regression", "regression", "task="),
        ([0.5, 1.5], "classification", "classification", "task="),
    ],
)
def test_task_is_inferred_with_reason(cells, task_option, expected_task, reason):
    dataset = build_small_dataset({"kind": cells}, task=task_option)
    assert dataset.task == expected_task
    assert reason in dataset.task_reason


def test_invalid_cell_in_numeric_target_is_rejected():
    with pytest.raises(TableError, match='line 5, column "kind"'):
        build_small_dataset({"kind": [*SIZE_VALUES[:3], "about 4", *SIZE_VALUES]})


def test_target_above_max_magnitude_is_rejected():
    with pytest.raises(TableError, match=r'line 2, column "kind": .* within 1e\+100'):
        build_small_dataset({"kind": [size * 1e200 for size in SIZE_VALUES]}, task="regression")
