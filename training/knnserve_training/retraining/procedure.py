"""The retraining procedure: collect the rows, restore the options, train, and link the lineage."""

import os
from dataclasses import replace

from knnserve.batch.reference_table import export_reference_rows
from knnserve.card import Updates
from knnserve.errors import ModelFileError
from knnserve.inference.row_ids import RowIds
from knnserve.inference.state import TrainingRecord
from knnserve.io import Table, convert_frame_to_table
from knnserve.model import Model
from knnserve.provenance import derive_provenance, get_next_row_number
from knnserve_training.building.model_state import build_target
from knnserve_training.data.dataset import Dataset
from knnserve_training.evaluation.quality_gate import GateEvaluator, QualityGate
from knnserve_training.provenance import drop_stale_positive, restore_settings
from knnserve_training.retraining.dataset import rebuild_dataset
from knnserve_training.retraining.rows import (
    RetrainingRows,
    apply_row_store,
    apply_table,
    collect_model_rows,
)
from knnserve_training.settings import (
    BINARY_OPTIONS,
    ProgressCallback,
    TrainingSettings,
    ignore_progress,
)
from knnserve_training.trainer import Trained, train_model


def retrain_model(
    parent: Model,
    table: Table | None = None,
    row_store: str | os.PathLike[str] | None = None,
    *,
    gate: QualityGate,
    replace_by_id: bool = False,
    force: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> Trained:
    """Train on the rows of `parent`, `row_store` and `table`, with the options of `parent`.

    The quality gate is evaluated, but not enforced.
    """
    record = _get_training_record(parent)
    rows = collect_model_rows(parent)
    if row_store is not None:
        rows = apply_row_store(rows, parent, row_store)
    if table is not None:
        rows = apply_table(rows, parent, table, replace_by_id=replace_by_id, force=force)

    dataset = rebuild_dataset(rows.state, parent.card, record)
    options = dict(
        drop_stale_positive(parent.card["provenance"]["options"], build_target(dataset)) or {}
    )
    dataset = replace(dataset, is_public=parent.card["public"] and not rows.is_changed)
    # A server skips the changes that the model includes, so a stored row must not be held out.
    if rows.has_stored_rows and not options["all_rows"]:
        options["all_rows"] = True
        dataset.notes.append("The test rows were not excluded, because they may be stored rows.")
    settings = _suspend_binary_options(restore_settings(options), dataset)
    trained = train_model(dataset, settings, progress, _build_gate_evaluator(gate, dataset, rows))

    card = trained.card
    card["provenance"] = {
        **derive_provenance(parent.card, card["version"], rows.next_row_number),
        "options": options,
        "data_sha256": card["provenance"]["data_sha256"],
        "row_store": rows.row_store,
    }
    if rows.next_row_number != get_next_row_number(card):
        card["updates"] = Updates(
            added=0, removed=0, next_row=rows.next_row_number, retraining_due=[]
        )
    trained.model.lineage = parent.lineage.derive_child(parent.card)
    return trained


def _get_training_record(model: Model) -> TrainingRecord:
    if record := model.state.update_history.training_record:
        return record
    raise ModelFileError(
        f"the model {model.card['name']} does not record how it was trained, because it comes from "
        "a file of format 1 or 2 or from a scikit-learn Pipeline. Train it again with `knnserve "
        "train`, on its original table or on the rows that `knnserve export` writes."
    )


def _suspend_binary_options(settings: TrainingSettings, dataset: Dataset) -> TrainingSettings:
    """Return `settings` without the options for two classes if `dataset` has gained a class."""
    if len(dataset.classes) == 2 or all(getattr(settings, n) is None for n in BINARY_OPTIONS):
        return settings
    dataset.notes.append(
        "The positive class, the decision threshold and the costs are suspended while the model "
        "has more than two classes."
    )
    return replace(settings, positive=None, threshold=None, cost=None)


def _build_gate_evaluator(
    gate: QualityGate, dataset: Dataset, rows: RetrainingRows
) -> GateEvaluator:
    table = None
    if gate.champion_model is not None:
        frame = export_reference_rows(rows.state, RowIds.from_state(rows.state).to_list(), ())
        table = convert_frame_to_table(frame, dataset.name)
    return gate.build_evaluator(build_target(dataset), table)
