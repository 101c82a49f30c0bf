"""How a model's embedding treats a missing number or category, for the page's notice."""

import numpy as np

from knnserve.model import Model
from knnserve.responses.json_schema import JsonObject
from knnserve.schema.categorical import UNKNOWN_CATEGORY, CategoricalFeature
from knnserve.schema.numeric import NumericFeature
from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import Impute


def describe_missing_treatments(model: Model) -> dict[str, JsonObject]:
    """Return the `fill_value` of each nullable number and `missing_treatment` of each category."""
    descriptions: dict[str, JsonObject] = {}
    for feature, columns in zip(model.schema.features, model.schema.slices, strict=True):
        if not feature.nullable or not isinstance(feature, NumericFeature | CategoricalFeature):
            continue
        if (fill_value := _find_fill_value(model, columns.start)) is None:
            continue
        if isinstance(feature, NumericFeature):
            descriptions[feature.name] = {"fill_value": fill_value}
        else:
            treatment = "unknown" if fill_value == UNKNOWN_CATEGORY else "category"
            descriptions[feature.name] = {"missing_treatment": treatment}
    return descriptions


def _find_fill_value(model: Model, column_index: int) -> float | None:
    """Return the value that the embedding imputes in `column_index`, if it imputes one."""
    steps = model.state.embedding.steps
    for step_index, step in enumerate(steps):
        if isinstance(step, Impute):
            # The preceding steps may move the column, so a NaN is traced through them.
            probe = np.nan_to_num(model.schema.default_values)[None]
            probe[0, column_index] = np.nan
            if step_index:
                probe = Embedding(steps[:step_index]).transform(probe)
            return next(iter(step.fill_values[np.isnan(probe[0])].tolist()), None)
    return None
