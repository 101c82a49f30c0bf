"""Validation of written samples, and their conversion to the form that a row store keeps."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any
from uuid import uuid4

from knnserve.errors import SampleError, ValidationIssue, format_value
from knnserve.inference.state import ModelDefinition
from knnserve.io.output_escaping import EXPORTED_ID_COLUMN
from knnserve.io.table import format_cell
from knnserve.rows.decoding import DecodedRow
from knnserve.schema.categorical import MAX_CATEGORIES, CategoricalFeature
from knnserve.schema.category_encoder import CategoryEncoder, Scalar
from knnserve.schema.feature import index_by_column
from knnserve.schema.target import MAX_CLASSES
from knnserve.utils.text_normalization import MISSING_TOKENS, normalize_category, normalize_text

#: A database limits the size of an index entry.
MAX_ID_LENGTH = 256
_MAX_CATEGORY_LENGTH = 1000


def assign_row_ids(
    samples: Sequence[dict[str, Any]], id_name: str | None, has_row: Callable[[str], bool]
) -> list[str]:
    """Return each sample's ID: from its column `id_name`, or as exported, or else a generated one.

    A generated ID is also put in the column `id_name`. Raises SampleError if `has_row` is false for
    an exported ID, because only knnserve assigns those.
    """
    row_ids = []
    for sample_index, sample in enumerate(samples):
        row_id = _read_id(sample, id_name)
        if not row_id and (row_id := _read_id(sample, EXPORTED_ID_COLUMN)) and not has_row(row_id):
            message = (
                f"expected the ID of a reference row, found {format_value(row_id)}. Omit it to add "
                "a row."
            )
            issue = ValidationIssue(sample_index, EXPORTED_ID_COLUMN, "value_error", message)
            raise SampleError([issue])
        if not row_id:
            row_id = str(uuid4())
            if id_name:
                sample[id_name] = row_id
        row_ids.append(row_id)
    return row_ids


def _read_id(sample: dict[str, Any], column_name: str | None) -> str:
    """Return the ID in the column `column_name` of `sample`, or "" if it is missing."""
    row_id = normalize_text(format_cell(sample.get(column_name))) if column_name else ""
    return "" if row_id in MISSING_TOKENS else row_id


def check_row_ids(row_ids: Sequence[str], id_name: str | None) -> None:
    """Raise SampleError if one of `row_ids` is too long or occurs twice."""
    counts = Counter(row_ids)
    for sample_index, row_id in enumerate(row_ids):
        if len(row_id) > MAX_ID_LENGTH:
            message = f"expected an ID of at most {MAX_ID_LENGTH} characters, found {len(row_id):,}"
        elif counts[row_id] > 1:
            message = f"expected unique IDs, found {format_value(row_id)} {counts[row_id]} times"
        else:
            continue
        raise SampleError([ValidationIssue(sample_index, id_name, "value_error", message)])


def unify_spellings(
    definition: ModelDefinition, samples: Sequence[dict[str, Any]], rows: Sequence[DecodedRow]
) -> None:
    """Rewrite the classes and new categories of `samples`, which decode to `rows`, in place.

    Each gets the spelling that it has in the current `definition`, or else in the first sample
    that has it. A replica therefore derives the same names whichever of the rows it reads.
    """
    target = definition.target
    classes = _CategorySet(target.name, target.classes, MAX_CLASSES, "classes")
    categories_by_column = {
        column_index: _CategorySet(feature.name, feature.categories, MAX_CATEGORIES, "categories")
        for column_index, feature in index_by_column(
            definition.features, CategoricalFeature
        ).items()
    }
    for sample_index, (sample, row) in enumerate(zip(samples, rows, strict=True)):
        sample[target.name] = (
            classes.add_value(row.target, sample_index) if target.classes else row.target
        )
        for column_index, category in row.new_categories:
            categories = categories_by_column[column_index]
            sample[categories.name] = categories.add_value(category, sample_index)


class _CategorySet:
    """The current categories or classes of the column `name`, and those that a batch adds."""

    def __init__(self, name: str, current: Sequence[Scalar], max_count: int, noun: str) -> None:
        self.name, self._current, self._max_count, self._noun = name, current, max_count, noun
        self._added: dict[str, Scalar] = {}

    def add_value(self, value: Scalar, sample_index: int) -> Scalar:
        """Return the spelling of `value` in the set. Raises SampleError if it exceeds a limit."""
        if value in self._current:
            return value
        code = CategoryEncoder(self._current, ()).encode_value(value)
        if code < len(self._current):
            return self._current[int(code)]
        text = str(value)
        value = self._added.setdefault(normalize_category(text), value)
        count = len(self._current) + len(self._added)
        if len(text) > _MAX_CATEGORY_LENGTH:
            message = f"expected at most {_MAX_CATEGORY_LENGTH:,} characters, found {len(text):,}"
        elif count > self._max_count:
            message = (
                f"expected at most {self._max_count:,} {self._noun} including the model's, "
                f"found {count:,} with {format_value(value)}"
            )
        else:
            return value
        raise SampleError([ValidationIssue(sample_index, self.name, "too_long", message)])
