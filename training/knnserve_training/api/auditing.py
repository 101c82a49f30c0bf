"""`knnserve.audit`: detection of label errors in a DataFrame."""

import os
from collections.abc import Sequence

from knnserve.io import Frame, collect_frame
from knnserve.io.dataframe_header import read_frame
from knnserve.schema.target import Task
from knnserve_training.api.arguments import SentinelValues, make_read_options
from knnserve_training.audit.table_audit import audit_table
from knnserve_training.columns import ColumnOptions
from knnserve_training.columns.roles import ColumnName
from knnserve_training.settings import TrainingSettings, to_unique_tuple


def audit(
    frame: Frame,
    target: ColumnName | None = None,
    *,
    task: Task | None = None,
    id: ColumnName | None = None,
    group: ColumnName | None = None,
    no_group: bool = False,
    drop: Sequence[ColumnName] | None = None,
    keep: Sequence[ColumnName] | None = None,
    categorical: Sequence[ColumnName] | None = None,
    text: Sequence[ColumnName] | None = None,
    vector: Sequence[ColumnName] | None = None,
    text_encoder: str | os.PathLike[str] | None = None,
    as_is: bool = False,
    header_rows: int | None = None,
    gap: SentinelValues = None,
    not_gap: SentinelValues = None,
    below_limit: str | Sequence[str] | None = None,
    seed: int = 42,
) -> Frame:
    """Rank the rows of a labelled DataFrame by the probability that their target is wrong.

    Each row is predicted from the other rows by cross-validation, so no model is needed. A column
    is specified by its name, or by its position from 1.

    Parameters
    ----------
    frame : DataFrame
        The labelled rows.
    target : str or int, optional
        The column to check.
    task : {"classification", "regression"}, optional
        By default, it is inferred from the target's values.
    id : str or int, optional
        The column that identifies each row. It is not a feature.
    group : str or int, optional
        A column whose rows with equal values stay together in every split and fold.
    no_group : bool, default=False
        Split by row even if an ID repeats.
    drop : sequence of str or int, optional
        Columns to exclude from the features.
    keep : sequence of str or int, optional
        Columns to use as features even if they look like IDs.
    categorical : sequence of str or int, optional
        Numeric columns to treat as categorical.
    text : sequence of str or int, optional
        Columns to use as text features, whether or not they are detected as useful text.
    vector : sequence of str or int, optional
        Columns to use as vector features. Each cell is a list of numbers of the same length.
    text_encoder : str or path-like, optional
        A pretrained static embedding model in Model2Vec's format, for the text features: a Hugging
        Face name such as "minishlab/potion-base-8M", or a directory.
    as_is : bool, default=False
        Disable the heuristics for non-data rows, column types, groups and sentinels.
    header_rows : int, optional
        The number of header rows, if the header continues in the first rows of `frame`.
    gap : str, float or a sequence of them, optional
        Values that mean a missing value in numeric columns, such as "ND" or -999.
    not_gap : str, float or a sequence of them, optional
        Numbers that look like missing-value sentinels but are real values.
    below_limit : str or sequence of str, optional
        Strings that mean "below the detection limit" in numeric columns.
    seed : int, default=42
        The random seed for the folds.

    Returns
    -------
    DataFrame
        The rows of `frame` with its type and index, the most probable error first. The added
        columns are `row` (the position from 0), `suggested` (the neighbours' prediction), `doubt`
        (the probability of an error), `suspect` (whether `doubt` exceeds 0.5) and
        `disagrees_with` (the `row` of a duplicate that has a different target).

    Raises
    ------
    TableError
        If `frame` has too few labelled rows, or its target is constant.

    Examples
    --------
    >>> import knnserve
    >>> from sklearn.datasets import load_iris
    >>> frame = load_iris(as_frame=True).frame
    >>> frame.loc[7, "target"] = 2  # The correct class is 0.
    >>> ranked = knnserve.audit(frame, "target")
    >>> int(ranked.index[0]), bool(ranked["suspect"].iloc[0])
    (7, True)
    """
    column_options = ColumnOptions(
        target=target,
        task=task,
        id=id,
        group=group,
        no_group=no_group,
        drop=to_unique_tuple(drop),
        keep=to_unique_tuple(keep),
        categorical=to_unique_tuple(categorical),
        text=to_unique_tuple(text),
        vector=to_unique_tuple(vector),
        text_encoder=None if text_encoder is None else os.fspath(text_encoder),
    )
    read_options = make_read_options(header_rows, gap, not_gap, below_limit, as_is=as_is)
    frame = collect_frame(frame)
    table = read_frame(frame, "table", read_options)
    result = audit_table(table, column_options, TrainingSettings(seed=seed))
    return result.to_annotated_frame(frame)
