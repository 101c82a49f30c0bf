"""Conversion of JSON values to text cells."""

import json
from typing import Any

from knnserve.io.nested_columns import MAX_NESTING_DEPTH, KeyPath

# Numbers are decoded as strings, as in CSV, so that a long id loses no digits.
decode_json = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode


class JoinedList(str):
    """The cell of a flat JSON array."""


def flatten_record(record: dict[str, Any], prefix: KeyPath) -> dict[KeyPath, str]:
    """Return the cell of each value in `record`, by its key path after `prefix`."""
    cells = {}
    for key, value in record.items():
        if type(value) is str and value.isprintable():
            cells[*prefix, key] = value
        elif isinstance(value, dict) and len(prefix) + 1 < MAX_NESTING_DEPTH:
            cells |= flatten_record(value, (*prefix, key))
        else:
            cells[*prefix, key] = format_json_value(value)
    return cells


def format_json_value(value: object) -> str:
    """Format `value` as a cell. A flat list is joined with semicolons, and null becomes empty."""
    if not isinstance(value, str):
        if isinstance(value, list) and (element_types := set(map(type, value))).isdisjoint(
            (dict, list)
        ):
            elements = value if element_types == {str} else map(format_json_value, value)
            return JoinedList(format_json_value("; ".join(elements)))
        value = "" if value is None else json.dumps(value, ensure_ascii=False)
    # JSON escapes can encode a NUL or a lone surrogate, neither of which a cell may contain.
    return (
        value if value.isprintable() else value.replace("\0", "").encode(errors="replace").decode()
    )
