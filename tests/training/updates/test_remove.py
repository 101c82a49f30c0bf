"""Removing rows from a model with `knnserve.remove`, and erasing their values from its file."""

import joblib
import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve import KnnserveError
from knnserve.transforms.embedding import Embedding
from knnserve_training.settings import EMBEDDING_NAMES
from tests.support import REPOSITORY_ROOT
from tests.training.support import (
    make_blobs_table,
    make_fruit_table,
    make_linear_table,
    train_quick_model,
)


def iterate_byte_patterns(row):
    """Yield each value of `row` in every byte encoding that a model file could use."""
    for cell in row.dropna():
        if isinstance(cell, str):
            yield cell.encode()
        else:
            yield from (np.float64(cell).tobytes(), f"{cell:.12g}"[:10].encode())


@pytest.mark.parametrize("embedding_name", EMBEDDING_NAMES)
def test_remove_erases_row_values_from_file(embedding_name, tmp_path):
    frame, path = make_fruit_table(), tmp_path / "model.joblib"
    unique_values = {
        "farm": "farm-secret",
        "mass": 131.4159265358,
        "soil": "Moondust",
        "kind": "quince",
    }
    frame.loc[7, list(unique_values)] = list(unique_values.values())
    frame.loc[8, ["soil", "farm"]] = "MOONDUST", "farm-secret"
    options = {"id": "tag", "group": "farm", "show": ["note", "mass"], "keep": "mass"}
    original = knnserve.train(frame, "kind", search="quick", space=embedding_name, **options)
    fill_values = original.model.state.embedding.steps[0].fill_values
    # The row nearest to each median is removed too, because it may equal the imputation value.
    median_indices = [
        (frame[name] - fill_values[index]).abs().idxmin()
        for index, name in enumerate(["mass", "sugar"])
    ]
    removed_rows = frame.loc[
        [7, 8, frame["sugar"].idxmax(), frame["sugar"].idxmin(), *median_indices]
    ]
    unique_patterns = {
        pattern for _, row in removed_rows.iterrows() for pattern in iterate_byte_patterns(row)
    }
    unique_patterns -= {
        pattern
        for _, row in frame.drop(removed_rows.index).iterrows()
        for pattern in iterate_byte_patterns(row)
    }
    original.save(path)
    assert sum(pattern in path.read_bytes() for pattern in unique_patterns) > 25

    updated = knnserve.remove(original, removed_rows["tag"])
    updated.save(path)
    assert [pattern for pattern in unique_patterns if pattern in path.read_bytes()] == []
    model, remaining_rows = knnserve.load(path), frame.drop(removed_rows.index)
    assert (updated.rows, model.labels) == (sorted(set(removed_rows.index)), ["fig", "plum"])
    np.testing.assert_array_equal(
        model.kneighbors(remaining_rows.dropna(), 1)[1][:, 0], remaining_rows.dropna().index
    )
    stored_points = joblib.load(path)[-1]._fit_X
    np.testing.assert_allclose(
        stored_points, model.embed_values(model.state.reference_values), atol=1e-9
    )
    assert "still reflect" in " ".join(updated.notes)
    knnserve.write_report(model, tmp_path / "report.html")


def test_remove_erases_knots_of_neural_embedding():
    frame = make_linear_table(200)
    # The z-score is about 7. A much larger value would be clipped instead of becoming a knot.
    frame.loc[0, "x0"] = 3.0
    original = train_quick_model(frame, space="neural", all_rows=True).model

    def get_lookup_inputs_and_knots(model, values):
        steps = model.state.embedding.steps
        index = [step.name for step in steps].index("lookup")
        return Embedding(steps[:index]).transform(values), steps[index].knots

    lookup_inputs, knots = get_lookup_inputs_and_knots(original, original.state.reference_values)
    is_knot = np.isin(lookup_inputs, knots).any(axis=1)
    assert 0 in original.state.row_numbers[is_knot]
    model = knnserve.remove(original, row=original.state.row_numbers[is_knot]).model
    knots = get_lookup_inputs_and_knots(model, model.state.reference_values)[1]
    assert not np.isin(lookup_inputs[is_knot], knots).any()
    assert np.abs((knots + 5e5) % 1e6 - 5e5).max() < 5
    old_points, new_points = (
        version.embed_values(model.state.reference_values) for version in (original, model)
    )
    assert np.abs(new_points - old_points).mean() < 0.02 * old_points.std(axis=0).mean()
    assert model.tolerating("limits").predict_table(frame[:1])["novelty"][0] > 0.98


def test_removing_added_rows_restores_neighbors(trained):
    new_rows = make_fruit_table(20, first_id=300).assign(soil="peat")
    updated = knnserve.remove(knnserve.add(trained, new_rows), new_rows["tag"])
    samples = make_fruit_table(50, first_id=900).dropna()
    np.testing.assert_array_equal(
        updated.model.kneighbors(samples), trained.model.kneighbors(samples)
    )
    assert updated.card["features"] == trained.card["features"]
    assert knnserve.add(updated, new_rows).rows[0] == 320


def test_remove_by_row_number_caps_k_at_row_count():
    original = train_quick_model(make_blobs_table([20, 20]), k=15, all_rows=True)
    model = knnserve.remove(original, row=range(28)).model
    assert (model.k, sorted(model.state.row_numbers)) == (12, list(range(28, 40)))
    assert model.predict_table(make_blobs_table([2, 2]), proba=True)["prediction"].notna().all()
    with pytest.raises(KnnserveError, match="has no ID column"):
        knnserve.remove(original, "a")
    with pytest.raises(KnnserveError, match="2 distinct targets to remain"):
        knnserve.remove(original, row=range(35))


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"id": ["tag-00001", "TAG-00002"]}, 'no rows were removed.*Did you mean "tag-00002"'),
        ({"row": 300}, 'no row "300"'),
        ({}, "expected the rows"),
    ],
)
def test_remove_rejects_unknown_or_empty_selection(trained, selection, message):
    with pytest.raises(KnnserveError, match=message):
        knnserve.remove(trained, **selection)


def test_remove_erases_only_category_of_checkbox_feature():
    frame = make_blobs_table([30, 30]).assign(ticked=pd.Series({3: "yes-ticked", 4: "yes-ticked"}))
    model = knnserve.remove(
        train_quick_model(frame, all_rows=True, keep="ticked"), row=[3, 4]
    ).model
    assert "yes-ticked" not in str(model.card)
    assert len(model.predict(frame[10:40])) == 30


def test_remove_by_id_accepts_format_1(tmp_path):
    original = knnserve.load(
        REPOSITORY_ROOT / "tests" / "persistence" / "format1" / "classification.joblib"
    )
    row_id = original.state.id_column[5]
    knnserve.remove(original, row_id).save(tmp_path / "model.joblib")
    assert row_id.encode() not in (tmp_path / "model.joblib").read_bytes()
    model = knnserve.load(tmp_path / "model.joblib")
    assert len(model.state.row_numbers) == len(original.state.row_numbers) - 1
    with pytest.raises(KnnserveError, match="Retrain on"):
        knnserve.add(model, make_fruit_table(1))
