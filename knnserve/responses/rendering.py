"""The type of a response field, and the conversion of a list of fields to each output format."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import repeat
from typing import Any

from numpy.typing import NDArray
from orjson import Fragment

from knnserve.explain.explanations import ExplanationBatch
from knnserve.filtering.filtered_search import FilteredNeighbors
from knnserve.inference.prediction import PredictionBatch
from knnserve.inference.predictor import Predictor
from knnserve.responses.columns import NamedColumns
from knnserve.responses.json_schema import JsonObject, add_description, create_object_schema
from knnserve.responses.neighbors import NeighborEncoder
from knnserve.utils.arrays import FloatArray


@dataclass(slots=True)
class ScoredBatch:
    """A batch of samples and everything that the model computed for them."""

    model: Predictor
    values: FloatArray
    predictions: PredictionBatch
    #: The nearest rows that match the request's filter, if it has one.
    filtered_neighbors: FilteredNeighbors | None
    explanations: ExplanationBatch | None


class JsonEncoder:
    """One model's classes and reference rows, prepared for JSON responses."""

    def __init__(self, model: Predictor, *, exposes_rows: bool) -> None:
        self.model = model
        # The classes are serialized here because orjson rejects integers beyond 64 bits.
        self.classes = [Fragment(json.dumps(value)) for value in model.classes]
        self.neighbor_encoder = NeighborEncoder(model, exposes_rows=exposes_rows)


#: Returns an array of shape (samples, width).
TensorGetter = Callable[[ScoredBatch], NDArray[Any]]
#: Returns a JSON object for each sample.
JsonRenderer = Callable[[ScoredBatch], list[JsonObject]]


@dataclass(frozen=True, eq=False)
class ResponseField:
    """One field of a prediction, with its representation in every interface."""

    name: str
    description: str
    get_schema: Callable[[Predictor], JsonObject]
    #: Returns each sample's value, in a type that orjson serializes.
    to_json: Callable[[ScoredBatch, JsonEncoder], Iterable[Any]]
    #: Returns the columns that bulk scoring adds for this field.
    to_columns: Callable[[ScoredBatch], NamedColumns] = lambda batch: []
    #: The field's outputs in the Open Inference Protocol, by name.
    tensors: Mapping[str, TensorGetter] = field(default_factory=dict)
    applies_to: Callable[[Predictor], bool] = lambda model: True
    #: For an optional field, returns whether a batch has it.
    is_present: Callable[[ScoredBatch], bool] | None = None
    #: Returns whether a model offers `tensors`, for which a request has no parameters.
    has_tensors: Callable[[Predictor], bool] = lambda model: True


def create_json_renderer(fields: Iterable[ResponseField], encoder: JsonEncoder) -> JsonRenderer:
    """Return a function that converts a batch to one object of `fields` for each sample."""
    applicable = _select_applicable(fields, encoder.model)
    optional = [
        (response_field.name, response_field.is_present)
        for response_field in applicable
        if response_field.is_present
    ]

    @cache
    def select_converters(*absent_names: str) -> dict[str, Any]:
        return {
            response_field.name: response_field.to_json
            for response_field in applicable
            if response_field.name not in absent_names
        }

    def render_batch(batch: ScoredBatch) -> list[JsonObject]:
        absent_names: tuple[str, ...] = ()
        for name, is_present in optional:
            if not is_present(batch):
                absent_names += (name,)
        present = select_converters(*absent_names)
        # Copying a dictionary that has the final keys is faster than growing an empty one.
        results: list[JsonObject] = [*map(dict.copy, repeat(present, len(batch.values)))]
        for name, to_json in present.items():
            for result, value in zip(results, to_json(batch, encoder)):  # noqa: B905 (strict is slow)
                result[name] = value
        return results

    return render_batch


def render_columns(fields: Iterable[ResponseField], batch: ScoredBatch) -> NamedColumns:
    """Return the bulk scoring columns of `fields`, in order."""
    return [
        column
        for response_field in _select_applicable(fields, batch.model)
        if not response_field.is_present or response_field.is_present(batch)
        for column in response_field.to_columns(batch)
    ]


def list_tensors(fields: Iterable[ResponseField], model: Predictor) -> dict[str, TensorGetter]:
    """Return the Open Inference Protocol outputs of `fields`, in order."""
    applicable = _select_applicable(fields, model)
    return {
        name: getter
        for response_field in applicable
        if response_field.has_tensors(model)
        for name, getter in response_field.tensors.items()
    }


def describe_fields(fields: Iterable[ResponseField], model: Predictor) -> JsonObject:
    """Return the JSON schema of an object of `fields`."""
    required: JsonObject = {}
    optional: JsonObject = {}
    for response_field in _select_applicable(fields, model):
        properties = optional if response_field.is_present else required
        properties[response_field.name] = add_description(
            response_field.get_schema(model), response_field.description
        )
    return create_object_schema(required, optional)


def _select_applicable(
    fields: Iterable[ResponseField], model: Predictor
) -> Sequence[ResponseField]:
    return [response_field for response_field in fields if response_field.applies_to(model)]
