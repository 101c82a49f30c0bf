"""End-to-end tests that execute the tutorials' commands and check their output."""

import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from string import Template
from types import SimpleNamespace

import pandas as pd

from knnserve import load
from tests.docs.code_blocks import extract_code_blocks
from tests.support import run_cli, start_server, wait_until


def send_curl_request(client, arguments, directory):
    (url,) = [argument for argument in arguments if argument.startswith("http")]
    options = dict(pairwise(arguments))
    body = options["-d"]
    response = client.post(
        url.removeprefix("http://127.0.0.1:8000"),
        content=(directory / body[1:]).read_bytes() if body.startswith("@") else body,
        headers=[options["-H"].split(": ")] if "-H" in options else [],
    )
    return response.raise_for_status().json()


@contextmanager
def run_tutorial(page, directory, blocks=None):
    """Run the script of `page`, then its shell `blocks`. Yield the results while serving."""
    (script,) = extract_code_blocks(page, "python")
    commands = "\n".join(blocks or extract_code_blocks(page, "sh")).replace("\\\n", "")
    subprocess.run([sys.executable, "-c", script], cwd=directory, check=True)
    results, environment = SimpleNamespace(client=None, responses=[], outputs={}), {}

    def is_saved_model_served():
        version = load(next(directory.glob("*.joblib"))).card["version"]
        return results.client.get("/model").json()["version"] == version

    with ExitStack() as stack:
        for line in commands.splitlines():
            match shlex.split(Template(line).substitute(environment)):
                case ["export", assignment]:
                    environment.update([assignment.split("=")])
                case ["knnserve", "serve", *arguments]:
                    server = start_server(*arguments, env=environment, cwd=directory)
                    results.client = stack.enter_context(server).client
                case ["curl", *arguments]:
                    wait_until(is_saved_model_served)
                    response = send_curl_request(results.client, arguments, directory)
                    results.responses.append(response)
                case [program, *arguments]:
                    result = run_cli(*arguments, cwd=directory)
                    assert (program, result.returncode) == ("knnserve", 0), result.stderr
                    results.outputs[arguments[0]] = result.stdout
        yield results


def test_ticket_routing_commands_give_documented_results(tmp_path):
    with run_tutorial("docs/ticket-routing.md", tmp_path) as results:
        known, unknown, written, corrected, retrained = results.responses

    assert (known["prediction"], known["abstain"]) == ("billing", False)
    assert (unknown["outlier"], unknown["abstain"]) == (True, True)
    assert written["ids"] == ["T1900"]
    assert (corrected["prediction"], corrected["abstain"]) == ("mobile", True)
    assert "Drift detected in 1 of 1" in results.outputs["drift"]
    assert "Estimated scores (unreliable)" in results.outputs["drift"]
    assert (retrained["prediction"], retrained["abstain"]) == ("mobile", False)
    assert "T1900" in load(tmp_path / "model.joblib").export_rows()["id"].tolist()


def test_readme_correction_changes_next_prediction(tmp_path):
    blocks = [block for block in extract_code_blocks("README.md", "sh") if "WRITE_KEY" in block]
    with run_tutorial("docs/ticket-routing.md", tmp_path, blocks) as results:
        assert results.responses[-1]["prediction"] == "mobile"


def test_house_price_commands_give_documented_results(tmp_path):
    with run_tutorial("docs/guide.md", tmp_path) as results:
        wait_until(lambda: results.client.get("/model").json()["rows"]["reference"] == 2930 - 1)

    _, neighbors_response, explanation = results.responses
    neighbor_records = [
        (neighbor["features"]["Neighborhood"], neighbor["columns"])
        for neighbor in neighbors_response["neighbors"]
    ]
    assert [(neighborhood, columns["sold"][:4]) for neighborhood, columns in neighbor_records] == [
        ("NAmes", "2009")
    ] * 3
    assert len(explanation["contributions"]) >= 9
    assert len((tmp_path / "log.jsonl").read_text().splitlines()) == 3
    assert pd.read_csv(tmp_path / "valued.csv")["prediction"].notna().all()
