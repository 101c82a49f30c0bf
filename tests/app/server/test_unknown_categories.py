"""Tests of unknown categories in every interface, with KNNSERVE_TOLERATE set."""

import pytest

from tests.support import MIXED_SAMPLE, start_server

SAMPLE = MIXED_SAMPLE | {"schema": "west"}


@pytest.fixture(scope="module")
def client(mixed_file):
    with start_server(mixed_file, env={"KNNSERVE_TOLERATE": "categories,gaps"}) as server:
        yield server.client


@pytest.mark.parametrize("route", ["/predict", "/proba", "/neighbors?same=schema", "/explain"])
def test_every_route_reports_unknown_categories(client, route):
    results = client.post(
        route, json=[SAMPLE, MIXED_SAMPLE, SAMPLE | {"grade": 9, "酸度": None}]
    ).json()
    assert [result["unknown"] for result in results] == [["schema"], [], ["schema", "grade"]]
    assert [result["imputed"] for result in results] == [[], [], ["酸度"]]


def test_unknown_category_result_is_same_in_json_csv_and_tensors(client):
    result = client.post("/predict", json=SAMPLE).json()
    assert client.post("/predict", json=SAMPLE | {"schema": "up", "kind": "fig"}).json() == result
    text = f"{','.join(SAMPLE)}\n{','.join(map(str, SAMPLE.values()))}\n"
    response = client.post("/predict", content=text, headers={"content-type": "text/csv"})
    assert response.json() == [result]
    datatypes = {str: "BYTES", bool: "BOOL", int: "INT64", float: "FP64"}
    inputs = [
        {"name": name, "shape": [1], "datatype": datatypes[type(value)], "data": [value]}
        for name, value in SAMPLE.items()
    ]
    request = {"inputs": inputs, "outputs": [{"name": "unknown"}, {"name": "novelty"}]}
    unknown, novelty = client.post("/v2/models/table/infer", json=request).json()["outputs"]
    assert unknown["data"] == [name == "schema" for name in SAMPLE]
    assert novelty["data"] == [result["novelty"]]


def test_card_and_openapi_schema_reflect_validation_policy(client):
    features = {entry["name"]: entry for entry in client.get("/model").json()["features"]}
    assert features["schema"]["tolerates"] == ["categories", "gaps"]
    sample = client.get("/openapi.json").json()["components"]["schemas"]["Sample"]
    assert "enum" not in str(sample["properties"]["schema"])
    assert client.post("/predict", json=SAMPLE | {"酸度": 1e6}).status_code == 422
