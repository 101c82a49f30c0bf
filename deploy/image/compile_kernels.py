"""Fill the installed kernel cache with a classifier, a regressor and a text model."""

import pandas as pd
from sklearn.datasets import load_diabetes

import knnserve
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.monitoring.metrics import MetricsRegistry
from knnserve_app.server.settings import Settings

regressor = knnserve.train(load_diabetes(as_frame=True).frame, target="target")
classifier = knnserve.train()
texts = pd.DataFrame({"body": [f"item {n}" for n in range(40)], "kind": ["even", "odd"] * 20})
text_model = knnserve.train(texts, target="kind", text="body", search="quick")
for trained in classifier, regressor, text_model:
    # Loading a model for serving runs its warm-up, which compiles the inference kernels.
    loaded_model = LoadedModel(trained.model, Settings(), MetricsRegistry())
    assert loaded_model.drift_monitor
    loaded_model.drift_monitor.build_reference()
