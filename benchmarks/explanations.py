"""Shapley values from knnserve and from shap's KernelExplainer, with the same background set."""

import sys
import time
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import shap
from shap.utils._legacy import DenseData  # shap's type for a weighted background set.

import knnserve
from benchmarks.datasets import DEVELOPMENT_DATASETS, HOLDOUT_DATASETS, list_keel_datasets
from benchmarks.measurement import make_timer, print_header, print_row
from knnserve.explain.background import get_background

_DATASETS_BY_NAME = {
    dataset.name: dataset
    for dataset in DEVELOPMENT_DATASETS + HOLDOUT_DATASETS + list_keel_datasets("wine")
}
_STANDARD_OPTIONS = {"search": "quick"}
_NEURAL_OPTIONS = {"space": "neural", "k": 255}
TRAIN_OPTIONS_BY_DATASET = {
    "pima": _STANDARD_OPTIONS,
    "wine": _STANDARD_OPTIONS,
    "wdbc": _STANDARD_OPTIONS,
    "concrete": _NEURAL_OPTIONS,
    "vehicle": _NEURAL_OPTIONS,
}
SAMPLE_COUNT = 6
#: The ground truth uses this many feature permutations, and their reverses, per background row.
PERMUTATION_COUNT = 80
#: knnserve computes exact Shapley values for up to this many features.
_MAX_EXACT_FEATURE_COUNT = 10

#: A function that returns one sample's Shapley values, given the number of coalitions to evaluate.
Explainer = Callable[[int], np.ndarray]


def _estimate_shapley_values(
    model: knnserve.Model, sample: np.ndarray, output_index: int
) -> np.ndarray:
    """Return the Shapley values of `sample`, estimated by antithetic permutation sampling."""
    rng = np.random.default_rng(0)
    feature_count = len(sample)
    coalition_sizes = np.arange(feature_count + 1)[:, None]
    estimates = []
    for background_row in get_background(model).values:
        ranks = np.argsort(rng.random((PERMUTATION_COUNT, feature_count)))
        ranks = np.vstack([ranks, feature_count - 1 - ranks])
        masked_samples = np.where(ranks[:, None] < coalition_sizes, sample, background_row)
        batch = model.predict_batch(masked_samples.reshape(-1, feature_count))
        outputs = batch.probabilities[:, output_index] if model.classes else batch.predictions
        marginal_contributions = np.diff(outputs.reshape(len(ranks), -1))
        estimates.append(np.take_along_axis(marginal_contributions, ranks, axis=1).mean(axis=0))
    return get_background(model).cluster_weights @ estimates


def _predict_with_pipeline(
    trained: knnserve.Trained, output_index: int, values: np.ndarray
) -> np.ndarray:
    """Decode `values` to a DataFrame, and return the Pipeline's output for each row."""
    columns = {
        feature.name: np.array(feature.categories)[column.astype(int)]
        if feature.category_count
        else column
        for feature, column in zip(trained.model.schema.features, values.T, strict=True)
    }
    if trained.model.classes:
        return trained.pipeline.predict_proba(pd.DataFrame(columns))[:, output_index]
    return trained.pipeline.predict(pd.DataFrame(columns))


def _build_shap_explainer(
    trained: knnserve.Trained, sample: np.ndarray, output_index: int
) -> Explainer:
    background = get_background(trained.model)
    feature_names = list(trained.model.schema.names)
    weighted_background = DenseData(
        background.values, feature_names, None, background.cluster_weights
    )
    explainer = shap.KernelExplainer(
        partial(_predict_with_pipeline, trained, output_index), weighted_background
    )
    return lambda coalition_count: explainer.shap_values(
        sample, nsamples=coalition_count, l1_reg=False
    )


def _benchmark_dataset(name: str) -> None:
    """Print knnserve's error and latency, and the latency at which shap has the same error."""
    frame = _DATASETS_BY_NAME[name].load()
    trained = knnserve.train(frame[SAMPLE_COUNT:], "y", **TRAIN_OPTIONS_BY_DATASET[name])
    model = trained.model
    samples = frame[:SAMPLE_COUNT]
    values = model.sample_validator.decode_mappings(samples.to_dict("records"))
    feature_count = len(model.schema.names)
    output_indices = (
        model.predict_batch(values).predictions if model.classes else [0] * SAMPLE_COUNT
    )
    cases = list(zip(values, output_indices, strict=True))
    explainers = [_build_shap_explainer(trained, *case) for case in cases]
    contributions = np.array(
        [list(entry["contributions"].values()) for entry in model.explain(samples)]
    )
    is_exact = feature_count <= _MAX_EXACT_FEATURE_COUNT
    expected = (
        contributions if is_exact else [_estimate_shapley_values(model, *case) for case in cases]
    )

    def compute_relative_error(actual: np.ndarray) -> float:
        return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))

    # Double shap's coalition count until its error is at most knnserve's. Then interpolate its
    # duration at knnserve's error, on logarithmic scales. Each trial is an (error, seconds) pair.
    error = compute_relative_error(contributions)
    trials = []
    coalition_count = 2**feature_count if is_exact else 256
    while not trials or trials[-1][0] > max(error, 1e-6):
        start_time = time.perf_counter()
        shap_values = np.array([explain(coalition_count) for explain in explainers])
        trials.append((compute_relative_error(shap_values), time.perf_counter() - start_time))
        coalition_count *= 2
        if coalition_count > 2**feature_count:
            break
    log_errors, log_durations = np.log(np.maximum(trials[::-1], 1e-12)).T
    log_duration = np.interp(np.log(error or 1e-12), log_errors, log_durations)
    shap_latency = float(np.exp(log_duration)) / SAMPLE_COUNT
    latency = make_timer(partial(model.explain, samples), 0.5)() / SAMPLE_COUNT
    print_row(
        name,
        feature_count,
        "{space}, K={k}".format(**model.card["selected"]),
        f"exact; shap differs by {trials[0][0]:.0e}" if is_exact else f"{error:.1%}",
        1e3 * latency,
        1e3 * shap_latency,
        f"{shap_latency / latency:.0f}x",
    )


def main() -> None:
    warnings.simplefilter("ignore")
    np.random.seed(0)  # shap draws from the global generator.
    print_header("Dataset", "Features", "Model", "Error", "knnserve, ms", "shap, ms", "Speed-up")
    for name in sys.argv[1:] or TRAIN_OPTIONS_BY_DATASET:
        _benchmark_dataset(name)


if __name__ == "__main__":
    main()
