"""The JSON representation and schema of the neighbours in a response."""

from functools import lru_cache
from itertools import pairwise
from typing import Any

from orjson import Fragment, dumps

from knnserve.inference.predictor import Predictor
from knnserve.inference.reference_samples import decode_reference_rows, get_text_columns
from knnserve.responses.json_schema import (
    FRACTION,
    INTEGER,
    NUMBER,
    STRING,
    JsonObject,
    add_description,
    create_object_schema,
)
from knnserve.utils.arrays import FloatArray, IntArray

_MAX_CACHED_VALUES = 200_000
_BYTES_PER_VALUE = 16


class NeighborEncoder:
    """Converts neighbours to JSON objects, with an LRU cache of the serialised reference rows."""

    def __init__(self, model: Predictor, *, exposes_rows: bool) -> None:
        self._model, self._exposes_rows = model, exposes_rows
        text_columns = get_text_columns(model.state).values()
        text_bytes = sum(len(c.text_buffer) for c in text_columns) // len(model.state.targets)
        #: The number of JSON values in one serialised neighbour. A text counts by its mean size.
        self.values_per_neighbor = 4 + exposes_rows * (
            model.schema.input_width
            + len(model.state.display_columns)
            + text_bytes // _BYTES_PER_VALUE
        )
        # A cached method would form a reference cycle that keeps a replaced model in memory.
        cache_decorator = lru_cache(_MAX_CACHED_VALUES // self.values_per_neighbor)
        latest_model = self._latest_model = [model]
        self._get_entry = cache_decorator(
            lambda row_index: _build_neighbor_entry(latest_model[0], exposes_rows, row_index)
        )

    def extend_rows(self, snapshot: Predictor) -> None:
        """Also encode the rows of a later `snapshot` that has the same `row_layout`."""
        self._latest_model[0] = snapshot

    def render_neighbors(
        self, row_indices: IntArray, distances: FloatArray, weights: FloatArray
    ) -> list[list[JsonObject]]:
        """Return the neighbours by sample from arrays of shape (samples, k), omitting index -1."""
        valid_mask = row_indices >= 0
        entries = [*map(dict.copy, map(self._get_entry, row_indices[valid_mask].tolist()))]
        records = zip(
            entries, distances[valid_mask].tolist(), weights[valid_mask].tolist(), strict=True
        )
        for entry, distance, weight in records:
            entry["distance"], entry["weight"] = distance, weight
        if len(row_indices) == 1:
            return [entries]
        end_offsets = valid_mask.sum(axis=1).cumsum().tolist()
        return [entries[start:end] for start, end in pairwise([0, *end_offsets])]

    def get_schema(self) -> JsonObject:
        model = self._model
        row_schema = add_description(
            INTEGER, "The zero-based index among the training table's data rows."
        )
        fields = {
            "row": row_schema,
            **({"label": STRING} if model.classes else {"value": NUMBER}),
            "distance": {"type": "number", "minimum": 0},
            "weight": add_description(FRACTION, "The neighbour's fraction of the weighted vote."),
        }
        if self._exposes_rows:
            fields["features"] = add_description(
                {"type": "object"}, "The neighbour's feature values, in the original units."
            )
            if model.state.id_column is not None:
                fields["id"] = STRING
            if model.state.display_columns:
                fields["columns"] = add_description(
                    {"type": "object"}, "The neighbour's values in the metadata columns."
                )
        return create_object_schema(fields)


def _build_neighbor_entry(model: Predictor, exposes_rows: bool, row_index: int) -> dict[str, Any]:
    state = model.state
    target = float(state.targets[row_index])
    target_field = {"label": model.labels[int(target)]} if model.labels else {"value": target}
    entry = {"row": int(state.row_numbers[row_index]), **target_field, "distance": 0, "weight": 0}
    if exposes_rows:
        (features,) = decode_reference_rows(state, [row_index])
        # orjson's bytes keep their spare capacity, which is too much to cache.
        entry["features"] = Fragment(bytes(memoryview(dumps(features))))
        if state.id_column is not None:
            entry["id"] = state.id_column[row_index]
        if state.display_columns:
            entry["columns"] = {
                name: column.get_value(row_index) for name, column in state.display_columns.items()
            }
    return entry
