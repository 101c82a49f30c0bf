"""Inference of each column's role and type."""

import numpy as np
import pandas as pd
import pytest

from knnserve.errors import TableError, TooLargeError
from knnserve.io import ReadOptions, convert_frame_to_table, read_table
from knnserve_training.columns import ColumnOptions, build_dataset, dataset_builder
from tests.training.columns.support import (
    KIND_LABELS,
    RNG,
    ROW_COUNT,
    SHUFFLED_INDICES,
    SIZE_VALUES,
    build_csv,
    build_small_dataset,
)


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("", range(ROW_COUNT), "row counter"),
        ("X", range(1, ROW_COUNT + 1), "row counter"),
        ("wine", range(1001, 1001 + ROW_COUNT), "row counter"),
        ("Unnamed: 0", [3 * row for row in SHUFFLED_INDICES], "row counter"),
        ("entry", SHUFFLED_INDICES, "row counter"),
        ("wine", [row + 1 for row in SHUFFLED_INDICES], "row counter"),
        ("", range(ROW_COUNT // 2), "row counter"),
        ("key", [10**20 + row for row in SHUFFLED_INDICES], "an ID"),
        ("key", [f"{7919 * row:07}" for row in SHUFFLED_INDICES], "an ID"),
        ("entry", [row + row // 3 for row in range(ROW_COUNT)], "row counter"),
        ("PassengerId", [7919 * row for row in SHUFFLED_INDICES], "an ID"),
        ("Sample Number", range(20), "an ID"),
        ("customerid", [7919 * row for row in SHUFFLED_INDICES[:20]], "an ID"),
        ("SUBJID", [7919 * row for row in SHUFFLED_INDICES[:20]], "an ID"),
        ("protein", [f"P{row}_X" for row in range(ROW_COUNT)], "an ID"),
        ("stage", ["Adult, 1 egg"], "constant"),
        ("stage", ["Adult", "adult "], "constant"),
        ("flag", [1] * (ROW_COUNT - 1) + [""], "constant"),
        ("spare", ["", "NA"], "empty"),
        ("laid", ["2007-11-11", "2007-11-16 10:30"], "date"),
        ("laid", ["31/01/2024", "1 Feb 2024"], "date"),
        ("laid", ["Fri Jan 03 2020", "Monday, 6 January 2020"], "date"),
        ("laid", ["Apr-20", "May 2021", "06/2021"], "date"),
        ("laid", [20240131, 20240215, 20231201, 20230704, 20220909], "date"),
        ("laid", ["05JAN2023", "11JAN2023"], "date"),
        ("laid", ["10/Oct/2000:13:55:36 -0700", "11/Oct/2000:09:00:01 -0700"], "date"),
        ("laid", ["20240131T103000Z", "20240201T110000Z"], "date"),
        ("created_at", [1_700_000_000 + 617 * row for row in SHUFFLED_INDICES], "date"),
        ("Date laid", [45322, 45330, 45400], "date"),
        (
            "Comments",
            ["", "", "", *(f"Nest {n} lost" for n in range(4))] + [""] * ROW_COUNT,
            "free text",
        ),
        ("seen", ["fine"] * 50 + [f"it was left on day {n}" for n in range(10)], "free text"),
        ("kind_code", [3, 1, 2], "the target"),
    ],
)
def test_non_feature_column_is_ignored_with_reason(name, cells, reason):
    dataset = build_small_dataset({name: cells})
    assert dataset.feature_names == ["size"]
    assert reason in dataset.ignored_columns[name or "column_1"]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("age", range(18, 18 + ROW_COUNT)),
        ("built", range(1950, 1950 + ROW_COUNT)),
        ("width", sorted(SIZE_VALUES)),
        ("education", range(21)),
        ("chest", range(33, 33 + ROW_COUNT)),
        ("nMales", range(ROW_COUNT)),
        ("rank", range(1, ROW_COUNT + 1)),
        ("3SsnPorch", [0] * 50 + [144, 96, 168, 196, 120, 245, 216, 180, 320, 407]),
        ("month", ["01", "02", "11", "12"]),
        ("dose", ["05", "120", "7", "1500"]),
        ("mass", ["1e21", "3.5e22", "2e20"]),
        ("acid", [1, 2, 3, 4]),
        ("casino", [1, 5, 3, 4]),
        ("budget", [20_000_000, 19_500_000, 20_100_000, 20_250_000, 19_900_000]),
        ("ID", SIZE_VALUES),
        ("NO", [3, 9, 4, 4]),
        ("ring_number", [0, 1, 2, 1]),
        ("number of rooms", [2, 3, 4, 5]),
        ("rpm", range(100, 100 + 50 * ROW_COUNT, 50)),
        ("income", sorted(RNG.choice(90_000, ROW_COUNT, replace=False))),
        ("days since date", [3, 40, 12, 7]),
    ],
)
def test_measurement_is_numeric_despite_id_like_name_or_values(name, cells):
    dataset = build_small_dataset({name: cells})
    assert (dataset.feature_names, dataset.categories) == ([name, "size"], {})


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["b", "a", "None", "?"], ("None", "a", "b")),
        (["TRUE", "false", "", "true"], (False, True)),
        (["2", "3", "4", "5more"], ("2", "3", "4", "5more")),
        (["Yes", "No", "No", "yes", "Yes", "no"], ("No", "Yes")),
        (["M", "F", "m", "f", "M", "F"], ("F", "M")),
        (["x", ""], ("x",)),
        ([1, ""], (1,)),
        (["02134", "60614", "00501"], ("00501", "02134", "60614")),
        ([10**20 + 1, 10**20 + 2], (str(10**20 + 1), str(10**20 + 2))),
        (["2.5", "m.2"], ("2.5", "m.2")),
        (["NA", "EU", "APAC"], ("APAC", "EU", "NA")),
        (["eu"] + ["NA", "EU"] * ROW_COUNT, ("EU", "NA")),
        (["NA", "YES", "NO"], ("NO", "YES")),
        (["NA", "M", "F"], ("F", "M")),
        (["Marker-10", "Marker-20"], ("Marker-10", "Marker-20")),
        (["36 months", "60 months"], ("36 months", "60 months")),
        (["Köln", "Ko\u0308ln ", "Köln", "KÖLN", "Bonn"], ("Bonn", "Köln")),
    ],
)
def test_strings_are_encoded_as_sorted_categories(cells, expected):
    assert build_small_dataset({"c": cells}).categories == {"c": expected}


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("ward_id", [3, 1, 2, 6, 5, 4, 1]),
        ("id_type", ["card", "passport", "licence", "card"]),
        ("review_status", ["", "", "", "pass", "fail"]),
        ("weather_description", ["sky is clear", "light intensity drizzle"]),
        ("subject", [f"{a}{b}ology" for a in "abcd" for b in "efgh"]),
    ],
)
def test_low_cardinality_column_is_categorical_despite_name(name, cells):
    dataset = build_small_dataset({name: cells})
    assert (list(dataset.categories), dataset.group_column_name) == ([name], None)


def test_low_cardinality_entity_column_adds_group_note():
    (note,) = build_small_dataset({"Subject": range(7)}).notes
    assert 'group="Subject"' in note


def test_permutation_is_ignored_only_in_row_order():
    dataset = build_small_dataset(
        {
            "a": SIZE_VALUES[::-1],
            "wealth": np.add(SHUFFLED_INDICES, 1),
            "bag": range(1, ROW_COUNT + 1),
        }
    )
    assert (dataset.feature_names, list(dataset.ignored_columns)) == (
        ["a", "wealth", "size"],
        ["bag"],
    )


def test_checkbox_within_one_class_is_not_target_leakage():
    assert not build_small_dataset({"c": ["x", "", "", ""], "kind": ["a", "a", "b", "b"]}).notes


def test_lagged_target_columns_are_not_ignored():
    population = np.array(SIZE_VALUES[::-1])
    columns = {
        "pop2022": population * 0.99,
        "pop2023_lag": population * 0.98,
        "pop2023": population,
    }
    assert not build_small_dataset(columns, target="pop2023").ignored_columns


def test_na_is_missing_if_numeric_column_contains_it():
    dataset = build_small_dataset({"c": ["NA", "EU", "US"], "a": ["NA", 1.5, 2]})
    assert dataset.categories["c"] == ("EU", "US")


def test_dates_are_parsed_to_seconds():
    date_format, seconds = build_small_dataset({"laid": ["02/01/1970", "13/01/1970"]}).date_columns[
        "laid"
    ]
    assert (date_format.order, seconds[:2].tolist()) == ("dmy", [86400, 12 * 86400])


@pytest.mark.parametrize("numbers", [[0.12, 0.31, 0.5, 1.7, 2.25], [0.5], [1, 2, 3, 2, 1, 3]])
def test_mostly_non_detect_column_is_rejected(numbers):
    with pytest.raises(TableError, match='expected a number, found "ND"'):
        build_small_dataset({"lead": ["ND"] * 54 + numbers})


def test_as_is_disables_role_inference():
    columns = {
        "n": range(ROW_COUNT),
        "id": range(20),
        "one": [7],
        "zip": ["01", "02"],
        "kind": KIND_LABELS,
    }
    columns |= {"day": ["2024-01-31", "2024-02-01"], "kind_code": [3, 1, 2]}
    table = read_table(build_csv(columns), ReadOptions(as_is=True))
    dataset = build_dataset(table, ColumnOptions(target="kind"))
    assert (dataset.ignored_columns, dataset.groups, list(dataset.categories)) == ({}, None, [])
    assert list(dataset.date_components) == ["day"]


@pytest.mark.parametrize("placeholder", ["-", "unknown"])
def test_ratings_with_repeated_placeholder_are_rejected(placeholder):
    with pytest.raises(TableError, match=f'expected a number, found "{placeholder}"'):
        build_small_dataset({"c": ["1", "2", "5", "4", placeholder]})


def test_categorical_option_encodes_numbers_as_categories():
    dataset = build_small_dataset({"a": [10, 2, "?", 2], "b": ["01", "02"]}, categorical=["a,b"])
    assert dataset.categories == {"a": (2, 10), "b": ("01", "02")}
    np.testing.assert_array_equal(dataset.values[:3, 0], [1, 0, np.nan])


def test_missing_numeric_values_are_encoded_as_nan():
    dataset = build_small_dataset({"a": [1.5, "", "NA", "n/a", "NaN", "?", 2.5, 3, 4, 5]})
    assert np.isnan(dataset.values[:, 0]).sum() == ROW_COUNT // 2


@pytest.mark.parametrize("valid_cells", [SIZE_VALUES, [0, 1] * ROW_COUNT])
@pytest.mark.parametrize("invalid_cell", ["about 4.1", "#DIV/0!", "12 mm"])
def test_invalid_cell_error_names_location_and_value(invalid_cell, valid_cells):
    with pytest.raises(TableError, match=f'line 42, column "a": .*"{invalid_cell}"') as exc_info:
        build_small_dataset(
            {"a": [*valid_cells[:40], invalid_cell, *valid_cells[41:]], "b": SIZE_VALUES[::-1]}
        )
    assert ("NA" in str(exc_info.value)) == invalid_cell.startswith("#")


def test_decimal_comma_among_decimal_points_is_rejected():
    with pytest.raises(TableError, match=r'line 42, .* "\." as its decimal mark, found "4,1"'):
        build_small_dataset({"a": [*SIZE_VALUES[:40], "4,1", *SIZE_VALUES]})


@pytest.mark.parametrize("template", ["{} mm", "({})", "EUR {}"])
def test_numbers_with_units_are_rejected(template):
    with pytest.raises(TableError, match='line 2, column "a": expected a number'):
        build_small_dataset({"a": map(template.format, SIZE_VALUES)})


def test_integer_currency_values_are_rejected():
    with pytest.raises(TableError, match='line 2, column "a": expected a number'):
        build_small_dataset({"a": [f"USD {37 * row}" for row in SHUFFLED_INDICES]})


def test_replicate_id_adds_group_note():
    tubes = {"tube": [f"T{row}" for row in range(15)]}
    assert any('group="tube"' in note for note in build_small_dataset(tubes).notes)
    assert not build_small_dataset({"tube": [f"T{row}" for row in range(10)]}).notes


def test_rescaled_target_is_ignored_or_reported():
    prices = np.array(SIZE_VALUES[::-1])
    dataset = build_small_dataset(
        {"kind": prices, "log_kind": np.log(prices), "gross": 1.19 * prices}
    )
    assert dataset.ignored_columns == {
        "log_kind": "target leakage: it maps one-to-one to the target"
    }
    assert any('"gross" maps one-to-one to the target' in note for note in dataset.notes)


@pytest.mark.parametrize("censored_count", [45, ROW_COUNT - 2])
def test_mostly_censored_column_is_inferred_as_numeric(censored_count):
    dataset = build_small_dataset({"a": ["<0.01"] * censored_count + SIZE_VALUES})
    assert (dataset.values[:, dataset.feature_names.index("a")] == 0.005).sum() == censored_count


def test_options_override_inferred_roles():
    dataset = build_small_dataset(
        {"n": range(ROW_COUNT), "a": SIZE_VALUES, "b": SIZE_VALUES}, keep=["N"], drop=["2"], id="b"
    )
    assert dataset.feature_names == ["n", "size"]
    assert dataset.column_names == ["n", "a", "b", "size", "kind"]
    assert dataset.metadata_columns[0][0] == str(SIZE_VALUES[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": None}, 'with target. Its columns are "size", "kind"'),
        ({"target": "knid"}, 'Did you mean "kind"'),
        ({"target": 3}, 'no column "3"'),
        ({"drop": ["kind"]}, "both target and drop"),
        ({"drop": ["size"]}, "at least 1 feature column"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(TableError, match=message):
        build_small_dataset(**options)


def test_duplicate_name_error_suggests_valid_options():
    text = b"Y,Data,Data\n1,0.5,7\n2,0.7,3\n1,0.2,9\n"
    with pytest.raises(TableError, match=r'named "Data".*skip=1 header=False target=1'):
        build_dataset(read_table(text), ColumnOptions(target="Y"))
    dataset = build_dataset(
        read_table(text, ReadOptions(skip=1, header=False)), ColumnOptions(target=1)
    )
    assert dataset.feature_names == ["column_2", "column_3"]


def test_frame_names_and_declared_types_are_preserved():
    frame = pd.DataFrame(
        {
            " size ": SIZE_VALUES,
            "code": pd.Categorical([5, 7] * (ROW_COUNT // 2)),
            "day": pd.date_range("2024-01-01", periods=ROW_COUNT),
            "kind": ["1", "2", "3"] * (ROW_COUNT // 3),
        }
    )
    dataset = build_dataset(convert_frame_to_table(frame), ColumnOptions(target="kind"))
    assert (dataset.feature_names, dataset.categories) == ([" size ", "code"], {"code": (5, 7)})
    assert dataset.classes == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("MAX_FEATURES", "2 features"),
        ("MAX_CATEGORIES", "2 categories"),
        ("MAX_ONE_HOT_WIDTH", "2 columns after one-hot encoding"),
    ],
)
def test_exceeded_size_limit_is_rejected(monkeypatch, limit, message):
    monkeypatch.setattr(dataset_builder, limit, 2)
    with pytest.raises(TooLargeError, match=message):
        build_small_dataset({"a": "wxyz", "b": SIZE_VALUES[::-1]}, categorical="a")


def test_drop_accepts_single_column_index():
    assert build_small_dataset({"a": SIZE_VALUES[::-1]}, drop=1).feature_names == ["size"]


@pytest.mark.parametrize("name", ["kind", "colour"])
def test_spreadsheet_error_in_text_column_adds_note(name):
    (note,) = build_small_dataset({name: ["red", "blue", "red", "blue", "#VALUE!"]}).notes
    assert f'"{name}", "#VALUE!" is a spreadsheet' in note
