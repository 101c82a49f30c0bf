"""Distinguishing a mistyped label from a new label that only resembles a known one."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest

from knnserve.utils.text_normalization import normalize_category

_NUMBER = re.compile(r"\d+")
_SEPARATOR = re.compile(r"(?<=\w)[ _-]+(?=\w)")
#: A last word that enumerates: one or two letters, or a Roman numeral, with an optional sign.
_CODE_SUFFIX = re.compile(r"(?:^|(?<=[\W_]))(?:[^\W\d_]{1,2}|[ivx]+)[+-]*$")
#: The code in a label such as "FuseA" or "Auto(S5)".
_UPPER_CASE_SUFFIX = re.compile(r"(?<=[a-z])\W*[A-Z][^a-z]*$")
_ACRONYM = re.compile(r"[A-Z]{1,3}")
_KEYBOARD_ROWS = "1234567890", "qwertyuiop", "asdfghjkl", "zxcvbnm"
_KEY_POSITIONS = {
    key: complex(column + row / 2, row)
    for row, keys in enumerate(_KEYBOARD_ROWS)
    for column, key in enumerate(keys)
}
#: In a shorter label, replacing one letter often gives another word.
_MIN_SUBSTITUTION_LENGTH = 5


def find_intended_label(label: str, known_labels: Sequence[str]) -> str | None:
    """Return the known label of which `label` is probably a typo or the initial, if any."""
    actual = _normalize_label(label)
    for known_label in known_labels:
        expected = _normalize_label(known_label)
        is_similar = actual == expected or _is_single_typo(actual, expected)
        if is_similar and not _differ_by_code(label, known_label, len(known_labels)):
            return known_label
        # With two words for labels, such as yes and no, a single letter is an abbreviation.
        is_initial = actual == expected[:1] and actual.isascii() and expected.isalpha()
        if is_initial and len(known_labels) == 2 and min(map(len, known_labels)) > 1:
            return known_label
    return None


def is_numbered_variant(label: str, known_labels: Sequence[str]) -> bool:
    """Return whether `label` is a known label with another number, as class_3 is to class_2."""
    stem = _NUMBER.sub("0", label)
    return any(map(str.isalpha, stem)) and stem in {
        _NUMBER.sub("0", known_label) for known_label in known_labels
    }


@lru_cache(maxsize=2048)
def _normalize_label(label: str) -> str:
    return _SEPARATOR.sub("", normalize_category(label))


def _differ_by_code(label: str, known_label: str, label_count: int) -> bool:
    """Return whether the labels are members of one enumeration, such as type_a and type_b."""
    if label_count > 2 and _ACRONYM.fullmatch(label) and _ACRONYM.fullmatch(known_label):
        return True
    parts, known_parts = (_UPPER_CASE_SUFFIX.split(text) for text in (label, known_label))
    if len(parts) == len(known_parts) == 2 and parts[0] == known_parts[0]:
        return True
    numbers = _NUMBER.findall(label), _NUMBER.findall(known_label)
    if all(numbers):
        # Labels such as 3a and 3b, or E10 and F10, are codes as a whole.
        has_word = re.search(r"[^\W\d_]{4}", known_label)
        if numbers[0] != numbers[1] or not has_word:
            return True
    stem, known_stem = (
        _CODE_SUFFIX.sub("", normalize_category(text)) for text in (label, known_label)
    )
    # A whole label of two letters is a code in upper case, but "no" is a word.
    return stem == known_stem and (bool(stem) or known_label.isupper())


def _is_single_typo(actual: str, expected: str) -> bool:
    """Return whether one insertion, deletion, transposition or substitution separates the two."""
    if abs(len(actual) - len(expected)) > 1 or len(expected) < 2:
        return False
    start = next(index for index, (a, b) in enumerate(zip_longest(actual, expected)) if a != b)
    shorter, longer = sorted((actual[start:], expected[start:]), key=len)
    # One ideograph is a whole word, and a sign or symbol distinguishes grades such as A and A+.
    if any(ord(character) >= 0x2E80 or character in "+-#<>=" for character in longer[:1]):
        return False
    if len(shorter) < len(longer):
        is_negation = start == 0 and longer[0] == "a" and len(shorter) >= 6  # As in "atypical".
        return longer[1:] == shorter and not is_negation
    if shorter[1:] != longer[1:]:
        return shorter[:2] == longer[1::-1] and shorter[2:] == longer[2:]
    is_long = start > 0 and len(expected) >= _MIN_SUBSTITUTION_LENGTH
    return is_long or _are_adjacent_keys(shorter[0], longer[0])


def _are_adjacent_keys(first: str, second: str) -> bool:
    if first not in _KEY_POSITIONS or second not in _KEY_POSITIONS:
        return False
    return abs(_KEY_POSITIONS[first] - _KEY_POSITIONS[second]) < 1.2
