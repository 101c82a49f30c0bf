import copyreg
import os
import pickle
from dataclasses import replace
from types import SimpleNamespace

import joblib
import numpy as np
import pytest
from sklearn.datasets import load_wine
from sklearn.dummy import DummyClassifier
from sklearn.preprocessing import StandardScaler

import knnserve
from knnserve.inference.voting import VoteConfig
from knnserve.persistence import model_file
from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import Linear
from tests.support import WINE_SAMPLE


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def pipeline(wine_file):
    return joblib.load(wine_file)


@pytest.mark.parametrize(
    "wrap_payload",
    [
        lambda payload: payload,
        lambda payload: np.array([1, payload], dtype=object),
        lambda payload: np.array([(1, payload)], dtype=[("a", int), ("b", object)]),
    ],
    ids=["attribute", "object array", "record array"],
)
def test_load_does_not_execute_pickled_code(pipeline, tmp_path, wrap_payload):
    marker_directory, path = tmp_path / "ran", tmp_path / "model.joblib"
    pipeline.extra = wrap_payload(Payload(marker_directory))
    joblib.dump(pipeline, path)
    assert knnserve.load(path).predict([WINE_SAMPLE]).tolist() == [0]
    assert not marker_directory.exists()
    joblib.load(path)
    assert marker_directory.exists()


def test_load_does_not_execute_pickle_extension(tmp_path):
    marker_directory, path = tmp_path / "ran", tmp_path / "model.joblib"
    copyreg.add_extension(os.mkdir.__module__, "mkdir", 240)
    try:
        path.write_bytes(pickle.dumps(Payload(marker_directory)))
        pickle.loads(path.read_bytes())
        marker_directory.rmdir()
        with pytest.raises(knnserve.ModelFileError):
            knnserve.load(path)
    finally:
        copyreg.remove_extension(os.mkdir.__module__, "mkdir", 240)
    assert not marker_directory.exists()


def test_load_reports_path_of_missing_file(tmp_path):
    with pytest.raises(knnserve.ModelFileError, match=r"nothing\.joblib: cannot open the model"):
        knnserve.load(tmp_path / "nothing.joblib")


def test_load_rejects_truncated_file(wine_file, tmp_path):
    file_bytes, path = wine_file.read_bytes(), tmp_path / "cut.joblib"
    for length in [*range(1, len(file_bytes), 499), len(file_bytes) - 1]:
        path.write_bytes(file_bytes[:length])
        with pytest.raises(knnserve.ModelFileError, match="damaged"):
            knnserve.load(path)


def test_corrupted_byte_is_rejected_or_has_no_effect(wine_file, tmp_path):
    file_bytes, path = wine_file.read_bytes(), tmp_path / "changed.joblib"
    expected = knnserve.load(wine_file).kneighbors([WINE_SAMPLE])
    rejected_count = 0
    for offset in np.random.default_rng(0).integers(len(file_bytes), size=200):
        path.write_bytes(
            file_bytes[:offset] + bytes([file_bytes[offset] ^ 0x41]) + file_bytes[offset + 1 :]
        )
        try:
            np.testing.assert_array_equal(knnserve.load(path).kneighbors([WINE_SAMPLE]), expected)
        except knnserve.ModelFileError:
            rejected_count += 1
    assert rejected_count > 50


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", StandardScaler().fit([[0], [1]]), {}])
def test_load_rejects_non_model_file(tmp_path, content):
    path = tmp_path / "other.joblib"
    path.write_bytes(content) if isinstance(content, bytes) else joblib.dump(content, path)
    with pytest.raises(knnserve.ModelFileError, match="not a knnserve model file"):
        knnserve.load(path)


@pytest.mark.parametrize("compress", ["zlib", "gzip", "bz2", "lzma", "xz"])
def test_load_reads_compressed_dump(pipeline, wine_file, tmp_path, compress):
    joblib.dump(pipeline, tmp_path / "small.joblib", compress=(compress, 3))
    assert knnserve.load(tmp_path / "small.joblib").card == knnserve.load(wine_file).card


def refit_pipeline(pipeline, rows, *, label=0, ash=1):
    frame, y_true = load_wine(return_X_y=True, as_frame=True)
    frame.loc[rows[5], "ash"] *= ash
    y_true[rows[5]] = (y_true[rows[5]] + label) % 3
    pipeline.fit(frame.loc[rows], y_true[rows])


@pytest.mark.parametrize(
    "change",
    [
        lambda pipeline, rows: refit_pipeline(pipeline, np.arange(178)),
        lambda pipeline, rows: refit_pipeline(pipeline, rows, label=1),
        lambda pipeline, rows: refit_pipeline(pipeline, rows, ash=1.1),
        lambda pipeline, rows: pipeline.set_params(knn__n_neighbors=3),
        lambda pipeline, rows: pipeline.set_params(knn=DummyClassifier()),
    ],
    ids=["more rows", "one label", "one value", "K", "another estimator"],
)
def test_load_rejects_refitted_pipeline(pipeline, wine_file, tmp_path, change):
    change(pipeline, knnserve.load(wine_file).state.row_numbers)
    joblib.dump(pipeline, tmp_path / "refitted.joblib")
    with pytest.raises(knnserve.ModelFileError, match=r"refitted.*knnserve add"):
        knnserve.load(tmp_path / "refitted.joblib")


def test_load_accepts_pipeline_refitted_on_same_rows(pipeline, wine_file, tmp_path):
    refit_pipeline(pipeline, knnserve.load(wine_file).state.row_numbers)
    joblib.dump(pipeline, tmp_path / "same.joblib")
    assert knnserve.load(tmp_path / "same.joblib").predict([WINE_SAMPLE]).tolist() == [0]


def test_renamed_private_attributes_limit_refit_detection_to_public_ones(pipeline, tmp_path):
    attributes, path = vars(pipeline[-1]), tmp_path / "renamed.joblib"
    attributes["_points"], attributes["_targets"] = attributes.pop("_fit_X"), attributes.pop("_y")
    joblib.dump(pipeline, path)
    assert knnserve.load(path).predict([WINE_SAMPLE]).tolist() == [0]
    attributes["n_samples_fit_"] += 1
    joblib.dump(pipeline, path)
    with pytest.raises(knnserve.ModelFileError, match="refitted"):
        knnserve.load(path)


def test_load_rejects_newer_format(pipeline, tmp_path):
    pipeline.knnserve_ = {"format": 4}
    joblib.dump(pipeline, tmp_path / "new.joblib")
    with pytest.raises(knnserve.ModelFileError, match=r"format 4.*Upgrade knnserve"):
        knnserve.load(tmp_path / "new.joblib")


@pytest.mark.parametrize(
    "change",
    [
        lambda state: {"targets": state.targets + 1},
        lambda state: {"targets": state.targets[1:]},
        lambda state: {"embedding": Embedding((Linear(np.ones((3, 2))),))},
        lambda state: {
            "embedding": state.embedding.append_steps(
                Linear(np.full((state.embedding.output_width, 2), np.nan))
            )
        },
        lambda state: {"reference_values": state.reference_values + 9},
        lambda state: {"reference_values": state.reference_values * np.inf},
        lambda state: {"outlier_scores": state.outlier_scores[:0]},
        lambda state: {
            "calibration": {name: array[1:] for name, array in state.calibration.items()}
        },
        lambda state: {
            "definition": replace(state.definition, vote_config=VoteConfig(10**6, "uniform"))
        },
    ],
)
def test_load_validates_shapes_and_indices_despite_valid_checksum(mixed_file, tmp_path, change):
    model = knnserve.load(mixed_file)
    with np.errstate(invalid="ignore"):
        modified_state = replace(model.state, **change(model.state))
    model_file.save_model(
        SimpleNamespace(),
        SimpleNamespace(state=modified_state, card=model.card, lineage=model.lineage),
        tmp_path / "bad.joblib",
    )
    with pytest.raises(knnserve.ModelFileError, match="damaged"):
        knnserve.load(tmp_path / "bad.joblib")


def test_failed_save_keeps_existing_file_and_leaves_no_temporary_file(
    pipeline, wine_file, tmp_path
):
    path = tmp_path / "model.joblib"
    path.write_bytes(b"old")
    pipeline.extra = lambda: None
    with pytest.raises(pickle.PicklingError):
        model_file.save_model(pipeline, knnserve.load(wine_file), path)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [(path.name, b"old")]


def test_wine_model_file_has_default_permissions(wine_file, tmp_path):
    (tmp_path / "other").touch()
    assert wine_file.stat().st_mode == (tmp_path / "other").stat().st_mode


def test_model_loaded_without_index_builds_it_on_first_prediction(wine_file):
    lazy_model, model = model_file.load_without_index(wine_file), knnserve.load(wine_file)
    np.testing.assert_array_equal(lazy_model.get_reference_points(), model.get_reference_points())
    assert "index" not in vars(lazy_model)
    np.testing.assert_array_equal(
        lazy_model.predict_proba([WINE_SAMPLE]), model.predict_proba([WINE_SAMPLE])
    )
