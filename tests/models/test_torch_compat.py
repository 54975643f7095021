import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
from safetensors.numpy import save_file

from keras_vlad import zoo

TORCH_NAMES = {
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def test_dotted_layer_names_work_on_torch_without_patching_keras(tmp_path):
    model = zoo.build("gem_resnet18", weights=None)
    model.save(tmp_path / "model.keras")
    tensors = {}
    for layer in model.trunk.layers:
        if isinstance(layer, keras.layers.Conv2D):
            tensors[f"{layer.name}.weight"] = layer.kernel.numpy().transpose(3, 2, 0, 1).copy()
        else:
            tensors |= {
                f"{layer.name}.{TORCH_NAMES[weight.name]}": weight.numpy() for weight in layer.weights
            }
    save_file(tensors, tmp_path / "resnet18.safetensors")
    images = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype("float32")
    np.save(tmp_path / "images.npy", images)
    np.save(tmp_path / "expected.npy", model(images))
    command = [sys.executable, "-m", "tests.models.dotted_names_on_torch", tmp_path]
    environment = os.environ | {"KERAS_BACKEND": "torch"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True)
