"""`Client` against a running server, compared with `Model`."""

import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest

import knnserve
from tests.support import (
    MIXED_SAMPLE,
    WINE_SAMPLE,
    make_mixed_table,
    make_regression_table,
    start_server,
    wait_until,
)

FRAME = make_mixed_table(50)


@pytest.fixture(scope="module")
def model(mixed_file):
    return knnserve.load(mixed_file)


@pytest.fixture(scope="module")
def client(mixed_file):
    """Yield a client of a server whose sample limit splits `FRAME` into multiple requests."""
    env = {"KNNSERVE_API_KEY": "secret"}
    with (
        start_server(mixed_file, "--max-samples", 7, "--expose-rows", env=env) as server,
        knnserve.Client(server.url, key="secret") as client,
    ):
        yield client


@pytest.mark.parametrize(
    "X",
    [
        FRAME,
        FRAME[:0],
        FRAME.rename(columns={"model_config": "Model Config"}).astype({"酸度": str}),
        FRAME[[*MIXED_SAMPLE]].to_numpy(),
        [MIXED_SAMPLE, MIXED_SAMPLE | {"gappy": np.nan, "grade": np.int64(1)}],
        [MIXED_SAMPLE | {"gappy": pd.NA, "ripe": np.True_, "酸度": np.float32(0.1)}],
        FRAME[:3].convert_dtypes(),
    ],
    ids=["frame", "empty", "renamed_and_cast", "array", "dicts", "scalars", "nullable"],
)
def test_client_predictions_match_model(client, model, X):
    for method in "predict", "predict_proba", "kneighbors":
        np.testing.assert_array_equal(getattr(client, method)(X), getattr(model, method)(X))
    assert (client.classes_.tolist(), client.card) == (model.classes, model.card)


@pytest.mark.parametrize("options", [{}, {"same": "schema", "where": "model_config>=9.5"}])
def test_client_vote_totals_match_model(client, model, options):
    totals = model.summarize_votes(FRAME, 2, **options)
    assert client.summarize_votes(FRAME, 2, **options) == totals
    assert client.summarize_votes(FRAME[:0], **options) == model.summarize_votes(FRAME[:0]) == []
    output = model.predict_table(FRAME, neighbors=2, **options)
    assert [entry["listed_weight"] for entry in totals] == output["listed_weight"].tolist()
    assert [entry["votes"]["fig"]["count"] for entry in totals] == output["vote_count_fig"].tolist()


def test_client_filters_and_explanations_match_model(client, model):
    filter_options = {"same": "schema", "where": ["model_config>=9.5"]}
    actual, expected = (
        predictor.kneighbors(FRAME, 12, **filter_options) for predictor in (client, model)
    )
    np.testing.assert_array_equal(actual, expected)
    assert (actual[1] == -1).any()
    for actual, expected in zip(client.explain(FRAME[:3]), model.explain(FRAME[:3]), strict=True):
        assert actual.pop("contrast").items() >= expected.pop("contrast").items()
        assert actual == expected


def test_client_decodes_sentinels_and_durations_like_model(tmp_path):
    frame = make_regression_table(60).astype({"area": str})
    frame["lap"] = [f"1:{10 + row_index % 50}" for row_index in range(60)]
    frame.loc[:2, "area"], frame.loc[:5, "age"] = ["<LOD", "ND", "<40"], 0
    trained = knnserve.train(frame, "price", search="quick", gap="0", below_limit="ND")
    trained.save(tmp_path / "model.joblib")
    with start_server(tmp_path / "model.joblib") as server, knnserve.Client(server.url) as client:
        np.testing.assert_array_equal(client.kneighbors(frame), trained.model.kneighbors(frame))


def test_client_predicts_regression_values(regression_server, regression_file):
    frame = make_regression_table(20)
    with knnserve.Client(regression_server.url) as client:
        assert (
            client.predict(frame).tolist() == knnserve.load(regression_file).predict(frame).tolist()
        )
        with pytest.raises(knnserve.KnnserveError, match="no class probabilities"):
            client.predict_proba(frame)


@pytest.mark.parametrize(
    "X",
    [
        FRAME.assign(model_config=np.where(FRAME.index == 41, 1e9, 5)),
        FRAME.assign(gappy=np.where(FRAME.index == 41, np.inf, 0.5)),
        FRAME.drop(columns="ripe"),
        [MIXED_SAMPLE] * 30 + [MIXED_SAMPLE | {"gappy": np.inf}],
        [MIXED_SAMPLE | {"gappy": np.float32("-inf")}],
        [MIXED_SAMPLE, MIXED_SAMPLE | {"schema": "nort"}],
        [[1, 2]],
    ],
)
def test_client_reports_same_validation_issues_as_model(client, model, X):
    issue_locations = []
    for predictor in client, model:
        with pytest.raises(knnserve.SampleError) as error_info:
            predictor.predict(X)
        issue_locations.append([(issue.row, issue.feature) for issue in error_info.value.problems])
    assert issue_locations[0] == issue_locations[1]


def test_invalid_key_raises_service_error(client):
    with (
        knnserve.Client(client._connection.url, key="wrong") as unauthorized_client,
        pytest.raises(knnserve.ServiceError, match="key") as error_info,
    ):
        unauthorized_client.predict(FRAME)
    assert error_info.value.status == 401


def test_client_refetches_card_after_model_reload(mixed_file, wine_file, tmp_path):
    path = shutil.copy(mixed_file, tmp_path / "model.joblib")
    with start_server(path, "--watch") as server, knnserve.Client(server.url) as client:
        assert len(client.predict(FRAME)) == 50
        shutil.copy(wine_file, tmp_path / "next").replace(path)
        wait_until(lambda: server.client.get("/model").json()["name"] == "wine")
        assert client.predict_proba([list(WINE_SAMPLE.values())]).tolist() == [[1, 0, 0]]
    with (
        knnserve.Client(server.url) as client,
        pytest.raises(knnserve.ServiceError, match="no response"),
    ):
        client.predict(FRAME)


def test_neighbor_count_follows_reloaded_model(tmp_path):
    path, X = tmp_path / "model.joblib", [WINE_SAMPLE] * 50  # Enough rows for a tensor request.
    knnserve.train(k=9, search="quick").save(path)
    reloaded = knnserve.train(k=3, search="quick")
    with (
        start_server(path, "--watch") as server,
        knnserve.Client(server.url) as default_client,
        knnserve.Client(server.url) as explicit_client,
        knnserve.Client(server.url) as votes_client,
    ):
        for stale_client in default_client, explicit_client, votes_client:
            assert stale_client.card["selected"]["k"] == 9
        reloaded.save(path)
        wait_until(lambda: server.client.get("/model").json()["selected"]["k"] == 3)
        model = reloaded.model
        np.testing.assert_array_equal(default_client.kneighbors(X[:1]), model.kneighbors(X[:1]))
        np.testing.assert_array_equal(explicit_client.kneighbors(X, 7), model.kneighbors(X, 7))
        assert votes_client.summarize_votes(X[:1]) == model.summarize_votes(X[:1])


@contextmanager
def connect_to_busy_server(busy_response_count, card):
    """Yield a client of a mock server whose first `busy_response_count` responses are 503."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            is_busy = len(requested_paths) <= busy_response_count
            self.send_response(503 if is_busy else 200)
            self.send_header("Retry-After", "7")
            self.end_headers()
            self.wfile.write(b"busy" if is_busy else json.dumps(card).encode())

        def log_message(self, *_):
            pass

    requested_paths = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            with knnserve.Client(f"http://127.0.0.1:{server.server_port}", retries=2) as client:
                yield client
        finally:
            server.shutdown()


def test_client_honors_retry_after_up_to_retry_limit(model, monkeypatch):
    delays = []
    monkeypatch.setattr("knnserve.client.connection.time.sleep", delays.append)
    with connect_to_busy_server(2, model.card) as client:
        assert (client.card, delays) == (model.card, [7, 7])
    with (
        connect_to_busy_server(3, model.card) as client,
        pytest.raises(knnserve.ServiceError) as error_info,
    ):
        client.predict(FRAME)
    assert (error_info.value.status, delays) == (503, [7] * 4)


@pytest.mark.parametrize("value", [2**70, "\ud800"], ids=["large_integer", "surrogate"])
def test_value_that_json_cannot_encode_is_rejected(regression_server, value):
    with (
        knnserve.Client(regression_server.url) as client,
        pytest.raises(knnserve.KnnserveError, match="cannot encode the samples as JSON"),
    ):
        client.predict([[value, 10]])


def test_negative_retries_are_rejected(client):
    with pytest.raises(knnserve.KnnserveError, match=r"^retries: expected at least 0, found -1"):
        knnserve.Client(client._connection.url, retries=-1)


def test_key_is_stripped_and_never_quoted(client):
    with knnserve.Client(client._connection.url, key="secret\n") as other_client:
        assert other_client.card == client.card
    with pytest.raises(knnserve.KnnserveError, match=r"^key: expected printable ASCII") as info:
        knnserve.Client(client._connection.url, key="sec\nret")
    assert "sec" not in str(info.value)
