"""Assignment of text and vector columns, whether declared or detected, to the features."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from knnserve.errors import TableError, format_option, format_value
from knnserve.io import Column, Table
from knnserve.io.vector_parsing import parse_vector_column
from knnserve.schema.text import MAX_TEXT_LENGTH
from knnserve.text.static_embedding import load_static_embedding
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.columns.name_heuristics import is_id_name, tokenize_name
from knnserve_training.columns.roles import ColumnAssignment, ColumnRoles
from knnserve_training.columns.text_heuristics import detect_text_leakage
from knnserve_training.columns.text_screening import screen_phrase_categories, screen_text_columns
from knnserve_training.data.wide_columns import TextColumn, VectorColumn

SUGGESTED_TEXT_ENCODER = "minishlab/potion-base-8M"
#: Below this median number of rows for each class, pretrained embeddings help most.
_FEW_ROWS_PER_CLASS = 50


def assign_wide_column(
    assignment: ColumnAssignment, table: Table, index: int, column: Column, roles: ColumnRoles
) -> bool:
    """Assign the role of a declared text column or a vector column. Return False for any other."""
    if index in roles.text:
        add_text_feature(assignment, table, index, column)
        return True
    is_declared = index in roles.vector
    has_other_role = index in {*roles.excluded_indices, *roles.categorical, roles.time_index}
    has_id_name = not (table.as_is or index in roles.keep) and is_id_name(
        tokenize_name(column.name)
    )
    if not is_declared and (has_other_role or has_id_name):
        return False
    vectors = parse_vector_column(table, column, is_declared=is_declared)
    if vectors is None:
        return False
    vector_column, codes = VectorColumn.from_vectors(column.name, vectors)
    if len(np.unique(codes)) == 1 and not (table.as_is or index in roles.keep):
        assignment.ignored_reasons[index] = "constant"
    else:
        assignment.features[index], assignment.wide_columns[index] = codes, vector_column
    return True


def add_text_feature(
    assignment: ColumnAssignment, table: Table, index: int, column: Column
) -> None:
    """Add `column` as a text feature. Raise TableError if a text exceeds `MAX_TEXT_LENGTH`."""
    texts = column.to_strings()
    for row_index, text in enumerate(texts):
        if len(text) > MAX_TEXT_LENGTH:
            raise TableError(
                f"{table.format_location(row_index, column.name)}: expected a text of at most "
                f"{MAX_TEXT_LENGTH:,} characters, found {len(text):,}. Truncate it, or pass "
                f"{format_option('drop', column.name)}."
            )
    text_column, assignment.features[index] = TextColumn.from_texts(column.name, texts)
    if not text_column.texts:
        raise TableError(
            f"{table.name}, column {format_value(column.name)}: expected text in a labelled row, "
            f"found only blank cells. Remove it from {format_option('text')}."
        )
    assignment.wide_columns[index] = text_column


def convert_phrase_categories(
    assignment: ColumnAssignment, table: Table, targets: FloatArray, class_count: int
) -> None:
    """Make a text feature of each of `assignment.phrase_categories` whose words are useful.

    `table` is for the labelled rows. `assignment` is modified in place.
    """
    candidates = {
        index: column.to_strings()
        for index, (column, _) in assignment.phrase_categories.items()
        if index in assignment.features
    }
    if not candidates:
        return
    other_values = _stack_tabular_values(assignment, len(targets), excluded_indices=candidates)
    for index in screen_phrase_categories(candidates, other_values, targets, class_count):
        column, category_notes = assignment.phrase_categories[index]
        add_text_feature(assignment, table, index, column)
        del assignment.categories[index]
        assignment.notes = [note for note in assignment.notes if note not in category_notes]


def select_text_features(
    assignment: ColumnAssignment,
    table: Table,
    targets: FloatArray,
    target_column: Column,
    *,
    class_count: int,
    groups: IntArray | None,
) -> None:
    """Make a feature of each of `assignment.text_candidates` that is useful, or is all there is.

    `table` and `target_column` are for the labelled rows. `assignment` is modified in place.
    """
    required = {
        index: column.get_texts(assignment.features[index])
        for index, column in assignment.wide_columns.items()
        if isinstance(column, TextColumn)
    }
    vectors = (
        column.vectors
        for column in assignment.wide_columns.values()
        if isinstance(column, VectorColumn)
    )
    candidates = {i: column.to_strings() for i, column in assignment.text_candidates.items()}
    target_cells = target_column.to_strings()
    leaks = {
        index: leak
        for index, texts in (required | candidates).items()
        if (leak := detect_text_leakage(texts, targets, target_cells, class_count))
    }
    eligible = {index: texts for index, texts in candidates.items() if index not in leaks}
    has_alternatives = bool(assignment.features or assignment.date_columns)
    selected = set()
    if len(eligible) + has_alternatives > 1:
        selected = screen_text_columns(
            eligible,
            [*required.values(), *vectors],
            _stack_tabular_values(assignment, len(targets)),
            targets,
            class_count=class_count,
            groups=groups,
        )
    if not (selected or has_alternatives):
        selected = set(eligible or candidates)

    for index, column in assignment.text_candidates.items():
        if index in selected:
            add_text_feature(assignment, table, index, column)
            del assignment.ignored_reasons[index]
            assignment.group_ids_by_column.pop(index, None)
        elif index in leaks:
            assignment.ignored_reasons[index] = f"target leakage: {leaks[index]}"
        else:
            assignment.ignored_reasons[index] += " (it does not lower the validation loss)"
    assignment.features = dict(sorted(assignment.features.items()))
    for index in sorted(leaks.keys() & assignment.features.keys()):
        name = table.column_names[index]
        assignment.notes.append(
            f"{format_value(name)} suggests target leakage: {leaks[index]}. If it is unavailable "
            f"at prediction time, pass {format_option('drop', name)}."
        )


def _stack_tabular_values(
    assignment: ColumnAssignment, row_count: int, *, excluded_indices: Collection[int] = ()
) -> FloatArray:
    """Return the columns of the features that are not wide, and of the dates."""
    columns = [seconds for _, seconds in assignment.date_columns.values()]
    skipped_indices = {*assignment.wide_columns, *excluded_indices}
    columns += [values for i, values in assignment.features.items() if i not in skipped_indices]
    return np.column_stack([np.empty((row_count, 0)), *columns])


def attach_text_encoder(
    assignment: ColumnAssignment, text_encoder: str | None, targets: FloatArray, class_count: int
) -> None:
    """Give each text feature the pretrained model `text_encoder`, or else suggest one if useful."""
    columns = {i: c for i, c in assignment.wide_columns.items() if isinstance(c, TextColumn)}
    if text_encoder is not None and not columns:
        assignment.notes.append(
            f"{format_option('text_encoder')} has no effect, because no feature is text. Declare "
            f"one with {format_option('text')}."
        )
    elif text_encoder is not None:
        static_embedding = load_static_embedding(text_encoder)
        for index, column in columns.items():
            assignment.wide_columns[index] = replace(column, static_embedding=static_embedding)
    elif columns and class_count and _compute_median_class_size(targets) < _FEW_ROWS_PER_CLASS:
        assignment.notes.append(
            f"Most classes have fewer than {_FEW_ROWS_PER_CLASS} rows. For English text, "
            "pretrained embeddings are likely to be more accurate: pass "
            f"{format_option('text_encoder', SUGGESTED_TEXT_ENCODER)}."
        )


def _compute_median_class_size(targets: FloatArray) -> float:
    return float(np.median(np.unique(targets, return_counts=True)[1]))
