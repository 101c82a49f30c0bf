"""Compilation of the search kernels in a second process, during the first training.

Numba compiles one function at a time in a process. The kernel cache has a lock for each kernel, so
the training process waits for a kernel that is being compiled, and then loads it.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numba.core import event

from knnserve.inference.residuals import NO_RESIDUAL_MODEL, apply_residual_scores
from knnserve.inference.voting import VoteConfig, compute_vote_from_neighbors
from knnserve.search.index import NeighborIndex
from knnserve.utils.parallel import get_core_count


class _CompilationListener(event.Listener):  # type: ignore[misc]
    """Starts the process at the first compilation, so that a filled cache costs nothing."""

    process: subprocess.Popen[bytes] | None = None

    def on_start(self, _: event.Event) -> None:
        if self.process is None and get_core_count() > 1:
            command, null = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
            self.process = subprocess.Popen(command, stdin=null, stdout=null, stderr=null)

    def on_end(self, _: event.Event) -> None:
        """Do nothing."""


@contextmanager
def compile_in_background() -> Iterator[None]:
    """Compile the search kernels in a second process if the block compiles any kernel."""
    listener = _CompilationListener()
    try:
        with event.install_listener("numba:compile", listener):
            yield
    finally:
        if listener.process is not None:
            listener.process.kill()
            listener.process.wait()


def _compile_search_kernels() -> None:
    """Call each kernel once. The vote is first, because the search needs the parent's kernel."""
    points, indices, targets = np.zeros((1, 1)), np.zeros((1, 1), np.int64), np.zeros(1)
    compute_vote_from_neighbors(indices, points, targets, VoteConfig(1, "uniform").to_parameters(0))
    NeighborIndex(points).search_neighbors(points, 1)
    apply_residual_scores(NO_RESIDUAL_MODEL, points, points, indices, 1, targets)


if __name__ == "__main__":
    _compile_search_kernels()
