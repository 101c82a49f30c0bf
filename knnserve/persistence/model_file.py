"""Saving a Pipeline with joblib, and loading the file without executing any code in it."""

import io
import json
import os
from pathlib import Path
from typing import Any

from knnserve.errors import ModelFileError
from knnserve.inference.lineage import Revision, get_revision
from knnserve.model import Model
from knnserve.persistence import format1, format2, format3
from knnserve.persistence.locking import lock_model_file
from knnserve.persistence.refit_detection import is_refitted
from knnserve.persistence.restricted_unpickler import read_object_states
from knnserve.utils.atomic_write import is_same_file, write_atomically
from knnserve.utils.permissions import read_restrictions

_PAYLOAD_ATTRIBUTE = "knnserve_"
_READERS = {1: format1.read_payload, 2: format2.read_payload, 3: format3.read_payload}


def save_model(pipeline: Any, model: Model, path: str | os.PathLike[str]) -> None:
    """Write `pipeline` atomically to `path`, with the payload of `model` attached."""
    import joblib

    setattr(pipeline, _PAYLOAD_ATTRIBUTE, format3.write_payload(model.state, model.card))
    path = Path(path)
    with lock_model_file(path):
        _check_lost_update(model, path)
        restrictions = model.lineage.get_restrictions(model.card)
        with write_atomically(path, restrictions) as temp_path, temp_path.open("wb") as file:
            joblib.dump(pipeline, file, protocol=5)
    model.lineage.paths.add(path.absolute())


def _check_lost_update(model: Model, path: Path) -> None:
    """Reject saving an update over its source file if another writer has changed that file."""
    lineage = model.lineage
    is_source = path.is_file() and any(is_same_file(path, source) for source in lineage.paths)
    if not lineage.ancestor_revisions or not is_source:
        return
    if _read_revision(path) not in {*lineage.ancestor_revisions, get_revision(model.card)}:
        raise ModelFileError(
            f"{path}: the file was replaced after the model was loaded, and saving this update "
            "would discard that change. Nothing was written. Repeat the update on the current "
            "file, or save it under another name."
        )


def _read_revision(path: Path) -> Revision | None:
    """Return the revision in a model file without building its index, or None if it is invalid."""
    try:
        with path.open("rb") as file:
            return get_revision(
                json.loads(read_object_states(file)[-1][_PAYLOAD_ATTRIBUTE]["header"])["card"]
            )
    except Exception:  # A damaged pickle can raise any exception.
        return None


def load(path: str | os.PathLike[str]) -> Model:
    """Load a model file without executing any code in it.

    Parameters
    ----------
    path : str or path-like
        A file written by `knnserve train`, `add`, `remove` or `Trained.save`, in any released
        format.

    Returns
    -------
    Model
        The model, ready to predict.

    Raises
    ------
    ModelFileError
        If the file is missing, damaged, not a knnserve model, in a newer format, or holds a
        Pipeline that was refitted.

    Examples
    --------
    >>> import knnserve
    >>> knnserve.train().save("wine.joblib")
    >>> knnserve.load("wine.joblib").card["name"]
    'wine'
    """
    return _load_model(path, is_lazy=False)


def load_without_index(path: str | os.PathLike[str]) -> Model:
    """Load a model that builds its search index on first use, which is most of the loading time."""
    return _load_model(path, is_lazy=True)


def _load_model(path: str | os.PathLike[str], *, is_lazy: bool) -> Model:
    try:
        with open(path, "rb") as file:
            model = _read_model(file, path, is_lazy=is_lazy)
    except OSError as error:
        raise ModelFileError(
            f"{path}: cannot open the model ({error.strerror}). Check the path, or "
            "create a model with `knnserve train`."
        ) from error
    model.lineage.paths.add(Path(path).absolute())
    model.lineage.restrictions = read_restrictions([path])
    return model


def _read_model(file: io.BufferedReader, path: object, *, is_lazy: bool) -> Model:
    try:
        states = read_object_states(file)
    except Exception as error:  # A damaged pickle can raise any exception.
        if isinstance(error, OSError) and error.errno:
            raise
        raise _create_corrupt_file_error(path, "it is truncated or unreadable") from None
    payload = states[-1].get(_PAYLOAD_ATTRIBUTE) if states else None
    if not isinstance(payload, dict) or type(payload.get("format")) is not int:
        raise ModelFileError(
            f"{path}: this is not a knnserve model file. Create one with `knnserve train`."
        )
    if payload["format"] > format3.FORMAT_VERSION:
        raise ModelFileError(
            f"{path}: the model has format {payload['format']}, newer than the format "
            f"{format3.FORMAT_VERSION} that this release reads. Upgrade knnserve."
        )
    try:
        model = Model(*_READERS[payload["format"]](payload), is_lazy=is_lazy)
        refitted = is_refitted(states, model)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise _create_corrupt_file_error(path, str(error)[:100]) from None
    if refitted:
        raise ModelFileError(
            f"{path}: the Pipeline was refitted or changed after knnserve saved it, so its "
            "predictions would still use the old rows. Add rows to the original file with "
            "`knnserve add MODEL TABLE`, or train again."
        )
    return model


def _create_corrupt_file_error(path: object, cause: str) -> ModelFileError:
    return ModelFileError(
        f"{path}: the model file is damaged ({cause}). Copy it again, or train a new one."
    )
