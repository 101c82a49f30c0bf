"""A model with its serving state: name, visibility, limits, metrics and response encoders."""

from collections.abc import Callable, Hashable
from copy import copy
from typing import Any, TypeVar

import orjson

from knnserve.inference.warmup import warm_up_kernels
from knnserve.model import Model
from knnserve.responses.rendering import (
    JsonEncoder,
    JsonRenderer,
    ResponseField,
    TensorGetter,
    create_json_renderer,
    list_tensors,
)
from knnserve.schema.feature import index_by_column
from knnserve.schema.text import TextFeature
from knnserve.validation.json_prescan import scan_json
from knnserve_app.server.monitoring.drift_monitor import DriftMonitor
from knnserve_app.server.monitoring.metrics import MetricsRegistry
from knnserve_app.server.row_status import REVISION_HEADER, RowStatus
from knnserve_app.server.settings import Settings

T = TypeVar("T")

_MAX_DEFAULT_NEIGHBOR_COUNT = 64
_PARSE_COST_PER_BYTE = 500
_SAMPLE_BYTES_PER_TEXT = 2_048


class LoadedModel:
    """A model that is ready to serve.

    The constructor runs every kernel once, so that no request waits for JIT compilation.
    """

    def __init__(
        self, model: Model, settings: Settings, metrics: MetricsRegistry, name: str | None = None
    ) -> None:
        self.settings = settings
        self.name: str = name or model.card["name"]
        self.version: str = model.card["version"]
        #: The headers that identify the model in every response.
        self.version_headers = [(b"x-model-version", self.version.encode())]
        #: None if the server has no row store.
        self.row_status: RowStatus | None = None
        self.is_public = model.card.get("public") is True
        self.exposes_rows = settings.expose_rows or self.is_public
        self.counters = metrics.get_model_counters(self.name, is_public=self.is_public)
        #: None if monitoring is off. Copies share it, so only a new model file resets it.
        self.drift_monitor = (
            DriftMonitor(model, self.name, settings.drift_window_seconds, settings.metrics_dir)
            if settings.drift_window_seconds
            else None
        )
        text_features = index_by_column(model.schema.features, TextFeature).values()
        #: The cost in multiply-adds of decoding one byte of a request body, and encoding its text.
        self.decode_cost_per_byte = _PARSE_COST_PER_BYTE + max(
            (feature.encoder.cost_per_character for feature in text_features), default=0
        )
        #: A body of up to this size is scheduled as one sample. It allows for any formatting.
        self.max_sample_bytes = (
            1024
            + sum(map(len, model.schema.names))
            + 128 * model.schema.input_width
            + _SAMPLE_BYTES_PER_TEXT * len(text_features)
        )
        self._cache: dict[Hashable, Any] = {}
        self._set_model(model)
        scan_json(b"[]", 0, 0, 2)
        warm_up_kernels(model, self.example_values)

    def _set_model(self, model: Model) -> None:
        self.model = model
        #: The number of neighbours returned if a request does not set `k`.
        self.default_neighbor_count = min(model.k, _MAX_DEFAULT_NEIGHBOR_COUNT)
        #: Whether a valid sample can contain a missing value or an unknown category.
        self.can_substitute_values = not model.schema.is_numeric or model.schema.nullable.any()
        self.json_encoder = JsonEncoder(model, exposes_rows=self.exposes_rows)
        self.neighbor_encoder, self.classes = self.json_encoder.neighbor_encoder, model.classes
        self._renderers: dict[tuple[ResponseField, ...], JsonRenderer] = {}
        self._tensors: dict[tuple[ResponseField, ...], dict[str, TensorGetter]] = {}
        #: A sample of typical values: medians and the most frequent categories.
        self.example_sample: dict[str, Any] = {
            feature.name: feature.example_value for feature in model.schema.features
        }
        self.example_values, _ = model.sample_validator.decode_json(
            orjson.dumps([self.example_sample]), 1
        )

    def with_snapshot(self, model: Model) -> "LoadedModel":
        """Return a copy that serves `model`, which is this model with other reference rows.

        The copy shares the encoders, unless the row layout has changed.
        """
        loaded_model = copy(self)
        loaded_model._cache = {}
        if model.row_layout is self.model.row_layout:
            loaded_model.model = model
            self.neighbor_encoder.extend_rows(model)
        else:
            loaded_model._set_model(model)
        return loaded_model

    def with_row_status(self, status: RowStatus) -> "LoadedModel":
        """Return a copy whose responses report the revision in `status`."""
        loaded_model = copy(self)
        loaded_model.row_status = status
        revision_header = REVISION_HEADER.lower().encode(), b"%d" % status.revision
        loaded_model.version_headers = [self.version_headers[0], revision_header]
        return loaded_model

    def get_or_compute(self, compute: Callable[..., T], *arguments: Hashable) -> T:
        """Return `compute(self, *arguments)`, cached until the model or its rows change."""
        if (key := (compute, arguments)) not in self._cache:
            self._cache[key] = compute(self, *arguments)
        result: T = self._cache[key]
        return result

    def get_renderer(self, fields: tuple[ResponseField, ...]) -> JsonRenderer:
        """Return the cached function that converts a scored batch to objects of `fields`."""
        if (renderer := self._renderers.get(fields)) is None:
            renderer = self._renderers[fields] = create_json_renderer(fields, self.json_encoder)
        return renderer

    def get_tensors(self, fields: tuple[ResponseField, ...]) -> dict[str, TensorGetter]:
        """Return the cached Open Inference Protocol outputs of `fields`, by name."""
        if (tensors := self._tensors.get(fields)) is None:
            tensors = self._tensors[fields] = list_tensors(fields, self.model)
        return tensors
