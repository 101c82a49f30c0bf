"""Scores by subgroup: the evaluated rows that have the same value in one column."""

from typing import cast

import numpy as np

from knnserve.card import Coverage, Scores
from knnserve.errors import TooLargeError, format_option, format_value
from knnserve.inference.predictor import Predictor
from knnserve.io import Column
from knnserve.utils.arrays import IntArray
from knnserve_training.columns.group_detection import split_dominant_groups
from knnserve_training.evaluation.model_evaluation import RowOutcomes, score_outcomes

MAX_SUBGROUP_COUNT = 100


class SubgroupScores(Scores):
    """The metrics of the rows that have one value."""

    #: The cell's text, or None for an empty cell.
    value: str | None
    rows: int
    intervals: dict[str, list[float]]
    coverage: Coverage
    outliers: float


def evaluate_subgroups(
    model: Predictor, column: Column, outcomes: RowOutcomes, group_ids: IntArray
) -> list[SubgroupScores]:
    """Return the metrics for each distinct cell of `column`, largest subgroup first.

    `column` and `group_ids` have an entry for each row of `outcomes`.
    """
    names, codes = column.factorize_cells()
    if len(names) > MAX_SUBGROUP_COUNT:
        raise TooLargeError(
            f"{format_option('by')}: expected at most {MAX_SUBGROUP_COUNT} distinct values in "
            f"{format_value(column.name)}, found {len(names):,}. Bin the column first."
        )
    subgroups = []
    for code, name in enumerate(names):
        indices = np.flatnonzero(codes == code)
        # A subgroup may be a single group, whose bootstrap interval would have no width.
        subgroup_ids, _ = split_dominant_groups(group_ids[indices])
        scores = score_outcomes(model, outcomes.take_rows(indices), subgroup_ids)
        # An undefined metric, such as the AUC of a single class, is left out.
        defined_scores = {key: value for key, value in scores.items() if value is not None}
        subgroup = {"value": name or None, "rows": len(indices), **defined_scores}
        subgroups.append(cast(SubgroupScores, subgroup))
    return sorted(subgroups, key=lambda subgroup: -subgroup["rows"])
