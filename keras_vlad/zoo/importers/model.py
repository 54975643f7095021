"""The components of a zoo model, as imported from published weights."""

from dataclasses import dataclass

import numpy as np

from keras_vlad.layers import NetVLAD, Whitening
from keras_vlad.layers.pooling import Clustering
from keras_vlad.media.resize import ResizeRule
from keras_vlad.zoo.backbones import BuiltBackbone


@dataclass(frozen=True, kw_only=True)
class PublishedModel:
    """Built layers with a published file's weights and input scaling, and its default resize rule."""

    preset: str  # Name of the matching zoo preset.
    backbone: BuiltBackbone
    pooling: Clustering
    resize: ResizeRule
    whitening: Whitening | None = None


def create_pooling(
    cls: type[NetVLAD], centers: np.ndarray, kernel: np.ndarray, bias: np.ndarray | None
) -> NetVLAD:
    """Returns a built layer with `centers` `(K, D)`, assignment `kernel` `(D, K)` and `bias` `(K,)`."""
    layer = cls(len(centers), use_bias=bias is not None, name="pooling")
    layer.build((None, None, None, len(kernel)))
    layer.centres.assign(centers)
    layer.kernel.assign(kernel)
    if bias is not None:
        layer.bias.assign(bias)
    return layer


def create_whitening(kernel: np.ndarray, bias: np.ndarray) -> Whitening:
    """Returns a built layer with `kernel` `(K * D, dim)`, whose rows are cluster-major."""
    layer = Whitening(len(bias), name="whitening")
    layer.build((None, len(kernel)))
    layer.set_weights([kernel, bias])
    return layer
