"""Initializes VLAD layers by k-means on their actual inputs."""

import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_vlad.core.errors import InputError
from keras_vlad.layers.pooling import Clustering, Tensor
from keras_vlad.models import PoolingNetwork
from keras_vlad.models.keras_compat import flatten_layers

MAX_SAMPLES, MAX_IMAGES = 50_000, 500  # Limits on the input of k-means, as in the NetVLAD paper.


def adapt(model: keras.Model, data: Any, *, seed: int = 0) -> None:
    """Initializes every `NetVLAD`, `GhostVLAD`, `VLAD` and `SALAD` layer of `model` by k-means.

    Args:
        model: Any Keras model. The layers may be nested. Masks and weights are respected.
        data: The model's inputs: an array, or a list or dict of arrays, sampled at random; or batches from a
            `tf.data.Dataset`, `PyDataset` or generator, alone or as `(inputs, targets)`. Only the first
            batches are read, so shuffle them. A zoo model also accepts the inputs of its own `adapt`.
        seed: Seed for sampling and k-means.
    """
    if isinstance(model, PoolingNetwork):
        return model.adapt(data, seed=seed)
    adapt_layers(model, data, seed)


def adapt_layers(model: keras.Model, data: Any, seed: int) -> None:
    """Implements `adapt` for arrays and batches."""
    all_layers = flatten_layers(model)
    clustering_layers = [layer for layer in all_layers if isinstance(layer, Clustering)]
    if not clustering_layers:
        raise InputError(f"{model.name} has no NetVLAD, GhostVLAD, VLAD or SALAD layer to adapt.")
    if isinstance(data, str | os.PathLike):
        raise InputError(f"Only zoo models read image files, so `data` must be arrays. Received: data={data}")
    rng = np.random.default_rng(seed)
    for layer in clustering_layers:
        batches, item_count = _create_input_batches(data, rng)
        layer.adapt(sample_descriptors(_capture_inputs(model, layer, batches), item_count, rng), seed=seed)
        for network in all_layers:
            if isinstance(network, PoolingNetwork) and network.pooling is layer:
                network.vocabulary = "fitted"


def sample_descriptors(items: Iterable[np.ndarray], item_count: int, rng: np.random.Generator) -> np.ndarray:
    """Samples about `MAX_SAMPLES` descriptors evenly from about `item_count` arrays of shape `(..., dim)`."""
    samples_per_item = math.ceil(MAX_SAMPLES / min(max(item_count, 1), MAX_IMAGES))
    samples, sample_count = [], 0
    for item in items:
        descriptors = item.reshape(-1, item.shape[-1])
        samples.append(descriptors[rng.permutation(len(descriptors))[:samples_per_item]].astype(np.float32))
        sample_count += len(samples[-1])
        if sample_count >= MAX_SAMPLES:
            break
    if not samples:
        raise InputError("The `data` passed to `adapt` is empty.")
    return np.concatenate(samples)


def take_rows(arrays: Any, indices: np.ndarray | slice) -> Any:
    """Indexes the first axis of every array in a nested structure."""
    return tree.map_structure(lambda array: array[indices], arrays)


def _create_input_batches(data: Any, rng: np.random.Generator) -> tuple[Iterable, int]:
    """Returns batches of inputs and their approximate item count."""
    if not isinstance(data, list | tuple | dict) and not hasattr(data, "shape"):
        batches = map(data.__getitem__, range(len(data))) if isinstance(data, keras.utils.PyDataset) else data
        return (keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in batches), MAX_IMAGES
    arrays = tree.map_structure(np.asarray, data)
    order = rng.permutation(len(tree.flatten(arrays)[0]))
    return (take_rows(arrays, indices) for indices in np.split(order, range(16, len(order), 16))), len(order)


def _capture_inputs(model: keras.Model, layer: Clustering, batches: Iterable) -> Iterator[np.ndarray]:
    """Runs `model` eagerly, and yields each item's unpadded descriptors as `layer` receives them."""
    captured: list[tuple[Tensor, Tensor | None]] = []
    for batch in batches:
        inputs = tree.map_structure(lambda array: ops.convert_to_tensor(np.asarray(array)), batch)
        if not model.built:
            model(inputs)
        layer.observer = lambda descriptors, weights: captured.append((descriptors, weights))
        try:
            model(inputs)
        finally:
            layer.observer = None
        while captured:
            descriptors, weights = captured.pop()
            for i, item in enumerate(ops.convert_to_numpy(descriptors)):
                yield item if weights is None else item[ops.convert_to_numpy(weights[i, :, 0]) > 0]
