"""Tests of `retrain` and `export` with a row store, while a server watches the model file."""

import json
import shutil
import stat

import pandas as pd
import pytest

import knnserve
from knnserve.errors import RowStoreError
from tests.rows_support import parse_response, start_row_server
from tests.support import WINE_SAMPLE, make_mixed_table, run_cli, wait_until
from tests.text_support import make_ticket_table

TABLE = make_mixed_table(120).drop(columns="gappy")


def train_file(table, path):
    knnserve.train(table, "kind", search="quick").save(path)
    return path


def wait_for_version(client, path):
    version = knnserve.load(path).card["version"]
    wait_until(lambda: client.get("/model").json()["version"] == version)


def list_served_rows(client, row_count):
    """Return the label and distinguishing feature value of every row that the server searches."""
    sample = TABLE.drop(columns=["id", "kind"]).iloc[0].to_dict()
    assert client.post(f"/neighbors?k={row_count + 1}", json=sample).status_code == 422
    neighbors = parse_response(client.post(f"/neighbors?k={row_count}", json=sample))["neighbors"]
    return sorted((row["features"]["model_config"], row["label"]) for row in neighbors)


@pytest.mark.parametrize("id_kind", ["unique", "repeated", "absent"])
def test_hand_over_and_rollback_neither_lose_nor_duplicate_a_row(id_kind, tmp_path):
    table = {
        "unique": TABLE,
        "repeated": TABLE.assign(id=[f"s{index // 2:04}" for index in range(120)]),
        "absent": TABLE.drop(columns="id"),
    }[id_kind]
    path, store = train_file(table, tmp_path / "model.joblib"), tmp_path / "rows.db"
    shutil.copy(path, tmp_path / "first.joblib")
    ids = knnserve.load(path).export_rows()["knnserve_id"]
    expected = dict(zip(ids, table.to_dict("records"), strict=True))

    with start_row_server(path, store, "--watch", "--expose-rows") as server:
        client = server.client

        def write_row(value, **changes):
            row = table.iloc[0].to_dict() | {"model_config": value} | changes
            row |= {"id": f"new{value}"} if "id" in table else {}
            (row_id,) = parse_response(client.post("/rows?force=true", json=row))["ids"]
            expected[row_id] = row
            return row_id

        def delete_row(row_id):
            parse_response(client.delete(f"/rows/{row_id}"))
            del expected[row_id]

        def check_rows():
            rows = sorted((row["model_config"], row["kind"]) for row in expected.values())
            assert list_served_rows(client, len(rows)) == rows
            for row_id in [*expected][-4:]:
                assert parse_response(client.get(f"/rows/{row_id}")) == expected[row_id]
            exported = knnserve.load(path).export_rows(row_store=store)
            assert sorted(exported["knnserve_id"]) == sorted(expected)

        write_row(5.001, kind="apple", schema="centre")
        absorbed_id = write_row(5.002)
        write_row(5.003)
        delete_row(ids[7])
        retrained = knnserve.retrain(knnserve.load(path), row_store=store)
        assert retrained.card["rows"]["reference"] == 122
        # These changes fall between reading the store and saving the file.
        write_row(5.004)
        delete_row(absorbed_id)
        delete_row(ids[8])
        retrained.save(path)
        wait_for_version(client, path)
        check_rows()
        assert parse_response(client.get("/rows"))["stored_rows"] == 1

        knnserve.retrain(knnserve.load(path), row_store=store).save(path)
        wait_for_version(client, path)
        check_rows()
        assert parse_response(client.get("/rows"))["stored_rows"] == 0
        model = knnserve.load(path)
        assert knnserve.retrain(model, row_store=store).card["version"] == model.card["version"]

        write_row(5.005)
        shutil.move(tmp_path / "first.joblib", path)
        wait_for_version(client, path)
        check_rows()


def test_commands_include_the_stored_rows_and_make_them_private(
    wine_file, store_url, tmp_path, default_umask
):
    path = shutil.copy(wine_file, tmp_path / "model.joblib")
    rows = [WINE_SAMPLE | {"ash": 2 + index / 100, "target": 0} for index in range(40)]
    with start_row_server(path, store_url) as server:
        ids = parse_response(server.client.post("/rows?force=true", json=rows))["ids"]
    run_cli("export", path, "--row-store", store_url, "-o", tmp_path / "rows.csv")
    assert pd.read_csv(tmp_path / "rows.csv")["knnserve_id"].tolist()[-40:] == ids

    card = json.loads(run_cli("retrain", path, "--row-store", store_url, "--json").stdout)
    assert (card["public"], card["rows"]["reference"]) == (False, 178 + 40)
    assert card["provenance"]["row_store"]["revision"] == 40
    for output in path, tmp_path / "rows.csv":
        assert stat.S_IMODE(output.stat().st_mode) == 0o600
    updated = knnserve.remove(knnserve.load(path), ids[0])
    assert updated.model.export_rows(row_store=store_url)["knnserve_id"].tolist()[178:] == ids[1:]


def test_stored_texts_are_learned_as_if_they_were_in_the_table(tmp_path):
    table, path, store = make_ticket_table(90), tmp_path / "model.joblib", tmp_path / "rows.db"
    knnserve.train(table[:80], "team", text="message", search="quick").save(path)
    table.loc[3, "team"] = "login" if table["team"][3] != "login" else "billing"
    with start_row_server(path, store) as server:
        rows = pd.concat([table[80:], table[3:4]]).to_dict("records")
        parse_response(server.client.post("/rows", json=rows))
    expected = knnserve.train(table, "team", text="message", search="quick")
    retrained = knnserve.retrain(knnserve.load(path), row_store=store)
    assert retrained.card["version"] == expected.card["version"]


def test_failed_gate_leaves_the_file_unchanged(tmp_path):
    path = train_file(TABLE[:80], tmp_path / "model.joblib")
    TABLE[80:].to_csv(tmp_path / "new.csv", index=False)
    original_bytes = path.read_bytes()
    result = run_cli("retrain", path, tmp_path / "new.csv", "--require", "accuracy>1")
    assert (result.returncode, path.read_bytes()) == (4, original_bytes)


def test_missing_store_is_an_error_and_is_not_created(wine_file, tmp_path):
    with pytest.raises(RowStoreError):
        knnserve.retrain(knnserve.load(wine_file), row_store=tmp_path / "rows.db")
    assert not list(tmp_path.iterdir())
