"""The Pipeline's date parser, which reproduces `DateFormat` with pandas and scikit-learn alone.

pandas infers the order of day and month separately for each value, so every ambiguous format is
first rewritten to ISO 8601 with regular expressions.
"""

from operator import itemgetter
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from sklearn.pipeline import FeatureUnion, Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer

from knnserve.io.date_parsing import (
    MISSING_DATE_TOKENS,
    TIMESTAMP_UNITS,
    ZONE_OFFSET_HOURS,
    DateFormat,
    TimestampUnit,
)
from knnserve.io.time_zones import TrainingZone
from knnserve.transforms.sklearn_steps import make_function_transformer
from knnserve.utils.text_normalization import MISSING_TOKENS

_TIME_OF_DAY = r"(\d[:.]\d\d(?:[:.]\d\d(?:[.,]\d+)?)?(?: ?[ap]\.?m\.?)?|t\d{4,6})"
_OFFSET = r"[+-]\d\d?(?::?\d\d)?"
_NUMERIC_DATE_TEMPLATE = r"^({})[-/.] ?({})[-/.] ?({})(?!\d)"
_DAY_OR_MONTH, _OVER_12 = r"\d\d?", r"1[3-9]|[23]\d"
_ORDINAL_DAY = r"\d\d?(?:st|nd|rd|th)?"
_NAMED_DAY = (
    rf"{_ORDINAL_DAY}[-./ ]*[a-z]{{3,}}\.?[-/, ]*|[a-z]{{3,}}\.?[-/ ]+{_ORDINAL_DAY}[-/, ]+"
)
#: Patterns and replacements for formats that pandas rejects or parses differently.
_REWRITES = [
    (r"^\s*\[?(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]? +)?|\]?\s*$", ""),
    ("[\xa0\u202f]", " "),
    (r"^(\d{4})年(\d+)月(\d+)日", r"\1-\2-\3"),
    (r"^(\d{4})(?:年|m)(\d+)月?$", r"\1-\2-01"),
    *((rf"^(\d{{4}})[- ]?q{quarter}$", rf"\1-{3 * quarter - 2:02}-01") for quarter in range(1, 5)),
    (r"^(\d{8,14})\.0$", r"\1"),
    (r"(?<=[t ])(\d\d?)\.(\d\d)\.(\d\d)(?!\d)", r"\1:\2:\3"),
    (r"(?<=\d[t ])(\d\d?)\.(\d\d)(?![\d.])", r"\1:\2"),
    (r"(?<=:\d\d:\d\d),(?=\d)", "."),
    (r"^(\d{8})_", r"\1T"),
    (r"^([^:]*\d)[_:](\d\d:\d\d:\d\d)", r"\1 \2"),
]
_ZONE_NAME = f"(?:{'|'.join(ZONE_OFFSET_HOURS)})"
_ANY_ZONE = f" ?(?:{_ZONE_NAME}|{_OFFSET})"
_ZONE_SUFFIX = rf"(?: ?{_ZONE_NAME})?(?: ?{_OFFSET})?(?= \d{{4}}$|$)"
_STRIP_OFFSET = [(_TIME_OF_DAY + _ZONE_SUFFIX, r"\1")]
#: pandas inverts the sign of "GMT+2", as POSIX does, and recognises few time zone abbreviations.
_NORMALIZE_OFFSET = [
    (rf" ?(?:utc|gmt) ?({_OFFSET})", r" \1"),
    *(
        (rf" ?(?<![a-z]){zone}\b", f" {offset_hours:+03}00")
        for zone, offset_hours in ZONE_OFFSET_HOURS.items()
        if offset_hours
    ),
]


def build_date_parser(date_format: DateFormat) -> Pipeline:
    """Return a Pipeline from a Series of dates in `date_format` to seconds, shape (rows, 1).

    The Series may contain strings, datetimes or numeric timestamps.
    """
    missing_tokens = sorted(MISSING_TOKENS | MISSING_DATE_TOKENS)
    steps = [
        make_function_transformer(pd.Series.astype, dtype="string"),
        make_function_transformer(pd.Series.fillna, value=""),
        make_function_transformer(pd.Series.astype, dtype=object),
        make_function_transformer(pd.Series.replace, to_replace=missing_tokens, value=""),
    ]
    rewrites = [(f"^{_build_timestamp_pattern(date_format.unit)}", "")] if date_format.unit else []
    rewrites += [*_REWRITES, *_build_year_rewrites(date_format), *_build_iso_rewrites(date_format)]
    if date_format.is_local_time and date_format.time_zone:
        parsing = _build_zone_conversion(date_format.time_zone)
    else:
        parsing = _build_parsing_steps(
            _STRIP_OFFSET if date_format.is_local_time else _NORMALIZE_OFFSET
        )
    text_parser = make_pipeline(*(_build_rewrite_step(*pair) for pair in rewrites), *parsing)
    if not date_format.unit:
        return make_pipeline(*steps, *(step for _, step in text_parser.steps))
    _, _, seconds_per_unit, origin = TIMESTAMP_UNITS[date_format.unit]
    timestamp_parser = make_pipeline(
        _build_rewrite_step(f"^(?!{_build_timestamp_pattern(date_format.unit)}).*", ""),
        make_function_transformer(pd.to_numeric),
        make_function_transformer(pd.Series.sub, other=float(origin)),
        make_function_transformer(pd.Series.mul, other=seconds_per_unit),
        make_function_transformer(pd.Series.round, decimals=3),
        *_build_column_steps(),
    )
    # Each value is parsed by one branch and is NaN in the other, which `fmax` ignores.
    coalesce = make_function_transformer(np.fmax.reduce, axis=1, keepdims=True)
    return make_pipeline(
        *steps, FeatureUnion([("texts", text_parser), ("serials", timestamp_parser)]), coalesce
    )


def _build_timestamp_pattern(unit: TimestampUnit) -> str:
    """Return a regular expression for numeric timestamps with the digit count of `unit`."""
    min_digit_count, max_digit_count = (len(f"{bound:.0f}") for bound in TIMESTAMP_UNITS[unit][:2])
    return rf"\d{{{min_digit_count},{max_digit_count}}}(\.\d+)?$"


def _build_iso_rewrites(date_format: DateFormat) -> list[tuple[str, str]]:
    """Return rewrites of numeric dates to ISO 8601.

    An invalid or ambiguous date is rewritten to an error message, which pandas quotes when it fails
    to parse it.
    """
    if date_format.order == "ymd":
        return []
    day_first, month_first = r"\3-\2-\1", r"\3-\1-\2"
    numeric_date = _NUMERIC_DATE_TEMPLATE.format(_DAY_OR_MONTH, _DAY_OR_MONTH, r"\d{4}")
    if date_format.order:
        # pandas would swap a month over 12 with the day.
        day, month = (
            (_DAY_OR_MONTH, _OVER_12) if date_format.order == "dmy" else (_OVER_12, _DAY_OR_MONTH)
        )
        swap_error = (
            _NUMERIC_DATE_TEMPLATE.format(day, month, r"\d{4}"),
            r"day and month swapped in \g<0>",
        )
        return [
            swap_error,
            (numeric_date, day_first if date_format.order == "dmy" else month_first),
        ]
    return [
        (_NUMERIC_DATE_TEMPLATE.format(_OVER_12, _DAY_OR_MONTH, r"\d{4}"), day_first),
        (_NUMERIC_DATE_TEMPLATE.format(_DAY_OR_MONTH, rf"{_OVER_12}|\1", r"\d{4}"), month_first),
        (numeric_date, r"ambiguous day-month order in \g<0>"),
    ]


def _build_year_rewrites(date_format: DateFormat) -> list[tuple[str, str]]:
    """Return rewrites to four-digit years, since pandas would choose the century by the clock."""
    numeric_context = ("", rf"[-/.]{_DAY_OR_MONTH}[-/.]")
    if date_format.order != "ymd":
        numeric_context = (rf"{_DAY_OR_MONTH}[-/.]{_DAY_OR_MONTH}[-/.]", r"(?!\d)")
    contexts = [numeric_context, (r"[a-z]+\.?-", "$"), (_NAMED_DAY, r"(?!\d|.* \d{4}$)")]
    century, pivot = divmod(date_format.pivot_year, 100)
    years_from_pivot = "|".join(f"{year:02}" for year in range(pivot, 100))
    return [
        (rf"^({prefix})({years})(?={suffix})", rf"\g<1>{digits}\2")
        for prefix, suffix in contexts
        for years, digits in ((years_from_pivot, century), (r"\d\d", century + 1))
    ]


def _build_parsing_steps(
    rewrites: list[tuple[str, str]], zone_name: str | None = None
) -> list[FunctionTransformer]:
    """Return steps from strings to seconds in UTC, or in the local time of `zone_name`."""
    steps = [_build_rewrite_step(*pair) for pair in rewrites]
    steps += [
        make_function_transformer(pd.to_datetime, format="mixed", utc=True),
        make_function_transformer(pd.DatetimeIndex),
    ]
    if zone_name:
        steps.append(make_function_transformer(pd.DatetimeIndex.tz_convert, tz=ZoneInfo(zone_name)))
    return [
        *steps,
        make_function_transformer(pd.DatetimeIndex.tz_localize, tz=None),
        make_function_transformer(pd.Series),
        make_function_transformer(pd.Series.sub, other=pd.Timestamp(0, unit="s")),
        make_function_transformer(pd.Series.truediv, other=pd.Timedelta(1, "s")),
        *_build_column_steps(),
    ]


def _build_zone_conversion(time_zone: TrainingZone) -> list[Any]:
    """Return steps from strings to local seconds, by the rules of `TrainingZone.convert_times`."""
    zone_columns = {f"zone_{index}": name for index, name in enumerate(time_zone.zone_names)}
    branches = {
        "local": _build_parsing_steps(_STRIP_OFFSET),
        "instant": _build_parsing_steps(_NORMALIZE_OFFSET),
        "has_offset": [
            _build_rewrite_step(rf"^(?!.*{_TIME_OF_DAY}(?={_ANY_ZONE}){_ZONE_SUFFIX}).*", "0"),
            _build_rewrite_step("^..+", "1"),
            *_build_column_steps(),
        ],
        **{
            key: _build_parsing_steps(_NORMALIZE_OFFSET, name) for key, name in zone_columns.items()
        },
    }
    # Subtraction of fractional seconds rounds, so times are compared with a tolerance.
    is_training_offset = " | ".join(
        f"(abs(local - instant - {offset}) < 0.5)" for offset in time_zone.utc_offsets
    )
    is_accepted, is_converted = is_training_offset or "(local != local)", "(has_offset < 0)"
    if zone_columns:
        is_candidate = " | ".join(f"(abs(local - {key}) < 0.5)" for key in zone_columns)
        is_accepted = f"({is_accepted} | (abs(local - instant) > 0.5)) & ({is_candidate})"
        is_converted = " & ".join(
            ["(has_offset > 0)", *(f"(zone_0 == {key})" for key in zone_columns)]
        )
    is_valid = f"(has_offset == 0) | ({is_converted}) | ({is_accepted})"
    result = f"zone_0 * ({is_converted}) + local * ~({is_converted})" if zone_columns else "local"
    return [
        FeatureUnion([(key, make_pipeline(*steps)) for key, steps in branches.items()]),
        make_function_transformer(pd.DataFrame, columns=list(branches)),
        make_function_transformer(
            pd.DataFrame.eval, expr=f"result = {result}\nvalid = {is_valid}", engine="python"
        ),
        make_function_transformer(pd.DataFrame.astype, dtype={"result": object}),
        # The conversion to float raises a ValueError that quotes this message.
        make_function_transformer(
            pd.DataFrame.where,
            cond=itemgetter("valid"),
            other=time_zone.describe_ambiguity("a timestamp"),
            axis=0,
        ),
        make_function_transformer(pd.DataFrame.get, key="result"),
        *_build_column_steps(),
    ]


def _build_rewrite_step(pattern: str, replacement: str) -> FunctionTransformer:
    """Return a step that applies a case-insensitive regular expression substitution to a Series."""
    return make_function_transformer(
        pd.Series.replace, to_replace=f"(?i){pattern}", value=replacement, regex=True
    )


def _build_column_steps() -> list[FunctionTransformer]:
    """Return steps that convert a Series to a float64 array of shape (rows, 1)."""
    return [
        make_function_transformer(np.asarray, dtype=np.float64),
        make_function_transformer(np.expand_dims, axis=1),
    ]
