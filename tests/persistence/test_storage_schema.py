"""Tests that pin the stored key and array names. A failure indicates a file format change."""

import json
from collections import defaultdict
from dataclasses import MISSING, fields, is_dataclass, replace

import numpy as np
import pytest

from knnserve.inference.metadata_columns import ColumnSpec, MetadataColumn
from knnserve.inference.residuals import NO_RESIDUAL_MODEL, ResidualModel
from knnserve.inference.state import (
    AdditionRecord,
    ModelDefinition,
    ModelState,
    RowNote,
    SuspendedThreshold,
    TrainingRecord,
    UpdateHistory,
)
from knnserve.inference.voting import VoteConfig
from knnserve.io.date_parsing import DateFormat
from knnserve.io.sentinels import Sentinels
from knnserve.io.time_zones import TrainingZone
from knnserve.persistence import format3
from knnserve.persistence.feature_codec import decode_feature, encode_feature
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.datetime import DatetimeFeature
from knnserve.schema.numeric import NumericFeature
from knnserve.schema.target import Target
from knnserve.schema.vector import VectorFeature
from knnserve.transforms import steps, wide_steps
from knnserve.transforms.embedding import Embedding

CARD = {"name": "example"}
DATE_FORMAT = DateFormat("dmy", "ms", True, TrainingZone(("Europe/Paris",), (3600,)), 1950)
FEATURES = (
    NumericFeature(
        "year",
        default_value=2.5,
        nullable=True,
        tolerates=("limits",),
        observed=(1, 4),
        limits=(0, 9),
        margin=1.5,
        is_year=True,
    ),
    CategoricalFeature(
        "grade", default_value=1, nullable=True, tolerates=("categories",), categories=(3, 4.5)
    ),
    DatetimeFeature(
        "day",
        default_value=7,
        nullable=True,
        tolerates=("gaps",),
        observed=(5, 8),
        date_format=DATE_FORMAT,
        components=("weekday",),
    ),
)


def make_arrays(*values):
    return [np.array(value, np.float64) for value in values]


#: One step of each type. No two arrays of a step are equal, so swapping them is detected.
STEPS = (
    steps.RemapCategories(*make_arrays([0, 2, 0], [1, 0])),
    steps.DateComponents(*make_arrays([0, 1], [1, 2], [1, 3], [1, 4], [0, 5], [6, 7], [3])),
    steps.Impute(*make_arrays([1, 2], [1])),
    steps.OneHot(*make_arrays([0, 0, 1])),
    steps.Scale(*make_arrays([1, 2, 3], [4, 5, 6])),
    steps.Lookup(*make_arrays([0, 0, 1], [2, 0, 0], [0, 1], [[1], [2], [3]])),
    steps.Relu(*make_arrays([0.5])),
    steps.Linear(*make_arrays([[1, 2]])),
    steps.AppendIndicators(*make_arrays([1], [0], [3], [2])),
    wide_steps.SelectColumns(*make_arrays([2, 0], [3])),
    wide_steps.AppendColumns(*make_arrays([1], [2])),
    wide_steps.Normalize(*make_arrays([0], [2], [3])),
)
#: Every field of every class has a non-default value somewhere in this state.
STATE = ModelState(
    definition=ModelDefinition(
        features=FEATURES,
        ignored_columns=("comment",),
        target=Target("result", "classification", (False, True), ("no", "yes")),
        vote_config=VoteConfig(2, "distance", 1, 0.25, (3, 1), True),
        sentinels=Sentinels(("ND",), ("<LOD",), {"year": 0.5}, ("lap",), ("-999",), (("a", "b"),)),
        validation_policy=("gaps",),
        max_error=0.05,
        outlier_rate=0.02,
    ),
    embedding=Embedding(STEPS),
    reference_values=np.array([[1.0, 0, 5], [4, 1, 8]]),
    targets=np.array([0.0, 1]),
    row_numbers=np.array([3, 9]),
    metadata_columns=(
        MetadataColumn(
            ColumnSpec("sold", "shown", "date", DATE_FORMAT), b"a\0b\0", np.array([5.0, 6])
        ),
    ),
    outlier_scores=np.array([0.1, 0.2]),
    residual_model=ResidualModel(np.array([0]), *make_arrays([[1], [2], [3]], [[4]]), 0.5),
    calibration={
        "counts": np.array([1.0, 1]),
        "parameters": np.array([2.0, 8]),
        "scores": np.array([0.5, 0.75]),
        "added": np.array([[9, 0.75, 0.2]]),
        "abstention": np.array([[9, 0, 1, 0.75, 0, 0.5]]),
        "predictions": np.array([[9, 0, 1.5, 0.5]]),
        "unknown_texts": np.array([0.1]),
    },
    update_history=UpdateHistory(
        first_unfitted_row_number=4,
        additions=(AdditionRecord(9, ((1, "categories"),), ("degraded_score",)),),
        suspended_threshold=SuspendedThreshold(("a", "b"), 1, 0.3),
        retraining_reasons=("new_class", "changed_rows", "new_categories"),
        update_notes=("Updated.",),
        row_notes=(RowNote("Row 3 is extreme.", (3,)),),
        training_record=TrainingRecord(8, {"day": ("weekday",)}, ("day",), '{"rows":[]}'),
    ),
)

STORED_DATE_FORMAT = {
    "order": "dmy",
    "unit": "ms",
    "local": True,
    "time_zone": {"names": ["Europe/Paris"], "offsets": [3600]},
    "first_year": 1950,
}
STORED_DEFINITION = {
    "features": [
        {
            "type": "numeric",
            "name": "year",
            "usual": 2.5,
            "nullable": True,
            "tolerates": ["limits"],
            "observed": [1, 4],
            "limits": [0, 9],
            "margin": 1.5,
            "years": True,
        },
        {
            "type": "categorical",
            "name": "grade",
            "usual": 1,
            "nullable": True,
            "tolerates": ["categories"],
            "categories": [3, 4.5],
        },
        {
            "type": "datetime",
            "name": "day",
            "usual": 7,
            "nullable": True,
            "tolerates": ["gaps"],
            "observed": [5, 8],
            "dates": STORED_DATE_FORMAT,
            "parts": ["weekday"],
        },
    ],
    "ignored": ["comment"],
    "target": {
        "name": "result",
        "task": "classification",
        "classes": [False, True],
        "labels": ["no", "yes"],
    },
    "vote": {
        "k": 2,
        "weights": "distance",
        "positive": 1,
        "threshold": 0.25,
        "cost": [3, 1],
        "is_threshold_tuned": True,
    },
    "markers": {
        "gap": ["ND"],
        "below_limit": ["<LOD"],
        "below_values": {"year": 0.5},
        "durations": ["lap"],
        "not_gap": ["-999"],
        "header_cells": [["a", "b"]],
    },
    "tolerate": ["gaps"],
    "max_error": 0.05,
    "outlier_rate": 0.02,
}
STORED_HISTORY = {
    "first_unfitted_row": 4,
    "additions": [
        {
            "first_row": 9,
            "tolerances": [[1, "categories"]],
            "retraining_reasons": ["degraded_score"],
        }
    ],
    "suspended_threshold": {"classes": ["a", "b"], "positive_index": 1, "threshold": 0.3},
    "retraining_reasons": ["new_class", "changed_rows", "new_categories"],
    "update_notes": ["Updated."],
    "row_notes": [{"text": "Row 3 is extreme.", "rows": [3]}],
    "training": {
        "first_added_row": 8,
        "date_components": {"day": ["weekday"]},
        "selected_dates": ["day"],
        "held_out_rows": '{"rows":[]}',
    },
}
STORED_STEPS = {
    "recode": ["sizes", "codes"],
    "calendar": ["kinds", "columns", "ticks", "periods", "origins", "ceilings", "width"],
    "fill": ["fills", "flagged"],
    "one_hot": ["sizes"],
    "scale": ["centre", "factor"],
    "lookup": ["sizes", "counts", "knots", "table"],
    "rectify": ["floors"],
    "linear": ["matrix"],
    "own_axes": ["columns", "positions", "lengths", "width"],
    "select": ["columns", "width"],
    "append": ["columns", "width"],
    "normalize": ["starts", "stops", "width"],
}


def to_comparable(value):
    """Convert dataclasses and arrays, recursively, to values that `==` compares exactly."""
    if is_dataclass(value):
        return type(value), [to_comparable(getattr(value, field.name)) for field in fields(value)]
    if isinstance(value, dict):
        return {key: to_comparable(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(to_comparable, value))
    return (value.dtype, value.tolist()) if isinstance(value, np.ndarray) else value


def iter_dataclass_instances(value):
    if is_dataclass(value):
        yield value
        value = tuple(getattr(value, field.name) for field in fields(value))
    if isinstance(value, tuple):
        for item in value:
            yield from iter_dataclass_instances(item)


def iter_records(value):
    """Yield each JSON object in a header, except those whose keys are data."""
    if isinstance(value, dict):
        yield value
        value = [
            value[key]
            for key in value
            if key not in ("card", "shapes", "below_values", "date_components")
        ]
    if isinstance(value, list):
        for item in value:
            yield from iter_records(item)


def read_with_header(payload, header):
    payload = payload | {"header": json.dumps(header)}
    return format3.read_payload(payload | {"checksum": format3.compute_checksum(payload)})


@pytest.fixture
def payload():
    return format3.write_payload(STATE, CARD)


def test_stored_keys_are_pinned(payload):
    header = json.loads(payload["header"])
    assert list(payload) == ["format", "header", "arrays", "texts", "checksum"]
    assert list(header.pop("shapes")) == list(payload["arrays"])
    assert header == {
        "card": CARD,
        "definition": STORED_DEFINITION,
        "steps": list(STORED_STEPS),
        "kept": [{"name": "sold", "role": "shown", "kind": "date", "dates": STORED_DATE_FORMAT}],
        "history": STORED_HISTORY,
    }


def test_stored_array_names_are_pinned(payload):
    expected = ["reference", "targets", "rows", "remoteness"]
    expected += [
        f"calibration/{name}" for name in ("counts", "parameters", "scores", "added", "abstention")
    ]
    expected += ["calibration/predictions", "calibration/unknown_texts"]
    expected += [
        f"residuals/{name}" for name in ("columns", "standardization", "coefficients", "scale")
    ]
    expected += ["kept/0"]
    for index, names in enumerate(STORED_STEPS.values()):
        expected += [f"space/{index}/{name}" for name in names]
    assert list(payload["arrays"]) == expected


def test_model_version_is_pinned():
    state = replace(STATE, embedding=Embedding(STEPS[:9]), residual_model=NO_RESIDUAL_MODEL)
    assert format3.compute_model_version(state) == "fd127b7dc74e"


def test_round_trip_preserves_every_field(payload):
    state, card = format3.read_payload(payload)
    assert (to_comparable(state), card) == (to_comparable(STATE), CARD)


def test_example_state_sets_every_field():
    """Verify that STATE sets every field, so that the round-trip test covers new fields."""
    is_set = defaultdict(bool)
    for instance in iter_dataclass_instances(STATE):
        for field in fields(instance):
            default = field.default if field.default_factory is MISSING else field.default_factory()
            is_non_default = to_comparable(getattr(instance, field.name)) != to_comparable(default)
            is_set[f"{type(instance).__name__}.{field.name}"] |= is_non_default
    assert [name for name in is_set if not is_set[name]] == []
    step_types = {*steps.Transform.__subclasses__(), *steps.AppendTransform.__subclasses__()}
    assert {type(step) for step in STEPS} == step_types - {steps.AppendTransform}


def test_vector_feature_record_is_pinned():
    feature = VectorFeature(
        "image", nullable=True, tolerates=("gaps",), dimension_count=2, mean=(0.5, -1.0)
    )
    record = encode_feature(feature)
    assert record.model_dump(mode="json") == {
        "type": "vector",
        "name": "image",
        "nullable": True,
        "tolerates": ["gaps"],
        "mean": [0.5, -1.0],
    }
    assert decode_feature(record) == feature


def test_every_key_is_required(payload):
    header = json.loads(payload["header"])
    for record in list(iter_records(header)):
        for key in list(record):
            value = record.pop(key)
            with pytest.raises(ValueError, match=key):
                read_with_header(payload, header)
            record[key] = value


def test_unknown_keys_are_rejected(payload):
    header = json.loads(payload["header"])
    for record in list(iter_records(header)):
        record["surplus"] = 1
        with pytest.raises(ValueError, match="surplus"):
            read_with_header(payload, header)
        del record["surplus"]


def test_unknown_array_is_rejected(payload):
    header = json.loads(payload["header"])
    header["shapes"]["space/0/surplus"], payload["arrays"]["space/0/surplus"] = [0], b""
    with pytest.raises(ValueError, match="surplus"):
        read_with_header(payload, header)


def test_calibration_array_without_stored_name_is_rejected():
    state = replace(STATE, calibration={**STATE.calibration, "surplus": np.zeros(1)})
    with pytest.raises(ValueError, match="surplus"):
        format3.write_payload(state, CARD)
