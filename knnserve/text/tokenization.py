"""How a text is normalised and split into tokens, in any script.

The character classes are explicit ranges of code points. They therefore do not depend on Python's
Unicode version, and a kernel and a regular expression can both be built from them.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter, methodcaller

import numpy as np
from numpy.typing import NDArray

from knnserve.utils.arrays import UInt8Array

WORD_CHARACTER, SEPARATOR, SINGLE_CHARACTER_TOKEN = range(3)

#: Inclusive ranges of whitespace, control characters and punctuation.
_SEPARATOR_RANGES = (
    *[(0x00, 0x2F), (0x3A, 0x40), (0x5B, 0x60), (0x7B, 0xA9), (0xAB, 0xB1), (0xB6, 0xB8)],
    *[(0xBB, 0xBB), (0xBF, 0xBF), (0xD7, 0xD7), (0xF7, 0xF7)],
    *[(0x0589, 0x058A), (0x05BE, 0x05BE)],  # Armenian and Hebrew
    *[(0x060C, 0x060D), (0x061B, 0x061F), (0x066A, 0x066D), (0x06D4, 0x06D4)],  # Arabic
    *[(0x0964, 0x0965), (0x0F0B, 0x0F12), (0x1360, 0x1368)],  # Indic, Tibetan and Ethiopic
    # General punctuation, except the joiners that are part of Persian and Indic words.
    *[(0x2000, 0x200B), (0x200E, 0x206F)],
    *[(0x3000, 0x3004), (0x3008, 0x3020), (0x30FB, 0x30FB)],  # CJK
    (0xFE00, 0xFE0F),  # Variation selectors
)
#: Inclusive ranges of symbols, and of scripts that are written without spaces between words.
_SINGLE_CHARACTER_TOKEN_RANGES = (
    *[(0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF)],  # Thai, Lao, Myanmar and Khmer
    *[(0x20A0, 0x20CF), (0x2190, 0x2BFF), (0x1F000, 0x1FAFF)],  # Currencies, symbols and emoji
    *[(0x3005, 0x3007), (0x3040, 0x30FA), (0x30FC, 0x30FF)],  # Kana
    *[(0x3400, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x3FFFF)],  # Han
)


def _format_ranges(ranges: Sequence[tuple[int, int]]) -> str:
    return "".join(rf"\U{first:08x}-\U{last:08x}" for first, last in ranges)


TOKEN_PATTERN = (
    f"[{_format_ranges(_SINGLE_CHARACTER_TOKEN_RANGES)}]"
    f"|[^{_format_ranges(_SEPARATOR_RANGES + _SINGLE_CHARACTER_TOKEN_RANGES)}]+"
)

_MAX_NORMALIZED_LENGTH = 200_000
_INVISIBLE_CHARACTERS = "\0\u200b\u200e\u200f\u2060\ufeff"
_BLANK_PATTERN = re.compile(rf"[\s{_INVISIBLE_CHARACTERS}]*+")

#: The steps of `normalize_for_encoding`. The Pipeline pickles them, so they are standard library.
NORMALIZATION_STEPS: tuple[Callable[..., str | list[str]], ...] = (
    methodcaller("translate", dict.fromkeys(map(ord, _INVISIBLE_CHARACTERS))),
    # Normalising a run of combining marks takes quadratic time, so very long runs are split.
    partial(re.compile(r"[^\x00-\x7f\s]{256}").sub, r"\g<0> "),
    partial(unicodedata.normalize, "NFKC"),
    str.casefold,
    # NFKC expands one ligature to 18 characters, which would multiply a text's memory.
    itemgetter(slice(_MAX_NORMALIZED_LENGTH)),
    str.split,
    " ".join,
)


def build_character_classes() -> UInt8Array:
    """Return each code point's class. The last entry applies to all higher code points."""
    classes = np.full(_SINGLE_CHARACTER_TOKEN_RANGES[-1][1] + 2, WORD_CHARACTER, np.uint8)
    for first, last in _SEPARATOR_RANGES:
        classes[first : last + 1] = SEPARATOR
    for first, last in _SINGLE_CHARACTER_TOKEN_RANGES:
        classes[first : last + 1] = SINGLE_CHARACTER_TOKEN
    return classes


def normalize_for_encoding(text: str) -> str:
    """Remove invisible characters, apply Unicode NFKC, fold case and collapse whitespace."""
    if text.isascii():
        return " ".join(text.replace("\0", "").lower().split())
    for step in NORMALIZATION_STEPS:
        text = step(text)  # type: ignore[assignment]
    return text


def is_blank(text: str) -> bool:
    """Return whether `normalize_for_encoding(text)` is empty."""
    return _BLANK_PATTERN.fullmatch(text) is not None


def to_code_points(text: str) -> NDArray[np.uint32]:
    """Return the code points of `text` as a read-only array."""
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def join_texts(normalized_texts: Sequence[str]) -> str:
    """Concatenate texts for the kernels. Each has a space on both sides, and then a NUL."""
    return " " + " \0 ".join(normalized_texts) + " \0" if normalized_texts else ""


def find_token_spans(text: str) -> list[tuple[int, int]]:
    """Return the start and stop of each token to display. Only a blank text has none."""
    spans: list[tuple[int, int]] = []
    for match in re.finditer(TOKEN_PATTERN, text):
        start, stop = match.span()
        # A combining mark, a joiner or a skin tone cannot be shown apart from its neighbours.
        is_attached = unicodedata.category(text[start]) in ("Mn", "Mc", "Me", "Cf", "Sk")
        if spans and spans[-1][1] == start and (is_attached or text[start - 1] == "\u200d"):
            start = spans.pop()[0]
        spans.append((start, stop))
    return [] if is_blank(text) else spans or [(0, len(text))]


def find_tokens(text: str) -> list[str]:
    """Return the tokens of `text`: its words, and each character of a script without spaces."""
    return re.findall(TOKEN_PATTERN, text)
