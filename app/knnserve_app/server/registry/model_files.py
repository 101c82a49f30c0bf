"""The configured model files, and the snapshots from which replacement workers load them."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from knnserve.errors import KnnserveError, format_value
from knnserve.persistence import MODEL_FILE_SUFFIX
from knnserve.utils.atomic_write import write_atomically


class ModelFiles:
    """The configured model files: one file, several files, or the files in one directory."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self.directory = paths[0] if len(paths) == 1 and paths[0].is_dir() else None
        #: Whether a model is named by its file's stem instead of the name in its card.
        self.is_named_by_stem = bool(self.directory) or len(paths) > 1
        stems = [path.stem for path in paths]
        for path in paths if len(paths) > 1 else ():
            if path.is_dir():
                raise KnnserveError(
                    f"expected a single directory or only model files, found the directory {path} "
                    f"among {len(paths)} paths."
                )
            if stems.count(path.stem) > 1:
                raise KnnserveError(
                    "expected unique model file names, found the duplicate name "
                    f"{format_value(path.stem)}. Rename one of the files."
                )

    def list_paths_by_stem(self) -> dict[str, Path]:
        """Return the current files. Raises OSError if the directory cannot be read."""
        if not self.directory:
            return {path.stem: path for path in self._paths}
        paths = sorted(self.directory.iterdir())
        return {
            path.stem: path
            for path in paths
            if path.suffix == MODEL_FILE_SUFFIX and not path.name.startswith(".")
        }


def read_file_signature(path: Path | None) -> object:
    """Return a value that changes when the file changes or a symbolic link to it is retargeted.

    Kubernetes updates a mounted volume by retargeting a link.
    """
    try:
        status = path and path.stat()
    except OSError:
        return "missing"
    return status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class ModelSnapshots:
    """Copies of the model files being served, in a directory that all workers share.

    A replacement worker must serve the same versions as the others, even if the original files have
    changed. If a snapshot cannot be written, the new worker reads the original file.
    """

    directory: Path
    #: The stems of the files that were loaded at start-up, or None during start-up.
    initial_stems: frozenset[str] | None = None

    def list_paths_by_stem(self) -> dict[str, Path]:
        return (
            {path.stem: path for path in self.directory.glob(f"*{MODEL_FILE_SUFFIX}")}
            if self._is_directory_owned()
            else {}
        )

    def copy_model_file(self, stem: str, path: Path, loaded_signature: object) -> None:
        """Snapshot `path`, unless it has changed since it was loaded with `loaded_signature`."""

        def write(snapshot_path: Path) -> None:
            with write_atomically(snapshot_path) as temp_path:
                shutil.copyfile(path, temp_path)
                if read_file_signature(path) != loaded_signature:
                    raise KnnserveError(f"{path} changed after it was loaded")

        self.write_snapshot(stem, write)

    def write_snapshot(self, stem: str, write: Callable[[Path], object]) -> None:
        if self._is_directory_owned():
            try:
                write(self.directory / f"{stem}{MODEL_FILE_SUFFIX}")
            except KnnserveError:
                self.delete_snapshot(stem)  # A stale snapshot would serve the wrong version.

    def delete_snapshot(self, stem: str) -> None:
        with suppress(OSError):
            (self.directory / f"{stem}{MODEL_FILE_SUFFIX}").unlink()

    def _is_directory_owned(self) -> bool:
        """Return whether this user owns the directory. If deleted, another user may recreate it."""
        try:
            return os.name != "posix" or self.directory.lstat().st_uid == os.geteuid()
        except OSError:
            return False
