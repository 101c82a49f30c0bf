"""Which columns become text or vector features, and which are left alone."""

import uuid

import numpy as np
import pandas as pd
import pytest

from knnserve.errors import TableError, TooLargeError
from knnserve.io import ReadOptions, convert_frame_to_table, read_table
from knnserve.schema.text import MAX_TEXT_LENGTH
from knnserve_training.columns import ColumnOptions, build_dataset
from knnserve_training.data.wide_columns import TextColumn, VectorColumn
from tests.training.wide_features.support import (
    TOPIC_WORDS,
    make_noise_texts,
    make_ticket_table,
    make_words,
)

ROW_COUNT = 240
TICKETS = make_ticket_table(ROW_COUNT)
RNG = np.random.default_rng(0)
BASE = pd.DataFrame({"size": RNG.normal(size=ROW_COUNT), "y": TICKETS["y"]})
TITLES = [f"{RNG.choice(TOPIC_WORDS[topic])} {make_words(1, RNG)[0]}" for topic in TICKETS["y"]]


def build(frame, **options):
    table = convert_frame_to_table(frame, "table", ReadOptions())
    return build_dataset(table, ColumnOptions(target="y", **options))


def has_note(dataset, substring):
    return any(substring in note for note in dataset.notes)


@pytest.mark.parametrize("texts", [TICKETS["text"], TITLES], ids=["sentences", "titles"])
def test_predictive_text_becomes_a_feature_in_table_order(texts):
    dataset = build(BASE.assign(summary=texts)[["summary", "size", "y"]])
    assert dataset.feature_names == ["summary", "size"]
    assert isinstance(dataset.wide_columns["summary"], TextColumn)
    assert not dataset.ignored_columns
    assert not dataset.metadata_columns


def make_job_table(value_count, *, are_words_useful=True):
    """Return 600 rows whose target depends on a job title's first word, or on the whole title."""
    rng = np.random.default_rng(1)
    seniorities = np.array(["Junior", "Senior", "Chief"])
    levels = np.arange(value_count) % len(seniorities)
    titles = np.array([f"{seniorities[level]} {make_words(1, rng)[0]}" for level in levels])
    effects = levels if are_words_useful else rng.normal(size=value_count)
    codes = rng.integers(value_count, size=600)
    sizes, noise = rng.normal(size=(2, len(codes)))
    return pd.DataFrame({"job": titles[codes], "size": sizes, "y": effects[codes] + 0.3 * noise})


def test_repeated_titles_become_text_if_their_words_are_useful():
    frame = make_job_table(200)
    frame.loc[0, "job"] = frame["job"].mode()[0].upper()
    dataset = build(frame)
    assert (dataset.feature_names, list(dataset.wide_columns)) == (["job", "size"], ["job"])
    assert not dataset.categories
    assert not has_note(dataset, "was read as")
    assert has_note(build(frame, categorical=["job"]), "was read as")


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (make_job_table(200, are_words_useful=False), {}),
        (make_job_table(200).astype({"job": "category"}), {}),
        (make_job_table(200), {"categorical": ["job"]}),
        (make_job_table(200), {"keep": ["job"]}),
        (make_job_table(200).replace(" ", "_", regex=True), {}),
        (make_job_table(50).head(150), {}),
    ],
    ids=["useless words", "dtype", "declared", "kept", "single words", "enumeration"],
)
def test_other_repeated_strings_stay_categorical(frame, options):
    dataset = build(frame, **options)
    assert (list(dataset.categories), dataset.wide_columns) == (["job"], {})


def test_text_without_spaces_between_words_becomes_a_feature():
    phrases = {"billing": "发票退款", "hardware": "键盘损坏", "access": "密码重置"}
    texts = [phrases[topic] + chr(0x4E00 + row) for row, topic in enumerate(BASE["y"])]
    assert "问题" in build(BASE.assign(问题=texts)).wide_columns


def test_text_that_predicts_a_number_becomes_a_feature():
    prices = pd.factorize(BASE["y"])[0] + RNG.normal(0, 0.3, ROW_COUNT)
    assert "title" in build(BASE.assign(title=TITLES, y=prices)).wide_columns


def test_useless_text_is_ignored_and_changes_nothing_else():
    dataset = build(BASE.assign(comment=make_noise_texts(ROW_COUNT)))
    assert dataset.ignored_columns == {
        "comment": "free text (it does not lower the validation loss)"
    }
    np.testing.assert_array_equal(dataset.values, build(BASE).values)


@pytest.mark.parametrize(
    "other_column",
    [
        pd.factorize(BASE["y"])[0] + RNG.normal(0, 0.05, ROW_COUNT),
        list(pd.get_dummies(BASE["y"]).to_numpy() + RNG.normal(0, 0.05, (ROW_COUNT, 3))),
    ],
    ids=["number", "vector"],
)
def test_text_that_repeats_another_feature_is_ignored(other_column):
    noisy_labels = BASE["y"].mask(np.arange(ROW_COUNT) % 5 == 0, BASE["y"].to_numpy()[::-1])
    dataset = build(BASE.assign(other=other_column, text=TICKETS["text"], y=noisy_labels))
    assert dataset.feature_names == ["size", "other"]


def test_only_the_useful_one_of_two_texts_becomes_a_feature():
    assert build(TICKETS.assign(comment=make_noise_texts(ROW_COUNT))).feature_names == ["text"]


def test_text_that_is_all_there_is_becomes_a_feature():
    assert build(TICKETS.assign(text=make_noise_texts(ROW_COUNT))).feature_names == ["text"]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("name", [text.title() for text in make_noise_texts(ROW_COUNT, word_count=2)]),
        ("contact", [f"{topic}.{row}@example.org" for row, topic in enumerate(BASE["y"])]),
        ("reference", [str(uuid.UUID(bytes=RNG.bytes(16))) for _ in range(ROW_COUNT)]),
        ("picture", [f"{title} {row}.jpg" for row, title in enumerate(TITLES)]),
        ("product_id", TITLES),
        ("customer", TITLES),
        ("Full Name", TITLES),
    ],
)
def test_identifiers_and_personal_data_are_not_text(name, cells):
    assert build(BASE.assign(**{name: cells})).feature_names == ["size"]


def test_serial_numbers_of_a_sorted_table_are_not_text():
    frame = BASE.sort_values("y").assign(vial=[f"vial number {row}" for row in range(ROW_COUNT)])
    assert build(frame).feature_names == ["size"]


def test_names_of_repeated_measurements_stay_the_group_column():
    names = make_noise_texts(ROW_COUNT, word_count=2)
    frame = BASE.assign(name=names).iloc[[*range(ROW_COUNT), *range(200)]]
    dataset = build(frame.assign(size=RNG.normal(size=len(frame))))
    assert (dataset.feature_names, dataset.group_column_name) == (["size"], "name")


def test_sentences_in_a_column_named_after_an_entity_are_text():
    assert "ticket" in build(BASE.assign(ticket=TICKETS["text"])).wide_columns


def test_column_with_over_1000_categories_is_text_unless_declared_categorical():
    frame = pd.DataFrame(
        {"merchant": [f"shop{row % 1100}" for row in range(3300)], "y": ["a", "b"] * 1650}
    )
    assert len(build(frame).wide_columns["merchant"].texts) == 1100
    with pytest.raises(TooLargeError, match=r'at most 1,000 categories.*text="merchant"'):
        build(frame, categorical=["merchant"])


@pytest.mark.parametrize(
    ("texts", "reason"),
    [
        (TICKETS["text"] + ", sent to " + BASE["y"].str.title(), "contains the target's value"),
        (TICKETS["text"].where(BASE["y"] == "access"), "is present for only one class"),
    ],
)
def test_leaking_text_is_ignored_unless_declared(texts, reason):
    frame = BASE.assign(resolution=texts)
    assert build(frame).ignored_columns == {"resolution": f"target leakage: it {reason}"}
    declared = build(frame, text=["resolution"])
    assert "resolution" in declared.wide_columns
    assert has_note(declared, reason)


def test_text_that_sometimes_names_its_class_is_not_a_leak():
    texts = TICKETS["text"] + np.where(np.arange(ROW_COUNT) % 2, " " + BASE["y"], "")
    dataset = build(BASE.assign(text=texts))
    assert "text" in dataset.wide_columns
    assert not has_note(dataset, "leakage")


@pytest.mark.parametrize("option", ["text", "keep"])
def test_useless_text_can_be_forced(option):
    frame = BASE.assign(comment=make_noise_texts(ROW_COUNT))
    assert "comment" in build(frame, **{option: ["comment"]}).wide_columns


@pytest.mark.parametrize("option", ["drop", "categorical"])
def test_options_override_text_detection(option):
    assert not build(BASE.assign(text=TICKETS["text"]), **{option: ["text"]}).wide_columns


def test_vectors_are_detected_in_csv_cells_and_equal_ones_share_a_code():
    content = 'e,y\n"[1.5, 2]",a\n"[0.5, 1]",b\n,a\n"[1.5, 2.0]",b\n"[9.5, 9]",\n'
    dataset = build_dataset(read_table(content.encode()), ColumnOptions(target="y"))
    assert isinstance(dataset.wide_columns["e"], VectorColumn)
    np.testing.assert_array_equal(dataset.values[:, 0], [0, 1, np.nan, 0])


def test_constant_vectors_and_lists_of_ids_are_not_features():
    frame = BASE.assign(e=[[0.5, 1.5]] * ROW_COUNT, tag_ids=[[i, i + 1] for i in range(ROW_COUNT)])
    assert build(frame).feature_names == ["size"]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"text": ["y"]}, "passed to both"),
        ({}, {"text": ["size"], "vector": ["size"]}, "passed to both"),
        ({}, {"text": ["missing"]}, 'no column "missing"'),
        ({"note": TITLES}, {"vector": ["note"]}, 'column "note"'),
        ({"note": " "}, {"text": ["note"]}, "found only blank cells"),
        ({"note": ["x" * (MAX_TEXT_LENGTH + 1), *TITLES[1:]]}, {"text": ["note"]}, "found 100,001"),
    ],
)
def test_invalid_declarations_are_rejected(columns, options, message):
    with pytest.raises(TableError, match=message):
        build(BASE.assign(**columns), **options)


def test_text_encoder_is_suggested_only_for_few_rows_per_class():
    assert has_note(build(TICKETS.head(60)), 'text_encoder="minishlab/potion-base-8M"')
    assert not has_note(build(TICKETS), "text_encoder")


def test_text_encoder_without_a_text_feature_gets_a_note():
    assert has_note(build(BASE, text_encoder="unused"), "no feature is text")
