"""The training loop between two evaluations, which runs without the global interpreter lock."""

import numpy as np

from knnserve.jit import compile_kernel
from knnserve.utils.arrays import Float32Array, IntArray
from knnserve_training.metric_learning.kernels.layers import (
    InputLayout,
    run_backward_pass,
    run_forward_pass,
)
from knnserve_training.metric_learning.kernels.matrices import allocate_matrix
from knnserve_training.metric_learning.kernels.soft_vote import LossParameters, evaluate_loss
from knnserve_training.metric_learning.kernels.updates import OptimizerState, apply_gradients


@compile_kernel
def run_training_steps(
    optimizer: OptimizerState,
    loss_parameters: LossParameters,
    layout: InputLayout,
    rows: Float32Array,
    batches: IntArray,
    dropout_masks: Float32Array,
    mask_offsets: IntArray,
    completed_count: int,
) -> None:
    """Take one step for each of `batches`, which has shape (steps, batch size) and indexes `rows`.

    A step's dropout mask is `dropout_masks` from its element of `mask_offsets`. `completed_count`
    is the number of earlier steps.
    """
    network, batch_size = optimizer.network, batches.shape[1]
    batch_rows = np.empty((batch_size, rows.shape[1]), np.float32)
    for step_index in range(len(batches)):
        row_indices, mask = batches[step_index], dropout_masks[mask_offsets[step_index] :]
        for row in range(batch_size):
            for column in range(rows.shape[1]):
                batch_rows[row, column] = rows[row_indices[row], column]
        points, activations = run_forward_pass(network, layout, batch_rows, mask)
        gradient = allocate_matrix(batch_size, points.shape[1])
        evaluate_loss(loss_parameters, points, row_indices, batch_size, gradient)
        run_backward_pass(
            optimizer.gradients, network, layout, batch_rows, mask, activations, gradient
        )
        apply_gradients(optimizer, completed_count + step_index + 1)
