"""Tests that execute the README's commands and the documentation's Python examples."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.docs.code_blocks import extract_code_blocks
from tests.support import make_mixed_table, run_cli, start_server


def test_readme_request_returns_documented_response(wine_server):
    blocks = extract_code_blocks("README.md", "sh")
    command = next(block for block in blocks if block.startswith("curl"))
    _, url, _, body = shlex.split(command)
    headers = {"content-type": "application/x-www-form-urlencoded"}
    path = url.removeprefix("http://127.0.0.1:8000")
    response = wine_server.client.post(path, content=body, headers=headers)
    assert [response.text] == extract_code_blocks("README.md", "json")


def test_readme_commands_succeed(tmp_path):
    for seed, name in enumerate(["data.csv", "new.csv", "later.csv"]):
        table = make_mixed_table(100, seed).rename(columns={"kind": "species"})
        table.assign(id=name[0] + table["id"]).to_csv(tmp_path / name, index=False)
    (block,) = [
        block for block in extract_code_blocks("README.md", "sh") if block.startswith("knnserve")
    ]
    *commands, (_, model) = (shlex.split(line, comments=True)[1:] for line in block.splitlines())
    for arguments in commands:
        result = run_cli(*arguments, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    assert {"report.html", "scored.csv"} < {path.name for path in tmp_path.iterdir()}
    with start_server(model, cwd=tmp_path) as server:
        assert server.client.get("/model").json()["target"] == "species"


@pytest.mark.parametrize("page", ["docs/python.md", "docs/protocols.md"])
def test_python_examples_succeed(page, wine_server, tmp_path):
    script = "\n".join(extract_code_blocks(page, "python")).replace("8000", str(wine_server.port))
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert re.findall(r"\d", output) == ["0"] * 5
