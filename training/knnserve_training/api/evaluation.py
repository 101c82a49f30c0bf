"""`knnserve.evaluate`: a model's metrics on a labelled DataFrame."""

from collections.abc import Sequence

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
from knnserve_training.evaluation.table_evaluation import Evaluation, evaluate_table
from knnserve_training.trainer import Trained


def evaluate(
    model: Model | Trained,
    frame: Frame,
    *,
    labels: Frame | None = None,
    by: str | None = None,
    header_rows: int | None = None,
    gap: SentinelValues = None,
    not_gap: SentinelValues = None,
    max_error: float | None = None,
    outlier_rate: float | None = None,
    require: str | Sequence[str] | None = None,
    must_beat: Model | Trained | None = None,
) -> Evaluation:
    """Compute a model's metrics on labelled rows that it was not trained on.

    Parameters
    ----------
    model : Model or Trained
        The model to evaluate.
    frame : DataFrame
        Rows with the model's features and target column.
    labels : DataFrame, optional
        The target for the rows of `frame`, keyed by the model's ID column, or by the `request_id`
        and `index` of a prediction log. Rows without a label are skipped.
    by : str, optional
        A column of `frame`. The result gains `groups`, the metrics for each of its values.
    header_rows : int, optional
        The number of header rows, if the header continues in the first rows of `frame`.
    gap : str, float or a sequence of them, optional
        Values that mean a missing value in numeric columns, such as "ND" or -999.
    not_gap : str, float or a sequence of them, optional
        Numbers that look like missing-value sentinels but are real values.
    max_error, outlier_rate : float, optional
        They override the model's. If a `max_error` applies, the result has `abstention`.
    require : str or sequence of str, optional
        Quality gate: bounds on the metrics, such as "auc>=0.8".
    must_beat : Model or Trained, optional
        Quality gate: a model to outperform on the rows that neither model contains.

    Returns
    -------
    dict
        What `knnserve evaluate --json` prints: the metrics, plus `name`, `version`, `rows`,
        `baseline`, `beats_baseline` and `notes`.

    Raises
    ------
    TableError
        If a required column is absent, or no row can be scored.
    GateError
        If the model fails `require` or `must_beat`.

    Examples
    --------
    >>> import knnserve
    >>> from sklearn.datasets import load_iris
    >>> frame = load_iris(as_frame=True).frame
    >>> trained = knnserve.train(frame[::2], "target", search="quick")
    >>> evaluation = knnserve.evaluate(trained, frame[1::2], require="accuracy>=0.8")
    >>> evaluation["rows"]["scored"]
    75
    """
    model = unwrap_model(model).with_rates(max_error=max_error, outlier_rate=outlier_rate)
    read_options = make_read_options(header_rows, gap, not_gap)
    table = read_frame_for_model(model, frame, read_options, labels)
    gate_evaluator = make_quality_gate(require, must_beat).build_evaluator(model.target, table)
    evaluation = evaluate_table(model, table, by)
    enforce_quality_gate(gate_evaluator(model, evaluation))
    return evaluation
