"""Dictionary encoding of wide features, which own several columns of a model's values.

During training, a text or vector feature has one column of codes into its distinct values, with NaN
for a missing value. Splits, duplicate detection and folds therefore need no special case.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from knnserve.inference.metadata_columns import MetadataColumn
from knnserve.inference.reference_samples import build_text_column
from knnserve.schema.feature import Feature
from knnserve.schema.text import TextFeature
from knnserve.text.static_embedding import StaticEmbedding
from knnserve.utils.arrays import FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class WideColumn(ABC):
    """The dictionary of a wide feature: the values to which its codes refer."""

    name: str

    @abstractmethod
    def expand_codes(self, codes: FloatArray, feature: Feature) -> FloatArray:
        """Return the values of the fitted `feature` for `codes`, of shape (rows, feature.width)."""

    def build_metadata_columns(self, codes: FloatArray) -> tuple[MetadataColumn, ...]:
        """Return what a model stores about the reference rows `codes`, besides their values."""
        return ()


@dataclass(frozen=True, eq=False)
class TextColumn(WideColumn):
    """The distinct texts of a text feature."""

    texts: Sequence[str]
    #: The pretrained embedding of the `text_encoder` option.
    static_embedding: StaticEmbedding | None = None

    @classmethod
    def from_texts(
        cls, name: str, texts: Sequence[str], static_embedding: StaticEmbedding | None = None
    ) -> tuple[Self, FloatArray]:
        """Return the dictionary of `texts` and the code of each. A blank text is missing."""
        codes_by_text: dict[str, int] = {}
        # Texts are cleaned as for the model file, from which they are encoded again on loading.
        codes = [
            codes_by_text.setdefault(text, len(codes_by_text)) if text else np.nan
            for text in build_text_column(name, texts)
        ]
        return cls(name, list(codes_by_text), static_embedding), np.array(codes, np.float64)

    def get_texts(self, codes: FloatArray) -> list[str]:
        """Return the text of each of `codes`, or "" if it is missing."""
        return [self.texts[index] if index >= 0 else "" for index in _to_indices(codes).tolist()]

    def expand_codes(self, codes: FloatArray, feature: Feature) -> FloatArray:
        assert isinstance(feature, TextFeature)
        distinct_codes, inverse = np.unique(codes, return_inverse=True)
        return feature.encode_texts(self.get_texts(distinct_codes))[inverse]

    def build_metadata_columns(self, codes: FloatArray) -> tuple[MetadataColumn, ...]:
        return (build_text_column(self.name, self.get_texts(codes)),)


@dataclass(frozen=True, eq=False)
class VectorColumn(WideColumn):
    """The vectors of a vector feature."""

    #: Shape (rows, dimensions). A code is the index of the first row that has its vector.
    vectors: FloatArray
    #: Whether the embedding divides each vector by its L2 norm.
    is_normalized: bool = True

    @classmethod
    def from_vectors(cls, name: str, vectors: FloatArray) -> tuple[Self, FloatArray]:
        """Return the dictionary of `vectors` and the code of each. A row of NaN is missing."""
        first_indices: dict[bytes, int] = {}
        codes = [first_indices.setdefault(row.tobytes(), i) for i, row in enumerate(vectors)]
        return cls(name, vectors), np.where(np.isnan(vectors[:, 0]), np.nan, codes)

    def get_vectors(self, codes: FloatArray) -> FloatArray:
        """Return the vector of each of `codes`, or a row of NaN if it is missing."""
        vectors = self.vectors[_to_indices(codes)]
        vectors[np.isnan(codes)] = np.nan
        return vectors

    def expand_codes(self, codes: FloatArray, feature: Feature) -> FloatArray:
        return self.get_vectors(codes)


def _to_indices(codes: FloatArray) -> IntArray:
    """Return `codes` as integers, with -1 for a missing value."""
    return np.nan_to_num(codes, nan=-1).astype(np.int64)
