"""Conversion of a table to a dataset: its target, features, metadata and ignored columns."""

from dataclasses import replace
from functools import partial
from pathlib import PurePath

import numpy as np

from knnserve.errors import TableError, TooLargeError, format_option, format_value
from knnserve.io import Column, ReadOptions, Table
from knnserve.io.sentinel_decoding import fit_sentinels
from knnserve.schema.categorical import MAX_CATEGORIES
from knnserve.utils.arrays import IntArray
from knnserve.utils.text_normalization import MISSING_TOKENS
from knnserve_training.columns.column_profile import (
    ColumnProfile,
    factorize_categories,
)
from knnserve_training.columns.datetime_columns import (
    RECENCY_COMPONENT,
    find_candidate_components,
    parse_date_column,
    parse_time_column,
)
from knnserve_training.columns.feature_checks import (
    check_has_features,
    check_magnitude,
    check_numeric_columns,
    check_unique_feature_names,
)
from knnserve_training.columns.group_detection import detect_group_column
from knnserve_training.columns.leakage import drop_leaking_features
from knnserve_training.columns.metadata import build_metadata_columns
from knnserve_training.columns.role_inference import (
    find_matching_rule,
    has_phrase_categories,
    is_text_candidate,
)
from knnserve_training.columns.roles import (
    ColumnAssignment,
    ColumnOptions,
    ColumnRoles,
    resolve_column_roles,
)
from knnserve_training.columns.sentinels import clear_sentinel_labels
from knnserve_training.columns.target import ParsedTarget, parse_target
from knnserve_training.columns.wide_detection import (
    add_text_feature,
    assign_wide_column,
    attach_text_encoder,
    convert_phrase_categories,
    select_text_features,
)
from knnserve_training.data.dataset import Dataset
from knnserve_training.provenance import record_options

MAX_FEATURES = 2000
#: The maximum number of columns after one-hot encoding.
MAX_ONE_HOT_WIDTH = 4000
_EMPTY_REASON = "empty"


def build_dataset(
    table: Table, options: ColumnOptions, read_options: ReadOptions | None = None
) -> Dataset:
    """Assign a role to each column of `table`, and return its labelled rows as a dataset.

    `read_options` are those that `table` was read with, and are only recorded.
    """
    roles = resolve_column_roles(table, options)
    if not len(table):
        raise TableError(
            f"{table.name}: found column names but no rows. Check that the table has data rows."
        )
    table.check_rows()
    table = _decode_sentinels(table, roles, options)
    target = parse_target(table, table.columns[roles.target_index], options.task)
    row_indices = np.flatnonzero(~np.isnan(target.values))
    targets, names = target.values[row_indices], table.column_names

    assignment = _assign_roles(table, row_indices, roles)
    check_numeric_columns(table, row_indices, assignment, target, roles.target_index)
    drop_leaking_features(table, assignment, targets, roles)
    find_groups = partial(_find_groups, table, row_indices, target, roles, options)
    labeled_table = replace(table, line_numbers=table.line_numbers[row_indices])
    convert_phrase_categories(assignment, labeled_table, targets, len(target.classes))
    if assignment.text_candidates or assignment.wide_columns:
        id_columns = assignment.group_ids_by_column
        other_ids = {i: id_columns[i] for i in id_columns if i not in assignment.text_candidates}
        select_text_features(
            assignment,
            labeled_table,
            targets,
            table.columns[roles.target_index].take_rows(row_indices),
            class_count=len(target.classes),
            groups=find_groups(other_ids)[1],
        )
    attach_text_encoder(assignment, options.text_encoder, targets, len(target.classes))
    if not assignment.features:
        _add_fallback_date_features(table, assignment, roles)
    check_has_features(table, assignment)
    check_unique_feature_names(table, assignment, roles.target_index)

    notes = [*table.messages, *target.notes, *assignment.notes]
    id_columns = assignment.group_ids_by_column
    group_index, groups, group_notes = find_groups(id_columns)
    notes += group_notes
    id_index = roles.id_index
    if id_index is None:
        # The ID column with the most distinct values identifies the rows best.
        id_index = max(id_columns, key=lambda index: id_columns[index].max(), default=None)
    metadata_columns = build_metadata_columns(
        table, row_indices, id_index=id_index, group_index=group_index, shown_indices=roles.show
    )
    # An empty, unnamed column is listed only if the table has no header, because prediction then
    # matches the columns by position.
    ignored_columns = {
        names[index]: reason
        for index, reason in sorted(assignment.ignored_reasons.items())
        if table.columns[index].has_name or reason != _EMPTY_REASON or not table.has_header
    }
    return Dataset(
        name=PurePath(table.name).stem,
        target_name=names[roles.target_index],
        task=target.task,
        task_reason=target.task_reason,
        feature_names=[names[index] for index in assignment.features],
        categories={names[index]: values for index, values in assignment.categories.items()},
        values=np.column_stack(list(assignment.features.values())),
        targets=targets,
        row_numbers=row_indices,
        classes=target.classes,
        labels=target.labels,
        wide_columns={names[index]: column for index, column in assignment.wide_columns.items()},
        metadata_columns=metadata_columns + assignment.time_columns,
        groups=groups,
        group_column_name=None if group_index is None else names[group_index],
        date_columns=assignment.date_columns,
        date_components=assignment.date_components,
        excluded_columns=frozenset(names[index] for index in roles.excluded_indices),
        use_heuristics=not table.as_is,
        detect_time_column=roles.time_index is None and not options.no_time,
        ignored_columns=ignored_columns,
        column_names=names,
        sentinels=table.sentinels,
        unlabeled_count=len(table) - len(row_indices),
        notes=notes,
        options=record_options(options, read_options or ReadOptions()),
    )


def _find_groups(
    table: Table,
    row_indices: IntArray,
    target: ParsedTarget,
    roles: ColumnRoles,
    options: ColumnOptions,
    id_columns: dict[int, IntArray],
) -> tuple[int | None, IntArray | None, list[str]]:
    """Return the group column's index, each row's group ID, and notes for the model card."""
    if roles.group_index is not None:
        group_column = table.columns[roles.group_index].take_rows(row_indices)
        return roles.group_index, ColumnProfile(group_column).compute_group_ids(), []
    if options.no_group or table.as_is:
        return None, None, []
    targets = target.values[row_indices]
    return detect_group_column(id_columns, table.column_names, targets, len(target.classes))


def _decode_sentinels(table: Table, roles: ColumnRoles, options: ColumnOptions) -> Table:
    """Return `table` with sentinels decoded, except in the columns that are read verbatim."""
    verbatim_indices = {roles.id_index, roles.group_index, roles.time_index}
    verbatim_indices |= roles.drop | roles.categorical | roles.text | roles.vector
    if options.task == "classification":
        verbatim_indices.add(roles.target_index)
    table = fit_sentinels(
        table,
        excluded_indices=verbatim_indices,
        target_index=None if options.task else roles.target_index,
    )
    return clear_sentinel_labels(table, roles.target_index)


def _assign_roles(table: Table, row_indices: IntArray, roles: ColumnRoles) -> ColumnAssignment:
    """Encode or ignore each column except the target, using only the rows `row_indices`."""
    assignment = ColumnAssignment()
    # This table only maps an index among the labelled rows to a line number in error messages.
    labeled_table = replace(table, line_numbers=table.line_numbers[row_indices])
    explicit_reasons = _build_explicit_ignore_reasons(roles)
    excluded_indices = roles.excluded_indices
    one_hot_width = 0
    for index, column in enumerate(table.columns):
        if index == roles.target_index:
            continue
        labeled_column = column if len(row_indices) == len(table) else column.take_rows(row_indices)
        if assign_wide_column(assignment, labeled_table, index, labeled_column, roles):
            continue
        profile = _build_profile(
            table, labeled_column, is_first_column=index == len(assignment.ignored_reasons)
        )
        is_empty = not profile.non_missing_count
        has_explicit_role = table.as_is or index in roles.keep or index in explicit_reasons
        rule = None if has_explicit_role or is_empty else find_matching_rule(profile)
        is_forced = index in roles.keep or (table.as_is and index not in excluded_indices)
        # A forced feature that is numeric stays numeric, even if it could be parsed as dates.
        is_forced_text = is_forced and index not in roles.categorical and profile.is_text

        if index == roles.time_index:
            time_column = parse_time_column(labeled_table, profile)
            assignment.time_columns = (time_column,)
            if date_format := time_column.spec.date_format:
                assignment.date_columns[profile.name] = date_format, time_column.numeric_values
        elif (rule and rule.role == "date") or is_forced_text:
            _add_date_column(assignment, labeled_table, profile)

        is_temporal = index == roles.time_index or profile.name in assignment.date_columns
        if is_forced and is_temporal and not is_empty:
            _add_date_feature(assignment, index, profile.name)
        elif index in explicit_reasons and (index not in roles.keep or is_empty):
            assignment.ignored_reasons[index] = explicit_reasons[index]
        elif is_empty:
            assignment.ignored_reasons[index] = _EMPTY_REASON
        elif rule and rule.role != "category":
            assignment.ignored_reasons[index] = rule.reason
            if is_text_candidate(profile):
                assignment.text_candidates[index] = profile.column
        elif index not in roles.categorical and _is_text_feature(profile, is_forced=is_forced):
            add_text_feature(assignment, labeled_table, index, profile.column)
        else:
            is_categorical = index in roles.categorical or rule is not None
            _add_feature(
                assignment,
                labeled_table,
                index,
                profile,
                is_categorical=is_categorical,
                is_forced=is_forced,
            )
            one_hot_width += len(assignment.categories.get(index, ())) or 1
            _check_size_limits(table, assignment, one_hot_width)

        # An unnamed index with duplicates results from concatenating tables, and is not an ID.
        is_concatenated_index = (
            profile.name_tokens == ["unnamed"]
            and profile.distinct_count < profile.non_missing_count
        )
        if index == roles.id_index or (rule and rule.role == "id" and not is_concatenated_index):
            assignment.group_ids_by_column[index] = profile.compute_group_ids()
    return assignment


def _is_text_feature(profile: ColumnProfile, *, is_forced: bool) -> bool:
    """Return whether a feature is text, as opposed to numeric or categorical."""
    if not profile.is_text or profile.has_unit_values:
        return False
    is_inferred = is_forced and profile.column.declared_type != "category"
    return profile.distinct_count > MAX_CATEGORIES or (is_inferred and is_text_candidate(profile))


def _build_explicit_ignore_reasons(roles: ColumnRoles) -> dict[int, str]:
    """Return the reason, by column index, for each column that an option makes a non-feature."""
    reasons = dict.fromkeys(roles.drop, f"dropped with {format_option('drop')}")
    indices = {"time": roles.time_index, "group": roles.group_index, "id": roles.id_index}
    for option, index in indices.items():
        if index is not None:
            reasons[index] = f"the {option} column, set with {format_option(option)}"
    return reasons


def _build_profile(table: Table, column: Column, *, is_first_column: bool) -> ColumnProfile:
    """Return the profile of `column`, in which "NA" is either missing or a category."""
    profile = ColumnProfile(column, is_first_column=is_first_column, has_header=table.has_header)
    # R writes every missing value as "NA". In such a table, numeric columns also contain it.
    if profile.has_na_category and not any(
        "NA" in other.to_strings() and not ColumnProfile(other).is_text for other in table.columns
    ):
        return ColumnProfile(column, MISSING_TOKENS - {"NA"})
    return profile


def _add_date_column(assignment: ColumnAssignment, table: Table, profile: ColumnProfile) -> None:
    """Add the parsed dates of `profile` to `assignment`, or a note if one of them is invalid."""
    if not profile.date_format:
        return
    try:
        parsed_dates = parse_date_column(table, profile, profile.date_format)
    except TableError as error:
        assignment.notes.append(f"A column could not be parsed as dates. {error}")
    else:
        assignment.date_columns[profile.name] = parsed_dates


def _add_date_feature(assignment: ColumnAssignment, index: int, name: str) -> None:
    """Add a date column, or a numeric time column, as a feature with all candidate components."""
    if name in assignment.date_columns:
        _, seconds = assignment.date_columns[name]
        assignment.features[index] = seconds
        assignment.date_components[name] = find_candidate_components(seconds)
    else:
        assignment.features[index] = assignment.time_columns[0].numeric_values
        assignment.date_components[name] = (RECENCY_COMPONENT,)


def _add_fallback_date_features(
    table: Table, assignment: ColumnAssignment, roles: ColumnRoles
) -> None:
    """Add the ignored date and time columns as features, for a table that has no others."""
    for index in sorted(assignment.ignored_reasons.keys() - roles.excluded_indices):
        name = table.column_names[index]
        if index == roles.time_index or name in assignment.date_columns:
            _add_date_feature(assignment, index, name)
            del assignment.ignored_reasons[index]


def _add_feature(
    assignment: ColumnAssignment,
    table: Table,
    index: int,
    profile: ColumnProfile,
    *,
    is_categorical: bool,
    is_forced: bool,
) -> None:
    """Add column `index` as a feature. Its type is inferred unless `is_categorical` is true.

    Inferred categories may later be converted to text, unless `is_forced` is true.
    """
    drop_option = format_option("drop", profile.name)
    is_categorical = is_categorical or profile.column.declared_type == "category"
    if not is_categorical and (not profile.is_text or profile.has_unit_values):
        remedy = ""
        if profile.non_numeric_count > 2:
            categorical_option = format_option("categorical", profile.name)
            remedy = f", or pass {categorical_option} or {drop_option} if the column is not numeric"
        table.check_numbers(profile.column, profile.numeric_values, remedy)
        check_magnitude(table, profile.name, profile.numeric_values)
        assignment.features[index] = profile.numeric_values
        return
    if profile.distinct_count > MAX_CATEGORIES:
        raise TooLargeError(
            f"{table.name}, column {format_value(profile.name)}: expected at most "
            f"{MAX_CATEGORIES:,} categories, found {profile.distinct_count:,}. Pass {drop_option}, "
            f"{format_option('text', profile.name)}, or {format_option('group', profile.name)} if "
            "it is an ID."
        )
    encoded = factorize_categories(profile, allow_floats=True)
    assignment.features[index] = encoded.codes
    assignment.categories[index] = encoded.categories
    assignment.notes += encoded.notes
    if not (is_categorical or is_forced) and has_phrase_categories(profile):
        assignment.phrase_categories[index] = profile.column, encoded.notes


def _check_size_limits(table: Table, assignment: ColumnAssignment, one_hot_width: int) -> None:
    if len(assignment.features) > MAX_FEATURES:
        raise TooLargeError(
            f"{table.name}: expected at most {MAX_FEATURES:,} features, found more. "
            "Drop some columns, or apply dimensionality reduction first."
        )
    if one_hot_width > MAX_ONE_HOT_WIDTH:
        categories = assignment.categories
        name = table.column_names[max(categories, key=lambda index: len(categories[index]))]
        raise TooLargeError(
            f"{table.name}: expected at most {MAX_ONE_HOT_WIDTH:,} columns after one-hot encoding, "
            f"found more. Pass {format_option('drop', name)}, which has the most categories."
        )
