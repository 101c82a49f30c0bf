"""Atomic file writes, whose output is no more readable than its inputs.

The signal handlers here let a write finish or clean up before the process terminates.
"""

import errno
import os
import re
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from knnserve.errors import KnnserveError
from knnserve.utils.permissions import (
    OWNER_ONLY,
    Restrictions,
    create_output,
    read_configured_mode,
    restrict_existing_file,
    restrict_stream,
)

_TERMINATION_SIGNALS = [
    signal_number for signal_number in signal.Signals if signal_number.name in ("SIGTERM", "SIGHUP")
]


def unwind_on_termination() -> AbstractContextManager[None]:
    """Unwind the stack on SIGTERM or SIGHUP, as on SIGINT, before the process terminates.

    A signal that the program already handles or ignores, as under nohup, is not affected.
    """
    fatal_signals = [
        signal_number
        for signal_number in _TERMINATION_SIGNALS
        if signal.getsignal(signal_number) is signal.SIG_DFL
    ]
    return _intercept_signals(fatal_signals, should_raise=True)


def defer_signals() -> AbstractContextManager[None]:
    """Defer SIGTERM, SIGHUP and SIGINT until the `with` block exits."""
    # getsignal returns None for a handler installed outside Python, which cannot be restored.
    signal_numbers = [
        signal_number
        for signal_number in (*_TERMINATION_SIGNALS, signal.SIGINT)
        if signal.getsignal(signal_number) is not None
    ]
    return _intercept_signals(signal_numbers, should_raise=False)


@contextmanager
def _intercept_signals(signal_numbers: Sequence[int], *, should_raise: bool) -> Iterator[None]:
    """Record the signals during the block, then restore their handlers and raise them again.

    If `should_raise` is true, the first signal also aborts the block with `SystemExit`.
    """
    pending_signals: list[int] = []

    def handle_signal(signal_number: int, _: object) -> None:
        pending_signals.append(signal_number)
        # Only the first signal raises, so that a second one cannot interrupt the cleanup.
        if should_raise and len(pending_signals) == 1:
            raise SystemExit(128 + signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in signal_numbers
        if is_main_thread
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        for signal_number in pending_signals:
            signal.raise_signal(signal_number)


_DESCRIPTOR_PATH_PATTERN = re.compile(
    r"(?:/dev|/proc/(?P<process>\d+)(?:/task/\d+)?)/fd/(?P<number>\d+)"
)
_MAX_SYMLINK_DEPTH = 40


def is_same_file(first_path: Path, second_path: Path) -> bool:
    """Return whether two paths, which need not exist yet, resolve to the same regular file."""
    if os.path.exists(first_path) and os.path.exists(second_path):
        return first_path.is_file() and first_path.samefile(second_path)
    return os.path.realpath(first_path) == os.path.realpath(second_path)


def is_stream(path: Path) -> bool:
    """Return whether `path` is a FIFO, a character device or an open file descriptor."""
    return bool(_match_descriptor_path(path)) or path.is_fifo() or path.is_char_device()


def make_temporary_path(destination: Path) -> Path:
    """Return a random hidden path in the directory of `destination`, for an atomic rename."""
    return destination.with_name(f".{destination.name[:50]}.{os.urandom(6).hex()}.tmp")


def check_writable(path: Path) -> None:
    """Raise `KnnserveError` if `write_atomically` would reject `path`.

    Call this before a long computation, so that an invalid output path fails early.
    """
    read_configured_mode()
    with _translate_os_errors(path):
        try:
            path.stat()
        except FileNotFoundError:
            directory = Path(os.path.realpath(path)).parent
            if _match_descriptor_path(path) or not directory.is_dir():
                raise
            is_writable = os.access(directory, os.W_OK | os.X_OK)
        else:
            if not (path.is_file() or is_stream(path)):
                raise KnnserveError(
                    f"{path}: cannot write, because it is not a file. Specify a file path."
                )
            is_writable = bool(_match_descriptor_path(path)) or os.access(path, os.W_OK)
        if not is_writable:
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))


@contextmanager
def write_atomically(path: Path, restrictions: Restrictions = OWNER_ONLY) -> Iterator[Path]:
    """Yield a temporary path whose contents are committed to `path` if the block succeeds.

    An existing file retains its owner, ACL and links, and the mode bits that `restrictions` allow.
    A stream is written to and never replaced, so /dev/stdout respects the shell's redirection.
    """
    check_writable(path)
    with _translate_os_errors(path), unwind_on_termination():
        if is_stream(path):
            # The stream is opened first, so that a pipe's reader gets EOF if the block fails.
            with _open_stream(path) as stream, _reserve_scratch_path() as temporary_path:
                restrict_stream(stream.fileno(), path, restrictions)
                yield temporary_path
                with temporary_path.open("rb") as source:
                    shutil.copyfileobj(source, stream)
            return
        destination = Path(os.path.realpath(path))
        destination_exists = destination.exists()
        can_use_sibling = not destination_exists or os.access(destination.parent, os.W_OK | os.X_OK)
        temporary_file = (
            _create_sibling_file(destination, restrictions, is_private=destination_exists)
            if can_use_sibling
            else _reserve_scratch_path()
        )
        with temporary_file as temporary_path:
            yield temporary_path
            with temporary_path.open("r+b") as source:
                os.fsync(source.fileno())
                if not destination.exists():
                    temporary_path.replace(destination)
                    return
                restrict_existing_file(destination, restrictions)
                if not (can_use_sibling and _try_rename(temporary_path, destination)):
                    _overwrite_in_place(destination, source)


@contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` in the block to a `KnnserveError` that names `path`."""
    try:
        yield
    except BrokenPipeError:
        # A reader such as `head` may close the pipe early, which is not a user error.
        raise
    except OSError as error:
        raise KnnserveError(
            f"{path}: cannot write the file ({error.strerror or error}). "
            "Check that its directory exists, is writable and has free disk space."
        ) from error


def _match_descriptor_path(path: Path) -> re.Match[str] | None:
    """Return the match if `path` resolves to a file descriptor path, such as /dev/fd/1.

    Symlinks are followed one at a time, because `realpath` would resolve /dev/stdout past the
    descriptor to the file that it is redirected to.
    """
    name = os.fspath(path)
    for _ in range(_MAX_SYMLINK_DEPTH):
        directory = os.path.realpath(os.path.dirname(name))
        name = os.path.join(directory, os.path.basename(name))
        if (match := _DESCRIPTOR_PATH_PATTERN.fullmatch(name)) or not os.path.islink(name):
            return match
        name = os.path.join(directory, os.readlink(name))
    return None


def _open_stream(path: Path) -> BinaryIO:
    match = _match_descriptor_path(path)
    if match and match["process"] in (None, str(os.getpid())):
        # Reopening the path would lose the file offset shared with the shell's other commands.
        return open(int(match["number"]), "wb", closefd=False)
    return path.open("ab")


@contextmanager
def _reserve_scratch_path() -> Iterator[Path]:
    """Yield a path in a private temporary directory, which is deleted on exit."""
    with tempfile.TemporaryDirectory(prefix="knnserve-") as directory:
        yield Path(directory, "output")


@contextmanager
def _create_sibling_file(
    destination: Path, restrictions: Restrictions, *, is_private: bool
) -> Iterator[Path]:
    """Yield an empty temporary file in the directory of `destination`, and delete it on exit."""
    temporary_path = make_temporary_path(destination)
    try:
        if is_private:
            temporary_path.touch(0o600, exist_ok=False)
        else:
            create_output(temporary_path, restrictions)
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)


def _try_rename(temporary_path: Path, destination: Path) -> bool:
    """Copy the metadata of `destination` to `temporary_path` and rename it over `destination`.

    Return False, with `destination` unchanged, if its hard links or metadata cannot be preserved.
    """
    old_status, new_status = destination.stat(), temporary_path.stat()
    if old_status.st_nlink > 1:
        return False
    try:
        if (old_status.st_uid, old_status.st_gid) != (new_status.st_uid, new_status.st_gid):
            os.chown(temporary_path, old_status.st_uid, old_status.st_gid)
        # An ACL is an extended attribute, and the temporary file may have inherited one from its
        # directory.
        expected_attributes = _read_extended_attributes(destination)
        inherited_attributes = _read_extended_attributes(temporary_path)
        for name in inherited_attributes.keys() - expected_attributes.keys():
            os.removexattr(temporary_path, name)
        for name, value in expected_attributes.items() - inherited_attributes.items():
            os.setxattr(temporary_path, name, value)
        temporary_path.chmod(stat.S_IMODE(old_status.st_mode))
        temporary_path.replace(destination)
    # The destination belongs to another user, or is a mount point.
    except OSError:
        return False
    return True


def _read_extended_attributes(path: Path) -> dict[str, bytes]:
    names: list[str] = []
    # The platform or the file system may not support extended attributes.
    with suppress(AttributeError, OSError):
        names = os.listxattr(path)
    return {name: os.getxattr(path, name) for name in names}


def _overwrite_in_place(destination: Path, source: BinaryIO) -> None:
    """Copy `source` into the existing inode of `destination`.

    The bytes beyond the old size are appended first, so that a full disk leaves the old contents
    intact.
    """
    with defer_signals():
        old_size, new_size = destination.stat().st_size, os.fstat(source.fileno()).st_size
        try:
            with destination.open("ab") as file:
                source.seek(old_size)
                shutil.copyfileobj(source, file)
        except OSError:
            os.truncate(destination, old_size)
            raise
        with open(os.open(destination, os.O_WRONLY), "wb") as file:
            source.seek(0)
            shutil.copyfileobj(source, file)
            file.truncate(new_size)
            os.fsync(file.fileno())
