"""Implements `fit`, `evaluate`, `adapt` and `whiten` for place models."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_vlad.core.errors import InputError, TrainingError
from keras_vlad.core.log import log_info
from keras_vlad.data import Places, places
from keras_vlad.data.deduplication import remove_duplicates
from keras_vlad.data.reader import read_items
from keras_vlad.layers import NetVLAD
from keras_vlad.media.image_loading import ImageInput
from keras_vlad.metrics.confidence_intervals import check_reduced_recall
from keras_vlad.metrics.recall import compute_recall_logs
from keras_vlad.models import PlaceNetwork
from keras_vlad.numerics.normalization import l2_normalize
from keras_vlad.specs.recipes import PlaceRecipe
from keras_vlad.training.backends import create_backend
from keras_vlad.training.features import load_image_batches, warn_skipped_image
from keras_vlad.training.frozen_backbone import FrozenBackbone
from keras_vlad.training.kmeans_init import MAX_IMAGES, adapt_layers, sample_descriptors
from keras_vlad.training.places.dim_reduction import drop_whitening, reduce_dimension, validate_reduced_dim
from keras_vlad.training.places.stage import PlaceStage
from keras_vlad.training.recipe_runner import ModelSnapshot, run_recipe, should_skip_adaptation


def fit_place_model(
    model: PlaceNetwork, train: Places, dim: int | None = None, **kwargs: Any
) -> keras.callbacks.History:
    """Trains `model` with the keyword arguments of `model.fit`, then reduces it to `dim` dimensions."""
    if not isinstance(val := kwargs.get("validation_data"), Places | None):
        raise InputError(f"`validation_data` must be keras_vlad.data.places(path). Received: {val}")

    def create_stages(model: PlaceNetwork, train: Places, val: Any, recipe: PlaceRecipe, *args: Any) -> list:
        if dim is not None:  # Fail before training instead of after it.
            validate_reduced_dim(model, dim, len(train))
        if recipe.train_from:
            model.train_from(recipe.train_from)
        return [PlaceStage(model, train, val, recipe, *args)]

    stage, snapshot = run_recipe(model, create_stages, train, **kwargs)
    if dim and not (model.whitening and model.whitening.dim == dim):
        _reduce_and_validate(model, stage, snapshot, dim)
    return model.history


def evaluate_place_model(model: PlaceNetwork, data: Places) -> dict[str, float]:
    """Returns recall at 1, 5 and 10 on `data` without duplicates. Unreadable images match nothing."""
    data = remove_duplicates(data)
    descriptors = model.select_fastest(len(data)).embed(data.photos, on_error=warn_skipped_image)
    return compute_recall_logs(descriptors, data.get_ground_truth())


def adapt_place_model(model: PlaceNetwork, data: Any, *, seed: int = 0) -> None:
    """Fits the vocabulary by k-means, on a sample of the images or batches in `data`."""
    if not model.vocabulary:
        return log_info(f"{model.name} has no vocabulary to adapt.")
    if should_skip_adaptation(model, is_trained=model.trained or not _is_kmeans_initialized(model.pooling)):
        return
    images, rng = _list_images(data), np.random.default_rng(seed)
    if images is None:
        adapt_layers(model, data, seed)
    else:
        images = [images[i] for i in rng.permutation(len(images))[:MAX_IMAGES]]
        backbone = FrozenBackbone([model.trunk], create_backend(model), len(images))
        batches = load_image_batches(images, model.resize_rule, min_size=model.min_size, task="Adapting")
        features = (item for _, batch in batches for item in backbone.run(batch))
        model.pooling.adapt(sample_descriptors(features, len(images), rng), seed=seed)
    model.vocabulary = "fitted"
    drop_whitening(model)


def whiten_place_model(model: PlaceNetwork, data: Any, dim: int, *, seed: int = 0) -> None:
    """Fits a whitening to `dim` dimensions on a sample of the images in `data`, and adds it to `model`."""
    model.require_vocabulary()
    if isinstance(data, str | os.PathLike):
        with suppress(InputError):  # Positions are optional, but improve the whitening.
            data = places(data)
    images: Any = data if isinstance(data, np.ndarray) else _list_images(data)
    if images is None:
        raise InputError(f"`whiten` requires places, a directory or a list of images. Received: {type(data)}")

    def embed(indices: np.ndarray) -> np.ndarray:
        embedder = model.select_fastest(len(indices))
        return embedder.embed([images[index] for index in indices], on_error=warn_skipped_image)

    reduce_dimension(model, data if isinstance(data, Places) else images, dim, seed, embed)


def _reduce_and_validate(model: PlaceNetwork, stage: PlaceStage, snapshot: ModelSnapshot, dim: int) -> None:
    """Fits the whitening on the features cached by training, and rolls it back if recall drops too far."""
    previous_whitening, logs, monitor = model.whitening, model.kept_logs, stage.monitor
    embed = partial(stage.compute_descriptors, stage.train_loader, task="Embedding images")
    reduce_dimension(model, stage.miner.places, dim, stage.seed, embed)
    if stage.val is None:
        return
    model.kept_logs = logs | stage.validate()
    if snapshot.whitening and snapshot.whitening.dim == dim:
        return snapshot.restore_if_better(monitor)
    recall, initial_recall = model.kept_logs[monitor], (snapshot.logs or model.starting_logs).get(monitor, 0)
    log_info(f"{monitor} is {recall:.1%} at {dim:,} dimensions, and was {logs[monitor]:.1%} before.")
    try:
        check_reduced_recall(dim, recall, initial_recall, len(stage.val.queries))
    except TrainingError:
        model.set_whitening(previous_whitening)
        model.kept_logs = logs
        raise


def _is_kmeans_initialized(pooling: keras.Layer) -> bool:
    """Returns whether each cluster's assignment weights are still parallel to its center."""
    if not isinstance(pooling, NetVLAD):
        return False
    centers, directions = pooling.centres.numpy(), pooling.kernel.numpy().T[: pooling.clusters]
    return np.allclose(l2_normalize(centers), l2_normalize(directions), atol=1e-4)


def _list_images(data: Any) -> Sequence[ImageInput] | None:
    """Returns the images that `data` refers to, or `None` if it holds batches."""
    if isinstance(data, Places):
        return data.photos
    if isinstance(data, str | os.PathLike):
        return [item.photo for item in read_items(data)]
    return data if isinstance(data, list | tuple) else None
