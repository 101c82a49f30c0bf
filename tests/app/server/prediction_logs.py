"""Helpers that read a prediction log while a server writes it."""

import json

from tests.support import wait_until


def read_log(path):
    """Return the complete lines of the log, ignoring a last line that is still being written."""
    return [*map(json.loads, path.read_bytes().split(b"\n")[:-1])] if path.exists() else []


def wait_for_lines(path, request_id, line_count):
    """Wait until the log has `line_count` lines for `request_id`, and return them."""

    def find_lines():
        lines = [line for line in read_log(path) if line["request_id"] == request_id]
        return len(lines) >= line_count and lines

    return wait_until(find_lines)
