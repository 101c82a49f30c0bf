"""The decorators that compile kernels with Numba.

Every use of Numba's private API is in this package. If its modules cannot be imported with the
installed Numba, the decorators use its public API alone. Results are then the same, but each
process compiles the kernels again.
"""

import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from numba import njit

try:
    from knnserve.jit.cache import enable_disk_cache
    from knnserve.jit.compiler import KernelCompiler
except (ImportError, AttributeError) as error:
    _HAS_PRIVATE_API = False
    warnings.warn(
        f"knnserve cannot cache its kernels with this version of Numba ({error}), so each process "
        "compiles them. Install a version of Numba that knnserve's requirements allow.",
        RuntimeWarning,
        stacklevel=1,
    )
else:
    _HAS_PRIVATE_API = True

P = ParamSpec("P")
R = TypeVar("R")


def compile_kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function that Python calls. It runs with the GIL released."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
    if not _HAS_PRIVATE_API:
        return cast(Callable[P, R], njit(**options)(function))
    dispatcher = njit(**options, no_cfunc_wrapper=True, pipeline_class=KernelCompiler)(function)
    enable_disk_cache(dispatcher)
    return cast(Callable[P, R], dispatcher)


def compile_subroutine(
    function: Callable[P, R], *, inline: bool = False, allocates: bool = False
) -> Callable[P, R]:
    """Compile a subroutine, which only compiled code can call.

    Unless `allocates` is true, it does no reference counting and so cannot create arrays.
    """
    options: dict[str, Any] = {"forceinline": inline, "error_model": "numpy"}
    if _HAS_PRIVATE_API:
        options |= {"_nrt": allocates, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
        options["pipeline_class"] = KernelCompiler
    return cast(Callable[P, R], njit(**options)(function))


def compile_allocating_subroutine(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a subroutine that creates arrays."""
    return compile_subroutine(function, allocates=True)


def compile_inline(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a subroutine that is inlined into each caller."""
    return compile_subroutine(function, inline=True)
