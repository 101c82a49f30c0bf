"""Tests of `knnserve.train`, `knnserve.evaluate` and `Trained`."""

import numpy as np
import pytest

import knnserve
from tests.training.support import (
    has_note,
    make_blobs_table,
    make_linear_table,
    select_held_out_rows,
    train_quick_model,
)


@pytest.mark.parametrize(
    "frame",
    [make_blobs_table([60, 40]), make_linear_table(100)],
    ids=["classification", "regression"],
)
def test_train_adds_test_rows_after_evaluation(frame):
    holdout_trained, all_rows_trained = (
        train_quick_model(frame),
        knnserve.train(frame, "y", search="quick"),
    )
    assert all_rows_trained.card["test"] == holdout_trained.card["test"]
    assert (
        holdout_trained.card["rows"]["reference"],
        all_rows_trained.card["rows"]["reference"],
    ) == (85, 100)
    assert not has_note(holdout_trained, "metrics predate")
    assert has_note(all_rows_trained, "metrics predate")
    distances, rows = all_rows_trained.model.kneighbors(frame, 1)
    assert (rows[:, 0].tolist(), distances.max()) == (list(range(100)), 0)
    assert all_rows_trained.pipeline[-1].n_samples_fit_ == 100
    assert set(all_rows_trained.model.predict_table(frame)["extrapolated"]) == {""}


def test_train_excludes_test_rows_for_wine():
    assert knnserve.train().card["rows"] == {"total": 178, "reference": 151, "test": 27}


def test_evaluate_reproduces_card_metrics_on_test_rows():
    frame = make_blobs_table([60, 40])
    trained = train_quick_model(frame)
    evaluation = knnserve.evaluate(trained.model, select_held_out_rows(trained, frame))
    assert evaluation["confusion"] == trained.card["test"]["confusion"]
    assert evaluation == knnserve.evaluate(trained, select_held_out_rows(trained, frame))


def test_predictions_do_not_depend_on_card():
    frame = make_blobs_table([60, 40])
    model = train_quick_model(frame, k=5).model
    card = model.card | {"selected": {"k": 1}, "features": [], "classes": []}
    modified_model = knnserve.Model(model.state, card)
    np.testing.assert_array_equal(modified_model.predict_proba(frame), model.predict_proba(frame))


def test_repr_html_shows_metrics_and_escapes_names():
    trained = train_quick_model(make_blobs_table([60, 40]).rename(columns={"x0": "<script>"}))
    html = trained._repr_html_()
    assert html == trained.model._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html
    assert f"<td>accuracy</td><td>{trained.card['test']['accuracy']:.4g}</td>" in html


def test_train_keeps_name_with_dot():
    trained = train_quick_model(make_blobs_table([20, 20]), name="churn.v2")
    assert trained.card["name"] == "churn.v2"


def test_write_report_accepts_result_of_train(tmp_path):
    trained = train_quick_model(make_blobs_table([20, 20]))
    knnserve.write_report(trained, tmp_path / "trained.html")
    knnserve.write_report(trained.model, tmp_path / "model.html")
    assert (tmp_path / "trained.html").read_bytes() == (tmp_path / "model.html").read_bytes()
