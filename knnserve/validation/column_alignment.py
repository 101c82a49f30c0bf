"""Matching of a table's columns to a model's features."""

import re
from collections import defaultdict
from dataclasses import replace

from knnserve.errors import SampleError, ValidationIssue, format_suggestion, format_value
from knnserve.io import ReadOptions, Table
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.feature import Feature
from knnserve.schema.schema import Schema
from knnserve.utils.text_normalization import make_default_column_name, normalize_column_name
from knnserve.validation.omitted_dates import OMITTED_DATE_ADVICE, check_omitted_dates

#: The column index of an optional feature that the table omits.
OMITTED = -1
_DEFAULT_NAME_PATTERN = re.compile(r"column_\d+")


def _list_default_names(schema: Schema) -> list[str]:
    """Return the training table's default column names if it had no header, or else [].

    The one name that is neither a feature nor ignored is the target's.
    """
    used_names = {*schema.names, *schema.ignored_columns}
    if not _DEFAULT_NAME_PATTERN.fullmatch(schema.names[0]):
        return []
    names = [make_default_column_name(index) for index in range(len(used_names) + 1)]
    return names if used_names < set(names) else []


def build_read_options(schema: Schema, options: ReadOptions) -> ReadOptions:
    """Return `options` extended with the columns and categories that `schema` expects."""
    min_column_count = None
    if default_names := _list_default_names(schema):
        required = {feature.name for feature in schema.features if not feature.nullable}
        min_column_count = 0 if default_names[-1] in required else len(default_names)
    return replace(
        options,
        expected_columns=schema.names + schema.ignored_columns,
        expected_header=schema.sentinels.header_cells,
        known_categories=tuple(
            feature.categories if isinstance(feature, CategoricalFeature) else ()
            for feature in schema.features
        ),
        text_columns=schema.text_names,
        min_column_count=min_column_count,
    )


def _rename_log_columns(schema: Schema, table: Table) -> Table:
    """Remove the `sample.` prefix that features have in a prediction log saved as a table."""
    if f"sample.{schema.names[0]}" not in table.column_names:
        return table
    table_names = {*table.column_names}
    names_by_log_column = {f"sample.{name}": name for name in schema.names + schema.ignored_columns}
    if not table_names.issuperset([*[*names_by_log_column][: len(schema.names)], "model_version"]):
        return table
    names = {
        name: f"record.{name}" for key, name in names_by_log_column.items() if key in table_names
    } | names_by_log_column
    columns = [
        replace(column, name=names.get(column.name, column.name)) for column in table.columns
    ]
    return replace(table, columns=columns)


def align_columns(schema: Schema, table: Table) -> Table:
    """Give a headerless table the training table's column names. The target may be absent."""
    table = _rename_log_columns(schema, table)
    names = [] if table.has_header else _list_default_names(schema)
    if not names:
        return table
    if len(table.columns) == len(names) - 1:
        names = [name for name in names if name in schema.names or name in schema.ignored_columns]
    elif len(table.columns) != len(names):
        expected = f"{len(names)} columns as in training, or {len(names) - 1} without the target"
        message = f"expected {expected}, found {len(table.columns)} in {table.name}"
        raise SampleError([ValidationIssue(None, None, "shape", message)])
    pairs = zip(table.columns, names, strict=True)
    return replace(
        table, columns=[replace(column, name=name) for column, name in pairs], has_header=True
    )


def find_feature_columns(schema: Schema, table: Table) -> list[int]:
    """Return each feature's column index. Raises SampleError if one is absent or repeated."""
    indices_by_name: defaultdict[str, list[int]] = defaultdict(list)
    indices_by_normalized_name: defaultdict[str, list[int]] = defaultdict(list)
    known_names, unknown_names = {*schema.names, *schema.ignored_names}, []
    for index, name in enumerate(table.column_names):
        indices_by_name[name].append(index)
        if name not in known_names:
            indices_by_normalized_name[normalize_column_name(name)].append(index)
            unknown_names.append(name)
    matches = [
        indices_by_name.get(name) or indices_by_normalized_name.pop(normalize_column_name(name), [])
        for name in schema.names
    ]
    if any(matches):
        matches = [
            [OMITTED] if not indices and name in schema.optional_names else indices
            for name, indices in zip(schema.names, matches, strict=True)
        ]
    feature_matches = list(zip(schema.features, matches, strict=True))
    if all(len(indices) == 1 for indices in matches):
        if omitted := [feature for feature, indices in feature_matches if indices == [OMITTED]]:
            check_omitted_dates(schema, table, omitted)
        return [indices[0] for indices in matches]
    if not any(matches) and len(matches) > 1:
        expected = ", ".join(map(format_value, schema.names[:3]))
        names = (
            ", ".join(map(format_value, table.column_names[:3]))
            if table.has_header
            else "no header"
        )
        message = f"expected a header that names the features ({expected}, ...), found {names}"
        raise SampleError([ValidationIssue(None, None, "missing", f"{message} in {table.name}")])
    raise SampleError(
        _build_column_issue(table, feature, indices, unknown_names)
        for feature, indices in feature_matches
        if len(indices) != 1
    )


def _build_column_issue(
    table: Table, feature: Feature, indices: list[int], unknown_names: list[str]
) -> ValidationIssue:
    name = feature.name
    expected = f"expected one column of this name in {table.name}"
    if not indices:
        advice = format_suggestion(name, unknown_names[:200])
        if feature.is_optional and not advice:
            advice = f". {OMITTED_DATE_ADVICE}"
        return ValidationIssue(None, name, "missing", f"{expected}, found none{advice}")
    actual = f"columns {indices[0] + 1} and {indices[1] + 1}"
    return ValidationIssue(
        None, name, "repeated_key", f"{expected}, found {actual}. Rename or remove one"
    )
