"""Conversion of the arguments that the functions of the Python API have in common."""

from collections.abc import Sequence

from knnserve.errors import KnnserveError, format_value
from knnserve.io import Frame, ReadOptions, Table
from knnserve.io.dataframe_header import read_frame
from knnserve.model import Model
from knnserve.validation.column_alignment import build_read_options
from knnserve_training.evaluation.quality_gate import QualityGate
from knnserve_training.settings import to_unique_tuple
from knnserve_training.trainer import Trained
from knnserve_training.updates.late_labels import build_label_read_options, join_labels

#: One or more sentinel values, such as "ND" or -999.
SentinelValues = str | float | Sequence[str | float] | None


def unwrap_model(model: Model | Trained) -> Model:
    """Return `model` as a `Model`. Raise KnnserveError if it has any other type."""
    if not isinstance(model, Model | Trained):
        raise KnnserveError(
            f"expected a model (Model or Trained), found {format_value(model)}. "
            "Load one with knnserve.load."
        )
    return model.model if isinstance(model, Trained) else model


def make_quality_gate(
    require: str | Sequence[str] | None, champion: Model | Trained | None
) -> QualityGate:
    """Return the quality gate for the `require` and `must_beat` (`champion`) arguments."""
    return QualityGate.from_options(
        to_unique_tuple(require), None if champion is None else unwrap_model(champion)
    )


def make_read_options(
    header_rows: int | None,
    gap: SentinelValues,
    not_gap: SentinelValues,
    below_limit: str | Sequence[str] | None = None,
    *,
    as_is: bool = False,
) -> ReadOptions:
    """Return the reader options, with each scalar or sequence converted to a tuple."""
    return ReadOptions(
        as_is=as_is,
        header_rows=header_rows,
        gap=to_unique_tuple(gap),
        not_gap=to_unique_tuple(not_gap),
        below_limit=to_unique_tuple(below_limit),
    )


def read_frame_for_model(
    model: Model, frame: Frame, options: ReadOptions, labels: Frame | None = None
) -> Table:
    """Convert `frame` to a table for `model`, and join `labels` to it unless that is None."""
    table = read_frame(frame, "table", build_read_options(model.schema, options))
    if labels is None:
        return table
    return join_labels(model, table, read_frame(labels, "labels", build_label_read_options(model)))
