"""Tests that the saved Pipeline runs without knnserve and matches the model's predictions."""

import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.io import read_table
from knnserve_training.columns import ColumnOptions, build_dataset
from knnserve_training.export.sklearn_pipeline import check_pipeline_agreement
from knnserve_training.settings import EMBEDDING_NAMES, TrainingSettings
from knnserve_training.trainer import train_model
from tests.support import make_mixed_table
from tests.training.support import make_blobs_table, select_held_out_rows, train_quick_model

STANDALONE_SCRIPT = """
import json, sys
sys.modules.update(dict.fromkeys(["knnserve", "knnserve_training"]))  # Importing one now fails.
import joblib, pandas
print(json.dumps(joblib.load("model.joblib").predict(pandas.read_csv("table.csv")).tolist()))
"""


def make_ambiguous_table():
    """Return a table with values that pandas and knnserve parse differently by default."""
    frame, rng = make_mixed_table(), np.random.default_rng(1)

    def sample_cells(*cells):
        return rng.choice(np.array(cells, dtype=object), len(frame))

    return frame.assign(
        flag=sample_cells("true", "false", ""),
        code=sample_cells("1", "2", "3", ""),
        colour=sample_cells("red", "blue", "?", "NA"),
        depth=sample_cells("?", *np.arange(0.5, 30)),
        zone=sample_cells("007", "012"),
        garage=sample_cells("None", "attached", "detached"),
    )


def test_saved_pipeline_predicts_from_csv_without_knnserve(tmp_path):
    make_ambiguous_table().to_csv(tmp_path / "table.csv", index=False)
    column_options = ColumnOptions(target="kind", categorical=["grade", "code", "zone"])
    dataset = build_dataset(read_table(tmp_path / "table.csv"), column_options)
    train_model(dataset, TrainingSettings("quick", k=[5], space=["learned"])).save(
        tmp_path / "model.joblib"
    )
    command = [sys.executable, "-W", "error", "-W", "ignore:Downcasting", "-c", STANDALONE_SCRIPT]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stderr == ""
    model = knnserve.load(tmp_path / "model.joblib")
    assert len(model.schema.names) == 12
    expected = model.classes_[model.predict_batch(dataset.values).predictions]
    assert json.loads(result.stdout) == expected.tolist()


def test_pipeline_accepts_boolean_strings():
    frame = make_blobs_table([40, 40]).assign(owner=["TRUE", "FALSE"] * 40)
    trained = train_quick_model(frame)
    assert trained.pipeline.predict(frame).tolist() == trained.model.predict(frame).tolist()


@pytest.mark.parametrize("embedding_name", EMBEDDING_NAMES)
def test_pipeline_distances_match_model_for_each_embedding(embedding_name):
    frame = make_mixed_table().rename(columns={"kind": "y"})
    trained = train_quick_model(frame, space=embedding_name, categorical=["grade"])
    test_frame = pd.read_csv(io.StringIO(select_held_out_rows(trained, frame).to_csv()))
    pipeline_distances = trained.pipeline[-1].kneighbors(
        trained.pipeline[:-1].transform(test_frame)
    )[0]
    assert pipeline_distances == pytest.approx(trained.model.kneighbors(test_frame)[0], abs=1e-6)
    learned_step_names = {"linear", "scale_2"} & trained.pipeline.named_steps.keys()
    assert bool(learned_step_names) == (embedding_name not in ("standard", "unscaled"))


@pytest.mark.parametrize("embedding_name", ["weighted", "blended"])
def test_embedding_reduces_dimensions_of_wide_table(embedding_name):
    trained = train_quick_model(
        make_blobs_table([40, 40], feature_count=600, class_separation=6), space=embedding_name
    )
    assert trained.pipeline[-1].n_features_in_ < 600
    assert max(trained.card["features"], key=lambda feature: feature["weight"])["name"] == "x0"


@pytest.mark.parametrize("classes", [[False, True], [-3, 10], [0.5, 1.5], ["007", "NA"]])
def test_pipeline_preserves_class_types(classes):
    frame = make_blobs_table([30, 30])
    frame["y"] = frame["y"].map(dict(zip("ab", classes, strict=True)))
    trained = train_quick_model(frame, task="classification", k=3)
    assert trained.pipeline.classes_.tolist() == trained.model.classes
    assert trained.pipeline.predict(frame).tolist() == trained.model.predict(frame).tolist()


def test_missing_numbers_are_imputed_with_reference_median():
    frame = make_blobs_table([50, 50])
    frame.loc[::7, "x1"] = np.nan
    trained = train_quick_model(frame)
    state = trained.model.state
    assert state.embedding.steps[0].fill_values[1] == frame["x1"][state.row_numbers].median()
    nullable = [feature["nullable"] for feature in trained.card["features"]]
    assert nullable == [False, True, False, False]


def test_missing_category_is_encoded_as_separate_category():
    frame = make_blobs_table([60, 30, 30], class_separation=0)
    frame["pool"] = frame["y"].map({"a": "good", "b": "poor", "c": None})
    trained = train_quick_model(frame[["pool", "x0", "y"]], k=3, keep=["pool"])
    samples = pd.DataFrame({"pool": ["good", "poor", None], "x0": 0.0})
    assert trained.model.predict(samples).tolist() == ["a", "b", "c"]
    assert trained.pipeline.predict(samples).tolist() == ["a", "b", "c"]


def test_agreement_check_detects_modified_pipeline():
    trained = knnserve.train()
    trained.pipeline["scale"].scale_[0] *= 1.01
    with pytest.raises(RuntimeError, match="disagree"):
        check_pipeline_agreement(trained.pipeline, trained.model)
