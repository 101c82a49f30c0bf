"""The stored names of a model's arrays and steps. These arrays are little-endian float64."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from knnserve.inference.residuals import NO_RESIDUAL_MODEL, ResidualModel
from knnserve.inference.state import ModelState
from knnserve.persistence.text_codec import drop_encoded_texts
from knnserve.transforms.steps import (
    AppendIndicators,
    DateComponents,
    Impute,
    Linear,
    Lookup,
    OneHot,
    Relu,
    RemapCategories,
    Scale,
    Transform,
)
from knnserve.transforms.wide_steps import AppendColumns, Normalize, SelectColumns
from knnserve.utils.arrays import FloatArray

#: These exist only for, in order: added rows, classification, regression and text features.
_OPTIONAL_CALIBRATION_NAMES = "added", "abstention", "predictions", "unknown_texts"
_CALIBRATION_NAMES = "counts", "parameters", "scores", *_OPTIONAL_CALIBRATION_NAMES


def encode_arrays(state: ModelState) -> dict[str, FloatArray]:
    """Return every array of `state` by its stored name, in the stored order."""
    arrays = {
        "reference": drop_encoded_texts(state.definition.schema, state.reference_values),
        "targets": state.targets,
        "rows": state.row_numbers,
        "remoteness": state.outlier_scores,
        **_encode_calibration(state.calibration),
        **_encode_residual_model(state.residual_model),
    }
    arrays |= {
        f"kept/{index}": column.numeric_values
        for index, column in enumerate(state.metadata_columns)
    }
    for index, step in enumerate(state.embedding.steps):
        arrays |= {f"space/{index}/{name}": array for name, array in encode_step(step)[1].items()}
    return {name: np.ascontiguousarray(array, dtype="<f8") for name, array in arrays.items()}


def decode_arrays(
    buffers: Mapping[str, bytes], shapes: Mapping[str, Sequence[int]]
) -> dict[str, FloatArray]:
    """Return a writable array in native byte order for each name in `shapes`."""
    return {
        name: np.frombuffer(buffers[name], "<f8").reshape(shape).astype(np.float64)
        for name, shape in shapes.items()
    }


def _encode_calibration(calibration: Mapping[str, FloatArray]) -> dict[str, FloatArray]:
    if unknown_names := calibration.keys() - set(_CALIBRATION_NAMES):
        raise ValueError(
            f"cannot serialise calibration: unknown array names {sorted(unknown_names)}"
        )
    return {
        f"calibration/{name}": calibration[name]
        for name in _CALIBRATION_NAMES
        if name in calibration or name not in _OPTIONAL_CALIBRATION_NAMES
    }


def decode_calibration(arrays: Mapping[str, FloatArray]) -> dict[str, FloatArray]:
    """Return the calibration arrays among a file's `arrays`, by their in-memory keys."""
    return {
        name: arrays[f"calibration/{name}"]
        for name in _CALIBRATION_NAMES
        if f"calibration/{name}" in arrays or name not in _OPTIONAL_CALIBRATION_NAMES
    }


def _encode_residual_model(model: ResidualModel) -> dict[str, Any]:
    if not len(model.column_indices):
        return {}
    return {
        "residuals/columns": model.column_indices,
        "residuals/standardization": model.standardization,
        "residuals/coefficients": model.coefficients,
        "residuals/scale": [model.score_scale],
    }


def decode_residual_model(arrays: Mapping[str, FloatArray]) -> ResidualModel:
    """Return the residual model among a file's `arrays`. Formats 1 and 2 have none."""
    if "residuals/columns" not in arrays:
        return NO_RESIDUAL_MODEL
    return ResidualModel(
        column_indices=arrays["residuals/columns"].astype(np.int64),
        standardization=arrays["residuals/standardization"],
        coefficients=arrays["residuals/coefficients"],
        score_scale=arrays["residuals/scale"].item(),
    )


def encode_step(step: Transform) -> tuple[str, dict[str, Any]]:
    """Return the stored name of `step`, and its arrays by their stored names."""
    if isinstance(step, Impute):
        return "fill", {"fills": step.fill_values, "flagged": step.indicator_columns}
    if isinstance(step, OneHot):
        return "one_hot", {"sizes": step.category_counts}
    if isinstance(step, Scale):
        return "scale", {"centre": step.center, "factor": step.factor}
    if isinstance(step, Linear):
        return "linear", {"matrix": step.matrix}
    if isinstance(step, Lookup):
        return "lookup", {
            "sizes": step.category_counts,
            "counts": step.knot_counts,
            "knots": step.knots,
            "table": step.table,
        }
    if isinstance(step, Relu):
        return "rectify", {"floors": step.lower_bounds}
    if isinstance(step, RemapCategories):
        return "recode", {"sizes": step.category_counts, "codes": step.codes}
    if isinstance(step, AppendIndicators):
        return "own_axes", {
            "columns": step.column_indices,
            "positions": step.category_codes,
            "lengths": step.indicator_scales,
            "width": step.input_width,
        }
    if isinstance(step, DateComponents):
        return "calendar", {
            "kinds": step.component_types,
            "columns": step.column_indices,
            "ticks": step.tick_seconds,
            "periods": step.periods,
            "origins": step.origins,
            "ceilings": step.upper_bounds,
            "width": step.input_width,
        }
    if isinstance(step, SelectColumns):
        return "select", {"columns": step.column_indices, "width": step.input_width}
    if isinstance(step, AppendColumns):
        return "append", {"columns": step.column_indices, "width": step.input_width}
    if isinstance(step, Normalize):
        return "normalize", {"starts": step.starts, "stops": step.stops, "width": step.input_width}
    raise TypeError(f"cannot serialise step: unsupported transform type {type(step).__name__}")


def decode_step(name: str, arrays: Mapping[str, Any]) -> Transform:
    """Build the step that `encode_step` returned `name` and `arrays` for."""
    match name:
        case "fill":
            return Impute(fill_values=arrays["fills"], indicator_columns=arrays["flagged"])
        case "one_hot":
            return OneHot(category_counts=arrays["sizes"])
        case "scale":
            return Scale(center=arrays["centre"], factor=arrays["factor"])
        case "linear":
            return Linear(matrix=arrays["matrix"])
        case "lookup":
            return Lookup(
                category_counts=arrays["sizes"],
                knot_counts=arrays["counts"],
                knots=arrays["knots"],
                table=arrays["table"],
            )
        case "rectify":
            return Relu(lower_bounds=arrays["floors"])
        case "recode":
            return RemapCategories(category_counts=arrays["sizes"], codes=arrays["codes"])
        case "own_axes":
            return AppendIndicators(
                column_indices=arrays["columns"],
                category_codes=arrays["positions"],
                indicator_scales=arrays["lengths"],
                input_width=arrays["width"],
            )
        case "calendar":
            return DateComponents(
                component_types=arrays["kinds"],
                column_indices=arrays["columns"],
                tick_seconds=arrays["ticks"],
                periods=arrays["periods"],
                origins=arrays["origins"],
                upper_bounds=arrays["ceilings"],
                input_width=arrays["width"],
            )
        case "select":
            return SelectColumns(column_indices=arrays["columns"], input_width=arrays["width"])
        case "append":
            return AppendColumns(column_indices=arrays["columns"], input_width=arrays["width"])
        case "normalize":
            return Normalize(
                starts=arrays["starts"], stops=arrays["stops"], input_width=arrays["width"]
            )
    raise ValueError(f"unknown step name {name!r}")


def decode_steps(names: Sequence[str], arrays: Mapping[str, FloatArray]) -> tuple[Transform, ...]:
    """Build the steps called `names` from a file's `arrays`."""
    steps = []
    for index, name in enumerate(names):
        prefix = f"space/{index}/"
        keys = [key for key in arrays if key.startswith(prefix)]
        steps.append(decode_step(name, {key.removeprefix(prefix): arrays[key] for key in keys}))
    return tuple(steps)
