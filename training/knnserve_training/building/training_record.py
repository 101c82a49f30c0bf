"""What a model file stores about its training run, so that `retrain` can repeat the run."""

from collections.abc import Sequence

from knnserve.batch.reference_table import decode_reference_columns
from knnserve.inference.held_out_rows import HeldOutRows
from knnserve.inference.state import ModelState, TrainingRecord
from knnserve_training.data.dataset import Dataset


def build_training_record(
    dataset: Dataset, initial_feature_names: Sequence[str], held_out_state: ModelState | None
) -> TrainingRecord:
    """Return the record of a run that added date features to `initial_feature_names`.

    `dataset` has those date features. The rows of `held_out_state` are not in the saved model.
    """
    held_out_rows = HeldOutRows([], {})
    if held_out_state is not None:
        held_out_rows = HeldOutRows(
            held_out_state.row_numbers.tolist(), decode_reference_columns(held_out_state)
        )
    return TrainingRecord(
        first_added_row_number=int(dataset.row_numbers.max()) + 1,
        date_components=dataset.date_components,
        selected_dates=tuple(
            name for name in dataset.feature_names if name not in initial_feature_names
        ),
        held_out_rows=held_out_rows.to_json(),
    )
