"""The positive class and the decision threshold of a binary classifier."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from knnserve.errors import KnnserveError, format_option, format_value
from knnserve.inference.voting import MAJORITY_THRESHOLD, VoteConfig
from knnserve.schema.category_encoder import Scalar
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.settings import BINARY_OPTIONS, TrainingSettings

_THRESHOLDS = np.arange(1, 100) / 100
# A gain in macro F1 is significant if it reaches both this value and this many standard errors.
_MIN_F1_GAIN, _MIN_STANDARD_ERRORS = 0.02, 2.0
_RESAMPLE_COUNT = 200


def resolve_positive_index(
    classes: Sequence[Scalar], labels: Sequence[str], settings: TrainingSettings
) -> int | None:
    """Return the index of the class that `settings.positive` names, or None if it is unset.

    Raises KnnserveError if it names no class, or if a binary option is set for another task.
    """
    for name in BINARY_OPTIONS:
        if getattr(settings, name) is not None and len(classes) != 2:
            actual = f"{len(classes):,} classes" if classes else "a regression target"
            raise KnnserveError(
                f"{format_option(name)}: expected a target with two classes, found {actual}. "
                "Omit this option."
            )
    if settings.positive is None:
        return None
    text = str(settings.positive)
    casefolded_labels = [label.casefold() for label in labels]
    lookups = (settings.positive, classes), (text, labels), (text.casefold(), casefolded_labels)
    for key, options in lookups:
        if key in options:
            return list[object](options).index(key)
    raise KnnserveError(
        f"{format_option('positive')}: expected {format_value(labels[0])} or "
        f"{format_value(labels[1])}, found {format_value(settings.positive)}."
    )


def configure_decision_rule(
    vote_config: VoteConfig,
    training_set: TrainingSet,
    settings: TrainingSettings,
    *,
    positive_index: int | None,
    probabilities: FloatArray | None,
    validation_indices: IntArray,
) -> VoteConfig:
    """Return `vote_config` with the positive class, the error costs and the decision threshold.

    `positive_index` defaults to the minority class. After a thorough search, the threshold is
    tuned on `probabilities`, shape (rows, 2), which are those of the rows at `validation_indices`.
    It is not tuned if `settings.max_error` is set. That bound counts all errors equally, and a
    prediction of the less probable class can never be automated.
    """
    first_class = int(training_set.targets[0])
    if positive_index is None:
        is_minority = 2 * np.count_nonzero(training_set.targets == first_class) < len(training_set)
        positive_index = first_class if is_minority else 1 - first_class
    threshold = settings.fixed_threshold
    can_tune = settings.search != "quick" and settings.max_error is None
    if threshold is None and can_tune and probabilities is not None:
        validation = training_set[validation_indices]
        # The thorough search renumbered the classes, so column 0 is the first row's class.
        positive_probabilities = probabilities[:, int(positive_index != first_class)]
        is_positive = validation.targets == positive_index
        threshold = tune_threshold(positive_probabilities, is_positive, validation.groups)
    costs = settings.cost
    is_tuned = settings.fixed_threshold is None and threshold not in (None, MAJORITY_THRESHOLD)
    return replace(
        vote_config,
        positive_index=positive_index,
        threshold=threshold or MAJORITY_THRESHOLD,
        error_costs=None if costs is None else (float(costs[0]), float(costs[1])),
        is_threshold_tuned=is_tuned,
    )


def tune_threshold(probabilities: FloatArray, is_positive: BoolArray, group_ids: IntArray) -> float:
    """Return 0.5, unless another threshold has a significantly higher macro F1.

    `probabilities` are out-of-fold probabilities of the positive class. Macro F1 is flat and noisy
    near its maximum, while the error rate grows with the distance from 0.5. The result is therefore
    the threshold nearest to 0.5 within one standard error of the best. Standard errors come from a
    Bayesian bootstrap of the groups.
    """
    bin_indices = 2 * np.searchsorted(_THRESHOLDS, probabilities, side="right") + is_positive
    group_codes = np.unique(group_ids, return_inverse=True)[1]
    group_count = group_codes.max() + 1
    rng = np.random.default_rng(0)
    resampled_f1 = np.array(
        [
            _compute_macro_f1(bin_indices, rng.exponential(size=group_count)[group_codes])
            for _ in range(_RESAMPLE_COUNT)
        ]
    )
    f1_scores = _compute_macro_f1(bin_indices, np.ones(len(bin_indices)))

    def compute_standard_errors(index: np.intp) -> FloatArray:
        """Return the standard error of each threshold's F1 minus the F1 at `index`."""
        return np.asarray((resampled_f1 - resampled_f1[:, [index]]).std(axis=0))

    default_index = _THRESHOLDS.searchsorted(MAJORITY_THRESHOLD)
    noise_margins = _MIN_STANDARD_ERRORS * compute_standard_errors(default_index)
    is_significant = f1_scores - f1_scores[default_index] >= np.maximum(_MIN_F1_GAIN, noise_margins)
    if not is_significant.any():
        return MAJORITY_THRESHOLD
    best_index = np.where(is_significant, f1_scores, 0).argmax()
    is_near_best = f1_scores >= f1_scores[best_index] - compute_standard_errors(best_index)
    thresholds = _THRESHOLDS[is_significant & is_near_best]
    return float(thresholds[np.abs(thresholds - MAJORITY_THRESHOLD).argmin()])


def _compute_macro_f1(bin_indices: IntArray, sample_weights: FloatArray) -> FloatArray:
    """Return the macro F1 at each threshold.

    A row's bin index is twice the number of thresholds that it reaches, plus 1 if it is positive.
    """
    counts = np.bincount(bin_indices, sample_weights, 2 * len(_THRESHOLDS) + 2).reshape(-1, 2)
    true_negatives, false_negatives = counts.cumsum(axis=0)[:-1].T
    negative_count, positive_count = counts.sum(axis=0)
    true_positives = positive_count - false_negatives
    error_counts = false_negatives + negative_count - true_negatives + 1e-9
    return np.asarray(
        true_positives / (2 * true_positives + error_counts)
        + true_negatives / (2 * true_negatives + error_counts)
    )
