"""Sentinels: non-numeric cells with a numeric meaning, such as `<0.01`, `<LOD`, `ND` or `3:21`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import isfinite, nan
from typing import Literal

from knnserve.io.float32 import find_float32_twin
from knnserve.io.number_parsing import UNPARSABLE, NumberFormat
from knnserve.utils.text_normalization import normalize_category, normalize_text

#: "gap" is a missing value, as in the option of that name.
SentinelType = Literal["gap", "below_limit", "less_than", "more_than", "duration"]

_BOUND_PATTERN = re.compile(r"(?:([<≤＜])|[>≥＞])=? ?(.+)")
_BELOW_LIMIT_PATTERN = re.compile(r"[<≤＜] ?(l?lo[dqr]|m?[dqr]l|pql|l[dq])|b(dl|lq|ql|lo[dq])")
_DURATION_PATTERN = re.compile(r"(?:(\d{1,6}):(?=[0-5]\d:))?(\d{1,6}):([0-5]\d(?:[.,]\d{1,9})?)")
#: Every built-in sentinel contains one of these characters.
SENTINEL_CHARACTERS = ("<", ">", "≤", "≥", "＜", "＞", ":", "B", "b")


@dataclass(frozen=True)
class Sentinels:
    """The meaning of sentinels in numeric columns. A model stores those of its training table."""

    missing_tokens: tuple[str, ...] = ()
    below_limit_tokens: tuple[str, ...] = ()
    #: The value that training imputed for a token such as `<LOD`, by column name.
    below_limit_values: dict[str, float] = field(default_factory=dict, hash=False)
    #: The columns that contained durations in training.
    duration_columns: tuple[str, ...] = ()
    #: Numbers that resemble missing-value codes, such as -999, but that the user declared real.
    non_missing_tokens: tuple[str, ...] = ()
    #: The distinct cells of each row of a multi-row header, to recognise it in later tables.
    header_cells: tuple[tuple[str, ...], ...] = ()

    def record_header(self, header: Sequence[Sequence[str]]) -> "Sentinels":
        """Return a copy that records the rows of `header`, if there are several."""
        cells = tuple(tuple(sorted(set(map(normalize_text, row)) - {""})) for row in header)
        return replace(self, header_cells=cells) if len(header) > 1 else self

    @cached_property
    def missing_numbers(self) -> tuple[float, ...]:
        """The values of the numeric entries in `missing_tokens`."""
        return parse_numeric_tokens(self.missing_tokens)

    @property
    def has_declared_tokens(self) -> bool:
        """Whether the user declared any tokens. Unlike built-in sentinels, they may be numeric."""
        return bool(self.missing_tokens or self.below_limit_tokens)

    def __or__(self, overrides: "Sentinels") -> "Sentinels":
        """Return a copy with the declared tokens of `overrides` added, which take precedence."""
        if not overrides.has_declared_tokens and not overrides.non_missing_tokens:
            return self
        redefined_tokens = (*overrides.below_limit_tokens, *overrides.non_missing_tokens)
        missing_tokens = [token for token in self.missing_tokens if token not in redefined_tokens]
        return replace(
            self,
            missing_tokens=(*missing_tokens, *overrides.missing_tokens),
            below_limit_tokens=(*self.below_limit_tokens, *overrides.below_limit_tokens),
            non_missing_tokens=(*self.non_missing_tokens, *overrides.non_missing_tokens),
        )

    def parse_cell(
        self, cell: str, number_format: NumberFormat
    ) -> tuple[SentinelType | None, float]:
        """Return the sentinel type of `cell`, or None, and its numeric value.

        The value is `UNPARSABLE` for "below_limit", since it depends on the rest of the column.
        """
        text = normalize_text(cell)
        key = normalize_category(text)
        # Numbers are compared by value, so that "-200" also matches "-200.0" and "-200,00".
        number = number_format.parse_cell(text)
        if key in map(normalize_category, self.missing_tokens) or number in self.missing_numbers:
            return "gap", nan
        if (
            key in map(normalize_category, self.below_limit_tokens)
            or number in parse_numeric_tokens(self.below_limit_tokens)
            or _BELOW_LIMIT_PATTERN.fullmatch(key)
        ):
            return "below_limit", UNPARSABLE
        if bound := _BOUND_PATTERN.fullmatch(text):
            limit = number_format.parse_cell(bound[2])
            if isfinite(limit):
                return (
                    ("less_than", impute_below_limit(limit)) if bound[1] else ("more_than", limit)
                )
        if duration := _DURATION_PATTERN.fullmatch(text):
            hours, minutes, seconds = (float(g.replace(",", ".")) for g in duration.groups("0"))
            return "duration", 3600 * hours + 60 * minutes + seconds
        return None, UNPARSABLE


NO_SENTINELS = Sentinels()


def parse_numeric_tokens(tokens: Iterable[str]) -> tuple[float, ...]:
    """Return the values of the `tokens` that are numbers, with either decimal separator.

    They are followed by their values in float32, where those differ.
    """
    candidates = ([NumberFormat(decimal).parse_cell(token) for decimal in ".,"] for token in tokens)
    numbers = [value for values in candidates for value in [*filter(isfinite, values)][:1]]
    return (*numbers, *filter(None, map(find_float32_twin, numbers)))


def impute_below_limit(limit: float) -> float:
    """Return the substitute for a value below `limit`: half of it, by laboratory convention.

    A negative `limit` is returned unchanged, since half of it would exceed it.
    """
    return min(limit, limit / 2)
