import pytest
from typer.testing import CliRunner

from knnserve_app.cli.main import build_cli


@pytest.mark.parametrize(
    "line",
    [
        "train t.csv --target a --target=b",
        "train t.csv -o a --output b",
        "train t.csv --header --no-header",
        "predict m t.csv --sheet a --sheet b",
        "serve m --port 1 --port 2",
    ],
)
def test_repeated_single_value_option_is_rejected(line):
    result = CliRunner().invoke(build_cli(), line.split())
    assert result.exit_code == 2
    assert "accepts one value, but was specified" in result.output


def test_repeated_list_option_and_switch_are_accepted():
    line = "train --drop a --drop b --json --json --help"
    assert CliRunner().invoke(build_cli(), line.split()).exit_code == 0
