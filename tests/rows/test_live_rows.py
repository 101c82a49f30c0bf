"""`LiveRows`: validation of writes, IDs, classes, wide features, caches and compaction."""

import pickle
import subprocess
import sys
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

import knnserve
from knnserve.errors import KnnserveError, SampleError
from knnserve.explain.background import get_background
from knnserve.io.sentinels import Sentinels
from knnserve.rows.changes import RowChange
from knnserve.rows.live_rows import LiveRows
from knnserve.rows.table import RowTable
from tests.rows.oracle import make_table, train_grid_model
from tests.support import make_regression_table

SAMPLE = {"a": 1, "b": 2, "color": "red", "shop": "x", "label": "yes"}


@pytest.fixture(scope="module")
def grid_model():
    return train_grid_model(make_table(60, 4), positive_index=1, threshold=0.3)


@pytest.fixture
def rows(grid_model):
    return LiveRows(grid_model)


def write_samples(rows, samples, public_ids=None):
    """Validate and apply `samples`, and return their public IDs."""
    writes = rows.prepare_rows(samples, public_ids)
    rows.apply_changes(map(RowChange, count(rows.revision + 1), *zip(*writes, strict=True)))
    return [rows.to_public_id(row_id) for row_id, _ in writes]


def delete_row(rows, public_id):
    return rows.apply_changes(
        [RowChange(rows.revision + 1, rows.prepare_deletion(public_id), None)]
    )


@pytest.mark.parametrize(
    ("change", "column_name", "message"),
    [
        ({"a": 1e6}, "a", "expected a number from"),
        ({"colour": "red"}, "colour", "colour|feature"),
        ({"label": None}, "label", "expected the row's class, found null"),
        ({"label": " "}, "label", "expected the row's class"),
        ({"label": ["yes"]}, "label", "expected a string"),
        ({"label": "x" * 1001}, "label", "at most 1,000 characters"),
        ({"shop": {"x": 1}}, "shop", "expected a string, a number or null"),
        ({"key": "k" * 257}, "key", "at most 256 characters"),
    ],
)
def test_invalid_sample_is_rejected_with_its_index(rows, change, column_name, message):
    with pytest.raises(SampleError, match=message) as error:
        rows.prepare_rows([SAMPLE, SAMPLE | change])
    assert (error.value.problems[0].row, error.value.problems[0].feature) == (1, column_name)


@pytest.mark.parametrize("target", [None, "high", True, 1e200, -999])
def test_invalid_regression_target_is_rejected(regression_file, target):
    model = knnserve.load(regression_file)
    sentinels = Sentinels(missing_tokens=("-999",))
    definition = replace(model.state.definition, sentinels=sentinels)
    rows = LiveRows(knnserve.Model(replace(model.state, definition=definition), model.card))
    sample = rows.get_row(rows.export_rows()[1][0])
    with pytest.raises(SampleError, match="expected the target"):
        rows.prepare_rows([sample | {model.target.name: target}])


def test_repeated_id_in_batch_is_rejected(rows):
    with pytest.raises(SampleError, match='expected unique IDs, found "7" 2 times'):
        rows.prepare_rows([SAMPLE | {"key": 7}, SAMPLE | {"key": " 7"}])


@pytest.mark.parametrize("column_name", ["color", "label"])
def test_too_many_new_values_are_rejected(rows, column_name):
    with pytest.raises(SampleError, match="expected at most 1,000 c"):
        rows.prepare_rows([SAMPLE | {column_name: f"value {index}"} for index in range(1000)])


def test_new_values_keep_their_first_spelling(rows):
    write_samples(rows, [SAMPLE | {"color": name, "label": name} for name in ("Teal", "TEAL")])
    [(_, sample)] = rows.prepare_rows([SAMPLE | {"color": "teal", "label": "teal "}])
    assert (sample["color"], sample["label"]) == ("Teal", "Teal")
    assert rows.model.labels == ["Teal", "no", "yes"]
    assert rows.model.card["features"][2]["categories"] == ["blue", "green", "red", "Teal"]


def test_third_class_suspends_threshold_until_its_last_row_is_deleted(rows, grid_model):
    [row_id] = write_samples(rows, [SAMPLE | {"label": "maybe"}])
    assert [entry["label"] for entry in rows.model.card["classes"]] == ["maybe", "no", "yes"]
    assert "threshold" not in rows.model.card["selected"]
    state = delete_row(rows, row_id).state
    assert state.definition.vote_config == grid_model.state.definition.vote_config
    np.testing.assert_equal(state.calibration, grid_model.state.calibration)


def test_written_row_without_id_gets_one_in_the_id_column(rows):
    [row_id] = write_samples(rows, [SAMPLE])
    assert rows.get_row(row_id) == SAMPLE | {"key": row_id}
    delete_row(rows, row_id)
    assert (rows.get_row(row_id), rows.prepare_deletion(row_id)) == (None, None)


@pytest.mark.parametrize("time_format", ["20{}-03-04", "20{}-03-04T08:30:00+00:00", None])
def test_relabelled_row_keeps_its_time(time_format):
    times = [time_format.format(year) if time_format else year for year in range(10, 90)]
    times[6] = None
    table = make_regression_table(80).assign(sold=times)
    model = knnserve.train(table, "price", time="sold", search="quick").model
    assert "sold" not in [feature["name"] for feature in model.card["features"]]
    rows = LiveRows(model)

    write_samples(rows, [rows.get_row(row_id) | {"price": 1.0} for row_id in "56"], ["5", "6"])

    assert [rows.get_row(row_id)["sold"] for row_id in "567"] == times[5:8]


def test_row_number_id_does_not_affect_another_lineage(wine_file, regression_file):
    wine_rows, other_rows = (LiveRows(knnserve.load(path)) for path in (wine_file, regression_file))
    shared_numbers = np.intersect1d(*(r.model.state.row_numbers for r in (wine_rows, other_rows)))
    public_id = str(shared_numbers[0])
    changes = [RowChange(1, wine_rows.prepare_deletion(public_id), None), RowChange(2, "3", None)]
    for rows, deleted_count in (wine_rows, 1), (other_rows, 0):
        assert rows.apply_changes(changes).row_count == rows.trained_model.row_count - deleted_count
    assert wine_rows.get_row(public_id) is None


def test_new_class_of_integer_target_is_an_integer(wine_file):
    rows = LiveRows(knnserve.load(wine_file))
    target_name = rows.model.target.name
    sample = rows.get_row(str(rows.model.state.row_numbers[0]))
    write_samples(rows, [sample | {target_name: label} for label in ("7", 7.0, "class_1")])
    assert rows.model.classes_.tolist() == [0, 1, 2, 7]
    with pytest.raises(SampleError, match="expected a number, as in the reference rows"):
        rows.prepare_rows([sample | {target_name: "rosé"}])


@pytest.mark.parametrize("file_fixture", ["mixed_file", "regression_file", "sales_file"])
def test_rewriting_trained_rows_changes_no_prediction(file_fixture, request):
    model = knnserve.load(request.getfixturevalue(file_fixture))
    rows = LiveRows(model)
    public_ids = rows.export_rows()[1][:40]
    samples = list(map(rows.get_row, public_ids))
    write_samples(rows, samples, public_ids)
    assert list(map(rows.get_row, public_ids)) == samples
    values = model.state.reference_values[:80]
    np.testing.assert_allclose(
        rows.model.predict_batch(values).summary, model.predict_batch(values).summary, atol=1e-12
    )


def test_text_and_vector_rows_are_searched_and_returned():
    rng = np.random.default_rng(0)
    table = make_table(24, 4)[["label"]]
    table["message"] = [f"the {label} answer to item {i}" for i, label in enumerate(table["label"])]
    table["vector"] = rng.normal(size=(len(table), 4)).tolist()
    options = {"text": ["message"], "vector": ["vector"], "search": "quick", "k": 1}
    rows = LiveRows(knnserve.train(table, "label", **options).model)
    sample = {"message": "Où  est\nthe item?", "vector": [1.0, 2.0, 0.5, -1.0], "label": "other"}
    [row_id] = write_samples(rows, [sample])
    for model in rows.model, rows.compact():
        assert model.predict([sample]).tolist() == ["other"]
        assert model.kneighbors([sample])[0].tolist() == [[0]]
    assert rows.get_row(row_id) == sample


def test_sample_of_another_model_is_skipped(rows):
    changes = [RowChange(1, "bad", {"z": 1}), RowChange(2, "far", SAMPLE | {"a": 1e6, "z": 1})]
    assert rows.apply_changes(changes).row_count == 61
    assert (rows.skipped_ids, rows.get_row("far")["a"]) == ({"bad"}, 1e6)
    rows.apply_changes([*changes, RowChange(3, "bad", SAMPLE)])
    assert (rows.skipped_ids, rows.model.row_count) == (set(), 62)


def test_deletions_must_leave_rows(rows):
    deletions = [RowChange(index + 1, f"row{index}", None) for index in range(60)]
    with pytest.raises(KnnserveError, match="expected at least 1 row to remain"):
        rows.apply_changes(deletions)
    assert rows.apply_changes(deletions[:50]).row_count == 10
    with pytest.raises(KnnserveError, match="expected at least 10 rows to remain"):
        rows.prepare_deletion("row55")


def test_unordered_revisions_are_rejected(rows):
    with pytest.raises(ValueError, match="expected a revision above 2, found 2"):
        rows.apply_changes([RowChange(2, "first", SAMPLE), RowChange(2, "second", SAMPLE)])
    assert rows.model is rows.trained_model


def test_write_reuses_caches(rows):
    write_samples(rows, [SAMPLE])
    first = rows.model
    second = delete_row(rows, "row3")
    assert second.index is rows.trained_model.index
    assert second.row_layout is first.row_layout
    assert second.sample_validator is first.sample_validator
    assert get_background(second) is get_background(first)
    first_index, second_index = (m.filter_columns["shop"].sorted_index for m in (first, second))
    assert second_index.parent is first_index.parent
    compacted = rows.compact()
    assert compacted.row_layout is not first.row_layout
    assert compacted.sample_validator is first.sample_validator


def test_copies_of_snapshot_omit_deleted_rows(rows):
    sample = rows.get_row("row3")
    snapshot = delete_row(rows, "row3")
    for model in pickle.loads(pickle.dumps(snapshot)), snapshot.tolerating("all"):
        assert sorted(model.kneighbors([sample], 59)[1][0]) == [0, 1, 2, *range(4, 60)]


def test_compaction_is_due_after_many_changes(rows):
    write_samples(rows, [SAMPLE])
    assert not rows.needs_compaction
    write_samples(rows, [SAMPLE] * 2000)
    assert rows.needs_compaction
    assert len(rows.compact().index.tree.row_indices) == 2061
    assert not rows.needs_compaction


def test_changes_during_compaction_are_kept(rows, monkeypatch):
    build_table = RowTable.from_view

    def write_and_build_table(trained_state, view):
        write_samples(rows, [SAMPLE | {"key": "during", "label": "maybe", "color": "pink"}])
        delete_row(rows, "before")
        delete_row(rows, "row7")
        return build_table(trained_state, view)

    write_samples(rows, [SAMPLE | {"key": "before", "color": "teal"}])
    delete_row(rows, "row0")
    monkeypatch.setattr(RowTable, "from_view", write_and_build_table)
    model = rows.compact()
    assert model.index is not rows.trained_model.index
    assert sorted(model.kneighbors([SAMPLE], 59)[1][0]) == [*range(1, 7), *range(8, 60), 62]
    assert model.schema.features[2].categories[3:] == ("pink",)
    assert rows.get_row("during") == SAMPLE | {"key": "during", "label": "maybe", "color": "pink"}


def test_write_imports_neither_pandas_nor_scikit_learn(sales_file):
    script = f"""
import sys, knnserve
from knnserve.rows.live_rows import LiveRows, RowChange
rows = LiveRows(knnserve.load({str(sales_file)!r}))
[write] = rows.prepare_rows([rows.get_row(rows.export_rows()[1][0])])
rows.apply_changes([RowChange(1, *write)])
rows.compact()
print(sorted({{"pandas", "sklearn", "pyarrow"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
