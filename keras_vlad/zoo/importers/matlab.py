"""The NetVLAD authors' MatConvNet models, in the `*_struct.mat` form that hloc distributes."""

from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import scipy.io

from keras_vlad.core.downloads import CorruptFileError
from keras_vlad.core.errors import InputError
from keras_vlad.layers import NetVLAD, Whitening
from keras_vlad.media.resize import ResizeRule
from keras_vlad.zoo.backbones.factory import assemble_backbone
from keras_vlad.zoo.backbones.vgg_alexnet import get_conv_layers, vgg16
from keras_vlad.zoo.importers.model import PublishedModel, create_pooling, create_whitening

CONV_NAMES = [f"conv{block}_{n}" for block in range(1, 6) for n in range(1, 3 if block < 3 else 4)]
FORMAT_HINT = "Use hloc's struct form, such as Pitts30K_struct.mat, or weights='pitts30k'."


def read_matlab(path: Path, origin: str) -> PublishedModel:
    """Reads a VGG-16 NetVLAD. Layers are matched by name, and their sizes come from the file."""
    try:
        variables = scipy.io.loadmat(path, struct_as_record=False, squeeze_me=True, variable_names=["net"])
    except NotImplementedError as error:
        raise InputError(f"{path} is in MATLAB's v7.3 format, which is unsupported. {FORMAT_HINT}") from error
    except Exception as error:  # The exception type depends on where the file is corrupt.
        raise CorruptFileError(f"{path} is truncated, or not a MATLAB file. Download it again.") from error
    layers = np.ravel(getattr(variables.get("net"), "layers", []))
    weights = {str(getattr(layer, "name", "")): getattr(layer, "weights", None) for layer in layers}
    if "conv5_3" in weights and weights.get("vlad:core") is None:
        raise InputError(f"{path} has no VLAD weights, or only MATLAB can read them. {FORMAT_HINT}")
    try:
        return _convert_weights(weights, variables["net"].meta.normalization.averageImage, origin)
    except (KeyError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a VGG-16 NetVLAD ({error!r}). {FORMAT_HINT}") from error


def _convert_weights(weights: dict[str, Any], mean_image: np.ndarray, origin: str) -> PublishedModel:
    # The input is RGB in [0, 255] minus the file's mean color.
    mean = np.reshape(mean_image, (-1, 3))[0].astype(float)
    scaling = keras.layers.Rescaling(1.0, (-mean).tolist(), name="scaling")
    widths = [weights[name][1].size for name in CONV_NAMES]
    backbone = assemble_backbone("vgg16", partial(vgg16, widths=widths), origin, scaling)
    for layer, name in zip(get_conv_layers(backbone.model), CONV_NAMES, strict=True):
        layer.set_weights(list(weights[name]))
    # Only the paper's second variant has a bias. The centers are stored negated.
    kernel, *bias, offsets = weights["vlad:core"]
    return PublishedModel(
        preset="netvlad_vgg16",
        backbone=backbone,
        pooling=create_pooling(NetVLAD, -offsets.T, kernel, bias[0] if bias else None),
        whitening=_convert_whitening(*weights["WPCA"], *kernel.shape) if "WPCA" in weights else None,
        resize=ResizeRule("limit", 1024, 1024),
    )


def _convert_whitening(kernel: np.ndarray, bias: np.ndarray, channels: int, clusters: int) -> Whitening:
    """Reorders the kernel's rows from channel-major to cluster-major."""
    kernel = kernel.reshape(channels, clusters, len(bias)).swapaxes(0, 1)
    return create_whitening(kernel.reshape(-1, len(bias)), bias)
