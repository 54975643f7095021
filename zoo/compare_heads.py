"""SALAD against NetVLAD on frozen DINOv2-small: `python -m zoo.compare_heads DATA FEATURES [SEED...]`.

Each head trains with `fit` and its preset's default recipe. The backbone's outputs are cached in the
directory FEATURES (2.8 GB), so that it runs once for all seeds.
"""

import argparse
import hashlib
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from keras_vlad import data, zoo
from keras_vlad.media.batches import load_batches
from keras_vlad.metrics.recall import compute_recall_logs
from keras_vlad.training.backends import create_backend
from keras_vlad.training.frozen_backbone import FrozenBackbone

PRESETS = ("netvlad_dinov2_small", "salad_dinov2_small")


def create_cached_backbone(model, cache_directory):
    """Returns a function from images to the backbone features of `model`, cached in `cache_directory`."""
    get_backbone = cache(lambda: FrozenBackbone([model.trunk], create_backend(model), 1000).run)
    cache_directory.mkdir(parents=True, exist_ok=True)

    def load_features(image):
        path = cache_directory / f"{hashlib.sha256(image.tobytes()).hexdigest()}.npy"
        if not path.exists():
            np.save(path, get_backbone()(image[None])[0].astype(np.float16))
        return np.load(path).astype(np.float32)

    return lambda images: np.stack([load_features(image) for image in images])


def compute_recall_at_1(model, backbone, places):
    descriptors = np.empty((len(places.photos), model.pooled_dim), np.float32)
    for indices, images in load_batches(places.photos, model.resize_rule, batch_size=32):
        descriptors[indices] = model.pooling(backbone(images))
    return compute_recall_logs(descriptors, places.get_ground_truth())["recall_at_1"]


def measure_head(preset, data_directory, cache_directory, seed):
    """Returns recall@1 on London val at the start and per epoch, and on Gardens Point before and after."""
    train, val = data.places(data_directory / "london/train"), data.places(data_directory / "london/val")
    gardens_point = data.places(data_directory / "gardens_point")
    model = zoo.build(preset)
    salad_settings = {"keep_starter_from": None, "temperature": 0.05}
    backbone = create_cached_backbone(model, cache_directory / preset)
    initial_recall = compute_recall_at_1(model, backbone, gardens_point)
    frozen_backbone = SimpleNamespace(run=backbone, run_reduced_precision=backbone)
    with patch("keras_vlad.training.places.stage.FrozenBackbone", return_value=frozen_backbone):
        history = model.fit(
            train, validation_data=val, train_from="pooling", seed=seed, cache_gb=1, **salad_settings
        )
    return {
        "London": [model.starting_logs["val_recall_at_1"], *history.history["val_recall_at_1"]],
        "Gardens Point": [initial_recall, compute_recall_at_1(model, backbone, gardens_point)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("features", type=Path)
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    for seed in args.seeds:
        for preset in PRESETS:
            results = measure_head(preset, args.data, args.features, seed)
            percentages = {name: np.round(100 * np.array(recalls), 1) for name, recalls in results.items()}
            print(preset, seed, percentages)


if __name__ == "__main__":
    main()
