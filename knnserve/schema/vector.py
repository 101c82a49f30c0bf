"""The vector feature type: a fixed-length list of numbers, such as a sentence embedding."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import isnan, nan
from struct import Struct
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from knnserve.io import Column
from knnserve.io.options import MAX_MAGNITUDE
from knnserve.io.sentinels import Sentinels
from knnserve.io.vector_parsing import (
    VectorError,
    check_vector,
    describe_vector_error,
    parse_vectors,
    split_vector_cell,
)
from knnserve.schema.feature import INVALID, ExtremeValueMasker, Feature
from knnserve.schema.numeric import parse_tensor_text
from knnserve.utils.arrays import FloatArray
from knnserve.utils.text_normalization import format_count


@dataclass(frozen=True, kw_only=True)
class VectorFeature(Feature):
    """A list of `dimension_count` finite numbers, which are their own encoding.

    The components have no individual ranges: among hundreds of them, some are outside their
    training range in most samples. The outlier score detects an unusual vector instead.

    Attributes
    ----------
    dimension_count : int
    mean : tuple of float
        The rounded mean of the reference rows. Empty until `with_statistics` is called.
    """

    dimension_count: int
    mean: tuple[float, ...] = ()

    type_name = "vector"
    error_type = "vector_type"

    @property
    def width(self) -> int:
        return self.dimension_count

    @property
    def bounds(self) -> tuple[float, float]:
        return -MAX_MAGNITUDE, MAX_MAGNITUDE

    @property
    def observed_bounds(self) -> tuple[float, float]:
        return self.bounds

    @property
    def default_values(self) -> Sequence[float]:
        return self.mean or (0.0,) * self.dimension_count

    def with_statistics(self, values: FloatArray, mask_extremes: ExtremeValueMasker) -> Self:
        is_present = ~np.isnan(values[:, :1])
        mean = values.sum(axis=0, where=is_present) / max(is_present.sum(), 1)
        rounded_mean = tuple(float(f"{number:.4g}") for number in mean.tolist())
        return replace(self, mean=rounded_mean, nullable=not is_present.all())

    def encode_value(self, value: object) -> Sequence[float]:
        if value is None and self.nullable:
            return (nan,) * self.dimension_count
        return check_vector(value, self.dimension_count)

    def encode_validated(self, values: Sequence[Any]) -> FloatArray:
        """`struct` converts a list of floats in half the time that NumPy takes."""
        pack, missing = Struct(f"{self.dimension_count}d").pack, (nan,) * self.dimension_count
        buffer = bytearray().join([pack(*(vector or missing)) for vector in values])
        return np.frombuffer(buffer).reshape(-1, self.dimension_count)

    def encode_table_column(
        self, column: Column, sentinels: Sentinels
    ) -> tuple[FloatArray, list[str]]:
        return parse_vectors(column, self.dimension_count), []

    def encode_tensor(self, tensor: NDArray[Any], *, has_text_numbers: bool = False) -> FloatArray:
        """A row that is entirely NaN is a missing vector, since a tensor has no null."""
        if has_text_numbers:
            tensor = np.array([*map(parse_tensor_text, tensor.ravel().tolist())])
        elif tensor.dtype == object:
            tensor = np.full(tensor.shape, INVALID)
        vectors = tensor.astype(np.float64).reshape(-1, self.dimension_count)
        is_valid = (np.abs(vectors) <= MAX_MAGNITUDE).all(axis=1) | np.isnan(vectors).all(axis=1)
        vectors[~is_valid] = INVALID
        return vectors

    def decode_value(self, encoded: Sequence[float]) -> list[float] | None:
        return None if isnan(encoded[0]) else list(encoded)

    def decode_column(self, values: FloatArray) -> NDArray[Any]:
        vectors = (None if isnan(vector[0]) else vector for vector in values)
        return np.fromiter(vectors, object, len(values))

    def serialize_table_column(self, column: Column, sentinels: Sentinels) -> list[Any]:
        """An invalid cell is sent as it is, so that the server's error describes it."""
        vectors = parse_vectors(column, self.dimension_count)
        cells: list[Any] = [*map(self.decode_value, vectors.tolist())]
        for row in np.flatnonzero(np.isinf(vectors[:, 0])).tolist():
            cells[row] = column.get_cell(row)
            with suppress(VectorError):
                cells[row] = split_vector_cell(cells[row])
        return cells

    def describe_values(self) -> str:
        return f"an array of {format_count(self.dimension_count, 'finite number')}"

    def describe_error(self, value: object) -> str:
        if value is None:
            return super().describe_error(None)
        actual = describe_vector_error(value, self.dimension_count)
        return f"expected {self.expected_description}, found {actual}"

    def describe_cell_error(self, column: Column, cell: str) -> str:
        actual = describe_vector_error(cell, self.dimension_count, is_cell=True)
        return f"expected {self.expected_description}, found {actual}"

    @property
    def tensor_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float64)

    def build_annotation(self, sentinels: Sentinels) -> Any:
        """Pydantic checks the elements natively, which is much faster than `encode_value`."""
        element = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
        length = self.dimension_count
        annotation: Any = Annotated[
            list[element], Field(min_length=length, max_length=length, fail_fast=True)
        ]
        if self.nullable:
            annotation = annotation | None
        description = f"A vector of {format_count(length, 'dimension')}."
        return Annotated[annotation, Field(title=self.name, description=description)]

    def build_card_fields(self) -> dict[str, Any]:
        return {"dimensions": self.dimension_count}

    @classmethod
    def from_card(cls, entry: Mapping[str, Any]) -> Self:
        return cls(entry["name"], dimension_count=entry["dimensions"])


def list_vector_names(features: Sequence[Feature]) -> list[str]:
    return [feature.name for feature in features if isinstance(feature, VectorFeature)]


def is_single_vector(features: Sequence[Feature]) -> bool:
    """Return whether the only feature is a vector, so that a sample may be the bare vector."""
    return len(features) == 1 and isinstance(features[0], VectorFeature)
