"""Column roles: the user's options, their resolution to indices, and the final assignment."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

from knnserve.errors import TableError, format_option, format_suggestion, format_value
from knnserve.inference.metadata_columns import MetadataColumn
from knnserve.io import Column, Table
from knnserve.io.date_parsing import DateFormat
from knnserve.schema.category_encoder import Scalar
from knnserve.schema.target import Task
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve.utils.text_normalization import find_name_indices
from knnserve_training.data.wide_columns import WideColumn

#: A column's name, or its 1-based position.
ColumnName = str | int
_MAX_LISTED_NAMES = 30
_SINGLE_COLUMN_OPTIONS = "id", "group", "time"
_MULTI_COLUMN_OPTIONS = "drop", "keep", "categorical", "text", "vector", "show"
#: The pairs of options that cannot name the same column.
_CONFLICTING_OPTIONS = (
    ("target", "id"),
    ("target", "group"),
    ("target", "drop"),
    ("keep", "drop"),
    ("categorical", "drop"),
    ("target", "time"),
    ("categorical", "time"),
    ("text", "vector"),
    *product(("text", "vector"), ("target", "drop", "categorical", "time")),
)


@dataclass(frozen=True, kw_only=True)
class ColumnOptions:
    """The options that assign roles to columns, by name or by 1-based position."""

    target: ColumnName | None = None
    task: Task | None = None
    id: ColumnName | None = None
    group: ColumnName | None = None
    #: Disables the detection of a group column.
    no_group: bool = False
    #: The dates or numbers that order the rows for a time series split.
    time: ColumnName | None = None
    #: Disables the detection of a time column, so that the split is random.
    no_time: bool = False
    drop: Sequence[ColumnName] = ()
    keep: Sequence[ColumnName] = ()
    categorical: Sequence[ColumnName] = ()
    text: Sequence[ColumnName] = ()
    vector: Sequence[ColumnName] = ()
    #: The Hugging Face name or the directory of a static embedding model for the text features.
    text_encoder: str | None = None
    #: The columns that are returned with neighbours, in addition to any other role.
    show: Sequence[ColumnName] = ()


@dataclass(frozen=True)
class ColumnRoles:
    """`ColumnOptions` with every column resolved to its 0-based index."""

    target_index: int
    id_index: int | None
    group_index: int | None
    time_index: int | None
    drop: set[int]
    keep: set[int]
    categorical: set[int]
    text: set[int]
    vector: set[int]
    show: set[int]

    @property
    def excluded_indices(self) -> set[int]:
        """The columns that the options exclude from the features."""
        indices = (*self.drop, self.id_index, self.group_index)
        return {index for index in indices if index is not None} - self.keep


@dataclass
class ColumnAssignment:
    """The encoded and ignored columns of a table. Integer keys are column indices."""

    features: dict[int, FloatArray] = field(default_factory=dict)
    categories: dict[int, tuple[Scalar, ...]] = field(default_factory=dict)
    wide_columns: dict[int, WideColumn] = field(default_factory=dict)
    #: The ignored columns that become text features if they are useful.
    text_candidates: dict[int, Column] = field(default_factory=dict)
    #: The categorical features that become text features if their words are useful, each with the
    #: entries of `notes` about its categories.
    phrase_categories: dict[int, tuple[Column, list[str]]] = field(default_factory=dict)
    ignored_reasons: dict[int, str] = field(default_factory=dict)
    #: For each ID column, the group ID of each row if it became the group column.
    group_ids_by_column: dict[int, IntArray] = field(default_factory=dict)
    date_columns: dict[str, tuple[DateFormat, FloatArray]] = field(default_factory=dict)
    #: The components of the date and time columns that are features without feature selection.
    date_components: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: The column of the `time` option, if that is set.
    time_columns: tuple[MetadataColumn, ...] = ()
    notes: list[str] = field(default_factory=list)


def resolve_column_roles(table: Table, options: ColumnOptions) -> ColumnRoles:
    """Resolve `options` to column indices. Raise TableError if one is invalid or conflicting."""
    if options.target is None:
        raise TableError(
            f"{table.name}: specify the target column with {format_option('target')}. "
            f"{_format_available_columns(table)}"
        )
    if options.task not in (None, "classification", "regression"):
        raise TableError(
            f'{format_option("task")}: expected "classification" or "regression", found '
            f"{format_value(options.task)}."
        )
    for option in "group", "time":
        if getattr(options, f"no_{option}") and getattr(options, option) is not None:
            raise TableError(
                f"{format_option(option)} and {format_option(f'no_{option}', True)} are mutually "
                f"exclusive. Pass only one of them."
            )
    target_index = find_column_index(table, options.target, "target")
    indices = {"target": {target_index}}
    for option in (*_SINGLE_COLUMN_OPTIONS, *_MULTI_COLUMN_OPTIONS):
        indices[option] = _find_column_indices(table, getattr(options, option), option)
    for first_option, second_option in _CONFLICTING_OPTIONS:
        if conflicts := indices[first_option] & indices[second_option]:
            raise TableError(
                f"{format_value(table.column_names[min(conflicts)])} was passed to both "
                f"{format_option(first_option)} and {format_option(second_option)}. Choose one."
            )
    return ColumnRoles(
        target_index=target_index,
        id_index=min(indices["id"], default=None),
        group_index=min(indices["group"], default=None),
        time_index=min(indices["time"], default=None),
        drop=indices["drop"],
        keep=indices["keep"] | indices["categorical"] | indices["text"] | indices["vector"],
        categorical=indices["categorical"],
        text=indices["text"],
        vector=indices["vector"],
        show=indices["show"],
    )


def _find_column_indices(
    table: Table, entries: Sequence[ColumnName] | ColumnName | None, option: str
) -> set[int]:
    """Return the indices of the columns in `entries`, each of which may be comma-separated."""
    if entries is None:
        return set()
    if isinstance(entries, str | int):
        entries = [entries]
    indices: set[int] = set()
    for entry in entries:
        # A column name may itself contain a comma.
        if option in _SINGLE_COLUMN_OPTIONS or find_name_indices(str(entry), table.column_names):
            indices.add(find_column_index(table, entry, option))
        else:
            names = str(entry).split(",")
            indices.update(find_column_index(table, name, option) for name in names)
    return indices


def find_column_index(table: Table, column: ColumnName, option: str) -> int:
    """Return the index of `column`. A matching name takes precedence over a position."""
    name = str(column).strip()
    prefix = f"{format_option(option)}: {table.name}"
    indices = find_name_indices(str(column), table.column_names)
    if len(indices) == 1:
        return indices[0]
    if indices:
        raise TableError(
            f"{prefix} has columns {indices[0] + 1} and {indices[1] + 1} both named "
            f"{format_value(name)}. Pass the position of one."
        )
    if name.isdecimal() and 1 <= int(name) <= len(table.columns):
        return int(name) - 1
    suggestion = format_suggestion(name, table.column_names) or "."
    raise TableError(
        f"{prefix} has no column {format_value(name)}{suggestion} "
        f"{_format_available_columns(table)}"
    )


def _format_available_columns(table: Table) -> str:
    column_count = len(table.columns)
    if not table.has_header:
        return (
            f"No header was detected, so pass a position from 1 to {column_count}, or "
            f"{format_option('header', True)}."
        )
    names = ", ".join(map(format_value, table.column_names[:_MAX_LISTED_NAMES]))
    if column_count > _MAX_LISTED_NAMES:
        names += f" and {column_count - _MAX_LISTED_NAMES} more"
    return f"Its columns are {names}."
