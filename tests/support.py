"""Shared test helpers: server subprocesses, CLI invocation and synthetic tables."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import pandas as pd

REPOSITORY_ROOT = Path(__file__).parent.parent
KNNSERVE_EXECUTABLE = str(Path(sys.executable).with_name("knnserve"))

# Row 7 of the wine data, which is in the test split.
WINE_SAMPLE = {
    "alcohol": 14.06, "malic_acid": 2.15, "ash": 2.61, "alcalinity_of_ash": 17.6,
    "magnesium": 121.0, "total_phenols": 2.6, "flavanoids": 2.51, "nonflavanoid_phenols": 0.31,
    "proanthocyanins": 1.25, "color_intensity": 5.05, "hue": 1.06,
    "od280/od315_of_diluted_wines": 3.58, "proline": 1295.0,
}  # fmt: skip

MIXED_SAMPLE = {
    "model_config": 5.0, "酸度": 1.0, "schema": "north", "ripe": True, "grade": 2, "gappy": 0.5,
}  # fmt: skip


def make_mixed_table(row_count=300, seed=0):
    """Return numbers, text, booleans, codes and missing values, with unusual column names."""
    rng = np.random.default_rng(seed)
    class_indices = rng.integers(3, size=row_count)
    return pd.DataFrame(
        {
            "id": [f"s{row:04}" for row in range(row_count)],
            "model_config": (rng.normal(4, 1, row_count) + 2 * class_indices).round(2),
            "酸度": rng.normal(class_indices, 0.7).round(2),
            "schema": rng.choice(["north", "south", "east"], row_count),
            "ripe": rng.random(row_count) < 0.3 + 0.2 * class_indices,
            "grade": rng.integers(1, 4, row_count),
            "gappy": np.where(rng.random(row_count) < 0.1, np.nan, rng.random(row_count).round(3)),
            "kind": np.array(["fig", "plum", "梨"])[class_indices],
        }
    )


def make_regression_table(row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    area, age = (
        rng.uniform(30, 200, row_count).round(1),
        rng.uniform(0, 80, row_count).round(1),
    )
    price = 3 * area - age + rng.normal(0, 15, row_count)
    return pd.DataFrame({"area": area, "age": age, "price": price.round(2)})


def make_sales_table(row_count=400, seed=0):
    """Return house sales with four metadata columns: key, agent, sold and fee."""
    rng = np.random.default_rng(seed)
    sold = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(730 * 24, size=row_count), "h")
    return make_regression_table(row_count, seed).assign(
        district=rng.choice(["north", "south", "east", None], row_count),
        rooms=rng.integers(1, 6, row_count),
        key=[f"k{row}" for row in range(row_count)],
        agent=rng.choice(["Åsa", "=Bo", "Cy", None], row_count),
        sold=sold.strftime("%Y-%m-%d %H:%M"),
        fee=rng.integers(10, 20, row_count) * 100,
    )


def build_json_inputs(sample):
    """Return one Open Inference JSON tensor for each string or number in `sample`."""
    return [
        {
            "name": name,
            "shape": [1],
            "datatype": "BYTES" if isinstance(value, str) else "FP64",
            "data": [value],
        }
        for name, value in sample.items()
    ]


def build_environment(extra_variables=None):
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("KNNSERVE_")
    }
    return inherited | {name: str(value) for name, value in (extra_variables or {}).items()}


def run_cli(*arguments, env=None, **options):
    """Run the `knnserve` command and return the completed process."""
    command = [KNNSERVE_EXECUTABLE, *map(str, arguments)]
    return subprocess.run(
        command, env=build_environment(env), capture_output=True, text=True, timeout=300, **options
    )


def wait_until(condition, timeout_seconds=120):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition not met within {timeout_seconds} s"
        time.sleep(0.02)
    return result


@dataclass
class ServerProcess:
    process: subprocess.Popen
    log_path: Path
    url: str = ""
    client: httpx.Client = None

    @property
    def port(self):
        return httpx.URL(self.url).port

    @property
    def grpc_address(self):
        return re.search(r"Serving gRPC on (\S+)\n", self.log)[1]

    @property
    def log(self):
        """The standard output and standard error written so far."""
        return self.log_path.read_text()


@contextmanager
def start_server(model, *options, env=None, cwd=None):
    """Run `knnserve serve` on a free port of 127.0.0.1."""
    command = [KNNSERVE_EXECUTABLE, "serve", *map(str, [model, *options] if model else options)]
    environment = build_environment({"KNNSERVE_DRAIN_SECONDS": 0, **(env or {})})
    with tempfile.NamedTemporaryFile("a") as log:
        process = subprocess.Popen(
            [*command, "--port", "0"], env=environment, cwd=cwd, stdout=log, stderr=log
        )
        server = ServerProcess(process, Path(log.name))

        def find_address():
            assert process.poll() is None, server.log
            return re.search(r" at (http://\S+)\n", server.log)

        try:
            server.url = wait_until(find_address)[1]
            with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as server.client:
                server.client.get("/health/ready").raise_for_status()
                yield server
        finally:
            process.terminate()
            process.wait(60)
        assert "Traceback" not in server.log, server.log


def make_temporal_table(row_count=600, seed=0, trend=0.0, weekend_effect=0.0, day_count=400):
    """Return unsorted dated rows whose `amount` has a linear `trend` and a `weekend_effect`."""
    rng = np.random.default_rng(seed)
    day, size = rng.integers(day_count, size=row_count), rng.normal(size=row_count)
    dates = pd.Timestamp("2022-01-03") + pd.to_timedelta(day, "D")
    amount = (
        size
        + trend * day / day_count
        + weekend_effect * (day % 7 >= 5)
        + rng.normal(0, 0.3, row_count)
    )
    shop = rng.choice(["north", "south"], row_count)
    return pd.DataFrame({"size": size, "day": dates, "shop": shop, "amount": amount})
