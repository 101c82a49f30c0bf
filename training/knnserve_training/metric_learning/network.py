"""The network that NCA trains: gated inputs, one hidden layer and a linear skip connection.

    points = (x * gate) @ skip + relu((x * gate) @ hidden + bias) @ output

With no hidden units it is a linear map.
"""

from typing import NamedTuple

import numpy as np

from knnserve.utils.arrays import Float32Array, FloatArray, IntArray
from knnserve_training.metric_learning.kernels.layers import InputLayout, Network, run_forward_pass
from knnserve_training.metric_learning.kernels.matrices import pad_columns


class NetworkInputs(NamedTuple):
    """The inputs of all training rows, in the compact form that `layout` describes."""

    rows: Float32Array
    layout: InputLayout

    @classmethod
    def from_matrix(cls, matrix: FloatArray) -> "NetworkInputs":
        """Return inputs that are the columns of `matrix`."""
        width = matrix.shape[1]
        layout = InputLayout(width, 0, 0, np.zeros(width, np.float32), np.ones(width, np.float32))
        return cls(np.ascontiguousarray(matrix, np.float32), layout)


def initialize_random_network(
    variances: FloatArray,
    *,
    hidden_unit_count: int,
    output_width: int,
    initial_scale: float,
    rng: np.random.Generator,
) -> Network:
    """Return random parameters for inputs with `variances`.

    `initial_scale` multiplies the initial points. A large scale preserves part of the input
    distances, so that neighbourhoods still contain several classes after training separates them.
    """
    input_width = len(variances)
    input_scale = float(np.sqrt(variances.sum())) or 1.0
    return _to_float32(
        gate=np.ones(input_width),
        skip=rng.normal(size=(input_width, output_width)) * (0.3 * initial_scale / input_scale),
        hidden=rng.normal(size=(input_width, hidden_unit_count)) / input_scale,
        bias=rng.normal(size=hidden_unit_count) * 0.3,
        output=rng.normal(size=(hidden_unit_count, output_width))
        * (0.5 * initial_scale / hidden_unit_count**0.5),
    )


def initialize_linear_network(matrix: FloatArray) -> Network:
    """Return a network with no hidden units that multiplies its inputs by the padded `matrix`."""
    skip = pad_columns(matrix.astype(np.float32))
    input_width, output_width = skip.shape
    return _to_float32(
        gate=np.ones(input_width),
        skip=skip,
        hidden=np.empty((input_width, 0)),
        bias=np.empty(0),
        output=np.empty((0, output_width)),
    )


def compute_points(network: Network, inputs: NetworkInputs, row_indices: IntArray) -> Float32Array:
    """Return the points of the rows at `row_indices`, without dropout."""
    dropout_mask = np.ones((len(row_indices), len(network.bias)), np.float32)
    return run_forward_pass(network, inputs.layout, inputs.rows[row_indices], dropout_mask)[0]


def compute_row_dot_products(left: Float32Array, right: Float32Array) -> Float32Array:
    """Return the dot product of each row of `left` with the same row of `right`."""
    return np.asarray(np.einsum("ij,ij->i", left, right))


def _to_float32(**arrays: FloatArray | Float32Array) -> Network:
    return Network(**{name: array.astype(np.float32) for name, array in arrays.items()})
