"""The Python client of a running server."""

from knnserve.client.client import Client

__all__ = ["Client"]
