import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.errors import GateError

BATCH_SIZE = 100


def make_table(class_count, row_count, seed):
    """Return rows whose target is a noisy function of two features. 0 classes means regression."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["a", "b"])
    score = frame["a"] + frame["b"] + rng.normal(0, 0.7, row_count)
    return frame.assign(y=pd.qcut(score, class_count, labels=False) if class_count else score)


@pytest.fixture(scope="module", params=[0, 2, 4], ids=["regression", "binary", "multiclass"])
def model_and_rows(request):
    model = knnserve.train(make_table(request.param, 800, 0), "y", search="quick", k=15).model
    return model, make_table(request.param, 1000, 1)


def test_corrections_are_accepted(model_and_rows):
    model, rows = model_and_rows
    residuals = (model.predict(rows) - rows["y"]).abs()
    errors = rows[residuals > 0] if model.classes else rows.loc[residuals.nlargest(100).index]
    updated = knnserve.add(model, errors[:BATCH_SIZE])
    assert not updated.evaluation["beats_baseline"] or not model.classes
    assert len(updated.rows) == BATCH_SIZE


def test_shuffled_labels_are_rejected(model_and_rows):
    model, rows = model_and_rows
    batch = rows[:BATCH_SIZE]
    with pytest.raises(GateError, match="do not look like corrections"):
        knnserve.add(model, batch.assign(y=np.random.default_rng(0).permutation(batch["y"])))


def test_reversed_labels_are_rejected(model_and_rows):
    model, rows = model_and_rows
    batch = rows[:BATCH_SIZE]
    with pytest.raises(GateError, match="do not look like corrections"):
        knnserve.add(model, batch.assign(y=max(len(model.classes) - 1, 0) - batch["y"]))


@pytest.fixture(scope="module")
def imbalanced_model_and_rows():
    """Return a model whose baseline is too accurate for shuffled labels to score clearly worse."""
    table = make_table(0, 3000, 0)
    table = table.assign(y=table["y"] > table["y"].quantile(0.85))
    return knnserve.train(table[:1000], "y", search="quick", k=15).model, table[1000:]


def test_shuffled_labels_are_rejected_despite_dominant_class(imbalanced_model_and_rows):
    model, rows = imbalanced_model_and_rows
    batch = rows[:BATCH_SIZE]
    assert len(knnserve.add(model, batch).rows) == BATCH_SIZE
    with pytest.raises(GateError, match="no better than its baseline"):
        knnserve.add(model, batch.assign(y=np.random.default_rng(0).permutation(batch["y"])))


@pytest.mark.parametrize("row_count", [100, 300])
@pytest.mark.parametrize("selection", ["random", "uncertain"])
def test_correct_labels_are_accepted(model_and_rows, selection, row_count):
    model, rows = model_and_rows
    if selection == "uncertain":
        rows = rows.iloc[np.argsort((rows["a"] + rows["b"]).abs())]
    assert len(knnserve.add(model, rows[:row_count]).rows) == row_count
