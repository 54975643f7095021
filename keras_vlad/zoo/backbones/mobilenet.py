"""MobileNetV3-Large as in timm, whose padding differs from Keras', up to its last block of stride 16."""

from typing import NamedTuple

from keras import KerasTensor, layers

from keras_vlad.zoo.backbones.blocks import apply_conv, apply_norm, apply_squeeze_excite


class BlockConfig(NamedTuple):
    """An inverted residual block. `se_filters` is 0 if it has no squeeze-and-excitation."""

    name: str
    hidden_filters: int
    size: int
    stride: int
    se_filters: int
    filters: int
    activation: str


BLOCKS = (
    BlockConfig("blocks.1.0", 64, 3, 2, 0, 24, "relu"),
    BlockConfig("blocks.1.1", 72, 3, 1, 0, 24, "relu"),
    BlockConfig("blocks.2.0", 72, 5, 2, 24, 40, "relu"),
    BlockConfig("blocks.2.1", 120, 5, 1, 32, 40, "relu"),
    BlockConfig("blocks.2.2", 120, 5, 1, 32, 40, "relu"),
    BlockConfig("blocks.3.0", 240, 3, 2, 0, 80, "hard_silu"),
    BlockConfig("blocks.3.1", 200, 3, 1, 0, 80, "hard_silu"),
    BlockConfig("blocks.3.2", 184, 3, 1, 0, 80, "hard_silu"),
    BlockConfig("blocks.3.3", 184, 3, 1, 0, 80, "hard_silu"),
    BlockConfig("blocks.4.0", 480, 3, 1, 120, 112, "hard_silu"),
    BlockConfig("blocks.4.1", 672, 3, 1, 168, 112, "hard_silu"),
)


def mobilenetv3(x: KerasTensor) -> KerasTensor:
    """Returns a feature map with 112 channels at stride 16."""
    x = apply_norm(apply_conv(x, "conv_stem", 16, 3, 2), "bn1", "hard_silu")
    branch = apply_norm(apply_conv(x, "blocks.0.0.conv_dw", None, 3), "blocks.0.0.bn1", "relu")
    branch = apply_norm(apply_conv(branch, "blocks.0.0.conv_pw", 16), "blocks.0.0.bn2")
    x = layers.Add(name="blocks.0.0.add")([branch, x])
    for name, hidden_filters, size, stride, se_filters, filters, activation in BLOCKS:
        branch = apply_norm(apply_conv(x, f"{name}.conv_pw", hidden_filters), f"{name}.bn1", activation)
        branch = apply_conv(branch, f"{name}.conv_dw", None, size, stride)
        branch = apply_norm(branch, f"{name}.bn2", activation)
        if se_filters:
            se_names = f"{name}.se.conv_reduce", f"{name}.se.conv_expand"
            branch = apply_squeeze_excite(branch, se_names, se_filters, "hard_sigmoid")
        branch = apply_norm(apply_conv(branch, f"{name}.conv_pwl", filters), f"{name}.bn3")
        x = layers.Add(name=f"{name}.add")([branch, x]) if x.shape[-1] == filters else branch
    return x
