"""Parsing of the target column, and inference of the task from its values."""

from dataclasses import dataclass, field

import numpy as np

from knnserve.errors import TableError, TooLargeError, format_option, format_value
from knnserve.io import Column, Table
from knnserve.io.number_parsing import is_missing_cell
from knnserve.schema.category_encoder import Scalar
from knnserve.schema.target import MAX_CLASSES, Task
from knnserve.utils.arrays import FloatArray
from knnserve.utils.text_normalization import MISSING_LABEL_TOKENS, MISSING_TOKENS
from knnserve_training.columns.column_profile import ColumnProfile, factorize_categories

#: An integer target with more distinct values than this implies regression.
_MAX_INTEGER_CLASSES = 30


@dataclass(frozen=True)
class ParsedTarget:
    """The encoded target column and its task."""

    task: Task
    task_reason: str
    #: Shape (table rows,). The class index or regression target, or NaN for an unlabelled row.
    values: FloatArray
    classes: list[Scalar] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def labels(self) -> list[str]:
        """The classes as strings."""
        return list(map(format_label, self.classes))


def format_label(value: Scalar) -> str:
    """Return the class `value` as a string, in lower case if it is a boolean."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def parse_target(table: Table, column: Column, task: Task | None) -> ParsedTarget:
    """Encode `column` as the target of `task`, which is inferred if it is None."""
    profile = ColumnProfile(column, MISSING_LABEL_TOKENS)
    location = f"{table.name}, column {format_value(column.name)}"
    regression_option = format_option("task", "regression")
    if not profile.non_missing_count and len(profile.value_counts) < 2:
        raise TableError(
            f"{location}: expected at least 1 labelled row, found 0. Check "
            f"{format_option('target')}."
        )
    is_task_inferred = task is None
    if task is None:
        if not profile.is_text:
            remedy = f", or pass {format_option('task', 'classification')}"
            table.check_numbers(profile.column, profile.numeric_values, remedy)
        task, reason = _infer_task(profile)
    else:
        reason = f"{format_option('task', task)} was specified"
    if task == "regression":
        table.check_numbers(profile.column, profile.numeric_values)
        return ParsedTarget(task, reason, profile.numeric_values)

    if profile.distinct_count > MAX_CLASSES:
        raise TooLargeError(
            f"{location}: expected at most {MAX_CLASSES:,} classes, found "
            f"{profile.distinct_count:,}. Check {format_option('target')}, or pass "
            f"{regression_option} for a numeric target."
        )
    encoded = factorize_categories(profile, allow_floats=False)
    classes = list(encoded.categories)
    notes = encoded.notes + _build_missing_label_notes(profile, classes)
    if is_task_inferred and len(classes) > 10 and isinstance(classes[0], int):
        notes.append(
            f"If {format_value(column.name)} contains counts or quantities, pass "
            f"{regression_option}."
        )
    return ParsedTarget(task, reason, encoded.codes, classes, notes)


def _build_missing_label_notes(profile: ColumnProfile, classes: list[Scalar]) -> list[str]:
    """Return notes on whether tokens such as "NA" were read as classes or as missing labels."""
    notes = [
        f"The label {format_value(label)} was read as a class. If it denotes a missing value, "
        f"clear those cells."
        for label in classes
        if label in MISSING_TOKENS
    ]
    missing_tokens = [
        value for value in profile.value_counts if is_missing_cell(value) and value not in classes
    ]
    if missing_tokens:
        notes.append(f"The label {format_value(missing_tokens[0])} was read as a missing value.")
    return notes


def _infer_task(profile: ColumnProfile) -> tuple[Task, str]:
    """Return the task that the target's values imply, and the reason for the model card."""
    name, distinct_count = format_value(profile.name), profile.distinct_count
    is_categorical = (
        profile.non_numeric_count
        or distinct_count < 2
        or profile.column.declared_type == "category"
    )
    if not is_categorical and not profile.is_integral:
        return "regression", f"{name} contains non-integer numbers"
    if is_categorical or profile.has_leading_zeros:
        return "classification", f"{name} contains class labels"
    counts = np.unique(profile.finite_values, return_counts=True)[1]
    is_balanced = counts.min() == counts.max() >= 5
    has_high_cardinality = distinct_count > _MAX_INTEGER_CLASSES or (
        distinct_count > 10 and 3 * distinct_count > profile.non_missing_count
    )
    if has_high_cardinality and not is_balanced:
        return "regression", f"{name} contains {distinct_count:,} distinct numbers"
    return "classification", f"{name} contains {distinct_count:,} distinct integers"
