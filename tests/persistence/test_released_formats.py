"""Model files of each released format. They represent users' files, so never regenerate them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import knnserve

FIXTURE_DIRECTORY = Path(__file__).parent
TASKS = ["classification", "regression"]


def load_released_model(directory, task):
    recorded = json.loads(
        (FIXTURE_DIRECTORY / directory / f"{task}.json").read_text(encoding="utf-8")
    )
    return knnserve.load(FIXTURE_DIRECTORY / directory / f"{task}.joblib"), recorded


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("directory", ["format1", "format2"])
def test_released_file_reproduces_recorded_predictions(directory, task):
    model, recorded = load_released_model(directory, task)
    assert model.card == recorded["card"]
    batch = model.predict_batch(
        model.sample_validator.decode_mappings(recorded["samples"]), coverage=0.8, neighbor_count=5
    )
    for name, expected in recorded["answers"].items():
        np.testing.assert_allclose(getattr(batch, name), expected, rtol=1e-12, err_msg=name)


@pytest.mark.parametrize("task", TASKS)
def test_format2_file_has_metadata_columns(task):
    model, recorded = load_released_model("format2", task)
    columns = [
        [column.spec.name, column.spec.role, *list(column)[:3]]
        for column in model.state.metadata_columns
    ]
    assert columns == recorded["kept"]


def test_format2_model_decodes_sentinels():
    model, _ = load_released_model("format2", "classification")
    with_sentinels = pd.DataFrame({"dose": ["<LOD", "ND"], "ward": "north", "smoker": True})
    with_numbers = with_sentinels.assign(dose=[0.15, np.nan])
    np.testing.assert_array_equal(model.kneighbors(with_sentinels), model.kneighbors(with_numbers))
