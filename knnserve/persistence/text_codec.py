"""The stored form of text features.

A feature's record in the header holds its vocabulary, and its tables are float16 arrays. The
reference rows' encoded text is not stored: it is computed from their texts when the file is read.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from knnserve.inference.metadata_columns import MetadataColumn, select_columns_by_role
from knnserve.persistence.records import Record, StoredTolerance
from knnserve.schema.feature import Feature, index_by_column
from knnserve.schema.schema import Schema
from knnserve.schema.text import TextFeature
from knnserve.text.encoder import TableOwner, TextEncoder
from knnserve.text.offsets import TextOffsets
from knnserve.text.static_embedding import StaticEmbedding
from knnserve.text.vocabulary import Vocabulary
from knnserve.utils.arrays import BoolArray, Float32Array, FloatArray


class StaticEmbeddingRecord(Record):
    name: str
    tokenizer: str
    dimensions: PositiveInt


class TextOffsetsRecord(Record):
    digests: tuple[str, ...]
    dimensions: PositiveInt


class TextFeatureRecord(Record):
    type: Literal["text"]
    name: str
    nullable: bool
    tolerates: tuple[StoredTolerance, ...]
    words: tuple[str, ...]
    characters: tuple[str, ...]
    idf: tuple[float, ...]
    #: The number of columns of the learned table.
    dimensions: int
    static: StaticEmbeddingRecord | None
    offsets: TextOffsetsRecord | None


def encode_text_feature(feature: TextFeature) -> TextFeatureRecord:
    vocabulary, static = feature.encoder.vocabulary, feature.encoder.static_embedding
    offsets = feature.encoder.offsets
    return TextFeatureRecord(
        type="text",
        name=feature.name,
        nullable=feature.nullable,
        tolerates=feature.tolerates,
        words=vocabulary.word_ngrams,
        characters=vocabulary.character_ngrams,
        idf=tuple(vocabulary.idf.tolist()),
        dimensions=feature.encoder.table.shape[1],
        static=None
        if static is None
        else StaticEmbeddingRecord(
            name=static.name, tokenizer=static.tokenizer_json, dimensions=static.dimensions
        ),
        offsets=None
        if offsets is None
        else TextOffsetsRecord(digests=offsets.digests, dimensions=offsets.table.shape[1]),
    )


def index_text_tables(features: Sequence[Feature]) -> dict[str, TableOwner]:
    """Return the owner of each table by its stored name. Features share a static embedding."""
    owners: dict[str, TableOwner] = {}
    for feature in index_by_column(features, TextFeature).values():
        owners[f"text/{feature.name}"] = feature.encoder
        if static := feature.encoder.static_embedding:
            owners[f"static/{static.name}"] = static
        if offsets := feature.encoder.offsets:
            owners[f"offsets/{feature.name}"] = offsets
    return owners


class TextFeatureDecoder:
    """Builds text features from their records and a file's `buffers`, which are named arrays."""

    def __init__(self, buffers: Mapping[str, bytes]) -> None:
        self._buffers = buffers
        self._static_embeddings: dict[str, StaticEmbedding] = {}

    def decode_feature(self, record: TextFeatureRecord) -> TextFeature:
        vocabulary = Vocabulary(record.words, record.characters, np.array(record.idf))
        table = self._read_table(f"text/{record.name}", (len(vocabulary), record.dimensions))
        static = self._decode_static_embedding(record.static) if record.static else None
        offsets = self._decode_offsets(record.name, record.offsets) if record.offsets else None
        return TextFeature(
            record.name,
            nullable=record.nullable,
            tolerates=record.tolerates,
            encoder=TextEncoder(vocabulary, table, static, offsets),
        )

    def _decode_static_embedding(self, record: StaticEmbeddingRecord) -> StaticEmbedding:
        if (name := record.name) not in self._static_embeddings:
            table = self._read_table(f"static/{name}", (-1, record.dimensions))
            self._static_embeddings[name] = StaticEmbedding(name, record.tokenizer, table)
        return self._static_embeddings[name]

    def _decode_offsets(self, feature_name: str, record: TextOffsetsRecord) -> TextOffsets:
        shape = len(record.digests), record.dimensions
        return TextOffsets(record.digests, self._read_table(f"offsets/{feature_name}", shape))

    def _read_table(self, name: str, shape: tuple[int, int]) -> Float32Array:
        return np.frombuffer(self._buffers[name], "<f2").reshape(shape).astype(np.float32)


def _find_stored_columns(schema: Schema) -> BoolArray:
    return schema.expand_to_columns([name not in schema.text_names for name in schema.names])


def drop_encoded_texts(schema: Schema, values: FloatArray) -> FloatArray:
    """Return `values` without the columns of its text features."""
    return values[:, _find_stored_columns(schema)] if schema.text_names else values


def restore_encoded_texts(
    schema: Schema, stored_values: FloatArray, metadata_columns: Sequence[MetadataColumn]
) -> FloatArray:
    """Reverse `drop_encoded_texts`, by encoding the texts in `metadata_columns`."""
    if not schema.text_names:
        return stored_values
    values = np.empty((len(stored_values), schema.width))
    values[:, _find_stored_columns(schema)] = stored_values
    columns = {c.spec.name: c for c in select_columns_by_role(metadata_columns, "text")}
    for start, feature in index_by_column(schema.features, TextFeature).items():
        values[:, start : start + feature.width] = feature.encode_texts([*columns[feature.name]])
    return values
