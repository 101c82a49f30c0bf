"""Selecting one model's records from a stream of prediction logs that several models may share."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from knnserve.errors import format_value
from knnserve.io import Table
from knnserve.io.log_columns import create_model_name_error, find_log_column
from knnserve.model import Model
from knnserve_training.drift.samples import has_feature_majority, is_prediction_log


class RecordSelector:
    """Separates the model's own records from those of other models.

    A log of just one other model is usable too, as when a candidate is compared with the traffic of
    its predecessor. That is known only at the end of the stream, so such records are passed on
    until the model's own appear.
    """

    def __init__(self, model: Model) -> None:
        self._schema = model.schema
        self._serving_names = model.lineage.list_serving_names(model.card)
        self._has_matching_rows = False
        self._other_counts = Counter[str]()
        self._log_name = ""

    def split_records(self, table: Table) -> Iterator[tuple[bool, Table]]:
        """Yield the usable rows of `table`, each part with whether it is the model's own."""
        column = find_log_column(table, "model")
        if column is None or not is_prediction_log(table):
            self._has_matching_rows |= len(table) > 0
            yield True, table
            return
        names, codes = column.factorize_cells()
        is_matching = np.isin(names, self._serving_names)[codes]
        self._other_counts.update(names[code] for code in codes[~is_matching].tolist())
        self._log_name = self._log_name or table.name
        if is_matching.any():
            self._has_matching_rows = True
            yield True, table if is_matching.all() else table.take_rows(np.flatnonzero(is_matching))
        elif self._can_use_other_records() and has_feature_majority(self._schema, table):
            yield False, table

    def _can_use_other_records(self) -> bool:
        return not self._has_matching_rows and len(self._other_counts) == 1

    def choose_records(self) -> tuple[bool, list[str]]:
        """Return whether to use the model's own rows, and notes on the other records.

        Raises TableError if there are only records of several other models.
        """
        if not self._other_counts:
            return True, []
        if self._has_matching_rows:
            return True, [f"Records of other models were skipped: {self._other_counts.total():,}."]
        if not self._can_use_other_records():
            raise create_model_name_error(
                self._log_name, self._serving_names[0], [*self._other_counts]
            )
        return False, [f"The log is of another model, {format_value(*self._other_counts)}."]
