"""The interface between a recipe and the trainer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import keras
import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.layers.pooling import Tensor
from keras_vlad.training.backends.base import Subnetwork, TrainingBackend
from keras_vlad.training.optimizers import ScheduledOptimizer

Logs = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The options of `fit` that are not part of a recipe.

    Args:
        callbacks: Keras callbacks. They receive the complete model.
        verbose: 0 disables the log line after each epoch.
        seed: Makes the run reproducible.
        initial_epoch: Number of epochs to treat as completed, as in Keras.
        checkpoint: File that is written after each epoch, and resumed from if it exists.
        cache_gb: Memory for the frozen layers' outputs. The excess goes to a temporary file.
    """

    callbacks: Sequence[keras.callbacks.Callback] | None = None
    verbose: int | str = "auto"
    seed: int = 0
    initial_epoch: int = 0
    checkpoint: StrPath | None = None
    cache_gb: float = 2.0


@dataclass(frozen=True)
class BatchPlan:
    """A batch before loading. `items` splits evenly across the replicas; `targets` covers all items."""

    items: np.ndarray
    targets: np.ndarray


class TrainingStage(ABC):
    """A sequence of epochs that train one subnetwork with one optimizer.

    Attributes:
        name: Identifies the stage in log messages.
        steps: Maximum number of steps per epoch.
        monitor: Key of the validation metric to maximize.
        restores_best: Whether the stage ends with the weights of its best epoch instead of its last.
        mining_state: Arrays that persist across epochs and are stored in checkpoints.
    """

    name: str
    epochs: int
    steps: int
    network: Subnetwork
    backend: TrainingBackend
    monitor: str
    restores_best = True
    mining_state: tuple[np.ndarray, ...] = ()

    def prepare_model(self) -> None:  # noqa: B027 - Optional hook.
        """Called on the last stage before any stage trains. Until then the model is unmodified."""

    def initialize_weights(self) -> None:  # noqa: B027 - Optional hook.
        """Sets the weights that this stage starts from."""

    def restore_mining_state(self, arrays: Sequence[np.ndarray]) -> None:  # noqa: B027 - Optional hook.
        """Restores `mining_state` from a checkpoint."""

    def check_collapse(self, logs: Logs) -> None:  # noqa: B027 - Optional hook.
        """Raises `TrainingError` if the mean `logs` of the last steps show a collapse."""

    def inference_weights_scope(self) -> AbstractContextManager:
        """Returns a scope in which the model has the weights to validate and save."""
        return nullcontext()

    def get_learning_rate_multiplier(self, epoch: float) -> float:
        """Returns the schedule's value at a fractional `epoch`. The default is cosine decay."""
        return (1 + math.cos(math.pi * epoch / self.epochs)) / 2

    def validate(self) -> Logs:
        """Returns the validation metrics, with `val_loss = 1 - monitor` for Keras' callbacks."""
        logs = self.compute_validation_metrics()
        return logs and logs | {"val_loss": 1 - logs[self.monitor]}

    @abstractmethod
    def compute_validation_metrics(self) -> Logs:
        """Returns the `val_` metrics, or `{}` without validation data."""

    @abstractmethod
    def compute_objective(self, targets: Tensor, outputs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the value that a step minimizes, and the step's logs."""

    @abstractmethod
    def create_optimizer(self) -> ScheduledOptimizer:
        """Returns the recipe's optimizer for `network.trainable_variables`."""

    @abstractmethod
    def plan_rounds(self, epoch: int, rng: np.random.Generator) -> Iterator[list[BatchPlan]]:
        """Yields an epoch's batches in rounds. Each round is planned after the previous one has trained."""

    @abstractmethod
    def load_inputs(self, items: np.ndarray) -> Tensor:
        """Returns the network input for one replica's `items`. Runs on a thread, one step ahead."""


def copy_values(variables: list[keras.Variable]) -> list[np.ndarray]:
    """Returns NumPy copies of `variables`."""
    return [np.array(variable.numpy()) for variable in variables]


def assign_values(variables: list[keras.Variable], arrays: Sequence[np.ndarray]) -> None:
    """Assigns `arrays` to `variables`, in order."""
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)
