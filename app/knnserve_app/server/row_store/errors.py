"""The errors of `/rows`. They omit the database's message, which the server log has."""

from knnserve.errors import format_value
from knnserve_app.server.errors import RequestError

_RETRY_HEADERS = {"Retry-After": "1"}


def create_unavailable_error() -> RequestError:
    message = "the row store is unavailable, so nothing was written. Retry the request."
    return RequestError(503, "row_store_unavailable", message, headers=_RETRY_HEADERS)


def create_unconfirmed_error() -> RequestError:
    message = (
        "the row store failed during the write, which was applied either wholly or not at all. "
        "A retry is safe unless the server generates the row IDs."
    )
    return RequestError(503, "write_unconfirmed", message, headers=_RETRY_HEADERS)


def create_capacity_error(row_count: int, max_stored_rows: int) -> RequestError:
    message = (
        f"expected at most {max_stored_rows:,} stored rows (--max-stored-rows), found "
        f"{row_count:,} with this request. Run `knnserve retrain MODEL --row-store URL`, and serve "
        "the result."
    )
    return RequestError(409, "row_store_full", message)


def create_row_not_found_error(row_id: str) -> RequestError:
    message = f"expected the ID of a reference row, found {format_value(row_id)}"
    return RequestError(404, "not_found", message, ["path", "id"])


def create_deletion_error(message: str) -> RequestError:
    return RequestError(409, "too_few_rows", message, ["path", "id"])
