"""The `knnserve drift` command."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from knnserve.errors import GateError
from knnserve.utils.atomic_write import check_writable
from knnserve_app.cli import options
from knnserve_app.cli.output_files import (
    check_output_is_not_input,
    read_input_restrictions,
    redirect_stdout_if_output,
)

if TYPE_CHECKING:
    from knnserve.io import ReadOptions


@options.add_read_options
def drift(
    model: options.ModelArgument,
    tables: Annotated[
        list[Path],
        typer.Argument(
            metavar="TABLE",
            help="Tables or prediction logs, a partitioned directory, or - for standard input.",
        ),
    ],
    as_json: options.JsonOption = False,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Also write an HTML report, with histograms and a timeline."
        ),
    ] = None,
    fail_on_drift: Annotated[
        bool, typer.Option("--fail-on-drift", help="Exit with status 4 if drift is detected.")
    ] = False,
    *,
    read_options: "ReadOptions",
) -> None:
    """Detect data drift and estimate the model's scores, on rows without labels."""
    # Arrow's default allocator would keep a memory pool in addition to the system allocator's.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if report is not None:
        check_output_is_not_input(report, dict.fromkeys(tables, "table") | {model: "model"})
        check_writable(report)

    from knnserve.persistence.model_file import load
    from knnserve_app.cli.display import print_result
    from knnserve_app.cli.drift_display import print_drift
    from knnserve_training.drift.detection import compare_files
    from knnserve_training.report import drift_summary, write_drift_report

    loaded_model = load(model)
    result = compare_files(loaded_model, tables, read_options, with_timeline=report is not None)
    if report is not None:
        restrictions = read_input_restrictions([model, *tables])
        write_drift_report(loaded_model.card["name"], result, report, restrictions)
    with redirect_stdout_if_output(report):
        print_result(result.report, as_json, print_drift)
    if fail_on_drift and result.report["drifted"]:
        raise GateError(drift_summary.format_drift_status(result.report))
