import csv

import pytest

from tests.support import run_cli

HEADER = "Nr;Größe;Notiz;Art"


@pytest.fixture
def table(tmp_path):
    """Return a German-locale CSV file in which row 4 is mislabelled and row 9 is unlabelled."""
    labels = ["=klein" if row < 12 else "groß" for row in range(24)]
    labels[4], labels[9] = "groß", ""
    lines = [
        f"{row:03};{row + 50 * (row > 11)},5;@n {row}, so;{label}"
        for row, label in enumerate(labels)
    ]
    (tmp_path / "t.csv").write_text("\n".join([HEADER, *lines]), encoding="utf-8-sig")
    return tmp_path / "t.csv"


def test_audit_writes_whole_table_with_formulas_escaped(table):
    result = run_cli("audit", table, "--target", "Art", "--id", "Nr", "--drop", "Notiz")
    assert result.returncode == 0, result.stderr
    names, *rows = csv.reader(result.stdout.splitlines())
    assert names == [*HEADER.split(";"), "row", "suggested", "doubt", "suspect", "disagrees_with"]
    assert rows[0][:6] == ["004", "4.5", "'@n 4, so", "groß", "4", "'=klein"]
    assert [row[7] for row in rows] == ["true"] + ["false"] * 23
    assert rows[-1] == ["009", "9.5", "'@n 9, so", "", "9", "", "", "false", ""]
    assert sorted(int(row[4]) for row in rows) == [*range(24)]
    assert "in 23 rows. Suspected errors, listed first: 1." in result.stderr


@pytest.mark.parametrize(
    ("name", "message"), [("t.csv", "same file as the input table"), ("a.xlsx", "extension .csv")]
)
def test_audit_rejects_input_path_and_unsupported_extension(table, name, message):
    original_bytes = table.read_bytes()
    result = run_cli("audit", table, "--target", "Art", "-o", table.with_name(name))
    assert (result.returncode, message in result.stderr) == (1, True)
    assert table.read_bytes() == original_bytes
    assert [*table.parent.iterdir()] == [table]


def test_audit_rejects_output_inside_input_directory(table):
    original_bytes = table.read_bytes()
    result = run_cli("audit", table.parent, "--target", "Art", "-o", table)
    assert (result.returncode, "file is in the input" in result.stderr) == (1, True)
    assert table.read_bytes() == original_bytes
