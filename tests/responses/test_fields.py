"""Tests that one field definition produces the field in every output format."""

import numpy as np

import knnserve
from knnserve.responses import fields, rendering
from knnserve.responses.json_schema import BOOLEAN
from tests.support import WINE_SAMPLE


def test_field_renders_as_json_schema_tensor_and_column(wine_file):
    model = knnserve.load(wine_file)
    field = fields.create_scalar_field(
        "flag",
        "An optional field.",
        BOOLEAN,
        lambda batch: np.array([True, False]),
        is_present=lambda batch: len(batch.values) == 2,
    )
    values = np.array([[*WINE_SAMPLE.values()]] * 2)
    batch = rendering.ScoredBatch(model, values, model.predict_batch(values), None, None)
    encoder = rendering.JsonEncoder(model, exposes_rows=False)
    render = rendering.create_json_renderer([field], encoder)

    assert render(batch) == [{"flag": True}, {"flag": False}]
    assert rendering.list_tensors([field], model)["flag"](batch).tolist() == [[True], [False]]
    ((name, column),) = rendering.render_columns([field], batch)
    assert (name, [column.dictionary[code] for code in column.codes]) == ("flag", [True, False])
    schema = rendering.describe_fields([field], model)
    assert (schema["properties"]["flag"]["type"], schema["required"]) == ("boolean", [])

    batch.values = values[:1]
    assert render(batch) == [{}]
    assert rendering.render_columns([field], batch) == []
