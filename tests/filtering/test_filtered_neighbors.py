"""Filtered neighbours and their vote in the Python API, compared with pandas filters."""

import re

import numpy as np
import pandas as pd
import pytest

import knnserve
from tests.support import make_mixed_table, make_sales_table

SALES = make_sales_table()
SALE_DATES = pd.to_datetime(SALES["sold"])
SAMPLES = make_sales_table(30, seed=1)


@pytest.fixture(scope="module")
def model(sales_file):
    return knnserve.load(sales_file)


def assert_nearest_allowed_rows(model, result, allowed_mask):
    """Assert that `result` is the unfiltered ranking restricted to `allowed_mask`.

    `allowed_mask` has shape (samples, training rows).
    """
    unfiltered_neighbors = model.kneighbors(SAMPLES, len(SALES))
    for distances, rows, all_distances, all_rows, row_mask in zip(
        *result, *unfiltered_neighbors, allowed_mask, strict=True
    ):
        is_allowed, neighbor_count = row_mask[all_rows], len(rows)
        assert rows.tolist() == [*all_rows[is_allowed], *[-1] * neighbor_count][:neighbor_count]
        assert (
            distances.tolist()
            == [*all_distances[is_allowed], *[np.inf] * neighbor_count][:neighbor_count]
        )


@pytest.mark.parametrize(
    ("where", "allowed_mask"),
    [
        ("district=NORTH", SALES["district"] == "north"),
        ("district!=north", SALES["district"] != "north"),
        ("district=", SALES["district"].isna()),
        (["area >= 100", "area<1.2e2", "rooms>2"], SALES.eval("100 <= area < 120 and rooms > 2")),
        ("price<=300", SALES["price"] <= 300),
        ("fee=1500", SALES["fee"] == 1500),
        ("agent==åsa", SALES["agent"] == "Åsa"),
        ("agent= =Bo", SALES["agent"] == "=Bo"),
        ("agent=Nobody", SALES["agent"] == "Nobody"),
        ("key=k17", SALES["key"] == "k17"),
        ("sold>=2021-03-01", SALE_DATES >= "2021-03-01"),
        (f"sold={SALE_DATES[5]:%d %b %Y}", SALE_DATES.dt.date == SALE_DATES[5].date()),
        (f"sold<={SALE_DATES[5]:%Y-%m-%d}", SALE_DATES.dt.date <= SALE_DATES[5].date()),
        (f"sold>{SALE_DATES[5]:%Y-%m-%d}", SALE_DATES.dt.date > SALE_DATES[5].date()),
        (f"sold<{SALE_DATES[5]:%Y-%m-%dT%H:%M}", SALE_DATES[5] > SALE_DATES),
        ("sold=2020-02", (SALE_DATES >= "2020-02-01") & (SALE_DATES < "2020-03-01")),
        ("sold<=2020Q2", SALE_DATES < "2020-07-01"),
    ],
)
def test_where_returns_nearest_matching_rows(model, where, allowed_mask):
    result = model.kneighbors(SAMPLES, 200, where=where)
    assert_nearest_allowed_rows(model, result, np.tile(allowed_mask, (len(SAMPLES), 1)))


@pytest.mark.parametrize("same", [["district"], ["agent"], ["fee", "rooms"], ["agent", "district"]])
@pytest.mark.parametrize(
    "convert_frame", [lambda frame: frame, lambda frame: frame.to_dict("records")]
)
def test_same_returns_nearest_rows_with_equal_values(model, same, convert_frame):
    sample_keys, reference_keys = (frame[same].fillna("").to_numpy() for frame in (SAMPLES, SALES))
    allowed_mask = (sample_keys[:, None] == reference_keys).all(axis=2) & (
        SALES["age"] < 60
    ).to_numpy()
    assert_nearest_allowed_rows(
        model, model.kneighbors(convert_frame(SAMPLES), 9, same=same, where="age<60"), allowed_mask
    )


def test_filter_changes_only_filtered_prediction(mixed_file):
    model, samples = knnserve.load(mixed_file), make_mixed_table(40, seed=1)
    output_table = model.predict_table(samples, where="model_config<=7")
    assert output_table["prediction"].tolist() == model.predict(samples).tolist()
    assert (output_table["prediction"] != output_table["filtered_prediction"]).any()


def test_filter_matching_all_rows_returns_unfiltered_prediction(model):
    output_table = model.predict_table(SAMPLES, where="area>-1e9")
    assert output_table["filtered_prediction"].tolist() == output_table["prediction"].tolist()


def test_neighbor_count_does_not_change_filtered_prediction(model):
    scored_with_1, scored_with_200 = (
        model.predict_table(SAMPLES, neighbors=neighbor_count, same="district")
        for neighbor_count in (1, 200)
    )
    assert (
        scored_with_1["filtered_prediction"].tolist()
        == scored_with_200["filtered_prediction"].tolist()
    )


def test_predict_table_includes_neighbor_metadata_columns(model):
    frame = SAMPLES.assign(area=SAMPLES["area"].mask(SAMPLES.index == 3, -1e9))
    output_table = model.predict_table(frame, neighbors=2, same="district").drop(index=3)
    distances, rows = model.kneighbors(SAMPLES.drop(index=3), 2, same="district")
    assert output_table["neighbor_2_distance"].tolist() == distances[:, 1].tolist()
    assert output_table["neighbor_2_row"].tolist() == rows[:, 1].tolist()
    for name, source in {"value": "price", "id": "key", "sold": "sold", "fee": "fee"}.items():
        assert output_table[f"neighbor_2_{name}"].tolist() == SALES[source][rows[:, 1]].tolist()
    assert (
        output_table["neighbor_1_agent"].isna().tolist()
        == SALES["agent"][rows[:, 0]].isna().tolist()
    )


def test_filter_without_matches_returns_null_columns(model):
    output_table = model.predict_table(SAMPLES, neighbors=1, where="area>1e6")
    assert output_table.filter(regex="neighbor|filtered").isna().all(axis=None)
    assert output_table["prediction"].notna().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"same": "distrct"}, 'found "distrct". Did you mean "district"?'),
        ({"where": "district=nort"}, 'found "nort". Did you mean "north"?'),
        ({"where": "district>=north"}, "ordering operators require a numeric or date column"),
        ({"where": "area"}, "expected COL=VALUE"),
        ({"where": "area>=1,500"}, "expected a number such as 1500.5"),
        ({"where": "area>=inf"}, "expected a number"),
        ({"where": "sold>=01/02/2021"}, "ambiguous day-month order"),
        ({"where": {"area": 3}}, "where: expected a string or a list of strings"),
        ({"same": "agent"}, 'feature "agent": expected this column once'),
        ({"neighbors": -1}, "neighbors: expected an integer from 0 to 256"),
    ],
)
def test_invalid_filter_raises_descriptive_error(model, options, message):
    with pytest.raises(knnserve.KnnserveError, match=re.escape(message)):
        model.predict_table(SAMPLES.drop(columns="agent"), **options)


@pytest.fixture(scope="module")
def large_case():
    """Return a model, its 9,000-row table, and the full neighbour ranking of the first 300 rows."""
    values = np.random.default_rng(0).normal(size=(9000, 3)).round(2)
    table = pd.DataFrame(values, columns=["a", "b", "c"]).assign(y=values.sum(axis=1))
    model = knnserve.train(table, "y", search="quick", k=7, weights="uniform").model
    return model, table, model.kneighbors(table[:300], len(model.state.row_numbers))[1]


@pytest.mark.parametrize("sample_count", [1, 300])
@pytest.mark.parametrize(
    "where",
    [
        ["a>2"],
        ["a>1.3"],
        ["a<=0"],
        ["a<99"],
        ["a>99"],
        ["a!=0.1"],
        ["a>0", "b<0.5"],
        ["a>.8", "b<0"],
    ],
)
def test_search_and_vote_are_exact_at_every_selectivity(large_case, where, sample_count):
    model, table, unfiltered_neighbors = large_case
    allowed_mask = table.eval(" and ".join(where)).to_numpy()
    expected = np.array(
        [
            [*rows[allowed_mask[rows]][:7], *[-1] * 7][:7]
            for rows in unfiltered_neighbors[:sample_count]
        ]
    )
    assert model.kneighbors(table[:sample_count], where=where)[1].tolist() == expected.tolist()
    filtered_predictions = model.predict_table(table[:sample_count], where=where)[
        "filtered_prediction"
    ]
    if not allowed_mask.any():
        assert filtered_predictions.isna().all()
        return
    distances = model.kneighbors(table[:sample_count], where=where)[0]
    radii = np.maximum(model.kneighbors(table[:sample_count])[0][:, -1:], distances[:, :1])
    weights = (radii / np.maximum(distances, radii)) ** 6
    means = np.average(table["y"].to_numpy()[expected], weights=weights, axis=1)
    is_untied = distances[:, -1] < model.kneighbors(table[:sample_count], 8, where=where)[0][:, -1]
    assert is_untied.mean() > 0.95
    np.testing.assert_allclose(
        filtered_predictions.to_numpy(float)[is_untied], means[is_untied], atol=1e-12
    )


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("filter_options", [{"same": "site"}, {"where": "site<3"}])
def test_filtered_prediction_has_lower_error_than_unweighted_vote(task, filter_options):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(-2, 2, (3000, 2)), columns=["a", "b"])
    table["site"] = rng.integers(60, size=len(table))
    table["y"] = table["a"] + table["b"] ** 2 + rng.normal(size=len(table)) * 0.3
    if task == "classification":
        table["y"] = (table["y"] > 1) * 1
    options = {"search": "quick", "k": 31, "weights": "uniform", "drop": "site", "show": "site"}
    model = knnserve.train(table[:1500], "y", task=task, **options).model
    output_table = model.predict_table(table[1500:], neighbors=9, **filter_options)
    neighbor_targets = output_table.filter(regex=r"neighbor_\d_(value|label)").to_numpy(float)
    error = (output_table["filtered_prediction"].astype(float) - output_table["y"]).abs().mean()
    for neighbor_count in 3, 5, 9:
        unweighted = neighbor_targets[:, :neighbor_count].mean(axis=1)
        unweighted = unweighted.round() if model.classes else unweighted
        assert error < (unweighted - output_table["y"]).abs().mean()
