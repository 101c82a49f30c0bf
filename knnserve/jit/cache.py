"""A disk cache for kernels that tracks their imports and can load from a read-only installation."""

import fcntl
import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import binding
from numba.core import caching, registry
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import _nrt_python

from knnserve.jit.compiler import use_kernel_libraries
from knnserve.jit.source_hash import compute_source_hash


def enable_disk_cache(dispatcher: Any) -> None:
    """Make a Numba `dispatcher` load and save its machine code."""
    dispatcher.__class__ = _KernelDispatcher
    dispatcher._cache = _KernelCache(dispatcher.py_func)


class _KernelDispatcher(registry.CPUDispatcher):  # type: ignore[misc]
    def compile(self, signature: Any) -> Any:
        """Load or compile with garbage collection paused, since few objects become garbage."""
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            with global_compiler_lock, self._cache.lock_kernel():
                return super().compile(signature)
        finally:
            if was_enabled:
                gc.enable()


class _ReadOnlyLocator(caching.InTreeCacheLocator):  # type: ignore[misc]
    def ensure_cache_path(self) -> None:
        """Accept the package's `__pycache__` directory even if it is not writable."""


class _CacheImplementation(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (*caching.CompileResultCacheImpl._locator_classes, _ReadOnlyLocator)


class _KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """Loads from Numba's writable cache directory, or else from the installed package."""

    _impl_class = _CacheImplementation

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        locator = _ReadOnlyLocator(function, function.__code__.co_filename)
        source_hash = compute_source_hash(function.__module__)
        self._cache_file, self._installed_file = (
            caching.IndexDataCacheFile(directory, self._impl.filename_base, source_hash)
            for directory in (self.cache_path, locator.get_cache_path())
        )

    @contextmanager
    def lock_kernel(self) -> Iterator[None]:
        """Make other processes wait for this kernel instead of compiling it too.

        A read-only cache needs no lock. Kernels are not recursive, so locks form no cycle.
        """
        with ExitStack() as stack:
            with suppress(OSError):
                path = Path(self.cache_path, f"{self._impl.filename_base}.lock")
                fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)
            yield

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The base class calls `context.refresh()` first, which imports Numba's whole compiler.
        # That would dominate start-up, so it is called only on a cache miss.
        key = self._index_key(signature, context.codegen())
        entry = _load_entry(self._cache_file, key) or _load_entry(self._installed_file, key)
        if entry is None:
            context.refresh()
            _disable_runtime_unrolling()
            _announce_compilation()
            return None
        _register_runtime_symbols()
        with use_kernel_libraries(context):
            return self._impl.rebuild(context, entry)

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, result)


def _load_entry(cache_file: Any, key: Any) -> Any:
    """Return the entry for `key`, or None. An unreadable index is reset."""
    try:
        return cache_file.load(key)
    except Exception:  # Unpickling can raise anything, as when an index names a renamed class.
        with suppress(OSError):
            cache_file.flush()
        return None


@cache
def _register_runtime_symbols() -> None:
    """Let machine code call the C functions of Numba's runtime.

    `rtsys.initialize` also compiles the functions that every cached kernel already contains, which
    would load LLVM's optimiser and code generator into memory.
    """
    for name, address in _nrt_python.c_helpers.items():
        binding.add_symbol(name if name.startswith("_") else f"NRT_{name}", address)


@cache
def _disable_runtime_unrolling() -> None:
    """Stop LLVM from unrolling loops whose trip count is known only at run time.

    Unrolling makes a search that scans most leaves about a third slower. The option applies to the
    whole process, so it is set only when a kernel is not in the cache and has to be compiled.
    """
    binding.set_option("knnserve", "-unroll-runtime=false")


@cache
def _announce_compilation() -> None:
    """Explain the delay on a terminal, once per process."""
    if sys.stderr is not None and sys.stderr.isatty():
        print("Compiling kernels for this CPU. Later runs load them from a cache.", file=sys.stderr)
