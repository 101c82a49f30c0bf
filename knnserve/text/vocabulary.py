"""The word and character n-grams that a text feature knows, and their TF-IDF weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, TypeVar

import numpy as np

from knnserve.text import kernels
from knnserve.text.tokenization import (
    find_tokens,
    join_texts,
    normalize_for_encoding,
    to_code_points,
)
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve.utils.parallel import map_chunks

DEFAULT_MAX_SIZE = 40_000
#: The number of distinct n-grams that `fit_vocabulary` counts, which bounds its memory.
_MAX_COUNTED_NGRAMS = 2**20
#: The multiply-adds that take about as long as encoding the n-grams of one character.
COST_PER_CHARACTER = 4_000

ResultT = TypeVar("ResultT")


@dataclass(frozen=True, eq=False, repr=False)
class Vocabulary:
    """N-grams of normalised text. Their order is `word_ngrams`, then `character_ngrams`.

    Attributes
    ----------
    word_ngrams : tuple of str
        Tokens, and pairs of tokens with a space between them.
    character_ngrams : tuple of str
        Substrings of 3 to 5 characters of a word that has a space on both sides.
    idf : ndarray of shape (n-grams,)
        The smoothed inverse document frequencies.
    """

    word_ngrams: tuple[str, ...]
    character_ngrams: tuple[str, ...]
    idf: FloatArray

    def __post_init__(self) -> None:
        if self.idf.shape != (len(self),):
            raise ValueError(f"expected idf of shape ({len(self)},), found {self.idf.shape}")

    def __len__(self) -> int:
        return len(self.word_ngrams) + len(self.character_ngrams)

    @cached_property
    def _lookup_table(self) -> IntArray:
        ngrams = "\0".join([*self.word_ngrams, *self.character_ngrams, ""])
        return kernels.build_lookup_table(to_code_points(ngrams), len(self.word_ngrams))

    def compute_tfidf(
        self, normalized_texts: Sequence[str]
    ) -> tuple[FloatArray, IntArray, IntArray, FloatArray]:
        """Return the CSR arrays of the TF-IDF matrix, and the unknown fractions."""
        code_points = to_code_points(join_texts(normalized_texts))
        return kernels.compute_tfidf(code_points, self._lookup_table, self.idf)

    def vectorize(self, texts: Sequence[str]) -> tuple[Any, FloatArray]:
        """Convert texts to sublinear TF-IDF.

        Returns
        -------
        tfidf : scipy.sparse.csr_matrix of float32, shape (texts, n-grams)
            The word columns of a row have unit norm, and so do its character columns.
        unknown_fractions : ndarray of shape (texts,)
            The fraction of each text's n-grams that the vocabulary lacks. 0 for a blank text.
        """
        # The server does not call this, and starts faster without SciPy's sparse matrices.
        from scipy.sparse import csr_matrix, vstack

        def vectorize_chunk(normalized_texts: Sequence[str]) -> tuple[Any, FloatArray]:
            weights, indices, row_offsets, unknown_fractions = self.compute_tfidf(normalized_texts)
            shape = len(normalized_texts), len(self)
            matrix = csr_matrix((weights.astype(np.float32), indices, row_offsets), shape)
            matrix.sort_indices()
            return matrix, unknown_fractions

        matrices, fractions = zip(*map_text_chunks(vectorize_chunk, texts), strict=True)
        return vstack(matrices, "csr"), np.concatenate(fractions)

    def find_used_ngrams(self, texts: Sequence[str]) -> BoolArray:
        """Return a mask of the n-grams that occur in `texts`."""
        is_used = np.zeros(len(self), bool)
        map_text_chunks(lambda chunk: is_used.put(self.compute_tfidf(chunk)[1], True), texts)
        return is_used

    def select_ngrams(self, mask: BoolArray) -> "Vocabulary":
        """Return a vocabulary of the n-grams for which `mask` is true."""
        return Vocabulary(
            tuple(compress(self.word_ngrams, mask)),
            tuple(compress(self.character_ngrams, mask[len(self.word_ngrams) :])),
            self.idf[mask],
        )


def map_text_chunks(
    function: Callable[[Sequence[str]], ResultT], texts: Sequence[str]
) -> list[ResultT]:
    """Normalise `texts`, and call `function` on chunks that need a bounded amount of memory."""
    normalized_texts = [*map(normalize_for_encoding, texts)]
    if len(texts) <= 1:
        return [function(normalized_texts)]
    lengths = [*map(len, normalized_texts)]
    return map_chunks(
        lambda chunk: function(normalized_texts[chunk]),
        len(texts),
        cost_per_row=COST_PER_CHARACTER * sum(lengths) / len(texts),
        elements_per_row=kernels.MAX_NGRAMS_PER_CHARACTER * (max(lengths) + 3),
    )


def fit_vocabulary(
    texts: Sequence[str], max_size: int = DEFAULT_MAX_SIZE, min_document_count: int = 1
) -> Vocabulary:
    """Return the n-grams that occur in the most texts.

    Parameters
    ----------
    texts : sequence of str
    max_size : int
        The maximum number of word and character n-grams together.
    min_document_count : int
        The number of texts in which an n-gram must occur.

    Examples
    --------
    >>> fit_vocabulary(["Lost card", "lost PIN"]).word_ngrams
    ('card', 'lost', 'lost card', 'lost pin', 'pin')
    """
    # In random order, every frequent n-gram occurs before `_MAX_COUNTED_NGRAMS` is reached.
    order = np.random.default_rng(0).permutation(len(texts)).tolist()
    corpus = join_texts([normalize_for_encoding(texts[index]) for index in order])
    max_count = min(_MAX_COUNTED_NGRAMS, kernels.MAX_NGRAMS_PER_CHARACTER * len(corpus))
    table = kernels.count_documents(to_code_points(corpus), max_count)
    table = table[table[:, kernels.DOCUMENT_COUNT] >= max(min_document_count, 1)]
    ranking = np.lexsort((table[:, kernels.HASH], -table[:, kernels.DOCUMENT_COUNT]))
    words: dict[str, int] = {}
    characters: dict[str, int] = {}
    columns = [kernels.START, kernels.STOP, kernels.IS_CHARACTER_NGRAM, kernels.DOCUMENT_COUNT]
    for start, stop, is_character_ngram, count in table[ranking[:max_size]][:, columns].tolist():
        if is_character_ngram:
            characters[corpus[start:stop]] = count
        else:
            words[" ".join(find_tokens(corpus[start:stop]))] = count
    word_ngrams, character_ngrams = tuple(sorted(words)), tuple(sorted(characters))
    counts = np.array([*map(words.get, word_ngrams), *map(characters.get, character_ngrams)], float)
    return Vocabulary(word_ngrams, character_ngrams, np.log((1 + len(texts)) / (1 + counts)) + 1)
