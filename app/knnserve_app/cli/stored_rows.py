"""The `--row-store` option of the commands that read a row store."""

from pathlib import Path
from typing import Annotated

import typer

from knnserve_app.cli.output_files import check_output_is_not_input

RowStoreOption = Annotated[
    str | None,
    typer.Option(
        "--row-store",
        metavar="URL",
        envvar="KNNSERVE_ROW_STORE",
        help="Apply the changes in this row store: a SQLite file, or postgresql://...",
    ),
]


def check_output_is_not_store(output: Path, row_store: str | None) -> None:
    """Reject an `output` that would overwrite the SQLite file `row_store`."""
    if row_store is not None:
        check_output_is_not_input(output, {Path(row_store.removeprefix("sqlite:///")): "row store"})
