"""The Arrow fast path for splitting large chunks of JSON Lines.

Lines that differ only in their scalars and flat arrays share a *template*. Arrow's JSON reader
would not preserve numbers as they were written, so Arrow's regular expression engine matches lines
to templates, and the offsets of the values follow from those of the colons. Python's `json` defines
the result, and the caller falls back to it if a chunk has other lines or too many templates.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from knnserve.io.arrow_strings import ArrowStrings
from knnserve.io.json_cells import decode_json, flatten_record, format_json_value
from knnserve.io.nested_columns import KeyPath
from knnserve.utils.arrays import BoolArray, IntArray, UInt8Array

#: Each template takes a pass over the lines that are still unmatched.
_MAX_TEMPLATE_COUNT = 16

# These only separate the first line's values from the rest. The patterns below check their grammar.
_STRING = rb'"(?:[^"\\]|\\.)*+"'
_VALUE = re.compile(
    rb'(?:(?<=":)|(?<=": ))(?:%b|[-+.\w]+|\[(?:%b|[-+.\w, ])*+\])' % (_STRING, _STRING)
)
_KEYS = re.compile(rb'(?:[ {},]*"[^":]*(?<!\\)": ?+)++|[ }]*')

_JSON_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_JSON_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_JSON_SCALAR = f"(?:{_JSON_STRING}|{_JSON_NUMBER}|null|true|false|NaN)"
_JSON_FLAT_ARRAY = rf"\[(?:{_JSON_SCALAR}(?:, ?{_JSON_SCALAR})*)?\]"


@dataclass(frozen=True)
class LineTemplate:
    """The literal text before, between and after the values of a line."""

    literals: tuple[bytes, ...]
    #: The indices of the values that are arrays. The others are scalars.
    array_indices: frozenset[int]

    @classmethod
    def from_line(cls, line: bytes) -> "LineTemplate | None":
        """Return the template of `line`, or None if it has nested arrays or unusual formatting."""
        literals = tuple(_VALUE.split(line))
        is_simple = len(literals) > 1 and all(map(_KEYS.fullmatch, literals))
        if not is_simple or not line.lstrip().startswith(b"{"):
            return None
        values = enumerate(_VALUE.findall(line))
        return cls(literals, frozenset(index for index, value in values if value.startswith(b"[")))

    def format_with_indices(self) -> str:
        """Return a line in which each value is its own index."""
        parts = (b"%b%d" % (literal, index) for index, literal in enumerate(self.literals[:-1]))
        return b"".join([*parts, self.literals[-1]]).decode()

    def find_value_spans(self, data: bytes) -> IntArray:
        """Return each value's start and stop offset in `data`, with shape (values, lines, 2).

        `data` must match the template. A string's span excludes its quotes, and a null's is empty.
        """
        text, leading = np.frombuffer(data, np.uint8), self.literals[:-1]
        line_ends = np.flatnonzero(text == ord("\n"))
        colons = np.flatnonzero(text == ord(":"))
        key_counts = np.array([literal.count(b":") for literal in leading])
        key_count = len(line_ends) * key_counts.sum()
        if len(colons) > key_count:
            # A key's colon directly follows a quote, unlike those of timestamps and URLs.
            colons = colons[text[colons - 1] == ord('"')]
        if len(colons) > key_count:
            # With escapes blanked out, a colon inside a string follows an odd number of quotes.
            blanked = data.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in data else data
            quotes = np.flatnonzero(np.frombuffer(blanked, np.uint8) == ord('"'))
            colons = colons[np.searchsorted(quotes, colons) & 1 == 0]
        # The last colon of each literal gives that literal's offset, with shape (values, lines).
        offsets = colons.reshape(len(line_ends), -1).T[key_counts.cumsum() - 1]
        offsets -= np.c_[[literal.rindex(b":") for literal in leading]]
        spans = np.empty((*offsets.shape, 2), np.int64)
        starts, stops = spans[..., 0], spans[..., 1]
        np.add(offsets, np.c_[[len(literal) for literal in leading]], out=starts)
        stops[:-1], stops[-1] = offsets[1:], line_ends - len(self.literals[-1])
        first_bytes = text[starts]
        is_string = first_bytes == ord('"')
        starts += is_string
        stops -= is_string
        np.copyto(stops, starts, where=first_bytes == ord("n"))
        return spans

    def match_lines(self, lines: ArrowStrings) -> BoolArray:
        """Return the mask of the `lines` that consist of the literals and valid JSON values."""
        import pyarrow

        *leading, last = (re.escape(literal.decode()) for literal in self.literals)
        line_pattern = "".join(
            literal + (_JSON_FLAT_ARRAY if index in self.array_indices else _JSON_SCALAR)
            for index, literal in enumerate(leading)
        )
        try:
            return lines.match_regex(rf"^{line_pattern}{last}\n$")
        except pyarrow.ArrowInvalid:  # The pattern exceeds the engine's size limit.
            return np.zeros(len(lines), bool)


@dataclass(frozen=True)
class _LineGroup:
    """The lines of a chunk that have one template."""

    lines: ArrowStrings
    #: The index of each line in the chunk.
    line_indices: IntArray
    template: LineTemplate
    #: The index of each column among the values of a line.
    value_indices: dict[KeyPath, int]

    @cached_property
    def _spans(self) -> IntArray:
        return self.template.find_value_spans(self.lines.data)

    def has_array(self, keys: KeyPath) -> bool:
        return self.value_indices.get(keys) in self.template.array_indices

    def extract_cells(self, keys: KeyPath) -> ArrowStrings:
        if keys not in self.value_indices:
            return ArrowStrings.from_offsets(b"", np.zeros(len(self.lines) + 1, np.int64))
        cells = ArrowStrings.from_spans(self.lines.data, self._spans[self.value_indices[keys]])
        if self.has_array(keys):
            return _format_arrays(cells)
        if not cells.has_any_byte(b"\\"):
            return cells
        return cells.transform_masked(
            cells.match_any_byte(b"\\"), lambda escaped: escaped.map_cells(_unescape_string)
        )


def _unescape_string(text: str) -> str:
    return format_json_value(decode_json(f'"{text}"'))


def _format_arrays(arrays: ArrowStrings) -> ArrowStrings:
    """Apply `format_json_value` to valid flat `arrays`, which keeps numbers as they are written."""
    if arrays.has_any_byte(b'"n'):  # There is a string or a null.
        return arrays.map_cells(lambda array: format_json_value(decode_json(array)))
    elements = arrays.apply_function("utf8_slice_codeunits", start=1, stop=-1)
    if elements.has_any_byte(b" "):
        elements = elements.apply_function("replace_substring", pattern=" ", replacement="")
    return elements.apply_function("replace_substring", pattern=",", replacement="; ")


@dataclass(frozen=True)
class TemplateChunk:
    """A chunk of valid JSON lines, grouped by template."""

    #: In order of first occurrence.
    groups: Sequence[_LineGroup]
    #: Shape (lines,): each line's index in `groups`.
    group_codes: UInt8Array

    @classmethod
    def from_lines(
        cls, data: bytes, group_codes: UInt8Array | None = None
    ) -> "TemplateChunk | None":
        """Group the lines in `data`, or return None to fall back.

        The `group_codes` from an earlier call on the same `data` skip the validation.
        """
        line_ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
        lines = ArrowStrings.from_offsets(data, np.append(0, line_ends))
        line_indices = np.arange(len(lines))
        codes = np.zeros(len(lines), np.uint8)
        groups = []
        for code in range(_MAX_TEMPLATE_COUNT):
            if not (template := LineTemplate.from_line(lines[0].encode()[:-1])):
                return None
            try:
                record = flatten_record(decode_json(template.format_with_indices()), ())
            except (ValueError, RecursionError):
                return None
            if group_codes is None:
                mask = template.match_lines(lines)
            else:
                mask = group_codes[line_indices] == code
            if not mask[0]:
                return None
            codes[line_indices[mask]] = code
            value_indices = {keys: int(index) for keys, index in record.items()}
            matches = lines if mask.all() else lines.apply_function("filter", mask)
            groups.append(_LineGroup(matches, line_indices[mask], template, value_indices))
            if matches is lines:
                # The caller keeps the codes of every chunk, so constant ones take no memory.
                return cls(groups, codes if code else np.broadcast_to(codes[0], len(codes)))
            lines, line_indices = lines.apply_function("filter", ~mask), line_indices[~mask]
        return None

    def __len__(self) -> int:
        return len(self.group_codes)

    def list_columns(self) -> list[KeyPath]:
        """Return the key paths that have a cell, in order of first occurrence."""
        return [*dict.fromkeys(keys for group in self.groups for keys in group.value_indices)]

    def count_values(self) -> int:
        return sum(len(group.lines) * len(group.value_indices) for group in self.groups)

    def inspect_column(self, keys: KeyPath) -> tuple[bool, bool]:
        """Return whether a cell is not empty, and whether an array occurs up to the first one."""
        has_value = self.extract_cells(keys).byte_lengths > 0
        first_index = has_value.argmax() if has_value.any() else len(self)
        return bool(has_value.any()), any(
            group.has_array(keys) and group.line_indices[0] <= first_index for group in self.groups
        )

    @cached_property
    def _line_order(self) -> IntArray:
        return np.argsort(np.concatenate([group.line_indices for group in self.groups]))

    def extract_cells(self, keys: KeyPath) -> ArrowStrings:
        import pyarrow

        parts = [group.extract_cells(keys) for group in self.groups]
        if len(parts) == 1:
            return parts[0]
        cells = ArrowStrings(pyarrow.concat_arrays([part.array for part in parts]))
        return cells.take(self._line_order)
