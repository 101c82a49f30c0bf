"""The `knnserve audit` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from knnserve.utils.atomic_write import check_writable, write_atomically
from knnserve.utils.text_normalization import format_count
from knnserve_app.cli import options
from knnserve_app.cli.output_files import (
    check_output_is_not_input,
    read_input_restrictions,
    resolve_table_output,
)
from knnserve_app.console import stderr_console
from knnserve_training.settings import TrainingSettings

if TYPE_CHECKING:
    from knnserve.io import ReadOptions
    from knnserve_training.audit.table_audit import AuditResult


@options.add_read_options
def audit(
    tables: Annotated[list[Path], typer.Argument(metavar="TABLE", help=options.TABLES_HELP)],
    target: Annotated[
        str | None, typer.Option(metavar="COL", help="The target column, by name or position.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="A .csv file. Default: standard output."
        ),
    ] = None,
    task: options.TaskOption = None,
    id_: options.IdOption = None,
    group: options.GroupOption = None,
    no_group: options.NoGroupOption = False,
    drop: options.DropOption = None,
    keep: options.KeepOption = None,
    categorical: options.CategoricalOption = None,
    text: options.TextOption = None,
    vector: options.VectorOption = None,
    text_encoder: options.TextEncoderOption = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Random seed of the folds.")] = 42,
    *,
    read_options: "ReadOptions",
) -> None:
    """Find label errors: write a table's rows, ordered by the probability of a wrong target."""
    settings = TrainingSettings(seed=seed)
    output = resolve_table_output(output, [".csv"])
    check_output_is_not_input(output, dict.fromkeys(tables, "table"))
    check_writable(output)

    from knnserve.io import read_table
    from knnserve.schema.target import Task
    from knnserve_app.batch.csv_output import encode_csv_chunk, write_csv
    from knnserve_training.audit.table_audit import audit_table
    from knnserve_training.columns import ColumnOptions
    from knnserve_training.progress_display import report_progress

    column_options = ColumnOptions(
        target=target,
        task=cast("Task | None", task),
        id=id_,
        group=group,
        no_group=no_group,
        drop=drop or (),
        keep=keep or (),
        categorical=categorical or (),
        text=text or (),
        vector=vector or (),
        text_encoder=text_encoder,
    )
    table = read_table(tables, read_options)
    restrictions = read_input_restrictions(tables)
    with report_progress(stderr_console) as progress:
        result = audit_table(table, column_options, settings, progress)
    dataset = result.dataset
    numeric_names = set(dataset.numeric_feature_names)
    numeric_names |= set() if dataset.classes else {dataset.target_name}
    columns = [column.take_rows(result.row_order) for column in table.columns]
    numeric_columns = {
        index: column.parse_numbers()
        for index, column in enumerate(columns)
        if column.name in numeric_names
    }
    with write_atomically(output, restrictions) as temp_path, temp_path.open("wb") as file:
        write_csv([encode_csv_chunk(columns, numeric_columns, result.output_columns)], file)
    _print_audit_summary(result)


def _print_audit_summary(result: "AuditResult") -> None:
    dataset = result.dataset
    for note in dataset.notes:
        stderr_console.print(f"Note: {note}")
    if dataset.ignored_columns:
        reasons = (f"{name} ({reason})" for name, reason in dataset.ignored_columns.items())
        stderr_console.print(f"Ignored columns: {'; '.join(reasons)}.")
    target_noun = "label" if dataset.classes else "value"
    stderr_console.print(
        f"Checked the {target_noun} of {dataset.target_name} in "
        f"{format_count(len(dataset.row_numbers), 'row')}. "
        f"Suspected errors, listed first: {result.suspect_count:,}."
    )
    if result.conflict_count:
        stderr_console.print(
            f"{result.conflict_count:,} rows have the same features as another row but a "
            f"different {target_noun}. See the column {[*result.output_columns][-1]}."
        )
    if dataset.unlabeled_count:
        stderr_console.print(
            f"Rows without a {target_noun}, listed last: {dataset.unlabeled_count:,}."
        )
