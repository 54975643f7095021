"""Specifications of the built-in backbones. `keras_vlad.zoo.backbones` builds them."""

from dataclasses import dataclass

from keras_vlad.core.downloads import HubFile, WebFile


@dataclass(frozen=True, kw_only=True)
class BackboneSpec:
    """The properties of a backbone that are available without building it.

    Args:
        channels: Dimension of each local feature.
        stride: Pixels between adjacent local features.
        min_size: Minimum image side, in pixels.
        image_size: Default `(height, width)`.
        weights: Location of the pretrained weights.
        license: License of those weights.
        stages: Name of each stage's first layer, in order. Its single input is the only tensor that
            crosses from the earlier stages.
    """

    channels: int
    stride: int = 16
    min_size: int = 16
    image_size: tuple[int, int] = (240, 320)
    weights: HubFile | WebFile
    license: str = "Apache-2.0"
    stages: dict[str, str]


_RESNET18_STAGES = {"conv1": "conv1.pad", "conv2": "layer1.0.conv1"}
_RESNET18_STAGES |= {f"conv{n + 1}": f"layer{n}.0.conv1.pad" for n in (2, 3)}
_RESNET50_STAGES = {"conv1": "conv1.pad"} | {f"conv{n + 1}": f"layer{n}.0.conv1" for n in (1, 2, 3)}
_DINOV2_STAGES = {"embedding": "embeddings"} | {f"block{n + 1}": f"encoder.layer.{n}" for n in range(12)}

BACKBONES = {
    "vgg16": BackboneSpec(
        channels=512,
        weights=HubFile(
            "timm/vgg16.tv_in1k",
            revision="b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
            sha256="57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
        ),
        license="BSD-3-Clause",
        stages={f"conv{n}": f"block{n}_conv1" for n in range(1, 6)},
    ),
    "alexnet": BackboneSpec(
        channels=256,
        min_size=31,
        weights=WebFile("https://download.pytorch.org/models/alexnet-owt-7be5be79.pth", sha256="7be5be79"),
        license="BSD-3-Clause",
        stages={"conv1": "conv1.pad"} | {f"conv{n}": f"conv{n}" for n in range(2, 6)},
    ),
    "resnet18": BackboneSpec(
        channels=256,
        weights=HubFile(
            "timm/resnet18.a1_in1k",
            revision="491b427b45c94c7fb0e78b5474cc919aff584bbf",
            sha256="80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
        ),
        stages=_RESNET18_STAGES,
    ),
    "resnet50": BackboneSpec(
        channels=1024,
        weights=HubFile(
            "timm/resnet50.a1_in1k",
            revision="767268603ca0cb0bfe326fa87277f19c419566ef",
            sha256="773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
        ),
        stages=_RESNET50_STAGES,
    ),
    "senet50": BackboneSpec(
        channels=1024, weights=HubFile("timm/seresnet50.a1_in1k"), stages=_RESNET50_STAGES
    ),
    "mobilenetv3": BackboneSpec(
        channels=112,
        weights=HubFile(
            "timm/mobilenetv3_large_100.ra_in1k",
            revision="96f46a1c52932f27492dff66c72378eb99b443a7",
            sha256="f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85",
        ),
        stages={"conv1": "conv_stem.pad"} | {f"conv{n + 1}": f"blocks.{n}.0.conv_pw" for n in range(1, 5)},
    ),
    "dinov2_small": BackboneSpec(
        channels=384,
        stride=14,
        min_size=14,
        image_size=(224, 308),
        weights=HubFile(
            "facebook/dinov2-small",
            revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
            sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        ),
        stages=_DINOV2_STAGES,
    ),
    "dinov2_base": BackboneSpec(
        channels=768,
        stride=14,
        min_size=14,
        image_size=(224, 308),
        weights=HubFile(
            "facebook/dinov2-base",
            revision="f9e44c814b77203eaa57a6bdbbd535f21ede1415",
            sha256="d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
        ),
        stages=_DINOV2_STAGES,
    ),
}
