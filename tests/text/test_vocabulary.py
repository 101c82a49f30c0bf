"""Tests of tokenisation, the vocabulary and the encoder against scikit-learn."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import hstack
from sklearn.feature_extraction.text import TfidfVectorizer

from knnserve.text.encoder import TextEncoder
from knnserve.text.tokenization import (
    TOKEN_PATTERN,
    find_token_spans,
    is_blank,
    normalize_for_encoding,
)
from knnserve.text.vocabulary import fit_vocabulary
from knnserve_training.export.sklearn_text_encoder import build_text_transformer

TEXTS = [
    "My card hasn't arrived, and my card is late!",
    "Straße café, 12.50 €",
    "カードが届きません。银行卡丢了",
    "บัตรของฉันหาย",
    "मेरा कार्ड खो गया है।",
    "بطاقتي ضاعت، ماذا أفعل؟",
    "카드를 잃어버렸어요",
    "great 👍🏽 ❤️ 👩‍💻",
    "a",
    "?!",
    "",
]


def build_encoder(texts):
    vocabulary = fit_vocabulary(texts)
    return TextEncoder(vocabulary, np.random.default_rng(0).normal(size=(len(vocabulary), 5)))


@pytest.fixture(scope="module")
def encoder():
    return build_encoder(TEXTS)


@pytest.fixture(scope="module")
def transformer(encoder):
    return build_text_transformer(encoder)


def test_vocabulary_and_tfidf_equal_those_of_scikit_learn():
    options = {"preprocessor": normalize_for_encoding, "sublinear_tf": True}
    words = TfidfVectorizer(token_pattern=TOKEN_PATTERN, ngram_range=(1, 2), **options)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), **options)
    expected = hstack([words.fit_transform(TEXTS), characters.fit_transform(TEXTS)])
    vocabulary = fit_vocabulary(TEXTS)
    tfidf, unknown_fractions = vocabulary.vectorize(TEXTS)
    assert list(vocabulary.word_ngrams) == words.get_feature_names_out().tolist()
    assert list(vocabulary.character_ngrams) == characters.get_feature_names_out().tolist()
    np.testing.assert_allclose(tfidf.toarray(), expected.toarray(), atol=1e-7)
    assert not unknown_fractions.any()


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.lists(st.text(st.characters(codec="utf-8") | st.sampled_from("".join(TEXTS))), min_size=1)
)
def test_pipeline_step_equals_the_encoder(encoder, transformer, texts):
    texts = [*texts, *(text + known for text, known in zip(texts, TEXTS, strict=False))]
    actual = transformer.transform(pd.Series(texts))
    np.testing.assert_allclose(actual, encoder.encode(texts, np.nan), atol=1e-12)


@pytest.mark.parametrize("training_texts", [["?!"], [""]])
def test_pipeline_step_accepts_an_empty_block_of_ngrams(training_texts):
    encoder = build_encoder(training_texts)
    actual = build_text_transformer(encoder).transform(pd.Series(TEXTS))
    np.testing.assert_allclose(actual, encoder.encode(TEXTS, np.nan), atol=1e-12)


def test_encoding_does_not_depend_on_the_batch(encoder):
    texts = [*TEXTS, "card " * 20_000] * 3
    expected = np.concatenate([encoder.encode([text]) for text in texts])
    np.testing.assert_array_equal(encoder.encode(texts), expected)
    assert encoder.encode([]).shape == (0, encoder.width)


@pytest.mark.parametrize(
    "convert",
    [
        str.upper,
        lambda text: unicodedata.normalize("NFD", text),
        lambda text: text.replace(" ", "\u00a0\r\n\t"),
        lambda text: "\ufeff" + text.replace("a", "a\0"),
        lambda text: text.replace("12", "１２"),
    ],
)
def test_equivalent_spellings_have_the_same_encoding(encoder, convert):
    np.testing.assert_array_equal(encoder.encode([*map(convert, TEXTS)]), encoder.encode(TEXTS))


def test_expansion_of_ligatures_is_bounded():
    assert len(normalize_for_encoding("\ufdfa" * 100_000)) <= 200_000


def test_unknown_fraction_is_the_last_column(encoder):
    known, partly_known, unknown = encoder.encode(["my card", "my zebra", "ΩΨΦ"])
    assert known[-1] == 0 < partly_known[-1] < 1
    assert unknown.tolist() == [0, 0, 0, 0, 0, 1]


def test_size_limits_keep_the_most_frequent_ngrams():
    texts = ["ab x", "ab y", "ab z"]
    for vocabulary in fit_vocabulary(texts, 4), fit_vocabulary(texts, min_document_count=2):
        assert vocabulary.word_ngrams == ("ab",)
        assert vocabulary.character_ngrams == (" ab", " ab ", "ab ")


def test_erasing_unused_ngrams_preserves_the_other_texts(encoder):
    reduced = encoder.without_unused_ngrams(TEXTS[1:])
    np.testing.assert_array_equal(reduced.encode(TEXTS[1:]), encoder.encode(TEXTS[1:]))
    assert reduced.vocabulary.word_ngrams == fit_vocabulary(TEXTS[1:]).word_ngrams


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Don't PAY 12.50", ["Don", "t", "PAY", "12", "50"]),
        ("मेरा कार्ड है।", ["मेरा", "कार्ड", "है"]),
        ("丢了card。", ["丢", "了", "card"]),
        ("บัตร", ["บั", "ต", "ร"]),
        ("ok👍🏽👩‍💻", ["ok", "👍🏽", "👩‍💻"]),
        ("?!", ["?!"]),
        (" \ufeff", []),
    ],
)
def test_displayed_tokens_keep_their_marks(text, expected):
    assert [text[start:stop] for start, stop in find_token_spans(text)] == expected


def test_blank_check_agrees_with_normalization():
    characters = [chr(code) for code in range(0x10000)]
    assert [*filter(is_blank, characters)] == [
        c for c in characters if not normalize_for_encoding(c)
    ]
