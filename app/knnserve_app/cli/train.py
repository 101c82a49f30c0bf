"""The `knnserve train` command. Slow imports are deferred until its options are validated."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from knnserve.errors import KnnserveError, format_value
from knnserve.schema.validation_policy import parse_validation_policy
from knnserve.utils.atomic_write import check_writable, is_same_file, is_stream
from knnserve_app.cli import options
from knnserve_app.cli.output_files import (
    DEFAULT_MODEL_PATH,
    check_model_overwrite,
    check_output_is_not_input,
    lock_output,
    read_input_restrictions,
    redirect_stdout_if_output,
)
from knnserve_app.cli.quality_gate import (
    enforce_training_gates,
    load_quality_gate,
)
from knnserve_app.console import stderr_console
from knnserve_training.settings import (
    EMBEDDING_NAMES,
    SEARCH_MODES,
    WEIGHT_FUNCTIONS,
    TrainingSettings,
    parse_cost,
    parse_ranges,
)

if TYPE_CHECKING:
    from knnserve.io import ReadOptions

_SEARCH_PANEL, _BINARY_PANEL, _LIMITS_PANEL = "Search", "Binary classification", "Limits"


def _make_option(flag: str, metavar: str, panel: str | None, help_text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help_text, rich_help_panel=panel)


@options.add_read_options
def train(
    tables: Annotated[
        list[Path] | None,
        typer.Argument(metavar="TABLE", help=f"{options.TABLES_HELP} Default: the wine data."),
    ] = None,
    target: Annotated[
        str | None, _make_option("--target", "COL", None, "The target column, by name or position.")
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The model file to write.")
    ] = DEFAULT_MODEL_PATH,
    name: Annotated[
        str | None,
        _make_option("--name", "NAME", None, "The model's name. Default: the table's file name."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the output file without the overwrite checks.")
    ] = False,
    report: Annotated[
        Path | None, _make_option("--report", "FILE", None, "Also write an HTML report.")
    ] = None,
    as_json: options.JsonOption = False,
    task: options.TaskOption = None,
    id_: options.IdOption = None,
    group: options.GroupOption = None,
    no_group: options.NoGroupOption = False,
    time: Annotated[
        str | None,
        options.make_column_option("--time", "The time column, for a time-based split."),
    ] = None,
    no_time: Annotated[
        bool,
        options.make_column_option("--no-time", "Use a random split even if rows drift over time."),
    ] = False,
    drop: options.DropOption = None,
    keep: options.KeepOption = None,
    categorical: options.CategoricalOption = None,
    text: options.TextOption = None,
    vector: options.VectorOption = None,
    text_encoder: options.TextEncoderOption = None,
    show: Annotated[
        list[str] | None,
        options.make_column_option(
            "--show", "List this column with each neighbour. May be repeated."
        ),
    ] = None,
    search: Annotated[
        str | None,
        _make_option(
            "--search",
            "|".join(SEARCH_MODES),
            _SEARCH_PANEL,
            "Default: thorough, or quick for the wine data.",
        ),
    ] = None,
    k: Annotated[
        list[int] | None,
        _make_option("--k", "K", _SEARCH_PANEL, "Try only this K. May be repeated."),
    ] = None,
    weights: Annotated[
        list[str] | None,
        _make_option(
            "--weights",
            "|".join(WEIGHT_FUNCTIONS),
            _SEARCH_PANEL,
            "Try only this neighbour weighting.",
        ),
    ] = None,
    space: Annotated[
        list[str] | None,
        _make_option(
            "--space",
            "NAME",
            _SEARCH_PANEL,
            f"Try only this embedding: {', '.join(EMBEDDING_NAMES)}. May be repeated.",
        ),
    ] = None,
    positive: Annotated[
        str | None,
        _make_option(
            "--positive", "LABEL", _BINARY_PANEL, "The positive class. Default: the minority class."
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        _make_option(
            "--threshold", "P", _BINARY_PANEL, "The decision threshold of the positive class."
        ),
    ] = None,
    cost: Annotated[
        str | None,
        _make_option(
            "--cost",
            "MISS:FALSE_ALARM",
            _BINARY_PANEL,
            "Set the threshold from the two error costs.",
        ),
    ] = None,
    seed: Annotated[
        int, _make_option("--seed", "N", _SEARCH_PANEL, "Random seed of the splits and folds.")
    ] = 42,
    no_all_rows: Annotated[
        bool,
        _make_option(
            "--no-all-rows",
            "",
            _SEARCH_PANEL,
            "Save the tested model, without adding the test rows.",
        ),
    ] = False,
    range_margin: Annotated[
        float | None,
        _make_option(
            "--range-margin",
            "WIDTHS",
            _LIMITS_PANEL,
            "The allowed margin beyond a feature's observed range.",
        ),
    ] = None,
    ranges: Annotated[
        list[str] | None,
        _make_option(
            "--range", "NAME=LO:HI", _LIMITS_PANEL, "One feature's limits. May be repeated."
        ),
    ] = None,
    tolerate: options.TolerateOption = None,
    max_error: options.MaxErrorOption = None,
    outlier_rate: options.OutlierRateOption = None,
    require: options.RequireOption = None,
    must_beat: options.MustBeatOption = None,
    *,
    read_options: "ReadOptions",
) -> None:
    """Select, fit and test a model on a labelled table, and save it."""
    settings = TrainingSettings(
        search=search,
        k=k or (),
        weights=weights or (),
        space=space or (),
        positive=positive,
        threshold=threshold,
        cost=None if cost is None else parse_cost(cost),
        max_error=max_error,
        outlier_rate=outlier_rate,
        seed=seed,
        range_margin=range_margin,
        ranges=parse_ranges(ranges or ()),
        tolerate=parse_validation_policy(tolerate or None),
        all_rows=not no_all_rows,
    )
    if name is not None and (not name.strip() or "/" in name):
        raise KnnserveError(
            f'--name: expected a non-empty name without "/", found {format_value(name)}.'
        )
    _check_outputs(tables or [], output, report)
    if not force:
        check_model_overwrite(output, is_builtin_model=not tables)

    from knnserve.io import ReadOptions, read_table
    from knnserve.schema.target import Task
    from knnserve_app.cli.background_compilation import compile_in_background
    from knnserve_app.cli.display import print_card, print_result
    from knnserve_training.building.model_state import build_target
    from knnserve_training.columns import ColumnOptions, build_dataset
    from knnserve_training.data.wine import load_wine_dataset
    from knnserve_training.progress_display import report_progress
    from knnserve_training.trainer import train_model

    column_options = ColumnOptions(
        target=target, task=cast("Task | None", task), id=id_, group=group, no_group=no_group,
        time=time, no_time=no_time,
        drop=drop or (), keep=keep or (), categorical=categorical or (), show=show or (),
        text=text or (), vector=vector or (), text_encoder=text_encoder,
    )  # fmt: skip
    with lock_output(output), compile_in_background():
        gate = load_quality_gate(require, must_beat)
        table = read_table(tables, read_options) if tables else None
        restrictions = read_input_restrictions(tables or [])
        if table is not None:
            dataset = build_dataset(table, column_options, read_options)
        elif (read_options, column_options) == (ReadOptions(), ColumnOptions()):
            dataset = load_wine_dataset()
        else:
            raise KnnserveError(
                "the table options require the TABLE argument, which is missing. Usage: "
                "knnserve train TABLE --target COL"
            )
        dataset = replace(dataset, name=name or dataset.name)
        evaluate_gate = gate.build_evaluator(build_target(dataset), table)
        del table
        with report_progress(stderr_console) as progress:
            trained = train_model(dataset, settings, progress, evaluate_gate)
        enforce_training_gates(trained, output, report, force=force, as_json=as_json)
        trained.model.lineage.restrictions = restrictions
        trained.save(output)
    if report is not None:
        from knnserve_training.report import write_report

        write_report(trained.model, report)
    try:
        with redirect_stdout_if_output(output, report):
            print_result(trained.card, as_json, print_card)
    finally:
        if not is_stream(output):
            stderr_console.print(
                f"Saved {output}. Serve it with: knnserve serve {shlex.quote(str(output))}"
            )


def _check_outputs(tables: list[Path], model: Path, report: Path | None) -> None:
    """Validate the output paths before training starts."""
    if report is not None and is_same_file(model, report):
        raise KnnserveError(
            f"--report and -o are the same file, {report}. Set --report to a different path."
        )
    for path in filter(None, (model, report)):
        check_output_is_not_input(path, dict.fromkeys(tables, "table"))
        check_writable(path)
