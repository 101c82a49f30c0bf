"""A served model's cached card, and the scoring of samples in batches by one model version."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast
from urllib.parse import quote

import numpy as np
import orjson

from knnserve.card import Card
from knnserve.client import tensor_protocol
from knnserve.client.connection import Connection, format_route
from knnserve.client.queries import Arrays, Query, StaleCardError
from knnserve.client.serialization import SampleSerializer, encode_samples
from knnserve.errors import SampleError, ServiceError, TooLargeError
from knnserve.io import collect_input
from knnserve.validation.python_tensors import Tensors

#: These count the values sent and received, and keep a request well within default server limits.
_MAX_JSON_VALUES, _MAX_TENSOR_VALUES = 100_000, 250_000
_MODEL_NAME_PATTERN = re.compile(r"/models/([\w.~%-]+)/*$", re.ASCII)


class RemoteModel:
    """The model that `connection` leads to. It is thread-safe."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @cached_property
    def serializer(self) -> SampleSerializer:
        return SampleSerializer(cast(Card, self._connection.fetch_json("GET", "model")))

    @property
    def card(self) -> Card:
        return self.serializer.card

    def invalidate_card(self) -> None:
        """Make the next use of `card` or `serializer` fetch the card again."""
        vars(self).pop("serializer", None)

    def fetch_arrays(self, query: Query | Callable[[Card], Query], X: Any) -> Arrays:
        """Return the results of `query` for the samples, restarting if the model is reloaded.

        A query that depends on the card is passed as a function, which each attempt calls.
        """
        X = collect_input(X)
        for _ in range(self._connection.max_retries + 1):
            serializer = self.serializer
            current_query = query(serializer.card) if callable(query) else query
            try:
                batches = _ScoringCall(self._connection, serializer, current_query).fetch_batches(X)
            except (StaleCardError, SampleError) as error:
                # A stale card can also cause a SampleError, so refetch it before raising one.
                self.invalidate_card()
                is_sample_error = isinstance(error, SampleError)
                if is_sample_error and self.card["version"] == serializer.card["version"]:
                    raise
            else:
                return [*map(np.concatenate, zip(*batches, strict=True))]
        raise ServiceError(
            f"{self._connection.url}: the model version changed during every attempt "
            f"(retries={self._connection.max_retries}). Send fewer samples per call."
        )


class _ScoringCall:
    """One attempt to score samples with the model version that `serializer` describes."""

    def __init__(self, connection: Connection, serializer: SampleSerializer, query: Query) -> None:
        self._connection, self._serializer, self._query = connection, serializer, query
        self._card = serializer.card
        self._batches: list[Arrays] = []
        #: The index of the first sample that has no result yet.
        self._start_index = 0
        self._json_headers: dict[str, str] = {}

    def fetch_batches(self, X: Any) -> list[Arrays]:
        """Send `X` as tensors as far as possible, and the remainder as JSON.

        The JSON routes accept more, and their errors identify each invalid row and feature.
        """
        if self._query.output_names and (tensors := self._serializer.serialize_tensors(X)):
            self._post_tensors(tensors, len(X))
            if self._start_index == len(X):
                return self._batches
        filter_columns = self._query.parameters.get("same", ())
        self._post_samples(self._serializer.serialize_samples(X, filter_columns))
        return self._batches

    def _post_in_batches(
        self, post_batch: Callable[[slice], Arrays | None], sample_count: int, max_value_count: int
    ) -> None:
        """Call `post_batch` until it returns None, halving the batch after each 413 response."""
        batch_size = max(1, max_value_count // self._query.count_values_per_sample(self._card))
        # An empty batch is still sent, so that the server validates the route and the query.
        while self._start_index < sample_count or not self._batches:
            rows = slice(self._start_index, min(self._start_index + batch_size, sample_count))
            try:
                if (arrays := post_batch(rows)) is None:
                    return
            except TooLargeError:
                if not (batch_size := (rows.stop - rows.start) // 2):
                    raise
            else:
                self._batches.append(arrays)
                self._start_index = rows.stop

    def _post_samples(self, samples: list[Any]) -> None:
        route = format_route(self._query.path, self._query.parameters)

        def post_batch(rows: slice) -> Arrays:
            response = self._connection.send_request(
                "POST", route, encode_samples(samples[rows]), self._json_headers, rows.start
            )
            if response.headers.get("x-model-version") != self._card["version"]:
                raise StaleCardError
            return self._query.parse_results(self._card, orjson.loads(response.content))

        self._post_in_batches(post_batch, len(samples), _MAX_JSON_VALUES)

    def _post_tensors(self, tensors: Tensors, sample_count: int) -> None:
        card, query = self._card, self._query
        match = _MODEL_NAME_PATTERN.search(self._connection.url)
        name = match[1] if match else quote(card["name"], safe="")
        route = f"v2/models/{name}/versions/{quote(card['version'], safe='')}/infer"

        def post_batch(rows: slice) -> Arrays | None:
            batch = {name: tensor[rows] for name, tensor in tensors.items()}
            if not (request := tensor_protocol.encode_request(card, batch, query.output_names)):
                return None
            try:
                response = self._connection.send_request("POST", route, *request)
            except TooLargeError:
                if rows.stop - rows.start == 1:
                    return None
                raise
            except ServiceError as error:
                # The samples are invalid, the model was reloaded, or a proxy blocks the route.
                if error.status is None or error.status >= 500:
                    raise
                if error.status == 400:  # The server has already counted the rejection.
                    self._json_headers["X-Exclude-From-Drift"] = "true"
                return None
            if "x-row-revision" in response.headers and "predict_proba" in query.output_names:
                self._check_classes()
            return query.parse_outputs(card, tensor_protocol.decode_outputs(response))

        self._post_in_batches(post_batch, sample_count, _MAX_TENSOR_VALUES)

    def _check_classes(self) -> None:
        """Raise StaleCardError if a write changed the classes, which tensors do not name."""
        classes = self._connection.fetch_json("GET", "model")["classes"]
        if [entry["label"] for entry in classes] != [e["label"] for e in self._card["classes"]]:
            raise StaleCardError
