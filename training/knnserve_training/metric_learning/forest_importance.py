"""Feature importances from a small extra-trees forest, which initialise the learned embeddings."""

import numpy as np
from sklearn import config_context
from sklearn.tree import BaseDecisionTree, ExtraTreeClassifier, ExtraTreeRegressor

from knnserve.utils.arrays import Float32Array, FloatArray
from knnserve_training.tasks import map_tasks, track_subtask

#: A larger sample slows the fit and barely changes the importances.
MAX_FOREST_ROWS = 4000
_TREE_COUNT = 30
# With fewer rows, a tree's fit mostly holds the global interpreter lock.
_MIN_CONCURRENT_ROWS = 1000


def compute_forest_importances(
    values: FloatArray | Float32Array, targets: FloatArray, class_count: int
) -> FloatArray:
    """Return a positive importance for each column of `values`. They sum to about 1.

    `class_count` is 0 for regression.
    """
    column_count = values.shape[1]
    if not class_count:
        targets = (targets - targets.mean()) / (targets.std() or 1.0)
    trees = fit_extra_trees(
        ExtraTreeClassifier if class_count else ExtraTreeRegressor,
        values,
        targets,
        min_samples_leaf=3,
        max_features=min(100, 1 + column_count // 3),
    )
    # Trees with no impurity decrease make scikit-learn divide 0 by 0.
    with np.errstate(invalid="ignore", divide="ignore"):
        totals = np.nan_to_num([tree.feature_importances_ for tree in trees]).sum(axis=0)
    return np.asarray((totals / (totals.sum() or 1.0)).clip(0, 1) + 1e-6 / column_count)


def fit_extra_trees(
    tree_type: type[BaseDecisionTree],
    values: FloatArray | Float32Array,
    targets: FloatArray,
    **parameters: int,
) -> list[BaseDecisionTree]:
    """Return the trees of an extra-trees forest on finite `values`.

    scikit-learn's forests reset the process's warning filters for each tree, which is unsafe while
    other folds are fitted in other threads.
    """
    inputs = np.asfortranarray(values, np.float32)
    seeds = np.random.RandomState(0).randint(np.iinfo(np.int32).max, size=_TREE_COUNT)

    def fit_tree(seed: int) -> BaseDecisionTree:
        with config_context(assume_finite=True, skip_parameter_validation=True):
            return tree_type(random_state=seed, **parameters).fit(
                inputs, targets, check_input=False
            )

    with track_subtask(0):
        return map_tasks(
            fit_tree, seeds.tolist(), is_concurrent=len(inputs) >= _MIN_CONCURRENT_ROWS
        )
