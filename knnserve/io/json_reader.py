"""Reader for JSON Lines and JSON arrays of records, with nested objects flattened into columns."""

import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, filterfalse, islice, starmap
from typing import Any, TypeVar

import numpy as np

from knnserve.errors import TableError, TooLargeError, format_value
from knnserve.io.json_cells import JoinedList, decode_json, flatten_record, format_json_value
from knnserve.io.json_templates import TemplateChunk
from knnserve.io.nested_columns import (
    KeyPath,
    build_column_names,
    check_density,
    select_leaf_columns,
)
from knnserve.io.options import MAX_JSON_DOCUMENT_LENGTH, ReadOptions, check_column_count
from knnserve.io.row_source import ColumnarRows, EmptyFileError, LocationUnit, RowBlock, RowSource
from knnserve.io.text_decoding import BLOCK_CHARACTER_COUNT, LineReader, decode_lines
from knnserve.utils.arrays import UInt8Array
from knnserve.utils.parallel import map_with_prefetch
from knnserve.utils.text_normalization import normalize_text

#: A comment or a Markdown fence, on a separate line.
_COMMENT_REGEX = r"(?:#|//|```).*+"
_PREAMBLE_PATTERN = re.compile(rf"(?:\s*+{_COMMENT_REGEX})*+\s*+")
JSON_START_PATTERN = re.compile(_PREAMBLE_PATTERN.pattern + r'(\{\s*["}]|\[\s*(\{|\]\s*$))')

RecordIterator = Iterator[tuple[int, dict[KeyPath, str]]]
ResultT = TypeVar("ResultT")

_BLOCK_CELLS = 50_000


def open_json_source(lines: LineReader, options: ReadOptions) -> RowSource:
    """Scan the JSON records for their keys, and return a source of the flattened rows."""
    document = _read_document(lines, options.skip)

    unit: LocationUnit = "line" if document is None else "row"
    # The `group_codes` of each chunk, by its first line and checksum. The second pass validates a
    # chunk again only if the file has changed.
    validated_chunks: dict[tuple[int, int], UInt8Array] = {}
    skipped_lines: set[int] | None = set() if options.skip_invalid_json else None

    def validate_and_flatten(number: int, record: Any) -> tuple[int, dict[KeyPath, str]]:
        if not isinstance(record, dict):
            raise TableError(
                f"{lines.name}, {unit} {number}: expected an object as the record, "
                f"found {format_value(record)}. Encode each record as a JSON object."
            )
        return number, flatten_record(record, ())

    def iterate_chunks(
        convert: Callable[[int, TemplateChunk], ResultT],
    ) -> Iterator[ResultT | RecordIterator]:
        """Yield `convert(first_line, chunk)`, computed in threads, or else a chunk's records."""

        def parse_chunk(numbered_text: tuple[int, bytes | list[str]]) -> ResultT | RecordIterator:
            first_line, text = numbered_text
            if isinstance(text, bytes):
                chunk_id = first_line, zlib.crc32(text)
                if chunk := TemplateChunk.from_lines(text, validated_chunks.get(chunk_id)):
                    validated_chunks[chunk_id] = chunk.group_codes
                    return convert(first_line, chunk)
                text = decode_lines(text)
            records = _parse_json_lines(text, first_line, lines.name, skipped_lines)
            return starmap(validate_and_flatten, records)

        if document is not None:
            return iter([starmap(validate_and_flatten, enumerate(document, 1))])
        lines.seek_line(options.skip)
        head = [(lines.line_count + 1, lines.read_lines(BLOCK_CHARACTER_COUNT))]
        return map_with_prefetch(
            parse_chunk, chain(head, lines.iterate_chunks(lambda data, _: data))
        )

    # A key may first occur in the last record, so finding the columns needs a separate pass.
    has_value: dict[KeyPath, bool] = {}
    list_columns: set[KeyPath] = set()
    row_count = value_count = 0
    for chunk in iterate_chunks(lambda _, chunk: chunk):
        if isinstance(chunk, TemplateChunk):
            for keys in filterfalse(has_value.get, chunk.list_columns()):
                has_value[keys], is_list = chunk.inspect_column(keys)
                if is_list:
                    list_columns.add(keys)
            row_count += len(chunk)
            value_count += chunk.count_values()
            check_column_count(lines.name, len(has_value))
            continue
        for _, record in chunk:
            for keys, cell in record.items():
                if not has_value.get(keys):
                    has_value[keys] = bool(cell)
                    if isinstance(cell, JoinedList):
                        list_columns.add(keys)
            row_count += 1
            value_count += len(record)
            check_column_count(lines.name, len(has_value))
    if skipped_lines and len(skipped_lines) > row_count:
        raise TableError(
            f"{lines.name}, line {min(skipped_lines)}: this is not valid JSON, and nor are most "
            "of the lines. Write one JSON object on each line."
        )
    columns = select_leaf_columns(has_value)
    check_density(lines.name, row_count, len(columns), value_count)
    if not columns:
        raise EmptyFileError.from_name(lines.name)

    def extract_block(first_line: int, chunk: TemplateChunk) -> RowBlock:
        rows = ColumnarRows(list(map(chunk.extract_cells, columns)))
        return RowBlock(rows, first_line + np.arange(len(chunk)), 0.0)

    def iterate_blocks() -> Iterator[RowBlock]:
        for chunk in iterate_chunks(extract_block):
            if isinstance(chunk, RowBlock):
                yield replace(chunk, progress=lines.get_progress())
                continue
            while batch := list(islice(chunk, max(_BLOCK_CELLS // len(columns), 1))):
                rows = [[record.get(keys, "") for keys in columns] for _, record in batch]
                progress = batch[-1][0] / len(document) if document else lines.get_progress()
                yield RowBlock(rows, [number for number, _ in batch], progress)

    names = [
        normalize_text(format_json_value(name))
        for name in build_column_names(columns, options.expected_columns)
    ]
    messages = []
    if skipped_lines:
        messages.append(
            f"Lines that are not valid JSON were skipped: {len(skipped_lines):,}. The first is at "
            f"{lines.name}, line {min(skipped_lines)}."
        )
    return RowSource(
        lines.name,
        iterate_blocks,
        unit,
        messages=messages,
        decimal_separator=".",
        column_names=names,
        list_columns=[
            name for name, keys in zip(names, columns, strict=True) if keys in list_columns
        ],
    )


def _parse_json(text: str, name: str, first_line: int) -> Any:
    try:
        return decode_json(text)
    except json.JSONDecodeError as error:
        line, reason = first_line + error.lineno - 1, f"{error.msg} at character {error.colno}"
    except RecursionError:
        line, reason = first_line, "nested too deeply"
    raise TableError(f"{name}, line {line}: this is not valid JSON ({reason}). Fix or remove it.")


def _parse_json_lines(
    batch: list[str], first_line: int, name: str, skipped_lines: set[int] | None
) -> Iterator[tuple[int, Any]]:
    """Yield the numbered values. An invalid line raises, unless `skipped_lines` collects it."""
    for number, line in enumerate(batch, first_line):
        if line[0] == "{" or not _PREAMBLE_PATTERN.fullmatch(line):
            try:
                yield number, _parse_json(line.rstrip(), name, number)
            except TableError:
                if skipped_lines is None:
                    raise
                skipped_lines.add(number)


def _read_document(lines: LineReader, skip: int) -> list[Any] | None:
    """Return the records of a file that is one JSON value, or None for JSON Lines."""
    start = _strip_comments(lines.read_head(skip)).lstrip()
    first, _, rest = start.partition("\n")
    if first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{"):
        return None
    lines.seek_line(skip)
    text = lines.read_text(MAX_JSON_DOCUMENT_LENGTH + 1)
    if len(text) > MAX_JSON_DOCUMENT_LENGTH:
        raise TooLargeError(
            f"{lines.name}: expected at most {MAX_JSON_DOCUMENT_LENGTH:,} characters in one "
            "JSON value, found more. Write JSON Lines, with one record on each line."
        )
    value = _parse_json(_strip_comments(text), lines.name, skip + 1)
    if isinstance(value, list):
        return value
    arrays = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(arrays) == 1:
        return arrays[0]  # As in {"data": [...]}.
    if value and all(isinstance(member, dict | list) for member in value.values()):
        raise TableError(
            f"{lines.name}: expected an array of records, found one object of columns. "
            'From pandas, write it with to_json(orient="records").'
        )
    return [value]


def _strip_comments(text: str) -> str:
    return re.sub(rf"(?m)^{_COMMENT_REGEX}", "", text)
