"""Small models in the published file formats, with reference forward passes."""

import numpy as np
import scipy.io
import torch
from torch import nn

VGG_WIDTHS = ((6, 6), (8, 8), (10, 10, 10), (12, 12, 12), (12, 12, 16))
MEAN = np.array([123.0, 101.0, 84.0], "float32")


def make_cell_array(items):
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array


def make_matlab_layers(*, bias=False, whitened=True, clusters=5):
    """Returns layers in the authors' order and shapes. The last cluster is nearly empty."""
    rng, layers, channels = np.random.default_rng(0), [], 3

    def add_layer(layer_type, name, *weights):
        layers.append(
            {
                "type": layer_type,
                "name": name,
                "weights": make_cell_array([w.astype("float32") for w in weights]),
            }
        )

    for block, widths in enumerate(VGG_WIDTHS, 1):
        for n, width in enumerate(widths, 1):
            kernel = rng.normal(0, (4.5 * channels) ** -0.5, (3, 3, channels, width))
            add_layer("conv", f"conv{block}_{n}", kernel, rng.normal(0, 1, (1, width)))
            if n == len(widths) and block < 5:
                add_layer("pool", f"pool{block}")
            add_layer("relu", f"relu{block}_{n}")
            channels = width
    layers.pop()
    add_layer("normalize", "preL2")
    assignment, offsets = rng.normal(0, [[[[[2]]]], [[[[0.2]]]]], (2, 1, 1, channels, clusters))
    biases = [np.r_[rng.normal(size=clusters - 1), -20][None]] if bias else []
    add_layer("custom", "vlad:core", assignment, *biases, offsets)
    add_layer("normalize", "vlad:intranorm")
    add_layer("custom", "postL2")
    if whitened:
        add_layer("conv", "WPCA", rng.normal(size=(1, 1, channels * clusters, 7)), rng.normal(0, 0.2, (7, 1)))
        add_layer("custom", "finalL2")
    return layers


def save_matlab(path, layers):
    meta = {"normalization": {"averageImage": np.tile(MEAN, (4, 4, 1))}}
    scipy.io.savemat(path, {"net": {"layers": make_cell_array(layers), "meta": meta}}, do_compression=True)
    return path


def run_matlab_layers(layers, image):
    """Runs the layers one by one in float64, as MatConvNet does."""
    x = image.astype("float64") - MEAN
    for layer in layers:
        layer_type, weights = layer["type"], layer["weights"]
        if layer_type == "conv":
            size = len(weights[0])
            padded = np.pad(x, [(size // 2, size // 2)] * 2 + [(0, 0)])
            windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (0, 1))
            x = np.einsum("hwcij,ijco->hwo", windows, weights[0]) + weights[1].ravel()
        elif layer_type == "relu":
            x = np.maximum(x, 0)
        elif layer_type == "pool":
            rows, columns = len(x) // 2, x.shape[1] // 2
            x = x[: 2 * rows, : 2 * columns].reshape(rows, 2, columns, 2, -1).max((1, 3))
        elif layer_type == "normalize":
            x = x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-12)
        elif layer["name"] == "vlad:core":
            assignments = np.exp(x @ weights[0][0, 0] + (weights[1] if len(weights) == 3 else 0))
            assignments /= assignments.sum(-1, keepdims=True)
            offsets = weights[-1][0, 0].T
            x = np.array(
                [[(assignments[..., [k]] * (x + offset)).sum((0, 1)) for k, offset in enumerate(offsets)]]
            )
        else:
            x = x.reshape(1, 1, -1, order="F")  # MATLAB's order: the cluster index varies fastest.
            x = x / (np.linalg.norm(x) + 1e-12)
    return x.ravel()


def build_torch_model(pool, *, backbone="vgg16", whitened=False):
    """Builds the module that Patch-NetVLAD trains and saves, around `pool`."""
    layers, channels = [], 3
    if backbone == "vgg16":
        for widths in VGG_WIDTHS:
            for width in widths:
                layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()]
                channels = width
            layers.append(nn.MaxPool2d(2))
    else:
        for width, size, stride in ((64, 11, 4), (192, 5, 1), (384, 3, 1), (256, 3, 1), (256, 3, 1)):
            layers += [nn.Conv2d(channels, width, size, stride, min(2, size // 2)), nn.ReLU()]
            layers += [nn.MaxPool2d(3, 2)] if size > 3 else []
            channels = width
        layers.append(nn.MaxPool2d(3, 2))
    model = nn.ModuleDict({"encoder": nn.Sequential(*layers[:-2]), "pool": pool})
    for layer in model.encoder:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    if whitened:
        model["WPCA"] = nn.Sequential(nn.Conv2d(pool.centroids.numel(), 7, 1))
    return model.requires_grad_(False)


def run_torch_model(model, image):
    x = (torch.tensor(image) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    x = model.pool(model.encoder(x.permute(2, 0, 1)[None].contiguous()))
    if "WPCA" in model:
        x = nn.functional.normalize(model.WPCA(x[..., None, None]).flatten(1))
    return x[0].numpy()
