"""Helpers for tests of `/rows`."""

from contextlib import contextmanager

from tests.support import start_server

WRITE_KEY = "write-key"
WRITE_HEADERS = {"Authorization": f"Bearer {WRITE_KEY}"}


@contextmanager
def start_row_server(model, store_url, *options, env=None):
    """Run a server with a row store. Its `client` sends the write key."""
    variables = {"KNNSERVE_WRITE_KEY": WRITE_KEY, "KNNSERVE_ROW_STORE": store_url, **(env or {})}
    with start_server(model, *options, env=variables) as server:
        server.client.headers.update(WRITE_HEADERS)
        yield server


def parse_response(response):
    """Return the JSON body of `response`, which must have status 200."""
    assert response.status_code == 200, response.text
    return response.json()


def get_error(response):
    """Return the status code and the first error's `type`."""
    return response.status_code, response.json()["detail"][0]["type"]


def get_revision(response):
    return int(response.headers["x-row-revision"])


def find_nearest_row(client, sample, prefix=""):
    """Return the first neighbour of `sample`."""
    return parse_response(client.post(f"{prefix}/neighbors?k=1", json=sample))["neighbors"][0]
