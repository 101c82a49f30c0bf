"""The options that add neighbours and explanations to the output of bulk scoring."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from knnserve.errors import KnnserveError, format_option, format_value
from knnserve.filtering.filters import NeighborFilter, parse_filter
from knnserve.inference.predictor import Predictor

MAX_NEIGHBORS = 256


@dataclass(frozen=True, kw_only=True)
class ExplanationOptions:
    """The optional output columns. The fields are picklable, so they can be sent to a worker."""

    neighbor_count: int = 0
    same: Sequence[str] | str = ()
    where: Sequence[str] | str = ()
    explain: bool = False

    def validate_and_parse_filter(self, model: Predictor) -> NeighborFilter:
        """Return the parsed filter. Raise KnnserveError if an option is invalid for `model`."""
        max_count = min(MAX_NEIGHBORS, model.row_count)
        if (
            not isinstance(self.neighbor_count, Integral)
            or not 0 <= self.neighbor_count <= max_count
        ):
            raise KnnserveError(
                f"{format_option('neighbors')}: expected an integer from 0 to {max_count}, "
                f"found {format_value(self.neighbor_count)}."
            )
        return parse_filter(model.filter_columns, self.same, self.where)
