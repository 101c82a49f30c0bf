"""Heuristics on text columns: which can be features, and which leak the target."""

import re
from collections.abc import Sequence

import numpy as np

from knnserve.utils.arrays import FloatArray
from knnserve_training.columns.column_profile import ColumnProfile
from knnserve_training.columns.name_heuristics import is_id_name, is_personal_data_name
from knnserve_training.data.splits import sample_indices

_MAX_SAMPLED_ROWS = 500
#: Matches two words, or two characters of a script without spaces: Thai to Khmer, kana and Han.
_PHRASE_PATTERN = re.compile(
    r"[^\W\d_]{2}\S*\s+\S|\S\s+\S*[^\W\d_]{2}|[\u0e00-\u17ff\u3040-\u9fff]{2}"
)
_MAX_MATCHED_LENGTH = 200
_MIN_PHRASE_FRACTION = 0.3
_TOKEN_PATTERN = re.compile(r"[^\W_]+(?:\.\d+)?")
#: A text states the target if it has its own target this often, and another row's target this
#: rarely.
_MIN_ROW_TARGET_FRACTION, _MAX_OTHER_TARGET_FRACTION = 0.95, 0.2
_MIN_LEAKAGE_ROWS = 20
#: Texts that occur in one class only are a leak if chance would cause that less often than this.
_MAX_CHANCE_PROBABILITY = 1e-6


def can_be_text_feature(profile: ColumnProfile) -> bool:
    """Return whether a column has phrases, and is named neither as an ID nor as personal data.

    E-mail addresses, UUIDs, URLs and codes have no spaces, so they are not phrases.
    """
    tokens = profile.name_tokens
    if not profile.is_text or is_id_name(tokens) or is_personal_data_name(tokens):
        return False
    values = list(profile.value_counts)
    matches = [
        bool(_PHRASE_PATTERN.search(values[index][:_MAX_MATCHED_LENGTH]))
        for index in sample_indices(len(values), _MAX_SAMPLED_ROWS)
    ]
    return bool(np.mean(matches) >= _MIN_PHRASE_FRACTION)


def detect_text_leakage(
    texts: Sequence[str], targets: FloatArray, target_cells: Sequence[str], class_count: int
) -> str | None:
    """Return how `texts` reveal the target, or None. `target_cells` has `targets` as written."""
    present_indices = np.flatnonzero([bool(text.strip()) for text in texts])
    if len(present_indices) < _MIN_LEAKAGE_ROWS:
        return None
    present_targets = targets[present_indices]
    if class_count and not np.ptp(present_targets):
        class_fraction = np.mean(targets == present_targets[0])
        is_leak = class_fraction ** len(present_indices) < _MAX_CHANCE_PROBABILITY
        return "it is present for only one class" if is_leak else None

    indices = present_indices[sample_indices(len(present_indices), _MAX_SAMPLED_ROWS)]
    row_matches, other_matches = [], []
    for index, other in zip(indices, np.random.default_rng(0).permutation(indices), strict=True):
        tokens = _join_tokens(texts[index])
        row_matches.append(_join_tokens(target_cells[index]) in tokens)
        if targets[other] != targets[index]:
            other_matches.append(_join_tokens(target_cells[other]) in tokens)
    has_row_target = np.mean(row_matches) >= _MIN_ROW_TARGET_FRACTION
    if has_row_target and sum(other_matches) < _MAX_OTHER_TARGET_FRACTION * len(other_matches):
        return "it contains the target's value"
    return None


def _join_tokens(text: str) -> str:
    """Return the tokens of `text` between spaces, so that a substring matches whole tokens."""
    return f" {' '.join(_TOKEN_PATTERN.findall(text.casefold()))} "
