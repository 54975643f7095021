"""The interface between training and a Keras backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import keras
import numpy as np
from keras import ops

from keras_vlad.layers.pooling import Tensor

ForwardFunction = Callable[[Tensor], np.ndarray]
LoadedBatch = tuple[list[Tensor], np.ndarray]  # Inputs per local replica, and the global targets.


@dataclass(frozen=True)
class Subnetwork:
    """A function of one batch, and the layers whose variables it reads."""

    call: Callable[[Tensor], Tensor]
    layers: Sequence[keras.Layer]

    @property
    def variables(self) -> list[keras.Variable]:
        """The variables of all layers, without duplicates."""
        by_id = {id(variable): variable for layer in self.layers for variable in layer.variables}
        return list(by_id.values())

    @property
    def trainable_variables(self) -> list[keras.Variable]:
        """The trainable subset of `variables`."""
        return [variable for variable in self.variables if variable.trainable]


class TrainingBackend(ABC):
    """Runs subnetworks. The defaults describe one device in one process."""

    on_gpu = False
    replica_count = 1
    local_replicas = range(1)  # Indices of the replicas that this process feeds.

    def __str__(self) -> str:
        device = "GPU" if self.on_gpu else "CPU"
        devices = f"{self.replica_count} {device} devices" if self.replica_count > 1 else f"the {device}"
        return f"{devices}, with Keras' {keras.backend.backend()} backend"

    @abstractmethod
    def compile_forward(self, network: Subnetwork) -> ForwardFunction:
        """Returns the compiled forward pass of `network`, which reads the variables' current values."""

    @abstractmethod
    def wrap_train_function(self, model: keras.Model) -> Callable:
        """Returns the training step of `model` as a function of a `LoadedBatch`. `None` skips the step."""

    def all_gather(self, outputs: Tensor) -> Tensor:
        """Concatenates the outputs of all replicas, inside a training step."""
        return outputs

    def get_padded_size(self, count: int) -> int:
        """Returns the batch size to which `count` items should be padded."""
        return count

    def map_across_workers(self, function: Callable, indices: np.ndarray) -> np.ndarray:
        """Returns `function(indices)`, one float32 row per index, sharding `indices` across workers."""
        return function(indices)


def pad_batch(batch: Tensor, size: int) -> Tensor:
    """Pads `batch` to `size` by repeating its last item."""
    if len(batch) == size:
        return batch
    indices = np.minimum(np.arange(size), len(batch) - 1)
    return batch[indices] if isinstance(batch, np.ndarray) else ops.take(batch, indices, axis=0)
