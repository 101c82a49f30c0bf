"""Opening an input as a seekable binary file: regular files, pipes and compressed files."""

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

from knnserve.errors import TableError, format_value
from knnserve.io.options import check_decompressed_size

#: The path that denotes standard input.
STDIN_PATH = "-"

_MAGIC_BYTES_PATTERNS = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "workbook": rb"\xd0\xcf\x11\xe0",
    "parquet": rb"PAR1[^ -~]",
    "Zstandard": rb"\x28\xb5\x2f\xfd",
    "7-Zip": rb"7z\xbc\xaf",
    "tar": rb"(?s).{257}ustar(\0|  \0)",
}
_DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
}
_WORKBOOK_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "META-INF/manifest.xml"}
_TABLE_EXTENSION_PATTERN = re.compile(
    r"\.([ct]sv|data|xlsx?|ods|parquet|jsonl?|ndjson|arff)$", re.IGNORECASE
)
#: Matches directories, hidden files and macOS metadata in a zip archive.
_IGNORED_MEMBER_PATTERN = re.compile(r"/$|(^|/)(\.|__MACOSX)")
#: zipfile raises RuntimeError for an encrypted member and for an unsupported compression method.
DECOMPRESSION_ERRORS = (
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    RuntimeError,
)


@dataclass(frozen=True)
class InputFile:
    """An open input file and its detected format."""

    name: str
    #: The decompressed, seekable content.
    file: BinaryIO
    #: "text", "workbook" or "parquet".
    file_format: str
    #: Returns the fraction of the file that has been read.
    get_progress: Callable[[], float]


@contextmanager
def open_input_file(
    source: str | os.PathLike[str], name: str, *, is_in_memory: bool
) -> Iterator[InputFile]:
    """Open the path `source`, decompress it if necessary, and detect its format.

    The decompressed size is limited, except for a text file that is streamed (not `is_in_memory`).
    """
    try:
        with ExitStack() as stack:
            is_stdin = os.fspath(source) == STDIN_PATH
            raw_file: BinaryIO = (
                sys.stdin.buffer if is_stdin else stack.enter_context(open(source, "rb"))
            )
            if is_stdin or not raw_file.seekable():
                temporary_file = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(raw_file, temporary_file)
                raw_file = temporary_file
            byte_count = raw_file.seek(0, os.SEEK_END)
            file = raw_file
            file_format = _detect_format(raw_file)
            if file_format in (*_DECOMPRESSORS, "zip"):
                if file_format == "zip":
                    decompressor = _open_zip_member(raw_file, name)
                else:
                    decompressor = _DECOMPRESSORS[file_format](raw_file)
                stream = _DecompressedStream(stack.enter_context(decompressor), name)
                file = io.BufferedReader(stream)
                is_text = _match_magic_bytes(file) == "text"
                stream.is_size_limited = is_in_memory or not is_text
                if not is_text:
                    # Binary formats need random access, and a backward seek restarts decompression.
                    file = io.BytesIO(file.read())
                file_format = _detect_format(file)
            if file_format not in ("text", "workbook", "parquet"):
                raise TableError(
                    f"{name}: expected a table, found a {file_format} archive. Extract it first."
                )
            yield InputFile(name, file, file_format, lambda: raw_file.tell() / (byte_count or 1))
    except OSError as error:
        raise TableError(
            f"{source}: cannot read the file ({error.strerror or error}). Check the path."
        ) from error


def _match_magic_bytes(file: BinaryIO) -> str:
    """Return the format that the first bytes of `file` identify, or "text"."""
    file.seek(0)
    prefix = file.read(270)
    file.seek(0)
    patterns = _MAGIC_BYTES_PATTERNS.items()
    return next((name for name, pattern in patterns if re.match(pattern, prefix)), "text")


def _detect_format(file: BinaryIO) -> str:
    """Return the format of `file`, distinguishing zip-based workbooks from other zip archives."""
    if (file_format := _match_magic_bytes(file)) != "zip":
        return file_format
    try:
        with zipfile.ZipFile(file) as archive:
            return "zip" if _WORKBOOK_MEMBERS.isdisjoint(archive.namelist()) else "workbook"
    except DECOMPRESSION_ERRORS:
        return "workbook"  # The workbook reader reports the error.
    finally:
        file.seek(0)


def _open_zip_member(file: BinaryIO, name: str) -> Any:
    """Open the only table in a zip archive. Raise TableError unless there is exactly one."""
    archive = zipfile.ZipFile(file)
    paths = [path for path in archive.namelist() if not _IGNORED_MEMBER_PATTERN.search(path)]
    table_paths = paths if len(paths) == 1 else list(filter(_TABLE_EXTENSION_PATTERN.search, paths))
    if len(table_paths) != 1:
        members = ", ".join(map(format_value, (table_paths or paths)[:5])) or "nothing"
        raise TableError(
            f"{name}: expected one table in this archive, found {members}. "
            "Extract it, and specify the paths of the files to read."
        )
    try:
        return archive.open(table_paths[0])
    except DECOMPRESSION_ERRORS as error:
        raise _make_decompression_error(name, error) from error


def _make_decompression_error(name: str, error: Exception) -> TableError:
    reason = "it is password-protected" if "password" in str(error) else error
    return TableError(f"{name}: cannot decompress this file ({reason}). Copy or compress it again.")


class _DecompressedStream(io.RawIOBase):
    """A decompressor wrapper that raises TableError and can enforce the decompressed size limit."""

    def __init__(self, decompressor: io.BufferedIOBase, table_name: str) -> None:
        self.decompressor = decompressor
        self.table_name = table_name
        self.is_size_limited = False

    def readinto(self, buffer: Any) -> int:
        try:
            byte_count = self.decompressor.readinto(buffer)
        except DECOMPRESSION_ERRORS as error:
            raise _make_decompression_error(self.table_name, error) from error
        if self.is_size_limited:
            check_decompressed_size(self.table_name, self.decompressor.tell())
        return byte_count

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self.decompressor.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
