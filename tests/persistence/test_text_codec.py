"""Tests that pin a text feature's stored form, and the encoding that a model file relies on."""

import numpy as np

from knnserve.persistence.text_codec import (
    TextFeatureDecoder,
    TextFeatureRecord,
    encode_text_feature,
    index_text_tables,
)

RECORD = {
    "type": "text",
    "name": "body",
    "nullable": True,
    "tolerates": ["gaps"],
    "words": ["ab", "ab 猫"],
    "characters": [" ab"],
    "idf": [3.0, 4.0, 2.0],
    "dimensions": 2,
    "static": None,
    "offsets": {"digests": ["7aa8bc43373b9eb0"], "dimensions": 1},
}
BUFFERS = {
    "text/body": np.array([[1, 0], [0, 1], [0.5, -2]], "<f2").tobytes(),
    "offsets/body": np.array([0.25], "<f2").tobytes(),
}


def decode_record(record, buffers):
    return TextFeatureDecoder(buffers).decode_feature(TextFeatureRecord.model_validate(record))


def test_record_and_tables_are_pinned():
    record = RECORD | {"static": {"name": "org/model", "tokenizer": "{}", "dimensions": 1}}
    buffers = BUFFERS | {"static/org/model": np.array([0.25, 8], "<f2").tobytes()}
    feature = decode_record(record, buffers)
    assert encode_text_feature(feature).model_dump(mode="json") == record
    owners = index_text_tables([feature])
    assert {name: owner.table_bytes for name, owner in owners.items()} == buffers


def test_encoding_of_a_stored_feature_is_pinned():
    # The text has 3 word n-grams and 4 character n-grams, of which 2 and 1 are known.
    encoded = decode_record(RECORD | {"offsets": None}, BUFFERS).encode_texts(["AB 猫"])
    np.testing.assert_allclose(encoded, [[3 / 5 + 0.5, 4 / 5 - 2, 4 / 7]])


def test_offset_applies_only_to_its_normalized_text():
    with_offsets, without_offsets = (
        decode_record(record, BUFFERS).encode_texts(["AB  猫", "AB 猫 ab"])
        for record in (RECORD, RECORD | {"offsets": None})
    )
    np.testing.assert_allclose(with_offsets - without_offsets, [[0.25, 0, 0], [0, 0, 0]])
