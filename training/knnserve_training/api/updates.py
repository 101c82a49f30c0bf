"""`knnserve.add` and `knnserve.remove`: updates to a model's reference rows."""

from collections.abc import Iterable, Sequence

from knnserve.io import Frame, collect_input
from knnserve.model import Model
from knnserve.schema.category_encoder import Scalar
from knnserve_training.api.arguments import (
    SentinelValues,
    make_quality_gate,
    make_read_options,
    read_frame_for_model,
    unwrap_model,
)
from knnserve_training.evaluation.quality_gate import enforce_quality_gate
from knnserve_training.settings import to_unique_tuple
from knnserve_training.trainer import Trained
from knnserve_training.updates.model_version import Updated
from knnserve_training.updates.row_addition import add_rows, read_and_evaluate_rows
from knnserve_training.updates.row_removal import remove_rows
from knnserve_training.updates.row_replacement import complete_table


def add(
    model: Model | Trained,
    frame: Frame,
    *,
    labels: Frame | None = None,
    replace: bool = False,
    force: bool = False,
    header_rows: int | None = None,
    gap: SentinelValues = None,
    not_gap: SentinelValues = None,
    require: str | Sequence[str] | None = None,
    must_beat: Model | Trained | None = None,
) -> Updated:
    """Return a new version of a model with additional labelled rows, without retraining it.

    Parameters
    ----------
    model : Model or Trained
        The model to update. It is not modified.
    frame : DataFrame
        Rows with the model's features and target column.
    labels : DataFrame, optional
        The target for the rows of `frame`, keyed by the model's ID column, or by the `request_id`
        and `index` of a prediction log. Rows without a label are skipped.
    replace : bool, default=False
        A row with the ID of a reference row replaces it, and takes its values for any column that
        `frame` lacks.
    force : bool, default=False
        Skip the checks for probable mistakes, such as a wrong unit or a misspelled label.
    header_rows : int, optional
        The number of header rows, if the header continues in the first rows of `frame`.
    gap : str, float or a sequence of them, optional
        Values that mean a missing value in numeric columns, such as "ND" or -999.
    not_gap : str, float or a sequence of them, optional
        Numbers that look like missing-value sentinels but are real values.
    require : str or sequence of str, optional
        Quality gate: bounds on the metrics of `model` on the new rows, such as "auc>=0.8".
    must_beat : Model or Trained, optional
        Quality gate: a model to outperform on the rows that neither model contains.

    Returns
    -------
    Updated
        The new version, with the evaluation of `model` on the new rows.

    Raises
    ------
    GateError
        If `model` fails `require` or `must_beat`, or the new labels appear to be wrong.
    KnnserveError
        If a row is invalid, repeats an ID, or is a probable mistake.

    Examples
    --------
    >>> import knnserve
    >>> from sklearn.datasets import load_iris
    >>> frame = load_iris(as_frame=True).frame
    >>> trained = knnserve.train(frame[::2], "target", search="quick")
    >>> updated = knnserve.add(trained, frame[1::2])
    >>> trained.card["rows"]["reference"], updated.card["rows"]["reference"]
    (75, 150)
    """
    parent = unwrap_model(model)
    read_options = make_read_options(header_rows, gap, not_gap)
    table = read_frame_for_model(parent, frame, read_options, labels)
    if replace:
        table = complete_table(parent.state, table)
    gate_evaluator = make_quality_gate(require, must_beat).build_evaluator(parent.target, table)
    new_rows, evaluation = read_and_evaluate_rows(parent, table)
    enforce_quality_gate(gate_evaluator(parent, evaluation))
    return add_rows(parent, new_rows, evaluation, force=force, replace_by_id=replace)


def remove(
    model: Model | Trained,
    id: Scalar | Iterable[Scalar] | None = None,
    *,
    row: int | Iterable[int] | None = None,
) -> Updated:
    """Return a new version of a model without the specified rows, without retraining it.

    Parameters
    ----------
    model : Model or Trained
        The model to update. It is not modified.
    id : scalar or iterable of scalars, optional
        The IDs of the rows to remove.
    row : int or iterable of int, optional
        The row numbers of the rows to remove, as `Model.kneighbors` returns them.

    Returns
    -------
    Updated
        The new version, whose `rows` lists the removed row numbers.

    Raises
    ------
    KnnserveError
        If an ID or row number is not in the model, or too few rows would remain.

    Examples
    --------
    >>> import knnserve
    >>> from sklearn.datasets import load_iris
    >>> frame = load_iris(as_frame=True).frame
    >>> trained = knnserve.train(frame, "target", search="quick")
    >>> updated = knnserve.remove(trained, row=[3, 4])
    >>> updated.rows, updated.card["rows"]["reference"]
    ([3, 4], 148)
    """
    parent = unwrap_model(model)
    ids, row_numbers = (to_unique_tuple(collect_input(keys)) for keys in (id, row))
    updated = remove_rows(parent, ids, row_numbers)
    updated.model.lineage.restrictions = parent.lineage.restrictions
    return updated
