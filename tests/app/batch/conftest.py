import sys

import pytest

from knnserve_app.cli import main as cli
from tests.support import make_mixed_table


@pytest.fixture
def predict(monkeypatch, capsysbinary):
    """Return a function that runs `knnserve predict` and returns (status, stdout, stderr)."""

    def run_predict(*arguments):
        monkeypatch.setattr(sys, "argv", ["knnserve", "predict", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        output, stderr = capsysbinary.readouterr()
        return exit_info.value.code, output.decode(), stderr.decode()

    return run_predict


@pytest.fixture
def batch():
    """Return valid rows for the mixed-type model."""
    return make_mixed_table().head(40)
