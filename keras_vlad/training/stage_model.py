"""The Keras model on which `fit` trains one stage, and the callback that supplies its batches.

Batches bypass Keras' data adapters, which prefetch (so negatives would be mined with stale weights) and cap
every epoch at the length of the first (mining yields a varying number of batches). `fit` iterates over step
indices instead, and steps beyond an epoch's last batch are skipped.
"""

import math
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, override

import keras
import numpy as np
from keras.callbacks import Callback, CallbackList

from keras_vlad.core.errors import TrainingError
from keras_vlad.core.progress import create_progress_bar
from keras_vlad.layers.pooling import Tensor
from keras_vlad.training.backends.base import LoadedBatch
from keras_vlad.training.optimizers import ScheduledOptimizer, unwrap_optimizer
from keras_vlad.training.stage import BatchPlan, Logs, TrainingStage


class StageModel(keras.Model):
    """Runs Keras' `train_step` on a stage's layers and objective, with the batches of `feeder`."""

    def __init__(self, feeder: BatchFeeder, optimizer: keras.Optimizer) -> None:
        super().__init__(autocast=False)
        self.feeder, self.stage = feeder, feeder.stage
        self.stage_layers = list(self.stage.network.layers)
        self.built = True
        self.compile(optimizer, auto_scale_loss=False)

    @override
    def call(self, inputs: Tensor) -> Tensor:
        # Every replica computes the loss of the global batch, so it equals the loss on one device.
        return self.stage.backend.all_gather(self.stage.network.call(inputs))

    @override
    def compute_loss(self, x: Tensor, y: Tensor, y_pred: Tensor, sample_weight: None = None) -> Tensor:
        return self.stage.compute_objective(y, y_pred)[0] / self.stage.backend.replica_count

    @override
    def compute_metrics(self, x: Tensor, y: Tensor, y_pred: Tensor, sample_weight: None = None) -> dict:
        return self.stage.compute_objective(y, y_pred)[1]

    @override
    def make_train_function(self, force: bool = False) -> None:
        super().make_train_function(force=True)
        step = self.stage.backend.wrap_train_function(self)
        # The last argument is the iterator of step indices. JAX passes its state before it.
        self.train_function: Any = lambda *args: step(self.feeder.batch, *args[:-1])

    def _symbolic_build(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing: the layers are built, and step indices are not valid inputs."""

    _maybe_symbolic_build = _symbolic_build


class BatchFeeder(Callback):
    """Mines and loads batches, applies the learning rate schedule, and detects divergence and collapse.

    `first_epoch` is the index of the stage's first epoch within the run. `user_callbacks` are bound to the
    complete model, and receive the steps that are not skipped.
    """

    def __init__(
        self, stage: TrainingStage, first_epoch: int, seed: int, user_callbacks: CallbackList
    ) -> None:
        super().__init__()
        self.stage, self.first_epoch, self.seed = stage, first_epoch, seed
        self.user_callbacks = user_callbacks

    @override
    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        self.step_logs: list[Logs] = []
        self.batches = self._generate_batches(epoch)

    @override
    def on_train_batch_begin(self, step: int, logs: Logs) -> None:
        self.batch = next(self.batches, None)
        if self.batch:
            self.user_callbacks.on_train_batch_begin(step)

    @override
    def on_train_batch_end(self, step: int, logs: Logs) -> None:
        stage_model = self.model  # On JAX, this property writes the updated weights to the variables.
        if not self.batch:
            return
        self.step_logs.append(logs)
        self.user_callbacks.on_train_batch_end(step, logs)
        if self.user_callbacks.model.stop_training:
            stage_model.stop_training = True
        elif not all(map(math.isfinite, logs.values())):
            raise TrainingError("Training diverged: the loss is not finite. Lower `learning_rate`.")

    @override
    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if not self.model.stop_training:
            next(self.batches, None)  # Runs the collapse check of the last round.
        self.batches.close()
        logs |= _average_logs(self.step_logs or [{"loss": 0.0, "active_triplets": 0.0}])

    def _generate_batches(self, epoch: int) -> Generator[LoadedBatch]:
        stage, stage_epoch = self.stage, epoch - self.first_epoch
        optimizer = unwrap_optimizer(self.model.optimizer)
        epoch_title = f"Epoch {epoch + 1}/{self.user_callbacks.params['epochs']}"
        for plans in stage.plan_rounds(stage_epoch, np.random.default_rng([self.seed, epoch])):
            # The progress bar starts after mining, which can take longer than all the steps of the round.
            title = f"{epoch_title}, from step {len(self.step_logs) + 1} of {stage.steps}"
            with create_progress_bar(title, len(plans), "step") as progress, ThreadPoolExecutor(1) as loader:
                for batch in loader.map(self._load_batch, plans, buffersize=1):
                    if isinstance(optimizer, ScheduledOptimizer):
                        fractional_epoch = stage_epoch + len(self.step_logs) / stage.steps
                        optimizer.multiplier.assign(stage.get_learning_rate_multiplier(fractional_epoch))
                    yield batch
                    progress.update()
            if self.step_logs:
                stage.check_collapse(_average_logs(self.step_logs[-10:]))

    def _load_batch(self, plan: BatchPlan) -> LoadedBatch:
        shards = np.split(plan.items, self.stage.backend.replica_count)
        return [self.stage.load_inputs(shards[i]) for i in self.stage.backend.local_replicas], plan.targets


def _average_logs(step_logs: list[Logs]) -> Logs:
    return {name: float(np.mean([logs[name] for logs in step_logs])) for name in step_logs[0]}
