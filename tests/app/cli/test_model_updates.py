"""The `add` and `remove` commands, and the quality gate's options."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import knnserve
from tests.support import run_cli, start_server, wait_until
from tests.training.support import make_fruit_table

TRAIN_OPTIONS = "--target", "kind", "--search", "quick", "--drop", "note", "--drop", "farm"


@pytest.fixture
def directory(tmp_path):
    frame = make_fruit_table().drop(columns=["note", "farm"])
    knnserve.train(frame, "kind", id="tag", search="quick").save(tmp_path / "model.joblib")
    make_fruit_table(40, first_id=300).assign(soil="peat").to_csv(
        tmp_path / "later.csv", index=False
    )
    return tmp_path


def test_watching_server_reloads_after_add_and_remove(directory):
    sample = {"mass": 50.0, "sugar": 9.0, "soil": "peat", "kind": "ignored"}
    options = "--watch", "--tolerate", "categories"
    with start_server(directory / "model.joblib", *options) as server:

        def get_unknown_features():
            return server.client.post("/predict", json=sample).json()["unknown"]

        assert get_unknown_features() == ["soil"]
        metric_line = 'knnserve_unknown_categories_total{feature="soil",model="table"} 1'
        assert metric_line in server.client.get("/metrics").text
        added = run_cli("add", "model.joblib", "later.csv", cwd=directory)
        assert added.stdout.index("Scores on 40 rows") < added.stdout.index("Added 40 rows")
        wait_until(lambda: not get_unknown_features())
        ids = make_fruit_table(40, first_id=300)["tag"]
        removed = run_cli("remove", "model.joblib", "--json", "--id", *ids, cwd=directory)
        assert json.loads(removed.stdout)["rows"] == list(range(300, 340))
        wait_until(get_unknown_features)


def test_concurrent_add_and_remove_both_apply(directory):
    commands = [("add", "model.joblib", "later.csv"), ("remove", "model.joblib", "--row", 1, 2)]
    with ThreadPoolExecutor() as executor:
        result = list(executor.map(lambda command: run_cli(*command, cwd=directory), commands))
    assert [process.returncode for process in result] == [0, 0]
    assert knnserve.load(directory / "model.joblib").card["rows"]["reference"] == 338


@pytest.mark.parametrize(
    "command",
    [
        (
            "train",
            "later.csv",
            *TRAIN_OPTIONS,
            "--report",
            "page.html",
            "--must-beat",
            "model.joblib",
        ),
        ("add", "model.joblib", "later.csv", "-o", "new.joblib", "--require", "accuracy>1"),
        ("evaluate", "model.joblib", "all.csv", "--require", "accuracy>1"),
        ("train", "shuffled.csv", *TRAIN_OPTIONS),
    ],
)
def test_failed_gate_prints_scores_and_writes_nothing(directory, command):
    frame = make_fruit_table(first_id=900)
    frame.to_csv(directory / "all.csv", index=False)
    frame.assign(kind=frame["kind"][::-1].to_numpy()).to_csv(
        directory / "shuffled.csv", index=False
    )
    original_files = {path: path.read_bytes() for path in directory.iterdir()}
    result = run_cli(*command, cwd=directory)
    assert (result.returncode, "gate failed: " in result.stderr) == (4, True), result.stderr
    assert "Scores on" in result.stdout
    assert {path: path.read_bytes() for path in directory.iterdir()} == original_files
    if "shuffled.csv" in command:
        assert run_cli(*command, "--force", cwd=directory).returncode == 0
        assert knnserve.load(directory / "model.joblib").card["name"] == "shuffled"
