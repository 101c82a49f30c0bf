"""Reading the labelled rows for a trained model, from one table or with `--labels` from two."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from knnserve.io import ReadOptions, Table
    from knnserve.model import Model

LabelsOption = Annotated[
    Path | None,
    typer.Option(
        "--labels",
        metavar="TABLE",
        help="Take the target from this table, joined by the id column or by request_id and index.",
    ),
]
ForceOption = Annotated[
    bool, typer.Option("--force", help="Skip the checks on the rows and on the output file.")
]
ReplaceOption = Annotated[
    bool, typer.Option("--replace", help="A row with the id of a reference row replaces it.")
]


def read_labelled_table(
    model: "Model", tables: list[Path], labels: Path | None, read_options: "ReadOptions"
) -> "Table":
    """Read `tables` for `model`, and join the table `labels` to them unless it is None."""
    from knnserve.io import read_table
    from knnserve.validation.column_alignment import build_read_options
    from knnserve_training.updates.late_labels import build_label_read_options, join_labels

    table = read_table(tables, build_read_options(model.schema, read_options))
    if labels is None:
        return table
    return join_labels(model, table, read_table(labels, build_label_read_options(model)))
