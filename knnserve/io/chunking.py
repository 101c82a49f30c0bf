"""Conversion of a row source to table chunks of bounded size.

The header and the number formats are detected on the first rows (the head), so that the result
does not depend on where the chunk boundaries are.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from operator import contains

import numpy as np

from knnserve.errors import format_option
from knnserve.io.arrow_strings import ArrowStrings
from knnserve.io.footer_detection import (
    MAX_FOOTER_ROWS,
    FooterCandidate,
    detect_footer,
    has_footer_label,
)
from knnserve.io.header_detection import HeaderLayout, detect_header_layout
from knnserve.io.header_heuristics import get_used_width
from knnserve.io.number_parsing import NumberFormat, infer_number_formats
from knnserve.io.options import ReadOptions
from knnserve.io.output_escaping import (
    NON_SAMPLE_PREFIX,
    find_error_columns,
    is_knnserve_output,
    unescape_table,
)
from knnserve.io.row_source import ColumnarRows, RowBlock, RowSource, TextRow
from knnserve.io.table import Column, DeclaredType, Table
from knnserve.utils.arrays import IntArray
from knnserve.utils.text_normalization import make_default_column_name

_HEAD_ROWS = 1000
_HEAD_CELLS = 100_000
#: Bounds the memory of a head that consists mostly of empty rows.
_HEAD_LINES = 200_000
_CHUNK_ROWS = 100


@dataclass(frozen=True)
class _ParseContext:
    """The inputs and detection results that all chunks of a table use."""

    source: RowSource
    options: ReadOptions
    layout: HeaderLayout
    number_formats: list[NumberFormat]
    #: The line numbers of the first two samples.
    first_sample_lines: list[int]
    #: The rule that each retained non-sample row matched, by line number.
    non_samples: dict[int, str]


def iterate_table_chunks(source: RowSource, options: ReadOptions) -> Iterator[Table]:
    """Yield the data rows of `source` in chunks. There is at least one, which may be empty."""
    blocks = source.read_blocks()
    head = _read_head_block(blocks, source, options)
    rows, line_numbers = _drop_empty_rows(head, source).to_lists()
    context = _build_parse_context(rows, line_numbers, source, options)
    layout = context.layout
    header_end_line = line_numbers[layout.data_start_index - 1] if layout.data_start_index else 0
    messages = source.messages + layout.messages
    skipped_count = layout.data_start_index - len(layout.header_rows)
    pending = _select_rows(head[bisect_right(head.line_numbers, header_end_line) :], context)
    for raw_block in blocks:
        block = _select_rows(raw_block, context)
        # The last rows stay buffered until more rows follow, since they may be a footer.
        if len(pending.line_numbers) >= _CHUNK_ROWS and len(block.line_numbers) >= _CHUNK_ROWS:
            ready, pending = pending, block
        elif len(pending.line_numbers) >= 2 * _CHUNK_ROWS:
            ready, pending = (
                pending[: -2 * MAX_FOOTER_ROWS],
                pending[-2 * MAX_FOOTER_ROWS :] + block,
            )
        else:
            pending += block
            continue
        yield _build_table(ready, context, messages, skipped_count)
        messages, skipped_count = [], 0
    non_empty = _drop_empty_rows(pending, source)
    footer_rules = _detect_footer_rules(non_empty, context)
    footer_size = len(footer_rules)
    if footer_rules and options.keep_all_rows:
        rules_by_line = zip(
            map(int, non_empty.line_numbers[-footer_size:]), footer_rules, strict=True
        )
        # A valid sample can equal the column sums, so only a label disqualifies a row.
        labeled_rules = {line: rule for line, rule in rules_by_line if rule != "sums"}
        context = replace(context, non_samples=context.non_samples | labeled_rules)
    elif footer_rules:
        description = " and ".join(dict.fromkeys(footer_rules))
        location = f"{source.location_unit} {pending.line_numbers[-footer_size]}"
        messages = [*messages, f"Skipped the {description} from {location} on."]
        pending = pending[:-footer_size]
        skipped_count += footer_size
    yield _build_table(replace(pending, progress=1.0), context, messages, skipped_count)


def _build_parse_context(
    rows: list[TextRow], line_numbers: list[int], source: RowSource, options: ReadOptions
) -> _ParseContext:
    """Detect the header and the number formats from the non-empty `rows` of the head."""
    layout = detect_header_layout(rows[:_HEAD_ROWS], line_numbers, source, options)
    sample_start = layout.data_start_index + len(layout.subheaders)
    samples = rows[sample_start:][:_HEAD_ROWS]
    width = len(layout.column_names)
    columns = list(zip(*(row[:width] for row in samples if len(row) >= width), strict=True))
    number_formats = infer_number_formats(
        columns or [()] * width,
        source.separator,
        options.decimal or source.decimal_separator,
        has_decimal_option=not source.is_request,
    )
    first_lines = line_numbers[sample_start:][:2]
    return _ParseContext(source, options, layout, number_formats, first_lines, layout.subheaders)


def _drop_empty_rows(block: RowBlock, source: RowSource) -> RowBlock:
    """Drop empty rows, except in a format such as JSON, where an empty record is a sample."""
    return block if source.column_names else block.drop_empty_rows()


def _select_rows(block: RowBlock, context: _ParseContext) -> RowBlock:
    """Drop empty rows from `block`. With `keep_all_rows`, rows of missing values remain."""
    if not context.options.keep_all_rows or context.source.column_names:
        return _drop_empty_rows(block, context.source)
    if len(context.layout.column_names) > 1:
        return block.drop_empty_rows(keep_delimited=True)
    # In a table with one column, a blank line is a row with a missing value.
    if isinstance(block.rows, ColumnarRows):
        return block
    return replace(block, rows=[row or [""] for row in block.rows])


def _read_head_block(
    blocks: Iterator[RowBlock], source: RowSource, options: ReadOptions
) -> RowBlock:
    """Read the head. Retained empty rows do not count towards its size."""
    head = RowBlock([], [], 0.0)
    row_count = 0
    for block in blocks:
        non_empty = _drop_empty_rows(block, source)
        head += block if options.keep_all_rows else non_empty
        row_count += len(non_empty.line_numbers)
        if row_count > _HEAD_ROWS or len(head.line_numbers) > _HEAD_LINES:
            break
        if row_count > 5 and sum(map(len, head.rows)) > _HEAD_CELLS:
            break
    return head


def _detect_footer_rules(last_block: RowBlock, context: _ParseContext) -> list[str]:
    """Return the name of the matching rule for each footer row at the end of `last_block`."""
    source, first_lines = context.source, context.first_sample_lines
    if (
        context.options.as_is
        or source.column_names
        or min(len(last_block.line_numbers), len(first_lines)) < 2
    ):
        return []
    rows, line_numbers = last_block[-4 * MAX_FOOTER_ROWS :].to_lists()
    # A preceding empty row is evidence of a footer only if the samples are not double-spaced.
    is_single_spaced = first_lines[1] - first_lines[0] == 1
    candidates = []
    for index in range(max(len(rows) - MAX_FOOTER_ROWS, 1), len(rows)):
        # A quoted cell may span several lines.
        previous_line_count = 1 + "".join(rows[index - 1]).count("\n")
        is_separated = line_numbers[index] - line_numbers[index - 1] > previous_line_count
        candidates.append(
            FooterCandidate(rows[index], context.number_formats, is_single_spaced and is_separated)
        )
    if context.options.keep_all_rows and not any(map(has_footer_label, candidates)):
        return []  # A row of sums would be retained anyway.

    def reread_samples(excluded_count: int) -> Iterator[list[Sequence[str]]]:
        for raw_block in source.read_blocks():
            block = _drop_empty_rows(raw_block, source)
            start = bisect_left(block.line_numbers, first_lines[0])
            end = bisect_left(block.line_numbers, line_numbers[-excluded_count])
            samples = block[start:end] if end - start < len(block.line_numbers) else block
            yield [column.to_string_sequence() for column in _build_table(samples, context).columns]

    return detect_footer(
        candidates,
        rows[: max(len(rows) - MAX_FOOTER_ROWS, 5)],
        read_rows_above=reread_samples,
        known_categories=map(str, chain.from_iterable(context.options.known_categories)),
    )


def _build_table(
    block: RowBlock, context: _ParseContext, messages: Sequence[str] = (), skipped_count: int = 0
) -> Table:
    """Convert `block` to columns, recording an error for each malformed or non-sample row."""
    source, layout, options = context.source, context.layout, context.options
    line_numbers = block.line_numbers
    width = len(layout.column_names)
    cells: Sequence[Sequence[str]] = []
    row_errors: dict[int, str] = {}
    raw_lines = None
    if isinstance(block.rows, ColumnarRows) and _has_expected_width(block.rows, width):
        cells = block.rows.columns[:width]
        raw_lines = block.rows.raw_lines if len(block.rows.columns) == width else None
    error_columns = [] if options.as_is else find_error_columns(layout.column_names)
    if not cells or _can_have_non_samples(cells, line_numbers, context, error_columns):
        raw_lines = None
        rows, line_numbers = block.to_lists()
        non_samples = _find_non_samples(rows, line_numbers, context, error_columns)
        if non_samples and not options.keep_all_rows:
            sample_mask = [index not in non_samples for index in range(len(rows))]
            rows = list(compress(rows, sample_mask))
            line_numbers = list(compress(line_numbers, sample_mask))
            non_samples = {}
        for index, row in enumerate(rows):
            if len(row) != width:
                rows[index], error = _resize_row(row, width, source.separator)
                if error:
                    row_errors[index] = error
        cells = list(zip(*rows, strict=True)) or [()] * width
        row_errors |= non_samples
    declared_types: dict[str, DeclaredType] = {
        **dict.fromkeys(source.categorical_columns, "category"),
        **dict.fromkeys(source.list_columns, "list"),
    }
    columns = [
        Column(
            name or make_default_column_name(index),
            cells[index],
            context.number_formats[index],
            bool(name),
            declared_types.get(name),
        )
        for index, name in enumerate(layout.column_names)
    ]
    table = Table(
        source.name,
        columns,
        np.array(line_numbers, dtype=np.int64),
        source.location_unit,
        has_header=bool(layout.header or source.column_names),
        sentinels=options.sentinels.record_header(layout.header_rows),
        row_errors=row_errors,
        messages=list(messages),
        skipped_row_count=skipped_count + len(block.line_numbers) - len(line_numbers),
        as_is=options.as_is,
        progress=block.progress,
        raw_lines=raw_lines,
    )
    return (
        unescape_table(table)
        if layout.header and is_knnserve_output(layout.column_names)
        else table
    )


def _can_have_non_samples(
    columns: Sequence[Sequence[str]],
    line_numbers: list[int] | IntArray,
    context: _ParseContext,
    error_columns: list[int],
) -> bool:
    """Apply a column-wise pre-check, which is faster than `_find_non_samples`."""
    if context.options.as_is:
        return False
    return bool(
        any(all(map(contains, columns, row)) for row in context.layout.header_rows)
        or (context.non_samples and np.isin(list(context.non_samples), line_numbers).any())
        or any(
            ArrowStrings.from_strings(columns[index]).match_regex(f"^{NON_SAMPLE_PREFIX}").any()
            for index in error_columns
        )
    )


def _find_non_samples(
    rows: list[TextRow], line_numbers: list[int], context: _ParseContext, error_columns: list[int]
) -> dict[int, str]:
    """Return the error of each row that is not a sample, by row index."""
    if context.options.as_is:
        return {}
    remedy = "Remove it"
    if not context.source.is_request:
        remedy += f", or give {format_option('as_is', True)}"
    errors = {}
    for index, (row, line_number) in enumerate(zip(rows, line_numbers, strict=True)):
        # Concatenated files repeat their header.
        is_header = row in context.layout.header_rows
        if rule_name := "repeated header" if is_header else context.non_samples.get(line_number):
            errors[index] = f"{NON_SAMPLE_PREFIX}{rule_name}. {remedy}"
    for column_index in error_columns:
        errors |= {
            index: row[column_index]
            for index, row in enumerate(rows)
            if column_index < len(row) and row[column_index].startswith(NON_SAMPLE_PREFIX)
        }
    return errors


def _has_expected_width(rows: ColumnarRows, width: int) -> bool:
    """Return whether `rows` has `width` columns, ignoring empty ones from trailing separators."""
    return len(rows.columns) >= width and not any(extra.data for extra in rows.columns[width:])


def _resize_row(row: TextRow, width: int, separator: str | None) -> tuple[TextRow, str | None]:
    """Return `row` resized to `width` cells, and an error if its cells may be misaligned."""
    if len(row) < width:
        error = f"expected {width} cells, found {len(row)}. Add the missing ones, empty if unknown"
        return row + [""] * (width - len(row)), error
    if not "".join(row[width:]).strip():
        return row[:width], None
    if separator == "\t" and len(non_empty := list(filter(str.strip, row))) == width:
        return non_empty, None  # Tabs were repeated to align the columns.
    remedy = "Quote any cell that contains the separator, or remove the extra cells"
    # The extra cells are merged into the last one, so that bulk scoring outputs all of its input.
    last_cell = (separator or " ").join(row[width - 1 :])
    error = f"expected {width} cells, found {get_used_width(row)}. {remedy}"
    return [*row[: width - 1], last_cell], error
