"""`label` selects the class whose probability an explanation adds up to."""

import pytest
from sklearn.datasets import load_wine

import knnserve
from knnserve.errors import KnnserveError
from tests.support import make_regression_table

SAMPLES = load_wine(as_frame=True).data.iloc[[4, 61, 83]]


def test_contributions_sum_to_probability_of_label(wine_file, wine_server):
    model = knnserve.load(wine_file)
    probabilities = model.predict_proba(SAMPLES)
    assert ((probabilities > 0) & (probabilities < 1)).any()
    with knnserve.Client(wine_server.url) as client:
        for class_index, label in enumerate(model.labels):
            explanations = model.explain(SAMPLES, label=label)
            sums = [entry["base"] + sum(entry["contributions"].values()) for entry in explanations]
            assert sums == pytest.approx(probabilities[:, class_index], abs=1e-9)
            assert [entry["prediction"] for entry in explanations] == [*model.predict(SAMPLES)]
            served = client.explain(SAMPLES, label=label)
            assert served[1]["contributions"] == explanations[1]["contributions"]


def test_unknown_label_is_rejected(wine_server):
    sample = SAMPLES.iloc[0].to_dict()
    response = wine_server.client.post("/explain?label=class_9", json=sample)
    assert response.status_code == 422
    assert "class_9" in response.json()["detail"][0]["msg"]


def test_label_is_rejected_for_regression(regression_file):
    with pytest.raises(KnnserveError, match="no label for regression"):
        knnserve.load(regression_file).explain(make_regression_table()[:1], label="high")
