"""A fast path for CSV bodies with a header and one row.

Detecting a table's format takes about twenty times as long as encoding one row. This path takes
only valid bodies whose format is unambiguous, and a differential test compares it with the reader.
"""

import re
from functools import lru_cache
from math import nan

import numpy as np

from knnserve.io.csv_reader import detect_separator
from knnserve.schema.numeric import SIMPLE_NUMBER
from knnserve.schema.schema import Schema
from knnserve.utils.arrays import FloatArray
from knnserve.utils.text_normalization import normalize_text

_MAX_BODY_BYTES = 2**16
#: A line without quotes, other separators, or characters that the table reader removes.
_LINE = r'([^\x00-\x1f";|\ufeff\ud800-\udfff]+)'
_BODY = re.compile(rf"{_LINE}\r?\n{_LINE}(?:\r?\n)?")
_NUMERIC_ROW = re.compile(rf"(?:{SIMPLE_NUMBER.pattern}|)(?:,{SIMPLE_NUMBER.pattern}|,)*+")


def decode_single_row(schema: Schema, body: bytes) -> FloatArray | None:
    """Return valid values of shape (1, schema.width), or None if the table reader is needed."""
    if (
        len(body) >= _MAX_BODY_BYTES
        or schema.sentinels.has_declared_tokens
        or schema.has_wide_features
    ):
        return None
    if not (match := _BODY.fullmatch(body.decode(errors="surrogateescape"))):
        return None
    header, row = match.groups()
    cells = row.split(",")
    indices = _find_column_indices(schema.names, schema.ignored_columns, header)
    if not indices or len(cells) != header.count(",") + 1 or row == header:
        return None
    encoded: list[float | None]
    if schema.is_numeric and _NUMERIC_ROW.fullmatch(row):
        encoded = [float(cells[index] or nan) for index in indices]
    elif _has_unambiguous_format(header, row, cells):
        pairs = zip(schema.features, indices, strict=True)
        encoded = [feature.encode_csv_cell(cells[index]) for feature, index in pairs]
        if None in encoded:
            return None
    else:
        return None
    values = np.array([encoded])
    return None if schema.find_invalid(values).any() else values


def _has_unambiguous_format(header: str, row: str, cells: list[str]) -> bool:
    # A space may be padding or the separator.
    if ", " in f",{row}" or (
        " " in header and detect_separator([f"{header}\n", f"{row}\n"]) != ","
    ):
        return False
    # A point in any other kind of cell could imply that it is the thousands separator.
    return "." not in row or all(SIMPLE_NUMBER.fullmatch(cell) for cell in cells if "." in cell)


@lru_cache(16)
def _find_column_indices(
    feature_names: tuple[str, ...], ignored_names: tuple[str, ...], header: str
) -> list[int] | None:
    """Return each feature's column index if `header` has only known names, each exactly once."""
    indices = {
        name: index for index, name in enumerate(header.split(",")) if name == normalize_text(name)
    }
    if (
        len(indices) == header.count(",") + 1 > 1
        and {*feature_names} <= indices.keys() <= {*feature_names, *ignored_names}
        and not header.startswith(("#", "sep="))
    ):
        return [indices[name] for name in feature_names]
    return None
