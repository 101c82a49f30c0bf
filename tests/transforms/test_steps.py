"""Tests for the transforms, their kernel and their scikit-learn equivalents."""

import numpy as np
import pytest

from knnserve.persistence.array_codec import decode_step, encode_step
from knnserve.transforms.date_kernel import (
    COMPONENT_CYCLE_COSINE,
    COMPONENT_CYCLE_INDEX,
    COMPONENT_PASSTHROUGH,
    COMPONENT_RECENCY,
)
from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import (
    AppendIndicators,
    AppendTransform,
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

RNG = np.random.default_rng(0)
VALUES = np.column_stack([RNG.integers(3, size=21), RNG.normal(size=21), np.arange(21) % 2])
VALUES_WITH_MISSING = np.where(RNG.random(VALUES.shape) < 0.2, np.nan, VALUES)
KNOTS, TABLE = np.array([-1, 0.2, 0.5, 0, 1]), RNG.normal(size=(7, 40))
DATE_COMPONENTS = DateComponents(
    component_types=np.array(
        [COMPONENT_PASSTHROUGH, COMPONENT_RECENCY, COMPONENT_CYCLE_INDEX, COMPONENT_CYCLE_COSINE]
    ),
    column_indices=np.array([0, 1, 1, 1]),
    tick_seconds=np.array([1, 1, 0.25, 0.125]),
    periods=np.array([1, 1, 7, 5.5]),
    origins=np.array([0, 0, 3, 1.0]),
    upper_bounds=np.array([1.5, 0.5, 0, 0]),
    input_width=np.array([3]),
)

#: An instance of each transform and valid input rows, keyed by `Transform.name`.
EXAMPLES = {
    "fill": (Impute(np.array([3, 0.5, 0]), np.array([1])), VALUES_WITH_MISSING),
    "one_hot": (OneHot(np.array([3, 0, 1])), VALUES),
    "scale": (Scale(np.array([1.0, -2, 0]), np.array([0.1, 3, 1])), VALUES),
    "recode": (
        RemapCategories(np.array([3, 0, 2]), np.array([2.0, -1, 0, -1, 5])),
        VALUES_WITH_MISSING - [1, 0, 0],
    ),
    "own_axes": (AppendIndicators(*np.array([[0, 2], [1, 0], [0.5, 2]]), np.array([3])), VALUES),
    "linear": (Linear(RNG.normal(size=(3, 40))), VALUES),
    "lookup": (Lookup(np.array([2, 0, 0]), np.array([0, 3, 2]), KNOTS, TABLE), VALUES),
    "rectify": (Relu(np.array([1, 0, -5.0])), VALUES),
    "calendar": (DATE_COMPONENTS, VALUES_WITH_MISSING),
    "select": (SelectColumns(np.array([2, 0]), np.array([3])), VALUES),
    "append": (AppendColumns(np.array([1, 2]), np.array([3])), VALUES),
    "normalize": (Normalize(np.array([1]), np.array([3]), np.array([3])), VALUES_WITH_MISSING),
}
STEP_NAMES = [
    step_type.name
    for step_type in Transform.__subclasses__() + AppendTransform.__subclasses__()
    if step_type is not AppendTransform
]


@pytest.mark.parametrize("name", STEP_NAMES)
def test_step_matches_sklearn_export_and_serialization_round_trip(name):
    step, rows = EXAMPLES[name]
    points = Embedding((step,)).transform(rows)
    np.testing.assert_allclose(step.to_sklearn().transform(rows), points, rtol=1e-12, atol=1e-12)
    np.testing.assert_array_equal(
        Embedding((decode_step(*encode_step(step)),)).transform(rows), points
    )


def test_lookup_interpolates_numbers_and_ignores_unknown_category():
    step = Lookup(np.array([2, 0]), np.array([0, 3]), KNOTS[:3], np.c_[[100.0, 200, 1, 13, 4]])
    rows = np.array([[0, -9], [1, -0.4], [-1, 0.2], [-1, 1e300]])
    for points in Embedding((step,)).transform(rows), step.to_sklearn().transform(rows):
        assert points[:, 0] == pytest.approx([101, 207, 13, 4])


@pytest.mark.parametrize("output_width", [7, 8, 23])
def test_rows_with_common_prefix_match_single_row_transform(output_width):
    embedding = Embedding((EXAMPLES["lookup"][0], Linear(RNG.normal(size=(40, output_width)))))
    # Consecutive rows have equal leading columns, like the coalition samples of an explanation.
    coalitions = np.arange(8)[:, None] >> [2, 1, 0] & 1
    samples = np.vstack([np.where(coalitions, VALUES[0], row) for row in VALUES])[3:]
    expected = np.vstack([embedding.transform(row[None]) for row in samples])
    np.testing.assert_array_equal(embedding.transform(samples), expected)


def test_transform_is_independent_of_batch_size():
    steps = (
        EXAMPLES["fill"][0],
        OneHot(np.array([4, 0, 2, 0])),
        Linear(RNG.normal(size=(8, 500))),
    )
    embedding = Embedding(steps)
    expected = np.vstack([embedding.transform(row[None]) for row in VALUES_WITH_MISSING])
    np.testing.assert_array_equal(
        embedding.transform(np.tile(VALUES_WITH_MISSING, (400, 1)))[-21:], expected
    )


@pytest.mark.parametrize(
    "steps",
    [
        (),
        (Impute(np.zeros(2)), Linear(np.ones((3, 1)))),
        (Scale(np.zeros(2), np.ones(3)),),
        (OneHot(np.array([-1.0])),),
        (OneHot(np.array([1.5])),),
        (Linear(np.ones(3)),),
        (RemapCategories(np.array([2]), np.zeros(1)),),
        (AppendIndicators(*np.ones((4, 1))),),
        (Impute(np.zeros(2), np.array([2])),),
        (Lookup(np.array([2, 0]), np.array([0, 5]), KNOTS, TABLE),),
        (Lookup(np.array([2, 0]), np.array([3, 2]), KNOTS, TABLE),),
        (Lookup(np.array([0, 0]), np.array([3, 2]), KNOTS, TABLE),),
        (Lookup(np.array([6, 0]), np.array([0, 1]), KNOTS[:1], TABLE),),
        (Linear(np.ones((3, 0))),),
    ],
)
def test_embedding_rejects_inconsistent_steps(steps):
    with pytest.raises(ValueError):
        Embedding(steps)
