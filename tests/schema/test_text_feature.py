"""Tests of a text feature in the Python API, the Pipeline, bulk scoring and updates."""

import json
import subprocess
import sys
import tracemalloc

import joblib
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import knnserve
from knnserve.inference.reference_samples import decode_reference_rows
from knnserve.persistence.format3 import compute_model_version
from knnserve.schema.text import MAX_TEXT_LENGTH
from knnserve_app.cli.main import build_cli
from tests.text_support import KEYWORDS, make_ticket_table

PRIVATE_TEXT = "Refund for Zbigniew Quaxley,\nplease"
FORMULA_TEXT = "=invoice please help"
LABELED_FRAME = make_ticket_table(30, seed=1)
FRAME = LABELED_FRAME[["message", "age"]]


def make_training_table():
    frame = make_ticket_table()
    frame.loc[:2, "message"] = PRIVATE_TEXT, FORMULA_TEXT, "NA"
    frame.loc[:1, "team"] = "billing"
    return frame


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "model.joblib"
    options = {"text": "message", "id": "ticket_id", "space": "neural"}
    knnserve.train(make_training_table(), "team", **options).save(path)
    return path


@pytest.fixture(scope="module")
def model(path):
    return knnserve.load(path)


@pytest.fixture(scope="module")
def text_only_model():
    frame = make_ticket_table()[["message", "team"]]
    return knnserve.train(frame, "team", text="message", space="neural").model


def test_every_input_type_gives_the_same_probabilities(model):
    expected = model.predict_proba(FRAME)
    assert (model.classes_[expected.argmax(axis=1)] == LABELED_FRAME["team"]).mean() > 0.9
    for X in FRAME.to_dict("records"), FRAME.to_numpy(), FRAME.astype({"message": "category"}):
        np.testing.assert_array_equal(model.predict_proba(X), expected)
    np.testing.assert_array_equal(model.predict_proba(FRAME[:1]), expected[:1])


def test_bare_strings_are_accepted_if_the_only_feature_is_a_text(text_only_model):
    expected, texts = text_only_model.predict(FRAME).tolist(), FRAME["message"]
    for X in texts, texts.tolist(), texts.to_numpy(str), [[text] for text in texts]:
        assert text_only_model.predict(X).tolist() == expected
    with pytest.raises(knnserve.SampleError, match="expected a DataFrame"):
        text_only_model.predict("one string")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        pytest.param("x" * (MAX_TEXT_LENGTH + 1), "found 100,001 characters", id="long"),
        pytest.param("ab\ud800", r"found the lone surrogate U\+D800 at index 2", id="surrogate"),
        (" \n", "no missing values in training"),
        (None, "no missing values in training"),
    ],
)
def test_invalid_text_is_reported_with_its_row(model, value, message):
    samples = [*FRAME.to_dict("records"), {"message": value, "age": 30}]
    for X in samples, pd.DataFrame(samples, dtype=object):
        with pytest.raises(knnserve.SampleError, match=message) as exc_info:
            model.predict(X)
        assert [(issue.row, issue.feature) for issue in exc_info.value.problems] == [
            (30, "message")
        ]


def test_number_is_a_text_only_in_a_table(model):
    with pytest.raises(knnserve.SampleError, match="found 404, which is not a string"):
        model.predict([{"message": 404, "age": 30}])
    np.testing.assert_array_equal(
        model.predict_proba(pd.DataFrame({"message": [404], "age": [30]})),
        model.predict_proba([{"message": "404", "age": 30}]),
    )


def test_only_a_blank_text_is_imputed(model):
    frame = pd.DataFrame({"message": ["", " ", None, "NA", "None", "null", "?"], "age": 30})
    result = model.tolerating("gaps").predict_table(frame)
    assert result["imputed"].tolist() == ["message"] * 3 + [""] * 4


def test_text_without_known_tokens_is_an_outlier(text_only_model):
    result = text_only_model.predict_table(
        pd.DataFrame({"message": ["ΩΨΦ ξζ", "my parcel please"]})
    )
    assert result["outlier"].tolist() == [True, False]


def test_one_long_text_does_not_inflate_a_batch(text_only_model):
    texts = ["a"] * 1_000 + ["parcel " * (MAX_TEXT_LENGTH // 7)]
    text_only_model.predict(texts[:2])
    tracemalloc.start()
    text_only_model.predict(texts)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 100e6  # A fixed-width string array would take 400 MB.


def test_loaded_model_has_the_saved_version_and_the_texts_as_written(model):
    assert compute_model_version(model.state) == model.card["version"]
    row_indices = np.argsort(model.state.row_numbers)[:3]
    texts = [sample["message"] for sample in decode_reference_rows(model.state, row_indices)]
    assert texts == [PRIVATE_TEXT, FORMULA_TEXT, "NA"]


def test_card_and_report_quote_no_text(model):
    assert model.card["features"][0]["type"] == "text"
    document = (json.dumps(model.card, ensure_ascii=False) + model._repr_html_()).lower()
    assert not [word for words in KEYWORDS.values() for word in words if word in document]


def test_pipeline_predicts_without_knnserve(model, path, tmp_path):
    FRAME.to_csv(tmp_path / "new.csv", index=False)
    script = (
        "import sys; sys.modules.update(knnserve=None, knnserve_training=None, tokenizers=None)\n"
        "import joblib, pandas\n"
        "print(joblib.load(sys.argv[1]).predict_proba(pandas.read_csv(sys.argv[2])).tolist())"
    )
    output = subprocess.check_output([sys.executable, "-c", script, path, tmp_path / "new.csv"])
    np.testing.assert_allclose(json.loads(output), model.predict_proba(FRAME), atol=1e-6)


def test_pipeline_cannot_be_refitted(path):
    with pytest.raises(ValueError, match="cannot be refitted"):
        joblib.load(path).fit(FRAME, LABELED_FRAME["team"])


@pytest.mark.parametrize("filler_count", [0, 200])
def test_token_contributions_add_up_and_single_out_the_keyword(model, filler_count):
    filler = "".join(f" w{index}" for index in range(filler_count))
    sample = {"message": f"Hello, my PARCEL is a problem, my{filler}", "age": 40}
    (explanation,) = model.explain([sample])
    tokens = explanation["token_contributions"]["message"]
    assert [entry["token"] for entry in tokens] == sample["message"].replace(",", "").split()
    total = sum(entry["contribution"] for entry in tokens)
    assert total == pytest.approx(explanation["contributions"]["message"], abs=1e-12)
    if not filler_count:
        assert max(tokens, key=lambda entry: entry["contribution"])["token"] == "PARCEL"
    assert model.explain(pd.DataFrame([sample])) == [explanation]


def test_missing_text_has_no_tokens(model):
    (explanation,) = model.tolerating("gaps").explain([{"message": None, "age": 40}])
    assert explanation["token_contributions"] == {"message": []}


def test_bulk_scoring_adds_neighbor_texts_and_tokens(model, path, tmp_path):
    frame = pd.DataFrame({"message": ["", FORMULA_TEXT, 'My "parcel",\nagain'], "age": 40})
    frame.loc[1, "age"] = round(make_training_table()["age"][1])
    frame.to_csv(input_path := tmp_path / "new.csv", index=False)
    arguments = ["predict", path, input_path, "-o", tmp_path / "out.csv", "--neighbors", 1]
    CliRunner().invoke(build_cli(), [*map(str, arguments), "--explain"], catch_exceptions=False)
    result = pd.read_csv(tmp_path / "out.csv")
    assert result["error"].notna().tolist() == [True, False, False]
    assert result["neighbor_1_message"][1] == "'" + FORMULA_TEXT
    (explanation,) = model.explain(frame[2:])
    tokens = json.loads(result["token_contributions_message"][2])
    assert tokens == explanation["token_contributions"]["message"]


def test_added_rows_keep_their_text(model, tmp_path):
    accuracy = (model.predict(FRAME) == LABELED_FRAME["team"]).mean()
    assert knnserve.evaluate(model, LABELED_FRAME)["accuracy"] == pytest.approx(accuracy, abs=1e-4)
    new_rows = LABELED_FRAME.assign(message=FRAME["message"] + " Neologism")
    updated = knnserve.add(model, new_rows)
    updated.save(tmp_path / "added.joblib")
    loaded = knnserve.load(tmp_path / "added.joblib")
    np.testing.assert_array_equal(
        loaded.state.reference_values, updated.model.state.reference_values
    )
    result = loaded.predict_table(new_rows, neighbors=1)
    assert result["neighbor_1_message"].tolist() == new_rows["message"].tolist()


def test_exported_rows_have_their_text(model):
    assert sorted(model.export_rows()["message"]) == sorted(make_training_table()["message"])


def test_removal_erases_the_text_and_its_own_ngrams(model, path, tmp_path):
    updated = knnserve.remove(model, id=["t0-0"])
    updated.save(tmp_path / "removed.joblib")
    before, after = path.read_bytes(), (tmp_path / "removed.joblib").read_bytes()
    for fragment in b"Quaxley", b"quaxley", b"zbigniew", b"uaxle", b"igni", b"refund for":
        assert fragment in before
        assert fragment not in after
    remaining = knnserve.load(tmp_path / "removed.joblib").state
    is_remaining = model.state.row_numbers != 0
    np.testing.assert_array_equal(
        remaining.reference_values, model.state.reference_values[is_remaining]
    )
    assert "refund" in remaining.definition.features[0].encoder.vocabulary.word_ngrams
