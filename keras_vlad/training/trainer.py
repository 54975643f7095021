"""Runs Keras' `fit` on each stage of a recipe, with validation, best weights and checkpoints."""

from collections.abc import Sequence

import keras
import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info, log_warning
from keras_vlad.models import PoolingNetwork
from keras_vlad.models.keras_compat import get_restored_epoch
from keras_vlad.training.checkpoint import RunConfig, TrainingCheckpoint
from keras_vlad.training.optimizers import RECIPE_NAME, unwrap_optimizer
from keras_vlad.training.stage import FitOptions, Logs, TrainingStage, assign_values, copy_values
from keras_vlad.training.stage_model import BatchFeeder, StageModel


class RecipeTrainer:
    """Trains `model` stage by stage. `learning_rate` overrides the rate of a user-compiled optimizer.

    Attributes:
        run_start_logs: Validation logs before the first stage. Empty for a resumed run.
        stage_start_logs: Validation logs before the current or last stage.
        best_logs: Logs of the weights that the model ends with.
    """

    def __init__(
        self, model: PoolingNetwork, options: FitOptions, config: RunConfig, learning_rate: float | None
    ) -> None:
        self.model, self.options, self.learning_rate = model, options, learning_rate
        self.metadata, self.resumed = config.metadata, config.checkpoint
        self.history = self.resumed.history if self.resumed else []
        self.run_start_logs: Logs = {}
        self.stage_start_logs: Logs = {}
        self.best_logs: Logs = {}
        self.callbacks = keras.callbacks.CallbackList(options.callbacks, add_history=True, model=model)

    def train(self, stages: Sequence[TrainingStage]) -> None:
        """Runs the remaining epochs. The user's callbacks observe all stages as one run."""
        model, options, compiled = self.model, self.options, self.model.optimizer
        self.epochs = sum(stage.epochs for stage in stages)
        params = {"epochs": self.epochs, "steps": stages[0].steps, "verbose": options.verbose}
        self.callbacks.set_params(params)
        model.stop_training = False
        try:
            model.optimizer = self._build_optimizer(stages[0], compiled, is_only_stage=len(stages) == 1)
            self.callbacks.on_train_begin()
            self.epoch = max(options.initial_epoch + len(self.history), get_restored_epoch(model))
            if self.resumed:
                log_info(f"Resuming from {options.checkpoint}, after epoch {self.epoch}.")
                assign_values(model.weights, self.resumed.model)
                model.trained = True
                for epoch, logs in enumerate(self.history, options.initial_epoch):
                    model.history.on_epoch_end(epoch, logs)
            first_epoch, callbacks_ended = 0, False
            for stage in stages:
                if stage is not stages[0]:
                    model.optimizer = self._build_optimizer(stage, compiled, is_only_stage=False)
                if self.epoch <= first_epoch + stage.epochs or stage is stages[-1]:
                    self._train_stage(stage, first_epoch)
                if not callbacks_ended and (model.stop_training or stage is stages[-1]):
                    callbacks_ended = True
                    self._end_callbacks(stage)
                first_epoch += stage.epochs
        finally:
            model.optimizer = compiled

    def _build_optimizer(
        self, stage: TrainingStage, compiled: keras.Optimizer, *, is_only_stage: bool
    ) -> keras.Optimizer:
        """Returns the recipe's optimizer, or the user's, cloned if it cannot be used directly."""
        if stage.epochs and not stage.network.trainable_variables:
            raise InputError("No layer of this model is trainable. Choose a lower `train_from`.")
        optimizer = unwrap_optimizer(compiled)
        with self.model.distribution_scope():
            if optimizer.name == RECIPE_NAME:
                optimizer = stage.create_optimizer()
            elif optimizer.built or not is_only_stage or self.learning_rate is not None:
                overrides = {} if self.learning_rate is None else {"learning_rate": self.learning_rate}
                optimizer = optimizer.from_config(optimizer.get_config() | overrides)
            if unwrap_optimizer(compiled) is not compiled or self.model.dtype_policy.name == "mixed_float16":
                optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
            optimizer.build(stage.network.trainable_variables)
        return optimizer

    def _train_stage(self, stage: TrainingStage, first_epoch: int) -> None:
        """Runs the stage's epochs, numbered from `first_epoch`, and restores the best weights."""
        model, variables, was_trained = self.model, stage.network.variables, self.model.trained
        state_variables = variables + model.optimizer.variables
        history_start = max(0, first_epoch - self.options.initial_epoch)
        stage.initialize_weights()
        if self.resumed and self.epoch > first_epoch:
            assign_values(state_variables, self.resumed.stage[: len(state_variables)])
            stage.restore_mining_state(self.resumed.stage[len(state_variables) :])
            best_values, self.stage_start_logs = self.resumed.best, self.resumed.before
        else:
            best_values, self.stage_start_logs = copy_values(variables), stage.validate()
            if not self.history:
                self.run_start_logs = self.stage_start_logs
            self._log_metrics(f"Before training on {stage.name}", self.stage_start_logs)

        def select_best_logs() -> Logs:
            candidates = reversed([self.stage_start_logs, *self.history[history_start:]])  # Latest wins ties.
            return max(candidates, key=lambda logs: stage.restores_best and logs.get(stage.monitor, 0))

        def on_epoch_begin(epoch: int, logs: Logs) -> None:
            model.trained = True
            self.callbacks.on_epoch_begin(epoch)

        def on_epoch_end(epoch: int, logs: Logs) -> None:
            nonlocal best_values
            state = [*copy_values(state_variables), *stage.mining_state] if self.options.checkpoint else []
            with stage.inference_weights_scope():
                logs |= stage.validate()
                self.history.append(dict(logs))
                if select_best_logs() is self.history[-1]:
                    best_values = copy_values(variables)
                if self.options.checkpoint and 0 in stage.backend.local_replicas:
                    header = self.metadata, self.stage_start_logs, self.history
                    checkpoint = TrainingCheckpoint(*header, copy_values(model.weights), state, best_values)
                    checkpoint.save(self.options.checkpoint)
                self._log_metrics(f"Epoch {epoch + 1}/{self.epochs}, {stage.name}", logs)
                self.epoch = epoch + 1
                self.callbacks.on_epoch_end(epoch, logs)
            validator.model.stop_training = model.stop_training

        validator = keras.callbacks.LambdaCallback(on_epoch_begin=on_epoch_begin, on_epoch_end=on_epoch_end)
        try:
            if self.epoch < first_epoch + stage.epochs and not model.stop_training:
                self._fit_stage(stage, first_epoch, validator)
        finally:
            assign_values(variables, best_values)
        self.best_logs = select_best_logs()
        if self.history[history_start:] and self.best_logs is self.stage_start_logs:
            log_warning(f"No epoch on {stage.name} improved {stage.monitor}. Restored the initial weights.")
            model.trained = was_trained
        elif self.history[history_start:] and self.best_logs is not self.history[-1]:
            log_info(f"Restored the best epoch, with {stage.monitor} {self.best_logs[stage.monitor]:.4f}.")

    def _fit_stage(self, stage: TrainingStage, first_epoch: int, validator: keras.callbacks.Callback) -> None:
        feeder = BatchFeeder(stage, first_epoch, self.options.seed, self.callbacks)
        with self.model.distribution_scope():
            stage_model = StageModel(feeder, self.model.optimizer)
        stage_model.fit(
            np.arange(stage.steps),
            batch_size=1,
            shuffle=False,
            initial_epoch=self.epoch,
            epochs=first_epoch + stage.epochs,
            callbacks=[feeder, validator],
            verbose=0,
        )

    def _end_callbacks(self, stage: TrainingStage) -> None:
        """Calls `on_train_end`. Weights that a callback sets are kept unless they score below the start."""
        variables = stage.network.variables
        best_values = copy_values(variables)
        self.callbacks.on_train_end(self.history[-1] if self.history else {})
        if not all(map(np.array_equal, best_values, copy_values(variables), strict=True)):
            logs = stage.validate()
            if logs.get(stage.monitor, 0) >= self.stage_start_logs.get(stage.monitor, 0):
                self.best_logs = logs
            else:
                assign_values(variables, best_values)

    def _log_metrics(self, title: str, logs: Logs) -> None:
        if self.options.verbose and logs:
            log_info(f"{title}: {', '.join(f'{name} {value:.4f}' for name, value in logs.items())}")
