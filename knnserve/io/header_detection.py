"""Header detection: locating the column names and the first data row of a table."""

import re
from dataclasses import dataclass, field

from knnserve.errors import TableError, format_option, format_value
from knnserve.io.header_heuristics import (
    MAX_SEARCHED_ROWS,
    RowProfile,
    count_distinct_cells,
    count_non_empty_cells,
    get_used_width,
    is_preamble_row,
    match_subheader_rule,
)
from knnserve.io.multirow_header import (
    count_suspect_rows,
    find_header_span,
    is_complementary_header_row,
    make_header_error,
    merge_header_names,
)
from knnserve.io.number_parsing import is_number
from knnserve.io.options import ReadOptions, check_column_count
from knnserve.io.row_source import EmptyFileError, RowSource, TextRow
from knnserve.utils.text_normalization import normalize_column_name, normalize_text

#: The search for a model's column names stops after this many characters.
_MAX_SEARCHED_CHARACTERS = 200_000


@dataclass(frozen=True)
class HeaderLayout:
    """The result of header detection."""

    #: One name for each column, or "" for an unnamed column.
    column_names: list[str]
    #: The raw header row, or None if the table has no header.
    header: TextRow | None
    #: The index of the first data row among the non-empty rows.
    data_start_index: int
    messages: list[str]
    #: With `keep_all_rows`: the rule that each units row or ruled line matched, by line number.
    subheaders: dict[int, str] = field(default_factory=dict)
    #: Every row of the header, of which `header` is the first.
    header_rows: list[TextRow] = field(default_factory=list)


def detect_header_layout(
    rows: list[TextRow], line_numbers: list[int], source: RowSource, options: ReadOptions
) -> HeaderLayout:
    """Detect the header in `rows`, the first non-empty rows. Raise TableError if ambiguous."""
    if source.column_names:
        return HeaderLayout(source.column_names, None, 0, [])
    if not rows:
        raise EmptyFileError.from_name(source.name)
    check_column_count(source.name, max(map(len, rows)))
    profile = RowProfile(rows, line_numbers)
    span = None if options.header is False else find_header_span(rows, options)
    if span:
        index, has_header = span.start, True
    else:
        index, has_header = _locate_table_start(profile, source, options)
    if options.header_rows:
        span = _locate_header_rows(profile, index, options.header_rows, source)
    elif has_header and not span and not options.as_is:
        span = _find_complementary_rows(profile, index, options)
    span = span or range(index, index + 1)
    messages = []
    if span.start:
        messages.append(
            f"Skipped the rows above {source.location_unit} {line_numbers[span.start]}."
        )
    if has_header:
        return _build_header_layout(profile, span, messages, source, options)
    used_width = max(get_used_width(row[: profile.column_count]) for row in rows[span.start :])
    column_count = max(used_width, min(options.min_column_count or 0, profile.column_count))
    return HeaderLayout([""] * column_count, None, span.start, messages)


def _locate_table_start(
    profile: RowProfile, source: RowSource, options: ReadOptions
) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row is a header."""
    rows = profile.rows
    index = _find_expected_header(rows[:1] if options.as_is else rows, options)
    if index is not None:
        return index, True
    index = 0 if options.as_is else _find_first_table_row(profile, options)
    header_option = True if options.header_rows else options.header
    has_header = profile.is_header(index) if header_option is None else header_option
    if options.expected_columns and header_option is None:
        # No row has any of the model's column names, so assume the layout of its training table.
        has_header = options.min_column_count is None and has_header is not False
    if has_header is None:
        raise _make_ambiguous_header_error(profile, index, source)
    while (
        not has_header
        and index
        and (options.keep_all_rows or _is_sparse_data_row(rows[index - 1], profile))
    ):
        index -= 1
    return index, has_header


def _make_ambiguous_header_error(profile: RowProfile, index: int, source: RowSource) -> TableError:
    cells = ", ".join(map(format_value, profile.rows[index][:4]))
    texts = profile.partition_cells(profile.rows[index])[1]
    cause = f", since it has {format_value(texts[0])} in a numeric column" if texts else ""
    return TableError(
        f"{source.name}, {source.location_unit} {profile.line_numbers[index]}: "
        f"this row ({cells}, ...) could be column names or data{cause}. "
        f"Specify {format_option('header', True)} or {format_option('header', False)}."
    )


def _build_header_layout(
    profile: RowProfile, span: range, messages: list[str], source: RowSource, options: ReadOptions
) -> HeaderLayout:
    """Build the layout for the header rows in `span`, and append to `messages`."""
    rows, line_numbers = profile.rows, profile.line_numbers
    header_rows = rows[span.start : span.stop]
    if len(span) > 1:
        first_line, last_line = line_numbers[span.start], line_numbers[span.stop - 1]
        messages.append(f"Read {source.location_unit}s {first_line} to {last_line} as the header.")
    start = span.stop
    subheaders: dict[int, str] = {}
    while not options.as_is and start < min(len(rows) - 1, span.stop + 2):
        rule_name = match_subheader_rule(profile, start)
        if not rule_name:
            break
        if options.keep_all_rows:
            subheaders[line_numbers[start]] = rule_name
        else:
            messages.append(
                f"Skipped the {rule_name} on {source.location_unit} {line_numbers[start]}."
            )
        start += 1
    # With a model, a row that does not match its features gets a validation error instead.
    is_header_known = options.expected_columns or options.header_rows
    if not is_header_known and (suspect_count := count_suspect_rows(rows[start:], options)):
        location = f"{source.name}, {source.location_unit} {line_numbers[start]}"
        row_count = _count_rows_between(profile, span.start, start + suspect_count - 1, source) + 1
        raise make_header_error(location, rows[start], row_count)
    header = rows[span.start]
    merged_header = (
        merge_header_names(header_rows, options.expected_columns) if len(span) > 1 else header
    )
    names = _extract_column_names(merged_header, rows[start:], profile)
    return HeaderLayout(names, header, start - len(subheaders), messages, subheaders, header_rows)


def _find_complementary_rows(profile: RowProfile, index: int, options: ReadOptions) -> range | None:
    """Return the indices of two header rows if the one at `index` is incomplete by itself."""
    rows, header = profile.rows, profile.rows[index]
    if count_distinct_cells(header) == len(header):
        return None
    is_adjacent = index > 0 and profile.line_numbers[index - 1] + 1 == profile.line_numbers[index]
    if is_adjacent and is_complementary_header_row(header, rows[index - 1], is_below=False):
        return range(index - 1, index + 1)
    rows_below = rows[index + 1 :]
    # If only the first name is blank, that column is an index. With a model, an ambiguous row
    # gets a validation error instead.
    if (
        options.expected_columns
        or count_distinct_cells(header[1:]) == len(header) - 1
        or not rows_below
    ):
        return None
    if match_subheader_rule(profile, index + 1):
        return None
    is_header = is_complementary_header_row(header, rows_below[0], is_below=True)
    return (
        range(index, index + 2) if is_header and count_suspect_rows(rows_below, options) else None
    )


def _count_rows_between(profile: RowProfile, start: int, stop: int, source: RowSource) -> int:
    """Return the number of rows from index `start` up to `stop`, including empty rows."""
    line_break_count = sum(cell.count("\n") for row in profile.rows[start:stop] for cell in row)
    distance = profile.line_numbers[stop] - profile.line_numbers[start]
    return distance - line_break_count if source.location_unit == "line" else distance


def _locate_header_rows(
    profile: RowProfile, index: int, row_count: int, source: RowSource
) -> range:
    """Return the indices of the header of `row_count` rows that includes the row at `index`."""
    for start in range(index, max(index - row_count, -1), -1):
        stop = start + 1
        while (
            stop < len(profile.rows)
            and _count_rows_between(profile, start, stop, source) < row_count
        ):
            stop += 1
        # If the span ends in a data row, the row above it is a header row and not a title.
        if not start or profile.is_header(stop - 1) or _has_title_above(profile, start):
            break
    return range(start, stop)


def _has_title_above(profile: RowProfile, index: int) -> bool:
    """Return whether the row above `index` is evidently not part of the header."""
    row, previous_row = profile.rows[index], profile.rows[index - 1]
    distance = profile.line_numbers[index] - profile.line_numbers[index - 1]
    if distance > 1 + "".join(previous_row).count("\n"):
        return True
    return get_used_width(previous_row) == 1 and count_distinct_cells(row) < len(row)


def _find_expected_header(rows: list[TextRow], options: ReadOptions) -> int | None:
    """Return the index of the first row that best matches a model's column names, or None."""
    if options.header is False or not options.expected_columns:
        return None
    if set(rows[0]) <= set(options.expected_columns) and len(rows[0]) > 1:
        return 0
    expected_keys = set(map(normalize_column_name, options.expected_columns))
    best_index = None
    best_match_count = character_count = 0
    for index, row in enumerate(rows[:MAX_SEARCHED_ROWS]):
        match_count = len(expected_keys.intersection(map(normalize_column_name, set(row))))
        character_count += sum(map(len, row))
        if match_count > best_match_count:
            best_index, best_match_count = index, match_count
        if 2 * best_match_count > len(expected_keys) or character_count > _MAX_SEARCHED_CHARACTERS:
            break
    return best_index


def _find_first_table_row(profile: RowProfile, options: ReadOptions) -> int:
    """Return the index of the first row below any titles, comments and export metadata."""
    rows, line_numbers = profile.rows, profile.line_numbers
    searched_rows = rows[:MAX_SEARCHED_ROWS]
    index = next((i for i, row in enumerate(searched_rows) if profile.is_full_width(row)), 0)
    if options.header is False:
        return index
    for candidate_index in range(index + 1, min(len(rows) - 1, index + 12)):
        candidate = rows[candidate_index]
        if not profile.is_full_width(candidate) or match_subheader_rule(profile, candidate_index):
            continue
        if profile.partition_cells(candidate)[0] or not profile.is_header(candidate_index):
            if count_non_empty_cells(candidate) > 2 or profile.column_count <= 2:
                break
            continue
        if not is_preamble_row(profile, index, candidate_index):
            break
        index = candidate_index
    is_adjacent = index > 0 and line_numbers[index - 1] == line_numbers[index] - 1
    if is_adjacent and profile.is_header(index) is False:
        # A header with the wrong number of names must cause an error, not be skipped as a title.
        previous_row = rows[index - 1]
        if (
            count_non_empty_cells(previous_row) > 1
            and not previous_row[0].startswith("#")
            and not any(map(is_number, previous_row))
        ):
            return index - 1
    return index


def _is_sparse_data_row(row: TextRow, profile: RowProfile) -> bool:
    """Return whether a row with many empty cells still matches the table's column types."""
    numbers, texts = profile.partition_cells(row)
    return len(numbers) > len(texts) and not row[0].startswith("#")


def _extract_column_names(
    header: TextRow, data_rows: list[TextRow], profile: RowProfile
) -> list[str]:
    """Normalize `header`, removing a comment prefix and any unnamed, empty trailing columns."""
    names = list(map(normalize_text, header))
    if names[0] == "#" and len(names) == profile.column_count + 1:
        del names[0]
    names[0] = re.sub(r"^# (?!of )", "", names[0])
    if len(names) == profile.column_count - 1 and _has_row_names(data_rows, profile):
        names.insert(0, "")
    if names[-1]:
        return names
    used_width = max((get_used_width(row[: len(names)]) for row in data_rows), default=0)
    return names[: max(get_used_width(names), used_width)]


def _has_row_names(rows: list[TextRow], profile: RowProfile) -> bool:
    """Return whether the first column holds row names, which R writes without a header cell."""
    cells = [row[0].strip() for row in rows]
    if len(rows) < 3 or len(set(cells)) < len(rows) or not any(row[-1].strip() for row in rows):
        return False
    if 0 not in profile.numeric_indices:
        return True
    return all(map(str.isdecimal, cells)) and cells == sorted(cells, key=lambda n: (len(n), n))
