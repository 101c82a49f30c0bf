"""Exceptions for user errors, and formatters for the values, options and suggestions in them."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from heapq import nlargest
from itertools import islice

MAX_VALIDATION_ISSUES = 20
MAX_FORMATTED_LENGTH = 40


class KnnserveError(Exception):
    """Base class of user errors. The CLI prints the message without a traceback."""


class ModelFileError(KnnserveError):
    """A model file is missing, corrupt, not a knnserve model, or in a newer format."""


class TableError(KnnserveError, ValueError):
    """A table cannot be parsed, or is not valid training data."""


class TooLargeError(KnnserveError, ValueError):
    """An input exceeds a documented size limit."""


class GateError(KnnserveError):
    """A model failed a quality gate, so it was not saved."""


class RowStoreError(KnnserveError):
    """A row store is unreachable, cannot commit, or is not in a supported format."""


class ServiceError(KnnserveError):
    """The server did not respond, or rejected a request for a reason other than its samples.

    Parameters
    ----------
    message : str
        The cause and the remedy.
    status : int, optional
        The HTTP status code, or None if there was no response. Stored as `status`.

    Examples
    --------
    >>> ServiceError("the API key is invalid", 401).status
    401
    """

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class ValidationIssue:
    """One validation failure. `row` or `feature` is None if it applies to all of them."""

    row: int | None
    feature: str | None
    type: str
    message: str

    def __str__(self) -> str:
        location = [] if self.row is None else [f"row {self.row}"]
        if self.feature is not None:
            location.append(f"feature {format_value(self.feature)}")
        return f"{', '.join(location)}: {self.message}" if location else self.message


class SampleError(KnnserveError, ValueError):
    """One or more samples failed validation against the model's schema.

    Parameters
    ----------
    problems : iterable of ValidationIssue
        The validation issues, each with a `row`, `feature`, `type` and `message`. The first 20
        are stored as the list `problems`.
    sample_count : int, optional
        The number of samples in the rejected batch, valid or not, if it is known.
    """

    def __init__(
        self, problems: Iterable[ValidationIssue], sample_count: int | None = None
    ) -> None:
        self.problems = list(islice(problems, MAX_VALIDATION_ISSUES))
        self.sample_count = sample_count
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def truncate_text(text: str) -> str:
    """Truncate `text` to `MAX_FORMATTED_LENGTH` characters and replace lone surrogates."""
    truncated = text if len(text) <= MAX_FORMATTED_LENGTH else text[:MAX_FORMATTED_LENGTH] + "..."
    return truncated.encode(errors="replace").decode()


def format_value(value: object) -> str:
    """Format `value` for an error message: a scalar as truncated JSON, a container by its type."""
    if isinstance(value, str):
        return json.dumps(truncate_text(value), ensure_ascii=False)
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list | tuple):
        return "an array"
    if isinstance(value, int) and abs(value) >= 10**MAX_FORMATTED_LENGTH:
        return f"an integer of more than {MAX_FORMATTED_LENGTH} digits"
    if value is None or isinstance(value, int | float):
        return json.dumps(value).removesuffix(".0")
    return truncate_text(str(value))


def _format_keyword_argument(name: str, value: object) -> str:
    if value is None:
        return name
    return f"{name}={value if isinstance(value, bool) else format_value(value)}"


_option_formatter: Callable[[str, object], str] = _format_keyword_argument


def format_option(name: str, value: object = None) -> str:
    """Format an option for a message, in the syntax of the active interface.

    `name` is the Python keyword. The result is `drop="age"` in Python and `--drop "age"` in the
    CLI.
    """
    return _option_formatter(name, value)


@contextmanager
def use_option_formatter(formatter: Callable[[str, object], str]) -> Iterator[None]:
    """Make `format_option` call `formatter`, in every thread, until the block exits."""
    global _option_formatter
    previous_formatter = _option_formatter
    _option_formatter = formatter
    try:
        yield
    finally:
        _option_formatter = previous_formatter


def format_suggestion(unknown_name: str, valid_names: Sequence[str]) -> str:
    """Return '. Did you mean "x"?' for the valid name closest to `unknown_name`, or else ""."""
    text = truncate_text(unknown_name).casefold()
    bigrams = {text[start : start + 2] for start in range(len(text) - 1)}
    # difflib is slow, so it compares only the names that share the most bigrams.
    candidates = nlargest(
        8, valid_names, key=lambda name: sum(map(name.casefold().__contains__, bigrams))
    )
    names_by_key = {truncate_text(name).casefold(): name for name in candidates}
    matches = get_close_matches(text, names_by_key, n=1)
    return f". Did you mean {format_value(names_by_key[matches[0]])}?" if matches else ""
