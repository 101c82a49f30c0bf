"""The `knnserve predict` command."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from knnserve.errors import KnnserveError
from knnserve_app.cli import options
from knnserve_app.cli.output_files import check_output_is_not_input, read_input_restrictions
from knnserve_app.console import STDOUT_PATH

if TYPE_CHECKING:
    from knnserve.io import ReadOptions

#: The exit status when the output was written but some of its rows have an error.
REJECTED_ROWS_EXIT_STATUS = 3


@options.add_read_options
def predict(
    model: options.ModelArgument,
    tables: Annotated[
        list[Path],
        typer.Argument(
            metavar="TABLE",
            help="Files with the same columns, a partitioned directory, or - for standard input.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A .csv or .parquet file, or a new directory. Default: CSV on standard output.",
        ),
    ] = None,
    proba: Annotated[
        bool, typer.Option("--proba", help="Add class probabilities and prediction_set.")
    ] = False,
    coverage: Annotated[
        float,
        typer.Option(metavar="P", help="The nominal coverage of prediction sets and intervals."),
    ] = 0.9,
    neighbors: Annotated[
        int, typer.Option(metavar="N", help="Add the N nearest rows, with their --show columns.")
    ] = 0,
    same: Annotated[
        list[str] | None,
        typer.Option(metavar="COL", help="Require neighbours to match in COL. May be repeated."),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COL=VALUE", help="Filter neighbours; also !=, <, <=, >, >=. May be repeated."
        ),
    ] = None,
    explain: Annotated[
        bool,
        typer.Option("--explain", help="Add each feature's contribution. This is much slower."),
    ] = False,
    output_format: Annotated[
        Literal["csv", "parquet"] | None,
        typer.Option("--format", help="The output format. Default: from the file extension."),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Score a directory on this Dask cluster.")
    ] = None,
    tolerate: options.TolerateOption = None,
    max_error: options.MaxErrorOption = None,
    outlier_rate: options.OutlierRateOption = None,
    *,
    read_options: "ReadOptions",
) -> None:
    """Score a table. An invalid row gets an error in the output, and the exit status is 3."""
    from knnserve.batch.explanation_columns import ExplanationOptions
    from knnserve.persistence.model_file import load
    from knnserve_app.batch.dispatch import run_batch_job
    from knnserve_app.batch.job import BatchJob

    # Arrow's default allocator would keep a memory pool in addition to the system allocator's.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if not 0 < coverage < 1:
        raise KnnserveError(f"--coverage: expected a number between 0 and 1, found {coverage:g}.")
    if output == Path("-"):
        output = None
    check_output_is_not_input(
        output or STDOUT_PATH, dict.fromkeys(tables, "table") | {model: "model"}
    )
    explanation_options = ExplanationOptions(
        neighbor_count=neighbors, same=same or (), where=where or (), explain=explain
    )
    loaded_model = load(model).tolerating(tolerate or None)
    job = BatchJob(
        loaded_model.with_rates(max_error=max_error, outlier_rate=outlier_rate),
        read_options,
        proba,
        coverage,
        explanation_options,
        read_input_restrictions([model, *tables]),
    )
    explanation_options.validate_and_parse_filter(job.model)
    summary = run_batch_job(job, tables, output, output_format, scheduler)
    summary.print_report(job.model.schema.names)
    if summary.rejected_row_count:
        raise typer.Exit(REJECTED_ROWS_EXIT_STATUS)
