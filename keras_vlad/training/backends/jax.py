"""Training on JAX."""

import math
from collections.abc import Callable
from typing import override

import jax
import keras
import numpy as np

from keras_vlad.layers.pooling import Tensor
from keras_vlad.training.backends.base import ForwardFunction, Subnetwork, TrainingBackend, pad_batch


class JaxBackend(TrainingBackend):
    """Runs on one JAX device."""

    on_gpu = jax.default_backend() != "cpu"

    @override
    def get_padded_size(self, count: int) -> int:
        multiple = 32 if self.on_gpu else 8  # Each new batch size triggers a compilation.
        return math.ceil(count / multiple) * multiple

    @override
    def compile_forward(self, network: Subnetwork) -> ForwardFunction:
        variables = network.variables

        @jax.jit
        def stateless_call(values: list[Tensor], batch: Tensor) -> Tensor:
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                return network.call(batch)

        def forward(batch: Tensor) -> np.ndarray:
            padded = pad_batch(batch, self.get_padded_size(len(batch)))
            outputs = stateless_call([variable.value for variable in variables], padded)
            return np.asarray(outputs)[: len(batch)]

        return forward

    @override
    def wrap_train_function(self, model: keras.Model) -> Callable:
        step = model.train_function
        return lambda batch, state: step(state, iter([(*batch[0], batch[1])])) if batch else ({}, state)
