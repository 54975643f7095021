"""Trains a tiny model for 200 steps under a strategy: `python -m ... STRATEGY STREETS OUT.npz`."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

strategy_name, streets, output_path = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
if strategy_name == "mirrored":
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
else:
    strategy = (
        tf.distribute.MultiWorkerMirroredStrategy()
        if strategy_name == "workers"
        else tf.distribute.get_strategy()
    )

import keras  # noqa: E402 - The strategy must precede any other use of TensorFlow.

from keras_vlad import data  # noqa: E402
from keras_vlad.training.features import FeatureLoader  # noqa: E402
from tests import tiny  # noqa: E402

losses, mapped_counts, map_features = [], [], FeatureLoader.map_features


def count_and_map_features(self, function, indices, task):
    mapped_counts.append(len(indices))
    return map_features(self, function, indices, task)


FeatureLoader.map_features = count_and_map_features
with strategy.scope():
    model = tiny.build_place_model()
recorder = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: losses.append(logs["loss"]))
# 24 queries in batches of 5 leave an uneven last batch. With this margin, every query yields a tuple.
options = {"epochs": 40, "batch_size": 5, "margin": 4.0, "callbacks": [recorder], "verbose": 0}
model.fit(data.places(streets / "train"), validation_data=data.places(streets / "val"), **options)
model.save(Path(output_path).with_suffix(".keras"))
np.savez(
    output_path,
    losses=losses,
    mined=sum(mapped_counts),
    weights=np.concatenate([w.ravel() for w in model.get_weights()]),
)
