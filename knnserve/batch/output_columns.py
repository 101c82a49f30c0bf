"""The columns that bulk scoring adds to a table, independent of the output format."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress, count

import numpy as np

from knnserve.batch.explanation_columns import ExplanationOptions
from knnserve.errors import KnnserveError, format_option
from knnserve.explain.explanations import explain_batch
from knnserve.filtering.filtered_search import find_filtered_neighbors
from knnserve.filtering.filters import extract_table_filter_values
from knnserve.inference.kernel import FLAGGED_COLUMN
from knnserve.inference.prediction import PredictionBatch
from knnserve.inference.predictor import Predictor
from knnserve.io import Frame, Table, collect_frame, convert_frame_to_table
from knnserve.io.frames import concatenate_columns
from knnserve.responses import fields
from knnserve.responses.columns import NamedColumns, scatter_column
from knnserve.responses.dictionary_column import DictionaryColumn
from knnserve.responses.rendering import ResponseField, ScoredBatch, render_columns
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve.validation.raw_texts import extract_table_texts
from knnserve.validation.table_input import DecodedTable, decode_table

_MAX_ERRORS_PER_ROW = 3


@dataclass(frozen=True)
class ScoredTable:
    """A decoded table, its output columns, and the counts for the scoring summary."""

    decoded_table: DecodedTable
    #: The output columns in order, with names that do not collide with the input columns.
    output_columns: dict[str, DictionaryColumn | FloatArray]
    #: The error message of each rejected row, by row index.
    row_errors: dict[int, str]
    #: Shape (features,): the number of accepted values outside the observed range.
    extrapolated_counts: IntArray
    #: Shape (features,): the number of accepted categories that no reference row has.
    unknown_counts: IntArray
    outlier_count: int
    #: None if no `max_error` applies.
    abstention_count: int | None
    #: The number of rows at distance 0 from a reference row.
    exact_match_count: int


def score_table(
    model: Predictor,
    table: Table,
    *,
    proba: bool,
    coverage: float,
    explanation_options: ExplanationOptions,
) -> ScoredTable:
    """Predict the valid rows of `table`, and report an error message for each rejected row."""
    if proba and not model.classes:
        raise KnnserveError(
            f"a regression model has no class probabilities. Omit {format_option('proba')}."
        )
    decoded_table = decode_table(model.schema, table)
    accepted_mask = decoded_table.accepted_mask
    needs_coverage = proba or not model.classes
    batch = _score_accepted_rows(
        model, decoded_table, coverage if needs_coverage else None, explanation_options
    )
    row_errors = _format_row_errors(decoded_table)
    error_column = DictionaryColumn([*row_errors.values(), ""], np.arange(len(row_errors)))
    columns = [
        *_render_for_all_rows(fields.PREDICTION_FIELDS, batch, accepted_mask),
        ("error", scatter_column(error_column, ~accepted_mask)),
    ]
    for is_requested, response_fields in (
        (proba, fields.PROBABILITY_FIELDS),
        (batch.filtered_neighbors, fields.FILTER_FIELDS),
        (explanation_options.neighbor_count, fields.NEIGHBOR_FIELDS),
        (explanation_options.explain, fields.EXPLANATION_FIELDS),
    ):
        if is_requested:
            columns += _render_for_all_rows(response_fields, batch, accepted_mask)
    predictions = batch.predictions
    has_flags = predictions.summary[:, FLAGGED_COLUMN] > 0
    flagged_predictions = PredictionBatch(
        predictions.summary[has_flags], predictions.feature_flags[has_flags]
    )
    unique_names = make_unique_names(
        (name for name, _ in columns), decoded_table.table.column_names
    )
    return ScoredTable(
        decoded_table,
        output_columns={
            name: column for name, (_, column) in zip(unique_names, columns, strict=True)
        },
        row_errors=row_errors,
        extrapolated_counts=flagged_predictions.extrapolated.sum(axis=0),
        unknown_counts=flagged_predictions.unknown.sum(axis=0),
        outlier_count=int(predictions.outlier.sum()),
        abstention_count=int(predictions.abstain.sum()) if predictions.has_abstain else None,
        exact_match_count=int((predictions.distances[:, 0] == 0).sum()),
    )


def _score_accepted_rows(
    model: Predictor,
    decoded_table: DecodedTable,
    coverage: float | None,
    options: ExplanationOptions,
) -> ScoredBatch:
    row_filter = options.validate_and_parse_filter(model)
    accepted_mask = decoded_table.accepted_mask
    values = decoded_table.values if accepted_mask.all() else decoded_table.values[accepted_mask]
    # The nearest neighbour is always needed, to count exact matches.
    neighbor_count = max(1, options.neighbor_count)
    predictions = model.predict_batch(
        values,
        coverage=coverage,
        neighbor_count=neighbor_count,
        with_vote_counts=options.neighbor_count > 0,
    )
    filtered_neighbors = None
    if row_filter.is_active:
        filter_values = extract_table_filter_values(row_filter, decoded_table.table)[accepted_mask]
        filtered_neighbors = find_filtered_neighbors(
            model, values, row_filter, neighbor_count=neighbor_count, filter_values=filter_values
        )
    explanations = None
    if options.explain:
        all_texts = extract_table_texts(model.schema, decoded_table.table)
        texts = {name: [*compress(cells, accepted_mask)] for name, cells in all_texts.items()}
        explanations = explain_batch(model, values, texts=texts)
    return ScoredBatch(model, values, predictions, filtered_neighbors, explanations)


def _render_for_all_rows(
    response_fields: Iterable[ResponseField], batch: ScoredBatch, accepted_mask: BoolArray
) -> NamedColumns:
    """Return the columns of `response_fields`, with nulls in the rejected rows."""
    return [
        (name, scatter_column(column, accepted_mask))
        for name, column in render_columns(response_fields, batch)
    ]


def score_frame(
    model: Predictor,
    frame: Frame,
    *,
    proba: bool,
    coverage: float,
    explanation_options: ExplanationOptions,
) -> Frame:
    """Return a copy of `frame` with the output columns of bulk scoring appended."""
    frame = collect_frame(frame)
    scored_table = score_table(
        model,
        convert_frame_to_table(frame),
        proba=proba,
        coverage=coverage,
        explanation_options=explanation_options,
    )
    return append_columns(frame, scored_table.output_columns)


def append_columns(frame: Frame, columns: dict[str, DictionaryColumn | FloatArray]) -> Frame:
    """Return a copy of `frame` with `columns` appended. Dictionary columns are decoded."""
    import pandas as pd

    new_columns = {
        name: pd.array(list(column.dictionary)).take(column.codes, allow_fill=True)
        if isinstance(column, DictionaryColumn)
        else column
        for name, column in columns.items()
    }
    return concatenate_columns(frame, pd.DataFrame(new_columns))


def _format_row_errors(decoded_table: DecodedTable) -> dict[int, str]:
    """Return one message per rejected row, listing at most `_MAX_ERRORS_PER_ROW` issues."""
    messages_by_row: defaultdict[int, list[str]] = defaultdict(list)
    for issue in decoded_table.iterate_issues(max_per_row=_MAX_ERRORS_PER_ROW):
        prefix = "" if issue.feature is None else f"{issue.feature}: "
        messages_by_row[issue.row or 0].append(prefix + issue.message)
    for row_index, messages in messages_by_row.items():
        if len(messages) == _MAX_ERRORS_PER_ROW:
            omitted_count = decoded_table.invalid_mask[row_index].sum() - len(messages)
            if omitted_count:
                messages.append(f"and {omitted_count} more")
    return {row_index: " | ".join(messages) for row_index, messages in messages_by_row.items()}


def make_unique_names(names: Iterable[str], existing_names: Iterable[str]) -> list[str]:
    """Return `names`, with the suffix _2, _3 and so on added to each name that is already used."""
    used_names = set(existing_names)
    unique_names = []
    for name in names:
        candidates = (name if number == 1 else f"{name}_{number}" for number in count(1))
        unique_name = next(candidate for candidate in candidates if candidate not in used_names)
        unique_names.append(unique_name)
        used_names.add(unique_name)
    return unique_names
