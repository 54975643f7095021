"""Stores the outputs of the backbones' PyTorch reference implementations on a synthetic image.

It needs torchvision, timm and transformers: `python -m tests.zoo.backbones.originals`.
"""

import json
import zlib
from pathlib import Path

import numpy as np

OUTPUTS_PATH = Path(__file__).with_name("originals.npz")
SEEDED_BACKBONES = ("alexnet", "senet50")  # Checked on seeded weights, which need no download.
CHANNEL_SUBSET = np.s_[..., ::8]  # Keeps the file small. Each channel depends on all earlier layers.


def make_image(height=75, width=101):
    """Returns `(1, height, width, 3)` in [0, 255]. The default sides are not multiples of any stride."""
    rows, columns, channels = np.ogrid[:height, :width, 1:4]
    waves = np.sin(rows * channels / 9) * np.cos(columns / (3 * channels))
    noise = np.random.RandomState(0).uniform(-1, 1, waves.shape)
    return np.round(127.5 + 100 * waves + 27 * noise)[None].astype("float32")


def make_seeded_state(shapes):
    """Returns deterministic tensors with these names and shapes, scaled to keep activations nonzero."""
    state = {}
    for name, shape in shapes.items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape).astype("float32")
        if len(shape) > 1:
            state[name] = noise * np.float32(np.sqrt(4 / np.prod(shape[1:])))
        else:
            state[name] = noise / 4 + name.endswith(("weight", "running_var"))
    return state


def main():
    import timm
    import torch
    import torchvision
    import transformers

    torch.set_grad_enabled(False)
    normalize = torchvision.transforms.Normalize(
        timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    )
    image, wide_image = (
        normalize(torch.tensor(x).permute(0, 3, 1, 2) / 255) for x in (make_image(), make_image(28, 560))
    )
    models = {
        "vgg16": timm.create_model("vgg16.tv_in1k", pretrained=True),
        "alexnet": torchvision.models.alexnet(),
        "resnet18": timm.create_model("resnet18.a1_in1k", pretrained=True),
        "resnet50": timm.create_model("resnet50.a1_in1k", pretrained=True),
        "senet50": timm.create_model("seresnet50"),
        "mobilenetv3": timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True),
    }
    outputs = {}
    for name, model in models.items():
        model.eval()
        if name in SEEDED_BACKBONES:
            state = model.state_dict().items()
            shapes = {key: value.shape for key, value in state if value.ndim and "classifier" not in key}
            model.load_state_dict(
                {k: torch.tensor(v) for k, v in make_seeded_state(shapes).items()}, strict=False
            )
            outputs[f"{name}.shapes"] = json.dumps(shapes).encode()
        if name in ("vgg16", "alexnet"):
            maps = {name: model.features[:-2](image)}
        else:
            *_, stride16, stride32 = model.forward_intermediates(image, intermediates_only=True)
            maps = {name: stride16} | ({} if name == "mobilenetv3" else {f"{name}.whole": stride32})
        outputs |= {key: value.permute(0, 2, 3, 1).numpy()[CHANNEL_SUBSET] for key, value in maps.items()}
    for size in ("small", "base"):
        model = transformers.AutoModel.from_pretrained(f"facebook/dinov2-{size}").eval()
        last_block = model.encoder.layer[-1]
        value = next(
            module for name, module in last_block.named_modules() if name.endswith(("value", "v_proj"))
        )
        for key, pixels in {f"dinov2_{size}": image, f"dinov2_{size}.wide": wide_image}.items():
            tokens = model(pixels, output_hidden_states=True).hidden_states[-2]
            outputs[key] = value(last_block.norm1(tokens))[:, 1:].numpy()[CHANNEL_SUBSET]
    np.savez_compressed(OUTPUTS_PATH, **outputs)


if __name__ == "__main__":
    main()
