"""Training on TensorFlow."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, override

import keras
import numpy as np
import tensorflow as tf

from keras_vlad.layers.pooling import Tensor
from keras_vlad.training.backends.base import ForwardFunction, Subnetwork, TrainingBackend, pad_batch


class TensorFlowBackend(TrainingBackend):
    """Runs on one device, or under any synchronous `tf.distribute` strategy."""

    def __init__(self, strategy: tf.distribute.Strategy | None) -> None:
        self.strategy = strategy or tf.distribute.get_strategy()
        self.on_gpu = bool(tf.config.list_logical_devices("GPU"))
        self.replica_count = self.strategy.num_replicas_in_sync
        if self.replica_count > 1:
            local_count = len(self.strategy.extended.worker_devices)
            first_replica = local_count * _get_worker_index(self.strategy)
            self.local_replicas = range(first_replica, first_replica + local_count)

    @override
    def compile_forward(self, network: Subnetwork) -> ForwardFunction:
        run, local_count = self._compile_per_replica(network.call), len(self.local_replicas)

        def forward(batch: Tensor) -> np.ndarray:
            shard_size = math.ceil(len(batch) / local_count)
            padded = pad_batch(batch, shard_size * local_count)
            outputs = run([padded[i * shard_size : (i + 1) * shard_size] for i in range(local_count)])
            return np.concatenate(outputs)[: len(batch)]

        return forward

    @override
    def wrap_train_function(self, model: keras.Model) -> Callable:
        # Keras' own `fit` raises on a `PerReplica` value under `MultiWorkerMirroredStrategy`.
        step = self._compile_per_replica(lambda inputs, targets: model.train_step((inputs, targets)))
        return lambda batch: step(*batch)[0] if batch else {}

    @override
    def all_gather(self, outputs: Tensor) -> Tensor:
        context = tf.distribute.get_replica_context()
        return context.all_gather(outputs, axis=0) if self.replica_count > 1 else outputs

    @override
    def map_across_workers(self, function: Callable, indices: np.ndarray) -> np.ndarray:
        local_count = len(self.local_replicas)
        worker_count = self.replica_count // local_count
        if worker_count == 1 or not len(indices):
            return function(indices)
        padded = pad_batch(indices, math.ceil(len(indices) / self.replica_count) * self.replica_count)
        local_indices = np.split(padded, worker_count)[self.local_replicas.start // local_count]
        outputs = self._distribute_shards(np.split(function(local_indices), local_count))
        return self.strategy.gather(outputs, axis=0).numpy()[: len(indices)]

    def _distribute_shards(self, shards: list[Tensor]) -> Any:
        """Returns a `PerReplica` value with one of `shards` on each local replica."""
        tensors = map(tf.convert_to_tensor, shards)
        return self.strategy.experimental_distribute_values_from_function(lambda _: next(tensors))

    def _compile_per_replica(self, function: Callable) -> Callable[..., tuple]:
        """Compiles `function` to a graph with one input and one result per local replica."""

        def run_replicas(shards: list[Tensor], *shared: Tensor) -> tuple:
            if self.replica_count == 1:
                return (function(shards[0], *shared),)
            results = self.strategy.run(function, args=(self._distribute_shards(shards), *shared))
            return self.strategy.experimental_local_results(results)

        @cache  # One trace per item shape, for any batch size.
        def trace(item_shape: tuple[int, ...], dtype: tf.DType, *shared: tf.TensorSpec) -> Callable:
            shards = [tf.TensorSpec((None, *item_shape), dtype)] * len(self.local_replicas)
            return tf.function(run_replicas, autograph=False).get_concrete_function(shards, *shared)

        def run(shards: list[Tensor], *shared: np.ndarray) -> tuple:
            shards = [tf.convert_to_tensor(shard) for shard in shards]
            specs = [tf.TensorSpec([None] * array.ndim, array.dtype) for array in shared]
            graph = trace(tuple(shards[0].shape[1:]), shards[0].dtype, *specs)
            return graph(shards, *map(tf.constant, shared))

        return run


def _get_worker_index(strategy: tf.distribute.Strategy) -> int:
    """Returns this process's worker index, which a strategy exposes only to its input pipelines."""
    indices = []

    def create_dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
        indices.append(context.input_pipeline_id)
        return tf.data.Dataset.range(1)

    strategy.distribute_datasets_from_function(create_dataset)
    return indices[0]
