"""The accuracy and training cost of models with text or vector features.

python -m benchmarks.text_quality DATA_DIRECTORY [--only SECTION...] [--tables NAME...]
    [--vector-directory DIRECTORY] [--declare-text] [--resume]

Prints the Markdown tables of "Text and vector features" in docs/quality.md, which also lists the
files that DATA_DIRECTORY must hold. Every result is stored in build/text_quality. The baselines'
results are always reused, and knnserve's only with --resume.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gmean

import knnserve
from benchmarks.environments import REPOSITORY_ROOT, ensure_peer_python
from benchmarks.measurement import print_header, print_row
from benchmarks.novelty import TOLERATE_ALL
from benchmarks.text_baselines import (
    compute_error,
    predict_with_logistic_regression,
    select_baselines,
)
from benchmarks.text_datasets import DATASETS_BY_NAME, HOLDOUT_DATASETS, TextDataset
from benchmarks.training import benchmark_train_command, make_classification_table
from knnserve.text.static_embedding import load_static_embedding

_ENCODER_NAME = "minishlab/potion-base-8M"
_ENCODERS = {"default": None, "encoder": _ENCODER_NAME}
_INTENT_TABLES = ["banking77", "clinc150", "hint3_curekart", "hwu64"]
_FEW_SHOT_CLASS_SIZE = 10
_FALSE_ALARM_RATE = 0.05
_CACHE_DIRECTORY = REPOSITORY_ROOT / "build" / "text_quality"


@dataclass(frozen=True)
class Options:
    """The command line's options."""

    data_directory: Path
    vector_directory: Path
    table_names: list[str]
    declare_text: bool
    resume: bool

    @property
    def intent_datasets(self) -> list[TextDataset]:
        return [DATASETS_BY_NAME[name] for name in _INTENT_TABLES if name in self.table_names]


def _load_or_compute(name: str, compute: Callable[[], Any], *, reuse: bool = True) -> Any:
    """Return the stored result `name` if `reuse` allows. Otherwise compute and store it."""
    path = _CACHE_DIRECTORY / f"{name}.json"
    if not (reuse and path.exists()):
        result = compute()
        _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())


def _evaluate_baseline(
    predict: Callable[..., Any], dataset: TextDataset, train: pd.DataFrame, test: pd.DataFrame
) -> float:
    return compute_error(dataset, test[dataset.target], predict(dataset, train, test))


def _evaluate_logistic_regression(
    dataset: TextDataset,
    split: tuple[pd.DataFrame, pd.DataFrame],
    split_vectors: list[np.ndarray],
) -> float:
    (train, test), (train_vectors, test_vectors) = split, split_vectors
    targets = train[dataset.target].to_numpy()
    y_pred = predict_with_logistic_regression(dataset, train_vectors, targets, test_vectors)
    return compute_error(dataset, test[dataset.target], y_pred)


def _evaluate_knnserve(
    dataset: TextDataset,
    train: pd.DataFrame,
    test: pd.DataFrame,
    *,
    declare_text: bool = False,
    text_encoder: str | None = None,
    out_of_scope_path: Path | None = None,
) -> dict[str, Any]:
    """Train and test a model. Unless `declare_text`, knnserve itself detects the text columns."""
    model = knnserve.train(
        train,
        dataset.target,
        task=dataset.task,
        text=dataset.text_columns if declare_text else None,
        text_encoder=text_encoder,
        tolerate=TOLERATE_ALL,
    ).model
    samples = test.drop(columns=dataset.target)
    outputs = model.predict_table(samples)
    results = {
        "error": compute_error(dataset, test[dataset.target], outputs["prediction"]),
        "outlier_rate": float(outputs["outlier"].mean()),
        "k": model.card["selected"]["k"],
        "features": {feature["name"]: feature["type"] for feature in model.card["features"]},
    }
    if dataset.is_classification:
        top_probabilities = model.predict_proba(samples).max(axis=1)
        results["overconfidence"] = float(top_probabilities.mean()) - (1 - results["error"])
    if out_of_scope_path and out_of_scope_path.exists():
        queries = pd.read_csv(out_of_scope_path).drop(columns=dataset.target)
        threshold = outputs["novelty"].quantile(1 - _FALSE_ALARM_RATE)
        novelty = model.predict_table(queries)["novelty"]
        results["out_of_scope_recall"] = float((novelty > threshold).mean())
    return results


def _format_error(dataset: TextDataset, error: float | None) -> str:
    if error is None:
        return ""
    if dataset.is_classification:
        return f"{error:.1%}"
    return f"{error:,.0f}" if error >= 100 else f"{error:.3f}"


def _benchmark_tables(options: Options) -> None:
    """Compare the test error, with and without the encoder, with that of the best baseline."""
    baseline_names = ["TF-IDF", "fastText", "skrub"]
    print_header("Table", "Rows", *baseline_names, "knnserve", "Ratio", "With encoder", "Ratio")
    ratios, recalls, overconfidences = [], [], []
    for name in options.table_names:
        dataset = DATASETS_BY_NAME[name]
        train, test = dataset.load_split(options.data_directory)
        baseline_errors = {
            baseline: _load_or_compute(
                f"{name} {baseline}", partial(_evaluate_baseline, predict, dataset, train, test)
            )
            for baseline, predict in select_baselines(dataset, train).items()
        }
        cells = [
            _format_error(dataset, baseline_errors.get(baseline)) for baseline in baseline_names
        ]
        suite = "held-out" if dataset in HOLDOUT_DATASETS else "development"
        for variant, text_encoder in _ENCODERS.items():
            evaluate = partial(
                _evaluate_knnserve,
                dataset,
                train,
                test,
                declare_text=options.declare_text,
                text_encoder=text_encoder,
                out_of_scope_path=options.data_directory / f"{name}_oos.csv",
            )
            result_name = f"{name} knnserve {variant}" + " declared" * options.declare_text
            results = _load_or_compute(result_name, evaluate, reuse=options.resume)
            ratio = results["error"] / min(baseline_errors.values())
            cells += [_format_error(dataset, results["error"]), f"{ratio:.2f}"]
            ratios += [(tables, variant, ratio) for tables in ("all", suite)]
            if "overconfidence" in results:
                overconfidences.append((name, variant, f"{results['overconfidence']:+.1%}"))
            if "out_of_scope_recall" in results:
                recalls.append((name, variant, f"{results['out_of_scope_recall']:.1%}"))
        print_row(name + "*" * (suite == "held-out"), f"{len(train):,}", *cells)

    print_header("Tables", "Model", "Geometric mean ratio", "Worst ratio")
    frame = pd.DataFrame(ratios, columns=["tables", "variant", "ratio"])
    for keys, group in frame.groupby(["tables", "variant"])["ratio"]:
        print_row(*keys, f"{gmean(group):.3f}", f"{group.max():.2f}")
    print_header("Table", "Model", f"Out-of-scope recall at {_FALSE_ALARM_RATE:.0%} false alarms")
    for cells in recalls:
        print_row(*cells)
    print_header("Table", "Model", "Mean top probability minus accuracy")
    for cells in overconfidences:
        print_row(*cells)


def _benchmark_few_shot(options: Options) -> None:
    """Compare with logistic regression on the encoder's embeddings, with few rows a class."""
    print_header(f"{_FEW_SHOT_CLASS_SIZE} rows a class", "Logistic regression", "knnserve")
    static_embedding = load_static_embedding(_ENCODER_NAME)
    for dataset in options.intent_datasets:
        train, test = dataset.load_split(options.data_directory)
        shuffled = train.sample(frac=1, random_state=0)
        split = shuffled.groupby(dataset.target).head(_FEW_SHOT_CLASS_SIZE), test
        vectors = [static_embedding.encode(list(rows[dataset.text_columns[0]])) for rows in split]
        _compare_with_logistic_regression(
            f"{dataset.name} few-shot",
            dataset,
            partial(_evaluate_logistic_regression, dataset, split, vectors),
            partial(_evaluate_knnserve, dataset, *split, text_encoder=_ENCODER_NAME),
            options,
        )


def _benchmark_vectors(options: Options) -> None:
    """Compare with logistic regression on the sentence embeddings in `options.vector_directory`."""
    print_header("Sentence embeddings", "Logistic regression", "knnserve")
    for dataset in options.intent_datasets:
        split = dataset.load_split(options.data_directory)
        vectors = [
            np.load(options.vector_directory / f"{dataset.name}{suffix}.npy")[rows.index]
            for suffix, rows in zip(("", "_test"), split, strict=True)
        ]
        vector_split = [
            rows[[dataset.target]].assign(embedding=list(row_vectors))
            for rows, row_vectors in zip(split, vectors, strict=True)
        ]
        _compare_with_logistic_regression(
            f"{dataset.name} vectors",
            dataset,
            partial(_evaluate_logistic_regression, dataset, split, vectors),
            partial(_evaluate_knnserve, dataset, *vector_split),
            options,
        )


def _compare_with_logistic_regression(
    name: str,
    dataset: TextDataset,
    evaluate_baseline: Callable[[], float],
    evaluate_knnserve: Callable[[], dict[str, Any]],
    options: Options,
) -> None:
    """Print one row with the error of each, and store the results under `name`."""
    baseline_error = _load_or_compute(f"{name}-logistic", evaluate_baseline)
    error = _load_or_compute(f"{name}-knnserve", evaluate_knnserve, reuse=options.resume)["error"]
    print_row(dataset.name, _format_error(dataset, baseline_error), _format_error(dataset, error))


def _pool_texts(data_directory: Path, row_count: int) -> pd.DataFrame:
    """Return a sample of the short texts of all classification tables, with the target "y"."""
    frames = [
        pd.DataFrame({"text": rows[dataset.text_columns[0]], "y": name + rows[dataset.target]})
        for name, dataset in DATASETS_BY_NAME.items()
        if dataset.is_classification
        for rows in dataset.load_split(data_directory)
    ]
    return pd.concat(frames).dropna().sample(row_count, random_state=0)


def _benchmark_training_cost(options: Options) -> None:
    banking = DATASETS_BY_NAME["banking77"].load_split(options.data_directory)[0]
    benchmark_train_command(
        {
            "10,000 x 13 numbers": partial(make_classification_table, 10_000, 13),
            "10,000 texts": lambda: banking[:10_000].rename(columns={"category": "y"}),
            "100,000 texts": partial(_pool_texts, options.data_directory, 100_000),
        }
    )


def main() -> None:
    sections = {
        "tables": _benchmark_tables,
        "few-shot": _benchmark_few_shot,
        "vectors": _benchmark_vectors,
        "training": _benchmark_training_cost,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--vector-directory", type=Path, help="default: DATA_DIRECTORY")
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--tables", nargs="+", choices=DATASETS_BY_NAME)
    parser.add_argument("--declare-text", action="store_true", help="pass the columns as --text")
    parser.add_argument("--resume", action="store_true")
    arguments = parser.parse_args()
    if not (find_spec("skrub") and find_spec("fasttext")):
        python = ensure_peer_python("text")
        os.execv(python, [python, "-m", "benchmarks.text_quality", *sys.argv[1:]])
    options = Options(
        arguments.data_directory,
        arguments.vector_directory or arguments.data_directory,
        arguments.tables or list(DATASETS_BY_NAME),
        arguments.declare_text,
        arguments.resume,
    )
    for name in arguments.only:
        sections[name](options)


if __name__ == "__main__":
    main()
