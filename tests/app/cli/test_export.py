import csv
import io
import stat

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.provenance import get_origin
from knnserve.row_store import RowWrite, open_row_store
from tests.support import REPOSITORY_ROOT, make_sales_table, run_cli
from tests.text_support import make_ticket_table

FORMULAS = ["=1+1", "@SUM(A1)", "'=quoted", "-x", 'a,"b"', "'90s"]
OPTIONS = {"id": "key", "drop": ["agent", "fee"], "show": ["agent", "fee"], "keep": ["sold"]}


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    rng = np.random.default_rng(0)
    table = make_sales_table(120).rename(columns={"rooms": "=rooms"})
    table = table.assign(
        key=[f"{index:04}" for index in range(120)],
        area=rng.random(120) * 1e-5,
        code=rng.choice(FORMULAS, 120),
        is_new=rng.random(120) < 0.5,
        sold=pd.to_datetime(table["sold"]).dt.tz_localize("Asia/Kolkata"),
    )
    path = tmp_path_factory.mktemp("export") / "sales.joblib"
    knnserve.train(table, "price", search="quick", **OPTIONS).save(path)
    return path


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_train_and_add_read_the_same_values_back(model_path, tmp_path, suffix, default_umask):
    table_path, output = tmp_path / f"rows{suffix}", tmp_path / "new.joblib"
    assert run_cli("export", model_path, "-o", table_path).returncode == 0
    assert stat.S_IMODE(table_path.stat().st_mode) == 0o600
    model = knnserve.load(model_path)

    flags = ["--id", "key", "--drop", "agent,fee", "--show", "agent,fee", "--keep", "sold"]
    run_cli("train", table_path, "--target", "price", "--search", "quick", *flags, "-o", output)
    pd.testing.assert_frame_equal(knnserve.load(output).export_rows(), model.export_rows())

    result = run_cli("add", model_path, table_path, "--replace", "-o", output)
    assert "Added or replaced 0 rows" in result.stdout
    assert knnserve.load(output).card["version"] == model.card["version"]


def test_standard_output_has_no_spreadsheet_formula(model_path):
    header, *rows = csv.reader(io.StringIO(run_cli("export", model_path).stdout))
    assert "'=rooms" in header
    codes = {row[header.index("code")] for row in rows}
    assert codes == {"'=1+1", "'@SUM(A1)", "''=quoted", "'-x", 'a,"b"', "'90s"}


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_texts_and_vectors_are_read_back_unchanged(tmp_path, suffix):
    table = make_ticket_table(60).assign(image=list(np.random.default_rng(0).random((60, 4))))
    table.loc[:4, "message"] = ["=cmd()", 'two\n"lines"', "NA", None, "  -padded "]
    table.loc[5, "image"] = None
    trained = knnserve.train(table, "team", text="message", vector="image", search="quick")
    path, table_path = tmp_path / "model.joblib", tmp_path / f"rows{suffix}"
    trained.save(path)
    run_cli("export", path, "-o", table_path)
    result = run_cli("add", path, table_path, "--replace")
    assert "with the same values: 60." in result.stdout, result


def test_row_numbers_become_the_ids_of_a_model_trained_on_the_export(wine_file):
    rows = knnserve.load(wine_file).export_rows()
    trained = knnserve.train(rows, "target", search="quick")
    assert len(trained.card["features"]) == 13
    assert trained.model.export_rows()["knnserve_id"].tolist() == rows["knnserve_id"].tolist()


@pytest.mark.parametrize("format_name", ["format1", "format2"])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_released_formats_export_their_rows(format_name, task):
    model = knnserve.load(REPOSITORY_ROOT / "tests/persistence" / format_name / f"{task}.joblib")
    distances, _ = model.kneighbors(model.export_rows(), 1)
    assert len(distances) == model.card["rows"]["reference"]
    assert distances.max() < 1e-6


def test_unknown_extension_is_rejected(model_path, tmp_path):
    result = run_cli("export", model_path, "-o", tmp_path / "rows.xlsx")
    assert "expected the file extension .csv or .parquet" in result.stderr
    assert not list(tmp_path.iterdir())


def test_row_store_is_read_from_the_environment(model_path, tmp_path):
    card = knnserve.load(model_path).card
    with open_row_store(tmp_path / "rows.db", create=True) as store:
        store.register_model(card["name"], get_origin(card))
        store.write_changes(card["name"], [RowWrite("0007", None)])
    result = run_cli("export", model_path, env={"KNNSERVE_ROW_STORE": str(tmp_path / "rows.db")})
    assert len(pd.read_csv(io.StringIO(result.stdout))) == 119
