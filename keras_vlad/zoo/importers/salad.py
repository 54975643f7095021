"""Importer for SALAD, CliqueMining and MegaLoc checkpoints: the full DINOv2 and a SALAD head."""

import re
from functools import partial
from typing import Any

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.layers import SALAD
from keras_vlad.media.resize import ResizeRule
from keras_vlad.zoo.backbones import BuiltBackbone
from keras_vlad.zoo.backbones.dinov2 import DEPTH, HEAD_DIM, dinov2
from keras_vlad.zoo.backbones.factory import assemble_backbone
from keras_vlad.zoo.backbones.weight_conversion import load_weights_by_name
from keras_vlad.zoo.importers.model import PublishedModel
from keras_vlad.zoo.state_dict import StateDict

HEAD_MODULE = "aggregator"
_MLP_MODULES = {
    "scores": ("score.0", "score.3"),
    "features": ("cluster_features.0", "cluster_features.3"),
    "summary": ("token_features.0", "token_features.2"),
}

# Maps the `transformers` names of the backbone to the DINOv2 authors' names in these files.
_BACKBONE_NAMES = {
    r"embeddings\.cls_token": "cls_token",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"encoder\.layer": "blocks",
    r"attention\.attention\.(query|key|value)": "attn.qkv",
    r"attention\.output\.dense": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"layernorm": "norm",
}


def read_salad(state_dict: StateDict, origin: str) -> PublishedModel:
    """Reads a SALAD model, or MegaLoc if the file has its projection. Widths come from the file."""
    backbone = _read_backbone(state_dict, origin)
    is_megaloc = state_dict.has_module(f"{HEAD_MODULE}.agg")
    head = f"{HEAD_MODULE}.agg" if is_megaloc else HEAD_MODULE

    def get_units(module: str) -> int:
        return state_dict.get_tensor(f"{module}.bias").size

    pooling = SALAD(
        get_units(f"{head}.score.3"),
        cluster_dim=get_units(f"{head}.cluster_features.3"),
        token_dim=get_units(f"{head}.token_features.2"),
        hidden_dim=get_units(f"{head}.score.0"),
        class_token=True,
        output_dim=get_units(f"{HEAD_MODULE}.linear") if is_megaloc else None,
        name="pooling",
    )
    pooling.build(backbone.model.output.shape)
    for name, modules in _MLP_MODULES.items():
        mlp, kernel_size = getattr(pooling, name), () if name == "summary" else (1, 1)
        for dense, module in zip((mlp.first, mlp.second), modules, strict=True):
            shape = (*dense.kernel.shape[::-1], *kernel_size)
            kernel, bias = _read_linear(state_dict, f"{head}.{module}", shape)
            dense.set_weights([kernel.T, bias])
    if pooling.output_dim:
        shape = (pooling.output_dim, pooling.pooled_dim)
        pooling.projection.assign(*_read_linear(state_dict, f"{HEAD_MODULE}.linear", shape))
    return PublishedModel(
        preset="megaloc" if is_megaloc else f"salad_{backbone.model.name}",
        backbone=backbone,
        pooling=pooling,
        resize=ResizeRule("fixed", 322, 322),
    )


def _read_backbone(state_dict: StateDict, origin: str) -> BuiltBackbone:
    module = "backbone.model" if state_dict.has_module("backbone.model") else "backbone"
    width = state_dict.get_tensor(f"{module}.cls_token").size
    is_larger = state_dict.has_module(f"{module}.blocks.{DEPTH}") or f"{module}.register_tokens" in state_dict
    if is_larger or width % HEAD_DIM:
        raise InputError(f"{state_dict.path} must hold DINOv2 with {DEPTH} blocks and no registers.")
    # The authors' code adds 0.1 to the patch count of each side when interpolating position embeddings.
    network = partial(dinov2, width=width, class_token=True, position_offset=0.1)
    backbone = assemble_backbone("dinov2_small" if width == 384 else "dinov2_base", network, origin)
    load_weights_by_name(backbone.model, _Dinov2StateDict(state_dict, module))
    return backbone


class _Dinov2StateDict(StateDict):
    """A view of the backbone in `module` under `transformers` names, with the fused QKV tensors split."""

    def __init__(self, state_dict: StateDict, module: str) -> None:
        self.state_dict, self.module = state_dict, module

    def get_tensor(self, name: str, shape: Any = None) -> np.ndarray:
        stored_name = f"{self.module}.{name}"
        for pattern, replacement in _BACKBONE_NAMES.items():
            stored_name = re.sub(pattern, replacement, stored_name)
        if "qkv" not in stored_name:
            return self.state_dict.get_tensor(stored_name, shape)
        qkv = self.state_dict.get_tensor(stored_name, (3 * shape[0], *shape[1:]))
        return np.split(qkv, 3)[["query", "key", "value"].index(name.split(".")[-2])]


def _read_linear(state_dict: StateDict, module: str, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `(outputs, inputs)` matrix and the bias of a linear layer or a 1x1 convolution."""
    matrix = state_dict.get_tensor(f"{module}.weight", shape).reshape(shape[:2])
    return matrix, state_dict.get_tensor(f"{module}.bias", shape[:1])
