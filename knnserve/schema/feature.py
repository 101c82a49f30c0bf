"""The interface that every feature type implements.

Every interface encodes its input as `values`, a float64 array with one row for each sample. A
feature owns `width` adjacent columns of it. A missing value is NaN in all of those columns. Methods
that encode many values at once write `INVALID` for a rejected value instead of raising.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from math import inf, nan
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import AfterValidator, Field, WithJsonSchema

from knnserve.errors import format_value
from knnserve.io import Column
from knnserve.io.sentinels import Sentinels
from knnserve.schema.category_encoder import Scalar
from knnserve.schema.validation_policy import Tolerance, ValidationPolicy
from knnserve.utils.arrays import FloatArray
from knnserve.utils.text_normalization import MISSING_TOKENS, normalize_text

INVALID = inf

FilterKind = Literal["category", "number", "date"]
#: Returns a copy of a column with NaN in place of its extreme values.
ExtremeValueMasker = Callable[[FloatArray], FloatArray]


@dataclass(frozen=True)
class Feature(ABC):
    """One named input of a model.

    A new type implements the abstract members. The others have defaults that are built on those,
    and a type overrides them only to be faster or to give a better error message.

    Attributes
    ----------
    name : str
        The key, column name or tensor name under which the feature is sent.
    nullable : bool
        Whether a missing value is accepted and imputed.
    tolerates : tuple of str
        The kinds of unseen value that are accepted and flagged instead of rejected.
    """

    name: str
    _: KW_ONLY
    nullable: bool = False
    tolerates: tuple[Tolerance, ...] = ()

    #: The `type` of its entry in the model card.
    type_name: ClassVar[str]
    #: The `type` of the validation error for a value that cannot be encoded.
    error_type: ClassVar[str]
    supported_tolerances: ClassVar[frozenset[Tolerance]] = frozenset({"gaps"})
    #: Whether a sample may omit the feature, which is then imputed.
    is_optional: ClassVar[bool] = False
    #: Whether the input is one number that is its own encoding.
    is_numeric: ClassVar[bool] = False
    #: How `same` and `where` compare it. None if neighbors cannot be filtered on it.
    filter_kind: ClassVar[FilterKind | None] = None

    # The feature's columns, as validation and the embedding see them.

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of columns that the feature occupies in `values`."""

    @property
    def input_width(self) -> int:
        """The number of elements in one sample of its input tensor."""
        return self.width

    @property
    @abstractmethod
    def bounds(self) -> tuple[float, float]:
        """The minimum and maximum that are accepted in each of its columns."""

    @property
    @abstractmethod
    def observed_bounds(self) -> tuple[ArrayLike, ArrayLike]:
        """The minimum and maximum that are not flagged, for all columns or for each."""

    @property
    @abstractmethod
    def default_values(self) -> Sequence[float]:
        """A representative encoded value, with one number for each column."""

    @property
    def category_count(self) -> int:
        """The number of codes that the embedding one-hot encodes, or 0 for continuous columns."""
        return 0

    @property
    def accepts_unknown_categories(self) -> bool:
        """Whether an unknown category is accepted."""
        return "categories" in self.tolerates

    def build_probe_values(self) -> FloatArray:
        """Return encoded values, shape (n, width), that test whether the embedding uses it."""
        rows = [*self.observed_bounds, *self.bounds, nan]
        return np.array([np.broadcast_to(row, self.width) for row in rows], np.float64)

    @abstractmethod
    def with_statistics(self, values: FloatArray, mask_extremes: ExtremeValueMasker) -> Self:
        """Return a copy whose statistics describe `values`, of shape (rows, width)."""

    def with_policy(self, tolerate: ValidationPolicy) -> Self:
        """Return the feature as it validates samples under the user's `tolerate` option."""
        requested = set() if tolerate == () else {*self.tolerates, *(tolerate or ())}
        tolerances = requested & self.supported_tolerances
        if self.nullable:
            tolerances.discard("gaps")
        nullable = self.nullable or "gaps" in tolerances
        return replace(self, tolerates=tuple(sorted(tolerances)), nullable=nullable)

    # Encoding and decoding.

    @abstractmethod
    def encode_value(self, value: object) -> float | Sequence[float]:
        """Encode one JSON or Python value, or the text of a table cell.

        Raises ValueError if it is invalid. That includes None, unless the feature is nullable.
        """

    def encode_validated(self, values: Sequence[Any]) -> FloatArray:
        """Return shape (samples, width) for what its pydantic type returned. None is missing."""
        encoded = np.full((len(values), self.width), nan)
        for row, value in enumerate(values):
            if value is not None:
                encoded[row] = value
        return encoded

    def encode_table_column(
        self, column: Column, sentinels: Sentinels
    ) -> tuple[FloatArray, list[str]]:
        """Return the encoded cells, with one row for each, and notes on how they were read."""
        cells = [None if cell in MISSING_TOKENS else cell for cell in column.to_strings()]
        return self._encode_elements(cells), []

    def encode_tensor(self, tensor: NDArray[Any], *, has_text_numbers: bool = False) -> FloatArray:
        """Encode a tensor of shape (rows, input_width), or (rows,) if `input_width` is 1.

        `has_text_numbers` is true for a slice of one BYTES tensor that holds all the features.
        """
        return self._encode_elements(tensor.tolist())

    def encode_csv_cell(self, cell: str) -> float | None:
        """Encode a cell whose meaning does not depend on its table, or else return None."""
        return None

    def _encode_elements(self, elements: Sequence[Any]) -> FloatArray:
        """Encode each element. None, NaN and "" are missing, since BYTES tensors have no null."""
        encoded = np.full((len(elements), self.width), INVALID)
        for row, element in enumerate(elements):
            with suppress(ValueError):
                encoded[row] = nan if is_missing(element) else self.encode_value(element)
        return encoded

    @abstractmethod
    def decode_value(self, encoded: Sequence[float]) -> Any:
        """Return the JSON value for the numbers in its columns, or None if it is missing."""

    def decode_column(self, values: FloatArray) -> NDArray[Any]:
        """Convert `values`, shape (rows, width), to a DataFrame column for the Pipeline."""
        return np.fromiter(map(self.decode_value, values.tolist()), object, len(values))

    def serialize_table_column(self, column: Column, sentinels: Sentinels) -> list[Any]:
        """Return the cells as JSON values for a request. The server validates them."""
        return [cell or None for cell in column.to_strings()]

    def parse_filter_value(self, value: Scalar) -> float:
        """Encode the operand of a filter. Raises ValueError with a message for the user."""
        raise ValueError(f"feature {format_value(self.name)} does not support filters")

    # Error messages.

    @abstractmethod
    def describe_values(self) -> str:
        """Describe the valid values other than null, such as "a number from 0 to 9"."""

    @property
    def expected_description(self) -> str:
        """The text that follows "expected" in an error message."""
        return self.describe_values() + (", or null" if self.nullable else "")

    def describe_error(self, value: object) -> str:
        """Return the error message for a rejected input value."""
        message = f"expected {self.expected_description}, found {format_value(value)}"
        if value is None:
            return f"{message}; this feature had no missing values in training"
        return message

    def describe_cell_error(self, column: Column, cell: str) -> str:
        """Return the error message for a cell of `column` that could not be encoded."""
        return self.describe_error(normalize_text(cell))

    # Descriptions for pydantic, OpenAPI, tensor metadata and the card.

    @property
    def example_value(self) -> Any:
        """A valid JSON value to show as an example."""
        return self.decode_value(self.default_values)

    @property
    def tensor_dtype(self) -> np.dtype[Any]:
        """The element type of its input tensor, whose shape is (rows, input_width)."""
        return np.asarray(self.example_value).dtype

    @abstractmethod
    def build_annotation(self, sentinels: Sentinels) -> Any:
        """Return the pydantic type that validates, encodes and documents a JSON value."""

    def annotate_json_schema(
        self,
        json_schema: dict[str, Any],
        description: str | None,
        validator: Callable[[object], object] | None = None,
    ) -> Any:
        """Return a pydantic type with `json_schema` that calls `validator` or `encode_value`."""
        annotation: Any = Annotated[
            Any, AfterValidator(validator or self.encode_value), WithJsonSchema(json_schema)
        ]
        if self.nullable:
            annotation = annotation | None
        return Annotated[annotation, Field(title=self.name, description=description)]

    @abstractmethod
    def build_card_fields(self) -> dict[str, Any]:
        """Return the keys of its card entry that are specific to the type."""

    @classmethod
    def from_card(cls, entry: Mapping[str, Any]) -> Self:
        """Create a feature that has what a client needs for `serialize_table_column`."""
        return cls(entry["name"])


@dataclass(frozen=True, kw_only=True)
class ScalarFeature(Feature):
    """A feature that is encoded in one column."""

    #: The encoded median, or the code of the most frequent category.
    default_value: float = 0.0

    @property
    def width(self) -> int:
        return 1

    @property
    def default_values(self) -> Sequence[float]:
        return (self.default_value,)

    def _encode_elements(self, elements: Sequence[Any]) -> FloatArray:
        # Appending to a list is several times faster than assigning rows of an array.
        encoded: list[Any] = []
        for element in elements:
            try:
                encoded.append(nan if is_missing(element) else self.encode_value(element))
            except ValueError:
                encoded.append(INVALID)
        return np.array(encoded, np.float64)


FeatureT = TypeVar("FeatureT", bound=Feature)


def index_by_column(
    features: Sequence[Feature], feature_type: type[FeatureT]
) -> dict[int, FeatureT]:
    """Return the features of one type by the index of their first column in `values`."""
    selected, column_index = {}, 0
    for feature in features:
        if isinstance(feature, feature_type):
            selected[column_index] = feature
        column_index += feature.width
    return selected


def is_missing(element: object) -> bool:
    return element is None or element == "" or element != element


def compute_default_value(column: FloatArray, category_count: int) -> float:
    """Return the most frequent code, or the median if `category_count` is 0. NaN is ignored."""
    present = column[~np.isnan(column)]
    if not len(present):
        return 0.0
    if category_count:
        return float(np.bincount(present.astype(int)).argmax())
    return float(np.median(present))


def compute_range(column: FloatArray) -> tuple[float, float]:
    """Return the minimum and maximum, ignoring NaN. Both are 0 if every value is NaN."""
    minimum, maximum = np.fmin.reduce(column), np.fmax.reduce(column)
    return (0.0, 0.0) if np.isnan(minimum) else (float(minimum), float(maximum))
