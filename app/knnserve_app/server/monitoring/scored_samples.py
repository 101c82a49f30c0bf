"""`ScoredSamples`: a model's drift reference, and the window of counts that is compared with it."""

from collections.abc import Callable, Iterable
from itertools import groupby
from random import randrange

import numpy as np

from knnserve.drift.kernel import ROW_COUNT_INDEX
from knnserve.drift.reference import DriftReference
from knnserve.drift.report import build_report
from knnserve.drift.report_types import DriftReport
from knnserve.model import Model
from knnserve.utils.arrays import FloatArray
from knnserve_app.server.monitoring.sliding_window import SlidingWindow

#: Once a bucket has this many rows, further rows are subsampled and weighted. The effective sample
#: size then remains above 20,000, so the sampling error is far below any reportable change.
MAX_EXACT_ROW_COUNT = 50_000
_MIN_SUBSAMPLED_BATCH_SIZE = 256
_SUBSAMPLE_STEP = 8

#: A model or its snapshot, the values that it scored, and their `PredictionBatch.summary`.
ScoredValues = tuple[Model, FloatArray, FloatArray]


class ScoredSamples:
    """The constructor is slow. `create_window` takes the number of counts."""

    def __init__(self, model: Model, create_window: Callable[[int], SlidingWindow]) -> None:
        self._reference = DriftReference.from_model(model)
        self.window = create_window(self._reference.size)
        self._definition = model.state.definition
        self._accumulator = self._reference.create_accumulator(model)
        # This loads the kernel, which a request would otherwise wait for.
        no_values = model.state.reference_values[:0]
        self._accumulator.count_batch(self._reference.create_counts(), no_values)

    def add_batches(self, batches: Iterable[ScoredValues]) -> None:
        """Count `batches` in as few kernel calls as possible."""
        # A row change that adds or removes a class or a category replaces the definition.
        for _, group in groupby(batches, lambda batch: id(batch[0].state.definition)):
            models, *arrays = zip(*group, strict=True)
            values, summary = (
                parts[0] if len(parts) == 1 else np.concatenate(parts) for parts in arrays
            )
            self._add_rows(models[0], values, summary)

    def _add_rows(self, model: Model, values: FloatArray, summary: FloatArray) -> None:
        with self.window as counts:
            if model.state.definition is not self._definition:
                self._accumulator = self._reference.create_accumulator(model)
                self._definition = model.state.definition
            is_small = len(values) < _MIN_SUBSAMPLED_BATCH_SIZE
            if is_small or counts[ROW_COUNT_INDEX] < MAX_EXACT_ROW_COUNT:
                self._accumulator.count_batch(counts, values, summary)
            else:
                counts += self._estimate_counts(values, summary)

    def _estimate_counts(self, values: FloatArray, summary: FloatArray) -> FloatArray:
        """Return the counts of a subsample, scaled to the number of rows in `values`."""
        # A random offset prevents a bias if the rows' order is periodic.
        rows = slice(randrange(_SUBSAMPLE_STEP), None, _SUBSAMPLE_STEP)
        counts = self._reference.create_counts()
        self._accumulator.count_batch(counts, values[rows], summary[rows])
        counts *= len(values) / counts[ROW_COUNT_INDEX]
        return counts

    def build_report(self) -> DriftReport:
        """Compare the samples of all workers with the reference."""
        return build_report(self._reference, self.window.sum_counts())
