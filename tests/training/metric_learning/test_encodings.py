"""Tests of the network inputs and the target encoding that metric learning uses."""

import numpy as np
import pytest

from knnserve_training.metric_learning.input_encoding import InputEncoder
from knnserve_training.metric_learning.preprocessing import PreprocessedFeatures
from knnserve_training.metric_learning.target_encoding import fit_target_encoding
from tests.training.metric_learning.support import make_mixed_training_set, make_training_set


@pytest.mark.parametrize("seed", range(3))
def test_lookup_transform_matches_linear_layer_on_inputs(seed):
    features = PreprocessedFeatures.from_training_set(make_mixed_training_set(seed))
    encoding, codes = features.target_encodings[3], features.values[:, 3].astype(int)
    encoding.out_of_fold_values[:] = encoding.category_values[codes]
    encoder = InputEncoder(
        features, importance_exponent=0.3, piecewise_weight=seed / 2, rank_weight=seed / 2
    )
    inputs = encoder.expand_rows(np.arange(300))
    matrix = np.random.default_rng(seed).normal(size=(inputs.shape[1], 3))
    embedding = features.embedding.append_steps(
        features.build_lookup_transform(encoder.compute_lookup_blocks(matrix), 1.0)
    )
    points = embedding.transform(make_mixed_training_set(seed).values)
    np.testing.assert_allclose(points[:, :3], inputs @ matrix, atol=1e-3)
    assert not points[:, 3].any()


def test_input_width_is_bounded_at_high_cardinality():
    codes = np.arange(2000)
    features = PreprocessedFeatures.from_training_set(make_training_set([codes], codes % 7, [2000]))
    assert InputEncoder(
        features, importance_exponent=0.3, piecewise_weight=1, rank_weight=0
    ).expand_rows(codes[:5]).shape == (5, 102)


def test_target_encoding_excludes_same_group():
    groups = np.arange(600) // 3
    targets = np.random.default_rng(0).normal(size=200)[groups]
    encoding = fit_target_encoding(groups, 200, targets[None], groups)
    assert not encoding.out_of_fold_values.any()
    assert np.corrcoef(encoding.category_values[groups, 0], targets)[0, 1] > 0.99


def test_target_encoding_shrinks_uninformative_categories():
    rng = np.random.default_rng(0)
    codes, noise = rng.integers(300, size=3000), rng.normal(size=3000)
    true_effects = rng.normal(size=300)
    uninformative, informative = (
        fit_target_encoding(codes, 300, targets[None], np.arange(3000)).category_values[:, 0]
        for targets in (noise, noise + true_effects[codes])
    )
    assert uninformative.std() < 0.3 < np.corrcoef(informative, true_effects)[0, 1] - 0.6
