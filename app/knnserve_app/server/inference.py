"""Scoring jobs, with their options, cost estimates and limits.

All protocols score through this module, so every prediction is bounded and counted exactly once.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from knnserve.errors import TooLargeError
from knnserve.explain.explanations import estimate_evaluation_count, explain_batch
from knnserve.explain.token_contributions import estimate_encoding_cost
from knnserve.filtering.filtered_search import find_filtered_neighbors
from knnserve.filtering.filters import NeighborFilter
from knnserve.inference.filter_columns import FilterColumn
from knnserve.inference.subset_cache import RangeCondition
from knnserve.model import Model
from knnserve.responses.rendering import ScoredBatch
from knnserve.utils.arrays import FloatArray
from knnserve.validation.raw_texts import extract_sample_texts
from knnserve_app.server.loaded_model import LoadedModel

# Costs are in multiply-adds. One core performs about 2e10 per second.
_ENCODE_COST_PER_VALUE = 2_000
#: A search reads the reference rows once per batch, which costs as much as this many samples.
_OVERHEAD_SAMPLE_COUNT = 8
#: The fixed cost of building one subset of the reference rows for a filter.
_SUBSET_COST = 2e6
#: The costs of evaluating and of sorting a filter column, per reference row and condition.
_FILTER_COST_PER_ROW, _SORT_COST_PER_ROW = 50, 2_000

# A block is scored and encoded in one step, so its size bounds the latency of cancellation.
_MAX_BLOCK_VALUES = 40_000
_MAX_BLOCK_COST = 2e9
_MIN_BLOCK_SIZE = 32

#: The cost of copying, transforming and checking one feature of a synthetic sample.
_FEATURE_COST = 100
_LEAF_SIZE = 32
#: A request may use this many searches, and this much cost, for each of `max_samples`.
_SEARCH_BUDGET, _COST_BUDGET = 20, 4e6


def estimate_explanation_cost(model: Model) -> float:
    """Return the expected cost of explaining one sample."""
    # `model.cost` assumes a full scan, but a k-d tree search visits about 2 ** dimensions leaves.
    row_count = len(model.state.row_numbers)
    visited_count = min(row_count, max(model.k, _LEAF_SIZE) << model.state.embedding.output_width)
    pruned_cost = model.index.tree.leaves.size * (1 - visited_count / row_count)
    return estimate_encoding_cost(model) + estimate_evaluation_count(model) * (
        model.cost_per_sample - pruned_cost + _FEATURE_COST * len(model.schema.names)
    )


def check_explanation_limit(model: Model, sample_count: int, max_samples: int) -> None:
    """Raise TooLargeError if explaining `sample_count` samples exceeds a request's budget.

    One sample is always accepted. The estimate is an upper bound, far above the real cost on a
    large clustered table, so rejecting a single sample could disable a usable route.
    """
    cost, budget = estimate_explanation_cost(model), _COST_BUDGET * max_samples
    limit = max(
        1, min(_SEARCH_BUDGET * max_samples // estimate_evaluation_count(model), int(budget / cost))
    )
    if sample_count > limit:
        raise TooLargeError(
            f"expected at most {limit:,} samples to explain, found {sample_count:,}. "
            "Split them across several requests."
        )


class ScoringOptions(NamedTuple):
    """The outputs requested in addition to the prediction, outlier score and feature flags."""

    #: The coverage of prediction sets or intervals, or None for neither.
    coverage: float | None = None
    #: The number of neighbours to return.
    neighbor_count: int = 0
    #: Whether an invalid sample gets an error at its index instead of failing the whole batch.
    reports_errors_per_sample: bool = False
    same: tuple[FilterColumn, ...] = ()
    where: tuple[RangeCondition, ...] = ()
    needs_explanations: bool = False
    #: Whether class probabilities are requested even if `coverage` is None.
    needs_probabilities: bool = False
    #: None selects the model's default.
    max_error: float | None = None
    outlier_rate: float | None = None
    #: The class to explain, or None for the predicted one.
    explained_label: str | None = None
    #: Whether the samples are left out of drift monitoring, because they are not real traffic.
    is_excluded_from_drift: bool = False

    @property
    def row_filter(self) -> NeighborFilter:
        """The filter that selects the reference rows which may be returned as neighbours."""
        return NeighborFilter(self.same, self.where)


@dataclass(slots=True)
class ScoringResult(ScoredBatch):
    """A scored batch, with the loaded model and the request options that produced it."""

    loaded_model: LoadedModel
    options: ScoringOptions


#: Samples as the client sent them, before validation and encoding.
RawSamples = Sequence[Mapping[str, Any]]


class SampleOrigin(NamedTuple):
    """The request ID, index and raw input of each sample in a scored batch."""

    request_ids: Sequence[str]
    #: The index of each sample in its request.
    sample_indices: Sequence[int]
    #: Decodes the raw samples for a slice of the batch.
    read_raw_samples: Callable[[slice], RawSamples]


#: Callback for each scored batch. It is called from any thread and must not block.
PredictionRecorder = Callable[[ScoringResult, SampleOrigin], None]


def compute_predictions(
    loaded_model: LoadedModel,
    values: FloatArray,
    options: ScoringOptions,
    filter_values: FloatArray | None = None,
    check_cancelled: Callable[[], None] = lambda: None,
    origin: SampleOrigin | None = None,
) -> ScoringResult:
    """Score `values` without updating the metrics or the prediction log.

    This is for examples and metadata. Use `score_batch` for a client's samples. An explanation
    reads its texts from `origin`, or else from the model's example sample.
    """
    model, neighbor_count, filtered_neighbors = loaded_model.model, options.neighbor_count, None
    if options.same or options.where:
        filtered_neighbors = find_filtered_neighbors(
            model,
            values,
            options.row_filter,
            neighbor_count=neighbor_count,
            filter_values=filter_values,
        )
        neighbor_count = 0
    predictions = model.predict_batch(
        values,
        coverage=options.coverage,
        neighbor_count=neighbor_count,
        with_vote_counts=True,
        max_error=options.max_error,
        outlier_rate=options.outlier_rate,
    )
    explanations = None
    if options.needs_explanations:
        samples = (
            origin.read_raw_samples(slice(None))
            if origin and model.schema.text_names
            else [loaded_model.example_sample]
        )
        texts = extract_sample_texts(model.schema, samples)
        explanations = explain_batch(
            model,
            values,
            check_cancelled,
            texts=texts,
            outlier_rate=options.outlier_rate,
            label=options.explained_label,
        )
    return ScoringResult(
        model, values, predictions, filtered_neighbors, explanations, loaded_model, options
    )


def score_batch(
    loaded_model: LoadedModel,
    values: FloatArray,
    options: ScoringOptions,
    recorder: PredictionRecorder | None = None,
    origin: SampleOrigin | None = None,
    *,
    filter_values: FloatArray | None = None,
    check_cancelled: Callable[[], None] = lambda: None,
) -> ScoringResult:
    """Score validated `values` of shape (samples, features), and record the predictions.

    `check_cancelled` is called between the steps of an explanation, and may raise to abort it.
    """
    scored = compute_predictions(
        loaded_model, values, options, filter_values, check_cancelled, origin
    )
    loaded_model.counters.record_predictions(loaded_model.model, scored.predictions)
    if (monitor := loaded_model.drift_monitor) and not options.is_excluded_from_drift:
        monitor.record_batch(loaded_model.model, values, scored.predictions.summary)
    if recorder and origin:
        recorder(scored, origin)
    return scored


def estimate_response_size(loaded_model: LoadedModel, options: ScoringOptions) -> int:
    """Return the approximate number of JSON values in the response for one sample."""
    contribution_count = len(loaded_model.model.schema.names) if options.needs_explanations else 0
    values_per_class = 3 if options.neighbor_count else 1
    return (
        6
        + values_per_class * len(loaded_model.model.classes)
        + contribution_count
        + options.neighbor_count * loaded_model.neighbor_encoder.values_per_neighbor
    )


def estimate_scoring_cost(
    loaded_model: LoadedModel, options: ScoringOptions, sample_count: int
) -> float:
    """Return the worst-case cost of scoring and encoding `sample_count` samples as one batch."""
    model = loaded_model.model
    overhead_cost = _OVERHEAD_SAMPLE_COUNT * model.cost_per_sample
    search_cost = overhead_cost + sample_count * _estimate_search_cost(loaded_model, options)
    # The first filter on a column sorts that column.
    sort_cost = (
        len(options.same + options.where) * len(model.state.row_numbers) * _SORT_COST_PER_ROW
    )
    encode_cost = (
        sample_count * _ENCODE_COST_PER_VALUE * estimate_response_size(loaded_model, options)
    )
    return search_cost + sort_cost + encode_cost


def _estimate_search_cost(loaded_model: LoadedModel, options: ScoringOptions) -> float:
    """Return the cost of one sample's search. With `same`, each may need a new row subset."""
    model, condition_count = loaded_model.model, len(options.same + options.where)
    if options.needs_explanations:
        search_cost = estimate_evaluation_count(model) * model.cost_per_sample
        return search_cost + estimate_encoding_cost(model)
    cost: float = model.cost_per_sample
    calibration_count = model.calibration.neighbor_count if options.coverage else 0
    neighbor_count = max(options.neighbor_count, calibration_count)
    if neighbor_count > model.k:
        cost += model.estimate_ranking_cost(neighbor_count)
    if condition_count:
        cost *= 2  # The filtered search runs in addition to the search for the prediction.
    if options.same:
        cost += _SUBSET_COST + condition_count * len(model.state.row_numbers) * _FILTER_COST_PER_ROW
    return cost


class JobCancelledError(Exception):
    """Raised inside a job whose request has ended, for example by a client disconnect."""


@dataclass
class ScoringJob:
    """The validated values and options of one request.

    The constructor raises `TooLargeError` if the neighbour or explanation limit is exceeded.
    """

    loaded_model: LoadedModel
    values: FloatArray
    options: ScoringOptions
    recorder: PredictionRecorder | None = None
    request_id: str = ""
    #: Decodes all of the request's raw samples, for `recorder` and for token contributions.
    read_raw_samples: Callable[[], RawSamples] = list
    #: The index of each row of `values` among the raw samples.
    sample_indices: Sequence[int] = ()
    #: Shape (samples, columns): the samples' values in filter columns that are not features.
    filter_values: FloatArray | None = None
    #: May be set from any thread. The job then stops before its next block.
    is_cancelled: bool = False

    def __post_init__(self) -> None:
        limit = self.loaded_model.settings.max_neighbors
        neighbor_count = len(self.values) * self.options.neighbor_count
        if neighbor_count > limit:
            raise TooLargeError(
                f"expected at most {limit:,} neighbours in a response, found {neighbor_count:,}. "
                "Send fewer samples or reduce k."
            )
        if self.options.needs_explanations:
            max_samples = self.loaded_model.settings.max_samples
            check_explanation_limit(self.loaded_model.model, len(self.values), max_samples)

    @property
    def cost(self) -> float:
        """The worst-case cost of the job, in multiply-adds."""
        return estimate_scoring_cost(self.loaded_model, self.options, len(self.values))

    @property
    def is_single_sample(self) -> bool:
        """Whether the job has at most one sample and is cheaper than a batch."""
        loaded_model, options = self.loaded_model, self.options
        has_small_response = (
            options.neighbor_count <= loaded_model.default_neighbor_count
            or estimate_response_size(loaded_model, options) <= _MAX_BLOCK_VALUES
        )
        return len(self.values) <= 1 and has_small_response and not options.needs_explanations

    @property
    def block_size(self) -> int:
        """The number of samples per block, limited by search cost and by response size."""
        min_size = 1 if self.options.needs_explanations else _MIN_BLOCK_SIZE
        size_by_cost = int(_MAX_BLOCK_COST / _estimate_search_cost(self.loaded_model, self.options))
        size_by_values = _MAX_BLOCK_VALUES // estimate_response_size(
            self.loaded_model, self.options
        )
        return max(1, min(max(min_size, size_by_cost), size_by_values))

    def score_blocks(self) -> Iterator[ScoringResult]:
        """Yield the result of each block in order. An empty job yields one empty block."""
        size = self.block_size if len(self.values) > 1 else 1
        for start in range(0, len(self.values) or 1, size):
            self._raise_if_cancelled()
            rows = slice(start, start + size)
            origin = self._create_origin(self.sample_indices[rows]) if self.sample_indices else None
            filter_values = None if self.filter_values is None else self.filter_values[rows]
            yield score_batch(
                self.loaded_model,
                self.values[rows],
                self.options,
                self.recorder,
                origin,
                filter_values=filter_values,
                check_cancelled=self._raise_if_cancelled,
            )

    def _raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise JobCancelledError

    def _create_origin(self, sample_indices: Sequence[int]) -> SampleOrigin:
        def read_raw_samples(rows: slice) -> RawSamples:
            return [self._raw_samples[index] for index in sample_indices[rows]]

        return SampleOrigin(
            [self.request_id] * len(sample_indices), sample_indices, read_raw_samples
        )

    @cached_property
    def _raw_samples(self) -> RawSamples:
        return self.read_raw_samples()
