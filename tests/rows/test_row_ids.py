"""A change reaches the same row in every version of a model, however that identifies its rows."""

import pytest

import knnserve
from knnserve.errors import SampleError
from knnserve.provenance import get_origin
from knnserve.row_store import RowWrite, open_row_store
from knnserve.rows.changes import RowChange
from knnserve.rows.live_rows import LiveRows
from tests.support import make_regression_table

TABLE = make_regression_table(80).assign(key=[f"patient-{index:02}" for index in range(80)])
#: The last row repeats the ID of the first.
REPEATING_TABLE = TABLE.replace({"patient-79": "patient-00"})


def train_model(table, **options):
    return knnserve.train(table, "price", search="quick", **options).model


def write_changes(store_path, model, writes):
    with open_row_store(store_path, create=True) as store:
        store.register_model(model.card["name"], get_origin(model.card))
        if writes:
            store.write_changes(model.card["name"], writes)


def list_keys(model, changes):
    rows = LiveRows(model)
    rows.apply_changes(changes)
    return list(rows.export_rows()[0].id_column)


@pytest.fixture(scope="module")
def unique_model():
    return train_model(TABLE, id="key")


@pytest.fixture(scope="module")
def repeating_model():
    return train_model(REPEATING_TABLE, id="key")


def test_deletion_by_number_applies_after_ids_become_unique(repeating_model):
    deletion = RowChange(1, LiveRows(repeating_model).prepare_deletion("17"), None)
    updated = knnserve.remove(repeating_model, row=79).model
    assert "patient-17" not in list_keys(updated, [deletion])
    both_deletions = [deletion, RowChange(2, "patient-17", None)]
    assert LiveRows(updated).apply_changes(both_deletions).row_count == 78


def test_changes_by_id_apply_after_an_id_repeats(unique_model, repeating_model):
    rows = LiveRows(unique_model)
    [upsert] = rows.prepare_rows([rows.get_row("patient-18") | {"price": 1.0}])
    changes = [RowChange(1, rows.prepare_deletion("patient-17"), None), RowChange(2, *upsert)]
    keys = list_keys(repeating_model, changes)
    assert [keys.count(f"patient-{number}") for number in ("00", "17", "18")] == [2, 0, 1]


def test_exported_id_replaces_its_row(repeating_model):
    rows = LiveRows(repeating_model)
    sample = rows.get_row("17") | {"price": 1.0}
    [upsert] = rows.prepare_rows([sample | {"knnserve_id": 17}])
    assert rows.apply_changes([RowChange(1, *upsert)]).row_count == 80
    assert rows.get_row("17") == sample
    with pytest.raises(SampleError, match='expected the ID of a reference row, found "80"'):
        rows.prepare_rows([sample | {"knnserve_id": "80"}])


def test_replacement_by_number_is_skipped_by_another_lineage(repeating_model):
    rows = LiveRows(repeating_model)
    [(stored_id, sample)] = rows.prepare_rows([rows.get_row("17") | {"knnserve_id": 17}])
    other_rows = LiveRows(train_model(TABLE[1:], id="key"))
    assert other_rows.apply_changes([RowChange(1, stored_id, sample)]).row_count == 79
    assert other_rows.skipped_ids == {stored_id}
    # A value of the ID column may have the same form.
    lookalike = RowChange(2, stored_id, sample | {"key": stored_id})
    assert other_rows.apply_changes([lookalike]).row_count == 80


@pytest.mark.parametrize("options", [{"id": "key"}, {"drop": ["key"]}], ids=["ids", "numbers"])
def test_deleted_test_row_is_not_restored_by_retraining(options, tmp_path):
    model = train_model(TABLE, all_rows=False, **options)
    row_number = min({*range(80)} - {*model.state.row_numbers})
    rows, public_id = LiveRows(model), TABLE["key"][row_number] if "id" in options else row_number
    assert rows.get_row(str(public_id)) is None
    write_changes(
        tmp_path / "rows.db", model, [RowWrite(rows.prepare_deletion(str(public_id)), None)]
    )
    retrained = knnserve.retrain(model, row_store=tmp_path / "rows.db")
    assert retrained.card["rows"]["total"] == 79
    assert row_number not in retrained.model.state.row_numbers
    assert (
        TABLE["key"][row_number]
        not in retrained.model.state.update_history.training_record.held_out_rows
    )


def test_retraining_from_restored_backup_keeps_absorbed_revision(unique_model, tmp_path):
    store_path, backup_path = tmp_path / "rows.db", tmp_path / "backup.db"
    write_changes(store_path, unique_model, [])
    backup_path.write_bytes(store_path.read_bytes())
    write_changes(store_path, unique_model, [RowWrite("patient-17", None)])
    retrained = knnserve.retrain(unique_model, row_store=store_path)
    card = knnserve.retrain(retrained, row_store=backup_path).card
    assert (card["rows"]["total"], card["provenance"]["row_store"]["revision"]) == (79, 1)


@pytest.mark.parametrize("update", [knnserve.add, knnserve.retrain])
def test_change_by_number_does_not_reach_row_that_reuses_number_after_rollback(update):
    frame = TABLE.drop(columns="key")
    parent = train_model(frame[:60])
    first, second = (update(parent, rows).model for rows in (frame[60:70], frame[70:]))
    rows = LiveRows(first)
    [replacement] = rows.prepare_rows([rows.get_row("61") | {"price": 1.0}], ["61"])
    changes = [
        RowChange(1, rows.prepare_deletion("5"), None),
        RowChange(2, rows.prepare_deletion("60"), None),
        RowChange(3, *replacement),
    ]
    descendant_rows = LiveRows(knnserve.add(first, frame[70:]).model)
    descendant_rows.apply_changes(changes)
    assert [descendant_rows.get_row(row_id) for row_id in ("5", "60")] == [None, None]
    assert descendant_rows.get_row("61")["price"] == 1.0

    sibling_rows = LiveRows(second)
    sibling_rows.apply_changes(changes)
    assert sibling_rows.get_row("5") is None
    prices = [sibling_rows.get_row(row_id)["price"] for row_id in ("60", "61", replacement[0])]
    assert prices == [*frame.price[70:72], 1.0]
