"""Tests of start-up errors, the row limit, and outages of the database or the disk."""

import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import knnserve
from knnserve.errors import KnnserveError
from knnserve_app.application import create_app
from knnserve_app.server.settings import read_settings
from tests.postgres_support import PASSWORD
from tests.rows_support import (
    WRITE_KEY,
    get_error,
    get_revision,
    parse_response,
    start_row_server,
)
from tests.support import MIXED_SAMPLE, run_cli, wait_until


def post_rows(server, *row_ids):
    rows = [MIXED_SAMPLE | {"id": row_id, "kind": "fig"} for row_id in row_ids]
    return server.client.post("/rows?force=true", json=rows)


def assert_predictions_continue(server, revision):
    response = server.client.post("/predict", json=MIXED_SAMPLE)
    assert (response.status_code, get_revision(response)) == (200, revision)
    assert server.client.get("/health/ready").status_code == 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"row_store": "rows.db"}, "--row-store requires KNNSERVE_WRITE_KEY"),
        ({"write_key": "a,b", "api_key": "b"}, "have a key in common"),
        ({"write_key": "a,"}, "found an empty key"),
    ],
)
def test_invalid_keys_are_rejected(options, message):
    with pytest.raises(KnnserveError, match=message):
        read_settings(**options)


def test_server_without_row_store_does_not_import_sqlalchemy():
    code = "import sys, knnserve_app.application; sys.exit('sqlalchemy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_unreachable_store_stops_start_without_revealing_password(mixed_file, tmp_path):
    url = f"postgresql://user:{PASSWORD}@/rows?host={tmp_path}"
    arguments = "serve", mixed_file, "--port", 0, "--row-store", url
    result = run_cli(*arguments, env={"KNNSERVE_WRITE_KEY": WRITE_KEY})
    assert result.returncode == 1
    assert "row store postgresql:///rows" in result.stderr
    assert PASSWORD not in result.stdout + result.stderr


def test_wine_model_is_not_published_without_api_key(wine_file, tmp_path):
    options = {"model": wine_file, "root_path": "/knn", "write_key": WRITE_KEY}
    create_app(read_settings(**options))
    with pytest.raises(KnnserveError, match="would expose this model"):
        create_app(read_settings(**options, row_store=str(tmp_path / "rows.db")))


@pytest.fixture(scope="module")
def limited_server(mixed_file, tmp_path_factory):
    store_path = tmp_path_factory.mktemp("store") / "rows.db"
    with start_row_server(
        mixed_file, store_path, "--max-stored-rows", 10, "--expose-rows"
    ) as server:
        yield server


def test_limit_holds_for_concurrent_writes_and_allows_replacement(limited_server):
    server = limited_server
    assert get_error(post_rows(server, *map(str, range(11)))) == (409, "row_store_full")
    with ThreadPoolExecutor(16) as executor:
        responses = list(executor.map(lambda index: post_rows(server, f"r{index}"), range(16)))
    written = [response.json() for response in responses if response.status_code == 200]
    assert sorted(response.status_code for response in responses) == [200] * 10 + [409] * 6
    assert len({result["revision"] for result in written}) == 10
    (reason,) = parse_response(server.client.get("/rows"))["retraining_due"]
    assert "--max-stored-rows (10)" in reason
    wait_until(lambda: f"retraining is due, because {reason}" in server.log)

    parse_response(post_rows(server, *written[0]["ids"]))
    for result in written:
        parse_response(server.client.delete(f"/rows/{result['ids'][0]}"))
    summary = parse_response(server.client.get("/rows"))
    assert (summary["stored_rows"], summary["retraining_due"]) == (0, [])


def test_local_client_without_key_can_read_exposed_rows_but_not_write(limited_server):
    with knnserve.Client(limited_server.url) as client:
        assert len(client.predict([MIXED_SAMPLE])) == 1
        (row_number,) = client.kneighbors([MIXED_SAMPLE], 1)[1][0]
        with pytest.raises(knnserve.ServiceError, match="KNNSERVE_WRITE_KEY") as raised:
            client.delete_row(f"s{row_number:04}")
    assert raised.value.status == 401
    response = limited_server.client.get(f"/rows/s{row_number:04}", headers={"Authorization": ""})
    assert response.status_code == 200


def test_deleted_row_is_removed_from_openapi_example(limited_server):
    def list_example_ids():
        paths = parse_response(limited_server.client.get("/openapi.json"))["paths"]
        content = paths["/neighbors"]["post"]["responses"]["200"]["content"]["application/json"]
        return [neighbor["id"] for neighbor in content["examples"]["one"]["value"]["neighbors"]]

    deleted_id, *remaining_ids = list_example_ids()
    parse_response(limited_server.client.delete(f"/rows/{deleted_id}"))
    assert list_example_ids()[:-1] == remaining_ids


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="requires prlimit")
def test_full_disk_rejects_writes_until_space_is_available(mixed_file, tmp_path):
    with start_row_server(mixed_file, tmp_path / "rows.db") as server:
        revision = parse_response(post_rows(server, "before"))["revision"]
        # A file size limit makes SQLite's writes fail as on a full disk.
        process = psutil.Process(server.process.pid)
        limits = process.rlimit(resource.RLIMIT_FSIZE)
        process.rlimit(
            resource.RLIMIT_FSIZE, (os.path.getsize(tmp_path / "rows.db-wal"), limits[1])
        )
        response = post_rows(server, *(f"rejected-{index}" for index in range(200)))
        assert get_error(response) == (503, "write_unconfirmed")
        assert response.headers["retry-after"] == "1"
        assert_predictions_continue(server, revision)

        process.rlimit(resource.RLIMIT_FSIZE, limits)
        wait_until(lambda: post_rows(server, "after").status_code == 200)
        assert parse_response(server.client.get("/rows"))["stored_rows"] == 2


def test_postgres_outages_reject_writes_until_recovery(mixed_file, postgres_server):
    with start_row_server(mixed_file, postgres_server.create_database()) as server:
        revision = parse_response(post_rows(server, "before"))["revision"]
        postgres_server.stop()
        try:
            wait_until(lambda: 'row_store_up{model=""} 0' in server.client.get("/metrics").text)
            for response in post_rows(server, "rejected"), server.client.delete("/rows/before"):
                assert get_error(response) == (503, "row_store_unavailable")
            assert_predictions_continue(server, revision)
            assert server.client.get("/rows/before").status_code == 200
        finally:
            postgres_server.start()
        wait_until(lambda: post_rows(server, "after-restart").status_code == 200)

        with postgres_server.suspend_processes():
            assert post_rows(server, "after-hang").status_code == 503
            assert_predictions_continue(server, revision + 1)
        wait_until(lambda: post_rows(server, "after-hang").status_code == 200)
        assert parse_response(server.client.get("/rows"))["stored_rows"] == 3

        with postgres_server.suspend_processes():
            server.process.terminate()
            assert server.process.wait(60) == 0
        assert "is available again" in server.log
        assert PASSWORD not in server.log
