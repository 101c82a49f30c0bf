"""HTML rendering of a model card and of a drift report, for the web UI and as standalone files."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from knnserve.drift.report_types import DriftReport
from knnserve.model import Model
from knnserve.utils.atomic_write import write_atomically
from knnserve.utils.permissions import Restrictions

if TYPE_CHECKING:
    from knnserve_training.drift.detection import DriftResult
    from knnserve_training.trainer import Trained

STYLESHEET_PATH = Path(__file__).with_name("summary.css")


class SummaryHtml(NamedTuple):
    """The HTML fragments that the web UI displays above and below its prediction form."""

    overview: str
    details: str


def render_summary(model: Model, name: str | None = None) -> SummaryHtml:
    """Render the card of `model` as HTML for the web UI, headed by `name` or the card's name."""
    # The server imports this module at start-up, so jinja2 is imported lazily.
    from knnserve_training.report.rendering import render_template

    card = model.card.copy()
    card["name"] = name or card["name"]
    return SummaryHtml(
        render_template("overview.html", card=card), render_template("details.html", card=card)
    )


def render_drift(report: DriftReport) -> str:
    """Render `report` as an HTML fragment for the web UI."""
    from knnserve_training.report.rendering import render_template

    return render_template("drift.html", report=report)


def write_report(model: "Model | Trained", path: str | os.PathLike[str]) -> None:
    """Write the model's evaluation report as one self-contained HTML file.

    The report has no scripts. It is built from the model card, so it shows no individual rows.

    Parameters
    ----------
    model : Model or Trained
        The model to describe.
    path : str or path-like
        The output file. An existing file is replaced atomically.

    Raises
    ------
    OSError
        If `path` cannot be written.

    Examples
    --------
    >>> import pathlib, tempfile, knnserve
    >>> from sklearn.datasets import load_iris
    >>> model = knnserve.train(load_iris(as_frame=True).frame, "target", search="quick").model
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "report.html")
    ...     knnserve.write_report(model, path)
    ...     path.read_text("utf-8").startswith("<!doctype html>")
    True
    """
    model = model if isinstance(model, Model) else model.model
    restrictions = model.lineage.get_restrictions(model.card)
    _write_document("report.html", Path(path), restrictions, card=model.card)


def write_drift_report(
    name: str, result: "DriftResult", path: Path, restrictions: Restrictions
) -> None:
    """Write `result`, for the model called `name`, as one self-contained HTML file."""
    variables = {"name": name, "report": result.report, "timeline": result.timeline}
    _write_document("drift_report.html", path, restrictions, **variables)


def _write_document(
    template_name: str, path: Path, restrictions: Restrictions, **variables: object
) -> None:
    from knnserve_training.report.rendering import render_document

    document = render_document(template_name, STYLESHEET_PATH.read_text("utf-8"), **variables)
    with write_atomically(path, restrictions) as temp_path:
        temp_path.write_text(document, "utf-8", errors="replace")
