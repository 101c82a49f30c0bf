"""Headers that span several rows: detecting them, and merging their rows into column names."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain, zip_longest

from knnserve.errors import TableError, format_option, format_value
from knnserve.io.number_parsing import NumberFormat, is_missing_cell, is_number
from knnserve.io.options import ReadOptions
from knnserve.io.row_source import TextRow
from knnserve.utils.text_normalization import normalize_text

#: How many rows from the top are searched for a multi-row header.
_SEARCHED_ROWS = 12
_MAX_SUSPECT_ROWS = 4
#: How many rows describe a column's values, and the fewest that are sufficient.
_SAMPLE_ROWS, _MIN_SAMPLE_ROWS = 300, 10
_QUALTRICS_ID = '{"ImportId":', "{'ImportId':"
_SURVEYMONKEY_LABELS = frozenset({"Response", "Open-Ended Response"})
_ORANGE_TYPE = re.compile(r"discrete|continuous|string|time|basket|[dcst]|\S+( \S+)+|")
_ORANGE_FLAGS = frozenset({"class", "meta", "ignore", "weight", "c", "m", "i", "w"})


def get_cell_set(row: Sequence[str]) -> set[str]:
    """Return the distinct non-empty cells of `row`, normalized."""
    return set(map(normalize_text, row)) - {""}


def find_header_span(rows: list[TextRow], options: ReadOptions) -> range | None:
    """Return the row indices of a header that matches the model's or a known export format."""
    for index in range(1, min(len(rows), _SEARCHED_ROWS)):
        if _matches_training_header(rows[index - 1 : index + _SEARCHED_ROWS], options):
            return range(index - 1, index - 1 + len(options.expected_header))
    if options.as_is:
        return None
    for index in range(1, min(len(rows), _SEARCHED_ROWS)):
        if len(rows[index]) < 2:
            continue
        if rows[index][0].startswith(_QUALTRICS_ID):
            has_questions = index > 1 and len(rows[index - 2]) == len(rows[index])
            return range(index - 1 - has_questions, index + 1)
        if _is_surveymonkey_row(rows, index, options):
            return range(index - 1, index + 1)
        if row_count := _count_orange_rows(rows, index, options):
            return range(index - 1, index + row_count)
    return None


def _matches_training_header(rows: list[TextRow], options: ReadOptions) -> bool:
    """Return whether `rows` starts with the training header, possibly without some columns."""
    if not 1 < len(options.expected_header) <= len(rows):
        return False
    for level, (row, expected) in enumerate(zip(rows, options.expected_header, strict=False)):
        cells = get_cell_set(row)
        if 2 * len(cells.intersection(expected)) < len(expected):
            return False
        if level and not cells.issubset(expected):
            return False
    return True


def _is_data_value(rows: list[TextRow], index: int, tokens: set[str], options: ReadOptions) -> bool:
    """Return whether one of `tokens` is a model's category or recurs in its column."""
    if not tokens.isdisjoint(chain.from_iterable(options.known_categories)):
        return True
    row = rows[index]
    columns = [column for column, cell in enumerate(row) if cell in tokens]
    other_rows = (other for other in rows[index + 1 :] if other != row)
    return any(other[c : c + 1] == [row[c]] for other in other_rows for c in columns)


def _is_surveymonkey_row(rows: list[TextRow], index: int, options: ReadOptions) -> bool:
    """Match SurveyMonkey's second header row: blank under the id, "Response" under questions."""
    question_row, row = rows[index - 1], rows[index]
    if row[0] not in ("", question_row[0]) or _SURVEYMONKEY_LABELS.isdisjoint(row):
        return False
    pairs = list(zip(question_row, row, strict=False))
    labels = [cell for question, cell in pairs if question and cell in _SURVEYMONKEY_LABELS]
    has_matrix = any(cell and not question for question, cell in pairs[1:])
    has_evidence = len(labels) + has_matrix > 1 or labels == ["Open-Ended Response"]
    return has_evidence and not _is_data_value(rows, index, set(labels), options)


def _count_orange_rows(rows: list[TextRow], index: int, options: ReadOptions) -> int:
    """Return 1 for Orange's row of column types at `index`, 2 if flags follow it, else 0."""
    if not all(map(_ORANGE_TYPE.fullmatch, rows[index])):
        return 0
    types = get_cell_set(rows[index]) & {"discrete", "continuous"}
    flags = get_cell_set(rows[index + 1]) if index + 1 < len(rows) else set()
    has_flags = bool(flags) and flags <= _ORANGE_FLAGS
    if has_flags and "class" in flags and not _is_data_value(rows, index + 1, {"class"}, options):
        return 2
    is_header = types and rows[index].count("") < len(rows[index]) - 1
    return 1 + has_flags if is_header and not _is_data_value(rows, index, types, options) else 0


def is_complementary_header_row(header: TextRow, other: TextRow, *, is_below: bool) -> bool:
    """Return whether the adjacent row `other` names columns that `header` does not name uniquely.

    `is_below` is True if `other` follows `header`, and False if it precedes it.
    """
    if len(other) != len(header) or other[0].startswith("#") or any(map(is_number, other)):
        return False
    other_count = len(get_cell_set(other))
    names = [name for name in map(normalize_text, header) if name]
    # A blank first name is usually an index, which export metadata above it does not name.
    pairs = list(zip(header, other, strict=True))[0 if other_count > 2 else 1 :]
    has_name_for_blank = any(cell.strip() and not name.strip() for name, cell in pairs)
    if other_count < 2 or not (has_name_for_blank or len(set(names)) < len(names)):
        return False
    rows = [header, other] if is_below else [other, header]
    merged = [name for name in merge_header_names(rows) if name]
    return len(set(merged)) == len(merged)


def merge_header_names(header: Sequence[TextRow], expected_columns: Sequence[str] = ()) -> TextRow:
    """Return one name for each column. A name in a model's `expected_columns` takes precedence.

    If the first row names every column, its names are used. Otherwise a column takes its lowest
    cell if that is unique, and else all its cells, joined as in "Question - Option".
    """
    columns = list(map(_clean_header_column, zip_longest(*header, fillvalue="")))
    top_names = [cells[0] for cells in columns]
    lowest_names = [next(filter(None, reversed(cells)), "") for cells in columns]
    top_counts, lowest_counts = Counter(top_names), Counter(lowest_names)
    is_top_complete = all(cells[0] or not any(cells) for cells in columns)
    names, previous, expected_names = [], [""] * len(header), set(expected_columns)
    for cells, top, lowest in zip(columns, top_names, lowest_names, strict=True):
        # A cell that is merged across columns is stored only in the first of them.
        level = next((level for level, cell in enumerate(cells) if cell), 0)
        previous = previous[:level] + cells[level:]
        joined = " - ".join(dict.fromkeys(filter(None, previous)))
        if is_top_complete:
            name = top if top_counts[top] == 1 else joined
        else:
            name = lowest if lowest_counts[lowest] == 1 else joined
        names.append(next(filter(expected_names.__contains__, (name, joined, lowest, top)), name))
    return names


def _clean_header_column(cells: tuple[str, ...]) -> list[str]:
    """Normalize one column's header cells, and blank those that do not distinguish columns."""
    top, *lower = map(normalize_text, cells)
    labels = _SURVEYMONKEY_LABELS if top else ()
    return [top, *("" if c in labels or c.startswith(_QUALTRICS_ID) else c for c in lower)]


def count_suspect_rows(rows: list[TextRow], options: ReadOptions) -> int:
    """Return how many of the first data `rows` resemble further header rows."""
    if options.as_is or len(rows) < _MAX_SUSPECT_ROWS + _MIN_SAMPLE_ROWS:
        return 0
    count = _count_unmatched_rows(rows, _MAX_SUSPECT_ROWS, options)
    # The second pass also compares them with the data rows that the first pass excluded.
    return count and _count_unmatched_rows(rows, count, options)


def _count_unmatched_rows(rows: list[TextRow], limit: int, options: ReadOptions) -> int:
    # Concatenated files repeat their header rows.
    sample = [row for row in rows[limit:_SAMPLE_ROWS] if row not in rows[: min(limit, 2)]]
    columns = list(zip_longest(*sample, fillvalue=""))
    count = 0
    while count < limit and _is_suspect_row(rows[count], columns, options):
        count += 1
    return count


def _is_suspect_row(row: TextRow, columns: list[tuple[str, ...]], options: ReadOptions) -> bool:
    """Return whether no cell of `row` matches its column, and several conflict with theirs."""
    conflicts = []
    for cell, column in zip(map(str.strip, row), columns, strict=False):
        if is_missing_cell(cell):
            continue
        values = [value.strip() for value in column if not is_missing_cell(value)]
        distinct = set(values)
        if distinct == {cell}:
            continue  # A checkbox column repeats the option that its header names.
        if (
            cell in distinct
            or is_number(cell)
            or options.sentinels.parse_cell(cell, NumberFormat())[0]
        ):
            return False
        is_categorical = 5 * len(distinct) <= len(values) and len(distinct) <= 20
        has_digit_in_every_value = all(any(map(str.isdigit, value)) for value in distinct)
        is_numeric = 2 * sum(map(is_number, values[:15])) > len(values[:15])
        if values and (is_categorical or is_numeric):
            conflicts.append((cell, is_numeric))
        elif values and has_digit_in_every_value and not any(map(str.isdigit, cell)):
            conflicts.append((cell, False))
    if len(set(conflicts)) == 1 and conflicts[0][1] and all(map(str.strip, row)):
        return False  # A single token in numeric columns, such as "ND", has a separate error.
    return len(conflicts) >= 2 or (len(conflicts) == 1 and 2 * len(get_cell_set(row)) < len(row))


def make_header_error(location: str, row: TextRow, header_row_count: int) -> TableError:
    """Build the error for a `row` that may belong to a header of `header_row_count` rows."""
    cells = ", ".join(map(format_value, [cell for cell in row if cell.strip()][:4]))
    return TableError(
        f"{location}: this row ({cells}) does not match the rows below it, and looks like part "
        f"of the header. Specify {format_option('header_rows', header_row_count)} if it is, or "
        f"{format_option('header_rows', 1)} if it is a sample."
    )
