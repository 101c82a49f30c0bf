"""The soak test (`make soak`): minutes of valid and invalid requests to a server on loopback.

Meanwhile, model files are replaced and workers are killed. The test fails if:

- a response differs from the Python API's prediction for the model in its X-Model-Version header;
- a request is dropped, unless it was in flight when a worker was killed;
- a killed worker is not replaced in time;
- the server does not disconnect a misbehaving client;
- the memory of a process keeps growing.
"""

import argparse
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

from tests.soak.clients import run_grpc_client, run_http_client, run_misbehaving_clients
from tests.soak.models import SoakModels
from tests.soak.processes import WORKER_KILL_COUNT, check_memory, kill_workers_and_sample_memory
from tests.soak.reloads import replace_model_files
from tests.soak.runner import API_KEY, SoakRun, run_tasks
from tests.support import start_server

#: With training and startup, this keeps the whole run under five minutes.
MAX_DURATION_SECONDS = 270
HTTP_CLIENT_COUNT = 4
GRPC_CLIENT_COUNT = 2


def main(duration_seconds):
    rss_history = defaultdict(list)
    with tempfile.TemporaryDirectory() as model_directory:
        models = SoakModels(Path(model_directory))
        tasks = [
            *(
                partial(run_http_client, models=models, seed=seed)
                for seed in range(HTTP_CLIENT_COUNT)
            ),
            *(
                partial(run_grpc_client, models=models, seed=seed)
                for seed in range(GRPC_CLIENT_COUNT)
            ),
            partial(replace_model_files, models=models),
            run_misbehaving_clients,
            partial(
                kill_workers_and_sample_memory,
                duration_seconds=duration_seconds,
                rss_history=rss_history,
            ),
        ]
        options = "--watch", "--workers", 2, "--stall-seconds", 2, "--grpc-port", 0
        with start_server(model_directory, *options, env={"KNNSERVE_API_KEY": API_KEY}) as server:
            counts = run_tasks(SoakRun(server), tasks)
    for name, count in sorted(counts.items()):
        print(f"{count:>12,} {name}")
    assert counts["samples checked"] and counts["samples checked over gRPC"]
    assert counts["workers killed and replaced"] == WORKER_KILL_COUNT
    check_memory(rss_history)
    print(f"No incorrect response in {duration_seconds} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=int, nargs="?", default=MAX_DURATION_SECONDS)
    arguments = parser.parse_args()
    if not 30 <= arguments.seconds <= MAX_DURATION_SECONDS:
        parser.error(
            f"expected seconds from 30 to {MAX_DURATION_SECONDS}, found {arguments.seconds}"
        )
    main(arguments.seconds)
