"""The result of an update: the new model version, its Pipeline and its card."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import sklearn
from sklearn.pipeline import Pipeline

from knnserve.card import Card, Updates
from knnserve.inference.state import ModelState, RetrainingReason
from knnserve.model import Model
from knnserve.persistence.format3 import FORMAT_VERSION, compute_model_version
from knnserve.provenance import derive_provenance, get_next_row_number
from knnserve.rows.class_remapping import reindex_card_classes
from knnserve.schema.feature import index_by_column
from knnserve.schema.numeric import NumericFeature
from knnserve.utils.arrays import BoolArray, FloatArray
from knnserve_training.building.new_categories import compute_unseen_category_mask
from knnserve_training.calibration.abstention_card import set_abstention_entry
from knnserve_training.card import build_feature_entries, find_uncalibrated_classes
from knnserve_training.data.extreme_values import mask_extreme_values
from knnserve_training.data.splits import sample_indices
from knnserve_training.evaluation.table_evaluation import Evaluation
from knnserve_training.export.sklearn_pipeline import build_reference_frame, build_sklearn_pipeline
from knnserve_training.provenance import drop_stale_positive
from knnserve_training.trainer import Trained
from knnserve_training.updates.retraining import (
    RETRAINING_MESSAGES,
    find_retraining_reasons,
    format_retraining_notes,
)

_CHECK_SAMPLE_SIZE = 200


@dataclass(frozen=True, kw_only=True)
class Updated(Trained):
    """A new model version, as returned by `knnserve.add` and `knnserve.remove`.

    It is a `Trained`, so it can be saved, evaluated or updated again. The original model is not
    modified, and no file is written until `save` is called.

    Attributes
    ----------
    model : Model
        The updated model. It has the embedding of the original model.
    pipeline : sklearn.pipeline.Pipeline
        A scikit-learn Pipeline that makes the same predictions as `model`.
    card : dict
        The updated model card. Its test metrics are still those from training.
    gate_results : sequence
        Inherited from `Trained`. Empty for an update, whose quality gate runs before it is made.
    rows : list of int
        The row numbers of the added or removed rows, in ascending order.
    notes : list of str
        Messages about the update, such as new classes or values outside the previous limits.
    evaluation : dict or None
        The metrics of the original model on the added rows, in the format that
        `knnserve.evaluate` returns. None after `knnserve.remove`.
    retraining_due : list of str
        The reasons to retrain the model. Empty if retraining is not recommended.

    See Also
    --------
    knnserve.add : Add labelled rows to a model.
    knnserve.remove : Remove rows from a model by ID or row number.

    Examples
    --------
    >>> import knnserve
    >>> trained = knnserve.train(search="quick")
    >>> updated = knnserve.remove(trained, row=[3, 5])
    >>> updated.rows
    [3, 5]
    >>> updated.card["updates"]["removed"]
    2
    >>> updated.retraining_due
    []
    """

    rows: list[int]
    notes: list[str]
    evaluation: Evaluation | None = None

    @property
    def retraining_due(self) -> list[str]:
        """The reasons to retrain the model, oldest first. Empty if there are none."""
        return self.card["updates"]["retraining_due"]


def get_updatable_state(model: Model) -> ModelState:
    """Return the state of `model`, with a margin on each feature whose limits follow its range.

    Format 1 does not record whether limits were derived from the rows or set by the user. They
    count as derived if the card's `range_margin` reproduces them.
    """
    state = model.state
    if model.card["format"] > 1:
        return state
    # In format 1, every feature has one column.
    features = list(state.definition.features)
    for index, feature in index_by_column(features, NumericFeature).items():
        with_margin = replace(feature, margin=model.card["range_margin"])
        refitted = with_margin.with_statistics(
            state.reference_values[:, [index]], mask_extreme_values
        )
        if refitted.limits == feature.limits:
            features[index] = with_margin
    return replace(state, definition=replace(state.definition, features=tuple(features)))


def build_updated_model(
    parent: Model, state: ModelState, card: Card, previous_points: FloatArray, stale_mask: BoolArray
) -> tuple[Model, Pipeline]:
    """Return the model for `state` and `card`, derived from `parent`, and its Pipeline.

    `previous_points` are the embedded points of the leading rows of `state`. They are reused except
    where `stale_mask`, of shape (rows,), is true, because embedding and indexing every row would
    dominate the run time of an update.
    """
    dimension_count = state.embedding.output_width
    points = np.zeros((len(stale_mask), dimension_count))
    reused_points = previous_points[:, :dimension_count]
    points[: len(reused_points), : reused_points.shape[1]] = reused_points
    recompute_mask = stale_mask | compute_unseen_category_mask(state)
    points[recompute_mask] = state.embedding.transform(state.reference_values[recompute_mask])
    model = Model(state, card, points, is_lazy=True)
    model.lineage = parent.lineage.derive_child(parent.card)
    pipeline = build_sklearn_pipeline(model)
    check_indices = np.append(sample_indices(len(points), _CHECK_SAMPLE_SIZE), len(points) - 1)
    samples = build_reference_frame(state, check_indices)
    pipeline_points = pipeline[:-1].transform(samples)
    if not np.allclose(
        pipeline_points, points[check_indices], atol=1e-6 * np.abs(pipeline_points).max()
    ):
        max_difference = np.abs(pipeline_points - points[check_indices]).max()
        raise RuntimeError(
            f"the points of the updated model and its Pipeline differ by {max_difference:g}; "
            "this is a bug in knnserve"
        )
    return model, pipeline


def get_update_summary(card: Card) -> Updates:
    """Return the `updates` entry of `card`, or the initial one if the model was never updated."""
    return card.get("updates") or Updates(
        added=0, removed=0, next_row=get_next_row_number(card), retraining_due=[]
    )


def build_updated_card(
    previous_card: Card,
    state: ModelState,
    *,
    next_row_number: int = 0,
    new_reasons: Sequence[RetrainingReason] = (),
    resolved_reasons: Sequence[RetrainingReason] = (),
) -> tuple[ModelState, Card]:
    """Return `state` with its history updated, and a card that describes its rows.

    The test metrics do not change. `new_reasons` are retraining reasons, and `resolved_reasons`
    are previous reasons that no longer apply.
    """
    card = deepcopy(previous_card)
    updates = get_update_summary(previous_card)
    row_count_change = len(state.targets) - card["rows"]["reference"]
    added_count = updates["added"] + max(row_count_change, 0)
    removed_count = updates["removed"] + max(-row_count_change, 0)
    reindex_card_classes(card, state.definition.target, state.definition.vote_config)
    reasons = find_retraining_reasons(
        state, card, updates, new_reasons=new_reasons, resolved=resolved_reasons
    )

    card["format"] = FORMAT_VERSION
    card["sklearn_version"] = sklearn.__version__
    card["version"] = compute_model_version(state)
    card["provenance"] = derive_provenance(previous_card, card["version"], next_row_number)
    card["provenance"]["options"] = drop_stale_positive(
        card["provenance"]["options"], state.definition.target
    )
    importances = [entry.get("importance") for entry in card["features"]]
    card["features"] = build_feature_entries(state, importances)
    # Rows that are added to the built-in example model may be private.
    card["public"] = card["public"] and not added_count
    card["rows"]["total"] += row_count_change
    card["rows"]["reference"] += row_count_change
    card["data"]["gaps"] = int(np.isnan(state.reference_values).sum())
    card["selected"]["k"] = state.definition.vote_config.k
    card["uncalibrated_classes"] = find_uncalibrated_classes(state)
    card["updates"] = Updates(
        added=added_count,
        removed=removed_count,
        next_row=next_row_number or updates["next_row"],
        retraining_due=[RETRAINING_MESSAGES[reason] for reason in reasons],
    )
    retraining_notes = format_retraining_notes(card)
    summary = (
        f"Since training, rows added: {added_count:,}; removed: {removed_count:,}. The embedding, "
        "K and the test metrics are unchanged since training."
    )
    training_notes = [
        note for note in card["notes"] if note not in state.update_history.update_notes
    ]
    abstention_notes = set_abstention_entry(card, state)
    card["notes"] = [*retraining_notes, *abstention_notes, *training_notes, summary]
    history = replace(
        state.update_history,
        retraining_reasons=reasons,
        update_notes=(*retraining_notes, *abstention_notes, summary),
    )
    return replace(state, update_history=history), card
