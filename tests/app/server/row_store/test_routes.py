"""Tests of `/rows` on one server with three models in one SQLite store."""

import shutil
from urllib.parse import quote

import httpx
import jsonschema
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine

import knnserve
from tests.rows_support import (
    WRITE_KEY,
    find_nearest_row,
    get_error,
    get_revision,
    parse_response,
    start_row_server,
)
from tests.support import MIXED_SAMPLE, WINE_SAMPLE, make_mixed_table, make_sales_table

MIXED, SALES, WINE = "/models/mixed", "/models/sales", "/models/wine"
ORIGIN = "https://example.com"
READ_HEADERS = {"Authorization": "Bearer read-key"}


@pytest.fixture(scope="module")
def directory(tmp_path_factory, mixed_file, sales_file, wine_file):
    path = tmp_path_factory.mktemp("rows")
    for name, file in {"mixed": mixed_file, "sales": sales_file, "wine": wine_file}.items():
        shutil.copy(file, path / f"{name}.joblib")
    return path


@pytest.fixture(scope="module")
def server(directory):
    options = "--cors-origin", ORIGIN, "--max-samples", 200, "--grpc-port", 0
    variables = {"KNNSERVE_API_KEY": "read-key"}
    with start_row_server(directory, directory / "rows.db", *options, env=variables) as server:
        yield server


@pytest.fixture
def client(server):
    return server.client


def make_row(row_id, **changes):
    return MIXED_SAMPLE | {"id": row_id, "kind": "fig"} | changes


def get_summary(client, prefix=MIXED):
    return parse_response(client.get(f"{prefix}/rows"))


def read_store_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.glob("rows.db*"))


def test_upsert_relabel_and_delete_change_next_prediction(client):
    sample = MIXED_SAMPLE | {"model_config": 5.125}
    for label in "plum", "quince":
        row = sample | {"id": "new", "kind": label}
        written = parse_response(client.post(f"{MIXED}/rows", json=row))
        assert written["ids"] == ["new"]
        assert parse_response(client.get(f"{MIXED}/rows/new")) == row
        response = client.post(f"{MIXED}/neighbors?k=2", json=sample)
        first, second = response.json()["neighbors"]
        assert (first["label"], first["distance"]) == (label, pytest.approx(0, abs=1e-9))
        assert second["distance"] > 1e-9
        assert get_revision(response) == written["revision"]
    assert "quince" in parse_response(client.post(f"{MIXED}/proba", json=sample))["probabilities"]
    assert "class" in get_summary(client)["retraining_due"][0]

    deleted = parse_response(client.delete(f"{MIXED}/rows/new"))
    assert deleted == {"revision": written["revision"] + 1}
    assert find_nearest_row(client, sample, MIXED)["distance"] > 1e-9
    for method in "GET", "DELETE":
        assert get_error(client.request(method, f"{MIXED}/rows/new")) == (404, "not_found")


def test_reading_client_follows_changes_of_classes(server, client):
    with knnserve.Client(server.url + MIXED, "read-key") as reader:
        expected = reader.predict_proba([MIXED_SAMPLE] * 3)
        parse_response(client.post(f"{MIXED}/rows", json=make_row("apple", kind="apple")))
        assert reader.predict_proba([MIXED_SAMPLE] * 3).shape == (3, 4)
        assert reader.classes_[0] == "apple"
        parse_response(client.delete(f"{MIXED}/rows/apple"))
        np.testing.assert_array_equal(reader.predict_proba([MIXED_SAMPLE] * 3), expected)


def test_model_without_id_column_uses_row_numbers_and_generated_ids(client):
    trained_row = parse_response(client.get(f"{WINE}/rows/0"))
    assert find_nearest_row(client, trained_row, WINE)["row"] == 0
    parse_response(client.delete(f"{WINE}/rows/0"))
    assert find_nearest_row(client, trained_row, WINE)["row"] != 0
    ids = parse_response(client.post(f"{WINE}/rows", json=[trained_row] * 2))["ids"]
    assert len(set(ids)) == 2
    assert parse_response(client.get(f"{WINE}/rows/{ids[1]}")) == trained_row


@pytest.mark.parametrize("row_id", ["a/b", "/a//b/", "50%", "%2F", "..", "a b?c#d", "梨", "'; --"])
def test_id_with_special_characters_round_trips(server, row_id):
    with knnserve.Client(server.url + MIXED, WRITE_KEY) as client:
        assert client.add_rows([make_row(row_id)])["ids"] == [row_id]
        path = f"{MIXED}/rows/{quote(row_id, safe='').replace('.', '%2E')}"
        assert parse_response(server.client.get(path))["id"] == row_id
        client.delete_row(row_id)
        with pytest.raises(knnserve.ServiceError) as raised:
            client.delete_row(row_id)
    assert raised.value.status == 404


@pytest.mark.parametrize(("prefix", "id_name"), [(MIXED, "id"), (SALES, "key")])
def test_json_csv_and_dataframe_store_equal_rows(server, client, prefix, id_name):
    frame = make_mixed_table(8, seed=5) if prefix == MIXED else make_sales_table(8, seed=5)
    frame[id_name] = [f"table-{index}" for index in range(8)]
    path, target = f"{prefix}/rows", "kind" if prefix == MIXED else "price"
    with knnserve.Client(server.url + prefix, WRITE_KEY) as python_client:
        writers = [
            lambda: client.post(path, content=frame.to_json(orient="records")).json(),
            lambda: client.post(
                path, content=frame.to_csv(index=False), headers={"content-type": "text/csv"}
            ).json(),
            lambda: python_client.add_rows(frame.rename(columns=str.upper)),
            lambda: python_client.add_rows(frame.drop(columns=target), frame[target]),
        ]
        results = []
        for write_rows in writers:
            written = write_rows()
            assert written.get("ids") == frame[id_name].tolist(), written
            results.append([client.get(f"{path}/{row_id}").json() for row_id in written["ids"]])
    assert all(result == results[0] for result in results)
    assert [row[target] for row in results[0]] == frame[target].tolist()


@pytest.mark.parametrize(
    ("invalid_row", "column"),
    [
        (make_row("b", model_config="5"), "model_config"),
        (make_row("b", model_config=1e9), "model_config"),
        (make_row("b", kind=None), "kind"),
        (make_row("b", kind=["fig"]), "kind"),
        (make_row("b", colour="red"), "colour"),
        (make_row("b" * 1000), "id"),
        (make_row({"nested": 1}), "id"),
        (MIXED_SAMPLE, "kind"),
    ],
)
def test_one_invalid_row_rejects_batch_despite_force(client, invalid_row, column):
    revision = get_summary(client)["revision"]
    response = client.post(f"{MIXED}/rows?force=true", json=[make_row("valid"), invalid_row])
    assert response.status_code == 422
    assert response.json()["detail"][0]["loc"] == ["body", 1, column]
    assert get_summary(client)["revision"] == revision


@pytest.mark.parametrize(
    ("body", "expected_error"),
    [
        (b"", (422, "json_invalid")),
        (b"\xff", (422, "json_invalid")),
        (b'{"gappy": NaN}', (422, "json_invalid")),
        (b'{"id": "\\ud800"}', (422, "json_invalid")),
        (b'{"id": 1%s}' % (b"0" * 30), (422, "json_invalid")),
        pytest.param(b"[" * 100_000, (422, "json_invalid"), id="nested"),
        (b'{"kind": "fig", "kind": "plum"}', (422, "repeated_key")),
        (b"[1]", (422, "dict_type")),
        (b"null", (422, "dict_type")),
        pytest.param(b"[%s{}]" % (b"{}," * 200), (413, "too_large"), id="too-many"),
    ],
)
def test_malformed_body_is_rejected(client, body, expected_error):
    assert get_error(client.post(f"{MIXED}/rows", content=body)) == expected_error


def test_csv_number_format_applies_to_target_and_metadata(client):
    body = "key;area;age;district;rooms;fee;price\ncomma;44,6;7,5;north;1;1.500;1.200,5\n"
    parse_response(client.post(f"{SALES}/rows", content=body, headers={"content-type": "text/csv"}))
    row = parse_response(client.get(f"{SALES}/rows/comma"))
    assert (row["area"], row["fee"], row["price"]) == (44.6, 1500, 1200.5)


def test_csv_with_two_target_columns_is_rejected(client):
    table = pd.DataFrame([make_row("a")]).iloc[:, [*range(8), 7]].to_csv(index=False)
    response = client.post(f"{MIXED}/rows", content=table, headers={"content-type": "text/csv"})
    assert get_error(response) == (422, "repeated_key")


def test_empty_batch_changes_nothing(client):
    expected = {"ids": [], "revision": get_summary(client)["revision"]}
    assert parse_response(client.post(f"{MIXED}/rows", json=[])) == expected


def make_suspicious_rows(mistake):
    if mistake == "typo":
        return MIXED, pd.DataFrame([make_row("typo", kind="plumm")])
    if mistake == "unit":
        frame = make_sales_table(1, seed=3)
        return SALES, frame.assign(key="unit", price=frame["price"] * 1000)
    frame = make_mixed_table(150, seed=3)
    if mistake == "constant":
        return MIXED, frame.assign(id="constant-" + frame["id"], model_config=5.0)
    labels = np.random.default_rng(0).permutation(frame["kind"])
    return MIXED, frame.assign(id="shuffled-" + frame["id"], kind=labels)


@pytest.mark.parametrize("mistake", ["typo", "unit", "constant", "shuffled"])
def test_probable_mistake_needs_force(server, mistake):
    prefix, frame = make_suspicious_rows(mistake)
    with knnserve.Client(server.url + prefix, WRITE_KEY) as client:
        with pytest.raises(knnserve.SampleError, match=r"pass \?force=true"):
            client.add_rows(frame)
        for row_id in client.add_rows(frame, force=True)["ids"]:
            client.delete_row(row_id)


def test_correction_of_rows_to_one_value_needs_no_force(server):
    frame = make_mixed_table(40, seed=4)
    frame["id"] = "corrected-" + frame["id"]
    with knnserve.Client(server.url + MIXED, WRITE_KEY) as client:
        row_ids = client.add_rows(frame)["ids"]
        assert client.add_rows(frame.assign(model_config=5.0))["ids"] == row_ids
        for row_id in row_ids:
            client.delete_row(row_id)


def test_batch_without_ids_is_rejected_while_model_has_its_rows(server):
    frame = load_wine(as_frame=True).data[:6] * 1.01
    with knnserve.Client(server.url + WINE, WRITE_KEY) as client:
        row_ids = client.add_rows(frame, [0] * 6)["ids"]
        with pytest.raises(knnserve.SampleError, match="already contains all 6 rows"):
            client.add_rows(frame, [0] * 6)
        for row_id in row_ids:
            client.delete_row(row_id)
        assert len(client.add_rows(frame, [0] * 6)["ids"]) == 6


def test_batch_of_corrections_is_accepted(server):
    frame = make_mixed_table(600, seed=4).assign(id=lambda frame: "error-" + frame["id"])
    frame = frame[frame["model_config"].between(2, 10) & frame["酸度"].between(-1, 3)]
    with knnserve.Client(server.url + MIXED, WRITE_KEY) as client:
        corrections = frame[client.predict(frame) != frame["kind"]]
        assert len(client.add_rows(corrections)["ids"]) == len(corrections) > 30


def test_replaced_and_deleted_values_leave_store_files(client, directory):
    (row,) = make_sales_table(1).assign(key="erased", district="north").to_dict("records")
    parse_response(client.post(f"{SALES}/rows", json=row | {"agent": "first secret"}))
    assert b"first secret" in read_store_bytes(directory)
    parse_response(client.post(f"{SALES}/rows", json=row | {"agent": "second secret"}))
    assert b"first secret" not in read_store_bytes(directory)
    parse_response(client.delete(f"{SALES}/rows/erased"))
    assert b"secret" not in read_store_bytes(directory)


@pytest.mark.parametrize(
    ("method", "path"), [("POST", ""), ("GET", ""), ("GET", "/s0001"), ("DELETE", "/s0001")]
)
def test_routes_require_write_key(server, method, path):
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        statuses = [
            client.request(method, f"{MIXED}/rows{path}", headers=headers).status_code
            for headers in ({}, {"Authorization": "Bearer other"}, READ_HEADERS)
        ]
    assert statuses == [401, 401, 403]


def test_wine_model_is_private(client):
    assert parse_response(client.get(f"{WINE}/model"))["public"] is False
    response = client.post(f"{WINE}/neighbors", json=WINE_SAMPLE, headers=READ_HEADERS)
    assert "features" not in parse_response(response)["neighbors"][0]


def test_every_protocol_reports_revision(server, client):
    grpc = pytest.importorskip("grpc")
    from open_inference.grpc import protocol, service

    row = WINE_SAMPLE | {client.get(f"{WINE}/model").json()["target"]: 0}
    revision = parse_response(client.post(f"{WINE}/rows", json=row))["revision"]
    values = list(WINE_SAMPLE.values())
    tensor = {"name": "input", "shape": [1, 13], "datatype": "FP64"}
    bodies = {
        f"{WINE}/predict": WINE_SAMPLE,
        f"{WINE}/proba": [WINE_SAMPLE] * 200,
        f"{WINE}/explain": WINE_SAMPLE,
        f"{WINE}/invocations": {"dataframe_records": [WINE_SAMPLE]},
        "/v1/models/wine:predict": {"instances": [values]},
        "/v2/models/wine/infer": {"inputs": [tensor | {"data": values}]},
    }
    for path, body in bodies.items():
        response = client.post(path, json=body)
        assert (response.status_code, get_revision(response)) == (200, revision), path
    inputs = [tensor | {"contents": {"fp64_contents": values}}]
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        _, call = service.GRPCInferenceServiceStub(channel).ModelInfer.with_call(
            protocol.ModelInferRequest(model_name="wine", inputs=inputs),
            metadata=[("authorization", "Bearer read-key")],
        )
    assert dict(call.trailing_metadata())["x-row-revision"] == str(revision)


def test_cors_allows_delete_and_exposes_revision(client):
    headers = {"Origin": ORIGIN, "Access-Control-Request-Method": "DELETE"}
    assert client.options(f"{MIXED}/rows/a", headers=headers).status_code == 200
    response = client.get(f"{MIXED}/rows", headers={"Origin": ORIGIN})
    assert "X-Row-Revision" in response.headers["access-control-expose-headers"]


@pytest.mark.parametrize("prefix", [MIXED, SALES])
def test_openapi_example_is_accepted_and_responses_match_schemas(client, prefix):
    document = parse_response(client.get(f"{prefix}/openapi.json"))
    schemas = document["components"]["schemas"]
    assert set(document["paths"]["/rows/{id}"]) == {"get", "delete"}
    assert {"401", "403", "409", "422", "503"} < set(
        document["paths"]["/rows"]["post"]["responses"]
    )
    written = client.post(f"{prefix}/rows", json=schemas["LabelledSample"]["examples"][0])
    path = f"{prefix}/rows/{parse_response(written)['ids'][0]}"
    responses = {
        "RowsWritten": written,
        "RowSummary": client.get(f"{prefix}/rows"),
        "LabelledSample": client.get(path),
        "RowDeleted": client.delete(path),
    }
    for name, response in responses.items():
        jsonschema.validate(parse_response(response), schemas[name])


def test_metrics_report_rows(client):
    parse_response(client.post(f"{MIXED}/rows", json=make_row("counted")))
    summary, lines = get_summary(client), client.get("/metrics").text.splitlines()
    assert {
        f'knnserve_row_revision{{model="mixed"}} {summary["revision"]:.1f}',
        f'knnserve_stored_rows{{model="mixed"}} {summary["stored_rows"]:.1f}',
        'knnserve_row_store_up{model=""} 1.0',
    } < set(lines)
    counts = [line for line in lines if line.startswith('knnserve_row_changes_total{model="mixed"')]
    assert sum(float(line.split()[-1]) for line in counts) == summary["revision"]


def test_server_without_row_store_has_no_rows_routes(wine_server):
    response = wine_server.client.post("/rows", json=WINE_SAMPLE)
    assert get_error(response) == (404, "not_found")
    assert "--row-store" in response.text
    assert "x-row-revision" not in response.headers
    assert "/rows" not in wine_server.client.get("/openapi.json").json()["paths"]


def test_exported_rows_replace_themselves(server, directory):
    def export_rows():
        return knnserve.load(directory / "wine.joblib").export_rows(row_store=directory / "rows.db")

    rows = export_rows()
    edited = rows[:2].assign(alcohol=12.125)
    body, headers = edited[:1].to_csv(index=False), {"Content-Type": "text/csv"}
    ids = parse_response(server.client.post(f"{WINE}/rows", content=body, headers=headers))["ids"]
    with knnserve.Client(str(server.client.base_url.join(WINE)), key=WRITE_KEY) as client:
        ids += client.add_rows(edited[1:])["ids"]
    assert ids == edited["knnserve_id"].tolist()
    pd.testing.assert_frame_equal(export_rows(), pd.concat([edited, rows[2:]]))


def test_empty_spreadsheet_rows_are_skipped(client):
    rows = pd.DataFrame([make_row("before-empty"), {}, make_row("after-empty"), {}])
    body, headers = rows.to_csv(index=False), {"Content-Type": "text/csv"}
    result = parse_response(client.post(f"{MIXED}/rows", content=body, headers=headers))
    assert result["ids"] == ["before-empty", "after-empty"]
