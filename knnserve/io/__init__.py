"""Table readers for delimited text, workbooks, Parquet, JSON, ARFF and DataFrames.

Imports are lazy to keep start-up fast: pandas is imported only for its DataFrames, pyarrow only for
other frames, Parquet or a long text file, and the `reader` module only on first use, since a loaded
model needs only the number and date parsers.
"""

from typing import TYPE_CHECKING

from knnserve.io.dataframe_parquet_reader import convert_frame_to_table
from knnserve.io.frames import Frame, collect_frame, collect_input, is_frame
from knnserve.io.options import ReadOptions
from knnserve.io.table import Column, Table

if TYPE_CHECKING:
    from knnserve.io.reader import read_table, stream_table

__all__ = [
    "Column",
    "Frame",
    "ReadOptions",
    "Table",
    "collect_frame",
    "collect_input",
    "convert_frame_to_table",
    "is_frame",
    "read_table",
    "stream_table",
]


def __getattr__(name: str) -> object:
    if name not in ("read_table", "stream_table"):
        raise AttributeError(name)
    from knnserve.io.reader import read_table, stream_table

    return read_table if name == "read_table" else stream_table
