"""Tests that the fast path falls back to ASGI on client errors and logs other exceptions."""

from contextlib import ExitStack
from threading import Event

import pytest

from knnserve_app.server import inference
from knnserve_app.server.protocols import named_samples
from tests.app.server.raw_http import encode_request, open_raw_connection, start_in_process_server
from tests.support import WINE_SAMPLE

FAILING_SAMPLE = WINE_SAMPLE | {"ash": 2.5}


@pytest.fixture
def app(wine_file, monkeypatch):
    """Yield a server that raises RuntimeError for any batch that contains FAILING_SAMPLE."""
    predict_batch = inference.compute_predictions

    def predict_batch_or_raise(loaded_model, values, *arguments):
        if (values[:, 2] == FAILING_SAMPLE["ash"]).any():
            raise RuntimeError("simulated bug")
        return predict_batch(loaded_model, values, *arguments)

    monkeypatch.setattr(inference, "compute_predictions", predict_batch_or_raise)
    with start_in_process_server(model=wine_file) as app:
        yield app


@pytest.mark.parametrize("body", [FAILING_SAMPLE, [FAILING_SAMPLE] * 2], ids=["single", "batch"])
def test_unexpected_exception_is_logged_and_not_retried(app, caplog, body):
    response = app.send_request(encode_request("/predict", body))
    assert (response[0], app.asgi_request_count) == (500, 0)
    (record,) = caplog.records
    assert "POST /predict" in record.getMessage()
    assert str(record.exc_info[1]) == "simulated bug"
    # A leading blank line forces the request onto the ASGI path.
    assert app.send_request(b"\r\n" + encode_request("/predict", body)) == response
    counts = {key[2]: count for key, count in app.get_metric_counts().items() if key[-1] == "500"}
    assert counts == {"requests": 2, "errors": 2}


@pytest.mark.parametrize(
    ("path", "body"), [("/predict", {}), ("/predict", [{}, {}]), ("/predict?k=1", WINE_SAMPLE)]
)
def test_client_error_falls_back_without_logging(app, caplog, path, body):
    assert app.send_request(encode_request(path, body))[0] == 422
    assert app.asgi_request_count == 1
    assert not caplog.records


def test_exception_in_micro_batch_fails_only_its_own_request(app, caplog):
    samples = [WINE_SAMPLE, FAILING_SAMPLE, WINE_SAMPLE]
    is_paused, is_sent = Event(), Event()
    with ExitStack() as stack:
        connections = [stack.enter_context(open_raw_connection(app.port)) for _ in samples]
        for connection in connections:
            connection.send(encode_request("/predict", WINE_SAMPLE))
            connection.read_response()
        app.loop.call_soon_threadsafe(lambda: [is_paused.set(), is_sent.wait(60)])
        is_paused.wait(60)
        for connection, sample in zip(connections, samples, strict=True):
            connection.send(encode_request("/predict", sample))
        is_sent.set()
        assert [connection.read_response()[0] for connection in connections] == [200, 500, 200]
    assert len(caplog.records) == 2  # One for the micro-batch and one for the retried sample.


def test_csv_request_uses_fast_path_once_reader_is_loaded(app):
    named_samples._load_csv_reader.cache_clear()
    table = f"{','.join(WINE_SAMPLE)}\n{','.join(map(str, WINE_SAMPLE.values()))}".encode()
    for _ in range(3):
        raw_request = encode_request("/predict", table, "Content-Type: text/csv")
        assert app.send_request(raw_request)[0] == 200
    assert app.asgi_request_count == 1
