"""Evaluation of a predetermined embedding, k and weight function, in place of a search."""

from knnserve.inference.voting import VoteConfig
from knnserve.transforms.embedding import Embedding
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import sample_indices
from knnserve_training.selection.candidates import (
    EXTRA_TIE_NEIGHBORS,
    evaluate_candidates,
)
from knnserve_training.selection.cross_validation import (
    build_leave_one_out_plan,
    find_out_of_fold_neighbors,
)
from knnserve_training.selection.hyperparameter_search import SelectionResult

_MAX_FIXED_CANDIDATE_ROWS = 2000


def evaluate_fixed_candidate(
    training_set: TrainingSet, *, embedding: Embedding, vote_config: VoteConfig
) -> SelectionResult:
    """Evaluate `embedding` and `vote_config` by leave-one-out, as the only candidate.

    `embedding` must have been fitted without the targets.
    """
    plan = build_leave_one_out_plan(training_set)
    query_indices = sample_indices(len(training_set), _MAX_FIXED_CANDIDATE_ROWS)
    neighbors = find_out_of_fold_neighbors(
        training_set, plan.folds, [embedding], query_indices, vote_config.k + EXTRA_TIE_NEIGHBORS
    )
    y_true = training_set.targets[query_indices]
    ((candidate, result),) = evaluate_candidates(
        "given",
        neighbors,
        y_true,
        training_set,
        k_values=[vote_config.k],
        weight_functions=[vote_config.weights],
    )
    return SelectionResult(
        best_candidate=candidate,
        embedding=embedding,
        vote_config=vote_config,
        candidate_results={candidate: result},
        description=f"{plan.description} on {len(query_indices):,} reference rows",
        validation_plan=plan,
        fold_embeddings=(embedding,),
    )
