"""The `knnserve retrain` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from knnserve.utils.atomic_write import is_stream
from knnserve_app.cli import options
from knnserve_app.cli.labelled_tables import ForceOption, ReplaceOption, read_labelled_table
from knnserve_app.cli.model_updates import guard_model_update
from knnserve_app.cli.output_files import read_input_restrictions, redirect_stdout_if_output
from knnserve_app.cli.quality_gate import enforce_training_gates, load_quality_gate
from knnserve_app.cli.stored_rows import RowStoreOption, check_output_is_not_store
from knnserve_app.console import stderr_console

if TYPE_CHECKING:
    from knnserve.io import ReadOptions


@options.add_read_options
def retrain(
    model: options.ModelArgument,
    tables: Annotated[
        list[Path] | None,
        typer.Argument(metavar="TABLE", help=f"Further rows. {options.TABLES_HELP}"),
    ] = None,
    row_store: RowStoreOption = None,
    replace: ReplaceOption = False,
    output: options.UpdateOutputOption = None,
    force: ForceOption = False,
    as_json: options.JsonOption = False,
    require: options.RequireOption = None,
    must_beat: options.MustBeatOption = None,
    *,
    read_options: "ReadOptions",
) -> None:
    """Train a model again with its own options, on its rows and any new ones."""
    from knnserve.persistence.model_file import load
    from knnserve_app.cli.display import print_card, print_result
    from knnserve_training.progress_display import report_progress
    from knnserve_training.retraining.procedure import retrain_model

    output, tables = output or model, tables or []
    check_output_is_not_store(output, row_store)
    with guard_model_update(model, output, tables, force=force):
        gate, parent = load_quality_gate(require, must_beat), load(model)
        table = read_labelled_table(parent, tables, None, read_options) if tables else None
        restrictions = read_input_restrictions(
            [model, *tables], has_row_store=row_store is not None
        )
        with report_progress(stderr_console) as progress:
            trained = retrain_model(
                parent, table, row_store,
                gate=gate, replace_by_id=replace, force=force, progress=progress,
            )  # fmt: skip
        enforce_training_gates(trained, output, force=force, as_json=as_json)
        trained.model.lineage.restrictions = restrictions
        trained.save(output)
    try:
        with redirect_stdout_if_output(output):
            print_result(trained.card, as_json, print_card)
    finally:
        if not is_stream(output):
            stderr_console.print(f"Saved {output}.")
