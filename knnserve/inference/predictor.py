"""`Predictor`: the single entry point from every interface to the search and the vote."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnserve.errors import KnnserveError
from knnserve.inference.abstention import (
    AbstentionCalibration,
    check_rate,
    get_predicted_probabilities,
)
from knnserve.inference.conformal import ConformalCalibration
from knnserve.inference.filter_columns import FilterColumn, build_filter_columns
from knnserve.inference.kernel import (
    EXTRAPOLATED_FLAG,
    FIRST_PROBABILITY_COLUMN,
    OUTLIER_COLUMN,
    OUTLIER_RATE,
    PREDICTION_COLUMN,
    UNKNOWN_FLAG,
    KernelParameters,
    KernelState,
    attach_radii,
    create_kernel_state,
    run_prediction_kernel,
)
from knnserve.inference.novelty import flag_outliers
from knnserve.inference.prediction import EMPTY_ARRAY, PredictionBatch
from knnserve.inference.state import ModelState
from knnserve.inference.subset_cache import RangeCondition, SubsetCache
from knnserve.inference.vote_totals import count_votes
from knnserve.inference.voting import compute_vote
from knnserve.search.candidates import (
    DETAIL_APPROXIMATE,
    DETAIL_DISTANCES,
    DETAIL_INDICES,
    DETAIL_SORTED,
)
from knnserve.search.index import NeighborIndex
from knnserve.search.row_filter import NO_ROW_FILTER
from knnserve.utils.arrays import FloatArray, IntArray, concatenate_chunks, ensure_c_contiguous
from knnserve.utils.parallel import map_chunks
from knnserve.validation.json_input import SampleValidator

#: `NeighborIndex.cost_per_query` already includes ranking this many neighbours.
_BASE_NEIGHBOR_COUNT = 32


class Predictor:
    """A model's state with its search index. It is thread-safe."""

    def __init__(
        self,
        state: ModelState,
        points: FloatArray | None = None,
        index: NeighborIndex | None = None,
        *,
        is_lazy: bool = False,
    ) -> None:
        """Validate `state` and build the index, or with `is_lazy` build it on first use.

        `points` saves embedding the reference rows. An `index` is used as it is, and `state` is
        then trusted.
        """
        if index is None:
            state.validate_arrays()
        self.state = state
        self.schema = state.definition.schema
        self.target = state.definition.target
        self.classes = list(self.target.classes)
        self.labels = list(self.target.labels)
        has_string_classes = any(isinstance(value, str) for value in self.classes)
        self.classes_ = np.array(self.classes, dtype=object if has_string_classes else None)
        self.k = state.definition.vote_config.k
        self._targets = ensure_c_contiguous(state.targets, np.float64)
        self.calibration = ConformalCalibration(state.calibration, self._targets, len(self.classes))
        self.abstention = AbstentionCalibration(
            state.calibration, len(self.classes), len(state.outlier_scores)
        )
        self._set_rates(state.definition.max_error, state.definition.outlier_rate)
        self._elements_per_sample = state.embedding.output_width + len(self.classes)
        self._cost_per_neighbor = 3_000 + 40 * state.embedding.output_width
        self._points = points
        if index is not None:
            self.index = index
        elif not is_lazy:
            self.index = self._build_index()

    def _set_rates(self, max_error: float | None, outlier_rate: float) -> None:
        self.check_rates(max_error, outlier_rate)
        self.max_error, self.outlier_rate = max_error, outlier_rate
        self._has_custom_rates = max_error is not None or outlier_rate != OUTLIER_RATE

    def check_rates(self, max_error: float | None, outlier_rate: float | None) -> None:
        """Raise KnnserveError unless each rate is None or one that this model can apply."""
        self.abstention.check_max_error(max_error)
        check_rate("outlier_rate", outlier_rate)

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.state,)

    @cached_property
    def index(self) -> NeighborIndex:
        return self._build_index()

    def _build_index(self) -> NeighborIndex:
        points = self.get_reference_points()
        if not np.isfinite(points).all():
            raise ValueError("expected finite embedded reference rows, found NaN or inf")
        index = NeighborIndex(points)
        index.attach_targets(self._targets, len(self.classes))
        return index

    @property
    def row_count(self) -> int:
        """The number of reference rows. The `state` of a snapshot also has deleted rows."""
        return len(self.state.row_numbers)

    def get_row_indices(self) -> IntArray:
        """Return the indices in `state` of the `row_count` reference rows."""
        return np.arange(self.row_count)

    @property
    def trained_model(self) -> "Predictor":
        """This model or, for a snapshot, the model from before any of its rows changed."""
        return self

    @property
    def row_layout(self) -> object:
        """An object that snapshots share if their definitions and row indices mean the same."""
        return self

    def get_reference_points(self) -> FloatArray:
        """Return the embedded reference rows, shape (rows, dimensions)."""
        if self._points is not None:
            return self._points
        if "index" in vars(self):
            return self.index.get_points()
        return self.embed_values(self.state.reference_values)

    @cached_property
    def cost_per_sample(self) -> int:
        """The worst-case number of multiply-adds to predict one sample."""
        return (
            self.index.cost_per_query
            + self.state.embedding.cost_per_row
            + self.state.residual_model.coefficients.size
            + self.estimate_ranking_cost(self.k)
        )

    def estimate_ranking_cost(self, neighbor_count: int) -> int:
        """Return the cost of ranking `neighbor_count` neighbours, in addition to the query cost."""
        return max(0, neighbor_count - _BASE_NEIGHBOR_COUNT) * self._cost_per_neighbor

    @cached_property
    def _kernel_parameters(self) -> KernelParameters:
        return KernelParameters(
            observed_ranges=self.schema.observed,
            out_of_range_flags=np.where(
                self.schema.category_counts > 0, UNKNOWN_FLAG, EXTRAPOLATED_FLAG
            ).astype(np.uint8),
            embedding_program=self.state.embedding.program,
            tree=self.index.tree,
            reference_values=ensure_c_contiguous(self.state.reference_values, np.float64),
            targets=self._targets,
            residual_model=self.state.residual_model,
            outlier_scores=ensure_c_contiguous(self.state.outlier_scores, np.float64),
            vote_parameters=self.state.definition.vote_config.to_parameters(len(self.classes)),
        )

    @cached_property
    def _kernel_state(self) -> KernelState:
        return create_kernel_state(self._kernel_parameters, NO_ROW_FILTER)

    @cached_property
    def subset_cache(self) -> SubsetCache:
        return SubsetCache(self.index, self._kernel_parameters, self._kernel_state)

    @cached_property
    def sample_validator(self) -> SampleValidator:
        return SampleValidator(self.schema)

    @cached_property
    def filter_columns(self) -> dict[str, FilterColumn]:
        return build_filter_columns(self.state)

    def embed_values(self, values: FloatArray) -> FloatArray:
        """Return the embedded points of `values`, shape (samples, dimensions)."""
        return self.state.embedding.transform(values)

    def predict_batch(
        self,
        values: FloatArray,
        *,
        coverage: float | None = None,
        neighbor_count: int = 0,
        subset: KernelState | None = None,
        with_vote_counts: bool = False,
        max_error: float | None = None,
        outlier_rate: float | None = None,
    ) -> PredictionBatch:
        """Predict `values`, shape (samples, features), which the caller has validated.

        The result includes prediction sets or intervals if `coverage` is set, and each sample's
        `neighbor_count` nearest rows. `subset`, from `find_subset`, restricts the search and the
        vote to some of the reference rows. `with_vote_counts` applies if neighbours are requested.
        `max_error` and `outlier_rate` override the model's own, and must pass `check_rates`.
        """
        kernel_state = self._kernel_state if subset is None else subset
        values = ensure_c_contiguous(values, np.float64)
        search_count = neighbor_count
        if values.shape[1:] != self.schema.category_counts.shape:
            raise ValueError(f"expected {self.schema.width} columns, found shape {values.shape}")
        if coverage is not None:
            if not 0 < coverage < 1:
                raise KnnserveError(f"expected a coverage between 0 and 1, found {coverage}")
            search_count = max(neighbor_count, self.calibration.neighbor_count)
        if len(values) == 1:
            batch = self._predict_chunk(
                kernel_state, values, search_count, coverage, neighbor_count, with_vote_counts
            )
        else:
            chunks = map_chunks(
                lambda chunk: self._predict_chunk(
                    kernel_state,
                    values[chunk],
                    search_count,
                    coverage,
                    neighbor_count,
                    with_vote_counts,
                ),
                len(values),
                cost_per_row=self.cost_per_sample,
                elements_per_row=self._elements_per_sample + 3 * max(search_count, self.k),
            )
            batch = PredictionBatch._make(concatenate_chunks(chunks))
        if self._has_custom_rates or max_error or outlier_rate:
            return self._apply_rates(
                batch, max_error or self.max_error, outlier_rate or self.outlier_rate
            )
        return batch

    def _apply_rates(
        self, batch: PredictionBatch, max_error: float | None, outlier_rate: float
    ) -> PredictionBatch:
        """Return `batch` with `abstain`, after updating its outlier flags in place."""
        if outlier_rate != OUTLIER_RATE:
            score_count = len(self.state.outlier_scores)
            is_outlier = flag_outliers(batch.novelty, score_count, outlier_rate)
            batch.summary[:, OUTLIER_COLUMN] = is_outlier
        if max_error is None:
            return batch
        predictions = batch.predictions
        abstain = self.abstention.flag_abstentions(
            predictions,
            get_predicted_probabilities(predictions, batch.probabilities),
            batch.outlier,
            max_error=max_error,
            outlier_rate=outlier_rate,
        )
        return batch._replace(abstain=abstain)

    def predict_output(
        self, values: FloatArray, output_index: int, *, is_approximate: bool = False
    ) -> FloatArray:
        """Return only the probability of class `output_index`, or the regression value.

        This runs on the calling thread. It does not sort the neighbours, so rounding may make the
        last digit differ from that of `predict_batch`. `is_approximate` allows float32 distances.
        """
        detail = DETAIL_APPROXIMATE if is_approximate else DETAIL_DISTANCES
        if self.state.definition.vote_config.weights == "uniform":
            detail = DETAIL_INDICES
        summary = run_prediction_kernel(self._kernel_state, values, 0, detail)[0]
        column_index = (
            FIRST_PROBABILITY_COLUMN + output_index if self.classes else PREDICTION_COLUMN
        )
        return summary[:, column_index]

    def compute_vote_radii(self, values: FloatArray) -> FloatArray:
        """Return each sample's distance to its K-th nearest reference row."""

        def compute_chunk_radii(chunk: slice) -> tuple[FloatArray]:
            chunk_values = ensure_c_contiguous(values[chunk], np.float64)
            batch = self._predict_chunk(self._kernel_state, chunk_values, self.k, None, self.k)
            return (batch.distances[:, -1].copy(),)

        chunks = map_chunks(
            compute_chunk_radii,
            len(values),
            cost_per_row=self.cost_per_sample,
            elements_per_row=self._elements_per_sample + 3 * self.k,
        )
        return concatenate_chunks(chunks)[0]

    def find_subset(
        self, conditions: tuple[RangeCondition, ...], query_count: int
    ) -> IntArray | KernelState:
        """Return the rows that match `conditions`, as `SubsetCache.get_subset` does."""
        return self.subset_cache.get_subset(conditions, query_count)

    def search_rows(
        self, row_indices: IntArray, values: FloatArray, neighbor_count: int
    ) -> Sequence[NDArray[Any]]:
        """Return the neighbour indices, distances and tie accumulators among `row_indices`."""
        return self.index.search_subset(row_indices, self.embed_values(values), neighbor_count)

    def compute_filtered_vote(
        self,
        values: FloatArray,
        radii: FloatArray,
        subset: IntArray | KernelState,
        neighbor_count: int,
    ) -> tuple[IntArray, FloatArray, FloatArray, FloatArray, FloatArray, IntArray]:
        """Return the arrays of `FilteredNeighbors` for the vote within `subset`.

        `subset` comes from `find_subset` and must not be empty. `radii` comes from
        `compute_vote_radii`.
        """
        values = ensure_c_contiguous(values, np.float64)
        if not isinstance(subset, np.ndarray):
            kernel_state = attach_radii(subset, radii)
            batch = self._predict_chunk(
                kernel_state, values, neighbor_count, None, neighbor_count, with_vote_counts=True
            )
            predictions = batch.summary[:, PREDICTION_COLUMN]
            return (
                batch.neighbors,
                batch.distances,
                batch.weights,
                predictions,
                batch.probabilities,
                batch.vote_counts,
            )
        search_count = max(neighbor_count, min(self.k, len(subset)))
        indices, distances, tie_accumulators = self.search_rows(subset, values, search_count)
        predictions, probabilities, weights, _ = compute_vote(
            indices,
            distances,
            tie_accumulators,
            radii,
            self._targets,
            self._kernel_parameters.vote_parameters,
        )
        return (
            indices[:, :neighbor_count],
            distances[:, :neighbor_count],
            weights[:, :neighbor_count],
            predictions,
            probabilities,
            count_votes(indices, weights, probabilities, self._targets, self.k),
        )

    def _predict_chunk(
        self,
        kernel_state: KernelState,
        values: FloatArray,
        search_count: int,
        coverage: float | None,
        neighbor_count: int,
        with_vote_counts: bool = False,
    ) -> PredictionBatch:
        """Predict `values` on this thread, returning `neighbor_count` neighbours for each sample.

        `search_count` neighbours are searched, since conformal prediction may need more.
        """
        summary, feature_flags, neighbor_arrays = run_prediction_kernel(
            kernel_state, values, search_count, DETAIL_SORTED
        )
        if self.schema.has_wide_features:
            # The kernel flags each column, and a response has one flag for each feature.
            feature_flags = self.schema.reduce_to_features(feature_flags)
        if neighbor_arrays is None:
            return PredictionBatch(summary, feature_flags)
        indices, distances, weights = neighbor_arrays
        conformal_regions = EMPTY_ARRAY
        if coverage is not None:
            predict_regions = (
                self.calibration.predict_sets
                if self.classes
                else self.calibration.predict_intervals
            )
            conformal_regions = predict_regions(
                indices, distances, summary[:, PREDICTION_COLUMN], coverage
            )
        if not neighbor_count:
            return PredictionBatch(summary, feature_flags, conformal_regions)
        vote_counts = EMPTY_ARRAY
        if with_vote_counts:
            probabilities = summary[:, FIRST_PROBABILITY_COLUMN:]
            vote_counts = count_votes(indices, weights, probabilities, self._targets, self.k)
        if neighbor_count < indices.shape[1]:
            indices = indices[:, :neighbor_count]
            distances = distances[:, :neighbor_count]
            weights = weights[:, :neighbor_count]
        return PredictionBatch(
            summary, feature_flags, conformal_regions, indices, distances, weights, vote_counts
        )
