"""The inferred validation policy for unknown categories, missing and out-of-range values."""

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve import KnnserveError, SampleError
from knnserve_training.settings import EMBEDDING_NAMES
from tests.training.support import make_blobs_table, select_held_out_rows, train_quick_model


def make_shop_table(row_count=600, seed=0):
    """Return a table in which "region" has a closed set of categories, and "agent" an open one."""
    rng = np.random.default_rng(seed)
    region = rng.integers(3, size=row_count)
    frame = pd.DataFrame({"size": rng.uniform(50, 100, row_count)})
    frame["region"] = np.array(["east", "north", "south"])[region]
    frame["agent"] = [f"firm {number}" for number in rng.zipf(2.0, row_count)]
    frame["built"] = rng.integers(2006, 2011, row_count)
    return frame.assign(y=frame["size"] + 30 * region + rng.normal(0, 3, row_count))


@pytest.fixture(scope="module")
def trained():
    return train_quick_model(make_shop_table())


SAMPLE = {"size": 70.0, "region": "north", "agent": "firm 1", "built": 2008}


def predict_sample(model, **overrides):
    return model.predict_table(pd.DataFrame([SAMPLE | overrides])).iloc[0]


def test_open_feature_accepts_unknown_category(trained):
    assert predict_sample(trained.model, agent="brand new")["unknown"] == "agent"
    assert predict_sample(trained.model)["unknown"] == ""
    assert trained.model.predict([SAMPLE | {"agent": "brand new"}]) == pytest.approx(100, abs=10)
    assert [f["tolerates"] for f in trained.card["features"]] == [[], [], ["categories"], []]
    assert trained.model.predict_table(make_shop_table(2000, seed=1))["error"].isna().all()


@pytest.mark.parametrize(
    ("sample_overrides", "message"),
    [
        ({"region": "nrth"}, 'Did you mean "north"'),
        ({"size": 700.0}, "found 700"),
        ({"size": None}, "no missing values in training"),
        ({"built": 20130}, "to 2200"),
        ({"agent": ["firm 1"]}, "a category such as"),
        ({"agent": None}, "no missing values in training"),
    ],
)
def test_inferred_policy_rejects_invalid_values(trained, sample_overrides, message):
    with pytest.raises(SampleError, match=message):
        trained.model.predict([SAMPLE | sample_overrides])


def test_year_column_accepts_future_years(trained):
    assert predict_sample(trained.model, built=2040)["extrapolated"] == "built"
    assert (
        predict_sample(
            train_quick_model(make_shop_table(), categorical=["built"]).model, built=2011
        )["unknown"]
        == "built"
    )


def test_predict_ignores_target_in_sample(trained):
    assert trained.model.predict([SAMPLE | {"y": "anything"}]) == trained.model.predict([SAMPLE])


def test_card_reports_rejection_rate_for_unknown_categories():
    frame = make_shop_table()
    strict_trained = train_quick_model(frame, tolerate="none")
    rejection_rate = (
        strict_trained.model.predict_table(select_held_out_rows(strict_trained, frame))["error"]
        .notna()
        .mean()
    )
    assert 0 < strict_trained.card["test"]["refused"] == round(rejection_rate, 4)


def test_complete_feature_accepts_null_only_if_missing_values_are_scattered():
    frame = make_blobs_table([200, 200], feature_count=5)
    sample = {f"x{index}": 0.0 for index in range(4)} | {"x4": None}
    frame.loc[:20, "x0"] = np.nan
    with pytest.raises(SampleError):
        train_quick_model(frame).model.predict([sample])
    frame.loc[30:35, "x1"] = frame.loc[50:52, "x2"] = np.nan
    assert (
        train_quick_model(frame).model.predict_table(pd.DataFrame([sample]))["imputed"][0] == "x4"
    )


def test_sparse_columns_do_not_reject_rows_or_widen_other_limits():
    rng = np.random.default_rng(0)
    frame = make_blobs_table([400, 400])
    sparse = rng.exponential(size=(800, 60)) * (rng.random((800, 60)) < 0.004)
    frame = frame.join(pd.DataFrame(sparse).add_prefix("rare"))
    model = train_quick_model(frame[:300], all_rows=True).model
    assert model.predict_table(frame[300:])["error"].notna().mean() <= 0.005
    assert model.predict_table(frame[:1].assign(x1=100.0))["error"].notna().all()


@pytest.mark.parametrize(
    ("tolerance", "sample_overrides", "field"),
    [
        ("categories", {"region": "west"}, "unknown"),
        ("gaps", {"size": None}, "imputed"),
        ("gaps", {"region": None}, "imputed"),
        ("limits", {"size": -1e90}, "extrapolated"),
    ],
)
def test_tolerated_value_is_predicted_and_flagged(trained, tolerance, sample_overrides, field):
    tolerant_trained = train_quick_model(make_shop_table(), tolerate=tolerance)
    other_tolerances = {"categories", "gaps", "limits"} - {tolerance}
    for model in (tolerant_trained.model, trained.model.tolerating(tolerance)):
        result = predict_sample(model, **sample_overrides)
        assert result[field] == next(iter(sample_overrides))
        assert model.predict([SAMPLE | sample_overrides]) == result["prediction"]
        assert pd.notna(
            predict_sample(model.tolerating(other_tolerances), **sample_overrides)["error"]
        )
    assert pd.notna(predict_sample(trained.model, **sample_overrides)["error"])
    if tolerance != "limits":
        pipeline_predictions = tolerant_trained.pipeline.predict(
            pd.DataFrame([SAMPLE | sample_overrides])
        )
        assert pipeline_predictions == pytest.approx(result["prediction"])


def test_train_rejects_unknown_tolerance():
    with pytest.raises(KnnserveError, match=r'^tolerate: .* found "gap"'):
        knnserve.train(tolerate="limits,gap")


@pytest.mark.parametrize("embedding_name", EMBEDDING_NAMES)
def test_unknown_category_is_embedded_between_known_categories(embedding_name):
    trained = train_quick_model(
        make_shop_table().drop(columns="agent"), space=embedding_name, tolerate="categories"
    )
    regions = ["east", "north", "south", "west"]
    frame = pd.DataFrame([SAMPLE | {"region": region} for region in regions])
    *known_points, unknown_point = trained.pipeline[:-1].transform(frame)
    distances = np.linalg.norm(known_points - unknown_point, axis=1)
    if embedding_name in ("standard", "unscaled"):
        assert distances == pytest.approx([1, 1, 1])
    assert distances.max() < 0.8 * np.linalg.norm(known_points[0] - known_points[2])
    assert trained.pipeline.predict(frame) == pytest.approx(trained.model.predict(frame))
