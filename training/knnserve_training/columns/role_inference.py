"""The heuristic rules that infer a column's role from its profile. `as_is` disables them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from knnserve.schema.categorical import MAX_CATEGORIES
from knnserve_training.columns.column_profile import ColumnProfile
from knnserve_training.columns.group_detection import MIN_DETECTED_GROUPS
from knnserve_training.columns.name_heuristics import (
    COMMENT_TOKENS,
    INDEX_TOKENS,
    QUANTITY_TOKENS,
    is_entity_name,
    is_id_name,
    is_recording_name,
)
from knnserve_training.columns.text_heuristics import can_be_text_feature

#: Programs and web pages are excluded: "chrome.exe" and "index.html" recur in new data.
_DATA_FILE_PATTERN = re.compile(
    r".+\.(txt|[ct]sv|dat|json|xlsx?|parquet|mat|np[yz]|h5|edf|fcs|mzml|fastq|wav|mp[34]|flac"
    r"|ogg|avi|mov|png|jpe?g|tiff?|bmp|dcm|nii)(\.gz)?",
    re.IGNORECASE,
)
#: Up to this many distinct values are an enumeration, which requests are validated against.
_MAX_ENUM_SIZE = 50


@dataclass(frozen=True)
class RoleRule:
    """A rule that assigns `role` to each column whose profile satisfies `predicate`."""

    #: An "id" column is also ignored as a feature, but may become the ID or group column.
    role: Literal["ignored", "id", "date", "category"]
    #: The text that the model card shows for an ignored column.
    reason: str
    predicate: Callable[[ColumnProfile], bool]
    #: Whether a matching column may still be a text feature.
    allows_text: bool = False


def _is_constant(profile: ColumnProfile) -> bool:
    """Return whether the column has one value, and is not a checkbox.

    In a checkbox column, the value and the missing value each occur in at least three rows.
    """
    missing_count = len(profile.numeric_values) - profile.non_missing_count
    return profile.has_single_value and min(profile.non_missing_count, missing_count) < 3


def _is_row_counter(profile: ColumnProfile) -> bool:
    """Return whether integers cover their range with fewer duplicates than a random sample."""
    if (
        profile.non_numeric_count
        or not profile.is_integral
        or profile.non_missing_count < 5
        or profile.finite_values.min() < 0
    ):
        return False
    tokens, row_count = profile.name_tokens, profile.non_missing_count
    min_value, max_value = profile.distinct_numbers[0], profile.distinct_numbers[-1]
    span = max_value - min_value + 1
    duplicate_count = row_count - len(profile.distinct_numbers)
    # R names the column "X" when it reads the row names of a CSV file that it wrote.
    is_r_index = profile.name == "X" and span == row_count
    has_index_name = is_r_index or (bool(tokens) and INDEX_TOKENS.issuperset(tokens))
    is_unique_index = has_index_name and not duplicate_count
    if profile.is_first_column and (tokens == ["unnamed"] or is_unique_index):
        return True
    is_year_range = min_value >= 1800 and max_value <= 2100
    if is_year_range or not QUANTITY_TOKENS.isdisjoint(tokens):
        return False
    if span == row_count and not duplicate_count and min_value == 1:
        # Ranks are also a permutation of 1 to n. No other rule depends on the order of the rows.
        is_sequential = bool(np.mean(np.abs(np.diff(profile.finite_values)) == 1) > 0.9)
        return profile.is_first_column or has_index_name or is_sequential
    if min_value > 1 and max_value < 100:
        return False  # A frequency table has one row for each value of a measurement.
    # This is the birthday-problem estimate for integers that are drawn uniformly from the range.
    expected_duplicate_count = row_count * row_count / (2 * span)
    is_dense = expected_duplicate_count >= 10 or (span == row_count and min_value == 0)
    max_duplicate_count = min(row_count / 100, expected_duplicate_count / 20)
    return bool(is_dense and duplicate_count <= max_duplicate_count)


def _has_id_name(profile: ColumnProfile) -> bool:
    """Return whether a text or integer column is named like an ID."""
    # A column "ID" of non-integer numbers is an inner diameter.
    if not (profile.is_text or profile.is_integral) or profile.distinct_count <= 2:
        return False
    # Without digits, "subject" may be a school subject, and "order" a taxonomic rank.
    if profile.name_tokens in (["subject"], ["order"]) and profile.is_text:
        return all(any(map(str.isdigit, value)) for value in profile.value_counts)
    return is_id_name(profile.name_tokens) or is_entity_name(profile.name_tokens)


def _is_named_id(profile: ColumnProfile) -> bool:
    """Return whether the column is named like an ID and has too many values to be categorical."""
    name_threshold = 10 if is_entity_name(profile.name_tokens) else 30
    min_distinct_count = min(name_threshold, max(5, len(profile.numeric_values) / 4))
    return _has_id_name(profile) and profile.distinct_count >= min_distinct_count


def _is_source_file(profile: ColumnProfile) -> bool:
    """Return whether the column identifies the file or recording that each row came from."""
    if profile.is_text and all(map(_DATA_FILE_PATTERN.fullmatch, profile.value_counts)):
        return profile.distinct_count >= MIN_DETECTED_GROUPS
    if not is_recording_name(profile.name_tokens) or not (profile.is_text or profile.is_integral):
        return False
    # "file" or "recording" alone can also name a category, such as a chess file.
    is_ambiguous = profile.name_tokens in (["file"], ["recording"])
    return profile.distinct_count >= (10 if is_ambiguous else MIN_DETECTED_GROUPS)


def _is_serial_number(profile: ColumnProfile) -> bool:
    """Return whether an unnamed first column has long integers, rarely rounded or repeated."""
    if (
        profile.name_tokens
        or not profile.is_first_column
        or profile.non_numeric_count
        or not profile.is_integral
    ):
        return False
    return bool(
        profile.distinct_count >= max(20, 0.9 * profile.non_missing_count)
        and np.median(profile.finite_values) >= 1e5
        and np.mean(profile.finite_values % 10 == 0) < 0.5
    )


def _is_free_text(profile: ColumnProfile) -> bool:
    """Return whether the column has sentences or comments of which many occur only once."""
    if not profile.is_text:
        return False
    singletons = [value for value, count in profile.value_counts.items() if count == 1]
    has_sentences = sum(value.count(" ") + 1 for value in singletons) >= 5 * len(singletons)
    has_comment_name = not COMMENT_TOKENS.isdisjoint(profile.name_tokens)
    min_singleton_count = max(3, profile.non_missing_count / 20)
    return len(singletons) >= min_singleton_count and (has_sentences or has_comment_name)


def _has_mostly_unique_strings(profile: ColumnProfile) -> bool:
    """Return whether a text or code column has too high a cardinality to be a useful feature."""
    if not (profile.has_numeric_codes or (profile.is_text and not profile.has_unit_values)):
        return False
    is_unique = profile.distinct_count == profile.non_missing_count >= 5
    return is_unique or profile.distinct_count > max(20, profile.non_missing_count / 2)


def _has_too_many_codes(profile: ColumnProfile) -> bool:
    return profile.has_numeric_codes and profile.distinct_count > MAX_CATEGORIES


#: The first matching rule applies. A column that matches none is a numeric or categorical feature.
ROLE_RULES = (
    RoleRule("ignored", "constant", _is_constant),
    RoleRule("category", "a checkbox", lambda profile: profile.has_single_value),
    RoleRule("date", "a date", lambda profile: profile.date_format is not None),
    RoleRule("id", "an ID, by its name and cardinality", _is_named_id, allows_text=True),
    RoleRule("id", "an ID: the name of a file or recording", _is_source_file),
    RoleRule("id", "a row counter, which can leak the target", _is_row_counter),
    RoleRule("id", "an ID: long integers that rarely repeat", _is_serial_number),
    RoleRule("ignored", "free text", _is_free_text, allows_text=True),
    RoleRule(
        "id",
        "an ID or name: its values rarely repeat",
        _has_mostly_unique_strings,
        allows_text=True,
    ),
    RoleRule("ignored", "too many distinct codes", _has_too_many_codes),
    RoleRule("category", "numeric codes", lambda profile: profile.has_numeric_codes),
    RoleRule("category", "a low-cardinality ID", _has_id_name),
)


def find_matching_rule(profile: ColumnProfile) -> RoleRule | None:
    """Return the first of `ROLE_RULES` that matches `profile`, or None."""
    return next((rule for rule in ROLE_RULES if rule.predicate(profile)), None)


def is_text_candidate(profile: ColumnProfile) -> bool:
    """Return whether the column has free text or titles, which could be a text feature."""
    # A column named "customer" or "ticket" is an ID unless it has sentences.
    has_titles = _has_mostly_unique_strings(profile) and not is_entity_name(profile.name_tokens)
    if not ((has_titles or _is_free_text(profile)) and can_be_text_feature(profile)):
        return False
    rule = find_matching_rule(profile)
    return rule is not None and rule.allows_text


def has_phrase_categories(profile: ColumnProfile) -> bool:
    """Return whether a categorical column has many values of several words, such as job titles."""
    return profile.distinct_count > _MAX_ENUM_SIZE and can_be_text_feature(profile)
