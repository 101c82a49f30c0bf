"""Scheduling of work on the event loop or on threads, and a worker's queue limits.

Low-cost tasks run on the event loop, for a few milliseconds per iteration. Expensive tasks run on
threads. Single samples have a dedicated thread, so that a batch never blocks them.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from time import perf_counter
from typing import Self, TypeVar

from knnserve.utils.parallel import get_core_count
from knnserve_app.server.errors import RequestError
from knnserve_app.server.inference import ScoringJob
from knnserve_app.server.settings import Settings

T = TypeVar("T")

#: The maximum cost in multiply-adds (about 2 ms) of a task that runs on the event loop.
MAX_INLINE_COST = 4e7
_ITERATION_BUDGET_SECONDS = 0.005
_MAX_UNRESERVED_RESPONSE_BYTES = 2**21


class Scheduler:
    """A worker's executors and free queue capacity. Use it only from the event loop."""

    def __init__(self, settings: Settings) -> None:
        self.free_slots, self.free_bytes = settings.max_queue, settings.max_queue_bytes
        self.single_sample_executor = ThreadPoolExecutor(1, thread_name_prefix="single")
        self._elapsed_seconds = 0.0

    @cached_property
    def batch_executor(self) -> ThreadPoolExecutor:
        # At least two threads, so that a short job need not wait for a long one. At most four,
        # because more would starve the event loop of the GIL.
        return ThreadPoolExecutor(min(max(2, get_core_count()), 4), thread_name_prefix="batch")

    async def run_inline(self, task: Callable[[], T]) -> T:
        """Run `task` on the event loop, in the first iteration that is within its time budget."""
        while self._elapsed_seconds > _ITERATION_BUDGET_SECONDS:
            await asyncio.sleep(0)
        if not self._elapsed_seconds:
            asyncio.get_running_loop().call_soon(setattr, self, "_elapsed_seconds", 0.0)
        start_time = perf_counter()
        try:
            return task()
        finally:
            self._elapsed_seconds += perf_counter() - start_time


class Reservation:
    """The queue slot and bytes that one request has reserved.

    Exiting the context releases them and cancels the request's job. `on_offload` is called before
    each task that runs on a thread.
    """

    def __init__(self, scheduler: Scheduler, on_offload: Callable[[], None] = lambda: None) -> None:
        self._scheduler, self._on_offload = scheduler, on_offload
        self._job: ScoringJob | None = None
        self._reserved_bytes = self._reserved_slots = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._scheduler.free_bytes += self._reserved_bytes
        self._scheduler.free_slots += self._reserved_slots
        if self._job:
            self._job.is_cancelled = True

    def reserve_bytes(self, byte_count: int) -> None:
        """Reserve `byte_count` bytes for a request body, or raise the overload error."""
        if byte_count > self._scheduler.free_bytes:
            raise create_overload_error()
        self._scheduler.free_bytes -= byte_count
        self._reserved_bytes += byte_count

    def reserve_response_bytes(self, byte_count: int) -> None:
        """Reserve `byte_count` bytes for a large response, or raise the overload error.

        The reservation may exceed the free bytes. Otherwise a response larger than
        `max_queue_bytes` could never be sent.
        """
        if byte_count > _MAX_UNRESERVED_RESPONSE_BYTES:
            if self._scheduler.free_bytes + self._reserved_bytes <= 0:
                raise create_overload_error()
            self._scheduler.free_bytes -= byte_count
            self._reserved_bytes += byte_count

    async def run_task(
        self, cost: float, task: Callable[[], T], *, is_single_sample: bool = False
    ) -> T:
        """Run `task` on the event loop or, if `cost` is high, on a thread.

        A batch on a thread needs a queue slot. A single sample does not, so it is never rejected.
        """
        scheduler = self._scheduler
        if cost <= MAX_INLINE_COST:
            return await scheduler.run_inline(task)
        if is_single_sample:
            return await self._run_on_thread(scheduler.single_sample_executor, task)
        if not self._reserved_slots:
            if not scheduler.free_slots:
                raise create_overload_error()
            scheduler.free_slots -= 1
            self._reserved_slots = 1
        return await self._run_on_thread(scheduler.batch_executor, task)

    async def run_job(self, job: ScoringJob, task: Callable[[], T]) -> T:
        """Run a `task` that consumes the blocks of `job`, scheduled by the job's cost."""
        self._job = job
        return await self.run_task(job.cost, task, is_single_sample=job.is_single_sample)

    async def _run_on_thread(self, executor: ThreadPoolExecutor, task: Callable[[], T]) -> T:
        self._on_offload()
        return await asyncio.get_running_loop().run_in_executor(executor, task)


def create_overload_error() -> RequestError:
    """Return the 503 error for a request that does not fit in the queue."""
    message = "the queue for large requests is full. Retry after the Retry-After delay."
    return RequestError(503, "overloaded", message, headers={"Retry-After": "1"})
