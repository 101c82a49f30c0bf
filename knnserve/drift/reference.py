"""`DriftReference`: what new rows are compared with, and their accumulation into counts."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from knnserve.card import Card
from knnserve.drift import kernel
from knnserve.drift.binning import pack_channels, pad_edges
from knnserve.drift.design_effects import compute_duplication_factor, get_group_ids
from knnserve.drift.estimation import ClassificationEstimator, RegressionEstimator
from knnserve.drift.feature_reference import (
    FeatureReference,
    ReferenceSample,
    build_feature_reference,
)
from knnserve.drift.relations import MAX_CANDIDATES, Relation, compute_levels, select_relations
from knnserve.drift.time_features import find_time_features
from knnserve.inference.held_out_predictions import HeldOutPredictions, validate_drift_arrays
from knnserve.inference.kernel import FIRST_PROBABILITY_COLUMN
from knnserve.inference.novelty import flag_outliers
from knnserve.inference.predictor import Predictor
from knnserve.inference.state import MIN_ROWS, ModelDefinition, ModelState
from knnserve.model import Model
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.feature import ScalarFeature
from knnserve.utils.arrays import FloatArray, IntArray, ensure_c_contiguous

#: More reference rows would reduce the sampling error by far less than the smallest effect size.
_MAX_SAMPLE_SIZE = 10_000


class CountViews(NamedTuple):
    """The parts of an array of counts. The module `kernel` describes them."""

    row_count: float
    outlier_count: float
    novelty: FloatArray
    cells: FloatArray
    #: For each feature, shape (channels, CHANNEL_SIZE).
    features: list[FloatArray]
    #: Shape (relations, LEVEL_COUNT, LEVEL_COUNT).
    relations: FloatArray
    #: Shape (classes + 1, CLASS_SIZE). The last row is for the classes that were added later.
    classes: FloatArray


class Accumulator:
    """Adds the batches of one model to arrays of counts."""

    def __init__(self, parameters: kernel.CountingParameters, size: int, width: int) -> None:
        self._state = kernel.create_counting_state(parameters)
        summary_width = FIRST_PROBABILITY_COLUMN + len(parameters.class_indices)
        self._shapes = (size,), width, summary_width
        self._empty_summary = np.empty((0, summary_width))

    def count_batch(
        self, counts: FloatArray, values: FloatArray, summary: FloatArray | None = None
    ) -> None:
        """Add rows to `counts` in place. An array must have only one writer at a time.

        `values` may have missing, invalid and out-of-range values. `summary` is the
        `PredictionBatch.summary` of these rows, or of a random subset of them.
        """
        summary = self._empty_summary if summary is None else summary
        if (shapes := (counts.shape, values.shape[1], summary.shape[1])) != self._shapes:
            raise ValueError(
                "expected the shape of counts and the widths of values and summary to be "
                f"{self._shapes}, found {shapes}"
            )
        if not (values.flags.carray and summary.flags.carray):
            values, summary = (
                ensure_c_contiguous(array, np.float64) for array in (values, summary)
            )
        kernel.add_batch(self._state, counts, values, summary)


@dataclass(frozen=True, eq=False, kw_only=True)
class DriftReference:
    """The distributions of a model's reference rows and of its held-out predictions.

    Rows are accumulated into a flat array of counts and sums. The arrays of one reference can be
    added, so blocks, time windows and processes need no other state.

    Examples
    --------
    >>> import knnserve
    >>> from knnserve.drift.report import build_report
    >>> model = knnserve.train(search="quick").model
    >>> reference = DriftReference.from_model(model)
    >>> counts, values = reference.create_counts(), model.state.reference_values
    >>> reference.count_batch(counts, values, model.predict_batch(values).summary)
    >>> build_report(reference, counts)["drifted"]
    False
    """

    model_version: str
    row_count: int
    definition: ModelDefinition
    features: list[FeatureReference]
    #: Each feature's fraction of the total importance.
    importances: FloatArray
    time_names: frozenset[str]
    #: They refer to features by index.
    relations: list[Relation]
    #: Shape (features, CHANNEL_SIZE): the level of each bin in a relation.
    levels: IntArray
    #: The number of held-out rows in each novelty bin.
    novelty_counts: FloatArray
    #: The lowest novelty of an outlier.
    outlier_novelty: float
    #: None if the model has no held-out predictions.
    estimator: ClassificationEstimator | RegressionEstimator | None

    @classmethod
    def from_model(cls, model: Model) -> "DriftReference":
        """Return the reference of `model`. Every process derives the same one from a file."""
        state, schema = model.state, model.schema
        validate_drift_arrays(state)
        sample = _sample_reference_rows(model)
        features, bins = zip(
            *(
                build_feature_reference(sample, feature, columns)
                for feature, columns in zip(schema.features, schema.slices, strict=True)
            ),
            strict=True,
        )
        importances, time_names = compute_importances(model.card), find_time_features(state)
        levels = np.array([compute_levels(feature_bins) for feature_bins in bins])
        candidates = [
            index
            for index in np.argsort(-importances, kind="stable").tolist()
            if isinstance(schema.features[index], ScalarFeature)
            and schema.names[index] not in time_names
        ]
        row_levels = {index: levels[index, bins[index]] for index in candidates[:MAX_CANDIDATES]}
        scores = state.outlier_scores
        novelty = scores.searchsorted(scores) / len(scores)
        novelty_bins = np.searchsorted(kernel.NOVELTY_EDGES, novelty, "right")
        ranks = np.arange(len(scores) + 1) / len(scores)
        return cls(
            model_version=model.card["version"],
            row_count=model.row_count,
            definition=state.definition,
            features=list(features),
            importances=importances,
            time_names=time_names,
            relations=select_relations(row_levels, [f.design_effect for f in features]),
            levels=levels,
            novelty_counts=np.bincount(novelty_bins, minlength=kernel.NOVELTY_BIN_COUNT).astype(
                float
            ),
            outlier_novelty=float(
                ranks[flag_outliers(ranks, len(scores), model.outlier_rate)].min(initial=np.inf)
            ),
            estimator=_fit_estimator(state),
        )

    @cached_property
    def _channel_offsets(self) -> IntArray:
        """Shape (features + 1,): each feature's first channel, then the number of channels."""
        return np.cumsum([0, *(len(feature.channels) for feature in self.features)])

    @cached_property
    def _section_offsets(self) -> list[int]:
        """The start of each array of `CountViews`, followed by `size`."""
        pair_offset = kernel.CHANNEL_OFFSET + int(self._channel_offsets[-1]) * kernel.CHANNEL_SIZE
        class_offset = pair_offset + len(self.relations) * kernel.LEVEL_COUNT**2
        size = class_offset + (len(self.definition.target.classes) + 1) * kernel.CLASS_SIZE
        fixed_offsets = kernel.NOVELTY_OFFSET, kernel.CELL_OFFSET, kernel.CHANNEL_OFFSET
        return [*fixed_offsets, pair_offset, class_offset, size]

    @property
    def size(self) -> int:
        """The length of an array of counts."""
        return self._section_offsets[-1]

    def create_counts(self) -> FloatArray:
        """Return the counts of no rows."""
        return np.zeros(self.size)

    def split_counts(self, counts: FloatArray) -> CountViews:
        """Return views of the parts of `counts`."""
        totals, novelty, cells, channels, pairs, classes = np.split(
            counts.reshape(self.size), self._section_offsets[:-1]
        )
        return CountViews(
            row_count=float(totals[kernel.ROW_COUNT_INDEX]),
            outlier_count=float(totals[kernel.OUTLIER_COUNT_INDEX]),
            novelty=novelty,
            cells=cells,
            features=np.split(
                channels.reshape(-1, kernel.CHANNEL_SIZE), self._channel_offsets[1:-1]
            ),
            relations=pairs.reshape(-1, kernel.LEVEL_COUNT, kernel.LEVEL_COUNT),
            classes=classes.reshape(-1, kernel.CLASS_SIZE),
        )

    def count_batch(
        self, counts: FloatArray, values: FloatArray, summary: FloatArray | None = None
    ) -> None:
        """Call `Accumulator.count_batch` for a batch of the model that this reference describes."""
        self._accumulator.count_batch(counts, values, summary)

    @cached_property
    def _accumulator(self) -> Accumulator:
        return self._build_accumulator(self.definition)

    def create_accumulator(self, model: Predictor) -> Accumulator:
        """Return an accumulator for `model`, which may be a snapshot of this reference's model.

        Categories and classes are matched by value. A category that the reference lacks is unknown.
        """
        return self._build_accumulator(model.state.definition)

    def _build_accumulator(self, definition: ModelDefinition) -> Accumulator:
        channels, column_indices = [], []
        for reference, feature in zip(self.features, definition.features, strict=True):
            channels += reference.channels
            column_indices += [reference.column_index] * len(reference.channels)
            if isinstance(reference.feature, CategoricalFeature):
                assert isinstance(feature, CategoricalFeature)
                bins = dict(zip(reference.feature.categories, channels[-1].table, strict=True))
                table = [bins.get(category, kernel.UNKNOWN_BIN) for category in feature.categories]
                channels[-1] = replace(channels[-1], table=np.array(table, np.float64))
        class_indices = {value: index for index, value in enumerate(self.definition.target.classes)}
        pairs = np.array([relation.feature_indices for relation in self.relations], np.int64)
        estimator = self.estimator
        parameters = kernel.CountingParameters(
            channels=pack_channels(channels, np.array(column_indices)),
            pairs=self._channel_offsets[pairs.reshape(-1, 2)],
            levels=np.repeat(self.levels, np.diff(self._channel_offsets), axis=0),
            outlier_novelty=self.outlier_novelty,
            output_edges=pad_edges(estimator.output_edges if estimator else np.empty(0)),
            error_rates=estimator.model.means
            if isinstance(estimator, ClassificationEstimator)
            else np.zeros(kernel.CELL_COUNT),
            class_indices=np.array(
                [
                    class_indices.get(value, len(class_indices))
                    for value in definition.target.classes
                ],
                np.int64,
            ),
            class_count=len(class_indices),
        )
        return Accumulator(parameters, self.size, definition.schema.width)


def _sample_reference_rows(model: Model) -> ReferenceSample:
    state, all_indices = model.state, model.get_row_indices()
    sample_size = min(len(all_indices), _MAX_SAMPLE_SIZE)
    row_indices = np.random.default_rng(0).choice(all_indices, sample_size, replace=False)
    # A text's or vector's first column identifies it well enough.
    columns = state.reference_values.T[np.ix_(model.schema.column_offsets[:-1], row_indices)]
    return ReferenceSample(
        state, row_indices, get_group_ids(state, row_indices), compute_duplication_factor(columns)
    )


def compute_importances(card: Card) -> FloatArray:
    """Return each feature's fraction of the importance or, without any, of the distance weight."""
    importances = np.array([max(entry.get("importance", 0), 0) for entry in card["features"]])
    if not importances.any():
        importances = np.array([entry["weight"] for entry in card["features"]])
    return np.asarray(importances / (importances.sum() or 1.0))


def _fit_estimator(state: ModelState) -> ClassificationEstimator | RegressionEstimator | None:
    held_out, definition = HeldOutPredictions.from_state(state), state.definition
    if len(held_out.predictions) < MIN_ROWS:
        return None
    if not (class_count := len(definition.target.classes)):
        return RegressionEstimator.from_predictions(held_out)
    return ClassificationEstimator.from_predictions(held_out, class_count, definition.vote_config)
