"""Implements `fit` and `adapt` for set models."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info, log_warning
from keras_vlad.data import Identities, Templates, templates
from keras_vlad.layers import GhostVLAD
from keras_vlad.metrics.confidence_intervals import warn_if_small_sample
from keras_vlad.models import SetNetwork
from keras_vlad.specs.recipes import SetRecipe
from keras_vlad.training.backends import create_backend
from keras_vlad.training.recipe_runner import run_recipe, should_skip_adaptation
from keras_vlad.training.sets.sampling import FaceSampler, VectorSampler, estimate_quality
from keras_vlad.training.sets.stages import FALSE_ACCEPT_RATE, BackboneStage, IdentityStage, SetStage
from keras_vlad.training.splits import remove_leakage
from keras_vlad.training.stage import FitOptions


def fit_set_model(model: SetNetwork, train: Identities, **kwargs: Any) -> keras.callbacks.History:
    """Trains `model` with the keyword arguments of `model.fit`, and logs its gain over mean pooling."""
    _check_member_type(model, train, kwargs.get("validation_data"))
    stage, _ = run_recipe(model, _create_stages, train, **kwargs)
    if "val_gain_over_mean" in model.kept_logs and stage.val and _has_enough_impostor_pairs(stage.val):
        rate, gain = model.kept_logs["val_true_accept_rate"], model.kept_logs["val_gain_over_mean"]
        log_info(
            f"True-accept rate at {FALSE_ACCEPT_RATE:.0%} false accepts: {rate:.1%}, against "
            f"{rate - gain:.1%} with mean pooling: a gain of {100 * gain:+.1f} points."
        )
    return model.history


def adapt_set_model(model: SetNetwork, data: Any, *, seed: int = 0) -> None:
    """Initializes the head as a weighted mean, with ghost clusters on the low-quality members of `data`."""
    if not isinstance(data, Identities):
        raise InputError(f"`data` must be keras_vlad.data.identities(...). Received: {type(data)}")
    _check_member_type(model, data, None)
    if should_skip_adaptation(model, is_trained=model.trained):
        return
    people, _ = remove_leakage(data, None)
    for stage in _create_stages(model, people, None, SetRecipe(epochs=0), FitOptions(seed=seed)):
        if isinstance(stage, SetStage):
            stage.adapt_head()


def _check_member_type(model: SetNetwork, train: Identities, val: Any) -> None:
    """Checks that the data holds images or vectors, as `model` requires, and builds a vector model's head."""
    if isinstance(train.members, np.ndarray) == bool(model.trunk):
        expected = "images; use ghostvlad_vectors for vectors" if model.trunk else "vectors from an embedder"
        raise InputError(f"{model.name} trains on {expected}. Received: {train}")
    if not model.trunk:
        model.build_head(np.asarray(train.members).shape[1])
    if val is None:
        return
    if not isinstance(val, Identities | Templates):
        raise InputError(f"`validation_data` must be data.identities or data.templates. Received: {val!r}")
    members = val.members if isinstance(val, Identities) else val.sets[0]
    if (members.shape[1] if isinstance(members, np.ndarray) else 0) != (0 if model.trunk else model.dim):
        expected = "images" if model.trunk else f"vectors of dimension {model.dim}"
        raise InputError(f"`validation_data` must contain {expected}, like the training data.")


def _create_stages(
    model: SetNetwork, train: Identities, val: Any, recipe: SetRecipe, options: FitOptions
) -> list[IdentityStage]:
    """Returns the stages, with `recipe.epochs` divided between them."""
    if len(train.names) < 2 and recipe.epochs:
        raise InputError(f"Training requires at least two people. Received: {train}")
    if isinstance(val, Identities):
        val = templates(_sort_by_quality(val), keep_copies=True)
    if val is not None and not _has_enough_impostor_pairs(val):
        log_warning(
            f"There are too few validation people for a false-accept rate of {FALSE_ACCEPT_RATE:.0%}, which "
            f"requires {1 / FALSE_ACCEPT_RATE:.0f} impostor pairs. With {np.sum(~val.is_genuine)} pairs, the "
            "logs approximate it by the true-accept rate at zero false accepts."
        )
    elif val is not None:
        warn_if_small_sample(int(val.is_genuine.sum()), "validation pairs of one person")
    backend = create_backend(model)
    sampler = FaceSampler(model, train, options.cache_gb, backend) if model.trunk else VectorSampler(train)

    trains_head = isinstance(model.pooling, GhostVLAD)
    trains_backbone = bool(model.trunk and model.trunk.trainable_weights) or not trains_head
    head_epochs = recipe.epochs if trains_head else 0
    if trains_head and trains_backbone:
        head_epochs = recipe.count_head_epochs(recipe.epochs)
    args = model, sampler, val, recipe, options.seed, backend
    backbone_epochs = recipe.epochs - head_epochs
    stages: list[IdentityStage] = [BackboneStage(*args, backbone_epochs)] if trains_backbone else []
    if trains_head:
        needs_adaptation = model.vocabulary != "fitted" or any(stage.epochs for stage in stages)
        stages.append(SetStage(*args, head_epochs, needs_adaptation))
    return stages


def _sort_by_quality(people: Identities) -> Identities:
    """Sorts vectors by quality, so that a round-robin split gives both sets of a person good members."""
    if not isinstance(people.members, np.ndarray) or people.tracks is not None:
        return people
    order = np.argsort(-estimate_quality(people), kind="stable")
    return replace(people, members=people.members[order], labels=people.labels[order], quality=None)


def _has_enough_impostor_pairs(val: Templates) -> bool:
    return bool(np.sum(~val.is_genuine) * FALSE_ACCEPT_RATE >= 1)
