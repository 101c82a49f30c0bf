"""The labelled rows of a table as a `Dataset`, and as a `TrainingSet` for model selection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from knnserve.inference.metadata_columns import MetadataColumn, select_columns_by_role
from knnserve.inference.state import RowNote
from knnserve.io.date_parsing import DateFormat
from knnserve.io.sentinels import NO_SENTINELS, Sentinels
from knnserve.schema.category_encoder import Scalar
from knnserve.schema.feature import Feature, compute_default_value
from knnserve.schema.target import Task
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray, ensure_c_contiguous
from knnserve_training.data.wide_columns import WideColumn


@dataclass(frozen=True)
class Dataset:
    """The labelled rows of a table. Every array has one entry per labelled row."""

    name: str
    target_name: str
    task: Task
    task_reason: str
    feature_names: list[str]
    #: The sorted categories of each categorical feature.
    categories: dict[str, tuple[Scalar, ...]]
    #: Shape (rows, features): numbers, and codes into `categories` or `wide_columns`. NaN is
    #: a missing value.
    values: FloatArray
    #: The regression targets or, for classification, indices into `classes`.
    targets: FloatArray
    #: Each row's 0-based index among the data rows of the table.
    row_numbers: IntArray
    #: The typed class values in scikit-learn's sort order. `labels` has them as strings.
    classes: list[Scalar] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    #: The dictionary of each text or vector feature.
    wide_columns: dict[str, WideColumn] = field(default_factory=dict)
    #: The ID, group, time and shown columns, which are stored with the reference rows.
    metadata_columns: tuple[MetadataColumn, ...] = ()
    #: Each row's group ID, which encodes its value in column `group_column_name`.
    groups: IntArray | None = None
    group_column_name: str | None = None
    #: The format of each date column, and its seconds from `DateFormat.parse_column`.
    date_columns: dict[str, tuple[DateFormat, FloatArray]] = field(default_factory=dict)
    #: The components that the embedding extracts from each date or time feature, such as "season".
    date_components: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: For retraining, the date and time columns that an earlier run selected as features.
    selected_dates: dict[str, FloatArray] = field(default_factory=dict)
    #: The columns that the options exclude from the features.
    excluded_columns: frozenset[str] = frozenset()
    #: Whether heuristics may select date components and exclude extreme targets.
    use_heuristics: bool = False
    #: Whether a date column may be detected as the time column.
    detect_time_column: bool = False
    #: The reason for each ignored column.
    ignored_columns: dict[str, str] = field(default_factory=dict)
    #: The names of all the table's columns, in order.
    column_names: list[str] = field(default_factory=list)
    unlabeled_count: int = 0
    sentinels: Sentinels = NO_SENTINELS
    notes: list[str] = field(default_factory=list)
    #: The entries of `notes` that quote values from rows.
    row_notes: tuple[RowNote, ...] = ()
    #: True only for the built-in example, whose rows may be exposed to any client.
    is_public: bool = False
    #: The column and reader options that produced the dataset, as JSON values by name.
    options: dict[str, object] = field(default_factory=dict)

    @property
    def time_column(self) -> MetadataColumn | None:
        return next(iter(select_columns_by_role(self.metadata_columns, "time")), None)

    @property
    def numeric_feature_names(self) -> list[str]:
        other_names = {*self.categories, *self.date_columns, *self.wide_columns}
        return [name for name in self.feature_names if name not in other_names]

    def expand_values(self, values: FloatArray, features: Sequence[Feature]) -> FloatArray:
        """Convert rows of `self.values` to the values of a model that has `features`."""
        if not self.wide_columns:
            return values
        return np.column_stack(
            [
                self.wide_columns[feature.name].expand_codes(column, feature)
                if feature.name in self.wide_columns
                else column
                for feature, column in zip(features, values.T, strict=True)
            ]
        )


@dataclass(frozen=True, kw_only=True)
class TrainingSet:
    """The arrays that model selection and metric learning use. Indexing selects rows."""

    #: Shape (rows, features), encoded as in `Dataset.values`.
    values: FloatArray
    targets: FloatArray
    groups: IntArray
    #: Shape (features,). The number of categories, or 0 for a numeric feature. It is 1 for a wide
    #: feature, so that its codes are never treated as numbers.
    category_counts: IntArray
    #: Shape (features,). Whether `category_counts` includes a last category for missing values.
    has_missing_category: BoolArray
    #: The number of classes, or 0 for regression.
    class_count: int
    #: The dictionary of each text or vector feature, by column index.
    wide_columns: Mapping[int, WideColumn] = field(default_factory=dict)

    @classmethod
    def from_dataset(cls, dataset: Dataset, groups: IntArray) -> "TrainingSet":
        counts = np.array([len(dataset.categories.get(name, ())) for name in dataset.feature_names])
        has_missing_category = (counts > 0) & np.isnan(dataset.values).any(axis=0)
        wide_columns = {
            dataset.feature_names.index(name): column
            for name, column in dataset.wide_columns.items()
        }
        counts[list(wide_columns)] = 1
        return cls(
            values=ensure_c_contiguous(dataset.values, np.float64),
            targets=ensure_c_contiguous(dataset.targets, np.float64),
            groups=groups,
            category_counts=ensure_c_contiguous(counts + has_missing_category, np.int64),
            has_missing_category=has_missing_category,
            class_count=len(dataset.classes),
            wide_columns=wide_columns,
        )

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, indices: IntArray | slice) -> "TrainingSet":
        values, targets = self.values[indices], self.targets[indices]
        return replace(self, values=values, targets=targets, groups=self.groups[indices])

    def drop_wide_columns(self) -> "TrainingSet":
        """Return the same rows with only the tabular columns, of which there may be none."""
        indices = list(self.wide_columns)
        return replace(
            self,
            values=ensure_c_contiguous(np.delete(self.values, indices, axis=1), np.float64),
            category_counts=np.delete(self.category_counts, indices),
            has_missing_category=np.delete(self.has_missing_category, indices),
            wide_columns={},
        )

    @property
    def one_hot_feature_indices(self) -> IntArray:
        """The feature index of each one-hot encoded column."""
        return np.repeat(np.arange(len(self.category_counts)), np.maximum(self.category_counts, 1))

    def compute_default_values(self) -> FloatArray:
        """Return each feature's median, or its most frequent category."""
        return np.array(list(map(compute_default_value, self.values.T, self.category_counts)))
