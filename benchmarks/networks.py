"""Optimized PyTorch implementations of the presets, with random weights, as baselines.

The backbones are the published architectures, truncated at the same layers as keras-vlad's. NetVLAD is
computed as two matrix products.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from keras_vlad.specs.backbones import BACKBONES

_MOBILENET_BLOCKS = [
    *((16, 16, 3, 1), (64, 24, 3, 2), (72, 24, 3, 1), (72, 40, 5, 2), (120, 40, 5, 1), (120, 40, 5, 1)),
    *((240, 80, 3, 2), (200, 80, 3, 1), (184, 80, 3, 1), (184, 80, 3, 1), (480, 112, 3, 1), (672, 112, 3, 1)),
]
"""Each block's expanded channels, output channels, kernel size and stride."""


class PeerNetwork(nn.Module):
    """Maps uint8 `(batch, height, width, 3)` to descriptors. A face preset pools the batch as one set."""

    def __init__(self, preset: str, size: tuple[int, int]) -> None:
        super().__init__()
        pooling, backbone_name = preset.split("_", 1)
        if pooling == "netvlad":
            self.backbone = _build_backbone(backbone_name, size)
            self.head = NetVLAD(64, BACKBONES[backbone_name].channels)
        elif pooling == "ghostvlad":
            backbone = _build_backbone(backbone_name, size, stage_count=4).eval()
            feature_count = backbone(torch.zeros(1, 3, *size)).numel()
            self.backbone = nn.Sequential(backbone, nn.Flatten(), nn.Linear(feature_count, 128))
            self.head = nn.Sequential(_BatchToSet(), NetVLAD(8, 128), nn.Linear(8 * 128, 128))
        else:
            raise SystemExit(f"Only netvlad and ghostvlad presets have a peer. Received: preset={preset!r}")
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))
        self.backbone_dtype = torch.float32
        self.eval().requires_grad_(False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = (images.float().permute(0, 3, 1, 2) - self.mean) / self.std
        return self.head(self.backbone(x.to(self.backbone_dtype)).float())


class NetVLAD(nn.Module):
    def __init__(self, clusters: int, channels: int) -> None:
        super().__init__()
        self.assign = nn.Linear(channels, clusters)
        self.centroids = nn.Parameter(torch.rand(clusters, channels))

    def forward(self, feature_maps: torch.Tensor) -> torch.Tensor:
        features = functional.normalize(feature_maps.flatten(2).transpose(1, 2), dim=2)
        assignments = self.assign(features).softmax(2).transpose(1, 2)
        residuals = assignments @ features - assignments.sum(2, keepdim=True) * self.centroids
        return functional.normalize(functional.normalize(residuals, dim=2).flatten(1))


def _build_backbone(name: str, size: tuple[int, int], stage_count: int = 3) -> nn.Module:
    if name.startswith("dinov2"):
        return _DINOv2ValueFacet(BACKBONES[name].channels, size)
    builders = {"vgg16": _build_vgg16, "alexnet": _build_alexnet, "mobilenetv3": _build_mobilenetv3}
    layers = builders[name]() if name in builders else _build_resnet(name, stage_count)
    return nn.Sequential(*layers)


def _build_vgg16() -> Iterator[nn.Module]:
    channels = [3, 64, 64, 128, 128, 256, 256, 256, *[512] * 6]
    for index, (in_channels, out_channels) in enumerate(pairwise(channels)):
        if index > 0:
            yield nn.ReLU(True)
        if index in (2, 4, 7, 10):
            yield nn.MaxPool2d(2)
        yield nn.Conv2d(in_channels, out_channels, 3, padding=1)


def _build_alexnet() -> Iterator[nn.Module]:
    yield from (nn.Conv2d(3, 64, 11, 4, 2), nn.ReLU(True), nn.MaxPool2d(3, 2))
    yield from (nn.Conv2d(64, 192, 5, 1, 2), nn.ReLU(True), nn.MaxPool2d(3, 2))
    yield from (nn.Conv2d(192, 384, 3, 1, 1), nn.ReLU(True), nn.Conv2d(384, 256, 3, 1, 1), nn.ReLU(True))
    yield nn.Conv2d(256, 256, 3, 1, 1)


def _build_resnet(name: str, stage_count: int) -> Iterator[nn.Module]:
    yield from (_build_conv(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
    in_channels, has_basic_blocks = 64, name == "resnet18"
    block_counts = (2, 2, 2, 2) if has_basic_blocks else (3, 4, 6, 3)
    for stage, block_count in enumerate(block_counts[:stage_count]):
        width = 64 << stage
        out_channels = width if has_basic_blocks else 4 * width
        for block in range(block_count):
            stride = 2 if stage > 0 and block == 0 else 1
            if has_basic_blocks:
                branch = [
                    _build_conv(in_channels, width, 3, stride),
                    nn.ReLU(True),
                    _build_conv(width, width, 3),
                ]
            else:
                branch = [_build_conv(in_channels, width), nn.ReLU(True)]
                branch += [
                    _build_conv(width, width, 3, stride),
                    nn.ReLU(True),
                    _build_conv(width, out_channels),
                ]
            if name == "senet50":
                branch.append(_SqueezeExcite(out_channels, 16))
            is_identity = in_channels == out_channels
            shortcut = nn.Identity() if is_identity else _build_conv(in_channels, out_channels, 1, stride)
            yield from (_Residual(branch, shortcut), nn.ReLU(True))
            in_channels = out_channels


def _build_mobilenetv3() -> Iterator[nn.Module]:
    yield from (_build_conv(3, 16, 3, 2), nn.Hardswish(True))
    in_channels = 16
    for index, (width, out_channels, kernel_size, stride) in enumerate(_MOBILENET_BLOCKS):
        activation = nn.ReLU(True) if index < 6 else nn.Hardswish(True)
        branch = [_build_conv(in_channels, width), activation] if index else []
        branch += [_build_conv(width, width, kernel_size, stride, groups=width), activation]
        if out_channels in (40, 112):
            branch.append(_SqueezeExcite(width, 4, nn.Hardsigmoid))
        branch.append(_build_conv(width, out_channels))
        yield _Residual(branch, nn.Identity()) if in_channels == out_channels else nn.Sequential(*branch)
        in_channels = out_channels


def _build_conv(
    in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1, groups: int = 1
) -> nn.Module:
    """Returns a convolution with "same" padding. Its batch normalization is taken to be folded in."""
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups)


class _Residual(nn.Module):
    def __init__(self, branch: list[nn.Module], shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x) + self.shortcut(x)


class _SqueezeExcite(nn.Sequential):
    def __init__(self, channels: int, ratio: int, gate: type[nn.Module] = nn.Sigmoid) -> None:
        reduce, expand = _build_conv(channels, channels // ratio), _build_conv(channels // ratio, channels)
        super().__init__(nn.AdaptiveAvgPool2d(1), reduce, nn.ReLU(), expand, gate())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * super().forward(x)


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).reshape(*x.shape[:2], 3, -1, 64).permute(2, 0, 3, 1, 4).unbind()
        attended = functional.scaled_dot_product_attention(query, key, value)
        return self.projection(attended.transpose(1, 2).flatten(2))


class _DINOv2ValueFacet(nn.Module):
    """DINOv2 for one image size, up to the last block's attention values. LayerScale is folded in."""

    def __init__(self, width: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.patch_embedding, self.blocks = nn.Conv2d(3, width, 14, 14), nn.Sequential()
        self.position_embedding = nn.Parameter(torch.rand(1 + (size[0] // 14) * (size[1] // 14), width))
        for _ in range(11):
            mlp = [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]
            for branch in ([_Attention(width)], mlp):
                self.blocks.append(_Residual([nn.LayerNorm(width), *branch], nn.Identity()))
        self.value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        patches = self.patch_embedding(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([torch.zeros_like(patches[:, :1]), patches], 1) + self.position_embedding
        return self.value(self.blocks(tokens)[:, 1:]).transpose(1, 2)


class _BatchToSet(nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return vectors.T[None]
