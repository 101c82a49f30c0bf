"""Tests that empty rows are rejected, since dropping one would misalign the predictions."""

import pytest

CSV_HEADERS = {"content-type": "text/csv"}
FIRST_SAMPLE, LAST_SAMPLE = {"area": 50, "age": 1}, {"area": 180, "age": 2}
NULLS = {"area": None, "age": None}
BODY = "area,age\n50,1\n,\n180,2\n"


@pytest.mark.parametrize("path", ["/predict", "/neighbors", "/explain", "/invocations"])
def test_empty_csv_row_is_rejected_with_its_line(regression_server, path):
    response = regression_server.client.post(path, content=BODY, headers=CSV_HEADERS)
    assert response.status_code in (400, 422)
    assert "line 3: expected a value for at least one feature" in response.text


def test_empty_csv_row_keeps_its_index_with_errors_each(regression_server):
    client = regression_server.client
    first_result, empty_result, last_result = client.post(
        "/predict?errors=each", content=BODY, headers=CSV_HEADERS
    ).json()
    assert [first_result, last_result] == client.post(
        "/predict", json=[FIRST_SAMPLE, LAST_SAMPLE]
    ).json()
    assert "all_null" in str(empty_result)


@pytest.mark.parametrize("empty_record", [{}, NULLS, None], ids=["no keys", "null values", "null"])
@pytest.mark.parametrize(
    ("path", "key"),
    [
        ("/predict", None),
        ("/invocations", "dataframe_records"),
        ("/invocations", "instances"),
        ("/v1/models/{name}:predict", "instances"),
    ],
)
def test_empty_json_record_is_rejected(regression_server, path, key, empty_record):
    client = regression_server.client
    url = path.format(name=client.get("/model").json()["name"])
    for records, statuses in (
        ([FIRST_SAMPLE, LAST_SAMPLE], [200]),
        ([FIRST_SAMPLE, empty_record, LAST_SAMPLE], [400, 422]),
    ):
        assert client.post(url, json={key: records} if key else records).status_code in statuses
