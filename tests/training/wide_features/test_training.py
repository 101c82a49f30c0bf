"""Training, calibration, the audit and the estimators with text and vector features."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import knnserve
from knnserve.errors import KnnserveError
from tests.training.wide_features.support import (
    TOPIC_WORDS,
    get_feature_types,
    make_noise_texts,
    make_ticket_table,
    make_vectors,
)

UNKNOWN_TEXT = "щщщ 文文文 ξξξ"


def make_mixed_table(row_count, *, seed=0):
    """Return a table with every feature type, wide ones between the others, and missing values."""
    rng = np.random.default_rng(seed)
    frame = make_ticket_table(row_count, seed=seed)
    vectors = make_vectors(frame["y"], dimension_count=16, seed=seed)
    return pd.DataFrame(
        {
            "embedding": [None if row % 17 == 0 else v for row, v in enumerate(vectors)],
            "opened": pd.date_range("2024-01-01", periods=row_count, freq="31h"),
            "text": frame["text"].mask(np.arange(row_count) % 13 == 5),
            "size": rng.normal(size=row_count),
            "comment": make_noise_texts(row_count, seed=seed + 1),
            "site": rng.choice(["north", "south"], row_count),
            "y": frame["y"],
        }
    )


def train_mixed_model(frame, **options):
    return knnserve.train(frame, "y", text=["text", "comment"], keep=["opened"], **options)


def compute_accuracy(model, frame):
    return np.mean(model.predict(frame.drop(columns="y")) == frame["y"])


@pytest.fixture(scope="module")
def text_model():
    return knnserve.train(make_ticket_table(300), "y")


def test_text_model_predicts_new_texts_after_saving(text_model, tmp_path):
    text_model.save(tmp_path / "model.joblib")
    model, frame = knnserve.load(tmp_path / "model.joblib"), make_ticket_table(200, seed=1)
    assert get_feature_types(model.card) == {"text": "text"}
    assert compute_accuracy(model, frame) > 0.9
    np.testing.assert_array_equal(text_model.pipeline.predict(frame), model.predict(frame))


def test_card_and_report_quote_no_text(text_model):
    published = json.dumps(text_model.card) + text_model._repr_html_()
    assert not any(word in published for word in TOPIC_WORDS["hardware"][:5])


def test_text_model_is_calibrated_on_new_texts(text_model):
    scores = knnserve.evaluate(text_model.model, make_ticket_table(1000, seed=2))
    assert scores["coverage"]["measured"] > 0.85
    assert scores["outliers"] < 0.05


def test_added_texts_extend_the_calibration(text_model):
    updated = knnserve.add(text_model, make_ticket_table(150, seed=3))
    assert len(updated.model.state.outlier_scores) > len(text_model.model.state.outlier_scores)
    scores = knnserve.evaluate(updated.model, make_ticket_table(1000, seed=2))
    assert scores["coverage"]["measured"] > 0.85
    assert scores["outliers"] < 0.05


def test_feature_weights_treat_a_vector_as_one_feature():
    frame = make_mixed_table(200)[["embedding", "size", "y"]].dropna()
    trained = knnserve.train(frame, "y", search="quick", space="standard")
    weights = [feature["weight"] for feature in trained.card["features"]]
    points = trained.model.get_reference_points()
    assert weights[1] == pytest.approx(points[:, 0].var() / points.var(axis=0).sum(), rel=0.2)


def test_random_labels_are_not_memorized():
    frame = make_ticket_table(300).assign(text=make_noise_texts(300))
    trained = knnserve.train(pd.concat([frame, frame.head(100)]), "y")
    assert trained.card["data"]["repeated_rows"] == 100
    assert max(candidate["accuracy"] for candidate in trained.card["candidates"]) < 0.45
    assert trained.card["test"]["accuracy"] < 0.55


@pytest.mark.parametrize("space", ["standard", "unscaled", "whitened"])
def test_every_embedding_flags_unknown_text_beside_other_features(space):
    frame = make_mixed_table(150).drop(columns=["comment", "opened"])
    model = knnserve.train(frame, "y", text=["text"], space=space, search="quick").model
    samples = make_mixed_table(60, seed=1)
    assert compute_accuracy(model, samples) > 0.75
    assert model.predict_table(samples.assign(text=UNKNOWN_TEXT))["outlier"].all()


@pytest.mark.parametrize(
    "options", [{"time": "opened"}, {"search": "quick", "all_rows": False}], ids=["time", "quick"]
)
def test_mixed_table_keeps_its_column_order(options):
    trained = train_mixed_model(make_mixed_table(150), **options)
    assert list(get_feature_types(trained.card).items()) == [
        ("embedding", "vector"),
        ("opened", "date"),
        ("text", "text"),
        ("size", "number"),
        ("comment", "text"),
        ("site", "category"),
    ]
    nullable_names = [entry["name"] for entry in trained.card["features"] if entry["nullable"]]
    assert {"embedding", "text"} <= {*nullable_names}
    assert compute_accuracy(trained.model, make_mixed_table(100, seed=1)) > 0.8


def test_regression_on_grouped_text():
    frame = make_ticket_table(200)
    prices = frame["y"].map({"billing": 10.5, "hardware": 20.5, "access": 30.5})
    trained = knnserve.train(frame.assign(y=prices, shop=np.arange(200) // 4), "y", group="shop")
    assert trained.card["test"]["r2"] > 0.7


def test_text_in_a_single_row_and_ten_rows_can_be_trained():
    frame = make_mixed_table(40)[["size", "y"]].assign(text=["only one text", *[None] * 39])
    assert "text" in get_feature_types(knnserve.train(frame, "y", text=["text"]).card)
    assert knnserve.train(make_ticket_table(10), "y").card["rows"]["reference"] == 10


@pytest.mark.parametrize("is_length_informative", [False, True])
def test_selection_decides_whether_to_normalize(is_length_informative):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=200)
    if is_length_informative:
        vectors = (3 + rng.normal(size=(200, 40))) * (1 + labels[:, None])
    else:
        directions = np.array(make_vectors(labels, dimension_count=8))
        vectors = directions * np.exp(rng.normal(0, 4, (200, 1)))
    trained = knnserve.train(pd.DataFrame({"e": list(vectors), "y": labels}), "y", search="quick")
    points = trained.model.state.embedding.transform(np.array([vectors[0], 2 * vectors[0]]))
    assert np.allclose(*points) != is_length_informative


def test_audit_finds_a_mislabeled_text():
    frame = make_ticket_table(150)
    frame.loc[7, "y"] = next(topic for topic in TOPIC_WORDS if topic != frame.loc[7, "y"])
    assert 7 in knnserve.audit(frame, "y").index[:3]


def test_classifier_takes_a_list_of_texts_and_can_be_saved(tmp_path):
    frame, samples = make_ticket_table(120), make_ticket_table(50, seed=1)
    classifier = knnserve.KNNClassifier(search="quick").fit(frame["text"].tolist(), frame["y"])
    predictions = pickle.loads(pickle.dumps(classifier)).predict(samples["text"])
    assert np.mean(predictions == samples["y"]) > 0.75
    assert len(classifier.predict(["", "refund"])) == 2
    classifier.save(tmp_path / "model.joblib")
    model = knnserve.load(tmp_path / "model.joblib")
    np.testing.assert_array_equal(model.predict(pd.DataFrame({"x0": samples["text"]})), predictions)


def test_regressor_detects_text_and_vector_columns():
    frame = make_mixed_table(150).dropna(subset="embedding")
    samples, targets = frame[["embedding", "text", "size"]], pd.factorize(frame["y"])[0]
    regressor = knnserve.KNNRegressor(search="quick").fit(samples[:100], targets[:100])
    assert regressor.score(samples[100:], targets[100:]) > 0.5


def test_from_pipeline_rejects_a_text_vectorizer():
    frame = make_ticket_table(30)
    pipeline = make_pipeline(TfidfVectorizer(), KNeighborsClassifier())
    pipeline.fit(frame["text"], frame["y"])
    with pytest.raises(KnnserveError, match=r"no text vectoriser.*knnserve\.train"):
        knnserve.from_pipeline(pipeline, frame["text"], frame["y"])
