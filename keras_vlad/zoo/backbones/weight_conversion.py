"""Copies the tensors of a PyTorch state dict into Keras layers."""

import keras
import numpy as np

from keras_vlad.models.keras_compat import get_sublayers
from keras_vlad.zoo.state_dict import StateDict

TORCH_WEIGHT_NAMES = {
    "kernel": "weight",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def load_layer_weights(layer: keras.Layer, state_dict: StateDict, module: str) -> None:
    """Loads `layer` from the PyTorch `module`, and each sublayer from `<module>.<sublayer name>`."""
    submodules = {id(w): f"{module}.{child.name}" for child in get_sublayers(layer) for w in child.weights}
    for weight in layer.weights:
        name = f"{submodules.get(id(weight), module)}.{TORCH_WEIGHT_NAMES.get(weight.name, weight.name)}"
        axes = _get_permutation(layer, weight)
        torch_shape = tuple(weight.shape[axis] for axis in np.argsort(axes))  # The inverse permutation.
        weight.assign(state_dict.get_tensor(name, torch_shape).transpose(axes))


def load_weights_by_name(model: keras.Model, state_dict: StateDict) -> None:
    """Loads a model whose layers are named after the PyTorch modules."""
    for layer in model.layers:
        load_layer_weights(layer, state_dict, layer.name)


def _get_permutation(layer: keras.Layer, weight: keras.Variable) -> tuple[int, ...]:
    """Returns the axis permutation from PyTorch's layout of `weight` to Keras'."""
    if weight.name != "kernel":
        return tuple(range(weight.ndim))
    if isinstance(layer, keras.layers.DepthwiseConv2D):
        return 2, 3, 0, 1
    return (2, 3, 1, 0) if weight.ndim == 4 else (1, 0)
