"""Tests that the public API documents every parameter and has examples that run."""

import doctest
import inspect
import re

import pytest

import knnserve
from knnserve.inference.predictor import Predictor

EXPORTS = {name: getattr(knnserve, name) for name in knnserve.__all__}


def is_knnserve_function(value):
    return inspect.isfunction(value) and value.__module__.startswith("knnserve")


def collect_public_methods():
    """Return the public methods that knnserve defines on exported classes, by qualified name.

    The methods that `Model` inherits from `Predictor` are internal: they take encoded arrays.
    """
    methods = {}
    for cls in filter(inspect.isclass, EXPORTS.values()):
        for name, member in inspect.getmembers_static(cls):
            function = getattr(member, "__func__", member)
            is_internal = name.startswith("_") or member is vars(Predictor).get(name)
            if not is_internal and is_knnserve_function(function):
                methods[function.__qualname__] = function
    return methods


PUBLIC_API = EXPORTS | collect_public_methods()


def get_docstring(value):
    """Return the docstring of `value`. Unlike `inspect.getdoc`, ignore an inherited one."""
    return inspect.cleandoc(value.__doc__ or "")


def get_parameter_names(value):
    function = value.__init__ if inspect.isclass(value) else value
    if not inspect.isfunction(function):
        # An exception class may inherit its constructor from a built-in type.
        return set()
    return set(inspect.signature(function).parameters) - {"self", "cls"}


def parse_documented_names(value):
    """Return the names that have a description in the numpydoc Parameters section of `value`.

    The Attributes section of a class also counts, because it describes a dataclass's fields.
    """
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", get_docstring(value), flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    titles = ["Parameters", "Attributes"] if inspect.isclass(value) else ["Parameters"]
    text = "\n".join(sections.get(title, "") for title in titles)
    entries = re.findall(r"^([\w*][\w*, ]*?)(?: :.*)?\n +\S", text, flags=re.MULTILINE)
    return {name.strip("* ") for entry in entries for name in entry.split(",")}


def parse_doctest(name, global_variables):
    docstring = get_docstring(PUBLIC_API[name])
    return doctest.DocTestParser().get_doctest(docstring, global_variables, name, None, None)


def is_exception_class(value):
    return inspect.isclass(value) and issubclass(value, Exception)


def test_public_api_includes_inherited_methods_but_not_sklearn_methods():
    assert {"Model.predict", "Trained.save", "BaseKNN.fit"} <= set(PUBLIC_API)
    assert not any(name.endswith(".get_params") for name in PUBLIC_API)


@pytest.mark.parametrize("name", PUBLIC_API)
def test_docstring_describes_every_parameter(name):
    value = PUBLIC_API[name]
    assert get_docstring(value)
    assert get_parameter_names(value) - parse_documented_names(value) == set()


@pytest.mark.parametrize(
    "name", [name for name in EXPORTS if not is_exception_class(EXPORTS[name])]
)
def test_docstring_has_example(name):
    assert parse_doctest(name, {}).examples


@pytest.mark.parametrize("name", [name for name in PUBLIC_API if parse_doctest(name, {}).examples])
def test_doctest_passes(name, wine_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    # As in `doctest.testmod`, an example can use the global variables of its module.
    global_variables = vars(inspect.getmodule(PUBLIC_API[name])) | {"url": wine_server.url}
    result = runner.run(parse_doctest(name, global_variables), out=report.append)
    assert result.failed == 0, "".join(report)
