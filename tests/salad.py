"""SALAD in plain NumPy, and small checkpoints with the layout of the published ones."""

import numpy as np
from scipy.special import erf, logsumexp, softmax


def l2_normalize(x, axis=-1):
    return x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), 1e-12)


def salad(token, patches, summary, features, scores):
    """Returns the descriptor of one image. Each perceptron is `[kernel, bias, kernel, bias]`."""

    def perceptron(x, weights):
        return np.maximum(x @ weights[0] + weights[1], 0) @ weights[2] + weights[3]

    table = np.vstack([perceptron(patches, scores).T, np.ones(len(patches))])  # The dustbin comes last.
    clusters, v = len(table) - 1, np.zeros(len(patches))
    masses = np.array([*[1] * clusters, len(patches) - clusters])
    for _ in range(3):
        u = np.log(masses) - logsumexp(table + v, axis=1)
        v = -logsumexp(table + u[:, None], axis=0)
    plan = np.exp(table + u[:, None] + v)[:-1]
    sums = l2_normalize(perceptron(patches, features).T @ plan.T, axis=0)
    return l2_normalize(np.concatenate([l2_normalize(perceptron(token, summary)), sums.ravel()]))


def make_state_dict(backbone, head, projected=None, width=64):
    """Random tensors under the published names, with `backbone` and `head` as their prefixes."""
    layers = {f"{backbone}.patch_embed.proj": (width, 3, 14, 14), f"{backbone}.norm": (width,)}
    shapes = {f"{backbone}.cls_token": (1, 1, width), f"{backbone}.pos_embed": (1, 1370, width)}
    for block in (f"{backbone}.blocks.{i}" for i in range(12)):
        layers |= {f"{block}.norm1": (width,), f"{block}.norm2": (width,)}
        layers |= {f"{block}.attn.qkv": (3 * width, width), f"{block}.attn.proj": (width, width)}
        layers |= {f"{block}.mlp.fc1": (4 * width, width), f"{block}.mlp.fc2": (width, 4 * width)}
        shapes |= {f"{block}.ls1.gamma": (width,), f"{block}.ls2.gamma": (width,)}
    layers |= {f"{head}.token_features.0": (16, width), f"{head}.token_features.2": (8, 16)}
    layers |= {f"{head}.cluster_features.0": (16, width, 1, 1), f"{head}.cluster_features.3": (6, 16, 1, 1)}
    layers |= {f"{head}.score.0": (16, width, 1, 1), f"{head}.score.3": (4, 16, 1, 1)}
    layers |= {"aggregator.linear": (projected, 8 + 6 * 4)} if projected else {}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    tensors = {f"{head}.dust_bin": np.ones((), "float32")}
    for name, shape in shapes.items():
        scale = np.prod(shape[1:]) ** -0.5 if name.endswith("weight") else 0.3 if "gamma" in name else 0.1
        tensors[name] = random.normal(0, 1 if "pos_embed" in name else scale, shape).astype("float32")
    return tensors


def compute_descriptor(tensors, backbone, head, image):
    """Returns the descriptor of one RGB image. PyTorch only resizes the position embeddings."""
    import torch

    def linear(x, name):
        weight = tensors[f"{name}.weight"]
        return x @ weight.reshape(len(weight), -1).T + tensors[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    rows, columns = len(image) // 14, image.shape[1] // 14
    pixels = (image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    patches = pixels.reshape(rows, 14, columns, 14, 3).transpose(0, 2, 4, 1, 3).reshape(rows * columns, -1)
    first, table = np.split(tensors[f"{backbone}.pos_embed"][0], [1])
    if (rows, columns) != (37, 37):
        grid, factors = (
            torch.tensor(table.T.reshape(1, -1, 37, 37)),
            ((rows + 0.1) / 37, (columns + 0.1) / 37),
        )
        table = torch.nn.functional.interpolate(grid, scale_factor=factors, mode="bicubic")[0].flatten(1).T
    x = linear(patches, f"{backbone}.patch_embed.proj") + np.array(table.tolist())
    x = np.vstack([tensors[f"{backbone}.cls_token"][0] + first, x])
    for block in (f"{backbone}.blocks.{i}" for i in range(12)):
        q, k, v = np.split(linear(norm(x, f"{block}.norm1"), f"{block}.attn.qkv"), 3, axis=1)  # One head.
        mixed = softmax(q @ k.T / 8, axis=1) @ v
        x = x + linear(mixed, f"{block}.attn.proj") * tensors[f"{block}.ls1.gamma"]
        hidden = linear(norm(x, f"{block}.norm2"), f"{block}.mlp.fc1")
        hidden = hidden * (1 + erf(hidden / 2**0.5)) / 2
        x = x + linear(hidden, f"{block}.mlp.fc2") * tensors[f"{block}.ls2.gamma"]
    x = norm(x, f"{backbone}.norm")
    perceptrons = [
        [tensors[f"{head}.{name}.{n}.{part}"].squeeze().T for n in (0, last) for part in ("weight", "bias")]
        for name, last in [("token_features", 2), ("cluster_features", 3), ("score", 3)]
    ]
    pooled = salad(x[0], x[1:], *perceptrons)
    return (
        l2_normalize(linear(pooled, "aggregator.linear")) if "aggregator.linear.bias" in tensors else pooled
    )
