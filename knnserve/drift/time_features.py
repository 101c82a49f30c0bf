"""Recognition of the features that move with time by nature, and so cannot drift."""

import re

from knnserve.inference.metadata_columns import select_columns_by_role
from knnserve.inference.state import ModelState
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.datetime import DatetimeFeature
from knnserve.schema.feature import Feature
from knnserve.schema.numeric import NumericFeature

#: The most values that each calendar component can have.
_PERIODS = {
    **dict.fromkeys(["quarter", "qtr", "season", "seasons"], 4),
    **dict.fromkeys(["weekday", "dayofweek", "dow", "wday"], 7),
    **dict.fromkeys(["month", "mnth", "mo"], 12),
    **dict.fromkeys(["hour", "hr"], 24),
    **dict.fromkeys(["day", "dayofmonth"], 31),
    **dict.fromkeys(["week", "weekofyear"], 53),
    **dict.fromkeys(["dayofyear", "doy", "yday"], 366),
}
#: A name with one of these is a quantity in a period, such as "visits_per_month".
_QUANTITY_TOKENS = frozenset({"per", "last", "past", "prev", "since", "count", "total", "birth"})


def find_time_features(state: ModelState) -> frozenset[str]:
    """Return the names of the dates, of the time column, and of the calendar components."""
    names = {column.spec.name for column in select_columns_by_role(state.metadata_columns, "time")}
    return frozenset(
        feature.name
        for feature in state.definition.features
        if feature.name in names
        or isinstance(feature, DatetimeFeature)
        or _is_calendar_component(feature)
    )


def _is_calendar_component(feature: Feature) -> bool:
    """Return whether both the name and the values of `feature` fit a component such as a month."""
    tokens = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", feature.name).lower())
    # The component ends a name such as "order_day_of_week", or precedes a participle: "Mo_Sold".
    if len(tokens) > 1 and tokens[-1].endswith(("ed", "sold")):
        tokens.pop()
    period = _PERIODS.get("".join(tokens[-3:])) or _PERIODS.get("".join(tokens[-1:]))
    if not period or not _QUANTITY_TOKENS.isdisjoint(tokens):
        return False
    if isinstance(feature, CategoricalFeature):
        return 2 < feature.category_count <= period
    if not isinstance(feature, NumericFeature):
        return False
    low, high = feature.observed
    has_valid_precision = tokens[-1] == "hour" or not (low % 1 or high % 1)
    return has_valid_precision and low >= 0 and 2 < high <= period
