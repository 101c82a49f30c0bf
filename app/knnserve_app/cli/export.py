"""The `knnserve export` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from knnserve.utils.atomic_write import check_writable, is_stream, write_atomically
from knnserve.utils.text_normalization import format_count
from knnserve_app.cli import options
from knnserve_app.cli.output_files import (
    check_output_is_not_input,
    read_input_restrictions,
    resolve_table_output,
)
from knnserve_app.cli.stored_rows import RowStoreOption, check_output_is_not_store
from knnserve_app.console import stderr_console

if TYPE_CHECKING:
    import pandas as pd


def export(
    model: options.ModelArgument,
    row_store: RowStoreOption = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .csv or .parquet file. Default: CSV on standard output.",
        ),
    ] = None,
) -> None:
    """Write a model's reference rows as a labelled table."""
    output = resolve_table_output(output, [".csv", ".parquet"])
    check_output_is_not_input(output, {model: "model"})
    check_output_is_not_store(output, row_store)
    check_writable(output)

    from knnserve.persistence.model_file import load_without_index

    frame = load_without_index(model).export_rows(row_store=row_store)
    restrictions = read_input_restrictions([model], has_row_store=row_store is not None)
    with write_atomically(output, restrictions) as temp_path, temp_path.open("wb") as file:
        if output.suffix.lower() == ".parquet":
            frame.to_parquet(file, index=False)
        else:
            _write_frame_as_csv(frame, file)
    if not is_stream(output):
        stderr_console.print(f"Saved {format_count(len(frame), 'row')} to {output}.")


def _write_frame_as_csv(frame: "pd.DataFrame", file: BinaryIO) -> None:
    import numpy as np

    from knnserve.io import convert_frame_to_table
    from knnserve.responses.dictionary_column import DictionaryColumn
    from knnserve_app.batch.csv_output import encode_csv_chunk, write_csv

    *columns, id_column = convert_frame_to_table(frame).columns
    row_ids = DictionaryColumn(list(id_column.to_strings()), np.arange(len(frame)))
    write_csv([encode_csv_chunk(columns, {}, {id_column.name: row_ids})], file)
