"""Tests that atomic writes replace a file's contents and preserve its metadata."""

import os
import signal
import stat
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from knnserve import KnnserveError
from knnserve.utils.atomic_write import write_atomically
from knnserve.utils.permissions import UNRESTRICTED

NOBODY_UID = 65534
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


def write_file(path, text="new"):
    with write_atomically(Path(path), UNRESTRICTED) as temporary_path:
        temporary_path.write_text(text)


@pytest.fixture
def existing_file(tmp_path):
    (tmp_path / "file").write_text("the old contents")
    return tmp_path / "file"


@pytest.fixture
def accessible_directory():
    """Yield a directory that other users can access, unlike pytest's `tmp_path`."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


@contextmanager
def run_as_nobody():
    os.setresuid(NOBODY_UID, NOBODY_UID, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


def set_acl(path, acl_type):
    """Set an ACL that grants `NOBODY_UID` read access, and return it in Linux's binary format."""
    entries = [(1, 6, -1), (2, 4, NOBODY_UID), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, f"system.posix_acl_{acl_type}", acl)
    except (AttributeError, OSError):
        pytest.skip("the file system does not support POSIX ACLs")
    return acl


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_write_preserves_mode_and_uses_private_temporary_file(existing_file, mode):
    existing_file.chmod(mode)
    with (
        existing_file.open() as reader,
        write_atomically(existing_file, UNRESTRICTED) as temporary_path,
    ):
        assert stat.S_IMODE(temporary_path.stat().st_mode) == 0o600
        temporary_path.write_text("new")
        assert reader.read() == "the old contents"
    assert (existing_file.read_text(), stat.S_IMODE(existing_file.stat().st_mode)) == ("new", mode)


def test_write_creates_file_with_default_mode(existing_file):
    new_file = existing_file.with_name("梨" * 80)
    write_file(new_file)
    assert new_file.stat().st_mode == existing_file.stat().st_mode


@requires_root
def test_write_preserves_owner(existing_file):
    os.chown(existing_file, 123, 456)
    write_file(existing_file)
    assert (existing_file.stat().st_uid, existing_file.stat().st_gid) == (123, 456)


@requires_root
@pytest.mark.parametrize("directory_mode", [0o777, 0o755])
def test_write_by_another_user_preserves_owner(accessible_directory, directory_mode):
    path = accessible_directory / "shared"
    path.write_text("the old contents")
    path.chmod(0o666)
    accessible_directory.chmod(directory_mode)
    with run_as_nobody():
        write_file(path)
    assert (path.read_text(), path.stat().st_uid, os.listdir(accessible_directory)) == (
        "new",
        0,
        ["shared"],
    )


@requires_root
def test_write_rejects_read_only_file(accessible_directory):
    accessible_directory.chmod(0o777)
    with run_as_nobody():
        write_file(accessible_directory / "file", "mine")
        (accessible_directory / "file").chmod(0o444)
        with pytest.raises(KnnserveError, match="Permission denied"):
            write_file(accessible_directory / "file")
    assert (accessible_directory / "file").read_text() == "mine"


def test_write_preserves_acl(existing_file):
    acl = set_acl(existing_file, "access")
    write_file(existing_file)
    assert os.getxattr(existing_file, "system.posix_acl_access") == acl


def test_write_does_not_inherit_default_acl(existing_file):
    set_acl(existing_file.parent, "default")
    write_file(existing_file)
    assert "system.posix_acl_access" not in os.listxattr(existing_file)


@pytest.mark.parametrize("text", ["short", "much longer than the old contents"])
@pytest.mark.parametrize("create_link", [Path.hardlink_to, Path.symlink_to])
def test_write_preserves_links(existing_file, create_link, text):
    link_path = existing_file.with_name("other")
    create_link(link_path, existing_file)
    write_file(link_path, text)
    assert (existing_file.read_text(), link_path.samefile(existing_file)) == (text, True)
    assert sorted(os.listdir(existing_file.parent)) == ["file", "other"]


def test_write_preserves_hard_linked_contents_on_full_disk(existing_file):
    resource = pytest.importorskip("resource")
    existing_file.with_name("other").hardlink_to(existing_file)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with (
            pytest.raises(KnnserveError, match="too large"),
            write_atomically(existing_file) as temporary_path,
        ):
            temporary_path.write_text("x" * 100)
            resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert existing_file.read_text() == "the old contents"


@pytest.mark.parametrize("mode", ["ab", "wb"])
@pytest.mark.parametrize("is_symlinked", [False, True])
def test_write_to_descriptor_uses_current_offset(existing_file, mode, is_symlinked):
    with existing_file.open(mode, buffering=0) as file:
        name = Path(f"/dev/fd/{file.fileno()}")
        existing_file.with_name("link").symlink_to(name)
        file.write(b"<")
        write_file(existing_file.with_name("link") if is_symlinked else name)
        file.write(b">")
    assert existing_file.read_text() == "the old contents" * (mode == "ab") + "<new>"


def test_write_to_fifo_sends_data_only_on_success(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        read_future = pool.submit(pipe.read_text)
        with pytest.raises(ValueError), write_atomically(pipe) as temporary_path:
            temporary_path.write_text("half")
            raise ValueError
        assert read_future.result() == ""
        read_future = pool.submit(pipe.read_text)
        write_file(pipe)
        assert (read_future.result(), pipe.is_fifo()) == ("new", True)


@pytest.mark.parametrize("name", ["loop", "/dev/fd/999", "file/below", "nowhere/file", "."])
def test_write_rejects_invalid_path(existing_file, name):
    existing_file.with_name("loop").symlink_to("loop")
    with pytest.raises(KnnserveError, match="cannot write"):
        write_file(existing_file.parent / name)


@pytest.mark.parametrize("is_ignored", [False, True])
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_write_removes_temporary_file_on_signal(existing_file, signal_number, is_ignored):
    script = f"""
import pathlib, signal
from {write_atomically.__module__} import {write_atomically.__name__}
signal.signal({signal_number}, signal.SIG_IGN if {is_ignored} else signal.SIG_DFL)
with {write_atomically.__name__}(pathlib.Path({str(existing_file)!r})) as temporary_path:
    temporary_path.write_text("new")
    signal.raise_signal({signal_number})
"""
    status = subprocess.run([sys.executable, "-c", script]).returncode
    assert (status, existing_file.read_text()) == (
        (0, "new") if is_ignored else (-signal_number, "the old contents")
    )
    assert os.listdir(existing_file.parent) == ["file"]
