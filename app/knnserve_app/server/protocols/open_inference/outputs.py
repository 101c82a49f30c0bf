"""Model metadata and output tensors, shared by the HTTP and gRPC transports."""

from collections.abc import Collection
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray
from orjson import dumps
from typing_extensions import TypedDict

from knnserve.errors import TooLargeError, format_value
from knnserve.responses.fields import NEIGHBOR_FIELDS, TENSOR_FIELDS
from knnserve_app.server.errors import create_bad_request_error
from knnserve_app.server.inference import ScoringJob, ScoringOptions, compute_predictions
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.protocols.open_inference.tensors import Datatype, get_datatype
from knnserve_app.server.protocols.substitutions import list_substituted_features

#: The outputs that have one value for each class, and the limit on their total size.
_CLASS_OUTPUTS = frozenset(["predict_proba", "vote_counts", "vote_listed_weights"])
_MAX_CLASS_VALUES = 5_000_000


class ServerMetadata(TypedDict):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(TypedDict):
    name: str
    datatype: Datatype
    shape: list[int]


class ModelMetadata(TypedDict):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


def build_server_metadata() -> ServerMetadata:
    return {
        "name": "knnserve",
        "version": version("knnserve"),
        "extensions": ["binary_tensor_data"],
    }


def build_model_metadata(loaded_model: LoadedModel) -> ModelMetadata:
    """Return the model's name and version, and the datatype and shape of each tensor."""
    inputs: list[TensorMetadata] = []
    for feature in loaded_model.model.schema.features:
        datatype = get_datatype(np.empty(0, feature.tensor_dtype))
        inputs.append(
            {"name": feature.name, "datatype": datatype, "shape": [-1, feature.input_width]}
        )
    # Scoring zero samples gives the dtype and width of every output.
    empty_result = compute_predictions(
        loaded_model,
        loaded_model.example_values[:0],
        ScoringOptions(neighbor_count=loaded_model.default_neighbor_count),
    )
    arrays = {
        name: get_tensor(empty_result)
        for name, get_tensor in loaded_model.get_tensors(TENSOR_FIELDS).items()
    }
    return {
        "name": loaded_model.name,
        "versions": [loaded_model.version],
        "platform": "knnserve",
        "inputs": inputs,
        "outputs": [
            {"name": name, "datatype": get_datatype(array), "shape": [-1, array.shape[1]]}
            for name, array in arrays.items()
        ],
    }


def list_default_outputs(loaded_model: LoadedModel) -> list[str]:
    """Return the outputs for a request that names none."""
    return ["predict"] if loaded_model.model.max_error is None else ["predict", "abstain"]


def select_scoring_options(
    loaded_model: LoadedModel, output_names: Collection[str], sample_count: int
) -> ScoringOptions:
    """Return the scoring options that `output_names` require.

    Raises `RequestError` for an unknown output, and `TooLargeError` for too many probabilities.
    """
    available_outputs = loaded_model.get_tensors(TENSOR_FIELDS)
    for name in output_names:
        if name not in available_outputs:
            raise create_bad_request_error(
                f"expected outputs among {', '.join(available_outputs)}, found {format_value(name)}"
            )
    class_output_count = len(_CLASS_OUTPUTS.intersection(output_names))
    class_value_count = sample_count * len(loaded_model.classes) * class_output_count
    if class_value_count > _MAX_CLASS_VALUES:
        raise TooLargeError(
            f"expected at most {_MAX_CLASS_VALUES:,} probabilities and vote totals in a response, "
            f"found {class_value_count:,}. Send fewer samples."
        )
    needs_neighbors = not loaded_model.get_tensors(NEIGHBOR_FIELDS).keys().isdisjoint(output_names)
    return ScoringOptions(
        neighbor_count=loaded_model.default_neighbor_count if needs_neighbors else 0,
        needs_probabilities="predict_proba" in output_names,
    )


def build_response_parameters(job: ScoringJob) -> dict[str, str]:
    """Return the substituted features' names as JSON text, because parameters must be scalars."""
    return {key: dumps(names).decode() for key, names in list_substituted_features(job).items()}


def compute_output_arrays(
    job: ScoringJob, output_names: Collection[str]
) -> dict[str, NDArray[Any]]:
    """Score `job`, and return the array of each output in `output_names`."""
    tensors = job.loaded_model.get_tensors(TENSOR_FIELDS)
    # Each output is copied, because a view would keep all of its block's probabilities in memory.
    blocks = [
        [tensors[name](scored).copy() for name in output_names] for scored in job.score_blocks()
    ]
    return dict(zip(output_names, map(np.concatenate, zip(*blocks, strict=True)), strict=True))
