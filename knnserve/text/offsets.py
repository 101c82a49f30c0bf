"""Leave-one-out corrections to the encoding of the texts that a model was fitted to.

A linear model of n-grams partly memorises each training text's target, so the reference rows would
have purer neighbourhoods than new samples do, and the vote would be overconfident. An offset moves
such a text towards where it would be encoded had it been held out.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from operator import methodcaller
from typing import Any

from knnserve.text.static_embedding import round_to_float16
from knnserve.text.tokenization import normalize_for_encoding
from knnserve.utils.arrays import Float32Array, FloatArray

#: The steps from a normalised text to its digest. The Pipeline pickles them, so they are standard
#: library.
DIGEST_STEPS: tuple[Callable[[Any], Any], ...] = (
    methodcaller("encode", "utf-8", "surrogatepass"),
    partial(hashlib.blake2b, digest_size=8),
    methodcaller("hexdigest"),
)


def compute_digests(normalized_texts: Sequence[str]) -> list[str]:
    """Return the digest of each output of `normalize_for_encoding`."""
    encode, create_hash, to_hex = DIGEST_STEPS
    return [*map(to_hex, map(create_hash, map(encode, normalized_texts)))]


@dataclass(frozen=True, eq=False, repr=False)
class TextOffsets:
    """Vectors that are added to the leading columns of particular texts' encodings.

    Attributes
    ----------
    digests : tuple of str
        The distinct digests of the texts, from `compute_digests`.
    table : ndarray of shape (digests, dimensions)
        Each text's offset. It is rounded to float16, in which the model file stores it.
    """

    digests: tuple[str, ...]
    table: Float32Array

    def __post_init__(self) -> None:
        distinct_count = len(self._indices_by_digest)
        if self.table.ndim != 2 or not len(self.table) == len(self.digests) == distinct_count:
            raise ValueError(
                f"expected {len(self.digests)} distinct digests and as many offsets, found "
                f"{distinct_count} and shape {self.table.shape}"
            )
        object.__setattr__(self, "table", round_to_float16(self.table))

    @cached_property
    def table_bytes(self) -> bytes:
        """The stored form of `table`."""
        return self.table.astype("<f2").tobytes()

    @cached_property
    def _indices_by_digest(self) -> dict[str, int]:
        return {digest: index for index, digest in enumerate(self.digests)}

    def add_to(self, encoded: FloatArray, normalized_texts: Sequence[str]) -> None:
        """Add each text's offset, if it has one, to its row of `encoded`, in place."""
        for row_index, digest in enumerate(compute_digests(normalized_texts)):
            if (index := self._indices_by_digest.get(digest)) is not None:
                encoded[row_index, : self.table.shape[1]] += self.table[index]

    def select_texts(self, texts: Sequence[str]) -> "TextOffsets | None":
        """Return only the offsets of `texts`, or None if they have none."""
        digests = set(compute_digests([*map(normalize_for_encoding, texts)]))
        mask = [digest in digests for digest in self.digests]
        if not any(mask):
            return None
        return TextOffsets(tuple(compress(self.digests, mask)), self.table[mask])
