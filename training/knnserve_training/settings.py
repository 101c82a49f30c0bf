"""Training settings other than the column options, with their parsing and validation."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from knnserve.errors import KnnserveError, format_option, format_value
from knnserve.inference.abstention import check_rate
from knnserve.schema.validation_policy import ValidationPolicy

SEARCH_MODES = ("quick", "thorough")
WEIGHT_FUNCTIONS = ("uniform", "distance", "softmax")
EMBEDDING_NAMES = (
    "standard",
    "unscaled",
    "weighted",
    "whitened",
    "discriminant",
    "learned",
    "blended",
    "neural",
)
#: The settings that apply only to a target with two classes.
BINARY_OPTIONS = ("positive", "threshold", "cost")
_MAX_SEED = 2**32 - 1

#: Called with the name of a stage, its completed step count and its total step count.
ProgressCallback = Callable[[str, int, int], None]


def ignore_progress(stage: str, completed_count: int, step_count: int) -> None:
    """Discard a progress report. This is the default `ProgressCallback`."""


@dataclass(frozen=True)
class TrainingSettings:
    """The validated options of a training run, which `knnserve.train` documents.

    `k`, `weights` and `space` each accept one value or a sequence. If one is empty, the search
    uses its default candidates.
    """

    search: str | None = None
    k: Sequence[int] = ()
    weights: Sequence[str] = ()
    space: Sequence[str] = ()
    #: The positive class of a binary classifier, and its decision threshold.
    positive: object = None
    threshold: float | None = None
    #: The costs of a false negative and a false positive, as an alternative to `threshold`.
    cost: tuple[float, float] | None = None
    range_margin: float | None = None
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    tolerate: ValidationPolicy = None
    #: The model's defaults for abstention and the outlier flag.
    max_error: float | None = None
    outlier_rate: float | None = None
    seed: int = 42
    #: Whether the test rows are added to the model after it is tested.
    all_rows: bool = True

    def __post_init__(self) -> None:
        for name in ("k", "weights", "space"):
            object.__setattr__(self, name, to_unique_tuple(getattr(self, name)))
        self._check_search_options()
        self._check_threshold_options()
        self._check_range_options()
        check_rate("max_error", self.max_error)
        check_rate("outlier_rate", self.outlier_rate)

    def _check_search_options(self) -> None:
        for name, choices in (
            ("search", SEARCH_MODES),
            ("weights", WEIGHT_FUNCTIONS),
            ("space", EMBEDDING_NAMES),
        ):
            for value in to_unique_tuple(getattr(self, name)):
                if value not in choices:
                    raise _make_option_error(name, f"one of {', '.join(choices)}", value)
        for k in self.k:
            if not (isinstance(k, Integral) and k >= 1):
                raise _make_option_error("k", "an integer of at least 1", k)
        if not (isinstance(self.seed, Integral) and 0 <= self.seed <= _MAX_SEED):
            raise _make_option_error("seed", f"an integer from 0 to {_MAX_SEED}", self.seed)

    def _check_threshold_options(self) -> None:
        threshold = self.threshold
        if threshold is not None and not (_is_finite_number(threshold) and 0 < threshold < 1):
            raise _make_option_error("threshold", "a number between 0 and 1", threshold)
        if self.cost is None:
            return
        if threshold is not None:
            raise KnnserveError(
                f"{format_option('cost')} sets the threshold, so it cannot be combined with "
                f"{format_option('threshold')}. Specify only one of them."
            )
        costs = tuple(self.cost) if isinstance(self.cost, Iterable) else ()
        is_valid = len(costs) == 2 and all(_is_finite_number(cost) and cost > 0 for cost in costs)
        # An extreme ratio of the costs rounds the threshold to 0 or 1.
        if not (is_valid and 0 < (self.fixed_threshold or 0) < 1):
            expected = "two numbers above 0: the costs of a false negative and a false positive"
            raise _make_option_error("cost", expected, self.cost)

    def _check_range_options(self) -> None:
        margin = self.range_margin
        if margin is not None and not (_is_finite_number(margin) and margin >= 0):
            raise _make_option_error("range_margin", "a non-negative number", margin)
        for name, bounds in self.ranges.items():
            is_finite_pair = len(bounds) == 2 and all(map(_is_finite_number, bounds))
            if not (is_finite_pair and bounds[0] <= bounds[1]):
                raise KnnserveError(
                    f"{format_option('ranges')} {format_value(name)}: expected two finite numbers, "
                    f"the lower first, found {format_value(':'.join(map(str, bounds)))}."
                )

    @property
    def fixed_threshold(self) -> float | None:
        """`threshold`, or the one that minimises the expected `cost`. None if neither is set."""
        if self.cost is None:
            return None if self.threshold is None else float(self.threshold)
        false_negative_cost, false_positive_cost = self.cost
        return float(false_positive_cost / (false_negative_cost + false_positive_cost))


def parse_cost(text: str) -> tuple[float, float]:
    """Parse MISS:FALSE_ALARM into the costs of a false negative and a false positive."""
    try:
        false_negative_cost, false_positive_cost = map(float, text.split(":"))
    except ValueError:
        raise _make_option_error("cost", "MISS:FALSE_ALARM, such as 5:1", text) from None
    return false_negative_cost, false_positive_cost


def parse_ranges(texts: Iterable[str]) -> dict[str, tuple[float, float]]:
    """Parse each NAME=LO:HI in `texts`. NAME may contain "=" or ":"."""
    ranges = {}
    for text in texts:
        name, _, bounds = text.rpartition("=")
        try:
            lower, upper = map(float, bounds.split(":"))
        except ValueError:
            name = ""
        if not name:
            raise _make_option_error("ranges", "NAME=LO:HI, such as alcohol=8:16", text)
        ranges[name] = (lower, upper)
    return ranges


def to_unique_tuple(value: Any) -> tuple[Any, ...]:
    """Convert None, a scalar or an iterable to a tuple of distinct values, preserving order."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(dict.fromkeys(value))
    return () if value is None else (value,)


def _is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _make_option_error(name: str, expected: str, actual: object) -> KnnserveError:
    return KnnserveError(
        f"{format_option(name)}: expected {expected}, found {format_value(actual)}."
    )
