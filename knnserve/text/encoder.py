"""The fitted mapping from a text to its columns of `values`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from knnserve.text.kernels import multiply_sparse
from knnserve.text.offsets import TextOffsets
from knnserve.text.static_embedding import StaticEmbedding, round_to_float16
from knnserve.text.vocabulary import COST_PER_CHARACTER, Vocabulary, map_text_chunks
from knnserve.utils.arrays import Float32Array, FloatArray


@dataclass(frozen=True, eq=False, repr=False)
class TextEncoder:
    """Encodes a text as [TF-IDF @ `table` | static embedding | fraction of unknown n-grams].

    Attributes
    ----------
    vocabulary : Vocabulary
    table : ndarray of shape (n-grams, dimensions)
        Each n-gram's learned vector. It is rounded to float16, in which the model file stores it.
    static_embedding : StaticEmbedding, optional
    offsets : TextOffsets, optional
        Corrections to the learned columns of the texts that `table` was fitted to.

    Examples
    --------
    >>> from knnserve.text.vocabulary import fit_vocabulary
    >>> vocabulary = fit_vocabulary(["lost card"])
    >>> TextEncoder(vocabulary, np.ones((len(vocabulary), 2))).encode(["xyz"])
    array([[0., 0., 1.]])
    """

    vocabulary: Vocabulary
    table: Float32Array
    static_embedding: StaticEmbedding | None = None
    offsets: TextOffsets | None = None

    def __post_init__(self) -> None:
        if self.table.ndim != 2 or len(self.table) != len(self.vocabulary):
            raise ValueError(
                f"expected a table of {len(self.vocabulary)} rows, found shape {self.table.shape}"
            )
        if self.offsets and self.offsets.table.shape[1] > self.table.shape[1]:
            raise ValueError(
                f"expected offsets of at most {self.table.shape[1]} dimensions, found shape "
                f"{self.offsets.table.shape}"
            )
        object.__setattr__(self, "table", round_to_float16(self.table))

    @property
    def width(self) -> int:
        """The number of columns that `encode` returns."""
        static_width = self.static_embedding.dimensions if self.static_embedding else 0
        return int(self.table.shape[1]) + static_width + 1

    @property
    def cost_per_character(self) -> int:
        """The multiply-adds that take about as long as encoding one character."""
        return COST_PER_CHARACTER * (2 if self.static_embedding else 1)

    @cached_property
    def table_bytes(self) -> bytes:
        """The stored form of `table`."""
        return self.table.astype("<f2").tobytes()

    def encode(self, texts: Sequence[str], blank_value: float = 0.0) -> FloatArray:
        """Return an array of shape (texts, width). A blank text gives a row of `blank_value`."""
        chunks = map_text_chunks(partial(self._encode_normalized, blank_value), texts)
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)

    def _encode_normalized(self, blank_value: float, normalized_texts: Sequence[str]) -> FloatArray:
        weights, indices, row_offsets, unknown = self.vocabulary.compute_tfidf(normalized_texts)
        blocks = [multiply_sparse(weights, indices, row_offsets, self.table, False)]
        if self.static_embedding:
            blocks.append(self.static_embedding.encode_normalized(normalized_texts))
        encoded = np.concatenate([*blocks, unknown[:, None]], axis=1)
        if self.offsets:
            self.offsets.add_to(encoded, normalized_texts)
        if "" in normalized_texts:
            encoded[[not text for text in normalized_texts]] = blank_value
        return encoded

    def without_unused_ngrams(self, texts: Sequence[str]) -> "TextEncoder":
        """Return a copy with only the n-grams and offsets of `texts`, which encode as before."""
        is_used = self.vocabulary.find_used_ngrams(texts)
        return TextEncoder(
            self.vocabulary.select_ngrams(is_used),
            self.table[is_used],
            self.static_embedding,
            self.offsets and self.offsets.select_texts(texts),
        )


#: An object with a float16 `table`, and its stored form `table_bytes`.
TableOwner = TextEncoder | StaticEmbedding | TextOffsets
