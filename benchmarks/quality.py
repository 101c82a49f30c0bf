"""Accuracy compared with gradient boosting, and the coverage of prediction sets and intervals.

python -m benchmarks.quality [--only development held-out large novelty] [--tables NAME...]
                             [--catboost-only] [--resume]

Prints the Markdown tables of docs/quality.md. Baseline predictions are cached in build/quality.
knnserve's results are saved there too, and --resume reuses them.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn import metrics

import knnserve
from benchmarks import novelty
from benchmarks.baselines import BASELINES
from benchmarks.datasets import DEVELOPMENT_DATASETS, HOLDOUT_DATASETS, LARGE_DATASETS, DatasetSpec
from benchmarks.measurement import print_header, print_row

SUITES = {"development": DEVELOPMENT_DATASETS, "held-out": HOLDOUT_DATASETS}
_FOLD_COUNT = 4
#: One fold of a small dataset is noisy, so folds are added until this many rows are tested.
_MIN_TEST_ROW_COUNT = 375
#: Added to each error rate, so that two errors against one do not count as a ratio of 2.
_ERROR_SMOOTHING = 0.005
_CACHE_DIRECTORY = Path(__file__).parents[1] / "build" / "quality"


@dataclass(frozen=True)
class DatasetResult:
    """The results of all models on one dataset."""

    dataset: DatasetSpec
    #: The scores by model name and then by metric.
    scores: dict[str, dict[str, float]]
    #: knnserve's training time and uncertainty metrics, averaged over the folds.
    diagnostics: pd.Series
    #: The hyperparameters that knnserve selected in the last fold.
    selected: dict[str, Any]

    @property
    def other_baselines(self) -> list[str]:
        """The evaluated baselines except CatBoost, to which every ratio is relative."""
        return [name for name in BASELINES if name in self.scores and name != "CatBoost"]

    @property
    def threshold(self) -> float:
        """The selected decision threshold."""
        return self.selected.get("threshold", 0.5)

    def compute_ratio(
        self, metric: str, model: str = "knnserve", baseline: str = "CatBoost"
    ) -> float:
        return self.scores[model][metric] / self.scores[baseline][metric]


def _iterate_folds(dataset: DatasetSpec) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Yield the training and test rows of each evaluated cross-validation fold."""
    frame = dataset.load()
    fold_count = min(_FOLD_COUNT, math.ceil(_MIN_TEST_ROW_COUNT * _FOLD_COUNT / len(frame)))
    for fold_index in range(fold_count):
        is_test = frame.index % _FOLD_COUNT == fold_index
        yield frame[~is_test], frame[is_test]


def _load_baseline_outputs(name: str, dataset: DatasetSpec) -> np.ndarray:
    """Return the out-of-fold outputs of the baseline `name`, computing them on a cache miss."""
    path = _CACHE_DIRECTORY / f"{dataset.name} {name}.npy"
    if not path.exists():
        _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        is_classification = dataset.task == "classification"
        outputs = [BASELINES[name](*fold, is_classification) for fold in _iterate_folds(dataset)]
        np.save(path, np.concatenate(outputs))
    return np.load(path)


def _compute_scores(
    y_true: np.ndarray, outputs: np.ndarray, y_pred: np.ndarray | None = None
) -> dict[str, float]:
    """Return the metrics of `outputs`, which are class probabilities or regression predictions.

    `y_pred` holds the predicted class indices of a model with a decision threshold. It defaults
    to the most probable classes.
    """
    if outputs.ndim == 1:
        return {"error": metrics.root_mean_squared_error(y_true, outputs)}
    most_probable = outputs.argmax(axis=1)
    if y_pred is None:
        y_pred = most_probable
    y_score = outputs[:, 1] if outputs.shape[1] == 2 else outputs
    return {
        "error": (most_probable != y_true).mean() + _ERROR_SMOOTHING,
        "thresholded_error": (y_pred != y_true).mean() + _ERROR_SMOOTHING,
        "f1": metrics.f1_score(y_true, y_pred, average="macro"),
        "auc": metrics.roc_auc_score(y_true, y_score, multi_class="ovr"),
        "log_loss": metrics.log_loss(y_true, outputs),
    }


def _load_true_targets(dataset: DatasetSpec) -> np.ndarray:
    """Return the class indices or the values of the tested rows."""
    targets = pd.concat([test["y"] for _, test in _iterate_folds(dataset)])
    is_classification = dataset.task == "classification"
    return pd.factorize(targets, sort=True)[0] if is_classification else targets.to_numpy(float)


def _cross_validate_knnserve(dataset: DatasetSpec, search: str) -> dict[str, Any]:
    """Return knnserve's scores, its mean diagnostics and the last fold's hyperparameters."""
    outputs, y_pred, diagnostics = [], [], []
    for train, test in _iterate_folds(dataset):
        start_time = time.process_time()
        model = knnserve.train(
            train, "y", task=dataset.task, search=search, as_is=True, tolerate=novelty.TOLERATE_ALL
        ).model
        cpu_seconds = time.process_time() - start_time
        diagnostics.append({"cpu_seconds": cpu_seconds} | _evaluate_uncertainty(model, test))
        predictions = model.predict(test)
        outputs.append(model.predict_proba(test) if model.classes else predictions)
        y_pred.append(
            np.searchsorted(model.classes_, predictions) if model.classes else predictions
        )
    y_true = _load_true_targets(dataset)
    return {
        "scores": _compute_scores(y_true, np.concatenate(outputs), np.concatenate(y_pred)),
        "diagnostics": pd.DataFrame(diagnostics).mean().to_dict(),
        "selected": model.card["selected"],
    }


def _load_knnserve_results(dataset: DatasetSpec, search: str, *, resume: bool) -> dict[str, Any]:
    """Cross-validate knnserve and save the results. With `resume`, saved ones are returned."""
    path = _CACHE_DIRECTORY / f"{dataset.name} {search}.json"
    if not (resume and path.exists()):
        _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(_cross_validate_knnserve(dataset, search)))
    return json.loads(path.read_text())


def _evaluate_dataset(
    dataset: DatasetSpec, baselines: Sequence[str], *, resume: bool
) -> DatasetResult:
    """Cross-validate knnserve and `baselines` on `dataset`."""
    print(dataset.name, file=sys.stderr, flush=True)
    y_true = _load_true_targets(dataset)
    scores = {
        name: _compute_scores(y_true, _load_baseline_outputs(name, dataset)) for name in baselines
    }
    if dataset.is_keel:
        scores["quick"] = _load_knnserve_results(dataset, "quick", resume=resume)["scores"]
    results = _load_knnserve_results(dataset, "thorough", resume=resume)
    scores["knnserve"] = results["scores"]
    return DatasetResult(dataset, scores, pd.Series(results["diagnostics"]), results["selected"])


def _evaluate_uncertainty(model: knnserve.Model, test: pd.DataFrame) -> dict[str, float]:
    """Return the outlier rate, and the coverage and size of the prediction sets or intervals."""
    report: Any = knnserve.evaluate(model, test)
    results = {"coverage": report["coverage"]["measured"], "outliers": report["outliers"]}
    if model.classes:
        rarest_class = min(report["per_class"], key=lambda entry: entry["support"])
        results["rarest_class_coverage"] = rarest_class["coverage"]
        results["set_size"] = report["coverage"]["mean_size"]
    else:
        results["interval_width"] = report["coverage"]["mean_width"] / report["rmse"]
    return results


def _filter_by_task(results: Sequence[DatasetResult], task: str) -> list[DatasetResult]:
    return [result for result in results if result.dataset.task == task]


def _print_dataset_results(results: Sequence[DatasetResult]) -> None:
    """Print CatBoost's error on each dataset, and the other models' results relative to it."""
    models = ["knnserve", *results[0].other_baselines]
    print_header("Dataset", "CatBoost", *models, "AUC", "Log loss", "Selected", "CPU s")
    for result in results:
        scores, catboost_scores = result.scores["knnserve"], result.scores["CatBoost"]
        ratios = [f"{result.compute_ratio('error', model):.2f}" for model in models]
        catboost_error = catboost_scores["error"]
        auc_difference = log_loss_ratio = ""
        if "auc" in scores:
            catboost_error -= _ERROR_SMOOTHING
            auc_difference = f"{scores['auc'] - catboost_scores['auc']:+.3f}"
            log_loss_ratio = f"{result.compute_ratio('log_loss'):.2f}"
        selected = "{space}, {k}".format(**result.selected)
        if result.threshold != 0.5:
            selected += f", at {result.threshold}"
        cpu_seconds = f"{result.diagnostics['cpu_seconds']:.0f}"
        print_row(
            result.dataset.name,
            catboost_error,
            *ratios,
            auc_difference,
            log_loss_ratio,
            selected,
            cpu_seconds,
        )


def _print_summary_row(
    title: str, results: Sequence[DatasetResult], model: str = "knnserve"
) -> None:
    """Print the scores of `model` relative to CatBoost, averaged over `results`."""
    error_ratios = {result.dataset.name: result.compute_ratio("error", model) for result in results}
    worst_dataset = max(error_ratios, key=error_ratios.__getitem__)
    classification_results = _filter_by_task(results, "classification")

    def format_mean_difference(metric: str) -> str:
        differences = [
            result.scores[model][metric] - result.scores["CatBoost"][metric]
            for result in classification_results
        ]
        return f"{np.mean(differences):+.4f}" if differences else ""

    loss_ratios = [result.compute_ratio("log_loss", model) for result in classification_results]
    print_row(
        f"{title} ({len(results)})",
        f"{gmean(list(error_ratios.values())):.3f}",
        f"{error_ratios[worst_dataset]:.2f} ({worst_dataset})",
        format_mean_difference("auc"),
        f"{gmean(loss_ratios):.3f}" if loss_ratios else "",
        format_mean_difference("f1"),
    )


def _print_summary(results_by_suite: dict[str, list[DatasetResult]]) -> None:
    all_results = [result for results in results_by_suite.values() for result in results]
    keel_results = [result for result in all_results if result.dataset.is_keel]
    print_header(
        "Model and datasets (count)",
        "Error or RMSE ratio",
        "Worst ratio",
        "AUC difference",
        "Log loss ratio",
        "Macro F1 difference",
    )
    groups = {
        "all": all_results,
        **results_by_suite,
        "classification": _filter_by_task(all_results, "classification"),
        "regression": _filter_by_task(all_results, "regression"),
        "business": [result for result in all_results if not result.dataset.is_keel],
        "KEEL": keel_results,
    }
    for group_name, results in groups.items():
        if results:
            _print_summary_row(f"knnserve, {group_name}", results)
    for model in all_results[0].other_baselines:
        _print_summary_row(model, all_results, model)
    _print_threshold_effect(all_results)
    if keel_results:
        _print_quick_search_comparison(keel_results)


def _print_threshold_effect(results: Sequence[DatasetResult]) -> None:
    """Print the error ratios when each classifier applies its selected decision threshold."""
    ratios = {}
    for result in results:
        metric = "thresholded_error" if result.dataset.task == "classification" else "error"
        ratios[result.dataset.name] = result.compute_ratio(metric)
    mean_ratio = gmean(list(ratios.values()))
    print(f"\nAt the selected thresholds, the overall error ratio is {mean_ratio:.3f}. By dataset:")
    thresholded_names = [result.dataset.name for result in results if result.threshold != 0.5]
    print(", ".join(f"{name} {ratios[name]:.2f}" for name in thresholded_names))


def _print_quick_search_comparison(results: Sequence[DatasetResult]) -> None:
    ratios = {
        result.dataset.name: result.compute_ratio("error", baseline="quick") for result in results
    }
    worst_dataset = max(ratios, key=ratios.__getitem__)
    print(f"\nOn KEEL, the error ratio to the quick search is {gmean(list(ratios.values())):.3f}.")
    print(f"The worst ratio is {ratios[worst_dataset]:.2f} ({worst_dataset}).")


def _print_uncertainty(results: Sequence[DatasetResult]) -> None:
    """Print each task's mean uncertainty metrics, with the worst dataset's in parentheses."""
    print_header("Task", "Coverage", "Rarest class", "Size", "Outliers")
    for task in dict.fromkeys(result.dataset.task for result in results):
        diagnostics = pd.DataFrame(
            [result.diagnostics for result in _filter_by_task(results, task)]
        )
        means, minima, maxima = diagnostics.mean(), diagnostics.min(), diagnostics.max()
        coverages = [
            f"{means[metric]:.1%} ({minima[metric]:.1%})" if metric in means else ""
            for metric in ("coverage", "rarest_class_coverage")
        ]
        if "set_size" in means:
            size = f"{means['set_size']:.2f}"
        else:
            size = f"{means['interval_width']:.2f} RMSE"
        print_row(task, *coverages, size, f"{means['outliers']:.2%} ({maxima['outliers']:.2%})")


def main() -> None:
    sections = [*SUITES, "large", "novelty"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--tables", nargs="+", metavar="NAME", help="evaluate only these datasets")
    parser.add_argument("--catboost-only", action="store_true", help="skip the other baselines")
    parser.add_argument("--resume", action="store_true", help="reuse knnserve's saved results")
    arguments = parser.parse_args()
    results_by_suite = {}
    for suite, datasets in (SUITES | {"large": LARGE_DATASETS}).items():
        baselines = ["CatBoost"] if arguments.catboost_only or suite == "large" else list(BASELINES)
        results = [
            _evaluate_dataset(dataset, baselines, resume=arguments.resume)
            for dataset in datasets
            if suite in arguments.only
            and (not arguments.tables or dataset.name in arguments.tables)
        ]
        if results:
            print(f"\n### {suite}")
            _print_dataset_results(results)
        if results and suite in SUITES:
            results_by_suite[suite] = results
    all_results = [result for results in results_by_suite.values() for result in results]
    if all_results:
        _print_summary(results_by_suite)
        _print_uncertainty(all_results)
    if "novelty" in arguments.only:
        novelty.main()


if __name__ == "__main__":
    main()
