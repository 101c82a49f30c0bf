"""A model's state: the data that determines its predictions, and its update history."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from knnserve.inference.kernel import OUTLIER_RATE
from knnserve.inference.metadata_columns import MetadataColumn, select_columns_by_role
from knnserve.inference.residuals import NO_RESIDUAL_MODEL, ResidualModel
from knnserve.inference.voting import MAJORITY_THRESHOLD, VoteConfig
from knnserve.io.sentinels import NO_SENTINELS, Sentinels
from knnserve.schema.category_encoder import Scalar
from knnserve.schema.feature import Feature
from knnserve.schema.schema import Schema
from knnserve.schema.target import Target
from knnserve.schema.validation_policy import Tolerance, ValidationPolicy
from knnserve.transforms.embedding import Embedding
from knnserve.utils.arrays import FloatArray, IntArray

#: The fewest rows that training accepts, and that deleting rows must leave.
MIN_ROWS = 10
#: The fraction of changed rows above which a model's embedding and K are no longer representative.
MAX_CHANGED_FRACTION = 0.25

RetrainingReason = Literal["new_class", "changed_rows", "new_categories", "degraded_score"]


@dataclass(frozen=True)
class AdditionRecord:
    """The side effects of one `add`. They last while any row from `first_row_number` on remains."""

    first_row_number: int
    #: Pairs of a feature index and a tolerance that the feature gained.
    tolerances: tuple[tuple[int, Tolerance], ...] = ()
    retraining_reasons: tuple[RetrainingReason, ...] = ()


@dataclass(frozen=True)
class SuspendedThreshold:
    """A binary decision threshold that is inactive while the model has further classes."""

    classes: tuple[Scalar, ...]
    positive_index: int
    threshold: float


@dataclass(frozen=True)
class RowNote:
    """A note in the card that quotes values from rows. Removing any of the rows deletes it."""

    text: str
    row_numbers: tuple[int, ...]


@dataclass(frozen=True)
class TrainingRecord:
    """What `retrain` needs to repeat a training run, besides the model's rows and options."""

    #: Every row of the training run has a lower row number, and every later row at least this one.
    first_added_row_number: int
    #: The components of each date or time feature.
    date_components: Mapping[str, tuple[str, ...]]
    #: The dates that feature selection added to the features, after the rows were split.
    selected_dates: tuple[str, ...]
    #: The labelled rows that are not reference rows, or "". This JSON is not parsed for serving.
    held_out_rows: str


@dataclass(frozen=True)
class UpdateHistory:
    """The state that `add`, `remove` and `retrain` need. No prediction depends on it."""

    #: No embedding step contains a value from a row with this number or a higher one. None means
    #: that a step may contain a value from any row.
    first_unfitted_row_number: int | None = None
    additions: tuple[AdditionRecord, ...] = ()
    suspended_threshold: SuspendedThreshold | None = None
    #: The codes of the reasons that the card lists in `updates.retraining_due`.
    retraining_reasons: tuple[RetrainingReason, ...] = ()
    #: The notes that the latest update wrote to the card. The next update replaces them.
    update_notes: tuple[str, ...] = ()
    row_notes: tuple[RowNote, ...] = ()
    #: None if the model is from format 1 or 2, or was converted from a Pipeline.
    training_record: TrainingRecord | None = None


@dataclass(frozen=True, kw_only=True)
class ModelDefinition:
    """A model's inputs, target and voting rule."""

    features: tuple[Feature, ...]
    #: The columns that a sample may include, but that do not affect its prediction.
    ignored_columns: tuple[str, ...] = ()
    target: Target
    vote_config: VoteConfig
    sentinels: Sentinels = NO_SENTINELS
    #: The user's `tolerate` option. None uses the policy that training inferred for each feature.
    validation_policy: ValidationPolicy = None
    #: The defaults of the options that a request may override. None disables abstention.
    max_error: float | None = None
    outlier_rate: float = OUTLIER_RATE

    def replace_validation_policy(self, policy: ValidationPolicy) -> "ModelDefinition":
        return replace(self, validation_policy=policy)

    @cached_property
    def schema(self) -> Schema:
        features = [feature.with_policy(self.validation_policy) for feature in self.features]
        return Schema(
            features, self.ignored_columns, target=self.target.name, sentinels=self.sentinels
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelState:
    """The fitted Pipeline, converted to the arrays that inference uses."""

    definition: ModelDefinition
    embedding: Embedding
    #: Shape (rows, features): the encoded reference rows, with NaN for missing values.
    reference_values: FloatArray
    #: Shape (rows,): class indices, or regression values.
    targets: FloatArray
    #: Shape (rows,): each reference row's index among the data rows of the training table.
    row_numbers: IntArray
    metadata_columns: tuple[MetadataColumn, ...] = ()
    #: The held-out rows' outlier scores, in ascending order. A score is the larger of the mean
    #: neighbour distance and the residual score.
    outlier_scores: FloatArray
    residual_model: ResidualModel = NO_RESIDUAL_MODEL
    #: The arrays of `ConformalCalibration` and `AbstentionCalibration`, by name.
    calibration: Mapping[str, FloatArray]
    update_history: UpdateHistory = field(default_factory=UpdateHistory)

    @cached_property
    def id_column(self) -> MetadataColumn | None:
        return next(iter(select_columns_by_role(self.metadata_columns, "id")), None)

    @cached_property
    def display_columns(self) -> dict[str, MetadataColumn]:
        return {
            column.spec.name: column
            for column in select_columns_by_role(self.metadata_columns, "shown")
        }

    def validate_arrays(self) -> None:
        """Raise ValueError if a shape or index is invalid, since the kernels check no bounds."""
        self._validate_shapes()
        for name, array in (
            ("embedding parameters", self.embedding.program.parameters),
            ("targets", self.targets),
        ):
            _check_invariant(
                bool(np.isfinite(array).all()), f"expected finite {name}, found NaN or inf"
            )
        self.residual_model.validate_arrays(self.reference_values.shape[1])
        self._validate_vote_config()
        self._validate_encoded_values()

    def _validate_shapes(self) -> None:
        row_count = len(self.reference_values)
        column_count = len(self.definition.schema.category_counts)
        _check_invariant(row_count > 0, "expected at least 1 reference row, found 0")
        for name, shape, expected_shape in (
            ("reference_values", self.reference_values.shape, (row_count, column_count)),
            ("targets", self.targets.shape, (row_count,)),
            ("row_numbers", self.row_numbers.shape, (row_count,)),
        ):
            _check_invariant(
                shape == expected_shape, f"expected {name} of shape {expected_shape}, found {shape}"
            )
        for column in self.metadata_columns:
            _check_invariant(
                column.has_row_count(row_count),
                f"expected {row_count} rows in each metadata column, found {len(column)} strings "
                f"and {column.numeric_values.size} numbers",
            )
        _check_invariant(
            self.embedding.input_width == column_count,
            f"expected an embedding of {column_count} columns, found {self.embedding.input_width}",
        )
        _check_invariant(
            self.outlier_scores.ndim == 1 and len(self.outlier_scores) > 0,
            f"expected non-empty 1-D outlier_scores, found shape {self.outlier_scores.shape}",
        )

    def _validate_vote_config(self) -> None:
        config, row_count = self.definition.vote_config, len(self.reference_values)
        _check_invariant(
            1 <= config.k <= row_count, f"expected k from 1 to {row_count}, found {config.k}"
        )
        class_count = len(self.definition.target.classes)
        is_binary_threshold = (
            class_count == 2 and config.positive_index in (0, 1) and 0 < config.threshold < 1
        )
        is_majority_vote = config.positive_index is None and config.threshold == MAJORITY_THRESHOLD
        _check_invariant(
            is_binary_threshold or is_majority_vote,
            "expected a threshold in (0, 1) for one of 2 classes, "
            f"found {config.threshold} for class {config.positive_index} of {class_count}",
        )

    def _validate_encoded_values(self) -> None:
        schema, class_count = self.definition.schema, len(self.definition.target.classes)
        if class_count:
            invalid_targets = self.targets[~np.isin(self.targets, range(class_count))]
            _check_invariant(
                not invalid_targets.size,
                f"expected class indices from 0 to {class_count - 1} in targets, "
                f"found {invalid_targets[:3].tolist()}",
            )
        for column_index in np.flatnonzero(schema.category_counts):
            category_count = schema.category_counts[column_index]
            codes = np.append(
                self.reference_values[:, column_index], schema.default_values[column_index]
            )
            invalid_codes = codes[(codes < 0) | (codes >= category_count)]
            _check_invariant(
                not invalid_codes.size,
                f"expected category codes from 0 to {category_count - 1} in column "
                f"{column_index}, found {invalid_codes[:3].tolist()}",
            )


def _check_invariant(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
