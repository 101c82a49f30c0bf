"""Decoding of a text file into numbered lines and chunks of lines."""

import io
from collections.abc import Callable, Iterator
from typing import BinaryIO, TypeVar

import numpy as np

from knnserve.errors import TableError, TooLargeError, format_option, format_value
from knnserve.io.options import MAX_LINE_LENGTH, check_line_count

#: Characters per read: small enough to fit in the CPU cache and to release the GIL regularly.
BLOCK_CHARACTER_COUNT = 2**17
#: Below this many lines, one Arrow call for each column is slower than splitting in Python.
_MIN_ARROW_LINES = 800
#: Chunks grow until they have this many lines, to amortize the Arrow calls.
_TARGET_CHUNK_LINES = 16_000
_MAX_CHUNK_CHARACTERS = 4 * MAX_LINE_LENGTH
#: The maximum number of lines by which a chunk is extended to reach a closing quote.
_MAX_QUOTE_LOOKAHEAD_LINES = 200

SplitResultT = TypeVar("SplitResultT")


class LineReader:
    """A decoder for a seekable file that counts lines and normalizes line endings to LF."""

    def __init__(
        self,
        file: BinaryIO,
        name: str,
        encoding: str | None,
        get_progress: Callable[[], float] = lambda: 0.0,
        *,
        is_request: bool = False,
        is_in_memory: bool = False,
    ) -> None:
        self.name = name
        self.line_count = 0
        self.encoding = encoding or "UTF-8"
        self.get_progress = get_progress
        self.is_request = is_request
        self.is_in_memory = is_in_memory
        self._encoding_option = (
            "charset= in Content-Type" if is_request else format_option("encoding")
        )
        try:
            # Invalid bytes are escaped here and detected later, when the line number is known.
            self.text_stream = io.TextIOWrapper(file, self.encoding, errors="surrogateescape")
        except (LookupError, ValueError):
            raise TableError(
                f"{name}: {format_value(encoding)} is not a known encoding. "
                f"Set {self._encoding_option} to a name such as utf-8, cp1252 or utf-16."
            ) from None

    def seek_line(self, skip_count: int) -> None:
        """Seek to the start of the file, then skip `skip_count` lines."""
        self.text_stream.seek(0)
        self.line_count = 0
        while self.line_count < skip_count and self.read_lines(1):
            pass

    def read_head(self, skip_count: int) -> str:
        """Return enough text after `skip_count` lines for a maximum-length line and the next."""
        self.seek_line(skip_count)
        return self.read_text(MAX_LINE_LENGTH + BLOCK_CHARACTER_COUNT)

    def read_text(self, character_count: int, *, complete_line: bool = False) -> str:
        """Read `character_count` characters and, with `complete_line`, the rest of the line."""
        return self._read_text_and_bytes(character_count, complete_line=complete_line)[0]

    def _read_text_and_bytes(
        self, character_count: int, *, complete_line: bool
    ) -> tuple[str, bytes]:
        """Return the next text and its UTF-8 encoding."""
        try:
            text = self.text_stream.read(character_count)
            if complete_line and not text.endswith("\n"):
                text += self.text_stream.readline(MAX_LINE_LENGTH)
        except UnicodeError:
            raise self._make_decoding_error(self.line_count + 1) from None
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            line_number = self.line_count + text.count("\n", 0, error.start) + 1
            raise self._make_decoding_error(line_number) from None
        if complete_line and len(text) - text.rfind("\n", 0, -1) > MAX_LINE_LENGTH:
            line_number = self.line_count + text.count("\n", 0, -1) + 1
            raise TooLargeError(
                f"{self.name}, line {line_number}: expected at most {MAX_LINE_LENGTH:,} "
                "characters in a line. Check that the file is a table with one row per line."
            )
        # Remove NUL padding, the byte-order marks of concatenated files, and the DOS EOF character.
        for character in filter(text.__contains__, "\0\ufeff\x1a"):
            text, data = text.replace(character, ""), data.replace(character.encode(), b"")
        return text, data

    def read_lines(self, character_count: int) -> list[str]:
        """Read complete lines that total at least `character_count` characters, or up to EOF."""
        lines = io.StringIO(self.read_text(character_count, complete_line=True)).readlines()
        self._advance_line_count(len(lines))
        return lines

    def iterate_chunks(
        self,
        split_chunk: Callable[[bytes, int], SplitResultT | None],
        *,
        balance_quotes: bool = False,
    ) -> Iterator[tuple[int, SplitResultT | list[str]]]:
        """Yield the first line number and the content of each remaining chunk.

        The content of a large chunk is `split_chunk(utf8_data, line_count)`. If that is None, or
        the chunk is small, the content is a list of lines. The chunk size doubles up to a limit,
        and is reset when `split_chunk` returns None. With `balance_quotes`, a chunk that ends
        inside a quoted cell is extended to the closing quote.
        """
        chunk_size = BLOCK_CHARACTER_COUNT
        while True:
            first_line = self.line_count + 1
            data = self._read_chunk(chunk_size)
            if not data:
                return
            if balance_quotes and _count_byte(data, b'"') % 2:
                data += self._read_to_closing_quote().encode()
            line_count = self.line_count - first_line + 1
            is_large = line_count >= _MIN_ARROW_LINES or len(data) >= _MAX_CHUNK_CHARACTERS
            result = split_chunk(_ensure_final_newline(data), line_count) if is_large else None
            if result is None and is_large:
                chunk_size = BLOCK_CHARACTER_COUNT
            elif chunk_size < MAX_LINE_LENGTH or (
                line_count < _TARGET_CHUNK_LINES and chunk_size < _MAX_CHUNK_CHARACTERS
            ):
                chunk_size *= 2
            yield first_line, decode_lines(data) if result is None else result

    def _read_chunk(self, character_count: int) -> bytes:
        """Read complete lines that total about `character_count` characters, as UTF-8."""
        segments = []
        # Reading at most one maximum line length at a time lets every overlong line be detected.
        read_size = min(character_count, MAX_LINE_LENGTH)
        for _ in range(0, character_count, MAX_LINE_LENGTH):
            if data := self._read_text_and_bytes(read_size, complete_line=True)[1]:
                self._advance_line_count(_count_byte(_ensure_final_newline(data), b"\n"))
                segments.append(data)
        return b"".join(segments)

    def _read_to_closing_quote(self) -> str:
        """Read through the next line with an odd number of quotes, within the lookahead limit."""
        text = ""
        for _ in range(_MAX_QUOTE_LOOKAHEAD_LINES):
            line = "".join(self.read_lines(1))
            text += line
            if not line or line.count('"') % 2 or len(text) > BLOCK_CHARACTER_COUNT:
                break
        return text

    def _advance_line_count(self, increment: int) -> None:
        self.line_count += increment
        if self.is_in_memory:
            check_line_count(self.name, self.line_count)

    def _make_decoding_error(self, line_number: int) -> TableError:
        return TableError(
            f"{self.name}, line {line_number}: this is not {self.encoding} text. Save the file as "
            f"UTF-8, or specify its encoding with {self._encoding_option} (Excel often writes "
            "cp1252 or utf-16)."
        )


def decode_lines(data: bytes) -> list[str]:
    """Decode UTF-8 `data` and split it into lines, which retain their line feeds."""
    return io.StringIO(data.decode()).readlines()


def _ensure_final_newline(data: bytes) -> bytes:
    return data if data.endswith(b"\n") else data + b"\n"


def _count_byte(data: bytes, byte: bytes) -> int:
    """Return `data.count(byte)`, computed about ten times faster with NumPy."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(byte))) if byte in data else 0
