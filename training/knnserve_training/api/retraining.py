"""`knnserve.retrain`: training a model again from its own rows and options."""

import os
from collections.abc import Sequence
from contextlib import nullcontext

from knnserve.io import Frame
from knnserve.model import Model
from knnserve_training.api.arguments import (
    SentinelValues,
    make_quality_gate,
    make_read_options,
    read_frame_for_model,
    unwrap_model,
)
from knnserve_training.evaluation.quality_gate import enforce_quality_gate
from knnserve_training.progress_display import report_progress
from knnserve_training.retraining.procedure import retrain_model
from knnserve_training.settings import ignore_progress
from knnserve_training.trainer import Trained


def retrain(
    model: Model | Trained,
    frame: Frame | None = None,
    *,
    row_store: str | os.PathLike[str] | None = None,
    replace: bool = False,
    force: bool = False,
    header_rows: int | None = None,
    gap: SentinelValues = None,
    not_gap: SentinelValues = None,
    require: str | Sequence[str] | None = None,
    must_beat: Model | Trained | None = None,
    progress: bool = False,
) -> Trained:
    """Select, fit and test a model again, on its own rows and with its recorded options.

    Rows keep their IDs and row numbers. With no new rows, the result has the same version.

    Parameters
    ----------
    model : Model or Trained
        The model to retrain. It is not modified.
    frame : DataFrame, optional
        Further rows with the model's features and target column.
    row_store : str or path-like, optional
        A row store whose changes are applied: a SQLite file, or a PostgreSQL URL.
    replace : bool, default=False
        A row of `frame` with the ID of an existing row replaces it, as in `add`.
    force : bool, default=False
        Skip the checks of `frame` for probable mistakes, such as a wrong unit.
    header_rows : int, optional
        The number of header rows, if the header continues in the first rows of `frame`.
    gap : str, float or a sequence of them, optional
        Values that mean a missing value in numeric columns, such as "ND" or -999.
    not_gap : str, float or a sequence of them, optional
        Numbers that look like missing-value sentinels but are real values.
    require : str or sequence of str, optional
        Quality gate: bounds on the test metrics, such as "auc>=0.8".
    must_beat : Model or Trained, optional
        Quality gate: a model to outperform on the rows that neither model contains.
    progress : bool, default=False
        Show progress on standard error: bars on a terminal, and otherwise one line per stage.

    Returns
    -------
    Trained
        The new model, as `train` returns it.

    Raises
    ------
    ModelFileError
        If `model` does not record its options, as in a file of format 1 or 2.
    GateError
        If the new model fails `require` or `must_beat`.
    KnnserveError
        If `row_store` cannot be read, or a row of `frame` is invalid or a probable mistake.

    Examples
    --------
    >>> import knnserve
    >>> from sklearn.datasets import load_iris
    >>> frame = load_iris(as_frame=True).frame
    >>> trained = knnserve.train(frame[::2], "target", search="quick")
    >>> knnserve.retrain(trained).card["version"] == trained.card["version"]
    True
    >>> knnserve.retrain(trained, frame[1::2]).card["rows"]["total"]
    150
    """
    parent, read_options = unwrap_model(model), make_read_options(header_rows, gap, not_gap)
    table = None if frame is None else read_frame_for_model(parent, frame, read_options)
    gate = make_quality_gate(require, must_beat)
    with report_progress() if progress else nullcontext(ignore_progress) as callback:
        trained = retrain_model(
            parent,
            table,
            row_store,
            gate=gate,
            replace_by_id=replace,
            force=force,
            progress=callback,
        )
    enforce_quality_gate(trained.gate_results)
    if frame is None and row_store is None:
        trained.model.lineage.restrictions = parent.lineage.restrictions
    return trained
