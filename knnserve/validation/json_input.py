"""Validation of named samples, from JSON or dicts, by a pydantic type built from the schema."""

import json
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from typing import Annotated, Any, NotRequired

import numpy as np
from pydantic import (
    ConfigDict,
    FailFast,
    Field,
    TypeAdapter,
    ValidationError,
    with_config,
)
from pydantic_core import from_json
from typing_extensions import TypedDict

from knnserve.errors import (
    MAX_VALIDATION_ISSUES,
    SampleError,
    ValidationIssue,
    format_value,
    truncate_text,
)
from knnserve.io.vector_parsing import MAX_DIMENSION_COUNT
from knnserve.schema.feature import is_missing
from knnserve.schema.schema import Schema
from knnserve.schema.vector import VectorFeature, is_single_vector
from knnserve.utils.arrays import FloatArray
from knnserve.validation.decoder import (
    build_missing_issue,
    build_unknown_name_issue,
    check_values,
    create_sample_limit_error,
    decode_columns,
)
from knnserve.validation.json_prescan import scan_json
from knnserve.validation.python_input import has_builtin_scalars, to_json_types, to_named_samples

# pydantic holds the GIL and is much slower on invalid input, so large arrays are sliced.
_SLICE_BYTES, _MAX_UNSLICED_BYTES = 65_536, 524_288
_MAX_EXTRA_KEYS = 1_000
_MAX_UNSCANNED_BYTES = 4_096
#: pydantic searches a JSON object linearly for each key, so a wider one is parsed to a dict first.
_MAX_UNPARSED_KEYS = 100
#: After this many rejected samples in a batch, only each sample's first issue is recorded.
_MAX_DETAILED_REJECTIONS = 1_000

Sample = dict[str, Any]


class RejectedSamples(dict[int, list[ValidationIssue]]):
    """The validation issues of each sample that was excluded from a batch, by sample index."""

    def add_issues(self, row: int, issues: Iterable[ValidationIssue]) -> None:
        max_issue_count = MAX_VALIDATION_ISSUES if len(self) < _MAX_DETAILED_REJECTIONS else 1
        self[row] = list(islice(issues, max_issue_count))


class SampleValidator:
    """Encodes named samples as values, or raises SampleError with their validation issues."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._features = dict(zip(schema.names, schema.features, strict=True))
        fields = {
            feature.name: feature.build_annotation(schema.sentinels) for feature in schema.features
        }
        ignored = Annotated[Any, Field(description="Not a feature. Its value is ignored.")]
        fields |= dict.fromkeys(schema.ignored_names, NotRequired[ignored])
        # A TypedDict takes any name as a key, where a BaseModel would drop or reserve some.
        # Unknown keys are found by counting, which saves pydantic a third of its time.
        config = ConfigDict(strict=True, extra="ignore", allow_inf_nan=False)
        sample = with_config(config)(TypedDict("Sample", fields))  # type: ignore[operator]
        self._adapter: TypeAdapter[Sample] = TypeAdapter(sample)
        self._sample_validator = self._adapter.validator
        samples: Any = Annotated[list[sample], FailFast()]  # type: ignore[valid-type]
        self._batch_validator = TypeAdapter(samples).validator
        self._validate_sample_json = _select_json_method(self._sample_validator, len(fields))
        self._validate_batch_json = _select_json_method(self._batch_validator, len(fields))
        self._known_names = frozenset(fields)
        self._vectors = [f for f in schema.features if isinstance(f, VectorFeature)]
        # A vector of the wrong length passes the size check, so that its error has its row.
        extra_count = _MAX_EXTRA_KEYS + (2 * MAX_DIMENSION_COUNT if self._vectors else 0)
        self._max_value_count = len(schema.ignored_names) + schema.input_width + extra_count
        # A text cannot have more values than bytes.
        self._max_unscanned_bytes = max(_MAX_UNSCANNED_BYTES, self._max_value_count)
        self._may_be_all_null = bool(schema.nullable.all())
        has_required_keys_only = len(schema.names) > 1 and not schema.optional_names
        self._get_ordered_values = (
            itemgetter(*schema.names) if has_required_keys_only else self._get_values_or_nulls
        )

    def _get_values_or_nulls(self, sample: Sample) -> tuple[Any, ...]:
        return tuple(map(sample.get, self._schema.names))

    def build_json_schema(self) -> dict[str, Any]:
        return self._adapter.json_schema() | {"additionalProperties": False}

    def decode_mappings(self, samples: Sequence[Mapping[str, Any]]) -> FloatArray:
        """Return the values of Python mappings. NaN is a missing value, as in pandas."""
        # Converting the values takes longer than validating them, and is usually unnecessary.
        values = self._decode_valid_dicts(samples) if has_builtin_scalars(samples) else None
        if values is not None:
            return values
        raw_samples = [to_json_types(sample) for sample in samples]
        if (values := self._decode_valid_dicts(raw_samples)) is None:
            raise SampleError(self._iterate_issues(raw_samples, 0))
        return values

    def _decode_valid_dicts(self, samples: Sequence[Mapping[str, Any]]) -> FloatArray | None:
        """Return the values of `samples`, or None if one has an invalid value or unknown key."""
        with suppress(ValidationError):
            validated = self._batch_validator.validate_python(samples)
            if sum(map(len, validated)) == sum(map(len, samples)):
                return self._stack_samples(validated, 0)
        return None

    def decode_rows(self, X: Any) -> FloatArray:
        """Return the values of mappings or rows, or of a matrix if the one feature is a vector."""
        schema, has_one_vector = self._schema, is_single_vector(self._schema.features)
        is_matrix = isinstance(X, np.ndarray) and X.dtype.kind in "fiu"
        if has_one_vector and is_matrix:
            if X.shape[1:] != (schema.width,):
                message = f"expected shape (samples, {schema.width}), found shape {X.shape}"
                raise SampleError([ValidationIssue(None, schema.names[0], "shape", message)])
            return decode_columns(schema, [X], len(X)).validate_values()
        return self.decode_mappings(
            to_named_samples(schema.names, X, is_single_vector=has_one_vector)
        )

    @staticmethod
    def is_array(body: bytes) -> bool:
        return _strip_body(body).startswith(b"[")

    def decode_json(
        self, body: bytes, max_samples: int, rejected: RejectedSamples | None = None
    ) -> tuple[FloatArray, bool]:
        """Return the values of one sample or an array of samples, and whether it was an array.

        If `rejected` is given, an array's invalid samples are recorded there and excluded instead
        of raising SampleError.
        """
        text = _strip_body(body)
        if not text:
            raise _create_syntax_error("the body is empty")
        if text[:1] != b"[":
            if len(text) > self._max_unscanned_bytes:
                self._check_width(scan_json(text, 0, 0, len(text))[3])
            return self._decode_slice(text, text.count(b":"), None), False

        if (
            len(text) <= _MAX_UNSLICED_BYTES
            and (values := self._decode_whole_body(text, max_samples)) is not None
        ):
            return values, True

        slices, start, count = [], 0, 0
        while start <= len(text):
            stop, item_count, key_count, max_value_count = scan_json(
                text, start, min(start, 1), _SLICE_BYTES
            )
            slices.append((start, stop, count, key_count))
            start, count = stop + 1, count + item_count
            if count > max_samples:
                raise create_sample_limit_error(max_samples)
            self._check_width(max_value_count)

        decoded_slices: list[FloatArray] = []
        issues: list[ValidationIssue] = []
        for start, stop, first_row, key_count in slices:
            json_slice = b"[" * (start > 0) + text[start:stop] + b"]" * (stop < len(text))
            try:
                decoded_slices.append(self._decode_slice(json_slice, key_count, first_row))
                if len(slices) > 1 and not len(decoded_slices[-1]):
                    raise _create_syntax_error(
                        "the array has a leading, trailing or repeated comma", first_row
                    )
            except SampleError as error:
                if rejected is not None and error.problems[0].type != "json_invalid":
                    decoded_slices.append(self._decode_separately(json_slice, first_row, rejected))
                    continue
                issues += error.problems
                if len(issues) >= MAX_VALIDATION_ISSUES:
                    break
        if issues:
            raise SampleError(issues, count)
        return np.concatenate(decoded_slices), True

    def decode_sample_texts(self, texts: Sequence[bytes]) -> tuple[FloatArray, list[int]]:
        """Decode JSON texts of one sample each.

        Returns the values of the valid samples and the indices of the invalid ones, whose issues
        `decode_json` reports.
        """
        samples, rejected, validate = [], [], self._validate_sample_json
        for index, text in enumerate(texts):
            try:
                if len(text) > self._max_unscanned_bytes:
                    self._check_width(scan_json(text, 0, 0, len(text))[3])
                sample = validate(text)
                if (
                    text.count(b":") > len(sample) and any(self._iterate_key_issues(text, None))
                ) or (
                    self._may_be_all_null and all(map(is_missing, self._get_ordered_values(sample)))
                ):
                    rejected.append(index)
                else:
                    samples.append(sample)
            except (ValidationError, SampleError):
                rejected.append(index)
        return self._stack_samples(samples, 0), rejected

    def _decode_whole_body(self, text: bytes, max_samples: int) -> FloatArray | None:
        """Return an array's values in one pass, or None if it is invalid or too long."""
        with suppress(ValidationError, SampleError):
            samples = self._validate_batch_json(text)
            key_count = sum(map(len, samples))
            has_no_extra_keys = (
                key_count == text.count(b":") or key_count == scan_json(text, 0, 0, len(text))[2]
            )
            if has_no_extra_keys and len(samples) <= max_samples:
                return self._stack_samples(samples, 0)
        return None

    def _decode_separately(
        self, text: bytes, first_row: int, rejected: RejectedSamples
    ) -> FloatArray:
        """Return the valid samples of a well-formed array, and add the others to `rejected`."""
        texts, start, end = [], 1, text.rindex(b"]")
        while start < end:
            stop = min(scan_json(text, start, 1, 0)[0], end)
            texts.append(text[start:stop])
            start = stop + 1
        values, invalid_indices = self.decode_sample_texts(texts)
        for index in invalid_indices:
            row = first_row + index
            rejected.add_issues(row, self._iterate_issues([from_json(texts[index])], row))
            if not rejected[row]:
                try:
                    self._decode_slice(b"[%b]" % texts[index], len(texts[index]), row)
                except SampleError as error:
                    rejected.add_issues(row, error.problems)
        return values

    def _check_width(self, value_count: int) -> None:
        if value_count > self._max_value_count:
            lengths = "".join(
                f", with {feature.width} numbers in {format_value(feature.name)}"
                for feature in self._vectors
            )
            expected = f"{len(self._features)} features in a sample{lengths}"
            message = f"expected {expected}, found {value_count} values"
            raise SampleError([ValidationIssue(None, None, "too_long", message)])

    def _decode_slice(self, text: bytes, key_count: int, first_row: int | None) -> FloatArray:
        """Decode an array that starts at sample `first_row`, or one sample if that is None.

        `key_count` is an upper bound on the number of keys in `text`.
        """
        try:
            if first_row is None:
                samples = [self._validate_sample_json(text)]
            else:
                samples = self._validate_batch_json(text)
        except ValidationError:
            try:
                raw_samples = from_json(text)
            except ValueError as error:
                raise _create_syntax_error(str(error), first_row or 0) from None
            raise SampleError(
                self._iterate_issues(
                    [raw_samples] if first_row is None else raw_samples, first_row or 0
                )
            ) from None
        if key_count > sum(map(len, samples)):
            key_error = SampleError(self._iterate_key_issues(text, first_row))
            if key_error.problems:
                raise key_error
        return self._stack_samples(samples, first_row or 0)

    def _iterate_key_issues(self, text: bytes, first_row: int | None) -> Iterator[ValidationIssue]:
        """Yield an issue for each unknown or duplicate key, both of which pydantic ignores."""
        parsed = json.loads(text, object_pairs_hook=list, parse_int=str)
        for row, pairs in enumerate([parsed] if first_row is None else parsed, first_row or 0):
            sample = dict(pairs)
            yield from self._iterate_unknown_name_issues(sample, row)
            if len(sample) < len(pairs):
                for name, count in Counter(name for name, _ in pairs).items():
                    if count > 1:
                        message = f"expected one value, found {count}"
                        yield ValidationIssue(row, truncate_text(name), "repeated_key", message)

    def _iterate_unknown_name_issues(self, sample: Sample, row: int) -> Iterator[ValidationIssue]:
        for name in islice(
            (name for name in sample if name not in self._known_names), MAX_VALIDATION_ISSUES
        ):
            missing = [
                feature_name for feature_name in self._features if feature_name not in sample
            ]
            yield build_unknown_name_issue(name, missing or self._schema.names, row)

    def _stack_samples(self, samples: list[Sample], first_row: int) -> FloatArray:
        schema = self._schema
        if schema.has_wide_features:
            blocks = [
                feature.encode_validated([sample.get(name) for sample in samples])
                for name, feature in self._features.items()
            ]
            values = blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)
        else:
            numbers = chain.from_iterable(map(self._get_ordered_values, samples))
            shape = len(samples), schema.width
            values = np.fromiter(numbers, np.float64, shape[0] * shape[1]).reshape(shape)
        return check_values(schema, values, first_row) if self._may_be_all_null else values

    def _iterate_issues(self, samples: Sequence[Any], first_row: int) -> Iterator[ValidationIssue]:
        for row, sample in enumerate(samples, first_row):
            if not isinstance(sample, dict):
                example = format_value(self._schema.names[0])
                message = (
                    f"expected an object with features by name, such as {example}, "
                    f"found {format_value(sample)}"
                )
                yield ValidationIssue(row, None, "dict_type", message)
                continue
            # Unknown names come first: a misspelling explains the missing name that follows.
            yield from self._iterate_unknown_name_issues(sample, row)
            try:
                self._sample_validator.validate_python(sample)
            except ValidationError as error:
                for entry in error.errors(include_url=False, include_context=False):
                    feature, error_type = self._features[str(entry["loc"][0])], entry["type"]
                    if error_type == "missing":
                        yield build_missing_issue(feature, row)
                    else:
                        # For an element of a vector, the entry's input is only that element.
                        is_vector = feature in self._vectors
                        value = sample[feature.name] if is_vector else entry["input"]
                        message = feature.describe_error(value)
                        if error_type == "value_error" or is_vector:
                            error_type = feature.error_type
                        yield ValidationIssue(row, feature.name, error_type, message)


def _select_json_method(validator: Any, key_count: int) -> Callable[[bytes], Any]:
    """Return `validator.validate_json`, or an equivalent that is faster for `key_count` keys."""

    def validate_parsed_json(text: bytes) -> Any:
        try:
            return validator.validate_python(from_json(text))
        except ValueError:  # Callers expect a ValidationError for invalid syntax too.
            return validator.validate_json(text)

    return validate_parsed_json if key_count > _MAX_UNPARSED_KEYS else validator.validate_json


def _strip_body(body: bytes) -> bytes:
    return body.removeprefix(BOM_UTF8).lstrip(b" \t\r\n")


def _create_syntax_error(cause: str, first_row: int = 0) -> SampleError:
    if first_row:
        # The parser's line and column are relative to the slice, so they are removed.
        cause = f"{cause.partition(' at line')[0]}, near sample {first_row}"
    advice = "Send UTF-8 JSON, or a table with Content-Type: text/csv."
    return SampleError(
        [ValidationIssue(None, None, "json_invalid", f"expected JSON: {cause}. {advice}")]
    )
