"""The reference rows as prepared for metric learning, and refitting with the test rows."""

from dataclasses import dataclass, replace

import numpy as np

from knnserve.utils.arrays import IntArray
from knnserve_training.building.model_state import FittedComponents
from knnserve_training.building.wide_features import convert_coded_embedding
from knnserve_training.calibration.held_out_records import assign_row_numbers
from knnserve_training.calibration.out_of_fold import calibrate_out_of_fold
from knnserve_training.calibration.period_variance import (
    PeriodPredictions,
    adjust_period_coverage,
    predict_periods,
)
from knnserve_training.calibration.residual_model import NumericColumns
from knnserve_training.data.dataset import Dataset, TrainingSet
from knnserve_training.data.extreme_values import (
    CLIPPING_CRITERION,
    EXCLUSION_CRITERION,
    clip_extreme_values,
)
from knnserve_training.data.splits import DatasetSplit
from knnserve_training.metric_learning.coded_embedding import CodedEmbedding
from knnserve_training.selection.cross_validation import ValidationPlan
from knnserve_training.selection.hyperparameter_search import SelectionResult, refit_embedding
from knnserve_training.selection.vector_normalization import select_vector_normalization
from knnserve_training.temporal.date_components import DateExpander
from knnserve_training.temporal.time_series_split import build_period_fold, build_time_series_plan


@dataclass(frozen=True)
class ReferenceSet:
    """The preprocessed rows on which an embedding is fitted, and their validation plan."""

    date_expander: DateExpander
    #: The rows with extreme values clipped and each date expanded into its components.
    training_set: TrainingSet
    #: The same rows, with only the values clipped that the limits exclude. New samples have the
    #: other extreme values too, so clipping those would raise the outlier rate.
    calibration_set: TrainingSet
    row_numbers: IntArray
    numeric_columns: NumericColumns
    #: The time series folds. If None, model selection assigns random folds.
    validation_plan: ValidationPlan | None = None

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, all_rows: TrainingSet, indices: IntArray, seed: int
    ) -> "ReferenceSet":
        """Prepare `all_rows[indices]`, which must be in time order if there is a time column."""
        all_rows = select_vector_normalization(all_rows, indices)
        reference_set = cls._preprocess_rows(dataset, all_rows, indices)
        if dataset.time_column is None:
            return reference_set
        rows = reference_set.training_set
        groups = None if dataset.groups is None else dataset.groups[indices]
        recency_mask = reference_set.date_expander.get_recency_mask(rows)
        plan = build_time_series_plan(
            rows, dataset.time_column.numeric_values[indices], groups, recency_mask, seed
        )
        return replace(reference_set, validation_plan=plan)

    @classmethod
    def _preprocess_rows(
        cls,
        dataset: Dataset,
        all_rows: TrainingSet,
        indices: IntArray,
        expander: DateExpander | None = None,
    ) -> "ReferenceSet":
        rows = all_rows[indices]
        training_rows, calibration_rows = (
            replace(rows, values=clip_extreme_values(rows.values, rows.category_counts, criterion))
            for criterion in (CLIPPING_CRITERION, EXCLUSION_CRITERION)
        )
        expander = expander or DateExpander.from_dataset(dataset, training_rows.values)
        return cls(
            date_expander=expander,
            training_set=expander.expand_dates(training_rows),
            calibration_set=expander.expand_dates(calibration_rows),
            row_numbers=dataset.row_numbers[indices],
            numeric_columns=NumericColumns.from_rows(dataset, calibration_rows),
        )

    def _preprocess_all_rows(
        self,
        dataset: Dataset,
        all_rows: TrainingSet,
        split: DatasetSplit,
        expander: DateExpander | None = None,
    ) -> "ReferenceSet":
        """Return the rows of every partition, with the wide columns as configured for `self`."""
        full_set = self._preprocess_rows(dataset, all_rows, split.all_indices, expander)
        wide_columns = self.training_set.wide_columns
        return replace(
            full_set,
            training_set=replace(full_set.training_set, wide_columns=wide_columns),
            calibration_set=replace(full_set.calibration_set, wide_columns=wide_columns),
        )

    def calibrate_selection(
        self, selection: SelectionResult
    ) -> tuple[FittedComponents, list[PeriodPredictions]]:
        """Return the calibrated components, and the predictions for each time series fold.

        The components take a model's values as input. The list is empty for random folds.
        """
        fitted = calibrate_out_of_fold(self.calibration_set, self.numeric_columns, selection)
        fitted = replace(
            fitted, calibration=assign_row_numbers(fitted.calibration, self.row_numbers)
        )
        periods: list[PeriodPredictions] = []
        if selection.validation_plan.is_temporal:
            periods = predict_periods(self.calibration_set, selection, fitted)
            fitted = adjust_period_coverage(periods, self.calibration_set, fitted)
        if not isinstance(fitted.embedding, CodedEmbedding):
            return self.date_expander.prepend_date_transform(fitted), periods
        return replace(
            fitted,
            embedding=convert_coded_embedding(fitted.embedding, self.date_expander.date_transform),
            wide_features={block.feature.name: block.feature for block in fitted.embedding.blocks},
        ), periods

    def calibrate_with_test_rows(
        self,
        dataset: Dataset,
        all_rows: TrainingSet,
        split: DatasetSplit,
        selection: SelectionResult,
    ) -> FittedComponents:
        """Calibrate the selected embedding again, with the test rows among the reference rows."""
        full_set = self._preprocess_all_rows(dataset, all_rows, split, self.date_expander)
        return full_set.calibrate_selection(selection)[0]

    def refit_with_test_rows(
        self,
        dataset: Dataset,
        all_rows: TrainingSet,
        split: DatasetSplit,
        selection: SelectionResult,
    ) -> FittedComponents:
        """Refit the selected embedding on `all_rows`, and calibrate it on the same folds."""
        full_set = self._preprocess_all_rows(dataset, all_rows, split)
        selection = replace(selection, embedding=refit_embedding(selection, full_set.training_set))
        return full_set.calibrate_selection(selection)[0]

    def refit_with_test_period(
        self,
        dataset: Dataset,
        all_rows: TrainingSet,
        split: DatasetSplit,
        selection: SelectionResult,
    ) -> FittedComponents:
        """Refit the selected embedding on `all_rows`, with the test set as a calibration period.

        The test rows of a time series are the latest, and so the most relevant to new samples.
        """
        reference_count = len(split.reference_indices)
        test_indices = reference_count + np.arange(len(split.test_indices))
        full_set = self._preprocess_all_rows(dataset, all_rows, split)
        recency_mask = full_set.date_expander.get_recency_mask(full_set.training_set)
        test_fold = build_period_fold(
            full_set.training_set, np.arange(reference_count), test_indices, recency_mask
        )
        selection = replace(
            selection,
            embedding=refit_embedding(selection, full_set.training_set),
            validation_plan=replace(
                selection.validation_plan, folds=(*selection.validation_plan.folds, test_fold)
            ),
            fold_embeddings=(*selection.fold_embeddings, selection.embedding),
        )
        return full_set.calibrate_selection(selection)[0]
