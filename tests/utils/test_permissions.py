"""Tests that an output's permissions do not exceed those of its inputs."""

import os
import stat
from pathlib import Path

import pytest

from knnserve import KnnserveError
from knnserve.utils.atomic_write import write_atomically
from knnserve.utils.permissions import OUTPUT_MODE_VARIABLE, read_restrictions
from tests.utils.test_atomic_write import (  # noqa: F401
    accessible_directory,
    requires_root,
    run_as_nobody,
    set_acl,
)

pytestmark = pytest.mark.usefixtures("default_umask")


def create_file(path, mode):
    path.write_text("old")
    path.chmod(mode)
    return path


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def write_output(path, *inputs):
    """Return the output's mode, after asserting that the temporary file's does not exceed it."""
    with write_atomically(path, read_restrictions(inputs)) as temporary_path:
        temporary_mode = get_mode(temporary_path)
        temporary_path.write_text("new")
    assert temporary_mode & ~get_mode(path) == 0
    return get_mode(path)


@pytest.mark.parametrize(
    ("input_modes", "expected"),
    [
        ([0o600], 0o600),
        ([0o400], 0o600),
        ([0o640], 0o640),
        ([0o604], 0o600),
        ([0o666], 0o644),
        ([0o644, 0o640], 0o640),
        ([0o600, 0o640], 0o600),
    ],
)
def test_new_file_has_the_permissions_common_to_its_inputs(tmp_path, input_modes, expected):
    inputs = [create_file(tmp_path / str(mode), mode) for mode in input_modes]
    assert write_output(tmp_path / "out", *inputs) == expected


@requires_root
def test_output_denies_access_to_different_group(tmp_path):
    source = create_file(tmp_path / "in", 0o640)
    os.chown(source, -1, 456)
    assert write_output(tmp_path / "out", source) == 0o600
    (tmp_path / "shared").mkdir()
    os.chown(tmp_path / "shared", -1, 456)
    (tmp_path / "shared").chmod(0o2775)
    assert write_output(tmp_path / "shared" / "out", source) == 0o640


def test_private_directory_restricts_only_outputs_outside_it(tmp_path):
    (tmp_path / "private").mkdir(0o700)
    source = create_file(tmp_path / "private" / "in", 0o644)
    assert write_output(tmp_path / "private" / "out", source) == 0o644
    assert write_output(tmp_path / "out", source) == 0o600


def test_acl_mask_of_an_input_is_not_group_access(tmp_path):
    source = create_file(tmp_path / "in", 0o600)
    set_acl(source, "access")
    assert (get_mode(source), write_output(tmp_path / "out", source)) == (0o640, 0o600)


def test_default_acl_does_not_grant_access(tmp_path):
    source = create_file(tmp_path / "in", 0o640)
    set_acl(tmp_path, "default")
    assert write_output(tmp_path / "out", source) == 0o600


def test_fifo_input_creates_owner_only_output(tmp_path):
    os.mkfifo(tmp_path / "pipe", 0o644)
    assert write_output(tmp_path / "out", tmp_path / "pipe") == 0o600


@pytest.mark.parametrize("has_hard_link", [False, True])
def test_existing_file_is_restricted_with_a_warning(tmp_path, caplog, has_hard_link):
    output = create_file(tmp_path / "out", 0o664)
    if has_hard_link:
        (tmp_path / "link").hardlink_to(output)
    assert write_output(output, create_file(tmp_path / "in", 0o600)) == 0o600
    assert "changed the mode to 600" in caplog.text


def test_failed_write_preserves_mode(tmp_path):
    output = create_file(tmp_path / "out", 0o644)
    with pytest.raises(ValueError), write_atomically(output):
        raise ValueError
    assert get_mode(output) == 0o644


def test_redirected_stream_is_restricted(tmp_path):
    source = create_file(tmp_path / "in", 0o600)
    with (tmp_path / "out").open("wb") as file:
        with write_atomically(
            Path(f"/dev/fd/{file.fileno()}"), read_restrictions([source])
        ) as temporary_path:
            temporary_path.write_text("new")
        assert get_mode(tmp_path / "out") == 0o600


@requires_root
def test_file_that_cannot_be_restricted_is_not_written(accessible_directory):  # noqa: F811
    accessible_directory.chmod(0o777)
    output = create_file(accessible_directory / "out", 0o666)
    with run_as_nobody(), pytest.raises(KnnserveError, match="more readable than the inputs"):
        write_output(output, create_file(accessible_directory / "in", 0o600))
    assert output.read_text() == "old"


def test_configured_mode_overrides_the_inputs(tmp_path, monkeypatch):
    source = create_file(tmp_path / "in", 0o600)
    monkeypatch.setenv(OUTPUT_MODE_VARIABLE, "640")
    assert write_output(tmp_path / "new", source) == 0o640
    assert write_output(create_file(tmp_path / "existing", 0o600), source) == 0o640
    monkeypatch.setenv(OUTPUT_MODE_VARIABLE, "rw")
    with pytest.raises(KnnserveError, match="expected an octal mode"):
        write_output(tmp_path / "new", source)
