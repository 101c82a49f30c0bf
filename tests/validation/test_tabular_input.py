"""Decoding and validation of CSV bodies and DataFrames against a model's schema."""

import random
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from knnserve.batch.explanation_columns import ExplanationOptions
from knnserve.batch.output_columns import score_frame
from knnserve.errors import KnnserveError, SampleError, TableError, TooLargeError
from knnserve.io import read_table
from knnserve.io.date_parsing import DateFormat
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.datetime import DatetimeFeature
from knnserve.schema.numeric import NumericFeature
from knnserve.schema.schema import Schema
from knnserve.schema.target import Target
from knnserve.validation.csv_fast_path import decode_single_row
from knnserve.validation.csv_input import decode_csv, decode_dataframe
from knnserve.validation.table_input import decode_targets


def build_numeric_feature(name, **options):
    return NumericFeature(name, default_value=1.0, observed=(1, 5), limits=(0, 10), **options)


SCHEMA = Schema(
    [
        build_numeric_feature("bill length"),
        CategoricalFeature("island", nullable=True, categories=("Dream", "None")),
        CategoricalFeature("ripe", categories=(False, True)),
        CategoricalFeature("grade", categories=(1, 3)),
    ],
    ["id"],
)
HEADER = "bill length,island,ripe,grade\n"


def decode_values(text, schema=SCHEMA, max_rows=100):
    return decode_csv(schema, text.encode(), max_rows=max_rows)[0]


def collect_issues(text, schema=SCHEMA):
    """Return the (row, feature, type) of each issue in `text`, and the error message."""
    with pytest.raises(SampleError) as exc_info:
        decode_values(text, schema)
    issues = [(issue.row, issue.feature, issue.type) for issue in exc_info.value.problems]
    return issues, str(exc_info.value)


def test_column_matching_ignores_order_case_and_punctuation():
    text = "Grade;extra;RIPE;Island;Bill_Length\n"
    text += "3,0;x;TRUE; dream ;2,5\n1;y;false;None;4\n1;z;True;NA;1"
    expected = [[2.5, 0, 1, 1], [4, 1, 0, 0], [1, np.nan, 1, 0]]
    np.testing.assert_array_equal(decode_values(text), expected)


def test_column_matching_prefers_exact_names_and_is_one_to_one():
    schema = Schema([build_numeric_feature("a"), build_numeric_feature("A")])
    assert decode_values("A,a\n1,2\n", schema).tolist() == [[2, 1]]
    assert collect_issues("a,b\n1,2\n", schema)[0] == [(None, "A", "missing")]


def test_missing_and_duplicate_columns_are_reported():
    issues, message = collect_issues("bil length,island,ripe,grade,grade\n1,Dream,true,1,3\n")
    assert issues == [(None, "bill length", "missing"), (None, "grade", "repeated_key")]
    assert 'Did you mean "bil length"?' in message


def test_invalid_cells_are_reported_with_row_and_line():
    rows = ["about 2,Dream,true,1", "", "11,Dreem,true,1", "1,Dream,,2", ",,,NA", "1,Dream"]
    issues, message = collect_issues(HEADER + "\n".join(rows))
    assert issues == [
        (0, "bill length", "float_type"),
        (1, "bill length", "less_than_equal"),
        (1, "island", "enum"),
        (2, "ripe", "null"),
        (2, "grade", "enum"),
        (3, None, "all_null"),
        (4, None, "shape"),
    ]
    assert 'line 4: expected one of "Dream", "None", or null, found "Dreem"' in message


def test_invalid_row_in_large_body_reports_absolute_index():
    with pytest.raises(SampleError, match=r"^row 30000, .*line 30002"):
        decode_values(HEADER + "1,Dream,true,1\n" * 30_000 + "x,Dream,true,1\n", max_rows=50_000)


def test_header_only_body_decodes_to_zero_rows():
    assert decode_values(HEADER).shape == (0, 4)


@pytest.mark.parametrize("rows", ["1,Dream,true,1\n" * 101, "\n" * 5000])
def test_body_over_row_or_line_limit_is_rejected(rows):
    with pytest.raises(TooLargeError, match="at most 100 rows"):
        decode_values(HEADER + rows)


def test_non_utf8_body_error_suggests_charset():
    body = (HEADER + "1,Dream,true,1\né").encode("cp1252")
    with pytest.raises(TableError, match="charset="):
        decode_csv(SCHEMA, body, max_rows=9)


@pytest.mark.parametrize("text", ["7,2,a,3", "7,2,3", "7,2,3,", "column_4,column_2\n3,2"])
def test_headerless_schema_accepts_optional_target_column(text):
    schema = Schema(
        [build_numeric_feature("column_2"), build_numeric_feature("column_4")], ["column_1"]
    )
    assert decode_values(text, schema).tolist() == [[2, 3]]


def test_empty_last_cell_of_nullable_feature_decodes_to_nan():
    schema = Schema(
        [build_numeric_feature("column_2"), build_numeric_feature("column_3", nullable=True)]
    )
    np.testing.assert_array_equal(decode_values("1,2,", schema), [[2, np.nan]])
    assert "found 4" in collect_issues("1,2,3,5", schema)[1]


def test_named_features_require_header():
    assert "expected a header" in collect_issues("1,Dream,true,1\n")[1]


def test_dataframe_columns_are_matched_and_validated():
    frame = pd.DataFrame({"grade": [3.0], "ripe": [True], "island": [None], "Bill.Length": [2]})
    np.testing.assert_array_equal(decode_dataframe(SCHEMA, frame), [[2, np.nan, 1, 1]])
    for invalid_value in (True, np.inf, -1):
        with pytest.raises(SampleError, match='row 0, feature "bill length"'):
            decode_dataframe(SCHEMA, frame.assign(**{"Bill.Length": invalid_value}))


def test_decode_targets_normalizes_labels_as_in_training():
    target = Target("kind", "classification", ("Fig", "NA"), ("Fig", "NA"))
    targets = decode_targets(
        SCHEMA, target, read_table(b"x,Kind\n1, fig\n2,NA\n3,\n4,kiwi\n5,kiwi\n")
    )
    np.testing.assert_array_equal(targets.values, [0, 1, np.nan, np.nan, np.nan])
    assert targets.unlabeled_mask.tolist() == [False, False, True, False, False]
    assert targets.unknown_label_counts == {"kiwi": 2}


def test_numbers_match_zero_padded_categories_unless_ambiguous():
    schema = Schema([CategoricalFeature("zip", categories=("01", "02", "10"))], [])
    decoded = decode_dataframe(schema, pd.DataFrame({"zip": [10, 1, 2.0]}))
    np.testing.assert_array_equal(decoded[:, 0], [2, 0, 1])
    with pytest.raises(SampleError):
        decode_dataframe(
            Schema([CategoricalFeature("zip", categories=("001", "01"))], []),
            pd.DataFrame({"zip": [1]}),
        )


def test_score_frame_rejects_non_dataframe():
    with pytest.raises(KnnserveError, match="or an Arrow table, found list"):
        score_frame(
            SimpleNamespace(schema=SCHEMA),
            [{"ripe": True}],
            proba=False,
            coverage=0.9,
            explanation_options=ExplanationOptions(),
        )


def test_fast_path_matches_table_reader_on_mixed_features():
    rng = random.Random(0)
    fast_path_count = 0
    valid_cells = [
        ["2", "1.234", "5e-1"],
        ["Dream", "None", "", "NA"],
        ["true", "0"],
        ["1", "3.0"],
        ["x"],
    ]
    edge_cases = ["1.234.567", " 2", "2 ", "1 234", "a b", "11", "2%", "€2", "dream", "?", ""]
    edge_cases += ["1_0", "é", "yes", "Total", "nan", '"2"', "1;2", "<3", "#", "1.5 x", "id"]
    edge_cases += ["True", "+1", "1,234"]
    names = ["bill length", "island", "ripe", "grade", "id"]
    for _ in range(1500):
        column_indices = rng.sample(range(5), rng.choice([4, 5, 5, 5]))
        cells = [
            rng.choice(edge_cases if rng.random() < 0.15 else valid_cells[index])
            for index in column_indices
        ]
        lines = [",".join(names[index] for index in column_indices), ",".join(cells)]
        body = rng.choice(["\n", "\r\n"]).join(lines).encode()
        if (fast_path_values := decode_single_row(SCHEMA, body)) is not None:
            fast_path_count += 1
            # Trailing blank lines bypass the fast path, so the table reader decodes this body.
            reader_values, skipped_row_count = decode_csv(SCHEMA, body + b"\n\n", max_rows=1)
            np.testing.assert_array_equal(fast_path_values, reader_values, err_msg=str(body))
            assert not skipped_row_count
    assert fast_path_count > 500


def test_fast_path_matches_table_reader_on_numeric_features():
    rng = random.Random(0)
    fast_path_count = 0
    schema = Schema(
        [
            build_numeric_feature("a b"),
            build_numeric_feature("c d", nullable=True),
            build_numeric_feature("e"),
        ],
        ["id"],
    )
    cells = [*["2", "1.234", "5e-1", "0", "03", "-0.0"] * 3, "", "", "123", "1.", "1e999", "2 "]
    for _ in range(500):
        names = rng.sample([*schema.names, "id"], rng.choice([3, 4, 4]))
        text = f"{','.join(names)}\n{','.join(rng.choices(cells, k=len(names)))}"
        if (fast_path_values := decode_single_row(schema, text.encode())) is not None:
            fast_path_count += 1
            np.testing.assert_array_equal(
                fast_path_values, decode_values(text + "\n\n", schema), err_msg=text
            )
    assert fast_path_count > 150


@pytest.mark.parametrize(
    "date_format",
    [
        DateFormat(),
        DateFormat("dmy", is_local_time=True),
        DateFormat("mdy"),
        DateFormat(unit="excel"),
    ],
    ids=["default", "day first, local", "month first", "serial"],
)
def test_fast_path_matches_table_reader_on_dates(date_format):
    date_feature = DatetimeFeature("day", nullable=True, date_format=date_format)
    schema = Schema([build_numeric_feature("size"), date_feature])
    fast_path_count = 0
    cells = ["2024-01-31", "2024-01-31T10:30:00+02:00", "2024-01-31 10:30", "20240131", "2024-01"]
    cells += ["31 Jan 2024", "31/01/2024", "1/31/24", "01/02/2024", "2024 Q1", "Jan-24", "45123"]
    cells += ["", "NA", "None", "NaT", "0000-00-00", "2024-02-30", "0001-01-01T00:00+02:00"]
    cells += ["2024-01-31 ", "31.01.2024", "2024年1月31日", "２０２４-01-31", "soon", "Total", "7"]
    for cell in cells:
        for text in f"size,day\n2,{cell}", f"day,size\n{cell},2.5":
            if (fast_path_values := decode_single_row(schema, text.encode())) is not None:
                fast_path_count += 1
                np.testing.assert_array_equal(
                    fast_path_values, decode_values(text + "\n\n", schema), err_msg=text
                )
    if date_format.unit is None:
        assert fast_path_count >= 26
    else:
        assert fast_path_count == 0
