"""The /predict, /proba and /neighbors routes, and their OpenAPI examples."""

import json

import numpy as np
import pytest
from sklearn.datasets import load_wine

import knnserve
from tests.support import MIXED_SAMPLE, WINE_SAMPLE, make_mixed_table, start_server

EXPECTED_ROWS = [53, 34, 15, 54, 16, 22, 45, 57, 0, 33, 6, 26, 36, 19, 17]
EXPECTED_DISTANCES = [
    1.7932, 1.8397, 2.0447, 2.2061, 2.2169, 2.3021, 2.3545, 2.3548, 2.3811, 2.3932, 2.4513,
    2.4605, 2.4668, 2.4737, 2.5071,
]  # fmt: skip
WINE_FRAME = load_wine(as_frame=True).data


def post_json(server, path, body):
    """Post `body` as JSON and return the decoded body of the successful response."""
    return server.client.post(path, json=body).raise_for_status().json()


def test_predict_returns_single_prediction(wine_server):
    result = post_json(wine_server, "/predict", WINE_SAMPLE)
    assert 0 < result.pop("novelty") < 1
    assert result == {
        "prediction": 0, "label": "class_0", "outlier": False, "extrapolated": [], "imputed": [],
        "unknown": [],
    }  # fmt: skip


def test_proba_adds_probabilities_and_prediction_set(wine_server):
    result = post_json(wine_server, "/proba", WINE_SAMPLE)
    assert result.pop("probabilities") == {"class_0": 1.0, "class_1": 0.0, "class_2": 0.0}
    assert result.pop("prediction_set") == ["class_0"]
    assert result == post_json(wine_server, "/predict", WINE_SAMPLE)
    assert len(post_json(wine_server, "/proba?coverage=0.999", WINE_SAMPLE)["prediction_set"]) == 3


def test_neighbors_returns_nearest_reference_rows(wine_server):
    neighbors = post_json(wine_server, "/neighbors", WINE_SAMPLE)["neighbors"]
    assert [entry["row"] for entry in neighbors] == EXPECTED_ROWS
    assert [round(entry["distance"], 4) for entry in neighbors] == EXPECTED_DISTANCES
    assert {(entry["label"], entry["weight"]) for entry in neighbors} == {("class_0", 1 / 15)}
    assert neighbors[0]["features"] == WINE_FRAME.iloc[53].to_dict()


@pytest.mark.parametrize("k", [1, 151])
def test_k_changes_only_neighbor_count(wine_server, k):
    samples = WINE_FRAME.to_dict("records")
    results = post_json(wine_server, f"/neighbors?k={k}", samples)
    for result in results:
        weights = [entry["weight"] for entry in result.pop("neighbors")]
        assert weights == ([1 / 15] * 15 + [0] * 136)[:k]
    for result, probabilities in zip(
        results, post_json(wine_server, "/proba", samples), strict=True
    ):
        assert result.pop("listed_weight") == pytest.approx(min(k / 15, 1))
        votes = result.pop("votes")
        assert sum(vote["count"] for vote in votes.values()) == 15
        assert {label: vote["weight"] for label, vote in votes.items()} == probabilities[
            "probabilities"
        ]
    assert results == post_json(wine_server, "/predict", samples)


def test_extrapolated_features_are_reported(wine_server):
    result = post_json(wine_server, "/predict", WINE_FRAME.iloc[121].to_dict())
    assert (result["prediction"], result["extrapolated"]) == (1, ["ash", "flavanoids"])


@pytest.mark.parametrize("path", ["/predict", "/proba", "/neighbors"])
def test_single_batch_and_csv_requests_agree(wine_server, path):
    samples = WINE_FRAME.to_dict("records")
    single_results = [post_json(wine_server, path, sample) for sample in samples]
    assert post_json(wine_server, path, samples * 30) == single_results * 30
    assert post_json(wine_server, path, samples[:1]) == single_results[:1]
    assert post_json(wine_server, path, []) == []
    table = WINE_FRAME.assign(note="x").iloc[:, ::-1].to_csv(index=False)
    response = wine_server.client.post(path, content=table, headers={"content-type": "text/csv"})
    assert response.json() == single_results


@pytest.mark.parametrize(("title", "count"), [("", "0"), ("Cellar report\n", "1")])
def test_response_header_counts_title_rows(wine_server, title, count):
    table = title + WINE_FRAME.to_csv()
    response = wine_server.client.post(
        "/predict", content=table, headers={"content-type": "text/csv"}
    )
    assert (len(response.json()), response.headers["x-rows-passed-over"]) == (
        len(WINE_FRAME),
        count,
    )


@pytest.mark.parametrize(
    "content_type", ["application/x-www-form-urlencoded", "text/plain", "", "\x7e;;"]
)
def test_body_is_parsed_as_json_for_any_non_csv_content_type(wine_server, content_type):
    body = "\ufeff\n" + json.dumps(WINE_SAMPLE)
    response = wine_server.client.post(
        "/predict", content=body, headers={"content-type": content_type}
    )
    assert response.json()["label"] == "class_0"


def test_http2_upgrade_request_is_served(wine_server):
    upgrade_headers = {
        "connection": "Upgrade, HTTP2-Settings",
        "upgrade": "h2c",
        "http2-settings": "AAMA",
    }
    for samples in [WINE_SAMPLE], [WINE_SAMPLE] * 1000:
        response = wine_server.client.post("/predict", json=samples, headers=upgrade_headers)
        assert response.json() == post_json(wine_server, "/predict", samples)


def test_user_model_matches_python_predictions(mixed_server, mixed_file):
    model, frame = knnserve.load(mixed_file), make_mixed_table(50, seed=3).drop(columns="kind")
    results = post_json(mixed_server, "/proba", json.loads(frame.to_json(orient="records")))
    assert [result["prediction"] for result in results] == model.predict(frame).tolist()
    probabilities = [
        [result["probabilities"][label] for label in model.classes_] for result in results
    ]
    np.testing.assert_array_equal(probabilities, model.predict_proba(frame))
    assert [result["imputed"] == ["gappy"] for result in results] == frame.gappy.isna().tolist()
    assert all(result["label"] in result["prediction_set"] for result in results)


def test_neighbor_features_require_exposed_rows(mixed_server, mixed_file):
    private_neighbor = post_json(mixed_server, "/neighbors", MIXED_SAMPLE)["neighbors"][0]
    assert list(private_neighbor) == ["row", "label", "distance", "weight"]
    rows = json.loads(make_mixed_table().to_json(orient="records"))
    with start_server(mixed_file, "--expose-rows") as server:
        for neighbor in post_json(server, "/neighbors?k=100", MIXED_SAMPLE)["neighbors"]:
            actual = {"id": neighbor["id"], **neighbor["features"], "kind": neighbor["label"]}
            assert actual == rows[neighbor["row"]]


def test_regression_returns_prediction_within_interval(regression_server):
    sample = {"area": 100, "age": 20}
    result = post_json(regression_server, "/neighbors", sample)
    lower, upper = result["interval"]
    assert "label" not in result
    assert lower < result["prediction"] < upper
    assert lower < 280 < upper
    mean = sum(entry["value"] * entry["weight"] for entry in result["neighbors"])
    assert result["prediction"] == pytest.approx(mean)
    narrow_interval = post_json(regression_server, "/predict?coverage=0.5", sample)["interval"]
    assert lower < narrow_interval[0] < narrow_interval[1] < upper
    response = regression_server.client.post("/proba", json=sample)
    assert response.status_code == 404
    assert "regression" in response.json()["detail"][0]["msg"]


def test_card_is_served_and_responses_have_model_version(wine_server, wine_file):
    card, client = knnserve.load(wine_file).card, wine_server.client
    assert client.get("/model").json() == card
    for response in (
        client.get("/model"),
        client.post("/predict", json=WINE_SAMPLE),
        client.post("/proba"),
    ):
        assert response.headers["x-model-version"] == card["version"]


@pytest.mark.parametrize("name", ["wine_server", "mixed_server", "regression_server"])
def test_openapi_request_examples_succeed(request, name):
    client = request.getfixturevalue(name).client
    document, card = client.get("/openapi.json").json(), client.get("/model").json()
    content = document["paths"]["/predict"]["post"]["requestBody"]["content"]
    single_result = client.post(
        "/neighbors", json=content["application/json"]["examples"]["one"]["value"]
    ).json()
    table, headers = content["text/csv"]["example"], {"content-type": "text/csv"}
    assert client.post("/neighbors", content=table, headers=headers).json() == [single_result]
    assert single_result["neighbors"][0]["distance"] > 0
    tensors = document["components"]["schemas"]["InferenceRequest"]["examples"][0]
    infer_result = client.post(f"/v2/models/{card['name']}/infer", json=tensors).json()
    assert infer_result["outputs"][0]["data"] == [single_result["prediction"]]


@pytest.mark.parametrize("name", ["wine_server", "mixed_server", "regression_server"])
def test_openapi_response_examples_match_actual_responses(request, name):
    client = request.getfixturevalue(name).client
    paths, (model,) = client.get("/openapi.json").json()["paths"], client.get("/models").json()
    for path in paths.keys() & {"/predict", "/proba", "/neighbors", "/explain"}:
        operation = paths[path]["post"]
        request_examples, response_examples = (
            section["content"]["application/json"]["examples"]
            for section in (operation["requestBody"], operation["responses"]["200"])
        )
        for example_name in "one", "batch":
            response = client.post(path, json=request_examples[example_name]["value"])
            assert response.json() == response_examples[example_name]["value"]
    for path in "/model", "/models", "/v2", "/v2/models/{name}", "/v2/models/{name}/ready":
        example = paths[path]["get"]["responses"]["200"]["content"]["application/json"]["example"]
        assert client.get(path.format(**model)).json() == example


def test_openapi_schema_contains_feature_limits(wine_server):
    sample = wine_server.client.get("/openapi.json").json()["components"]["schemas"]["Sample"]
    features = wine_server.client.get("/model").json()["features"]
    assert sample["required"] == list(WINE_SAMPLE)
    limits = [
        [sample["properties"][name][bound] for bound in ("minimum", "maximum")]
        for name in WINE_SAMPLE
    ]
    assert limits == [feature["limits"] for feature in features]
