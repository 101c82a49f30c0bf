"""Classification metrics from each class's true positives, support and predicted count."""

import numpy as np

from knnserve.utils.arrays import FloatArray


def compute_precision_recall_f1(counts: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return each class's precision, recall and F1 from `counts` (3, classes), with 0 for 0/0."""
    true_positives, support, predicted_counts = counts
    precision, recall, f1 = (
        true_positives / np.where(denominator > 0, denominator, 1)
        for denominator in (predicted_counts, support, (support + predicted_counts) / 2)
    )
    return precision, recall, f1


def compute_classification_metrics(counts: FloatArray) -> dict[str, FloatArray]:
    """Return accuracy and macro averages from `counts` (3, classes) or (3, classes, resamples)."""
    # As in scikit-learn, a macro average is over the classes that occur or are predicted.
    class_count = (counts[1] + counts[2] > 0).sum(axis=0)
    precision, recall, f1 = (
        rate.sum(axis=0) / class_count for rate in compute_precision_recall_f1(counts)
    )
    return {
        "accuracy": counts[0].sum(axis=0) / counts[1].sum(axis=0),
        "precision_macro": precision,
        "recall_macro": recall,
        "f1_macro": f1,
    }
