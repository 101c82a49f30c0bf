"""`python -m benchmarks [NAME ...]` prints the tables of docs/performance.md."""

import os
import subprocess
import sys

from benchmarks.environments import REPOSITORY_ROOT, ensure_peer_python

DEFAULT_BENCHMARKS = [
    "serving",
    "catboost_serving",
    "multi_model",
    "protocols",
    "metrics_overhead",
    "drift_overhead",
    "search",
    "filtered_search",
    "explanations",
    "offline",
    "python_inputs",
    "batch_scoring",
    "drift_speed",
    "training",
    "updates",
    "live_rows",
    "row_store",
    "interfaces",
    "probe_latency",
    "audit",
    "contention",
]
#: Slow benchmarks for docs/quality.md, which run only when named on the command line.
OPTIONAL_BENCHMARKS = ["filtered_prediction", "neighbor_count", "temporal", "rejection_rates"]
#: The virtual environment of each benchmark that imports its baselines into the same process.
_ENVIRONMENT_BY_BENCHMARK = {"search": "search"} | dict.fromkeys(
    ["filtered_search", "explanations", "audit"], "evidence"
)


def main() -> None:
    """Run each benchmark named on the command line, or `DEFAULT_BENCHMARKS`, in a subprocess."""
    requested_names = sys.argv[1:] or DEFAULT_BENCHMARKS
    valid_names = DEFAULT_BENCHMARKS + OPTIONAL_BENCHMARKS
    if unknown_names := set(requested_names) - set(valid_names):
        sys.exit(
            f"expected benchmark names among {', '.join(valid_names)}, "
            f"found {', '.join(unknown_names)}"
        )
    # Variables that force an older BLAS kernel would slow down the baselines but not knnserve.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
        and not name.startswith("KNNSERVE_")
    }
    environment["ORT_DISABLE_TELEMETRY"] = "1"
    for name in requested_names:
        python = (
            ensure_peer_python(_ENVIRONMENT_BY_BENCHMARK[name])
            if name in _ENVIRONMENT_BY_BENCHMARK
            else sys.executable
        )
        print(f"\n## {name}\n", flush=True)
        subprocess.run(
            [python, "-m", f"benchmarks.{name}"], cwd=REPOSITORY_ROOT, env=environment, check=True
        )


main()
