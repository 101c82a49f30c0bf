"""The `knnserve remove` command."""

from typing import Annotated

import typer

from knnserve.errors import KnnserveError
from knnserve_app.cli import options
from knnserve_app.cli.model_updates import guard_model_update, save_and_report_update
from knnserve_app.cli.output_files import read_input_restrictions


def remove(
    model: options.ModelArgument,
    extra_values: Annotated[
        list[str] | None,
        typer.Argument(metavar="VALUE", help="Additional IDs or row numbers."),
    ] = None,
    ids: Annotated[
        list[str] | None, typer.Option("--id", metavar="VALUE", help="The ID of a row to remove.")
    ] = None,
    rows: Annotated[
        list[int] | None,
        typer.Option("--row", metavar="N", help="A row number, as listed for neighbours."),
    ] = None,
    output: options.UpdateOutputOption = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace any model in the output file.")
    ] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Remove reference rows from a model, and erase their values from its file."""
    from knnserve.persistence.model_file import load_without_index
    from knnserve_training.updates.row_removal import remove_rows

    ids, rows, extra_values = ids or [], rows or [], extra_values or []
    if ids and not rows:
        ids += extra_values
    elif rows and not ids and all(map(str.isdecimal, extra_values)):
        rows += map(int, extra_values)
    elif extra_values:
        raise KnnserveError(
            "expected either --id with IDs or --row with integer row numbers, found "
            f"--id {ids}, --row {rows} and the arguments {extra_values}."
        )
    output = output or model
    with guard_model_update(model, output, [], force=force):
        updated = remove_rows(load_without_index(model), ids, rows)
        updated.model.lineage.restrictions = read_input_restrictions([model])
        save_and_report_update("Removed", updated, model, output, force=force, as_json=as_json)
