"""Conversion of a DataFrame, an array or dicts to the samples or tensors that `Client` sends.

Only the structure is checked here. The server validates the values.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from math import isinf
from typing import Any

import numpy as np
import orjson

from knnserve.card import Card
from knnserve.errors import KnnserveError
from knnserve.io import Frame, convert_frame_to_table, is_frame
from knnserve.io.float32 import widen_float, widen_floats
from knnserve.io.sentinels import NO_SENTINELS, Sentinels
from knnserve.io.table import format_cell
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.numeric import NumericFeature
from knnserve.schema.schema import FEATURE_TYPES, Schema
from knnserve.schema.vector import VectorFeature, is_single_vector
from knnserve.validation.python_input import (
    extract_feature_matrix,
    list_small_frame_samples,
    to_json_type,
    to_named_samples,
)
from knnserve.validation.python_tensors import (
    MIN_TENSOR_ROW_COUNT,
    Tensors,
    convert_rows_to_tensors,
    split_number_matrix,
)
from knnserve.validation.table_serialization import (
    list_label_columns,
    match_columns,
    serialize_table,
)

JsonObject = dict[str, Any]

_FLOAT_TYPES = float, np.floating
_JSON_OPTIONS = orjson.OPT_NON_STR_KEYS | orjson.OPT_PASSTHROUGH_DATETIME


class SampleSerializer:
    """Converts what `collect_input` returns to samples for the model that `card` describes."""

    def __init__(self, card: Card) -> None:
        self.card = card

    @cached_property
    def _schema(self) -> Schema:
        return self._build_schema(())

    def _build_schema(self, extra_names: Sequence[str]) -> Schema:
        """Return the card's schema, with each other column in `extra_names` as a category."""
        features = {
            # A feature type from a newer server is sent as text, like a non-feature column.
            entry["name"]: FEATURE_TYPES.get(entry["type"], CategoricalFeature).from_card(entry)
            for entry in self.card["features"]
        }
        features |= {name: CategoricalFeature(name) for name in extra_names if name not in features}
        return Schema(
            list(features.values()),
            [entry["name"] for entry in self.card["ignored_columns"]],
            target=self.card["target"],
            sentinels=_parse_sentinels(self.card),
        )

    def serialize_samples(self, X: Any, filter_columns: Sequence[str] = ()) -> list[Any]:
        """Return one mapping per sample. A frame's `filter_columns` need not be features."""
        schema = self._schema
        if not is_frame(X):
            has_one_vector = is_single_vector(schema.features)
            return to_named_samples(schema.names, X, is_single_vector=has_one_vector)
        if not set(filter_columns).issubset(schema.names):
            schema = self._build_schema(filter_columns)
        return _serialize_typed_frame(schema, X) or serialize_table(
            schema, convert_frame_to_table(X)
        )

    def serialize_tensors(self, X: Any) -> Tensors | None:
        """Return the columns of `serialize_samples`, or None if `X` is small or irregular."""
        schema = self._schema
        if not is_frame(X):
            return convert_rows_to_tensors(schema, X)
        if len(X) < MIN_TENSOR_ROW_COUNT:
            return None
        if (matrix := extract_feature_matrix(schema, X)) is not None:
            return split_number_matrix(schema, matrix)
        tensors = {
            feature.name: feature.encode_table_column(column, schema.sentinels)[0]
            if isinstance(feature, NumericFeature | VectorFeature)
            else np.array(feature.serialize_table_column(column, schema.sentinels), object)
            for feature, column in match_columns(schema, convert_frame_to_table(X))
        }
        return tensors if len(tensors) == len(schema.names) else None

    def serialize_labelled_samples(self, X: Any, y: Any) -> list[Any]:
        """Return one mapping per sample of `X`, with its target and its non-feature columns."""
        card = self.card
        if is_frame(X):
            ignored_names = [entry["name"] for entry in card["ignored_columns"]]
            label_columns = list_label_columns(card["target"], card["task"], ignored_names)
            samples = serialize_table(self._schema, convert_frame_to_table(X), label_columns)
        else:
            samples = [*map(self._widen_labels, self.serialize_samples(X))]
        if y is None:
            return samples
        is_typed_label = card["classes"] and not isinstance(y, list | tuple)
        targets = np.asarray(widen_floats(np.asarray(y)) if is_typed_label else y, object)
        if targets.shape != (len(samples),):
            raise KnnserveError(f"expected y of shape ({len(samples)},), found {targets.shape}")
        pairs = zip(samples, targets, strict=True)
        return [
            {**sample, **self._widen_labels({card["target"]: value})} for sample, value in pairs
        ]

    def _widen_labels(self, sample: Mapping[str, Any]) -> JsonObject:
        """Convert a float32 class, category or ID to its decimal. A measurement stays exact."""
        names = self._measurement_names
        return {key: value if key in names else widen_float(value) for key, value in sample.items()}

    @cached_property
    def _measurement_names(self) -> set[str]:
        names = {feature.name for feature in self._schema.features if feature.is_numeric}
        return names if self.card["classes"] else {*names, self.card["target"]}


def _serialize_typed_frame(schema: Schema, frame: Frame) -> list[JsonObject] | None:
    """Return the samples of `serialize_table` faster, or None if a cell must be parsed."""
    if (matrix := extract_feature_matrix(schema, frame)) is not None:
        return [dict(zip(schema.names, row, strict=True)) for row in matrix.tolist()]
    samples = list_small_frame_samples(schema, frame) or []
    for sample in samples:
        for feature in schema.features:
            value = to_json_type(sample[feature.name])
            if feature.is_numeric and value is not None and type(value) not in (int, float):
                return None
            if isinstance(value, list | Mapping) or feature.type_name == "vector":
                return None
            sample[feature.name] = value if feature.is_numeric else format_cell(value) or None
    return samples or None


def _parse_sentinels(card: Card) -> Sentinels:
    entry = card["data"].get("markers")
    if not entry:
        return NO_SENTINELS
    return Sentinels(
        missing_tokens=tuple(entry["gap"]),
        below_limit_tokens=tuple(entry["below_limit"]),
        below_limit_values=entry["below_values"],
        duration_columns=tuple(entry["durations"]),
    )


def encode_samples(samples: Sequence[Mapping[str, Any]]) -> bytes:
    """Return the request body of a route that takes named samples."""
    body = encode_json(samples)
    # orjson encodes an infinity as null, which the server would read as a missing value.
    if b"null" in body and has_infinity(chain.from_iterable(s.values() for s in samples)):
        return encode_json(
            [
                {name: str(value) if has_infinity([value]) else value for name, value in s.items()}
                for s in samples
            ]
        )
    return body


def has_infinity(values: Iterable[Any]) -> bool:
    return any(isinf(value) for value in values if isinstance(value, _FLOAT_TYPES))


def encode_json(content: object) -> bytes:
    """Return JSON in which NaN and pandas' null values are null, and dates are strings."""
    try:
        return orjson.dumps(content, _convert_unsupported_value, _JSON_OPTIONS)
    except orjson.JSONEncodeError as error:
        raise KnnserveError(f"X: cannot encode the samples as JSON ({error}).") from error


def _convert_unsupported_value(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    converted = to_json_type(value)
    return str(value) if converted is value else converted
