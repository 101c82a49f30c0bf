"""Estimates of a model's scores on unlabelled rows, by simulating their errors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnserve.drift.binning import build_number_channel, compute_rounded_range
from knnserve.drift.error_model import PROBABILITY_EDGES, ErrorModel, fit_error_model
from knnserve.drift.kernel import (
    CELL_COUNT,
    CELL_SHAPE,
    FALSE_NEGATIVE_COUNT,
    FALSE_POSITIVE_COUNT,
    NOVELTY_EDGES,
    PREDICTED_COUNT,
)
from knnserve.drift.report_types import EstimatedScore
from knnserve.drift.two_sample import normalize_counts
from knnserve.inference.class_metrics import (
    compute_classification_metrics,
    compute_precision_recall_f1,
)
from knnserve.inference.held_out_predictions import HeldOutPredictions
from knnserve.inference.voting import VoteConfig
from knnserve.utils.arrays import FloatArray, IntArray

_DRAW_COUNT = 400

#: Each score's value in each of several simulations.
_ScoreDraws = dict[str, FloatArray]


def _find_cells(strata: IntArray, output_bins: IntArray, novelty: FloatArray) -> IntArray:
    novelty_bins = np.searchsorted(NOVELTY_EDGES, novelty, "right")
    return np.asarray(np.ravel_multi_index((strata, output_bins, novelty_bins), CELL_SHAPE))


def _summarize_draws(draws: _ScoreDraws, reference: _ScoreDraws) -> dict[str, EstimatedScore]:
    """Return the scores that are defined in the reference and in at least half of the draws."""
    scores = {}
    for name, values in draws.items():
        values = values[np.isfinite(values)]
        if 2 * len(values) >= _DRAW_COUNT and np.isfinite(reference[name][0]):
            value, (low, high) = values.mean(), np.quantile(values, [0.025, 0.975])
            numbers = value, min(low, value), max(high, value), reference[name][0]
            value, low, high, reference_value = (float(f"{number:.4g}") for number in numbers)
            scores[name] = EstimatedScore(
                value=value, interval=[low, high], reference=reference_value
            )
    return scores


@dataclass(frozen=True, eq=False)
class RegressionEstimator:
    """Estimates the RMSE and the MAE from the predicted squared and absolute errors."""

    #: The edges and labels of the bins of the predicted value, and their held-out counts.
    output_edges: FloatArray
    labels: tuple[str, ...]
    prediction_counts: FloatArray
    #: The errors of both models are in this unit, so that their squares cannot overflow.
    scale: float
    squared_model: ErrorModel
    absolute_model: ErrorModel
    reference_scores: _ScoreDraws

    @classmethod
    def from_predictions(cls, held_out: HeldOutPredictions) -> "RegressionEstimator":
        predictions = held_out.predictions
        channel = build_number_channel(predictions, compute_rounded_range(predictions))
        output_bins = channel.edges.searchsorted(predictions, "right")
        cells = _find_cells(np.zeros_like(output_bins), output_bins, held_out.novelty)
        errors = np.abs(predictions - held_out.y_true)
        scale = float(errors.max())
        errors = errors / (scale or 1)
        return cls(
            channel.edges,
            channel.labels,
            np.bincount(output_bins, minlength=len(channel.labels)).astype(float),
            scale,
            fit_error_model(cells, errors**2, held_out.group_ids, is_binary=False),
            fit_error_model(cells, errors, held_out.group_ids, is_binary=False),
            {
                "rmse": scale * np.sqrt((errors**2).mean(keepdims=True)),
                "mae": scale * errors.mean(keepdims=True),
            },
        )

    def estimate_scores(
        self, cells: FloatArray, classes: FloatArray, shift: float
    ) -> dict[str, EstimatedScore]:
        """Return the scores of the rows with these counts of `cells`. `classes` is empty."""
        rng = np.random.default_rng(0)
        mse, mae = (
            model.draw_errors(cells, shift, _DRAW_COUNT, rng).sum(axis=1) / cells.sum()
            for model in (self.squared_model, self.absolute_model)
        )
        draws = {"rmse": self.scale * np.sqrt(mse), "mae": self.scale * mae}
        return _summarize_draws(draws, self.reference_scores)


@dataclass(frozen=True, eq=False)
class ClassificationEstimator:
    """Estimates the card's scores from the calibrated probability of each predicted class."""

    vote_config: VoteConfig
    model: ErrorModel
    #: The number of held-out predictions of each class.
    prediction_counts: FloatArray
    reference_scores: _ScoreDraws

    output_edges = PROBABILITY_EDGES

    @classmethod
    def from_predictions(
        cls, held_out: HeldOutPredictions, class_count: int, vote_config: VoteConfig
    ) -> "ClassificationEstimator":
        y_pred, y_true = held_out.predictions.astype(np.int64), held_out.y_true.astype(np.int64)
        output_bins = PROBABILITY_EDGES.searchsorted(held_out.probabilities, "right")
        cells = _find_cells(y_pred * (class_count == 2), output_bins, held_out.novelty)
        errors = (y_pred != y_true).astype(float)
        model = fit_error_model(cells, errors, held_out.group_ids, is_binary=True)
        predicted_counts = np.bincount(y_pred, minlength=class_count).astype(float)
        estimator = cls(vote_config, model, predicted_counts, {})
        if class_count == 2:
            scores = estimator._compute_binary_scores(
                np.bincount(cells, minlength=CELL_COUNT).astype(float),
                np.bincount(cells, errors, CELL_COUNT)[None].astype(float),
            )
        else:
            error_counts = (np.bincount(y, errors, class_count)[None] for y in (y_pred, y_true))
            scores = compute_classification_metrics(_stack_counts(predicted_counts, *error_counts))
        return replace(estimator, reference_scores=scores)

    def estimate_scores(
        self, cells: FloatArray, classes: FloatArray, shift: float
    ) -> dict[str, EstimatedScore]:
        """Return the scores of the rows with these counts of `cells` and of `classes`."""
        rng = np.random.default_rng(0)
        errors = self.model.draw_errors(cells, shift, _DRAW_COUNT, rng)
        if len(classes) == 2:
            draws = self._compute_binary_scores(cells, errors)
        else:
            error_counts = errors.sum(axis=1).astype(np.int64)
            false_positives, false_negatives = (
                rng.multinomial(error_counts, normalize_counts(weights.clip(0) + 1e-9))
                for weights in classes[:, [FALSE_POSITIVE_COUNT, FALSE_NEGATIVE_COUNT]].T
            )
            counts = _stack_counts(classes[:, PREDICTED_COUNT], false_positives, false_negatives)
            draws = compute_classification_metrics(counts)
            draws["accuracy"] = 1 - error_counts / cells.sum()
        return _summarize_draws(draws, self.reference_scores)

    def _compute_binary_scores(self, cells: FloatArray, errors: FloatArray) -> _ScoreDraws:
        """Return the scores for `errors`, the number of errors of shape (draws, CELL_COUNT)."""
        row_counts = cells.reshape(CELL_SHAPE).sum(axis=2)
        errors = errors.reshape(-1, *CELL_SHAPE).sum(axis=3)
        error_counts = errors.sum(axis=2)
        counts = _stack_counts(row_counts.sum(axis=1), error_counts, error_counts[:, ::-1])
        scores = compute_classification_metrics(counts)
        if (positive := self.vote_config.positive_index) is not None:
            precision, recall, _ = compute_precision_recall_f1(counts)
            recall = np.where(counts[1] > 0, recall, np.nan)
            scores["precision"] = np.where(counts[2, positive] > 0, precision[positive], np.nan)
            scores["recall"] = recall[positive]
            scores["false_positive_rate"] = 1 - recall[1 - positive]
            if costs := self.vote_config.error_costs:
                scores["cost"] = error_counts[:, [1 - positive, positive]] @ costs / cells.sum()
        return scores | {"auc": _compute_auc(row_counts, errors)}


def _stack_counts(
    predicted_counts: FloatArray, false_positives: NDArray[Any], false_negatives: NDArray[Any]
) -> FloatArray:
    """Return the true positives, support and predicted count, shape (3, classes, draws)."""
    true_positives = np.maximum(predicted_counts - false_positives, 0)
    arrays = np.broadcast_arrays(true_positives, true_positives + false_negatives, predicted_counts)
    return np.array(arrays).transpose(0, 2, 1)


def _compute_auc(row_counts: FloatArray, errors: FloatArray) -> FloatArray:
    """Return each draw's ROC AUC from counts by predicted class and probability bin, or NaN."""
    # The bins are put in the ascending order of the probability of class 1.
    totals = np.append(row_counts[0, ::-1], row_counts[1])
    positives = np.hstack([errors[:, 0, ::-1], row_counts[1] - errors[:, 1]])
    negatives = totals - positives
    ordered_pairs = (positives * (np.cumsum(negatives, axis=1) - negatives / 2)).sum(axis=1)
    pair_counts = positives.sum(axis=1) * negatives.sum(axis=1)
    return np.asarray(ordered_pairs / np.where(pair_counts > 0, pair_counts, np.nan))
