"""A Numba compiler that optimises each function once.

Numba optimises every function and generates its machine code, and repeats both in each caller, so
a subroutine at call depth 6 is compiled 7 times. Here a subroutine is optimised only as part of the
kernels that call it, and a kernel that another kernel calls is not optimised again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding
from numba.core import codegen, compiler, typed_passes, untyped_passes

#: The prefix of the symbol of a function's wrapper for calls from Python.
_WRAPPER_PREFIX = "_ZN7cpython"
#: These inline closures, fuse array expressions and serve `inspect_types`. No kernel needs them.
_UNUSED_PASSES = (
    untyped_passes.InlineClosureLikes,
    typed_passes.NopythonRewrites,
    typed_passes.AnnotateTypes,
)
#: This pass inserts a `del` statement for each variable, which only reference counting needs.
_DELETION_PASS = typed_passes.IRLegalization


class KernelCompiler(compiler.CompilerBase):  # type: ignore[misc]
    """Compiles a function, and the NumPy functions that it calls, into `_KernelLibrary` objects."""

    def define_pipelines(self) -> list[Any]:
        omitted = _UNUSED_PASSES if self.state.flags.nrt else (*_UNUSED_PASSES, _DELETION_PASS)
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [entry for entry in pipeline.passes if entry[0] not in omitted]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        self.state.flags = _Flags(self.state.flags)
        with use_kernel_libraries(self.state.targetctx):
            return super().compile_extra(function)


@contextmanager
def use_kernel_libraries(context: Any) -> Iterator[None]:
    """Make `context` create `_KernelLibrary` objects. The caller holds Numba's compiler lock."""
    generator = context.codegen()
    previous_class, generator._library_class = generator._library_class, _KernelLibrary
    try:
        yield
    finally:
        generator._library_class = previous_class


class _Flags(compiler.Flags):  # type: ignore[misc]
    """Compiler flags that are fast to compare, as type inference does at each cache lookup."""

    def __hash__(self) -> int:
        return hash((self.forceinline, self.nrt))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Flags) and self._values == other._values


class _KernelLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """The LLVM module of one function. It has machine code only if Python can call the function."""

    def __init__(self, generator: Any, name: str) -> None:
        super().__init__(generator, name)
        self._is_kernel = False
        #: The kernels that the function calls, directly or through subroutines.
        self._called_kernels: list[_KernelLibrary] = []
        self._cached_bitcode = b""

    @classmethod
    def _unserialize(cls, generator: Any, state: Any) -> "_KernelLibrary":
        """Load a kernel's machine code. Its bitcode is parsed only if a caller is compiled."""
        name, _, (machine_code, bitcode) = state
        library = cls(generator, name)
        library._is_kernel, library._cached_bitcode = True, bitcode
        library.enable_object_caching()
        library._set_compiled_object(machine_code)
        library._finalize_final_module()
        return library

    def add_linking_library(self, library: Any) -> None:
        if getattr(library, "_is_kernel", False):
            self._called_kernels.append(library)
        else:
            self._called_kernels += getattr(library, "_called_kernels", [])
            super().add_linking_library(library)

    def get_pointer_to_function(self, name: str) -> Any:
        self._ensure_finalized()
        return self._codegen._engine.get_function_address(name) if self._is_kernel else 0

    def _get_module_for_linking(self) -> Any:
        if self._cached_bitcode:
            return binding.parse_bitcode(self._cached_bitcode)
        return super()._get_module_for_linking()

    def _optimize_functions(self, module: Any) -> None:
        """Simplify the functions that `module` defines. The base class includes declarations."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                self._is_kernel |= function.name.startswith(_WRAPPER_PREFIX)
                pass_manager, pass_builder = self._codegen._function_pass_manager()
                pass_manager.run(function, pass_builder)

    def _optimize_final_module(self) -> None:
        """Optimise a kernel with its subroutines, and only then link the kernels that it calls."""
        if self._is_kernel:
            super()._optimize_final_module()
            for library in dict.fromkeys(self._called_kernels):
                self._final_module.link_in(library._get_module_for_linking(), preserve=True)

    def _finalize_final_module(self) -> None:
        """Generate a kernel's machine code, or allocate only a subroutine's global variables."""
        if not self._is_kernel:
            self._finalized = True
            module = self._get_module_for_linking()
            # Linking omits unreferenced functions, and an empty module refers to none.
            self._final_module = self._codegen.create_library(self.name)._final_module
            self._final_module.link_in(module, preserve=True)
        super()._finalize_final_module()
