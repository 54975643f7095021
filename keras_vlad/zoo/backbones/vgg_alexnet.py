"""The NetVLAD paper's backbones, VGG-16 and AlexNet. Both end before the last convolution's ReLU."""

from collections.abc import Sequence

import keras
from keras import KerasTensor, layers

from keras_vlad.zoo.backbones.weight_conversion import load_layer_weights
from keras_vlad.zoo.state_dict import StateDict

# Indices of the convolutions in torchvision's `features`.
CONV_INDICES = {"vgg16": (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28), "alexnet": (0, 3, 6, 8, 10)}


def vgg16(x: KerasTensor, *, widths: Sequence[int] = ()) -> KerasTensor:
    """Applies `keras.applications.VGG16` up to conv5_3. `widths` overrides the 13 filter counts."""
    filters = iter(widths)
    for layer in keras.applications.VGG16(include_top=False, weights=None).layers[1:-1]:
        config = layer.get_config()
        if isinstance(layer, layers.Conv2D):
            config["filters"] = next(filters, layer.filters)
        if layer.name == "block5_conv3":
            config["activation"] = None
        x = type(layer).from_config(config)(x)
    return x


def alexnet(x: KerasTensor) -> KerasTensor:
    """Applies torchvision's AlexNet up to conv5, which has 256 channels."""
    x = layers.ZeroPadding2D(2, name="conv1.pad")(x)
    x = layers.Conv2D(64, 11, 4, activation="relu", name="conv1")(x)
    x = layers.MaxPooling2D(3, 2, name="pool1")(x)
    x = layers.Conv2D(192, 5, padding="same", activation="relu", name="conv2")(x)
    x = layers.MaxPooling2D(3, 2, name="pool2")(x)
    x = layers.Conv2D(384, 3, padding="same", activation="relu", name="conv3")(x)
    x = layers.Conv2D(256, 3, padding="same", activation="relu", name="conv4")(x)
    return layers.Conv2D(256, 3, padding="same", name="conv5")(x)


def get_conv_layers(model: keras.Model) -> list[layers.Conv2D]:
    """Returns the convolutions of a VGG-16 or an AlexNet, in order."""
    return [layer for layer in model.layers if isinstance(layer, layers.Conv2D)]


def load_conv_weights(model: keras.Model, state_dict: StateDict) -> None:
    """Loads torchvision's `features`, which PyTorch NetVLAD checkpoints name `encoder`."""
    module = "encoder" if "encoder.0.weight" in state_dict else "features"
    for layer, index in zip(get_conv_layers(model), CONV_INDICES[model.name], strict=True):
        load_layer_weights(layer, state_dict, f"{module}.{index}")
