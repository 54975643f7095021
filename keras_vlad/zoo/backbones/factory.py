"""Builds the built-in backbones and loads their weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import keras
import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.downloads import DownloadError, fetch_and_read
from keras_vlad.core.log import log_info
from keras_vlad.models import allow_dotted_names
from keras_vlad.specs.backbones import BACKBONES
from keras_vlad.zoo.backbones import resnet
from keras_vlad.zoo.backbones.dinov2 import dinov2
from keras_vlad.zoo.backbones.mobilenet import mobilenetv3
from keras_vlad.zoo.backbones.vgg_alexnet import alexnet, load_conv_weights, vgg16
from keras_vlad.zoo.backbones.weight_conversion import load_weights_by_name
from keras_vlad.zoo.state_dict import StateDict

NetworkFunction = Callable[..., keras.KerasTensor]

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
IMAGENET_STD = np.array([0.229, 0.224, 0.225])
RESNETS = {"resnet18": resnet.resnet18, "resnet50": resnet.resnet50, "senet50": resnet.senet50}
NETWORKS: dict[str, NetworkFunction] = {
    **RESNETS,
    "vgg16": vgg16,
    "alexnet": alexnet,
    "mobilenetv3": mobilenetv3,
    "dinov2_small": partial(dinov2, width=384),
    "dinov2_base": partial(dinov2, width=768),
}
LOADERS = {"vgg16": load_conv_weights, "alexnet": load_conv_weights, "senet50": resnet.load_senet_weights}


@dataclass(frozen=True, kw_only=True)
class BuiltBackbone:
    """A backbone model and its input requirements.

    Attributes:
        model: Maps `(batch, height, width, 3)` float RGB in [0, 255], which it scales itself, to a feature
            map `(batch, rows, columns, channels)` or to tokens `(batch, rows * columns, channels)`.
        stride: Distance between adjacent local features, in pixels.
        min_size: Minimum image side, in pixels.
        image_size: Default `(height, width)`.
        origin: Human-readable source of the weights.
    """

    model: keras.Model
    stride: int
    min_size: int
    image_size: tuple[int, int]
    origin: str


def build_builtin_backbone(
    name: str, weights: StrPath | None, include_last_stage: bool, class_token: bool
) -> BuiltBackbone:
    """Builds the backbone `name` in `BACKBONES`. See `build_backbone` for the arguments."""
    if weights is None:
        state_dict, origin = None, "random"
    elif weights == "imagenet":
        state_dict, origin = _download_weights(name)
    elif (name, weights) == ("senet50", "resnet50"):
        state_dict, origin = _download_weights("resnet50")
    else:
        state_dict, origin = StateDict(weights), Path(weights).name
    if include_last_stage and name in RESNETS:
        backbone = assemble_backbone(name, partial(RESNETS[name], include_last_stage=True), origin)
        backbone = replace(backbone, stride=2 * backbone.stride)
    else:
        network = partial(NETWORKS[name], class_token=True) if class_token else NETWORKS[name]
        backbone = assemble_backbone(name, network, origin)
    if state_dict:
        LOADERS.get(name, load_weights_by_name)(backbone.model, state_dict)
    return backbone


def assemble_backbone(
    name: str, network: NetworkFunction, origin: str, scaling: keras.Layer | None = None
) -> BuiltBackbone:
    """Chains `scaling` (default: PyTorch's ImageNet normalization) and `network`, with random weights."""
    if scaling is None:
        scale, offset = 1 / (255 * IMAGENET_STD), -IMAGENET_MEAN / IMAGENET_STD
        scaling = keras.layers.Rescaling(scale.tolist(), offset.tolist(), name="scaling")
    spec, image = BACKBONES[name], keras.Input((None, None, 3), name="image")
    with allow_dotted_names():
        model = keras.Model(image, network(scaling(image)), name=name)
    return BuiltBackbone(
        model=model, stride=spec.stride, min_size=spec.min_size, image_size=spec.image_size, origin=origin
    )


def _download_weights(name: str) -> tuple[StateDict, str]:
    file = BACKBONES[name].weights
    try:
        return fetch_and_read(file, StateDict), str(file)
    except DownloadError:
        if name != "senet50":
            raise
    log_info(f"Cannot download {file}. Initializing SENet-50 from ResNet-50's weights, with neutral gates.")
    return _download_weights("resnet50")
