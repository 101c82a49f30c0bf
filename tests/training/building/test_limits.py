"""Feature limits: the default margin, the estimated margin and explicit ranges."""

from dataclasses import replace

import numpy as np
import pytest

import knnserve
from knnserve import KnnserveError
from knnserve_training.building.limits import estimate_range_margin
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.wine import load_wine_dataset
from knnserve_training.settings import parse_ranges
from tests.training.support import build_frame, make_blobs_table, train_quick_model


def index_features_by_name(trained):
    return {feature["name"]: feature for feature in trained.card["features"]}


def test_default_limits_extend_one_range_width_and_clip_at_zero():
    features = index_features_by_name(knnserve.train())
    assert features["alcohol"]["observed"] == [11.03, 14.83]
    assert features["alcohol"]["limits"] == [7.23, 18.63]
    assert features["proline"]["limits"] == [0, 3082]


def test_limits_are_not_clipped_for_negative_data():
    feature = index_features_by_name(train_quick_model(make_blobs_table([50, 50])))["x1"]
    low, high = feature["observed"]
    assert feature["limits"] == pytest.approx([2 * low - high, 2 * high - low])


def test_zero_margin_uses_observed_range_and_scores_rejected_rows():
    trained = knnserve.train(range_margin=0)
    assert all(feature["limits"] == feature["observed"] for feature in trained.card["features"])
    assert trained.card["test"]["refused"] > 0
    assert np.sum(trained.card["test"]["confusion"]) == 27


def test_explicit_range_overrides_only_its_feature():
    features = index_features_by_name(knnserve.train(ranges={"alcohol": (8, 16)}))
    assert (features["alcohol"]["limits"], features["proline"]["limits"]) == ([8, 16], [0, 3082])


def test_margin_grows_for_skewed_columns():
    values = np.exp(np.random.default_rng(0).normal(size=(5000, 150)))
    trained = train_quick_model(build_frame(values[:1000], values[:1000, 0] > 1))
    assert trained.card["range_margin"] > 1
    assert trained.model.schema.find_invalid(values[1000:]).any(axis=1).mean() < 0.01


def test_margin_estimate_leaves_out_whole_groups():
    values = np.append(np.linspace(0, 1, 48), [4.5, 4.5])[:, None]

    def estimate_margin(groups):
        dataset = replace(
            load_wine_dataset(), feature_names=["x"], values=values, targets=np.zeros(50)
        )
        return estimate_range_margin(TrainingSet.from_dataset(dataset, groups))[0]

    assert (estimate_margin(np.arange(50)), estimate_margin(np.arange(50) // 2)) == (1, 4)


def test_parse_ranges_accepts_separators_in_feature_name():
    assert parse_ranges(["a=b:c=-1:2e3"]) == {"a=b:c": (-1, 2000)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranges": {"alcohl": (1, 2)}}, 'Did you mean "alcohol"'),
        ({"ranges": {"ash": (2, 1)}}, "the lower first"),
        ({"ranges": {"ash": (0, np.inf)}}, "finite"),
        ({"range_margin": -1}, "^range_margin:"),
        ({"range_margin": np.nan}, "^range_margin:"),
    ],
)
def test_train_rejects_invalid_limits(options, message):
    with pytest.raises(KnnserveError, match=message):
        knnserve.train(**options)
