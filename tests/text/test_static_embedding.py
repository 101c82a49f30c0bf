"""Tests of pretrained static embeddings. The real model is downloaded from Hugging Face."""

import json
import shutil
import sys

import joblib
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

import knnserve
from knnserve.text.static_embedding import load_static_embedding
from tests.support import start_server
from tests.text_support import make_ticket_table

MODEL_NAME = "minishlab/potion-base-8M"
TEXTS = ["Where is my parcel?", "I can't sign in 🙃", "Café crème"]


@pytest.fixture(scope="module")
def embedding():
    return load_static_embedding(MODEL_NAME)


@pytest.fixture
def model_directory(embedding, tmp_path):
    """A copy of the files that loading `embedding` downloaded."""
    directory = tmp_path / "encoder"
    directory.mkdir()
    for file_name in "tokenizer.json", "model.safetensors":
        shutil.copy(hf_hub_download(MODEL_NAME, file_name, local_files_only=True), directory)
    return directory


def test_embedding_is_the_normalized_mean_of_the_known_tokens(embedding, model_directory):
    tokenizer = Tokenizer.from_file(model_directory / "tokenizer.json").compile()
    vectors = load_file(model_directory / "model.safetensors")["embeddings"]
    for text, actual in zip(TEXTS, embedding.encode(TEXTS), strict=True):
        token_ids = np.array(tokenizer.encode(text, add_special_tokens=False).ids)
        mean = vectors[token_ids[token_ids != tokenizer.token_to_id("[UNK]")]].mean(axis=0)
        np.testing.assert_allclose(actual, mean / np.linalg.norm(mean), atol=1e-3)
    assert not embedding.encode(["", "🙃"]).any()


def test_retraining_needs_only_the_file_which_has_no_path(model_directory, tmp_path):
    options = {"text": "message", "text_encoder": str(model_directory), "search": "quick"}
    trained = knnserve.train(make_ticket_table(), "team", **options)
    trained.save(tmp_path / "model.joblib")
    shutil.rmtree(model_directory)
    assert tmp_path.name.encode() not in (tmp_path / "model.joblib").read_bytes()
    retrained = knnserve.retrain(knnserve.load(tmp_path / "model.joblib"))
    assert retrained.card["version"] == trained.card["version"]
    assert retrained.card["provenance"]["options"]["text_encoder"] == "(directory)"


def test_directory_with_a_mapping_and_weights_is_loaded(embedding, model_directory):
    weights = np.resize([1.0, 4.0], len(embedding.table))
    tensors = {
        "embeddings": np.ascontiguousarray((embedding.table / weights[:, None])[::-1]),
        "mapping": np.arange(len(weights))[::-1].copy(),
        "weights": weights,
    }
    save_file(tensors, model_directory / "model.safetensors")
    loaded = load_static_embedding(model_directory)
    assert loaded.name == "encoder"
    np.testing.assert_allclose(loaded.encode(TEXTS), embedding.encode(TEXTS), atol=1e-3)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"encoder.layer": np.ones(2)}, "train on them as a vector feature"),
        ({"embeddings": np.ones((2, 2))}, r"embeddings of shape \(2, 2\)"),
    ],
)
def test_other_kind_of_model_is_rejected(model_directory, tensors, message):
    save_file(tensors, model_directory / "model.safetensors")
    with pytest.raises(knnserve.KnnserveError, match=f"expected a Model2Vec model.*{message}"):
        load_static_embedding(model_directory)


def test_missing_directory_and_missing_files_are_reported(tmp_path):
    with pytest.raises(knnserve.KnnserveError, match="it is not a directory"):
        load_static_embedding(tmp_path / "absent")
    with pytest.raises(knnserve.KnnserveError, match=r"tokenizer\.json"):
        load_static_embedding(tmp_path)


def test_a_process_downloads_a_model_once(embedding, monkeypatch):
    def raise_overflow_error(*arguments):
        raise OverflowError("timeout is too large")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_overflow_error)
    np.testing.assert_array_equal(load_static_embedding(MODEL_NAME).table, embedding.table)
    with pytest.raises(knnserve.KnnserveError, match="failed: timeout is too large"):
        load_static_embedding("owner/other-model")


def test_missing_extra_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(knnserve.KnnserveError, match=r"pip install 'knnserve\[text\]'"):
        load_static_embedding(MODEL_NAME)


def test_model_file_holds_the_encoder_once(embedding, model_directory, tmp_path):
    frame, path = make_ticket_table(60), tmp_path / "model.joblib"
    frame["subject"] = frame["message"].str[:20]
    options = {"text": ["message", "subject"], "text_encoder": model_directory, "search": "quick"}
    trained = knnserve.train(frame, "team", **options)
    trained.save(path)
    shutil.rmtree(model_directory)
    assert path.read_bytes().count(embedding.table_bytes[-4096:]) == 1
    assert str(tmp_path) not in json.dumps(trained.card)

    samples = frame[:3].assign(message=TEXTS).drop(columns="team")
    expected = trained.model.predict_proba(samples)
    np.testing.assert_allclose(joblib.load(path).predict_proba(samples), expected, atol=1e-6)
    environment = {"HF_HUB_OFFLINE": 1, "HF_HOME": tmp_path / "empty"}
    with start_server(path, env=environment) as server, knnserve.Client(server.url) as client:
        np.testing.assert_array_equal(client.predict_proba(samples), expected)
