"""The hash of the source code that a kernel depends on, which validates its cached machine code.

Numba checks only the file that defines a kernel. A kernel also contains the subroutines and the
constants that it imports, so this hash covers every module that its module imports, transitively.
"""

import hashlib
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, resolve_name
from modulefinder import ModuleFinder
from pathlib import Path

#: The names of all first-party packages start with this.
_PACKAGE_PREFIX = __name__.partition(".")[0]


@cache
def compute_source_hash(module_name: str) -> bytes:
    """Return a hash of the source files in `find_dependencies(module_name)`."""
    digest = hashlib.sha256()
    for path in find_dependencies(module_name):
        digest.update(path.read_bytes())
    return digest.digest()


def find_dependencies(module_name: str) -> list[Path]:
    """Return the files of a module and of all the first-party modules that it imports.

    An import inside a function does not count, since it cannot bind a global that a kernel reads.
    """
    paths: dict[str, Path] = {}
    pending = [module_name]
    while pending:
        name = pending.pop()
        if name not in paths and (path := _find_source_file(name)):
            paths[name] = path
            pending += _list_imported_names(name, path)
    return [paths[name] for name in sorted(paths)]


@cache
def _find_source_file(module_name: str) -> Path | None:
    package_name, *parts = module_name.split(".")
    spec = find_spec(package_name) if package_name.startswith(_PACKAGE_PREFIX) else None
    if spec is None or spec.origin is None:
        return None
    stem = Path(spec.origin).parent.joinpath(*parts)
    return next(filter(Path.is_file, [stem / "__init__.py", stem.with_suffix(".py")]), None)


@cache
def _list_imported_names(module_name: str, path: Path) -> tuple[str, ...]:
    """Return the absolute names that a module imports. Some may be attributes, not modules."""
    package = module_name if path.name == "__init__.py" else module_name.rpartition(".")[0]
    # Scanning cached bytecode is much faster than parsing the source, and this runs at start-up.
    code = SourceFileLoader(module_name, str(path)).get_code(module_name)
    assert code is not None
    names = []
    for operation, operands in ModuleFinder().scan_opcodes(code):
        if operation in ("absolute_import", "relative_import"):
            level = operands[0] if operation == "relative_import" else 0
            attributes, name = operands[-2:]
            name = resolve_name("." * level + name, package)
            names.append(name)
            if (source_file := _find_source_file(name)) and source_file.name == "__init__.py":
                names += [f"{name}.{attribute}" for attribute in attributes or ()]
    return tuple(names)
