"""Finding a prediction log's own fields among the columns of a table."""

from collections.abc import Sequence

from knnserve.errors import TableError, format_value
from knnserve.io.table import Column, Table

#: A record has this key, with the value true, only if its request was excluded from drift.
EXCLUSION_KEY = "excluded_from_drift"
#: The log and its reader add these prefixes to a log key that is also one of the model's columns.
_LOG_KEY_PREFIXES = ("log_", "record.", "")


def find_log_column(table: Table, key: str) -> Column | None:
    """Return the column that holds the log's `key`, such as "time", or None."""
    names = [prefix + key for prefix in _LOG_KEY_PREFIXES if prefix + key in table.column_names]
    return table.columns[table.column_names.index(names[0])] if names else None


def create_model_name_error(
    log_name: str, model_name: str, logged_names: Sequence[str]
) -> TableError:
    """Return the error for a log that has records of several models, but none of `model_name`."""
    return TableError(
        f"{log_name}: expected records of the model {format_value(model_name)}, found "
        f"{', '.join(map(format_value, logged_names[:10]))}. Give the model file the name "
        "under which it is served."
    )
