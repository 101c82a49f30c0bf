"""Targets and categories that `add` rejects, and similar ones that it must accept."""

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve import TableError, TooLargeError
from knnserve_training.updates.typos import find_intended_label
from tests.support import make_regression_table
from tests.training.support import make_blobs_table, make_fruit_table, train_quick_model

FRUIT = make_fruit_table(20, first_id=300)
HOUSES = make_regression_table(25, seed=1)


@pytest.fixture(scope="module")
def price_model():
    return knnserve.train(make_regression_table(), "price", search="quick")


@pytest.mark.parametrize(
    ("label", "expected_label"),
    [
        ("fruad", "fraud"), ("frau", "fraud"), ("Fraudd", "fraud"), ("fraod", "fraud"),
        ("Yse", "Yes"), ("Ye", "Yes"), ("Y", "Yes"), ("Noo", "No"), ("N0", "No"), ("bsd", "bad"),
        ("plums", "plum"), ("not fraud", "not_fraud"), ("notfraud", "not-fraud"),
        ("clas_2", "class_2"), ("class 2", "class_2"), ("stgae_II", "stage_II"), ("yes!", "yes"),
    ],
)  # fmt: skip
def test_typo_is_matched_to_its_label(label, expected_label):
    assert find_intended_label(label, ["other", expected_label]) == expected_label


@pytest.mark.parametrize(
    ("label", "known_labels"),
    [
        ("class_3", "class_2"), ("class_12", "class_1"), ("type_s", "type_a"), ("3b", "3a"),
        ("stage III", "stage II"), ("AA", "A"), ("A+", "A"), ("NC", "ND"), ("C++", "C"),
        ("female", "male"), ("abnormal", "normal"), ("atypical", "typical"), ("bear", "pear"),
        ("rat", "cat"), ("Zambia", "Gambia"), ("northwest", "northeast"), ("青森県", "青森市"),
        (">50K", "<50K"), ("1-2", "12"), ("E11", "E10"), ("ARG", "AFG"), ("FuseS", "FuseA"),
    ],
)  # fmt: skip
def test_distinct_label_is_not_a_typo(label, known_labels):
    assert find_intended_label(label, ["other", "another", known_labels]) is None


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([*FRUIT["kind"][:19], "plmu"], 'row 19, .*"plmu", in 1 row, .* typo for "plum"'),
        (["quince"] * 19 + ["qunice"], 'typo for "quince"'),
        (FRUIT["kind"].map({"fig": 0, "plum": 1}), 'found only "0", "1"'),
        ([0] * 20, 'found only "0"'),
        (FRUIT["kind"].map({"fig": "Feige", "plum": "Pflaume"}), "expected the model's labels"),
    ],
)
def test_add_rejects_suspect_labels_unless_forced(trained, labels, message):
    with pytest.raises(TableError, match=message):
        knnserve.add(trained, FRUIT.assign(kind=labels))
    assert len(knnserve.add(trained, FRUIT.assign(kind=labels), force=True).rows) == 20


@pytest.mark.parametrize("labels", [["quince"] * 20, [*FRUIT["kind"][:19], "quince"]])
def test_new_class_is_accepted(trained, labels):
    assert knnserve.add(trained, FRUIT.assign(kind=labels)).model.labels[-1] == "quince"


@pytest.mark.parametrize(
    ("known_labels", "new_labels"),
    [(["class_1", "class_2"], ["class_3", "class_4"]), (list("abcdefghij"), ["quince", "pear"])],
)
def test_multiple_new_classes_are_accepted(known_labels, new_labels):
    model = train_quick_model(make_blobs_table([100, 100]).assign(y=np.resize(known_labels, 200)))
    updated = knnserve.add(
        model, make_blobs_table([10, 10], seed=1).assign(y=np.resize(new_labels, 20))
    )
    assert updated.model.labels == sorted(known_labels + new_labels)


def test_add_rejects_rare_label_that_would_suspend_threshold():
    frame = make_blobs_table([80, 20]).assign(y=lambda rows: (rows["y"] == "b") * 1)
    batch = make_blobs_table([5, 5], seed=1).assign(y=[0, 1] * 4 + [0, 11])
    with pytest.raises(TableError, match=r'found "11" in only 1 row.* threshold of 0.2'):
        knnserve.add(train_quick_model(frame, threshold=0.2), batch)


@pytest.mark.parametrize(
    "factors", [100, 10, 0.001, [100] + [1] * 24, [100] * 10 + [1] * 15, [0] * 15 + [0.01] * 10]
)
def test_add_rejects_target_unit_mismatch_unless_forced(price_model, factors):
    batch = HOUSES.assign(price=HOUSES["price"] * factors)
    with pytest.raises(TableError, match=r'"price": expected a target near .* Convert the values'):
        knnserve.add(price_model, batch)
    assert len(knnserve.add(price_model, batch, force=True).rows) == 25


@pytest.mark.parametrize(
    "batch",
    [
        make_regression_table(2000, seed=1).nlargest(25, "price"),
        make_regression_table(2000, seed=1).nsmallest(25, "price"),
        HOUSES.assign(price=HOUSES["price"] * 2),
        HOUSES.assign(price=0.0),
        HOUSES.assign(area=HOUSES["area"] + 500, price=HOUSES["price"] + 6000),
    ],
    ids=["highest", "lowest", "inflated", "zero", "larger_houses"],
)
def test_extreme_targets_in_the_same_unit_are_accepted(price_model, batch):
    assert len(knnserve.add(price_model, batch).rows) == 25


def test_category_limit_applies_even_with_force(trained):
    batch = make_fruit_table(998, first_id=300).assign(
        soil=[f"soil {index}" for index in range(998)]
    )
    with pytest.raises(TooLargeError, match=r'"soil": expected at most 1,000 .* found 1,001'):
        knnserve.add(trained, batch, force=True)
    assert len(knnserve.add(trained, batch[:997]).model.schema.features[-1].categories) == 1000


def test_total_category_limit_applies():
    names = list("pqrst")
    model = train_quick_model(
        make_blobs_table([30, 30]).assign(**dict.fromkeys(names, ["u", "v"] * 30)), keep=names
    )
    categories = pd.Series(range(900)).map("category {}".format)
    with pytest.raises(TooLargeError, match="at most 4,000 numeric features and categories"):
        knnserve.add(
            model, make_blobs_table([450, 450], seed=1).assign(**dict.fromkeys(names, categories))
        )
