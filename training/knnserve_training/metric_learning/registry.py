"""The embeddings by name: the default candidates, and the function that fits each."""

from knnserve.errors import TooLargeError, format_option
from knnserve.transforms.embedding import Embedding
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import sample_indices
from knnserve_training.metric_learning.linear import LinearMetricLearner
from knnserve_training.metric_learning.neural import fit_neural_embedding
from knnserve_training.metric_learning.standard import build_unscaled_embedding

#: These embeddings do not use the target, so one fit is valid for every fold.
UNSUPERVISED_EMBEDDINGS = ("standard", "unscaled")
#: The limit on rows times one-hot encoded columns, for every embedding except "neural".
MAX_ONE_HOT_ELEMENTS = 500_000_000

_MIN_SUPERVISED_ROWS = 30
# Above these limits, one-hot columns make the model size proportional to rows times categories,
# and a linear embedding is slow to search and is rarely selected.
_MAX_LINEAR_CATEGORIES, _MAX_LINEAR_ELEMENTS = 256, 2_000_000
_MAX_BLENDED_ROWS = 1000
# A linear embedding is fitted to a sample. The cost is its squared row count times the columns.
_MAX_LINEAR_ROWS, _MAX_LINEAR_COST = 20_000, 4e10


def is_fold_independent(embedding_name: str, training_set: TrainingSet) -> bool:
    """Return whether one fit is valid for every fold: it uses no target and no vocabulary."""
    return embedding_name in UNSUPERVISED_EMBEDDINGS and not training_set.wide_columns


def get_default_embedding_names(training_set: TrainingSet) -> list[str]:
    """Return the embeddings whose likely gain justifies their training time on `training_set`."""
    row_count, one_hot_width = len(training_set), len(training_set.one_hot_feature_indices)
    if row_count < _MIN_SUPERVISED_ROWS:
        return ["standard"]
    if training_set.wide_columns:
        return ["neural"]
    category_count = training_set.category_counts.sum()
    if category_count > _MAX_LINEAR_CATEGORIES or row_count * one_hot_width > _MAX_LINEAR_ELEMENTS:
        return ["neural"]
    if row_count > _MAX_BLENDED_ROWS or one_hot_width == 1:
        return ["neural", "standard"]
    return ["neural", "standard", "blended"]


def check_one_hot_size(training_set: TrainingSet) -> None:
    """Raise TooLargeError if the one-hot encoded `training_set` has too many elements."""
    row_count, one_hot_width = len(training_set), len(training_set.one_hot_feature_indices)
    if row_count * one_hot_width > MAX_ONE_HOT_ELEMENTS:
        raise TooLargeError(
            f"{row_count:,} rows of {one_hot_width:,} columns, after one-hot encoding, exceed "
            f"the limit of {MAX_ONE_HOT_ELEMENTS:,} elements for a linear embedding. Use the "
            f"neural {format_option('space')}, or exclude a column with {format_option('drop')}."
        )


def fit_embedding(
    embedding_name: str,
    training_set: TrainingSet,
    standard_embedding: Embedding,
    *,
    for_validation: bool = False,
) -> Embedding:
    """Fit the embedding named `embedding_name` to `training_set`.

    A linear embedding is appended to `standard_embedding`. With `for_validation`, the result is
    used only to estimate metrics, so a neural embedding has fewer networks and smaller batches.
    """
    row_count = len(training_set)
    if embedding_name == "neural":
        return fit_neural_embedding(training_set, for_validation=for_validation)
    if embedding_name == "standard":
        return standard_embedding
    if embedding_name == "unscaled":
        return build_unscaled_embedding(standard_embedding)
    row_budget = int((_MAX_LINEAR_COST / len(training_set.one_hot_feature_indices)) ** 0.5)
    subsample = training_set[sample_indices(row_count, min(_MAX_LINEAR_ROWS, row_budget))]
    return LinearMetricLearner(subsample, standard_embedding).fit_embedding(embedding_name)
