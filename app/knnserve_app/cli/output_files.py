"""Checks and locks that prevent a command from overwriting a file unintentionally."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path

from knnserve.errors import KnnserveError, ModelFileError
from knnserve.persistence.locking import lock_model_file
from knnserve.utils.atomic_write import is_same_file, is_stream
from knnserve.utils.permissions import OWNER_ONLY, UNRESTRICTED, Restrictions, read_restrictions
from knnserve_app.console import STDOUT_PATH, stderr_console

DEFAULT_MODEL_PATH = Path("model.joblib")


def resolve_table_output(output: Path | None, extensions: Sequence[str]) -> Path:
    """Return the path that `-o` selects, after checking that a file has one of `extensions`."""
    if output is None or output == Path("-"):
        return STDOUT_PATH
    if output.suffix.lower() not in ("", *extensions) and not is_stream(output):
        raise KnnserveError(
            f"-o: expected the file extension {' or '.join(extensions)}, found {output}."
        )
    return output


def check_output_is_not_input(output: Path, inputs: Mapping[Path, str]) -> None:
    """Reject an `output` that is one of `inputs`, which maps each path to "table" or "model"."""
    for path, description in inputs.items() if output.is_file() else ():
        if is_same_file(output, path):
            raise KnnserveError(
                f"{output}: the output path is the same file as the input {description}. Specify "
                "a different output path."
            )
        if description == "table" and path.is_dir():
            from knnserve.io.partitions import list_partition_files

            if any(
                is_same_file(output, partition_file.path)
                for partition_file in list_partition_files(path).partition_files
            ):
                raise KnnserveError(
                    f"{output}: the output file is in the input directory {path}. Specify a "
                    "different output path."
                )


def check_model_overwrite(path: Path, *, is_builtin_model: bool) -> None:
    """Reject an overwrite that is probably unintended.

    The built-in wine model may only replace itself, and a file at the default path must be a model.
    """
    if is_stream(path) or not path.exists() or not path.stat().st_size:
        return
    if not is_builtin_model and path != DEFAULT_MODEL_PATH:
        return
    from knnserve.persistence.model_file import load_without_index

    remedy = "Set -o to a different path, or pass --force to overwrite the file."
    try:
        card = load_without_index(path).card
    except ModelFileError:
        raise KnnserveError(
            f"{path} exists, and is not a model file that this release can load. {remedy}"
        ) from None
    if is_builtin_model and not card.get("public"):
        raise KnnserveError(
            f"{path} contains the model {card['name']}, which the built-in wine model would "
            f"overwrite because TABLE is not specified. Specify a training table. {remedy}"
        )


def read_input_restrictions(inputs: Iterable[Path], *, has_row_store: bool = False) -> Restrictions:
    """Return the access restrictions of model files, tables, directories and standard input.

    The rows of a row store are always private.
    """
    from knnserve.io.input_file import STDIN_PATH
    from knnserve.io.partitions import list_partition_files

    files = []
    for path in inputs:
        if path.is_dir():
            files += [
                partition_file.path for partition_file in list_partition_files(path).partition_files
            ]
        else:
            files.append(Path("/dev/stdin") if str(path) == STDIN_PATH else path)
    return read_restrictions(files) | (OWNER_ONLY if has_row_store else UNRESTRICTED)


def lock_output(path: Path) -> AbstractContextManager[None]:
    """Acquire the write lock on `path`, and print a note if another process holds it."""
    return lock_model_file(
        path, lambda: stderr_console.print(f"Waiting for the write lock on {path}.")
    )


def redirect_stdout_if_output(*outputs: Path | None) -> AbstractContextManager[object]:
    """Redirect printing to standard error if one of `outputs` is standard output."""
    is_stdout_an_output = STDOUT_PATH.exists() and any(
        path.exists() and path.samefile(STDOUT_PATH) for path in filter(None, outputs)
    )
    return redirect_stdout(sys.stderr) if is_stdout_an_output else nullcontext()
