"""The start-up check on uvicorn's private API."""

import pytest
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from knnserve.errors import KnnserveError
from knnserve_app.server.http.uvicorn_internals import check_uvicorn_compatibility


def test_only_missing_private_method_is_reported(monkeypatch):
    monkeypatch.delattr(HttpToolsProtocol, "_start_asgi_task")
    with pytest.raises(KnnserveError, match=r"lacks HttpToolsProtocol\._start_asgi_task\. "):
        check_uvicorn_compatibility()
