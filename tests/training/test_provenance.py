import json

import numpy as np
import pytest
from sklearn.datasets import load_iris

import knnserve
from knnserve.provenance import get_absorbed_revision, get_origin, is_same_card
from tests.support import REPOSITORY_ROOT

IRIS = load_iris(as_frame=True).frame


@pytest.fixture(scope="module")
def trained():
    return knnserve.train(IRIS[::2], "target", search="quick", seed=np.int64(7), k=[3], gap=-999)


def test_card_records_the_seed_and_options_as_json(trained):
    options = json.loads(json.dumps(trained.card))["provenance"]["options"]
    expected = {"seed": 7, "k": [3], "target": "target", "gap": ["-999"], "all_rows": True}
    assert options.items() >= expected.items()


def test_identical_training_differs_only_in_creation_time(trained):
    card = knnserve.train(IRIS[::2], "target", search="quick", seed=7, k=3, gap=-999).card
    card["provenance"]["created_at"] = "2000-01-01T00:00:00Z"
    assert card != trained.card
    assert is_same_card(card, trained.card)


def test_origin_depends_on_the_rows_and_not_on_the_seed(trained):
    same_rows = knnserve.train(IRIS[::2], "target", search="quick").card
    other_rows = knnserve.train(IRIS[1::2], "target", search="quick").card
    assert get_origin(same_rows) == get_origin(trained.card) != get_origin(other_rows)
    assert not is_same_card(same_rows, trained.card)


def test_update_keeps_the_origin_and_names_its_parent(trained):
    card = knnserve.add(trained, IRIS[1::2]).card
    assert get_origin(card) == get_origin(trained.card)
    assert card["provenance"]["parent_version"] == trained.card["version"]
    assert get_absorbed_revision(card, "store") == 0


def test_update_of_a_format_2_file_keeps_its_origin():
    model = knnserve.load(REPOSITORY_ROOT / "tests/persistence/format2/regression.joblib")
    card = knnserve.remove(model, row=int(model.state.row_numbers[0])).card
    assert get_origin(card) == get_origin(model.card)
    assert card["provenance"]["options"] is None
