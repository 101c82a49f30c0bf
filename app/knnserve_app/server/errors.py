"""Transport-independent request errors. Each protocol converts them to its error format."""

from collections.abc import Iterable, Mapping, Sequence

from typing_extensions import TypedDict

from knnserve.errors import KnnserveError, SampleError, TooLargeError, ValidationIssue


class ErrorDetail(TypedDict):
    loc: Sequence[str | int]
    msg: str
    type: str


class RequestError(KnnserveError):
    """A rejected request. `status` is an HTTP status code, which gRPC maps to a gRPC code."""

    def __init__(
        self,
        status: int,
        error_type: str,
        message: str,
        loc: Sequence[str | int] = (),
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
        self.details: list[ErrorDetail] = [{"loc": loc, "msg": message, "type": error_type}]
        #: The issues and the size of a batch that failed validation, as in `SampleError`.
        self.issues: Sequence[ValidationIssue] = ()
        self.sample_count: int | None = None


def create_bad_request_error(message: str) -> RequestError:
    return RequestError(400, "bad_request", message)


def to_request_error(error: KnnserveError, *, is_array: bool = True) -> RequestError:
    """Convert `error` to a `RequestError` with the corresponding status code.

    If `is_array`, the body is an array of samples and each error location includes the row index.
    """
    if isinstance(error, RequestError):
        return error
    if isinstance(error, TooLargeError):
        return RequestError(413, "too_large", str(error), ["body"])
    request_error = RequestError(422, "table_invalid", str(error), ["body"])
    if isinstance(error, SampleError):
        request_error.details = to_error_details(error.problems, is_array=is_array)
        request_error.issues, request_error.sample_count = error.problems, error.sample_count
    return request_error


def to_error_details(
    issues: Iterable[ValidationIssue], *, is_array: bool = True
) -> list[ErrorDetail]:
    """Convert validation issues to the items of FastAPI's `detail` list."""

    def get_location(issue: ValidationIssue) -> list[str | int]:
        parts = "body", issue.row if is_array else None, issue.feature
        return [part for part in parts if part is not None]

    return [
        {"loc": get_location(issue), "msg": issue.message, "type": issue.type} for issue in issues
    ]
