"""The row store's soak test (`make soak-rows`): no acknowledged write is lost in a crash.

Clients write to two replicas that share a store. Meanwhile the test sends SIGKILL to a worker or to
all of a replica's processes, or crashes PostgreSQL. It fails if a replica finally lacks an
acknowledged upsert or deletion, has only a part of a batch, or has a row twice.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count, cycle, islice
from pathlib import Path
from threading import Event

import httpx
import psutil

import knnserve
from tests.postgres_support import start_postgres
from tests.rows_support import WRITE_HEADERS, parse_response, start_row_server
from tests.soak.processes import wait_for_workers
from tests.support import make_regression_table, wait_until

WRITER_COUNT = 4
BATCH_SIZE = 3
SAMPLE = {"area": 100.0, "age": 10.0}


class Replica:
    """A server that can be killed and restarted, which changes its `url`."""

    def __init__(self, model_path, store_url, worker_count):
        self._arguments = model_path, store_url, "--expose-rows", "--workers", worker_count
        # A killed server cannot delete its temporary directory.
        self._variables = {"TMPDIR": model_path.parent}
        self._stack = ExitStack()
        self.start()

    def start(self):
        server = start_row_server(*self._arguments, env=self._variables)
        self.server = self._stack.enter_context(server)

    def close(self):
        self._stack.close()

    def kill_worker(self):
        supervisor = psutil.Process(self.server.process.pid)
        worker = wait_for_workers(supervisor)[0]
        worker.kill()
        wait_until(lambda: worker not in wait_for_workers(supervisor))

    def kill_and_restart(self):
        parent = psutil.Process(self.server.process.pid)
        for process in parent, *parent.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.close()
        self.start()


class Writer:
    """A client that writes batches of rows with its own IDs, and records their possible states."""

    def __init__(self, seed):
        self._seed, self._rng = seed, random.Random(seed)
        #: For each row ID, its last acknowledged price and those sent since. None is a deletion.
        self.possible_prices = {}
        self.counts = Counter()

    def write_rows(self, replicas, stop_event):
        with httpx.Client(headers=WRITE_HEADERS, timeout=60, trust_env=False) as client:
            for sequence_number in count(1):
                if stop_event.wait(0.02):
                    return
                self._send_write(client, self._rng.choice(replicas).server.url, sequence_number)

    def _send_write(self, client, url, sequence_number):
        # After a failure, a late commit could overwrite a later write, so the IDs are not reused.
        key = self._rng.randrange(1, sequence_number + 1)
        row_id = f"w{self._seed}-{key}-0"
        prices = self.possible_prices.get(row_id, [None])
        if len(prices) > 1:
            return
        if prices != [None] and self._rng.random() < 0.4:
            row_ids, price = [row_id], None
            request = client.build_request("DELETE", f"{url}/rows/{row_id}")
        else:
            row_ids = [f"w{self._seed}-{key}-{index}" for index in range(BATCH_SIZE)]
            price = float(sequence_number)
            rows = [SAMPLE | {"key": row_id, "price": price} for row_id in row_ids]
            request = client.build_request("POST", f"{url}/rows?force=true", json=rows)
        try:
            status = client.send(request).status_code
        except httpx.TransportError:
            status = "no response"
        assert status in (200, 503, "no response"), f"{request} returned status {status}"
        self.counts[f"writes with status {status}"] += 1
        for row_id in row_ids:
            earlier = [] if status == 200 else self.possible_prices.get(row_id, [None])
            self.possible_prices[row_id] = [*earlier, price]

    def check_prices(self, prices):
        for row_id, possible_prices in self.possible_prices.items():
            price = prices.get(row_id)
            assert price in possible_prices, f"{row_id}: expected {possible_prices}, found {price}"
            # Only a batch's first row is ever deleted.
            last_price = prices.get(f"{row_id.rpartition('-')[0]}-{BATCH_SIZE - 1}")
            assert price in (last_price, None), f"{row_id}: its batch was applied in part"


def read_served_prices(replica, trained_row_count):
    """Return the price of every reference row that `replica` serves, by ID."""
    client = replica.server.client
    row_count = trained_row_count + parse_response(client.get("/rows"))["stored_rows"]
    neighbors = parse_response(client.post(f"/neighbors?k={row_count}", json=SAMPLE))["neighbors"]
    prices = {neighbor["id"]: neighbor["value"] for neighbor in neighbors}
    assert len(prices) == row_count, f"expected {row_count} distinct IDs, found {len(prices)}"
    return prices


def inject_failures(replicas, postgres, failure_count, rng):
    """Cause `failure_count` failures, each after both replicas have accepted a write again."""
    failures = {
        "workers killed": replicas[0].kill_worker,
        "servers with workers killed": replicas[0].kill_and_restart,
        "single-process servers killed": replicas[1].kill_and_restart,
    }
    names = list(islice(cycle(failures), failure_count))
    if postgres:
        names[::2] = ["PostgreSQL crashes"] * len(names[::2])
        failures["PostgreSQL crashes"] = lambda: (postgres.stop(), postgres.start())
    rng.shuffle(names)
    for name in names:
        time.sleep(rng.uniform(0.2, 0.6))
        failures[name]()
        for replica in replicas:
            wait_until(lambda replica=replica: is_writable(replica))
    return Counter(names)


def is_writable(replica):
    with suppress(httpx.TransportError):
        row = SAMPLE | {"key": "probe", "price": 1}
        return replica.server.client.post("/rows", json=row).status_code == 200
    return False


def main(database, failure_count, seed):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        table = make_regression_table().rename(index="t{}".format).reset_index(names="key")
        trained = knnserve.train(table, "price", id="key", search="quick")
        trained.save(model_path := directory / "model.joblib")
        postgres = stack.enter_context(start_postgres()) if database == "postgres" else None
        store_url = postgres.create_database() if postgres else directory / "rows.db"
        replicas = []
        for worker_count in 2, 1:
            replicas.append(Replica(model_path, store_url, worker_count))
            stack.callback(replicas[-1].close)

        writers = [Writer(seed * WRITER_COUNT + index) for index in range(WRITER_COUNT)]
        stop_event = Event()
        with ThreadPoolExecutor(WRITER_COUNT) as executor:
            futures = [
                executor.submit(writer.write_rows, replicas, stop_event) for writer in writers
            ]
            try:
                counts = inject_failures(replicas, postgres, failure_count, random.Random(seed))
            finally:
                stop_event.set()
        for future, writer in zip(futures, writers, strict=True):
            future.result()
            counts += writer.counts
        first, second = (
            read_served_prices(replica, trained.model.row_count) for replica in replicas
        )
    assert first == second, "the replicas serve different rows"
    for writer in writers:
        writer.check_prices(first)
    for name, value in sorted(counts.items()):
        print(f"{value:>8,} {name}")
    print(f"No acknowledged write was lost in {failure_count} failures.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=["postgres", "sqlite"], default="postgres")
    parser.add_argument("--failure-count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
