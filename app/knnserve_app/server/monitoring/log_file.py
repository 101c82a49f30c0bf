"""An owner-only JSON Lines file to which several workers append complete lines."""

import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from pathlib import Path

import orjson

from knnserve.errors import KnnserveError
from knnserve_app.server.monitoring.logs import log_message

_OWNER_ONLY_MODE = 0o600
#: The number of bytes that are searched backwards for the start of an incomplete last line.
_MAX_LINE_BYTES = 2**22


class JsonLinesFile:
    """An append-only log that is reopened for each write, so that it can be rotated."""

    def __init__(self, path: Path, on_dropped_lines: Callable[[int], object]) -> None:
        self._path, self._on_dropped_lines, self._is_failing = path, on_dropped_lines, False
        try:
            if path.is_file():
                with path.open("rb") as file:
                    if file.read(1) not in (b"", b"{"):
                        raise KnnserveError(
                            f"{path}: expected an existing JSON Lines log, found another format. "
                            "Set --prediction-log to a different path."
                        )
            # A pipe is kept open, since its reader would otherwise get EOF after each write.
            self._initial_file = self._open_file()
            if self._initial_file.seekable():
                self._initial_file.close()
        except OSError as error:
            raise KnnserveError(
                f"{path}: cannot write the log ({error.strerror}). Set --prediction-log to a "
                "different path."
            ) from None

    def write(self, lines: bytes) -> None:
        """Append `lines`, and pass the number that cannot be written to `on_dropped_lines`."""
        written_bytes = 0
        try:
            with self._open_file() as file:
                _lock_file(file)
                _truncate_partial_line(file)
                try:
                    while written_bytes < len(lines):
                        written_bytes += os.write(file.fileno(), memoryview(lines)[written_bytes:])
                except OSError:
                    _truncate_partial_line(file)
                    raise
        except OSError as error:
            self._on_dropped_lines(lines.count(b"\n", written_bytes))
            if not self._is_failing:
                log_message(
                    f"error: {self._path}: cannot write the log, so lines are dropped "
                    f"({error.strerror})."
                )
        self._is_failing = written_bytes < len(lines)

    def _open_file(self) -> FileIO:
        # Opening a named pipe for both reading and writing does not block until it has a reader.
        file = FileIO(
            self._path, "a+", opener=lambda path, flags: os.open(path, flags, _OWNER_ONLY_MODE)
        )
        mode = os.fstat(file.fileno()).st_mode
        if stat.S_ISREG(mode) and mode & stat.S_IRWXO:
            with suppress(OSError):  # Only the file's owner can change its mode.
                os.chmod(self._path, _OWNER_ONLY_MODE)
        return file


def _lock_file(file: FileIO) -> None:
    """Acquire an exclusive lock, which is released when `file` is closed."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX)


def _truncate_partial_line(file: FileIO) -> None:
    """Remove an incomplete last line, which a full disk or a killed worker can leave."""
    if not (size := file.seekable() and file.seek(0, os.SEEK_END)):
        return
    file.seek(size - 1)
    if file.read(1) == b"\n":
        return
    start = file.seek(max(0, size - _MAX_LINE_BYTES))
    _, newline, last_line = file.readall().rpartition(b"\n")
    try:
        orjson.loads(last_line)
    except orjson.JSONDecodeError:
        if (newline or not start) and last_line.startswith(b"{"):
            file.truncate(size - len(last_line))
            return
    file.write(b"\n")
