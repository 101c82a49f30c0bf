"""Error responses for invalid bodies, queries and routes, and for exceeded limits."""

import gzip
import json

import pytest

from tests.support import MIXED_SAMPLE, WINE_SAMPLE, start_server

VALID_BODY = json.dumps(WINE_SAMPLE)


@pytest.fixture(scope="module")
def exposed_server(mixed_file):
    with start_server(mixed_file, "--expose-rows") as server:
        yield server


def assert_rejected(server, body, status=422, path="/predict", **options):
    """Post `body`, check the status and format of the error, and return its `detail` list."""
    response = server.client.post(path, content=body, **options)
    assert response.status_code == status, response.text
    detail = response.json()["detail"]
    assert 1 <= len(detail) <= 20
    assert all(
        list(entry) == ["loc", "msg", "type"] and len(entry["msg"]) < 300 for entry in detail
    )
    return detail


@pytest.mark.parametrize(
    "value",
    ["99", "-0.1", "NaN", "Infinity", "-Infinity", "1e999", "true", '"2.5"', "null", "[2.5]", "{}",
     "9" * 400, f'"{"x" * 100_000}"'],
    ids=lambda value: value[:10],
)  # fmt: skip
def test_invalid_number_reports_feature_and_expected_range(wine_server, value):
    invalid_body = VALID_BODY.replace("2.61", value)
    (entry,) = assert_rejected(wine_server, invalid_body)
    assert entry["loc"] == ["body", "ash"]
    assert entry["msg"].startswith("expected a number from 0 to ")
    assert assert_rejected(wine_server, f"[{VALID_BODY},{invalid_body}]") == [
        entry | {"loc": ["body", 1, "ash"]}
    ]


def test_misspelled_feature_name_error_includes_suggestion(wine_server):
    unknown_issue, missing_issue = assert_rejected(
        wine_server, VALID_BODY.replace("alcohol", "Alcohl")
    )
    assert (unknown_issue["loc"], unknown_issue["type"]) == (["body", "Alcohl"], "extra_forbidden")
    assert unknown_issue["msg"].endswith('Did you mean "alcohol"?')
    assert (missing_issue["loc"], missing_issue["type"]) == (["body", "alcohol"], "missing")


def test_unknown_category_error_lists_categories(mixed_server):
    (entry,) = assert_rejected(mixed_server, json.dumps(MIXED_SAMPLE | {"schema": "Nort"}))
    assert entry["msg"] == (
        'expected one of "east", "north", "south", found "Nort". Did you mean "north"?'
    )


@pytest.mark.parametrize(
    "body",
    [
        "",
        " ",
        "{",
        VALID_BODY[:-1],
        VALID_BODY + "x",
        b"\xff\xfe{\x00",
        '{"\\ud800": 1}',
        "[" * 900,
        "9" * 9999,
    ],
    ids=lambda body: repr(body[:10]),
)
def test_malformed_json_reports_json_invalid(wine_server, body):
    assert assert_rejected(wine_server, body)[0]["type"] == "json_invalid"


@pytest.mark.parametrize("body", ["1", "null", '"x"', "[[14.06, 2.15]]", "[null]"])
def test_non_object_sample_is_rejected(wine_server, body):
    assert "features by name" in assert_rejected(wine_server, body)[0]["msg"]


@pytest.mark.parametrize(
    "build_body",
    [
        lambda: json.dumps([{}] * 50_000),
        lambda: json.dumps({f"k{i}": 0 for i in range(1_000_000)}),
        lambda: json.dumps([{f"k{i}": 0 for i in range(900)}] * 1000),
        lambda: json.dumps({"k" * 1_000_000: 0}),
        lambda: json.dumps({"ash": [[]] * 2_000_000}),
    ],
)
def test_large_invalid_body_returns_short_error(wine_server, build_body):
    assert len(json.dumps(assert_rejected(wine_server, build_body()))) < 6000


@pytest.mark.parametrize("query", ["k=0", "k=152", "k=1.5", "k=", "k=x", "k=%C2%B2", "k=-1"])
def test_invalid_k_is_rejected(wine_server, query):
    assert assert_rejected(wine_server, VALID_BODY, path=f"/neighbors?{query}")[0]["loc"] == [
        "query",
        "k",
    ]


@pytest.mark.parametrize("coverage", ["0", "1", "90", "nan", "x", ""])
def test_invalid_coverage_is_rejected(wine_server, coverage):
    (entry,) = assert_rejected(wine_server, VALID_BODY, path=f"/proba?coverage={coverage}")
    assert entry["loc"] == ["query", "coverage"]


@pytest.mark.parametrize(
    ("path", "name", "expected_text"),
    [
        ("/proba?coverge=0.5", "coverge", 'Did you mean "coverage"?'),
        ("/predict?k=3", "k", "among coverage, max_error, outlier_rate, errors"),
        ("/neighbors?k=3&k=4", "k", "expected one value, found 2"),
        ("/predict?errors=all", "errors", 'expected "each"'),
        ("/predict?%FF", "\ufffd", "expected a query parameter"),
    ],
)
def test_invalid_query_parameter_is_rejected(wine_server, path, name, expected_text):
    (entry,) = assert_rejected(wine_server, VALID_BODY, path=path)
    assert entry["loc"] == ["query", name]
    assert expected_text in entry["msg"]


def test_unexpected_query_is_rejected_except_by_probes(wine_server):
    assert wine_server.client.get("/model?x=1").status_code == 422
    assert "no query" in wine_server.client.post("/v2/models/wine/infer?k=1").json()["error"]
    assert wine_server.client.get("/health/ready?from=balancer").status_code == 200


@pytest.mark.parametrize("path", ["/predict?", "/neighbors?k=2&same=id&"])
@pytest.mark.parametrize("repeat_count", [1, 400])
def test_errors_each_returns_each_error_at_its_sample_index(exposed_server, path, repeat_count):
    valid_sample = json.dumps(MIXED_SAMPLE | {"id": "s0001"})
    items = [
        *(
            "null",
            valid_sample,
            valid_sample.replace("5.0", "1e9"),
            "[1, 2]",
            valid_sample.replace("0.5", "null"),
        ),
        *(
            valid_sample.replace("{", '{"grade": 1,'),
            '{"a,]": "}"}',
            valid_sample.replace("5.0", "NaN"),
        ),
        *(valid_sample, "{}"),
    ]
    single_results = [
        exposed_server.client.post(path, content=f"[{item}]").json() for item in items
    ]
    body = "[ " + " ,\n".join(items * repeat_count) + " ]\n"
    response = exposed_server.client.post(f"{path}errors=each", content=body).raise_for_status()
    assert len(response.json()) == len(items) * repeat_count
    for row, (actual, expected) in enumerate(
        zip(response.json(), single_results * repeat_count, strict=True)
    ):
        if isinstance(expected, list):
            assert actual == expected[0]
        else:
            expected_details = [
                entry | {"loc": ["body", row, *entry["loc"][2:]]} for entry in expected["detail"]
            ]
            assert actual["detail"] in (
                expected_details,
                expected_details[: 1 if row > 1000 else None],
            )


def test_errors_each_accepts_csv_and_rejects_malformed_batch(wine_server):
    path, row = "/predict?errors=each", ",".join(map(str, WINE_SAMPLE.values()))
    table = "\n".join(
        [",".join(WINE_SAMPLE), row.replace("2.61", "99"), row, row.replace("2.61", "x")]
    )
    response = wine_server.client.post(path, content=table, headers={"content-type": "text/csv"})
    first_result, second_result, third_result = response.json()
    assert second_result == wine_server.client.post("/predict", content=VALID_BODY).json()
    assert [result["detail"][0]["loc"] for result in (first_result, third_result)] == [
        ["body", 0, "ash"],
        ["body", 2, "ash"],
    ]
    results = wine_server.client.post(path, json=[1, 2]).json()
    assert ["detail" in result for result in results] == [True, True]
    assert wine_server.client.post(path, json=[]).json() == []
    for body in "{}", f"[{VALID_BODY},]", f"[1, {VALID_BODY[:-1]}]":
        assert_rejected(wine_server, body, path=path)


def test_invalid_csv_reports_row_and_feature(wine_server):
    row = ",".join(map(str, WINE_SAMPLE.values()))
    table = "\n".join([",".join(WINE_SAMPLE), row, row.replace("2.61", "99")])
    (entry,) = assert_rejected(wine_server, table, headers={"content-type": "text/csv"})
    assert entry["loc"] == ["body", 1, "ash"]
    for charset in "nonsense", "hex", "utf-16":
        assert_rejected(
            wine_server, table, headers={"content-type": f"text/csv; charset={charset}"}
        )


def test_default_limits_match_documentation(wine_server):
    assert "16,777,216 bytes" in assert_rejected(wine_server, b" " * (2**24 + 1), 413)[0]["msg"]
    assert (
        "50,000 samples" in assert_rejected(wine_server, json.dumps([{}] * 50_001), 413)[0]["msg"]
    )
    (entry,) = assert_rejected(
        wine_server, json.dumps([WINE_SAMPLE] * 10_001), 413, "/neighbors?k=100"
    )
    assert "1,000,000 neighbours" in entry["msg"]


def test_configured_limits_apply_to_every_body_format(wine_file):
    options = "--max-body-bytes", 2000, "--max-samples", 2, "--max-neighbors", 20
    with start_server(wine_file, *options) as server:
        assert (
            server.client.post("/predict", content=f"[{VALID_BODY},{VALID_BODY}]").status_code
            == 200
        )
        assert_rejected(server, f"[{VALID_BODY},{VALID_BODY},{VALID_BODY}]", 413)
        assert_rejected(server, f"[{VALID_BODY},{VALID_BODY}]", 413, "/neighbors")
        assert_rejected(server, iter([b" " * 1500, b" " * 1500, VALID_BODY.encode()]), 413)
        table = ",".join(WINE_SAMPLE) + 3 * ("\n" + ",".join(map(str, WINE_SAMPLE.values())))
        assert_rejected(server, table, 413, headers={"content-type": "text/csv"})
        tensor = {
            "name": "x",
            "shape": [3, 13],
            "datatype": "FP64",
            "data": [*WINE_SAMPLE.values()] * 3,
        }
        response = server.client.post("/v2/models/wine/infer", json={"inputs": [tensor]})
        assert response.status_code == 413


def test_compressed_body_returns_415(wine_server):
    assert_rejected(
        wine_server, gzip.compress(VALID_BODY.encode()), 415, headers={"content-encoding": "gzip"}
    )


def test_routing_errors_use_standard_error_format(wine_server):
    assert_rejected(wine_server, VALID_BODY, 404, "/nothing")
    assert_rejected(wine_server, VALID_BODY, 405, "/model")
    response = wine_server.client.get("/predict")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
