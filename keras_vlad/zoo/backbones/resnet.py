"""ResNet v1.5 (the stride is on the 3x3 convolution) and SENet, as in torchvision and timm."""

from collections.abc import Callable
from functools import partial

import keras
from keras import KerasTensor, layers, ops

from keras_vlad.zoo.backbones.blocks import apply_conv, apply_norm, apply_squeeze_excite
from keras_vlad.zoo.backbones.weight_conversion import load_layer_weights, load_weights_by_name
from keras_vlad.zoo.state_dict import StateDict

Branch = Callable[[KerasTensor, str, int, int], KerasTensor]


def _apply_basic_branch(x: KerasTensor, name: str, width: int, stride: int) -> KerasTensor:
    x = apply_norm(apply_conv(x, f"{name}.conv1", width, 3, stride), f"{name}.bn1", "relu")
    return apply_norm(apply_conv(x, f"{name}.conv2", width, 3), f"{name}.bn2")


def _apply_bottleneck_branch(x: KerasTensor, name: str, width: int, stride: int) -> KerasTensor:
    x = apply_norm(apply_conv(x, f"{name}.conv1", width), f"{name}.bn1", "relu")
    x = apply_norm(apply_conv(x, f"{name}.conv2", width, 3, stride), f"{name}.bn2", "relu")
    return apply_norm(apply_conv(x, f"{name}.conv3", 4 * width), f"{name}.bn3")


def _apply_se_branch(x: KerasTensor, name: str, width: int, stride: int) -> KerasTensor:
    x = _apply_bottleneck_branch(x, name, width, stride)
    return apply_squeeze_excite(x, (f"{name}.se.fc1", f"{name}.se.fc2"), width // 4, "sigmoid")


def _apply_resnet(
    x: KerasTensor, *, branch: Branch, depths: tuple[int, ...], include_last_stage: bool = False
) -> KerasTensor:
    """Returns the output of conv4 (stride 16) or, with `include_last_stage`, of conv5 (stride 32)."""
    x = apply_norm(apply_conv(x, "conv1", 64, 7, 2), "bn1", "relu")
    x = layers.ZeroPadding2D(1, name="maxpool.pad")(x)  # After a ReLU, zero padding equals -inf padding.
    x = layers.MaxPooling2D(3, 2, name="maxpool")(x)
    for stage, depth in enumerate(depths if include_last_stage else depths[:-1]):
        for block in range(depth):
            name, stride = f"layer{stage + 1}.{block}", 2 if stage and not block else 1
            residual = branch(x, name, 64 << stage, stride)
            if residual.shape[-1] != x.shape[-1]:
                x = apply_conv(x, f"{name}.downsample.0", residual.shape[-1], 1, stride)
                x = apply_norm(x, f"{name}.downsample.1")
            x = layers.Activation("relu", name=f"{name}.relu")(layers.Add(name=f"{name}.add")([residual, x]))
    return x


resnet18 = partial(_apply_resnet, branch=_apply_basic_branch, depths=(2, 2, 2, 2))
resnet50 = partial(_apply_resnet, branch=_apply_bottleneck_branch, depths=(3, 4, 6, 3))
senet50 = partial(_apply_resnet, branch=_apply_se_branch, depths=(3, 4, 6, 3))


def load_senet_weights(model: keras.Model, state_dict: StateDict) -> None:
    """Loads a SENet-50. With ResNet-50 weights, it is initialized to compute the same function."""
    if "layer1.0.se.fc1.weight" in state_dict:
        return load_weights_by_name(model, state_dict)
    for layer in model.layers:
        if ".se." not in layer.name:
            load_layer_weights(layer, state_dict, layer.name)
        # Each gate starts at 0.5, where its gradient is largest, and the branch is doubled to compensate.
        if layer.name.endswith(".se.fc2"):
            layer.kernel.assign(ops.zeros_like(layer.kernel))
        if layer.name.endswith(".bn3"):
            layer.gamma.assign(2 * layer.gamma)
            layer.beta.assign(2 * layer.beta)
