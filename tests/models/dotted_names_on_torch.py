"""Checks dotted layer names with `KERAS_BACKEND=torch`. Run as a subprocess by `test_torch_compat.py`."""

import copy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras.src.backend.torch.layer import TorchLayer

original_attributes = dict(vars(TorchLayer))

from keras_vlad import zoo  # noqa: E402
from keras_vlad.models import allow_dotted_names  # noqa: E402

directory = Path(sys.argv[1])
images, expected = np.load(directory / "images.npy"), np.load(directory / "expected.npy")


def predict(model):
    return keras.ops.convert_to_numpy(model(images))


def save_and_load(model):
    model.save(directory / "copy.keras")
    return keras.saving.load_model(directory / "copy.keras")


# A file from another backend, and a checkpoint whose tensors are found by layer and weight name.
model = keras.saving.load_model(directory / "model.keras")
np.testing.assert_allclose(predict(model), expected, atol=1e-4)
np.testing.assert_array_equal(predict(copy.deepcopy(model)), predict(model))
built = zoo.build("gem_resnet18", weights=directory / "resnet18.safetensors")
np.testing.assert_allclose(predict(built), expected, atol=1e-4)
transformer = keras.saving.load_model(Path(__file__).parents[1] / "stored/0.3.0/dinov2.keras")
transformer.load_state_dict(transformer.state_dict())

# LoRA adds variables to layers that are already built.
for each in (model, built):
    layer = each.trunk.get_layer("layer3.1.conv2")
    layer.enable_lora(2)
    assert any(parameter is layer.lora_kernel_b.value for parameter in each.parameters())
model.compile(keras.optimizers.SGD(1.0), "mse")
model.fit(images, np.zeros_like(expected) + np.eye(1, expected.shape[1]), verbose=0)
assert model.trunk.get_layer("layer3.1.conv2").lora_kernel_b.numpy().any()
np.testing.assert_allclose(predict(save_and_load(model)), predict(model), atol=1e-4)

# Models that contain a zoo model, or only its layers.
for outer in (
    keras.Sequential([keras.Input((None, None, 3)), built, keras.layers.Dense(2)]),
    keras.Model(built.input, keras.layers.Dense(2)(built.output)),
):
    np.testing.assert_allclose(predict(save_and_load(outer)), predict(outer), atol=1e-4)
with allow_dotted_names():
    np.testing.assert_allclose(predict(save_and_load(built.trunk)), predict(built.trunk), atol=1e-4)

# Keras itself is unchanged.
assert dict(vars(TorchLayer)) == original_attributes
with pytest.raises(KeyError, match="parameter name"):
    keras.layers.Dense(1, name="a.b").build((None, 1))
