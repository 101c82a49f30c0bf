"""Reading a joblib file as data, without importing or calling anything that it references."""

import bz2
import gzip
import io
import lzma
import math
import pickle
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

# The magic bytes of the compression formats that `joblib.dump` supports.
_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[bytes], bytes]] = {
    (b"x\x01", b"x^", b"x\x9c", b"x\xda"): zlib.decompress,
    (b"\x1f\x8b",): gzip.decompress,
    (b"BZh",): bz2.decompress,
    (b"\xfd7zXZ", b"]\0\0"): lzma.decompress,
}


class Placeholder:
    """Replaces every class and function that a pickle references, and every object they create."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __call__(self, *arguments: Any, **_: Any) -> "Placeholder":
        return Placeholder(*arguments)

    def __setitem__(self, *_: Any) -> None:
        """Discard an item, which pickle assigns when it restores a dict subclass."""

    def extend(self, _: Any) -> None:
        """Discard items, which pickle appends when it restores a list subclass."""


class _ArrayWrapper(Placeholder):
    """Replaces joblib's NumpyArrayWrapper, which is followed in the file by the array's bytes."""


@dataclass(frozen=True)
class StoredArray:
    """The location of an array that was skipped. It can be read while `file` is open."""

    file: IO[bytes]
    offset: int
    dtype: str
    shape: tuple[int, ...]
    order: Any

    def read_rows(self, stride: int = 1) -> NDArray[Any]:
        dtype = np.dtype(self.dtype)
        size = dtype.itemsize * math.prod(self.shape[1:])
        if stride == 1 or self.order != "C":
            array = np.frombuffer(self._read_bytes(0, size * self.shape[0]), dtype)
            return array.reshape(self.shape, order=self.order)[::stride]
        row_bytes = b"".join(
            self._read_bytes(row * size, size) for row in range(0, self.shape[0], stride)
        )
        return np.frombuffer(row_bytes, dtype).reshape(-1, *self.shape[1:])

    def _read_bytes(self, offset: int, size: int) -> bytes:
        self.file.seek(self.offset + offset)
        return self.file.read(size)


def read_object_states(file: io.BufferedReader) -> list[dict[str, Any]]:
    """Return each pickled object's attributes, outermost last, or [] if `file` is not a pickle."""
    source: IO[bytes] = file
    for magic_prefixes, decompress in _DECOMPRESSORS.items():
        if file.peek(8).startswith(magic_prefixes):
            source = io.BytesIO(decompress(file.read()))
            break
    is_pickle, size = source.read(1) == pickle.PROTO, source.seek(0, io.SEEK_END)
    source.seek(0)
    unpickler = _RestrictedUnpickler(source, size)
    if is_pickle:
        unpickler.load()
    return unpickler.states


class _RestrictedUnpickler(pickle._Unpickler):
    """Extends the pure-Python unpickler, because the C one cannot override opcodes."""

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch.copy()
    stack: list[Any]

    def __init__(self, file: IO[bytes], size: int) -> None:
        super().__init__(file)
        self._file, self._size = file, size
        self.states: list[dict[str, Any]] = []

    def find_class(self, module: str, name: str) -> type[Placeholder]:
        is_array = (module, name) == ("joblib.numpy_pickle", "NumpyArrayWrapper")
        return _ArrayWrapper if is_array else Placeholder

    def get_extension(self, code: int) -> None:
        # Pickle's extension cache would return real objects without calling `find_class`.
        self.stack.append(Placeholder)

    def _record_state(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if not isinstance(target, Placeholder):
            raise pickle.UnpicklingError(
                f"BUILD opcode: expected an object as the target, found {type(target).__name__}"
            )
        target.state = state
        if isinstance(target, _ArrayWrapper):
            self.stack[-1] = self._skip_array(state) or target
        elif isinstance(state, dict):
            self.states.append(state)

    def _skip_array(self, wrapper_state: dict[str, Any]) -> StoredArray | None:
        dtype = wrapper_state["dtype"]
        code, item_size, flags = dtype.arguments[0], dtype.state[5], dtype.state[7]
        if flags & 1:  # NumPy's flag for Python objects, which joblib stores as a nested pickle
            _RestrictedUnpickler(self._file, self._size).load()
            return None
        if item_size < 0:
            item_size = int(re.sub(r"\D", "", code))
        if not all(
            type(size) is int and size >= 0 for size in (item_size, *wrapper_state["shape"])
        ):
            raise pickle.UnpicklingError(
                "expected non-negative integer array sizes, "
                f"found shape {wrapper_state['shape']} and item size {item_size}"
            )
        padding = self._file.read(1)[0] if wrapper_state.get("numpy_array_alignment_bytes") else 0
        start = self._file.tell() + padding
        if (stop := start + item_size * math.prod(wrapper_state["shape"])) > self._size:
            raise EOFError
        self._file.seek(stop)
        return StoredArray(
            self._file, start, dtype.state[1] + code, wrapper_state["shape"], wrapper_state["order"]
        )

    dispatch[pickle.BUILD[0]] = _record_state
    # BYTEARRAY8 would allocate its declared length before checking that the file is that long.
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]
