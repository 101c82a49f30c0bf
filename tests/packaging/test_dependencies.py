"""Tests that the imports, pyproject.toml and constraints.txt list consistent dependencies."""

import ast
import sys
from importlib.metadata import packages_distributions

from tests.packaging.requirements import (
    EXTRAS,
    RUNTIME_REQUIREMENTS,
    parse_package_name,
    pin_minimum_version,
)
from tests.support import REPOSITORY_ROOT


def iterate_imported_packages():
    """Yield the top-level package of each absolute import in the source tree."""
    for directory in "knnserve", "training", "app":
        for path in (REPOSITORY_ROOT / directory).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (alias.name.partition(".")[0] for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    yield node.module.partition(".")[0]


def test_every_imported_package_is_declared_with_minimum_version():
    declared = {parse_package_name(pin_minimum_version(line)) for line in RUNTIME_REQUIREMENTS}
    distributions_by_package = packages_distributions()
    third_party = {name for name in iterate_imported_packages() if not name.startswith("knnserve")}
    third_party -= sys.stdlib_module_names
    assert "numpy" in third_party
    undeclared = {
        name
        for name in third_party
        if declared.isdisjoint(map(parse_package_name, distributions_by_package.get(name, [])))
    }
    assert undeclared == set()


def test_every_declared_package_is_pinned():
    lines = (REPOSITORY_ROOT / "constraints.txt").read_text().splitlines()
    pinned = {parse_package_name(line) for line in lines if not line.startswith("#")}
    declared = {
        parse_package_name(line)
        for group in (RUNTIME_REQUIREMENTS, *EXTRAS.values())
        for line in group
    }
    assert declared - pinned == {"knnserve"}
