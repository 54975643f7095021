"""Backbones: the networks that compute local features from an image."""

from pathlib import Path

import keras

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError, make_unknown_name_error
from keras_vlad.specs.backbones import BACKBONES
from keras_vlad.zoo.backbones.factory import BuiltBackbone, assemble_backbone, build_builtin_backbone
from keras_vlad.zoo.backbones.keras_applications import (
    APPLICATIONS,
    ApplicationScaling,
    build_application,
    wrap_user_model,
)
from keras_vlad.zoo.backbones.vgg_alexnet import vgg16

__all__ = ["BuiltBackbone", "build_backbone", "is_keras_file"]


def build_backbone(
    backbone: str | keras.Model,
    *,
    weights: StrPath | None = "imagenet",
    include_last_stage: bool = False,
    class_token: bool = False,
) -> BuiltBackbone:
    """Builds a backbone that takes RGB in [0, 255].

    Args:
        backbone: A name in `BACKBONES`, a case-insensitive name in `keras.applications`, or a Keras model
            that scales its own input. Lowercase `"vgg16"` and `"resnet50"` select the built-in backbones,
            and any other spelling selects Keras'.
        weights: `"imagenet"`, `None` for random initialization, or a file. Built-in backbones read the
            safetensors and PyTorch files of their reference implementations. `"resnet50"` initializes
            `"senet50"` from that backbone. A Keras weights file implies Keras' network and input scaling.
        include_last_stage: Whether the built-in ResNets include conv5, as face models do.
        class_token: Whether DINOv2 returns its final output, including the class token, as SALAD needs.
    """
    if isinstance(backbone, keras.Model):
        return wrap_user_model(backbone, weights)
    if not isinstance(backbone, str):
        raise InputError(f"`backbone` must be a name or a Keras model. Received: {backbone=}.")
    if backbone == "vgg16" and is_keras_file(weights):
        return _build_vgg16_from_keras_weights(weights)
    application = next((name for name in APPLICATIONS if name.lower() == backbone.lower()), None)
    if application and (backbone not in BACKBONES or is_keras_file(weights)):
        return build_application(application, weights)
    if backbone.lower() in BACKBONES:
        return build_builtin_backbone(backbone.lower(), weights, include_last_stage, class_token)
    raise make_unknown_name_error("backbone", backbone, [*BACKBONES, *APPLICATIONS])


def is_keras_file(weights: StrPath | None) -> bool:
    """Returns whether `weights` is a path with a Keras file extension."""
    return weights is not None and Path(weights).suffix in (".h5", ".hdf5", ".keras")


def _build_vgg16_from_keras_weights(weights: StrPath | None) -> BuiltBackbone:
    """Builds VGG-16 up to conv5_3, as in the NetVLAD paper, with Keras' weights and input scaling."""
    source = build_application("VGG16", weights)
    backbone = assemble_backbone("vgg16", vgg16, source.origin, ApplicationScaling("VGG16", name="scaling"))
    backbone.model.set_weights(source.model.get_weights())
    return backbone
