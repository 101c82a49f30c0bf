"""Tests that restarts, replicas and model swaps lose and double no stored row."""

import random
import shutil
from contextlib import ExitStack

import numpy as np
import pytest

import knnserve
from knnserve.provenance import get_origin
from knnserve.row_store import RowWrite, open_row_store
from tests.rows_support import get_revision, parse_response, start_row_server
from tests.support import make_regression_table, wait_until

FEATURE_NAMES = ["area", "age"]
STEP_COUNTS = {
    "upsert_rows": 16,
    "relabel_row": 8,
    "delete_row": 10,
    "restart_server": 1,
    "serve_retrained_model": 2,
    "serve_earlier_model": 3,
}


def make_table(row_count, seed):
    table = make_regression_table(row_count, seed)
    return table.assign(key=[f"{seed}/{index}" for index in range(row_count)])


def install_model(server, model_path, source_path):
    """Replace the served file, and wait until the server has reloaded it."""
    reload_count = server.log.count("Serving ")
    shutil.copy(source_path, model_path.with_suffix(".tmp")).replace(model_path)
    wait_until(lambda: server.log.count("Serving ") > reload_count or "error:" in server.log)
    assert "error:" not in server.log


@pytest.fixture(scope="module")
def original_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "model.joblib"
    options = {"id": "key", "search": "quick", "tolerate": "limits"}
    knnserve.train(make_table(120, 0), "price", **options).save(path)
    return path


class ServerStateMachine:
    """Operations on a real server, each mirrored in a dictionary of the expected changes."""

    def __init__(self, original_path, store_url, directory, stack):
        self._store_url, self._stack, self._rng = store_url, stack, random.Random(0)
        self._model_path = shutil.copy(original_path, directory / "served.joblib")
        self._versions = [original_path]
        self._served_version = original_path
        #: The latest row of each ID that was written, or None if it was deleted.
        self._changes = {}
        self._new_rows = iter(make_table(200, 1).to_dict("records"))
        self.restart_server()

    def _get_expected_rows(self):
        trained_rows = knnserve.load(self._served_version).export_rows().to_dict("records")
        rows = {row["key"]: row for row in trained_rows} | self._changes
        return {row_id: row for row_id, row in rows.items() if row}

    def _choose_row_id(self):
        written_ids = [row_id for row_id, row in self._changes.items() if row]
        is_written = written_ids and self._rng.random() < 0.6
        return self._rng.choice(written_ids if is_written else sorted(self._get_expected_rows()))

    def _post_rows(self, rows):
        parse_response(self._server.client.post("/rows?force=true", json=rows))
        self._changes |= {row["key"]: row for row in rows}

    def upsert_rows(self):
        self._post_rows([next(self._new_rows) for _ in range(self._rng.randint(1, 6))])

    def relabel_row(self):
        self._post_rows([next(self._new_rows) | {"key": self._choose_row_id()}])

    def delete_row(self):
        row_id = self._choose_row_id()
        parse_response(self._server.client.delete(f"/rows/{row_id}"))
        self._changes[row_id] = None

    def restart_server(self):
        self._stack.close()
        server = start_row_server(self._model_path, self._store_url, "--watch", "--expose-rows")
        self._server = self._stack.enter_context(server)

    def serve_retrained_model(self):
        self.upsert_rows()
        model = knnserve.load(self._served_version)
        path = self._model_path.with_name(f"version-{len(self._versions)}.joblib")
        knnserve.retrain(model, row_store=self._store_url, force=True).save(path)
        self._versions.append(path)
        # These two changes come after the revision that the new file has absorbed.
        self.delete_row()
        self._post_rows([next(self._new_rows)])
        self._serve_version(path)
        assert parse_response(self._server.client.get("/rows"))["stored_rows"] == 1

    def serve_earlier_model(self):
        if other_versions := [path for path in self._versions if path != self._served_version]:
            self._serve_version(self._rng.choice(other_versions))

    def _serve_version(self, path):
        install_model(self._server, self._model_path, path)
        self._served_version = path

    def check_against_brute_force(self):
        """Compare all rows, their distances and the vote with a search in NumPy."""
        rows, model = self._get_expected_rows(), knnserve.load(self._served_version)
        sample = {"area": self._rng.uniform(30, 200), "age": self._rng.uniform(0, 80)}
        values = [[row[name] for name in FEATURE_NAMES] for row in (sample, *rows.values())]
        points = model.embed_values(np.array(values))
        distances = dict(zip(rows, np.linalg.norm(points[1:] - points[0], axis=1), strict=True))

        client = self._server.client
        result = parse_response(client.post(f"/neighbors?k={len(rows)}", json=sample))
        assert client.post(f"/neighbors?k={len(rows) + 1}", json=sample).status_code == 422
        neighbors = result["neighbors"]
        assert [neighbor["id"] for neighbor in neighbors] == sorted(rows, key=distances.get)
        for neighbor in neighbors:
            assert neighbor["value"] == rows[neighbor["id"]]["price"]
            assert neighbor["distance"] == pytest.approx(distances[neighbor["id"]])
        vote = sum(neighbor["weight"] * neighbor["value"] for neighbor in neighbors[: model.k])
        assert result["prediction"] == pytest.approx(vote)


def test_random_operations_match_brute_force(original_path, store_url, tmp_path):
    steps = [name for name, count in STEP_COUNTS.items() for _ in range(count)]
    random.Random(store_url.startswith("postgresql")).shuffle(steps)
    with ExitStack() as stack:
        machine = ServerStateMachine(original_path, store_url, tmp_path, stack)
        for step in [*steps, "serve_earlier_model"]:
            getattr(machine, step)()
            machine.check_against_brute_force()


def test_rows_that_do_not_fit_new_model_are_reported_and_kept(original_path, tmp_path):
    table = make_table(120, 0).assign(rooms=lambda frame: frame["area"] // 30 + frame.index % 2)
    knnserve.train(table, "price", id="key", search="quick").save(tmp_path / "wider.joblib")
    model_path = shutil.copy(original_path, tmp_path / "served.joblib")
    rows = make_table(3, 1).to_dict("records")
    with start_row_server(model_path, tmp_path / "rows.db", "--watch") as server:
        parse_response(server.client.post("/rows", json=rows))
        install_model(server, model_path, tmp_path / "wider.joblib")
        assert "do not fit this model's features, target or row numbers (3)" in server.log
        assert server.client.get("/rows").json()["skipped_ids"] == ["1/0", "1/1", "1/2"]

        parse_response(server.client.delete("/rows/1/0"))
        parse_response(server.client.post("/rows", json=rows[1] | {"rooms": 3}))
        assert server.client.get("/rows").json()["skipped_ids"] == ["1/2"]

        install_model(server, model_path, original_path)
        assert server.client.get("/rows/1/0").status_code == 404
        assert [server.client.get(f"/rows/{row['key']}").json() for row in rows[1:]] == rows[1:]


def test_absorbed_row_that_was_removed_from_file_can_be_erased(original_path, store_url, tmp_path):
    (row,), model = make_table(1, 1).to_dict("records"), knnserve.load(original_path)
    with open_row_store(store_url, create=True) as store:
        store.register_model(model.card["name"], get_origin(model.card))
        store.write_changes(model.card["name"], [RowWrite("1/0", row)])
        retrained = knnserve.retrain(model, row_store=store_url, force=True)
        knnserve.remove(retrained, "1/0").save(tmp_path / "new.joblib")
        with start_row_server(tmp_path / "new.joblib", store_url) as server:
            assert server.client.get("/rows/1/0").status_code == 404
            statuses = [
                server.client.delete(f"/rows/{row_id}").status_code
                for row_id in ("1/0", "1/0", "%00")
            ]
        assert statuses == [200, 404, 404]
        assert not store.has_sample(model.card["name"], "1/0")


def test_writes_to_restored_backup_survive_with_newer_model(original_path, tmp_path):
    store_path, rows = tmp_path / "rows.db", make_table(4, 1).to_dict("records")
    model = knnserve.load(original_path)
    with open_row_store(store_path, create=True) as store:
        store.register_model(model.card["name"], get_origin(model.card))
    shutil.copy(store_path, tmp_path / "backup.db")
    with open_row_store(store_path) as store:
        store.write_changes(model.card["name"], [RowWrite(row["key"], row) for row in rows[:3]])
    knnserve.retrain(model, row_store=store_path, force=True).save(tmp_path / "new.joblib")
    with start_row_server(tmp_path / "new.joblib", tmp_path / "backup.db") as server:
        # A revision from 1 to 3 would count as absorbed, and be ignored after a restart.
        assert parse_response(server.client.post("/rows", json=rows[3]))["revision"] == 4


def test_replicas_share_writes(original_path, store_url):
    first_row, second_row = make_table(2, 1).to_dict("records")
    with (
        start_row_server(original_path, store_url) as first,
        start_row_server(original_path, store_url) as second,
    ):

        def assert_equal_neighbors(revision):
            wait_until(lambda: get_revision(second.client.get("/model")) == revision)
            results = [
                server.client.post("/neighbors", json=first_row) for server in (first, second)
            ]
            assert parse_response(results[0]) == parse_response(results[1])

        assert_equal_neighbors(
            parse_response(first.client.post("/rows", json=first_row))["revision"]
        )
        # Neither of these requests may depend on a poll since the other server's write.
        parse_response(second.client.post("/rows", json=second_row))
        assert_equal_neighbors(parse_response(first.client.delete("/rows/1/1"))["revision"])


def test_start_under_another_name_warns_of_unserved_rows(original_path, tmp_path):
    with open_row_store(tmp_path / "rows.db", create=True) as store:
        store.register_model("previous", "origin")
        store.write_changes("previous", [RowWrite("0/0", None)])
    with start_row_server(original_path, tmp_path / "rows.db") as server:
        assert "has some for previous, which this server does not apply" in server.log
