"""Every field of a prediction.

HTTP responses, OpenAPI schemas, tensor outputs, the prediction log and bulk scoring are all
generated from the tuples at the end of this module, so a new field needs only one entry there.
"""

from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnserve.explain.explanations import ExplanationBatch
from knnserve.inference.kernel import EXTRAPOLATED_FLAG, IMPUTED_FLAG, UNKNOWN_FLAG
from knnserve.inference.predictor import Predictor
from knnserve.responses.columns import (
    NamedColumns,
    build_neighbor_columns,
    build_target_column,
)
from knnserve.responses.dictionary_column import DictionaryColumn, encode_flagged_names
from knnserve.responses.field_factories import create_feature_flag_field, create_scalar_field
from knnserve.responses.json_schema import (
    BOOLEAN,
    FRACTION,
    NUMBER,
    STRING,
    JsonObject,
    create_array_schema,
    create_reference,
    make_nullable,
)
from knnserve.responses.rendering import JsonEncoder, ResponseField, ScoredBatch
from knnserve.responses.tokens import TOKEN_CONTRIBUTIONS_SCHEMA, build_token_columns
from knnserve.responses.votes import (
    CLASS_VOTE_SCHEMA,
    ClassVotes,
    NeighborVote,
    compute_listed_weights,
)


def _is_classifier(model: Predictor) -> bool:
    return bool(model.classes)


def _is_regressor(model: Predictor) -> bool:
    return not model.classes


def _get_class_schema(model: Predictor) -> JsonObject:
    # There is no enum, since client generators would give `<=50K` and `>50K` the same member name.
    types = {type(value) for value in model.classes}
    type_names = {str: "string", bool: "boolean", int: "integer"}
    type_name = type_names.get(types.pop(), "number") if len(types) == 1 else "number"
    return {"type": type_name, "examples": model.classes}


def _get_label_schema(model: Predictor) -> JsonObject:
    return STRING | {"examples": model.labels}


def _get_class_tensor(batch: ScoredBatch) -> NDArray[Any]:
    model = batch.model
    # An integer class beyond 64 bits has no numeric tensor datatype, so its label is sent.
    is_numeric = model.classes_.dtype.kind in "bif"
    classes = model.classes_ if is_numeric else np.array(model.labels, object)
    return classes[batch.predictions.predictions, None]


def _take_by_class(entries: Sequence[Any], batch: ScoredBatch) -> Iterable[Any]:
    return map(entries.__getitem__, batch.predictions.predictions.tolist())


def _to_objects(keys: Sequence[str], values: NDArray[Any]) -> Iterable[JsonObject]:
    return map(dict, map(zip, repeat(keys), values.tolist()))


def _to_columns(prefix: str, keys: Sequence[str], values: NDArray[Any]) -> NamedColumns:
    return [(f"{prefix}_{key}", column) for key, column in zip(keys, values.T, strict=True)]


def _render_prediction_sets(batch: ScoredBatch, encoder: JsonEncoder) -> Iterable[list[str]]:
    return map(
        list,
        map(compress, repeat(batch.model.labels), batch.predictions.conformal_regions.tolist()),
    )


def _get_listed_vote(batch: ScoredBatch) -> NeighborVote:
    return batch.filtered_neighbors or batch.predictions


def _compute_class_votes(batch: ScoredBatch) -> ClassVotes:
    return ClassVotes.from_vote(batch.model, _get_listed_vote(batch))


def _render_neighbors(batch: ScoredBatch, encoder: JsonEncoder) -> list[list[JsonObject]]:
    result = _get_listed_vote(batch)
    return encoder.neighbor_encoder.render_neighbors(
        result.neighbors, result.distances, result.weights
    )


def _build_ranked_neighbor_columns(batch: ScoredBatch) -> NamedColumns:
    result, columns = _get_listed_vote(batch), []
    for rank in range(result.neighbors.shape[1]):
        indices, distances = result.neighbors[:, rank], result.distances[:, rank]
        prefix = f"neighbor_{rank + 1}"
        columns += build_neighbor_columns(batch.model, prefix, indices, distances)
        # This column is last, so that a metadata column named "weight" keeps its output name.
        columns.append((f"{prefix}_weight", np.where(indices < 0, np.nan, result.weights[:, rank])))
    return columns


def _get_filtered_predictions(batch: ScoredBatch) -> NDArray[Any]:
    assert batch.filtered_neighbors
    return batch.filtered_neighbors.predictions


def _render_filtered_predictions(batch: ScoredBatch, encoder: JsonEncoder) -> list[Any]:
    classes = encoder.classes
    return [
        None if value != value else classes[int(value)] if classes else value  # NaN is null.
        for value in _get_filtered_predictions(batch).tolist()
    ]


def _get_explanations(batch: ScoredBatch) -> ExplanationBatch:
    assert batch.explanations
    return batch.explanations


def _list_unusual_features(batch: ScoredBatch) -> list[list[str]]:
    names = batch.model.schema.names
    return [
        [names[index] for index in indices]
        for indices in _get_explanations(batch).outlier_feature_indices
    ]


def _build_unusual_columns(batch: ScoredBatch) -> NamedColumns:
    texts = ["; ".join(names) for names in _list_unusual_features(batch)]
    return [("unusual", DictionaryColumn([*texts, ""], np.arange(len(texts))))]


def _render_contrast_neighbors(batch: ScoredBatch, encoder: JsonEncoder) -> list[JsonObject | None]:
    contrast = _get_explanations(batch).contrast_neighbors
    neighbors = encoder.neighbor_encoder.render_neighbors(
        contrast.neighbors, contrast.distances, contrast.weights
    )
    return [rows[0] if rows else None for rows in neighbors]


def _build_contrast_columns(batch: ScoredBatch) -> NamedColumns:
    contrast = _get_explanations(batch).contrast_neighbors
    return build_neighbor_columns(
        batch.model, "contrast", contrast.neighbors[:, 0], contrast.distances[:, 0]
    )


#: The fields of every prediction. The first one that applies to a model is the prediction itself.
PREDICTION_FIELDS = (
    ResponseField(
        "prediction",
        "The class, in its own JSON type.",
        _get_class_schema,
        lambda batch, encoder: _take_by_class(encoder.classes, batch),
        lambda batch: [
            ("prediction", DictionaryColumn(batch.model.classes, batch.predictions.predictions))
        ],
        tensors={"predict": _get_class_tensor},
        applies_to=_is_classifier,
    ),
    ResponseField(
        "label",
        "The class's name as text.",
        _get_label_schema,
        lambda batch, encoder: _take_by_class(batch.model.labels, batch),
        applies_to=_is_classifier,
    ),
    create_scalar_field(
        "prediction",
        "The predicted value.",
        NUMBER,
        lambda batch: batch.predictions.predictions,
        tensor_name="predict",
        applies_to=_is_regressor,
    ),
    ResponseField(
        "interval",
        "The prediction interval. It contains the true value with probability `coverage`, "
        "up to n / (n + 1) for n reference rows.",
        lambda model: create_array_schema(NUMBER, minItems=2, maxItems=2),
        lambda batch, encoder: batch.predictions.conformal_regions.tolist(),
        lambda batch: _to_columns("interval", ["low", "high"], batch.predictions.intervals),
        applies_to=_is_regressor,
    ),
    create_scalar_field(
        "novelty",
        "The fraction of reference rows with a lower outlier score than this sample.",
        FRACTION,
        lambda batch: batch.predictions.novelty,
    ),
    create_scalar_field(
        "outlier",
        "Whether the sample is more novel than all but `outlier_rate` of the reference rows.",
        BOOLEAN,
        lambda batch: batch.predictions.outlier,
    ),
    create_scalar_field(
        "abstain",
        "With `max_error`, whether a person should decide instead of the model.",
        BOOLEAN,
        lambda batch: batch.predictions.abstain,
        applies_to=lambda model: not model.abstention.unsupported_reason,
        is_present=lambda batch: batch.predictions.has_abstain,
        has_tensors=lambda model: model.max_error is not None,
    ),
    create_feature_flag_field(
        "extrapolated", "Features outside the range observed in training.", EXTRAPOLATED_FLAG
    ),
    create_feature_flag_field(
        "imputed", "Features whose missing value was imputed.", IMPUTED_FLAG, has_tensor=True
    ),
    create_feature_flag_field(
        "unknown", "Features whose category no reference row has.", UNKNOWN_FLAG, has_tensor=True
    ),
)

PROBABILITY_FIELDS = (
    ResponseField(
        "probabilities",
        "Each class's probability (its fraction of the weighted vote), by label.",
        lambda model: {"type": "object", "additionalProperties": FRACTION},
        lambda batch, encoder: _to_objects(batch.model.labels, batch.predictions.probabilities),
        lambda batch: _to_columns("proba", batch.model.labels, batch.predictions.probabilities),
        tensors={"predict_proba": lambda batch: batch.predictions.probabilities},
        applies_to=_is_classifier,
    ),
    ResponseField(
        "prediction_set",
        "A set of labels that contains the true one with probability `coverage`.",
        lambda model: create_array_schema(_get_label_schema(model)),
        _render_prediction_sets,
        lambda batch: [
            ("prediction_set", encode_flagged_names(batch.predictions.sets, batch.model.labels))
        ],
        applies_to=_is_classifier,
    ),
)

VOTE_FIELDS = (
    create_scalar_field(
        "listed_weight",
        "The listed neighbours' fraction of the vote.",
        FRACTION,
        lambda batch: compute_listed_weights(_get_listed_vote(batch)),
    ),
    ResponseField(
        "votes",
        "The totals of the whole vote, by label. With `same` or `where`, of the matching rows.",
        lambda model: {"type": "object", "additionalProperties": CLASS_VOTE_SCHEMA},
        lambda batch, encoder: _compute_class_votes(batch).to_json(batch.model.labels),
        lambda batch: _compute_class_votes(batch).to_columns(batch.model.labels),
        tensors={
            "vote_counts": lambda batch: batch.predictions.vote_counts,
            "vote_listed_weights": lambda batch: _compute_class_votes(batch).listed_weights,
        },
        applies_to=_is_classifier,
    ),
)

NEIGHBOR_FIELDS = (
    *VOTE_FIELDS,
    ResponseField(
        "neighbors",
        "The nearest reference rows, nearest first.",
        lambda model: create_array_schema(create_reference("Neighbor")),
        _render_neighbors,
        _build_ranked_neighbor_columns,
        tensors={
            "neighbor_rows": lambda batch: batch.model.state.row_numbers[
                batch.predictions.neighbors
            ],
            "neighbor_distances": lambda batch: batch.predictions.distances,
            "neighbor_weights": lambda batch: batch.predictions.weights,
        },
    ),
)

FILTER_FIELDS = (
    ResponseField(
        "filtered_prediction",
        "With `same` or `where`, the vote among the rows that match; null if none does.",
        lambda model: make_nullable(_get_class_schema(model) if model.classes else NUMBER),
        _render_filtered_predictions,
        lambda batch: [
            (
                "filtered_prediction",
                build_target_column(batch.model, _get_filtered_predictions(batch)),
            )
        ],
        is_present=lambda batch: batch.filtered_neighbors is not None,
    ),
)

EXPLANATION_FIELDS = (
    create_scalar_field(
        "base",
        "The mean probability of the explained class, or the mean value, of background samples.",
        NUMBER,
        lambda batch: _get_explanations(batch).base_values,
    ),
    ResponseField(
        "contributions",
        "Each feature's Shapley value. With `base`, they add up to that probability or value.",
        lambda model: {"type": "object", "additionalProperties": NUMBER},
        lambda batch, encoder: _to_objects(
            batch.model.schema.names, _get_explanations(batch).contributions
        ),
        lambda batch: _to_columns(
            "contribution", batch.model.schema.names, _get_explanations(batch).contributions
        ),
    ),
    ResponseField(
        "token_contributions",
        "By text feature, its tokens in order. Their values add up to the feature's contribution.",
        lambda model: TOKEN_CONTRIBUTIONS_SCHEMA,
        lambda batch, encoder: _get_explanations(batch).token_contributions,
        lambda batch: build_token_columns(batch.model, _get_explanations(batch)),
        applies_to=lambda model: bool(model.schema.text_names),
    ),
    ResponseField(
        "unusual",
        "The features that contribute most to an outlier's score, largest first.",
        lambda model: create_array_schema(STRING),
        lambda batch, encoder: _list_unusual_features(batch),
        _build_unusual_columns,
    ),
    ResponseField(
        "contrast",
        "The nearest row of another class.",
        lambda model: make_nullable(create_reference("Neighbor")),
        _render_contrast_neighbors,
        _build_contrast_columns,
        applies_to=_is_classifier,
    ),
)

#: The fields whose tensors the Open Inference Protocol offers.
TENSOR_FIELDS = PREDICTION_FIELDS + PROBABILITY_FIELDS + NEIGHBOR_FIELDS
