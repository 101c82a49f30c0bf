"""Table options and multiple input files in each command."""

import gzip
import json

from tests.support import run_cli
from tests.training.support import make_blobs_table


def test_read_options_from_training_apply_to_every_command(tmp_path):
    table = make_blobs_table([40, 40]).assign(lead=["ND", "4", "7.5", "9", "6"] * 16)
    table[:50].to_csv(tmp_path / "a.csv", index=False)
    lines = table[50:].to_json(orient="records", lines=True)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    target = table.columns[-2]
    train_arguments = (
        "train",
        "a.csv",
        "b.jsonl.gz",
        "--target",
        target,
        "--search",
        "quick",
        "--json",
    )
    assert '--below-limit "ND"' in run_cli(*train_arguments, cwd=tmp_path).stderr
    card = json.loads(run_cli(*train_arguments, "--below-limit", "ND", cwd=tmp_path).stdout)
    assert card["rows"]["total"] == 80

    csv_text = table[:6].to_csv() + "Total" + "," * table.shape[1]
    predict_result = run_cli("predict", "model.joblib", "-", input=csv_text, cwd=tmp_path)
    for expected_text in ('"ND" was read as 2,', "Scored 6 of 7 rows", "not a sample: total"):
        assert expected_text in predict_result.stderr
    unfiltered = run_cli("predict", "model.joblib", "-", "--as-is", input=csv_text, cwd=tmp_path)
    assert "of 7 rows" in unfiltered.stderr
    assert "not a sample" not in unfiltered.stderr

    result = run_cli(
        "evaluate",
        "model.joblib",
        "-",
        "b.jsonl.gz",
        "--json",
        input=table[:6].to_csv(index=False),
        cwd=tmp_path,
    )
    assert json.loads(result.stdout)["rows"]["scored"] == 36
