"""Training against Patch-NetVLAD's PyTorch layer: `python -m benchmarks.training PLACES`.

Times the layer's forward and backward pass, and the second epoch of the paper's recipe on VGG-16 for the
first queries of PLACES. Both sides compute in float32, in separate processes whose peak memory is measured.
With `--cuda`, only the epochs run, both in bfloat16; Keras needs a backend with GPU support.
"""

import argparse
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.timing import (
    describe_machine,
    format_duration,
    print_table,
    run_in_subprocess,
    time_interleaved,
)
from keras_vlad import data
from keras_vlad.media.image_loading import load_image
from keras_vlad.media.resize import ResizeRule
from keras_vlad.specs.presets import PAPER_RECIPE

VGG16_LAYOUT = (64, 64, "pool", 128, 128, "pool", 256, 256, 256, "pool", 512, 512, 512, "pool", 512, 512, 512)
CONV5_START = 24  # The index of the first trained layer in torchvision's VGG-16.


def time_layers() -> tuple[float, float]:
    """Returns the seconds per forward and backward pass of keras-vlad's layer and of the peer's."""
    import keras
    import tensorflow as tf
    import torch
    from patchnetvlad.models.netvlad import NetVLAD as PeerLayer

    from keras_vlad.layers import NetVLAD

    rng = np.random.default_rng(0)
    feature_maps = rng.standard_normal((4, 30, 40, 512), np.float32)
    upstream_gradient = rng.random((4, 32768), np.float32)
    layer, peer_layer = NetVLAD(64, use_bias=False), PeerLayer(64, 512)
    layer.build(feature_maps.shape)

    @tf.function
    def compute_gradients(x):
        loss = keras.ops.sum(layer(x) * upstream_gradient)
        return tf.gradients(loss, [x, *(weight.value for weight in layer.weights)])

    def compute_peer_gradients(x):
        loss = (peer_layer(x) * torch.from_numpy(upstream_gradient)).sum()
        return torch.autograd.grad(loss, [x, *peer_layer.parameters()])

    tensor = tf.constant(feature_maps)
    channels_last = torch.from_numpy(feature_maps).permute(0, 3, 1, 2).requires_grad_()
    channels_first = channels_last.detach().contiguous().requires_grad_()
    contenders = {
        "keras-vlad": lambda: compute_gradients(tensor),
        "channels_first": lambda: compute_peer_gradients(channels_first),
        "channels_last": lambda: compute_peer_gradients(channels_last),
    }
    timings = time_interleaved(contenders, rounds=7, warmups=2)
    return timings["keras-vlad"], min(timings["channels_first"], timings["channels_last"])


def load_subset(path: str, query_count: int) -> data.Places:
    """Returns the first `query_count` queries that have a positive, and the database images within 50 m."""
    from scipy.spatial import KDTree

    places = data.places(path)
    database_positions = places.positions[places.database]
    meters, _ = KDTree(database_positions).query(places.positions[places.queries])
    has_positive = (meters > PAPER_RECIPE.min_radius) & (meters <= PAPER_RECIPE.positive_radius)
    queries = places.queries[has_positive][:query_count]
    meters_to_query, _ = KDTree(places.positions[queries]).query(database_positions)
    database = places.database[meters_to_query <= 50]
    return places.drop_indices(np.setdiff1d(np.arange(len(places)), np.r_[queries, database]))


def time_epoch(places: data.Places, size: tuple[int, int], device: str) -> tuple[float, int]:
    """Returns the seconds of keras-vlad's second epoch, and the number of images in its tuples."""
    import keras

    from keras_vlad import zoo
    from keras_vlad.training.places.stage import PlaceStage

    if device == "cuda":
        keras.config.set_dtype_policy("mixed_bfloat16")
    epoch_starts: list[float] = []
    batch_sizes: list[int] = []
    original_load = PlaceStage.load_inputs

    def load_and_count(stage, items):
        batch_sizes.append(len(items))
        return original_load(stage, items)

    def start_epoch(epoch, logs):
        epoch_starts.append(time.perf_counter())
        batch_sizes.clear()

    PlaceStage.load_inputs = load_and_count
    callback = keras.callbacks.LambdaCallback(on_epoch_begin=start_epoch)
    zoo.build("netvlad_vgg16", image_size=size).fit(places, recipe="paper", epochs=2, callbacks=[callback])
    return time.perf_counter() - epoch_starts[1], sum(batch_sizes)


def build_peer_backbone(device: str):
    """Returns pretrained VGG-16 in PyTorch, without its last ReLU and frozen below conv5."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    layers: list[torch.nn.Module] = []
    in_channels = 3
    for channels in VGG16_LAYOUT:
        if isinstance(channels, int):
            layers += [torch.nn.Conv2d(in_channels, channels, 3, padding=1), torch.nn.ReLU(inplace=True)]
            in_channels = channels
        else:
            layers.append(torch.nn.MaxPool2d(2))
    backbone = torch.nn.Sequential(*layers[:-1])
    weights = load_file(hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors"))
    backbone.load_state_dict({name: weights.pop(f"features.{name}") for name in backbone.state_dict()})
    backbone.to(device, memory_format=torch.channels_last)
    backbone[:CONV5_START].requires_grad_(False)
    return backbone


def mine_peer_tuples(places: data.Places, descriptors: np.ndarray) -> list[list[int]]:
    """Returns `[query, positive, *negatives]` for each query that has a negative within the margin."""
    tuples = []
    for query in np.random.default_rng(0).permutation(places.queries):
        meters = np.linalg.norm(places.positions[places.database] - places.positions[query], axis=1)
        squared_distances = 2 - 2 * (descriptors @ descriptors[query])[places.database]
        order = np.argsort(squared_distances)
        is_positive = (meters > PAPER_RECIPE.min_radius) & (meters <= PAPER_RECIPE.positive_radius)
        positive = order[is_positive[order]][0]
        violates_margin = squared_distances[order] < squared_distances[positive] + PAPER_RECIPE.margin
        negatives = order[(meters[order] > PAPER_RECIPE.negative_radius) & violates_margin]
        if len(negatives):
            tuples.append([query, *places.database[[positive, *negatives[: PAPER_RECIPE.negatives]]]])
    return tuples


def time_peer_epoch(places: data.Places, size: tuple[int, int], device: str) -> tuple[float, int]:
    """Times the reference training loop with predecoded images, channels last, and no frozen gradients.

    It caches nothing between epochs, so its first epoch is as fast as its second.
    """
    import faiss
    import torch
    from patchnetvlad.models.netvlad import NetVLAD as PeerLayer

    backbone, resize_rule = build_peer_backbone(device), ResizeRule("fixed", *size)
    pixels = torch.from_numpy(np.stack([load_image(image, resize_rule) for image in places.photos]))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=device) * 255

    def extract_features(image_ids):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            images = (pixels[image_ids].to(device) - mean) / std
            return backbone(images.permute(0, 3, 1, 2)).float().contiguous()

    pooling, kmeans = PeerLayer(64, 512), faiss.Kmeans(512, 64, min_points_per_centroid=1)
    with torch.no_grad():
        sample = extract_features(np.linspace(0, len(places) - 1, 24, dtype=int))
        sample = torch.nn.functional.normalize(sample.permute(0, 2, 3, 1).reshape(-1, 512)).cpu().numpy()
    kmeans.train(sample)
    pooling.init_params(kmeans.centroids, sample)
    pooling.to(device)
    parameters = [*backbone[CONV5_START:].parameters(), *pooling.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=1e-3, momentum=0.9, weight_decay=1e-3)

    start, image_count = time.perf_counter(), 0
    with torch.no_grad():
        batches = torch.arange(len(places)).split(4)
        cache = torch.cat([pooling(extract_features(image_ids)) for image_ids in batches]).cpu().numpy()
    tuples = mine_peer_tuples(places, cache)
    for offset in range(0, len(tuples), PAPER_RECIPE.batch_size):
        batch, tuple_losses = tuples[offset : offset + PAPER_RECIPE.batch_size], []
        batch_descriptors = pooling(extract_features(np.concatenate(batch)))
        for descriptors in batch_descriptors.split([len(image_ids) for image_ids in batch]):
            squared_distances = (descriptors[1:] - descriptors[0]).square().sum(dim=1)
            tuple_losses.append((squared_distances[0] + PAPER_RECIPE.margin - squared_distances[1:]).relu())
            image_count += len(descriptors)
        losses = torch.cat(tuple_losses)
        optimizer.zero_grad()
        (losses.sum() / (losses > 0).sum().clamp(min=1)).backward()
        optimizer.step()
    losses.sum().item()  # Synchronizes with the GPU.
    return time.perf_counter() - start, image_count


def format_timing_row(label: str, seconds: float, peer_seconds: float) -> list[str]:
    return [label, format_duration(seconds), format_duration(peer_seconds), f"{peer_seconds / seconds:.1f}x"]


def measure_training(path: str, query_count: int, size: tuple[int, int], device: str) -> Iterator[list[str]]:
    if device == "cpu":
        layer_seconds, _ = run_in_subprocess(time_layers)
        yield format_timing_row("Layer with gradients, 4x30x40x512", *layer_seconds)
    places = load_subset(path, query_count)
    (seconds, image_count), peak_gb = run_in_subprocess(time_epoch, places, size, device)
    (peer_seconds, peer_image_count), peer_peak_gb = run_in_subprocess(time_peer_epoch, places, size, device)
    label = f"Second epoch, {len(places.queries)} queries, {len(places.database)} database images"
    yield format_timing_row(label, seconds, peer_seconds)
    label = f"The same per image in a tuple ({image_count} and {peer_image_count} images)"
    yield format_timing_row(label, seconds / image_count, peer_seconds / peer_image_count)
    memory_ratio = peer_peak_gb / peak_gb
    yield ["Peak memory of that run", f"{peak_gb:.1f} GB", f"{peer_peak_gb:.1f} GB", f"{memory_ratio:.1f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("places")
    parser.add_argument("--queries", type=int, default=100)
    parser.add_argument("--size", type=int, nargs=2, default=(240, 320))
    parser.add_argument("--cuda", dest="device", action="store_const", const="cuda", default="cpu")
    args = parser.parse_args()
    print(describe_machine(), end="\n\n")
    rows = measure_training(args.places, args.queries, tuple(args.size), args.device)
    print_table(["Operation", "keras-vlad", "Peer", "Ratio"], rows)


if __name__ == "__main__":
    main()
