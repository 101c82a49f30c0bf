"""`knnserve.train`: model selection, fitting and testing on a DataFrame."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

from knnserve.errors import KnnserveError
from knnserve.io import Frame, ReadOptions
from knnserve.io.dataframe_header import read_frame
from knnserve.model import Model
from knnserve.schema.target import Task
from knnserve.schema.validation_policy import parse_validation_policy
from knnserve_training.api.arguments import (
    SentinelValues,
    make_quality_gate,
    make_read_options,
)
from knnserve_training.building.model_state import build_target
from knnserve_training.columns import ColumnOptions, build_dataset
from knnserve_training.columns.roles import ColumnName
from knnserve_training.data.wine import load_wine_dataset
from knnserve_training.evaluation.quality_gate import enforce_quality_gate
from knnserve_training.progress_display import report_progress
from knnserve_training.settings import TrainingSettings, ignore_progress, to_unique_tuple
from knnserve_training.trainer import Trained, train_model


def train(
    frame: Frame | None = None,
    target: ColumnName | None = None,
    *,
    name: str = "table",
    task: Task | None = None,
    id: ColumnName | None = None,
    group: ColumnName | None = None,
    no_group: bool = False,
    time: ColumnName | None = None,
    no_time: bool = False,
    drop: Sequence[ColumnName] | None = None,
    keep: Sequence[ColumnName] | None = None,
    categorical: Sequence[ColumnName] | None = None,
    text: Sequence[ColumnName] | None = None,
    vector: Sequence[ColumnName] | None = None,
    text_encoder: str | os.PathLike[str] | None = None,
    show: Sequence[ColumnName] | None = None,
    as_is: bool = False,
    header_rows: int | None = None,
    gap: SentinelValues = None,
    not_gap: SentinelValues = None,
    below_limit: str | Sequence[str] | None = None,
    search: str | None = None,
    k: int | Sequence[int] | None = None,
    weights: str | Sequence[str] | None = None,
    space: str | Sequence[str] | None = None,
    positive: object = None,
    threshold: float | None = None,
    cost: tuple[float, float] | None = None,
    max_error: float | None = None,
    outlier_rate: float | None = None,
    seed: int = 42,
    range_margin: float | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    tolerate: str | Sequence[str] | None = None,
    all_rows: bool = True,
    require: str | Sequence[str] | None = None,
    must_beat: Model | Trained | None = None,
    progress: bool = False,
) -> Trained:
    """Select, fit and test a model on a labelled DataFrame.

    The parameters correspond to the options of `knnserve train`. A column is specified by its
    name, or by its position from 1.

    Parameters
    ----------
    frame : DataFrame, optional
        The labelled rows. By default, the built-in wine dataset.
    target : str or int, optional
        The column to predict.
    name : str, default="table"
        The name of the model, in the model card and in error messages.
    task : {"classification", "regression"}, optional
        By default, it is inferred from the target's values.
    id : str or int, optional
        The column that identifies each row. It is not a feature.
    group : str or int, optional
        A column whose rows with equal values stay together in every split and fold.
    no_group : bool, default=False
        Split by row even if an ID repeats.
    time : str or int, optional
        The column that orders the rows for a time-based split, which tests on the latest rows.
    no_time : bool, default=False
        Use a random split even if the data drifts over time.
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
    show : sequence of str or int, optional
        Metadata columns to store in the model and return with each neighbour.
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
    search : {"quick", "thorough"}, optional
        The hyperparameter search. By default "thorough", or "quick" for the wine dataset.
    k : int or sequence of int, optional
        The numbers of neighbours to try. By default, those of `search`.
    weights : {"uniform", "distance", "softmax"} or a sequence of them, optional
        The neighbour weightings to try. By default, those of `search`.
    space : str or sequence of str, optional
        The embeddings to try: "standard", "unscaled", "weighted", "whitened", "discriminant",
        "learned", "blended" or "neural". By default, those of `search`.
    positive : object, optional
        The positive class of a binary classifier. By default, the minority class.
    threshold : float, optional
        The probability, between 0 and 1, from which the positive class is predicted. By default
        0.5, unless the thorough search finds a significantly better threshold.
    cost : tuple of (float, float), optional
        The costs of a false negative and a false positive, which determine the threshold. It
        cannot be combined with `threshold`.
    max_error : float, optional
        For classification, the model's default bound on the error rate of the samples that do not
        abstain. By default, the model abstains only if a request sets one.
    outlier_rate : float, optional
        The fraction of ordinary samples that the model flags as outliers. By default 0.01.
    seed : int, default=42
        The random seed for splits and folds.
    range_margin : float, optional
        How far a number may be outside its feature's training range, in multiples of the range's
        width. By default, it is inferred from the data.
    ranges : mapping of str to (float, float), optional
        The lower and upper limits of individual numeric features.
    tolerate : str or sequence of str, optional
        The inputs that the model accepts and flags instead of rejecting: "categories" (unknown
        categories), "gaps" (missing values), "limits" (out-of-range numbers), "all" or "none".
        By default, they are inferred for each feature.
    all_rows : bool, default=True
        Add the test rows to the model after testing it. They are never added for the wine dataset.
    require : str or sequence of str, optional
        Quality gate: bounds on the test metrics, such as "auc>=0.8".
    must_beat : Model or Trained, optional
        Quality gate: a model to outperform on the rows that neither model contains.
    progress : bool, default=False
        Show progress on standard error: bars on a terminal, and otherwise one line per stage.

    Returns
    -------
    Trained
        The model, its card and the equivalent scikit-learn Pipeline.

    Raises
    ------
    TableError
        If `frame` is unsuitable for training, for example because it has too few labelled rows.
    GateError
        If the model fails `require` or `must_beat`.
    KnnserveError
        If an option is invalid.

    Examples
    --------
    >>> import knnserve
    >>> from sklearn.datasets import load_iris
    >>> frame = load_iris(as_frame=True).frame
    >>> trained = knnserve.train(frame, "target", name="iris", search="quick")
    >>> trained.card["task"]
    'classification'
    >>> trained.model.predict(frame.head(3)).tolist()
    [0, 0, 0]
    """
    settings = TrainingSettings(
        search=search,
        k=to_unique_tuple(k),
        weights=to_unique_tuple(weights),
        space=to_unique_tuple(space),
        positive=positive,
        threshold=threshold,
        cost=cost,
        max_error=max_error,
        outlier_rate=outlier_rate,
        seed=seed,
        range_margin=range_margin,
        ranges=ranges or {},
        tolerate=parse_validation_policy(tolerate),
        all_rows=all_rows,
    )
    column_options = ColumnOptions(
        target=target,
        task=task,
        id=id,
        group=group,
        no_group=no_group,
        time=time,
        no_time=no_time,
        drop=to_unique_tuple(drop),
        keep=to_unique_tuple(keep),
        categorical=to_unique_tuple(categorical),
        text=to_unique_tuple(text),
        vector=to_unique_tuple(vector),
        text_encoder=None if text_encoder is None else os.fspath(text_encoder),
        show=to_unique_tuple(show),
    )
    read_options = make_read_options(header_rows, gap, not_gap, below_limit, as_is=as_is)
    gate = make_quality_gate(require, must_beat)
    table = None if frame is None else read_frame(frame, name, read_options)
    if table is None and (read_options, column_options) != (ReadOptions(), ColumnOptions()):
        raise KnnserveError(
            "frame: the column and reader options require a DataFrame, found None. Pass one, or "
            "omit those options to train on the wine dataset."
        )
    if table is None:
        dataset = load_wine_dataset()
    else:
        dataset = replace(build_dataset(table, column_options, read_options), name=name)
    with report_progress() if progress else nullcontext(ignore_progress) as callback:
        trained = train_model(
            dataset,
            settings,
            gate_evaluator=gate.build_evaluator(build_target(dataset), table),
            progress=callback,
        )
    enforce_quality_gate(trained.gate_results)
    return trained
