"""Runs a preset's recipe on places or identities, and rolls back if validation gets worse."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from typing import Any

import keras

from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info, log_warning
from keras_vlad.models import PlaceNetwork, PoolingNetwork
from keras_vlad.training import split_manifest, splits
from keras_vlad.training.checkpoint import RunConfig, TrainingCheckpoint
from keras_vlad.training.optimizers import RECIPE_NAME, unwrap_optimizer
from keras_vlad.training.split_manifest import compute_image_keys
from keras_vlad.training.stage import FitOptions, TrainingStage, assign_values, copy_values
from keras_vlad.training.trainer import RecipeTrainer

_ARRAY_ONLY_OPTIONS = {"shuffle", "class_weight", "sample_weight"}
_ARRAY_ONLY_OPTIONS |= {"validation_steps", "validation_batch_size", "validation_freq"}


class ModelSnapshot:
    """The state of a model before `fit`. `logs` is empty if the model could not be validated."""

    def __init__(self, model: PoolingNetwork, stage: TrainingStage) -> None:
        self.model, self.vocabulary, self.trained = model, model.vocabulary, model.trained
        self.logs = stage.validate() if model.vocabulary != "none" else {}
        self.whitening, self.variables = None, model.weights
        if isinstance(model, PlaceNetwork):  # Its frozen layers and whitening weights never change.
            self.whitening = model.whitening
            self.variables = [*model.trunk.trainable_weights, *model.pooling.weights]
        self.values = copy_values(self.variables) if self.logs else []

    def restore_if_better(self, monitor: str) -> None:
        """Restores the snapshot if its `monitor` metric exceeds the one in `model.kept_logs`."""
        model = self.model
        if self.logs and self.logs[monitor] > model.kept_logs[monitor]:
            log_warning(
                f"Training lowered {monitor} from {self.logs[monitor]:.1%} to at best "
                f"{model.kept_logs[monitor]:.1%}. Restored the input model."
            )
            assign_values(self.variables, self.values)
            if isinstance(model, PlaceNetwork):
                model.set_whitening(self.whitening)
            model.vocabulary, model.trained, model.kept_logs = self.vocabulary, self.trained, self.logs


def run_recipe[Stage: TrainingStage](
    model: PoolingNetwork, create_stages: Callable[..., Sequence[Stage]], data: Any, **kwargs: Any
) -> tuple[Stage, ModelSnapshot]:
    """Trains `model` on `data` with the `kwargs` of `model.fit`. Returns the last stage and a snapshot.

    The stages come from `create_stages(model, train, val, recipe, options)`.
    """
    val, recipe_name = kwargs.pop("validation_data", None), kwargs.pop("recipe", "default")
    option_names = kwargs.keys() & {field.name for field in fields(FitOptions)}
    options = FitOptions(**{name: kwargs.pop(name) for name in option_names})
    overrides = _drop_keras_defaults(kwargs)
    _check_compile_conflicts(model, overrides)
    checkpoint = TrainingCheckpoint.load(options.checkpoint) if options.checkpoint else None
    metadata = _hash_inputs(model, data, val, checkpoint) | {"recipe": recipe_name, "seed": options.seed}
    recipe = model.preset.get_recipe(recipe_name).with_overrides(**overrides)
    config = RunConfig(recipe, metadata, checkpoint).resolve(overrides, options.checkpoint)

    (train, clean_val), held_out = splits.remove_leakage(data, val), None
    if checkpoint and checkpoint.run.get("roster"):
        train, held_out = split_manifest.restore_split(data, train, checkpoint.run["roster"])
    elif clean_val is None and config.recipe.epochs:
        train, held_out = splits.split_validation(train, config.recipe.validation_split, options.seed)
    config.metadata["roster"] = split_manifest.create_manifest(data, train, held_out)
    config.metadata["photos"] = [compute_image_keys(data), compute_image_keys(val)]

    stages = create_stages(model, train, held_out or clean_val, config.recipe, options)
    log_info(f"Training on {stages[0].backend}.")
    trainer = RecipeTrainer(model, options, config, overrides.get("learning_rate"))
    last_stage, snapshot = stages[-1], ModelSnapshot(model, stages[-1])
    last_stage.prepare_model()
    trainer.train(stages)
    model.starting_logs, model.kept_logs = trainer.stage_start_logs or snapshot.logs, trainer.best_logs
    if 1 in (snapshot.logs.get(last_stage.monitor), trainer.run_start_logs.get(last_stage.monitor)):
        log_warning(
            f"{last_stage.monitor} is 100% before training, so it cannot measure an improvement. Use harder "
            "validation data: images from other days, or more places or people that look alike."
        )
    snapshot.restore_if_better(last_stage.monitor)
    return last_stage, snapshot


def should_skip_adaptation(model: PoolingNetwork, *, is_trained: bool) -> bool:
    """Returns `True`, with a warning, if k-means would overwrite a trained head."""
    if should_skip := is_trained and model.vocabulary == "fitted":
        log_warning(
            f"The head of {model.name} is trained and `adapt` would overwrite it, so it keeps its "
            'vocabulary. Call `fit` to continue training, or set `model.vocabulary = "none"` to reinitialize.'
        )
    return should_skip


def _drop_keras_defaults(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns `kwargs` without the arguments that repeat a default of `keras.Model.fit`."""
    parameters = inspect.signature(keras.Model.fit).parameters
    for name in kwargs.keys() & _ARRAY_ONLY_OPTIONS:
        if kwargs[name] is not parameters[name].default:
            raise InputError(
                f"`{name}` only works on arrays. A recipe shuffles and weights its own batches, and "
                "evaluates all the validation data after every epoch."
            )
    dropped = _ARRAY_ONLY_OPTIONS | ({"batch_size"} if kwargs.get("batch_size") is None else set())
    return {name: value for name, value in kwargs.items() if name not in dropped}


def _check_compile_conflicts(model: PoolingNetwork, overrides: Collection[str]) -> None:
    """Rejects settings that a user-compiled optimizer or loss would silently ignore."""
    for kind, compiled, names in (
        ("optimizer", unwrap_optimizer(model.optimizer), ("optimizer", "trunk_learning_rate")),
        ("loss", model.loss, ("loss", "margin", "temperature")),
    ):
        conflicts = [name for name in names if name in overrides]
        if conflicts and getattr(compiled, "name", None) != RECIPE_NAME:
            raise InputError(
                f"`{conflicts[0]}` is for the recipe's {kind}, but the model is compiled with a custom one. "
                "Omit it, or call `model.compile()` with no arguments first."
            )


def _hash_inputs(model: PoolingNetwork, data: Any, val: Any, checkpoint: TrainingCheckpoint | None) -> dict:
    """Returns hashes of the initial model and of each dataset, unless it has only lost a few images."""
    weights = model.weights
    if model.vocabulary == "none":  # The head is random, and about to be initialized.
        weights = model.trunk.weights if model.trunk else []
    hashes = {"model": model.compute_weights_hash(weights), "graph": model.compute_graph_hash()}
    stored_keys = checkpoint.run.get("photos", [[], []]) if checkpoint else [[], []]
    for name, dataset, keys in zip(("data", "validation_data"), (data, val), stored_keys, strict=True):
        if not (keys and split_manifest.is_missing_few_images(keys, compute_image_keys(dataset))):
            hashes[name] = split_manifest.hash_dataset(dataset)
    return hashes
