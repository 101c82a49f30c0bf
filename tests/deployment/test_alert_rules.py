"""The example Prometheus alert rules, and the metrics that they read, checked with promtool."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from sklearn.datasets import load_wine

from tests.support import REPOSITORY_ROOT

RULES_PATH = REPOSITORY_ROOT / "deploy" / "prometheus" / "alerts.yaml"


def run_promtool(*arguments, **options):
    if not shutil.which("promtool"):
        pytest.skip("needs promtool, of prometheus, on PATH")
    command = ["promtool", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def metrics_text(wine_server):
    samples = load_wine(as_frame=True).data.to_dict("records")
    wine_server.client.post("/predict", json=samples).raise_for_status()
    return wine_server.client.get("/metrics").text


def test_rules_pass_their_unit_tests():
    run_promtool("check", "rules", RULES_PATH)
    run_promtool("test", "rules", Path(__file__).with_name("alert_cases.yaml"))


def test_metrics_pass_the_linter(metrics_text):
    run_promtool("check", "metrics", input=metrics_text)


def test_rules_read_only_exported_metrics(metrics_text):
    used_names = set(re.findall(r"knnserve_\w+", RULES_PATH.read_text()))
    assert used_names
    assert used_names <= set(re.findall(r"^knnserve_\w+", metrics_text, re.MULTILINE))
