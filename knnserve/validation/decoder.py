"""The column decoder, and the validation errors that all input formats share.

Tables and tensors are encoded here, one feature at a time. Named JSON samples and Python mappings
are encoded by pydantic, with the annotations that the same feature classes provide. Numeric arrays
need no encoding and are only checked.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnserve.errors import (
    SampleError,
    TooLargeError,
    ValidationIssue,
    format_suggestion,
    format_value,
    truncate_text,
)
from knnserve.io import Column
from knnserve.io.sentinels import NO_SENTINELS, Sentinels
from knnserve.schema.feature import Feature
from knnserve.schema.schema import Schema
from knnserve.utils.arrays import BoolArray, FloatArray, ensure_c_contiguous
from knnserve.validation.limits_kernel import is_within_limits
from knnserve.validation.omitted_dates import OMITTED_DATE_ADVICE

_ALL_NULL_MESSAGE = "expected a value for at least one feature, found only nulls"

#: One feature's input: a table column, a tensor, or None if the feature was omitted.
InputColumn = Column | NDArray[Any] | None


@dataclass
class DecodedBatch:
    """Encoded samples, with the input that is needed to describe their invalid values."""

    schema: Schema
    #: Shape (samples, schema.width). Input that could not be encoded is infinite.
    values: FloatArray
    #: One entry for each feature. Empty if the input was already encoded.
    inputs: Sequence[InputColumn] = ()
    #: Notes for the user on how table cells were interpreted.
    notes: Sequence[str] = ()
    # One invalid string often fills a column, and finding a suggestion for it is slow.
    _message_cache: dict[tuple[int, str], str] = field(default_factory=dict, init=False)

    def validate_values(self, first_row: int = 0) -> FloatArray:
        """Return `values`, or raise SampleError with rows numbered from `first_row`."""
        is_invalid = self.schema.find_invalid(self.values)
        if is_invalid.any():
            raise SampleError(self._iterate_issues(is_invalid, first_row), len(self.values))
        return self.values

    def _iterate_issues(self, is_invalid: BoolArray, first_row: int) -> Iterator[ValidationIssue]:
        for row in map(int, np.flatnonzero(is_invalid.any(axis=1))):
            if np.isnan(self.values[row]).all():
                yield build_all_null_issue(first_row + row)
                continue
            for feature_index in np.flatnonzero(is_invalid[row]).tolist():
                yield self.build_issue(row, feature_index, first_row)

    def build_issue(self, row: int, feature_index: int, first_row: int = 0) -> ValidationIssue:
        """Describe one value that `Schema.find_invalid` marks."""
        feature = self.schema.features[feature_index]
        source = self.inputs[feature_index] if self.inputs else None
        low, high = feature.bounds
        encoded = self.values[row, self.schema.slices[feature_index]].tolist()
        value = next((number for number in encoded if not low <= number <= high), encoded[0])
        if value != value:
            error_type, message = "null", feature.describe_error(None)
        elif abs(value) == np.inf and source is not None:
            error_type = feature.error_type
            message = self._describe_invalid_input(feature_index, source, row)
        else:
            error_type = "less_than_equal" if value > high else "greater_than_equal"
            message = feature.describe_error(value)
        return ValidationIssue(first_row + row, feature.name, error_type, message)

    def _describe_invalid_input(
        self, feature_index: int, source: Column | NDArray[Any], row: int
    ) -> str:
        feature = self.schema.features[feature_index]
        if not isinstance(source, Column):
            return feature.describe_error(source[row : row + 1].tolist()[0])
        cell = source.get_cell(row)
        if (feature_index, cell) not in self._message_cache:
            self._message_cache[feature_index, cell] = feature.describe_cell_error(source, cell)
        return self._message_cache[feature_index, cell]


def decode_columns(
    schema: Schema,
    inputs: Sequence[InputColumn],
    row_count: int,
    *,
    sentinels: Sentinels = NO_SENTINELS,
    has_text_numbers: bool = False,
) -> DecodedBatch:
    """Encode one input column for each feature. Invalid values are marked and do not raise.

    Parameters
    ----------
    schema : Schema
    inputs : sequence of Column, ndarray or None
        In feature order. A tensor has the shape that `Feature.encode_tensor` expects.
    row_count : int
    sentinels : Sentinels
        The sentinel values in table columns.
    has_text_numbers : bool
        Whether the tensors are slices of one BYTES tensor, in which numbers are sent as text.
    """
    # Features are written one at a time, so single columns are contiguous if all are scalars.
    values = np.empty((row_count, schema.width), order="C" if schema.has_wide_features else "F")
    notes = []
    for feature, columns, source in zip(schema.features, schema.slices, inputs, strict=True):
        if source is None:
            values[:, columns] = np.nan
            notes.append(
                f"The date column {format_value(feature.name)} is absent, so it is imputed."
            )
            continue
        if isinstance(source, Column):
            encoded, column_notes = feature.encode_table_column(source, sentinels)
            notes += column_notes
        else:
            encoded = feature.encode_tensor(source, has_text_numbers=has_text_numbers)
        values[:, columns.start if encoded.ndim == 1 else columns] = encoded
    return DecodedBatch(schema, schema.mask_missing_codes(values), inputs, notes)


def check_values(schema: Schema, values: NDArray[Any], first_row: int = 0) -> FloatArray:
    """Return encoded `values` with missing-value codes as NaN, or raise SampleError.

    `values` must have the shape (samples, schema.width), which the kernel does not check.
    """
    values = schema.mask_missing_codes(ensure_c_contiguous(values, np.float64))
    if is_within_limits(values, schema.limits):
        return values
    return DecodedBatch(schema, values).validate_values(first_row)


def build_all_null_issue(row: int) -> ValidationIssue:
    return ValidationIssue(row, None, "all_null", _ALL_NULL_MESSAGE)


def build_missing_issue(feature: Feature, row: int | None) -> ValidationIssue:
    """Describe a feature that a sample, or with `row` None the whole request, does not have."""
    message = f"this feature is missing; expected {feature.expected_description}"
    if feature.is_optional:
        message += f". {OMITTED_DATE_ADVICE}"
    return ValidationIssue(row, feature.name, "missing", message)


def build_unknown_name_issue(
    name: str, candidates: Sequence[str], row: int | None
) -> ValidationIssue:
    """Describe a key or tensor name that is not a feature, and suggest one of `candidates`."""
    hint = format_suggestion(str(name), candidates)
    message = f"expected a feature of this model, found {format_value(name)}{hint}"
    return ValidationIssue(
        row, None if row is None else truncate_text(str(name)), "extra_forbidden", message
    )


def create_sample_limit_error(limit: int) -> TooLargeError:
    return TooLargeError(
        f"expected at most {limit:,} samples in a request. Send them in smaller batches."
    )
