"""Importer for the checkpoints of pytorch-NetVlad and Patch-NetVLAD."""

from functools import partial

import keras

from keras_vlad.core.errors import InputError
from keras_vlad.layers import NetVLAD, Whitening
from keras_vlad.layers.pooling import Tensor, l2_normalize_clamped
from keras_vlad.media.resize import ResizeRule
from keras_vlad.zoo.backbones import BuiltBackbone
from keras_vlad.zoo.backbones.factory import assemble_backbone
from keras_vlad.zoo.backbones.vgg_alexnet import CONV_INDICES, alexnet, load_conv_weights, vgg16
from keras_vlad.zoo.importers.model import PublishedModel, create_pooling, create_whitening
from keras_vlad.zoo.state_dict import StateDict

HEAD_MODULE = "pool"


@keras.saving.register_keras_serializable("keras_vlad")
class TorchNetVLAD(NetVLAD):
    """NetVLAD with PyTorch's normalization, which divides by `max(norm, epsilon)`.

    A nearly empty cluster thus becomes a unit vector, where the paper's code leaves it near zero. Weights
    and whitenings fitted in PyTorch depend on this.
    """

    def _normalize(self, sums: Tensor) -> Tensor:
        return l2_normalize_clamped(sums, self.epsilon)


def read_pytorch(state_dict: StateDict, origin: str) -> PublishedModel:
    """Reads a VGG-16 or AlexNet NetVLAD. Sizes come from the file."""
    centers = state_dict.get_tensor("pool.centroids")
    backbone = _read_backbone(state_dict, origin)
    channels = backbone.model.output.shape[-1]
    if centers.shape[1:] != (channels,):
        raise InputError(f"{state_dict.path} has {channels} channels, but centers of shape {centers.shape}.")
    kernel = state_dict.get_tensor("pool.conv.weight", (*centers.shape, 1, 1))[..., 0, 0].T
    has_bias = "pool.conv.bias" in state_dict
    bias = state_dict.get_tensor("pool.conv.bias", centers.shape[:1]) if has_bias else None
    return PublishedModel(
        preset=f"netvlad_{backbone.model.name}",
        backbone=backbone,
        pooling=create_pooling(TorchNetVLAD, centers, kernel, bias),
        whitening=_read_whitening(state_dict, centers.size) if "WPCA.0.weight" in state_dict else None,
        resize=ResizeRule("area", 480, 640, backbone.stride),
    )


def _read_backbone(state_dict: StateDict, origin: str) -> BuiltBackbone:
    if "encoder.3.weight" in state_dict:  # A convolution in AlexNet, a ReLU in VGG-16.
        backbone = assemble_backbone("alexnet", alexnet, origin)
    else:
        widths = [state_dict.get_tensor(f"encoder.{index}.bias").size for index in CONV_INDICES["vgg16"]]
        backbone = assemble_backbone("vgg16", partial(vgg16, widths=widths), origin)
    load_conv_weights(backbone.model, state_dict)
    return backbone


def _read_whitening(state_dict: StateDict, input_dim: int) -> Whitening:
    bias = state_dict.get_tensor("WPCA.0.bias")
    kernel = state_dict.get_tensor("WPCA.0.weight", (len(bias), input_dim, 1, 1))[..., 0, 0].T
    return create_whitening(kernel, bias)
