"""Replacement, addition, removal and corruption of model files during the soak test."""

import itertools
import random
from collections import Counter
from contextlib import suppress

import httpx

from knnserve.utils.atomic_write import write_atomically
from tests.soak.models import RELOADED_MODEL, TRANSIENT_MODEL
from tests.soak.runner import AUTH_HEADERS
from tests.support import wait_until


def replace_model_files(run, models):
    """Replace model files; check that each valid one is served and each corrupt one logged."""
    server = run.server
    rng = random.Random(0)
    counts = Counter()
    model_files = itertools.cycle(models.bytes_by_version.items())
    transient_path = models.reloaded_path.with_stem(TRANSIENT_MODEL)
    while not run.stop_event.wait(0.5):
        version, content = next(model_files)
        _replace_file(models.reloaded_path, content)
        _wait_for_version(server, RELOADED_MODEL, version)
        counts["models reloaded"] += 1
        if transient_path.exists():
            transient_path.unlink()
            wait_until(lambda: not _fetch_model_version(server, TRANSIENT_MODEL), 60)
        else:
            transient_path.write_bytes(content)
            _wait_for_version(server, TRANSIENT_MODEL, version)
        counts["models added or removed"] += 1
        if rng.random() < 0.5:
            corrupt_content = rng.choice([b"", b"not a model", content[: len(content) // 2]])
            _check_reload_fails(server, models.reloaded_path, corrupt_content)
            counts["corrupt files rejected"] += 1
    return counts


def _check_reload_fails(server, path, corrupt_content):
    failure_count = server.log.count("still serving")
    _replace_file(path, corrupt_content)
    wait_until(lambda: server.log.count("still serving") > failure_count, 60)


def _replace_file(path, content):
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(content)


def _fetch_model_version(server, model_name):
    """Return the served version, or None if the model is not served or the connection fails."""
    with suppress(httpx.TransportError):
        response = server.client.get(f"/models/{model_name}/model", headers=AUTH_HEADERS)
        return response.headers.get("x-model-version")


def _wait_for_version(server, model_name, version):
    wait_until(lambda: _fetch_model_version(server, model_name) == version, 60)
