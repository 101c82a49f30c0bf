import io

import pandas as pd
import pytest

import knnserve
from tests.support import make_sales_table, run_cli


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_predict_filtered_neighbor_columns_match_python_api(sales_file, tmp_path, name):
    samples, output = make_sales_table(50, seed=1), tmp_path / name
    samples.to_csv(tmp_path / "new.csv", index=False)
    options = "--neighbors", 2, "--same", "agent", "--where", "sold>=2021-12-01"
    result = run_cli("predict", sales_file, tmp_path / "new.csv", "-o", output, *options)
    assert result.returncode == 0, result.stderr
    assert "match a reference row" not in result.stderr
    output_table = pd.read_csv(output) if name == "out.csv" else pd.read_parquet(output)
    model = knnserve.load(sales_file)
    expected = model.predict_table(samples, neighbors=2, same="agent", where="sold>=2021-12-01")
    assert output_table.columns.tolist() == expected.columns.tolist()
    for column in "neighbor_2_row", "neighbor_1_fee", "neighbor_1_distance", "filtered_prediction":
        pd.testing.assert_series_equal(
            output_table[column].astype(float), expected[column].astype(float)
        )
    assert ("'=Bo" if name == "out.csv" else "=Bo") in set(output_table["neighbor_1_agent"])


def test_predict_warns_when_input_matches_reference_rows(sales_file, tmp_path):
    make_sales_table().to_csv(tmp_path / "reference.csv", index=False)
    result = run_cli("predict", sales_file, tmp_path / "reference.csv", "--neighbors", 1)
    assert "400 of these rows match a reference row" in result.stderr
    assert pd.read_csv(io.StringIO(result.stdout))["neighbor_1_row"].tolist() == list(range(400))
