"""The equivalent of a `TextEncoder`, made of scikit-learn transformers."""

from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.preprocessing import Normalizer
from sklearn.utils.extmath import safe_sparse_dot

from knnserve.text.encoder import TableOwner, TextEncoder
from knnserve.text.kernels import CHARACTER_NGRAM_RANGE, WORD_NGRAM_RANGE
from knnserve.text.offsets import DIGEST_STEPS, TextOffsets
from knnserve.text.static_embedding import StaticEmbedding
from knnserve.text.tokenization import NORMALIZATION_STEPS, TOKEN_PATTERN
from knnserve.transforms.sklearn_steps import make_function_transformer

_WORD_OPTIONS = {"token_pattern": TOKEN_PATTERN, "ngram_range": WORD_NGRAM_RANGE}
_CHARACTER_OPTIONS = {"analyzer": "char_wb", "ngram_range": CHARACTER_NGRAM_RANGE}


def build_text_transformer(encoder: TextEncoder) -> FrozenEstimator:
    """Return a transformer from a Series of texts to what `TextFeature.encode_texts` returns."""
    learned_width = encoder.table.shape[1]
    blocks = [_build_ngram_transformer(encoder)]
    if encoder.static_embedding:
        blocks.append(_build_static_transformer(encoder.static_embedding))
    blocks.append(_build_blank_indicator())
    # The unknown fraction follows the learned columns in the union, and is last in the output.
    order = np.r_[:learned_width, learned_width + 1 : encoder.width, learned_width]
    selection = sparse.eye(encoder.width, format="csc")[:, order]
    # Adding the indicator to every column turns the row of a blank text into NaN.
    arrangement = [selection, np.ones((1, encoder.width))]
    if encoder.offsets:
        blocks.append(_build_offset_transformer(encoder.offsets))
        arrangement.append(sparse.eye(encoder.offsets.table.shape[1], encoder.width))
    pipeline = make_pipeline(
        make_function_transformer(pd.Series.astype, dtype=object),
        make_function_transformer(pd.Series.fillna, value=""),
        *map(_apply_to_elements, (str, *NORMALIZATION_STEPS)),
        make_union(*blocks),
        _multiply_by(sparse.vstack(arrangement, "csc")),
    )
    # Freezing keeps the enclosing ColumnTransformer from copying the tables and refitting the IDF.
    return FrozenEstimator(pipeline.fit(pd.Series(["text"])))


def _build_ngram_transformer(encoder: TextEncoder) -> Pipeline:
    """Return the transformer for the learned columns, followed by the unknown fraction."""
    vocabulary = encoder.vocabulary
    word_count = len(vocabulary.word_ngrams)
    counters, weighters = [], []
    for name, ngrams, options, columns in (
        ("words", vocabulary.word_ngrams, _WORD_OPTIONS, slice(word_count)),
        (
            "characters",
            vocabulary.character_ngrams,
            _CHARACTER_OPTIONS,
            slice(word_count, len(vocabulary)),
        ),
    ):
        if ngrams:
            counters.append(CountVectorizer(vocabulary=ngrams, lowercase=False, **options))
        weighter = TfidfTransformer(sublinear_tf=True)
        weighter.idf_ = vocabulary.idf[columns]
        weighters.append((name, FrozenEstimator(weighter) if ngrams else "drop", columns))
    # With one feature, these count all the n-grams, including the unknown ones.
    counters += [
        HashingVectorizer(n_features=1, alternate_sign=False, norm=None, lowercase=False, **options)
        for options in (_WORD_OPTIONS, _CHARACTER_OPTIONS)
    ]
    to_known_and_unknown = np.array([[1, -1]] * len(vocabulary) + [[0, 1]] * 2, np.int8)
    return make_pipeline(
        make_union(*counters),
        make_union(
            make_pipeline(
                ColumnTransformer(weighters, sparse_threshold=1),
                _multiply_by(_SharedTable.from_owner(encoder)),
            ),
            make_pipeline(
                _multiply_by(to_known_and_unknown),
                Normalizer(norm="l1"),
                make_function_transformer(np.take, indices=[1], axis=1),
            ),
        ),
    )


def _build_static_transformer(embedding: StaticEmbedding) -> Pipeline:
    return make_pipeline(
        _apply_to_elements(partial(embedding.tokenizer.encode, add_special_tokens=False)),
        _apply_to_elements(attrgetter("ids")),
        CountVectorizer(analyzer=list, lowercase=False, vocabulary=range(len(embedding.table))),
        _multiply_by(_SharedTable.from_owner(embedding)),
        Normalizer(),
    )


def _build_offset_transformer(offsets: TextOffsets) -> Pipeline:
    return make_pipeline(
        *map(_apply_to_elements, DIGEST_STEPS),
        CountVectorizer(vocabulary=offsets.digests),
        _multiply_by(_SharedTable.from_owner(offsets)),
    )


def _build_blank_indicator() -> Pipeline:
    """Return the transformer for one column, which is NaN for a blank text and otherwise 0."""
    return make_pipeline(
        _apply_to_elements({"": np.nan}.get, args=(0.0,)),
        make_function_transformer(np.vstack),
    )


def _apply_to_elements(function: Any, **options: Any) -> Any:
    return make_function_transformer(pd.Series.apply, func=function, **options)


def _multiply_by(matrix: Any) -> Any:
    return make_function_transformer(safe_sparse_dot, b=matrix)


@dataclass(frozen=True)
class _DeferredCall:
    """Unpickles as `function(*arguments)`."""

    function: Any
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class _SharedTable(np.ndarray):
    """A table that is pickled as float16 bytes, and unpickles as an ordinary float64 array.

    The model's payload refers to the same `bytes` object, so the file holds the table only once.
    """

    buffer: bytes

    @classmethod
    def from_owner(cls, owner: TableOwner) -> Self:
        table = owner.table.astype(np.float64).view(cls)
        table.buffer = owner.table_bytes
        return table

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        stored = _DeferredCall(np.ndarray, (self.shape, "<f2", self.buffer))
        return np.asarray, (stored, "float64")
