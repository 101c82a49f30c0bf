"""Factories of the response fields that differ only in the array that they read."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnserve.inference.kernel import FLAGGED_COLUMN
from knnserve.responses.columns import NamedColumns, scatter_column
from knnserve.responses.dictionary_column import DictionaryColumn, encode_flagged_names
from knnserve.responses.json_schema import STRING, JsonObject, create_array_schema
from knnserve.responses.rendering import JsonEncoder, ResponseField, ScoredBatch, TensorGetter


def create_scalar_field(
    name: str,
    description: str,
    schema: JsonObject,
    get_values: Callable[[ScoredBatch], NDArray[Any]],
    *,
    tensor_name: str | None = None,
    **options: Any,
) -> ResponseField:
    """Create a field of one number or boolean for each sample."""

    def to_columns(batch: ScoredBatch) -> NamedColumns:
        values = get_values(batch)
        is_boolean = values.dtype == bool
        return [
            (
                name,
                DictionaryColumn([False, True], values.astype(np.int64)) if is_boolean else values,
            )
        ]

    return ResponseField(
        name,
        description,
        lambda model: schema,
        lambda batch, encoder: get_values(batch).tolist(),
        to_columns,
        {tensor_name or name: lambda batch: get_values(batch)[:, None]},
        **options,
    )


def create_feature_flag_field(
    name: str, description: str, flag: int, *, has_tensor: bool = False
) -> ResponseField:
    """Create a field that names the features for which the kernel set `flag`."""

    def to_json(batch: ScoredBatch, encoder: JsonEncoder) -> list[tuple[str, ...]]:
        feature_names, flags = batch.model.schema.names, batch.predictions.feature_flags.tobytes()
        flagged_names: list[tuple[str, ...]] = [()] * len(batch.values)
        offset = flags.find(flag)
        while offset >= 0:
            sample_index, feature_index = divmod(offset, len(feature_names))
            flagged_names[sample_index] += (feature_names[feature_index],)
            offset = flags.find(flag, offset + 1)
        return flagged_names

    def to_columns(batch: ScoredBatch) -> NamedColumns:
        has_flags = batch.predictions.summary[:, FLAGGED_COLUMN] > 0
        column = encode_flagged_names(
            batch.predictions.feature_flags[has_flags] == flag, batch.model.schema.names
        )
        return [(name, scatter_column(column, has_flags, fill_code=0))]

    tensors: dict[str, TensorGetter] = {
        name: lambda batch: np.equal(batch.predictions.feature_flags, flag)
    }
    return ResponseField(
        name,
        description,
        lambda model: create_array_schema(STRING),
        to_json,
        to_columns,
        tensors if has_tensor else {},
    )
