"""The models of the soak test, their samples and their expected outputs."""

import json

from sklearn.datasets import load_wine

import knnserve
from tests import grpc_support
from tests.support import make_mixed_table

#: The model whose file is replaced continually.
RELOADED_MODEL = "reloaded"
#: The model whose file never changes.
STATIC_MODEL = "static"
#: The model whose file is alternately created and deleted.
TRANSIENT_MODEL = "transient"
GRPC_OUTPUTS = "predict", "predict_proba", "neighbor_rows", "neighbor_distances"


class SamplePool:
    """Samples of one schema, and the expected outputs of each model version that accepts them."""

    def __init__(self, frame, trained_models):
        self.samples = json.loads(frame.to_json(orient="records"))
        self.csv_header, *self.csv_lines = frame.to_csv(index=False).splitlines()
        self.expected_by_version = {
            trained.card["version"]: self._compute_outputs(trained.model)
            for trained in trained_models
        }

    def _compute_outputs(self, model):
        """Return the Python API's outputs for all samples, in the order of `GRPC_OUTPUTS`."""
        distances, row_numbers = model.kneighbors(self.samples, min(model.k, 64))
        return {
            "prediction": model.predict(self.samples).tolist(),
            "probabilities": model.predict_proba(self.samples).tolist(),
            "row": row_numbers.tolist(),
            "distance": distances.tolist(),
        }

    def build_request(self, indices, body_format):
        """Return the arguments of `httpx.Client.post` that send the samples at `indices`."""
        if body_format == "csv":
            text = "\n".join([self.csv_header, *(self.csv_lines[index] for index in indices)])
            return {"content": text, "headers": {"Content-Type": "text/csv"}}
        samples = [self.samples[index] for index in indices]
        return {"json": samples if body_format == "array" else samples[0]}

    def check_http_response(self, route, indices, response):
        expected = self.expected_by_version.get(response.headers["x-model-version"])
        # A model with the other pool's schema must reject these samples.
        assert response.status_code == (200 if expected else 422), response.text[:500]
        if not expected:
            return
        payload = response.json()
        results = payload if isinstance(payload, list) else [payload]
        for index, result in zip(indices, results, strict=True):
            actual = {"prediction": result["prediction"]}
            if route == "/proba":
                actual["probabilities"] = list(result["probabilities"].values())
            if route == "/neighbors":
                for key in "row", "distance":
                    actual[key] = [neighbor[key] for neighbor in result["neighbors"]]
            assert actual == {key: expected[key][index] for key in actual}, (route, index, result)

    def check_grpc_response(self, indices, response):
        outputs = [array.tolist() for array in grpc_support.decode_output_arrays(response)]
        outputs[0] = [prediction for (prediction,) in outputs[0]]
        expected = self.expected_by_version[response.model_version]
        for key, actual in zip(expected, outputs, strict=True):
            assert actual == [expected[key][index] for index in indices], (key, indices)


class SoakModels:
    """The trained model versions. The static and reloaded models are saved in `model_directory`."""

    def __init__(self, model_directory):
        mixed_models = [
            knnserve.train(make_mixed_table(seed=k), "kind", categorical=["grade"], k=[k])
            for k in (3, 7, 15)
        ]
        neural_options = {"space": "neural", "weights": "softmax", "k": [128]}
        mixed_models.append(
            knnserve.train(make_mixed_table(), "kind", categorical=["grade"], **neural_options)
        )
        wine_model = knnserve.train()
        wine_model.save(model_directory / f"{STATIC_MODEL}.joblib")
        self.sample_pools = [
            SamplePool(make_mixed_table(500, seed=99).drop(columns=["id", "kind"]), mixed_models),
            SamplePool(load_wine(as_frame=True).data, [wine_model]),
        ]
        self.reloaded_path = model_directory / f"{RELOADED_MODEL}.joblib"
        self.bytes_by_version = {}
        for trained in *mixed_models, wine_model:
            trained.save(self.reloaded_path)
            self.bytes_by_version[trained.card["version"]] = self.reloaded_path.read_bytes()
