"""The state that the tasks of a soak test share, and their concurrent execution."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event

API_KEY = "soak"
AUTH_HEADERS = {"Authorization": f"Bearer {API_KEY}"}


class SoakRun:
    """One run of a soak test against `server`."""

    def __init__(self, server):
        self.server = server
        self.stop_event = Event()
        #: The number of workers killed so far. Each kill may drop one request per client.
        self.kill_count = 0


def run_tasks(run, tasks):
    """Call each of `tasks` with `run` on a separate thread, and return the sum of their counts.

    A task runs until `run.stop_event` is set, and returns a `Counter` of events. The first task to
    finish or fail stops all the others.
    """
    with ThreadPoolExecutor(len(tasks)) as executor:
        futures = [executor.submit(task, run) for task in tasks]
        for future in futures:
            future.add_done_callback(lambda _: run.stop_event.set())
        try:
            return sum((future.result() for future in futures), Counter())
        finally:
            run.stop_event.set()
