"""Reservoir sampling: a uniform sample of a stream of unknown length, in constant memory."""

import numpy as np

from knnserve.utils.arrays import FloatArray


class Reservoir:
    """A uniform random sample of at most `capacity` rows and their times, by algorithm R.

    The sample depends only on the order of the rows, and not on how they are divided into blocks.
    """

    def __init__(self, capacity: int, width: int) -> None:
        self._values, self._seconds = np.empty((capacity, width)), np.empty(capacity)
        self._seen_count = 0
        self._rng = np.random.default_rng(0)

    def get_sample(self) -> tuple[FloatArray, FloatArray]:
        """Return the values and times of the sampled rows."""
        return self._values[: self._seen_count], self._seconds[: self._seen_count]

    def add_rows(self, values: FloatArray, seconds: FloatArray) -> None:
        capacity = len(self._values)
        stream_indices = self._seen_count + np.arange(len(values))
        self._seen_count += len(values)
        random_slots = (self._rng.random(len(values)) * (stream_indices + 1)).astype(np.int64)
        slots = np.where(stream_indices < capacity, stream_indices, random_slots)
        # Of the rows that draw the same slot, the last one stays.
        indices = np.flatnonzero(slots < capacity)[::-1]
        indices = indices[np.unique(slots[indices], return_index=True)[1]]
        self._values[slots[indices]] = values[indices]
        self._seconds[slots[indices]] = seconds[indices]
