"""Concurrent training tasks, and their combined progress.

A stage is a tree of tasks, such as folds and their networks. The current task is a context
variable, so the functions between a stage and its training loops need no extra parameter.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from knnserve.utils.parallel import get_core_count
from knnserve_training.settings import ProgressCallback

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

#: More threads would mostly wait for the global interpreter lock.
_MAX_THREAD_COUNT = 8
_STEP_COUNT = 100


@dataclass
class _Task:
    """One node of the tree of tasks."""

    #: Called with each increase of `fraction`.
    report_increase: Callable[[float], None] = lambda _: None
    thread_count: int = field(default_factory=lambda: min(get_core_count(), _MAX_THREAD_COUNT))
    fraction: float = 0.0
    is_cancelled: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    def advance_progress(self, increase: float) -> None:
        if self.is_cancelled:
            raise CancelledError
        with self.lock:
            increase = min(increase, 1 - self.fraction)
            self.fraction += increase
            self.report_increase(increase)


_current_task = ContextVar[_Task | None]("current_task", default=None)


def advance_task(fraction: float) -> None:
    """Record that a further `fraction` of the current task is complete.

    Raises CancelledError if a concurrent task has failed, or the caller was interrupted.
    """
    if task := _current_task.get():
        task.advance_progress(fraction)


@contextmanager
def track_stage(stage: str, progress: ProgressCallback) -> Iterator[None]:
    """Run the block as a task, and report its completed percentage to `progress`."""
    task = _Task(lambda _: progress(stage, round(task.fraction * _STEP_COUNT), _STEP_COUNT))
    task.advance_progress(0)
    with _enter_task(task):
        yield


@contextmanager
def track_subtask(fraction: float, thread_count: int | None = None) -> Iterator[_Task]:
    """Run the block as a task that is `fraction` of the current one."""
    parent = _current_task.get() or _Task()
    task = _Task(
        lambda increase: parent.advance_progress(fraction * increase),
        thread_count or parent.thread_count,
    )
    with _enter_task(task):
        yield task


def map_tasks(
    function: Callable[[ItemT], ResultT], items: Sequence[ItemT], *, is_concurrent: bool = True
) -> list[ResultT]:
    """Return `function` of each item, computed in threads as equal parts of the current task."""
    with track_subtask(1) as parent:
        thread_count = max(min(parent.thread_count, len(items)) if is_concurrent else 1, 1)
        # Each task may use two threads, so that the last one to finish does not leave a core idle.
        threads_per_task = max(math.ceil(parent.thread_count / thread_count), min(thread_count, 2))

        def run_task(item: ItemT) -> ResultT:
            with track_subtask(1 / len(items), threads_per_task):
                return function(item)

        executor = ThreadPoolExecutor(thread_count)
        try:
            futures = [executor.submit(copy_context().run, run_task, item) for item in items]
            return [future.result() for future in futures]
        except BaseException:
            parent.is_cancelled = True
            raise
        finally:
            executor.shutdown(cancel_futures=True)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, so that its rounding does not depend on the number of cores.

    Its threads also spin while they wait, which takes cores from the tasks.
    """
    with _get_thread_pool_controller().limit(limits=1, user_api="blas"):
        yield


@cache
def _get_thread_pool_controller() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def _enter_task(task: _Task) -> Iterator[None]:
    """Make `task` current within the block, and complete it afterwards."""
    token = _current_task.set(task)
    try:
        yield
    finally:
        _current_task.reset(token)
    task.advance_progress(1)
