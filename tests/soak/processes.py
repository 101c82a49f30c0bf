"""Worker replacement and memory growth checks for the soak test."""

import time
from collections import Counter
from contextlib import suppress
from statistics import median

import psutil

from tests.support import wait_until

WORKER_KILL_COUNT = 3
MAX_REPLACEMENT_SECONDS = 10
MAX_MEMORY_GROWTH = 0.05


def kill_workers_and_sample_memory(run, duration_seconds, rss_history):
    """Kill a worker at regular intervals, and record memory usage twice per second.

    `rss_history` maps a process name to a list, to which its resident set sizes are appended.
    One of the two workers is never killed, so that a memory leak accumulates in it.
    """
    supervisor = psutil.Process(run.server.process.pid)
    monitored_worker = wait_for_workers(supervisor)[0]
    start_time = time.monotonic()
    while True:
        elapsed_fraction = (time.monotonic() - start_time) / duration_seconds
        if elapsed_fraction >= 1 or run.stop_event.wait(0.5):
            break
        for name, process in ("worker", monitored_worker), ("supervisor", supervisor):
            rss_history[name].append(process.memory_info().rss)
        if int(elapsed_fraction * (WORKER_KILL_COUNT + 1)) > run.kill_count:
            (other_worker,) = (
                worker for worker in wait_for_workers(supervisor) if worker != monitored_worker
            )
            # The count is incremented first, because clients read it when a request fails.
            run.kill_count += 1
            _check_worker_replacement(supervisor, other_worker)
    return Counter({"workers killed and replaced": run.kill_count})


def check_memory(rss_history):
    """Compare memory usage in the last quarter with the second; the first is warm-up."""
    for name, rss_samples in rss_history.items():
        quarter_length = len(rss_samples) // 4
        quarter_medians = [
            median(rss_samples[index * quarter_length : (index + 1) * quarter_length]) / 2**20
            for index in range(4)
        ]
        print(f"{name} MiB, median of each quarter:", *(f"{rss:.1f}" for rss in quarter_medians))
        assert quarter_medians[3] <= quarter_medians[1] * (1 + MAX_MEMORY_GROWTH), (
            f"the {name}'s memory grew by more than {MAX_MEMORY_GROWTH:.0%}"
        )


def wait_for_workers(supervisor):
    """Wait until `supervisor` has exactly two worker processes, and return them."""

    def find_workers():
        with suppress(psutil.NoSuchProcess):
            workers = [
                child
                for child in supervisor.children()
                if "--multiprocessing-fork" in child.cmdline()
            ]
            return workers if len(workers) == 2 else None

    return wait_until(find_workers, 60)


def _check_worker_replacement(supervisor, worker):
    """Kill `worker`, and check that it is replaced within `MAX_REPLACEMENT_SECONDS`."""
    worker.kill()
    kill_time = time.monotonic()
    wait_until(lambda: worker not in wait_for_workers(supervisor), 60)
    elapsed_seconds = time.monotonic() - kill_time
    assert elapsed_seconds < MAX_REPLACEMENT_SECONDS, (
        f"expected a new worker within {MAX_REPLACEMENT_SECONDS} s, found {elapsed_seconds:.0f} s"
    )
