"""Reversible escaping of CSV cells that a spreadsheet would evaluate as formulas.

Only the CSV output of `knnserve predict`, `audit` and `export` is unescaped when it is read as
input. In any other table, a leading apostrophe is part of the value.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from knnserve.io.arrow_strings import ArrowStrings
from knnserve.io.number_parsing import is_number
from knnserve.io.table import Table

_FORMULA = re.compile(r"[\t\r]|\s*(?:=|[-+@]\s*\S)")


def escape_formula(text: str) -> str:
    """Prefix a formula with an apostrophe.

    Text that already looks escaped, such as `'-ve`, gets a second apostrophe, so that
    `unescape_formula` restores every value.
    """
    return "'" + text if _requires_escape(text) else text


def unescape_formula(text: str) -> str:
    """Invert `escape_formula`. Other leading apostrophes, as in `'90s`, are preserved."""
    return text[1:] if text.startswith("'") and _requires_escape(text) else text


def _requires_escape(text: str) -> bool:
    unprefixed = text.lstrip("'")
    return bool(_FORMULA.match(unprefixed)) and not is_number(unprefixed)


#: The prefix of the error of a totals row, a footnote or another row that is not a sample.
NON_SAMPLE_PREFIX = "not a sample: "

#: The column in which `export` writes each row's ID.
EXPORTED_ID_COLUMN = "knnserve_id"

#: Columns that `predict`, `audit` and `export`, respectively, always add.
_ADDED_COLUMN_SETS = (
    frozenset({"prediction", "novelty", "outlier"}),
    frozenset({"suggested", "doubt", "suspect"}),
    frozenset({EXPORTED_ID_COLUMN}),
)
_ERROR_COLUMN_PATTERN = re.compile(r"error(_\d+)?")


def is_knnserve_output(column_names: Sequence[str]) -> bool:
    """Return whether `column_names` include the columns that one of knnserve's commands adds."""
    return any(column_set.issubset(column_names) for column_set in _ADDED_COLUMN_SETS)


def find_error_columns(column_names: Sequence[str]) -> list[int]:
    """Return the indices of the `error` columns, if `predict` wrote the table."""
    if not any(column_set.issubset(column_names) for column_set in _ADDED_COLUMN_SETS[:2]):
        return []
    return [
        index for index, name in enumerate(column_names) if _ERROR_COLUMN_PATTERN.fullmatch(name)
    ]


def unescape_table(table: Table) -> Table:
    """Remove the formula escapes from the cells and column names."""
    columns = [
        replace(
            column,
            name=unescape_formula(column.name),
            cells=_unescape_cells(column.to_string_sequence()),
        )
        for column in table.columns
    ]
    return replace(table, columns=columns, raw_lines=None)


def _unescape_cells(cells: Sequence[str]) -> Sequence[str]:
    if isinstance(cells, ArrowStrings):
        return cells.transform_masked(
            cells.match_first_byte(b"'"), lambda escaped: escaped.map_cells(unescape_formula)
        )
    return list(map(unescape_formula, cells))
