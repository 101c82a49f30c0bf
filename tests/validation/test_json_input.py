"""Decoding and validation of JSON samples, with the body split into slices of several sizes."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knnserve import SampleError, TooLargeError
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.numeric import NumericFeature
from knnserve.schema.schema import Schema
from knnserve.validation import json_input

#: Feature names that contain JSON delimiters, are reserved by pydantic, or are empty.
SPECIAL_NAMES = ['a"],{', "b\\", "c:,", "_id", "model_config", ""]
VALIDATOR = json_input.SampleValidator(
    Schema(
        [NumericFeature(name, nullable=True, limits=(-9, 9)) for name in SPECIAL_NAMES], ["note"]
    )
)
NUMBERS = st.floats(-9, 9) | st.integers(-9, 9)
IGNORED_VALUES = st.recursive(
    st.text(),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(st.text(), children),
)
SAMPLES = st.fixed_dictionaries(
    dict.fromkeys(SPECIAL_NAMES, NUMBERS), optional={"note": IGNORED_VALUES}
)
VALID_JSON = json.dumps(dict.fromkeys(SPECIAL_NAMES, 1))


@pytest.fixture(autouse=True, scope="module", params=[1, 200, 65_536])
def slice_size(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_input, "_SLICE_BYTES", request.param)
        yield


def collect_issues(text, validator=VALIDATOR):
    """Return the (row, feature, type) of each issue that decoding `text` raises."""
    with pytest.raises(SampleError) as exc_info:
        validator.decode_json(text.encode(), 1000)
    return [(issue.row, issue.feature, issue.type) for issue in exc_info.value.problems]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(SAMPLES, max_size=8), st.sampled_from([None, 2]))
def test_valid_array_decodes_all_samples(samples, indent):
    values, is_array = VALIDATOR.decode_json(json.dumps(samples, indent=indent).encode(), 8)
    assert is_array
    assert values.tolist() == [[sample[name] for name in SPECIAL_NAMES] for sample in samples]


@pytest.mark.parametrize(
    "template",
    ["[@,]", "[,@]", "[@,,@]", "[@ @]", "[@,@", "[@],[@]", "[@]]", "@,@", "[@,@] x", "[@,"],
)
def test_malformed_json_is_rejected_at_any_slice_size(template):
    assert collect_issues(template.replace("@", VALID_JSON))[0] == (None, None, "json_invalid")


def test_issues_report_absolute_row_indices():
    rows = [VALID_JSON] * 30
    rows[4], rows[29] = "7", VALID_JSON.replace('"_id": 1', '"_id": 10')
    assert collect_issues(f"[{','.join(rows)}]") == [
        (4, None, "dict_type"),
        (29, "_id", "less_than_equal"),
    ]


def test_duplicate_key_is_rejected():
    duplicate_key_json = VALID_JSON.replace("{", '{"_id": 2, ', 1)
    assert collect_issues(duplicate_key_json) == [(0, "_id", "repeated_key")]
    assert collect_issues(f"[{VALID_JSON},{duplicate_key_json}]") == [(1, "_id", "repeated_key")]


def test_null_decodes_to_nan_and_all_null_sample_is_rejected():
    values, _ = VALIDATOR.decode_json(VALID_JSON.replace("1", "null", 1).encode(), 1)
    assert np.isnan(values).tolist() == [[True] + [False] * 5]
    assert collect_issues(f"[{VALID_JSON},{VALID_JSON.replace('1', 'null')}]") == [
        (1, None, "all_null")
    ]


def test_sample_limit_is_checked_before_validation():
    with pytest.raises(TooLargeError, match="at most 3 samples"):
        VALIDATOR.decode_json(b"[1,2,3,4]", 3)


@pytest.mark.parametrize(
    ("categories", "valid_json", "invalid_jsons"),
    [
        (("1", "b"), '"B"', ["2", "true", "[]", '""']),
        (("Aa", "AA"), '"AA"', ['"aa"']),
        (("a", "far é"), '" far  e\\u0301"', ['"faré"']),
        (("1.1", "2"), '"2.0"', ['"1.10"']),
        (("001", "01"), '"01"', ["1", '"1"']),
        ((False, True), "1", ["2", '"maybe"', "{}"]),
        ((0, 1), "true", ["2", "NaN", "1e999", "9" * 400]),
        ((0, 1, 2), '"1"', ["true", '"yes"']),
    ],
)
def test_categorical_feature_accepts_only_unambiguous_values(categories, valid_json, invalid_jsons):
    validator = json_input.SampleValidator(Schema([CategoricalFeature("c", categories=categories)]))
    assert validator.decode_json(f'{{"c": {valid_json}}}'.encode(), 1)[0].tolist() == [[1]]
    for text in [*invalid_jsons, "null"]:
        assert [issue[:2] for issue in collect_issues(f'{{"c": {text}}}', validator)] == [(0, "c")]


@pytest.mark.parametrize("template", ["@", "[@]"])
def test_wide_samples_decode_like_narrow_ones(template, monkeypatch):
    schema = Schema(
        [
            NumericFeature("n", nullable=True, limits=(-9, 9)),
            CategoricalFeature("c", categories=("a", "b")),
        ]
    )
    narrow_validator = json_input.SampleValidator(schema)
    monkeypatch.setattr(json_input, "_MAX_UNPARSED_KEYS", 0)
    wide_validator = json_input.SampleValidator(schema)

    def decode_or_describe(validator, text):
        try:
            return str(validator.decode_json(text.encode(), 9))
        except SampleError as error:
            return error.problems

    literals = ["1", "-0.5", "10", "1" * 400, "1e999", "NaN", "null", "true", '"1"', '"a"', '" A"']
    literals += ["[1]", "{}", "", '"\\ud800"', '1, "n": 2', '1, "x": 2']
    for literal in literals:
        for sample in f'{{"n": {literal}, "c": "a"}}', f'{{"n": 1, "c": {literal}}}':
            text = template.replace("@", sample)
            expected = decode_or_describe(narrow_validator, text)
            assert decode_or_describe(wide_validator, text) == expected
