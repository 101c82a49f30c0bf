import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.errors import TableError
from tests.support import make_mixed_table, make_sales_table

TABLE = make_mixed_table()


@pytest.fixture(scope="module")
def model():
    return knnserve.train(TABLE, "kind", search="quick", categorical=["grade"]).model


@pytest.fixture(scope="module")
def model_without_ids():
    return knnserve.train(TABLE.drop(columns="id"), "kind", search="quick").model


def test_ids_and_labels_relabel_rows_and_change_nothing_else(model):
    labels = pd.DataFrame({"id": ["s0007", "s0003"], "kind": ["quince", "quince"]})
    updated = knnserve.add(model, labels, replace=True)
    expected = model.export_rows()
    expected.loc[[3, 7], "kind"] = "quince"
    pd.testing.assert_frame_equal(updated.model.export_rows(), expected)
    assert updated.rows == [3, 7]
    assert updated.card["rows"] == model.card["rows"]
    samples = TABLE.iloc[[3, 7]]
    assert updated.model.kneighbors(samples, 1)[1].tolist() == [[3], [7]]
    assert (
        updated.pipeline.predict(TABLE[:50]).tolist() == updated.model.predict(TABLE[:50]).tolist()
    )


def test_table_may_mix_changed_unchanged_and_new_rows(model):
    table = pd.concat([TABLE[:3], make_mixed_table(1, seed=5).assign(id="new")], ignore_index=True)
    table.loc[1, "model_config"] = 4.321
    updated = knnserve.add(model, table, replace=True)
    assert updated.rows == [1, 303]
    assert (
        "Rows replaced: 1; new: 1; already in the model with the same values: 2." in updated.notes
    )
    assert updated.model.export_rows().set_index("id").loc["s0001", "model_config"] == 4.321


def test_unchanged_export_gives_the_same_version(sales_file):
    model = knnserve.load(sales_file)
    updated = knnserve.add(model, model.export_rows(), replace=True)
    assert (updated.rows, updated.card["version"]) == ([], model.card["version"])


def test_absent_metadata_columns_keep_their_values(sales_file):
    model = knnserve.load(sales_file)
    row = make_sales_table()[["key", "price"]][4:5].assign(price=333.0)
    expected = model.export_rows()
    expected.loc[4, "price"] = 333.0
    actual = knnserve.add(model, row, replace=True).model.export_rows()
    pd.testing.assert_frame_equal(actual, expected)


def test_edited_export_relabels_a_model_without_ids(model_without_ids):
    rows = model_without_ids.export_rows()
    rows["kind"] = rows["kind"].replace("fig", "date")
    updated = knnserve.add(model_without_ids, rows, replace=True, force=True)
    assert updated.model.labels == ["date", "plum", "梨"]
    pd.testing.assert_frame_equal(updated.model.export_rows(), rows)


def test_replacing_most_rows_keeps_k():
    table = make_sales_table(40)[["key", "area", "price"]]
    trained = knnserve.train(table, "price", id="key", search="quick", k=20)
    updated = knnserve.add(trained, table[:28].assign(price=table["price"][:28] + 1), replace=True)
    assert updated.model.k == 20
    assert np.isfinite(updated.model.predict(table)).all()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": ["s0001", "s0001"], "kind": ["fig", "plum"]}, "row 1: expected each ID once"),
        ({"id": ["s0001", "nope"], "kind": ["fig", "plum"]}, "row 1: expected the ID of a"),
        ({"key": ["s0001"], "kind": ["fig"]}, 'expected a column "id"'),
        ({"id": TABLE["id"], "kind": "quince"}, "at least 10 reference rows to stay unchanged"),
    ],
)
def test_invalid_replacement_is_rejected(model, columns, message):
    with pytest.raises(TableError, match=message):
        knnserve.add(model, pd.DataFrame(columns), replace=True)


def test_unknown_row_number_is_rejected(model_without_ids):
    row = model_without_ids.export_rows()[:1].assign(knnserve_id="999")
    with pytest.raises(TableError, match='found "999"'):
        knnserve.add(model_without_ids, row, replace=True)


def test_existing_id_without_replace_names_the_option(model):
    with pytest.raises(TableError, match="replace=True"):
        knnserve.add(model, TABLE[:1])
