"""Tests that updates identify a card's notes and retraining reasons without text matching."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd

import knnserve
from knnserve.persistence import format2, format3
from knnserve.persistence.restricted_unpickler import read_object_states
from knnserve.provenance import is_same_card
from knnserve_training.updates.retraining import RETRAINING_MESSAGES
from tests.support import REPOSITORY_ROOT

#: The text that release 0.2 wrote for each reason.
FORMAT2_REASONS = {
    "new_class": "its space was learned without one of its classes",
    "degraded_score": "it did clearly worse on added rows than on its test rows",
    "changed_rows": "over 25% of its rows have changed",
    "new_categories": "over 5% of its rows have a category that is new to it",
}


def load_format2_model_with_every_reason():
    with (REPOSITORY_ROOT / "tests" / "persistence" / "format2" / "classification.joblib").open(
        "rb"
    ) as file:
        payload = read_object_states(file)[-1]["knnserve_"]
    header, messages = json.loads(payload["header"]), list(FORMAT2_REASONS.values())
    header["card"]["updates"]["retraining_due"] = messages
    header["card"]["notes"].insert(0, f"Retraining is due: {'; '.join(messages)}.")
    payload["header"] = json.dumps(header)
    payload["checksum"] = format3.compute_checksum(payload)
    return knnserve.Model(*format2.read_payload(payload))


def remove_first_row(model):
    return knnserve.remove(model, row=[int(model.state.row_numbers[0])])


def test_format2_notes_are_converted_to_history():
    model = load_format2_model_with_every_reason()
    history, notes = model.state.update_history, model.card["notes"]
    assert history.retraining_reasons == tuple(FORMAT2_REASONS)
    assert history.update_notes == (notes[0], notes[-1])


def test_update_replaces_the_notes_and_reasons_of_a_format2_card():
    model = load_format2_model_with_every_reason()
    updated = remove_first_row(model)
    # The other reasons are derived from the rows, which do not support them.
    assert updated.retraining_due == [RETRAINING_MESSAGES["degraded_score"]]
    first_note, *training_notes, last_note = updated.card["notes"]
    assert training_notes == model.card["notes"][1:-1]
    assert (
        first_note
        == f"Retraining is due: {RETRAINING_MESSAGES['degraded_score']}. Run `knnserve train`."
    )
    assert "rows added: 20; removed: 2." in last_note


def test_update_replaces_notes_regardless_of_text():
    model = remove_first_row(load_format2_model_with_every_reason()).model
    notes = ("Reworded warning.", *model.card["notes"][1:-1], "Reworded summary.")
    history = replace(model.state.update_history, update_notes=(notes[0], notes[-1]))
    card = model.card | {"notes": list(notes)}
    card["updates"] = card["updates"] | {"retraining_due": ["reworded reason"]}
    reworded_model = knnserve.Model(replace(model.state, update_history=history), card)
    assert is_same_card(remove_first_row(reworded_model).card, remove_first_row(model).card)


def test_remove_erases_a_quoted_value_from_the_card_and_the_history(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).random((200, 2)), columns=["x", "y"])
    table.loc[7, "x"], path = 9999999, tmp_path / "model.joblib"
    knnserve.train(table, "y", search="quick", all_rows=True).save(path)
    assert b"9999999 in row 7" in path.read_bytes()
    knnserve.remove(knnserve.load(path), row=[7]).save(path)
    assert b"9999999 in row 7" not in path.read_bytes()
