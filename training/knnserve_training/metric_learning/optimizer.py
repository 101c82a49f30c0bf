"""The optimizer of all learned embeddings: AdamW, with Muon updates for the hidden layer."""

from dataclasses import dataclass

import numpy as np

from knnserve.utils.arrays import Float32Array
from knnserve_training.metric_learning.kernels.layers import Network
from knnserve_training.metric_learning.kernels.updates import MUON_INTERVAL, OptimizerState

_GATE_LEARNING_RATE = 0.04


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """The learning rate and regularisation of one network."""

    #: With 0, only the gates are trained, because they have a separate learning rate.
    learning_rate: float
    weight_decay: float = 0.05
    dropout_rate: float = 0.1


def initialize_optimizer(network: Network, config: OptimizerConfig) -> OptimizerState:
    """Return the state of an optimizer that trains a copy of `network`."""
    values = np.concatenate([array.ravel() for array in network])
    gradient, first_moments = np.zeros_like(values), np.zeros_like(values)
    learning_rates = np.full_like(values, config.learning_rate)
    learning_rates[: len(network.gate)] = _GATE_LEARNING_RATE
    muon_rate = MUON_INTERVAL * config.learning_rate * 0.2
    return OptimizerState(
        values=values,
        gradient=gradient,
        first_moments=first_moments,
        second_moments=np.zeros(len(values) - network.hidden.size, np.float32),
        averages=values.copy(),
        learning_rates=learning_rates,
        network=view_as_network(values, network),
        gradients=view_as_network(gradient, network),
        hidden_momentum=view_as_network(first_moments, network).hidden,
        weight_decay=config.weight_decay,
        muon_step_size=muon_rate * max(network.hidden.shape) ** 0.5,
    )


def view_as_network(values: Float32Array, template: Network) -> Network:
    """Return consecutive slices of `values` with the shapes of the arrays of `template`."""
    slices = np.split(values, np.cumsum([array.size for array in template])[:-1])
    return Network(
        *(part.reshape(array.shape) for part, array in zip(slices, template, strict=True))
    )
