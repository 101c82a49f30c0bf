"""/page/map: a 2-D PCA projection of a sample, its neighbours and the reference rows."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query
from orjson import dumps

from knnserve.model import Model
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_app.server.errors import RequestError
from knnserve_app.server.http.query import EmptyQuery
from knnserve_app.server.http.request_context import CurrentContext
from knnserve_app.server.http.scoring_route import RawBody, ScoringConfig, ScoringRoute
from knnserve_app.server.http.streaming import EncodedResponse
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.protocols.named_samples import decode_json_samples

MAX_PLOTTED_ROWS, MAX_PLOTTED_NEIGHBORS = 1500, 64

router = APIRouter(route_class=ScoringRoute)


@dataclass(frozen=True)
class PlanarProjection:
    """The first two principal components of a random sample of embedded reference rows."""

    reference_indices: IntArray  # (sampled rows,)
    coordinates: FloatArray  # (sampled rows, 2)
    mean: FloatArray  # (dimensions,)
    components: FloatArray  # (dimensions, 2)
    #: The fraction of the sampled rows' variance that the two components explain.
    explained_variance_ratio: float

    def project_points(self, points: FloatArray) -> FloatArray:
        return (points - self.mean) @ self.components


def _fit_projection(loaded_model: LoadedModel) -> PlanarProjection:
    # The server starts without importing the training package.
    from knnserve_training.data.extreme_values import clip_extreme_values

    reference_values, rng = loaded_model.model.state.reference_values, np.random.default_rng(0)
    row_indices = loaded_model.model.get_row_indices()
    reference_indices = rng.choice(
        row_indices, min(len(row_indices), MAX_PLOTTED_ROWS), replace=False
    )
    points = loaded_model.model.embed_values(
        clip_extreme_values(
            reference_values[reference_indices], loaded_model.model.schema.category_counts
        )
    )
    mean = points.mean(axis=0)
    points = points - mean
    # Subspace iteration: a full SVD takes many seconds on a table of thousands of columns.
    basis = rng.normal(size=(len(mean), min(len(mean), 16)))
    for _ in range(6):
        basis = np.linalg.qr(points.T @ (points @ basis))[0]
    top_components = basis @ np.linalg.svd(points @ basis, full_matrices=False)[2][:2].T
    components = np.pad(top_components, [(0, 0), (0, 2 - top_components.shape[1])])
    coordinates, total_variance = points @ components, float((points**2).sum())
    return PlanarProjection(
        reference_indices,
        coordinates,
        mean,
        components,
        float((coordinates**2).sum()) / total_variance if total_variance else 1,
    )


# The first request computes the projection, so an infinite cost keeps it off the event loop.
@router.post("/page/map", name="page_map")
@ScoringConfig(estimate_decode_cost=lambda context, size: math.inf)
def project_sample(
    context: CurrentContext, query: Annotated[EmptyQuery, Query()], body: RawBody
) -> EncodedResponse:
    """Return the plot coordinates of one sample, its neighbours and the sampled reference rows."""
    model = context.loaded_model.model
    if not context.loaded_model.exposes_rows:
        raise RequestError(
            404, "not_found", "/page/map returns reference rows, so it requires --expose-rows."
        )
    if model.sample_validator.is_array(body):
        raise RequestError(422, "dict_type", "expected one sample, found an array", ["body"])
    values, _ = decode_json_samples(context.loaded_model, body)
    projection = context.loaded_model.get_or_compute(_fit_projection)
    neighbor_indices = model.predict_batch(
        values, neighbor_count=min(model.k, MAX_PLOTTED_NEIGHBORS)
    ).neighbors[0]
    coordinates = projection.project_points(
        model.embed_values(model.state.reference_values[neighbor_indices])
    )
    plot = {
        "sample": projection.project_points(model.embed_values(values))[0].tolist(),
        "neighbors": _build_plot_points(model, neighbor_indices, coordinates),
        "rows": _build_plot_points(model, projection.reference_indices, projection.coordinates),
        "total": model.row_count,
        "spread": projection.explained_variance_ratio,
    }
    return EncodedResponse(dumps(plot))


def _build_plot_points(
    model: Model, reference_indices: IntArray, coordinates: FloatArray
) -> list[list[float]]:
    """Return [x, y, class index or target value, row number] for each reference row."""
    columns = (
        coordinates,
        model.state.targets[reference_indices],
        model.state.row_numbers[reference_indices],
    )
    plot_points: list[list[float]] = np.column_stack(columns).tolist()
    return plot_points
