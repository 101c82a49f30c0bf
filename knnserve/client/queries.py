"""What each scoring method of `Client` requests, and how it converts the responses to arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnserve.card import Card
from knnserve.client.serialization import JsonObject
from knnserve.errors import KnnserveError
from knnserve.inference.abstention import MISSING_MAX_ERROR_MESSAGE

#: A method's results, each with one row for each sample.
Arrays = Sequence[NDArray[Any]]

#: The tensor protocol lists the model's K neighbours, up to this many.
_MAX_TENSOR_NEIGHBOR_COUNT = 64
_VALUES_PER_NEIGHBOR = 4
_VOTE_KEYS = "listed_weight", "votes"
_EXPLANATION_KEYS = (
    "prediction",
    "base",
    "contributions",
    "token_contributions",
    "unusual",
    "contrast",
)


class StaleCardError(Exception):
    """A response came from a model with another version or other classes than the cached card."""


@dataclass(frozen=True)
class Query:
    """A request for results, by a JSON route or, for many samples, by the tensor protocol."""

    path: str
    #: Converts the objects of the JSON route.
    parse_results: Callable[[Card, list[JsonObject]], Arrays]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    #: The output tensors that have the same results. Empty if the tensor protocol has none.
    output_names: tuple[str, ...] = ()
    parse_outputs: Callable[[Card, Arrays], Arrays] = lambda card, outputs: outputs

    def count_values_per_sample(self, card: Card) -> int:
        """Return about how many values are sent and received for each sample."""
        k = self.parameters.get("k")
        input_width = sum(entry.get("dimensions", 1) for entry in card["features"])
        neighbor_width = _VALUES_PER_NEIGHBOR * max(k, 0) if isinstance(k, int) else 0
        return input_width + len(card["classes"]) + neighbor_width


def to_label_array(values: list[Any]) -> NDArray[Any]:
    """Convert `values` to an array, with the object dtype for strings, as `Model` does."""
    return np.array(values, dtype=object if values and isinstance(values[0], str) else None)


def _parse_predictions(card: Card, results: list[JsonObject]) -> Arrays:
    return [to_label_array([result["prediction"] for result in results])]


def _parse_prediction_output(card: Card, outputs: Arrays) -> Arrays:
    predictions = outputs[0][:, 0]
    if predictions.dtype != object:
        return [predictions]
    # A class that has no numeric tensor datatype is sent as its label.
    classes = {entry["label"]: entry["value"] for entry in card["classes"]}
    try:
        return [to_label_array([*map(classes.__getitem__, predictions.tolist())])]
    except KeyError:
        raise StaleCardError from None


def _parse_probabilities(card: Card, results: list[JsonObject]) -> Arrays:
    labels = [entry["label"] for entry in card["classes"]]
    # Writes to /rows can change the classes without changing the version.
    if results and [*results[0]["probabilities"]] != labels:
        raise StaleCardError
    probabilities = [[*result["probabilities"].values()] for result in results]
    return [np.array(probabilities, np.float64).reshape(-1, len(labels))]


def _parse_probability_output(card: Card, outputs: Arrays) -> Arrays:
    if outputs[0].shape[1] != len(card["classes"]):
        raise StaleCardError
    return outputs


PREDICTION_QUERY = Query("predict", _parse_predictions, {}, ("predict",), _parse_prediction_output)
PROBABILITY_QUERY = Query(
    "proba", _parse_probabilities, {}, ("predict_proba",), _parse_probability_output
)


def build_abstention_query(max_error: float | None, outlier_rate: float | None) -> Query:
    def parse_results(card: Card, results: list[JsonObject]) -> Arrays:
        if max_error is None and "abstention" not in card:
            raise KnnserveError(MISSING_MAX_ERROR_MESSAGE)
        return [np.array([result["abstain"] for result in results], bool)]

    return Query(
        "predict",
        parse_results,
        {"max_error": max_error, "outlier_rate": outlier_rate},
        ("abstain",) if max_error is None and outlier_rate is None else (),
        lambda card, outputs: [outputs[0][:, 0]],
    )


def build_neighbors_query(
    n_neighbors: int | None, same: list[str], where: list[str], card: Card
) -> Query:
    k = card["selected"]["k"] if n_neighbors is None else n_neighbors

    def parse_results(card: Card, results: list[JsonObject]) -> Arrays:
        neighbors = [entry for result in results for entry in result["neighbors"]]
        counts = np.array([len(result["neighbors"]) for result in results], np.int64)
        is_listed = np.arange(k) < counts[:, None]
        distances, row_numbers = np.full(is_listed.shape, np.inf), np.full(is_listed.shape, -1)
        distances[is_listed] = [entry["distance"] for entry in neighbors]
        row_numbers[is_listed] = [entry["row"] for entry in neighbors]
        return distances, row_numbers

    max_count = min(card["selected"]["k"], _MAX_TENSOR_NEIGHBOR_COUNT)
    has_outputs = not (same or where) and type(k) is int and 1 <= k <= max_count
    return Query(
        "neighbors",
        parse_results,
        {"k": k, "same": same, "where": where},
        ("neighbor_distances", "neighbor_rows") if has_outputs else (),
        lambda card, outputs: [output[:, :k] for output in outputs],
    )


def build_votes_query(
    n_neighbors: int | None, same: list[str], where: list[str], card: Card
) -> Query:
    k = card["selected"]["k"] if n_neighbors is None else n_neighbors
    parameters = {"k": k, "same": same, "where": where}
    return Query("neighbors", partial(_select_keys, _VOTE_KEYS), parameters)


def build_explanation_query(label: str | None) -> Query:
    return Query("explain", partial(_select_keys, _EXPLANATION_KEYS), {"label": label})


def _select_keys(keys: Sequence[str], card: Card, results: list[JsonObject]) -> Arrays:
    selected = ({key: result[key] for key in keys if key in result} for result in results)
    return [np.fromiter(selected, object, len(results))]
