import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import knnserve
from knnserve import KnnserveError
from knnserve_app.cli.main import build_cli
from tests.support import REPOSITORY_ROOT, make_mixed_table, make_regression_table, run_cli
from tests.training.support import make_blobs_table, select_held_out_rows, train_quick_model


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_blobs_table([40, 40]).to_csv("table.csv", index=False)
    return tmp_path


def invoke_cli(*arguments):
    result = CliRunner().invoke(build_cli(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_training_module_trains_wine_model_and_prints_card(directory):
    command = [sys.executable, "-m", "training", "-o", directory / "model.joblib"]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    for expected_text in (
        "178 rows",
        "Selected K=15",
        "0.8754 to 1.0000",
        "0.4074",
        "Confusion matrix",
    ):
        assert expected_text in result.stdout
    assert f"Saved {directory}/model.joblib" in result.stderr
    assert invoke_cli("info", "model.joblib").split() == result.stdout.split()


def test_train_options_appear_in_train_and_info_cards(directory):
    make_mixed_table().to_csv("fruit.csv", index=False, sep=";", decimal=",")
    options = "--target kind --categorical grade --drop ripe --k 3 --k 5 --space weighted --json"
    output_options = "--range gappy=-1:2 --range-margin 3 --report report.html -o fruit.joblib"
    card = json.loads(invoke_cli("train", "fruit.csv", *options.split(), *output_options.split()))
    assert card == json.loads(invoke_cli("info", "fruit.joblib", "--json"))
    features = {feature["name"]: feature for feature in card["features"]}
    assert (features["grade"]["categories"], features["gappy"]["limits"]) == ([1, 2, 3], [-1, 2])
    assert [column["name"] for column in card["ignored_columns"]] == ["id", "ripe"]
    assert {candidate["k"] for candidate in card["candidates"]} == {3, 5}
    assert card["range_margin"] == 3
    assert "fruit" in (directory / "report.html").read_text("utf-8")


def test_train_name_replaces_table_name_and_survives_retraining():
    invoke_cli("train", "table.csv", "--target", "y", "--search", "quick", "--name", "churn.v2")
    assert knnserve.load("model.joblib").card["name"] == "churn.v2"
    assert json.loads(invoke_cli("retrain", "model.joblib", "--json"))["name"] == "churn.v2"


def test_help_shows_no_value_for_flags():
    help_text = invoke_cli("train", "--help")
    assert "--json" in help_text
    assert "bool" not in help_text


def test_train_escapes_markup_and_control_characters():
    frame = make_blobs_table([20] * 14).rename(columns={"x0": "[bold]x[/oops]", "x1": "a\x1b[2Jb"})
    frame.to_csv("table.csv", index=False)
    output = invoke_cli("train", "table.csv", "--target", "y", "--search", "quick")
    assert "[bold]x[/oops]" in output
    assert "\x1b" not in output
    assert "Most frequent misclassifications" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o table.csv", "same file as the input table"),
        ("-o link.csv", "same file as the input table"),
        ("--report ./table.csv", "same file as the input table"),
        ("--report model.joblib", "--report and -o are the same file"),
        ("-o nowhere/model.joblib", "directory exists"),
        ("-o .", "not a file"),
        ("--range x0=1", "NAME=LO:HI"),
        ("--name a/b", "non-empty name"),
        ("--name=", "non-empty name"),
    ],
)
def test_train_rejects_invalid_option_without_writing(directory, options, message):
    (directory / "link.csv").symlink_to("table.csv")
    original_files = {path: path.read_bytes() for path in directory.iterdir()}
    with pytest.raises(KnnserveError, match=message):
        invoke_cli("train", "table.csv", "--target", "y", *options.split())
    assert {path: path.read_bytes() for path in directory.iterdir()} == original_files


def test_train_rejects_target_without_table():
    with pytest.raises(KnnserveError, match="require the TABLE argument"):
        invoke_cli("train", "--target", "y")


@pytest.mark.parametrize(
    "frame", [make_blobs_table([90, 60]), make_regression_table().rename(columns={"price": "y"})]
)
def test_evaluate_on_test_rows_matches_card_scores(frame):
    trained = train_quick_model(frame)
    trained.save("model.joblib")
    select_held_out_rows(trained, frame).to_csv("later.csv", index=False)
    evaluation = json.loads(invoke_cli("evaluate", "model.joblib", "later.csv", "--json"))
    for key in trained.card["test"].keys() - {"intervals"}:
        assert evaluation[key] == trained.card["test"][key]
    assert evaluation["baseline"] == trained.card["baseline"]
    assert "95% interval" in invoke_cli("evaluate", "model.joblib", "later.csv")


def test_evaluate_counts_unlabelled_and_unreadable_rows():
    frame = make_blobs_table([60, 60], class_separation=12)
    train_quick_model(frame, k=5, range_margin=0.5).save("model.joblib")
    evaluation_table = make_blobs_table([10, 10], class_separation=12, seed=1).astype(object)
    evaluation_table.loc[0, "y"], evaluation_table.loc[1, "y"] = "", "new"
    evaluation_table.loc[2, "x1"], evaluation_table.loc[3, "x1"] = "about 2", 6.0
    evaluation_table.loc[4] = frame.loc[knnserve.load("model.joblib").state.row_numbers[0]]
    evaluation_table.to_csv("later.csv", index=False)
    evaluation = json.loads(invoke_cli("evaluate", "model.joblib", "later.csv", "--json"))
    assert evaluation["rows"] == {"total": 20, "scored": 18, "unlabelled": 1, "unreadable": 1}
    assert (evaluation["accuracy"], evaluation["refused"]) == (round(17 / 18, 4), round(2 / 19, 4))
    for expected_text in ('line 4, column "x1"', '"new" (1)', "as a reference row: 1."):
        assert expected_text in " ".join(evaluation["notes"])


def test_train_command_import_defers_sklearn_and_pandas():
    code = "import sys, knnserve_app.cli.train; print({'sklearn', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_info_escapes_label_outside_terminal_encoding(mixed_file):
    result = run_cli("info", mixed_file, env={"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0, result.stderr
    assert "\\u68a8" in result.stdout
