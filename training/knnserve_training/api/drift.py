"""`knnserve.detect_drift`: data drift and estimated scores, without labels."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from knnserve.drift.report_types import DriftReport
from knnserve.errors import KnnserveError, format_value
from knnserve.io import Frame, is_frame
from knnserve.model import Model
from knnserve.utils.permissions import OWNER_ONLY
from knnserve_training.api.arguments import (
    SentinelValues,
    make_read_options,
    read_frame_for_model,
    unwrap_model,
)
from knnserve_training.drift.detection import compare_files, compare_tables
from knnserve_training.report import write_drift_report
from knnserve_training.trainer import Trained

_FilePath = str | os.PathLike[str]


def detect_drift(
    model: Model | Trained,
    data: Frame | _FilePath | Sequence[_FilePath],
    *,
    report: _FilePath | None = None,
    header_rows: int | None = None,
    gap: SentinelValues = None,
) -> DriftReport:
    """Compare unlabelled rows with a model's reference rows, and estimate its scores on them.

    Parameters
    ----------
    model : Model or Trained
        The model to compare with.
    data : DataFrame, path or sequence of paths
        Rows with the model's features. Files may be tables or prediction logs, and are streamed.
    report : str or path-like, optional
        Also write an HTML report to this file, which only its owner can read.
    header_rows : int, optional
        The number of header rows, if the header continues in the first rows of `data`.
    gap : str, float or a sequence of them, optional
        Values that mean a missing value in numeric columns, such as "ND" or -999.

    Returns
    -------
    dict
        What `knnserve drift --json` prints: `drifted`, `features`, `estimated_scores` and more.

    Raises
    ------
    TableError
        If a file cannot be read, or there is no row.
    SampleError
        If `data` lacks more than half of the features, or has one of them twice.

    Examples
    --------
    >>> import knnserve
    >>> from sklearn.datasets import load_iris
    >>> frame = load_iris(as_frame=True).frame
    >>> trained = knnserve.train(frame[::2], "target", search="quick")
    >>> knnserve.detect_drift(trained, frame[1::2])["drifted"]
    False
    >>> drift = knnserve.detect_drift(trained, frame[1::2].assign(**{"petal width (cm)": 1.0}))
    >>> drift["drifted"], drift["features"][0]["name"]
    (True, 'petal width (cm)')
    """
    model = unwrap_model(model)
    options, with_timeline = make_read_options(header_rows, gap, None), report is not None
    if is_frame(data):
        table = read_frame_for_model(model, data, options)
        result = compare_tables(model, [table], with_timeline=with_timeline)
    else:
        result = compare_files(model, _list_paths(data), options, with_timeline=with_timeline)
    if report is not None:
        write_drift_report(model.card["name"], result, Path(report), OWNER_ONLY)
    return result.report


def _list_paths(data: object) -> list[Path]:
    paths: Sequence[Any] = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise KnnserveError(
            f"data: expected a DataFrame, a path or a list of paths, found {format_value(data)}."
        )
    return [*map(Path, paths)]
