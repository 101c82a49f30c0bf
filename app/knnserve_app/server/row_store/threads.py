"""A thread pool for blocking calls that may never return."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonThreadPool:
    """Runs each call on an idle thread, or else on a new one. Use it only from the event loop.

    Unlike with `ThreadPoolExecutor`, a call that hangs delays neither later calls nor the exit.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]]] = SimpleQueue()
        self._idle_thread_count = 0

    async def run_function(self, function: Callable[[], T]) -> T:
        """Return the result of `function`. Cancelling the caller does not stop the call."""
        if self._idle_thread_count:
            self._idle_thread_count -= 1
        else:
            Thread(target=self._process_calls, name="row-store", daemon=True).start()
        future: asyncio.Future[T] = asyncio.Future()
        self._calls.put((function, future))
        return await future

    def _process_calls(self) -> None:
        while True:
            self._process_call(*self._calls.get())

    def _process_call(self, function: Callable[[], T], future: asyncio.Future[T]) -> None:
        outcome: tuple[Callable[[Any], None], object]
        try:
            outcome = future.set_result, function()
        except Exception as error:
            outcome = future.set_exception, error
        with suppress(RuntimeError):  # The event loop may have closed meanwhile.
            future.get_loop().call_soon_threadsafe(self._finish_call, future, *outcome)

    def _finish_call(
        self, future: asyncio.Future[Any], set_outcome: Callable[[Any], None], value: object
    ) -> None:
        self._idle_thread_count += 1
        if not future.cancelled():
            set_outcome(value)
