"""The effect of preferring a smaller K on the listed share of the vote and on the test error.

Each dataset is searched once. The selected K is compared with the one that a small penalty selects
from the same cross-validation results and embedding. Arguments restrict the run to those datasets.
"""

import sys
from typing import NamedTuple

import numpy as np

from benchmarks.datasets import DEVELOPMENT_DATASETS, HOLDOUT_DATASETS, DatasetSpec
from benchmarks.measurement import print_header, print_row
from knnserve.inference.voting import VoteConfig, compute_vote_from_neighbors
from knnserve.io import convert_frame_to_table
from knnserve.search.index import NeighborIndex
from knnserve_training.columns.dataset_builder import build_dataset
from knnserve_training.columns.roles import ColumnOptions
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import group_dataset_rows
from knnserve_training.selection.candidates import Candidate
from knnserve_training.selection.hyperparameter_search import (
    SelectionResult,
    select_hyperparameters,
)
from knnserve_training.settings import TrainingSettings

DATASET_NAMES = [
    "wa_churn",
    "mlc_churn",
    "credit_data",
    "attrition",
    "OJ",
    "HMDA",
    "CreditCard",
    "Chile",
    "SaratogaHouses",
    "Wage",
]
#: The number of neighbours that /neighbors lists by default.
_LISTED_COUNT = 64
_MAX_REFERENCE_COUNT = 3000


class Outcome(NamedTuple):
    """The results of one K on the test rows."""

    k: int
    median_listed_weight: float
    #: The error rate or the mean absolute error.
    error: float
    #: The log loss or the RMSE.
    loss: float


def select_baseline_candidate(selection: SelectionResult) -> Candidate:
    """Apply a penalty of at most 0.1% of the loss for each doubling of K."""
    results = selection.candidate_results
    best = min(results.values(), key=lambda result: result.loss)
    penalty = min(best.standard_error / 16, best.loss / 1000)
    return min(
        (candidate for candidate in results if candidate.space == selection.best_candidate.space),
        key=lambda candidate: results[candidate].loss + penalty * np.log2(candidate.k),
    )


def evaluate_candidate(
    candidate: Candidate, selection: SelectionResult, reference: TrainingSet, test: TrainingSet
) -> Outcome:
    """Vote in the selected embedding, with the K and the distance scale of `candidate`."""
    results, embedding = selection.candidate_results, selection.embedding
    scale = results[candidate].distance_scale / results[selection.best_candidate].distance_scale
    index = NeighborIndex(embedding.transform(reference.values))
    indices, distances = index.search_neighbors(embedding.transform(test.values), candidate.k)
    parameters = VoteConfig(candidate.k, candidate.weights).to_parameters(reference.class_count)
    predictions, probabilities, weights, _ = compute_vote_from_neighbors(
        indices, scale * distances, reference.targets, parameters
    )
    if reference.class_count:
        true_probabilities = probabilities[np.arange(len(test)), test.targets.astype(int)]
        error = np.mean(predictions != test.targets)
        loss = -np.log(np.maximum(true_probabilities, 1 / len(reference))).mean()
    else:
        residuals = predictions - test.targets
        error, loss = np.abs(residuals).mean(), np.sqrt(np.mean(residuals**2))
    return Outcome(candidate.k, np.median(weights[:, :_LISTED_COUNT].sum(axis=1)), error, loss)


def compare_rules(spec: DatasetSpec) -> tuple[Outcome, Outcome]:
    """Return the outcomes of the penalty's K and of the selected K."""
    options = ColumnOptions(target="y", task=spec.task, no_time=True, no_group=True)
    dataset = build_dataset(convert_frame_to_table(spec.load()), options)
    rows = TrainingSet.from_dataset(dataset, group_dataset_rows(dataset).groups)
    reference_count = min(2 * len(rows) // 3, _MAX_REFERENCE_COUNT)
    reference, test = rows[:reference_count], rows[reference_count:]
    selection = select_hyperparameters(reference, TrainingSettings(search="thorough"))
    return (
        evaluate_candidate(select_baseline_candidate(selection), selection, reference, test),
        evaluate_candidate(selection.best_candidate, selection, reference, test),
    )


def main() -> None:
    specs = {spec.name: spec for spec in DEVELOPMENT_DATASETS + HOLDOUT_DATASETS}
    print_header("Dataset", "K", "Listed share", "Error ratio", "Loss ratio")
    for name in sys.argv[1:] or DATASET_NAMES:
        baseline, selected = compare_rules(specs[name])
        print_row(
            name,
            f"{baseline.k} to {selected.k}",
            f"{baseline.median_listed_weight:.0%} to {selected.median_listed_weight:.0%}",
            f"{selected.error / baseline.error:.3f}",
            f"{selected.loss / baseline.loss:.3f}",
        )


if __name__ == "__main__":
    main()
