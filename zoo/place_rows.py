"""The rows of the place tables. Each is a function of the data directory and a work directory."""

import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import format_duration, time_interleaved
from keras_vlad import Encoder, data, export, zoo
from keras_vlad.metrics.recall import compute_recall_at_n
from keras_vlad.numerics.whitening import fit_shrinkage_whitening
from keras_vlad.specs.presets import RECOMMENDED_PRESET
from keras_vlad.training.places.dim_reduction import find_positive_pairs

BACKBONES = ("mobilenetv3", "resnet18", "resnet50", "vgg16", "dinov2_small", "dinov2_base")


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}"


def format_recall_at_1(descriptors: np.ndarray, places: data.Places) -> str:
    return format_percent(compute_recall_at_n(descriptors, places.get_ground_truth(), at=(1,))[1])


def load_london(data_directory: Path) -> tuple[data.Places, data.Places]:
    return data.places(data_directory / "london/train"), data.places(data_directory / "london/val")


def measure_training(
    name: str, data_directory: Path, work_directory: Path, save_as: str | None = None, **settings
) -> dict[str, str]:
    """Fits a preset on London. With `save_as`, the model is saved under that name in `work_directory`."""
    train, val = load_london(data_directory)
    checkpoint = work_directory / "-".join([name, *map(str, settings.values()), "checkpoint"])
    start = time.perf_counter()
    model = zoo.build(name)
    model.fit(train, validation_data=val, checkpoint=checkpoint, **settings)
    minutes = (time.perf_counter() - start) / 60
    if save_as:
        model.save(work_directory / f"{save_as}.keras")
    checkpoint.unlink()
    row = {}
    if model.starting_logs:
        row["Untrained R@1"] = format_percent(model.starting_logs["val_recall_at_1"])
    row |= {f"R@{n}": format_percent(model.kept_logs[f"val_recall_at_{n}"]) for n in (1, 5, 10)}
    gardens_point = data.places(data_directory / "gardens_point")
    return row | {
        "Last epoch R@1": format_percent(model.history.history["val_recall_at_1"][-1]),
        "Gardens Point R@1": format_percent(model.evaluate(gardens_point)["recall_at_1"]),
        "Minutes to fit": f"{minutes:.0f}",
    }


def measure_untrained(name: str, data_directory: Path, work_directory: Path) -> dict[str, str]:
    """Measures the `cpu` export of a preset with its pretrained codebook."""
    model, gardens_point = zoo.build(name), data.places(data_directory / "gardens_point")
    report = export.to_onnx(model, work_directory / f"{name}.onnx", target="cpu")
    encoder = Encoder(report.path)
    height, width = model.resize_rule.height, model.resize_rule.width
    batch = np.random.default_rng(0).integers(256, size=(1, height, width, 3), dtype=np.uint8)
    return {
        "Image": f"{height}x{width}",
        "Values": f"{model.info.dim:,}",
        "ONNX file": f"{report.size / 1e6:.0f} MB",
        "Latency": format_duration(time_interleaved({name: lambda: encoder.run(batch)}, rounds=9)[name]),
        "Gardens Point R@1": format_recall_at_1(encoder.embed(gardens_point.photos), gardens_point),
    }


def measure_whitening(name: str, data_directory: Path, work_directory: Path) -> dict[str, str]:
    """Measures recall@1 on London val at each output dimension, from the trained preset's export."""
    model_path = work_directory / f"{name}.keras"
    if not model_path.exists():
        measure_training(name, data_directory, work_directory, save_as=name)
    report = export.to_onnx(zoo.load(model_path), work_directory / "trained.onnx", target="cpu")
    encoder = Encoder(report.path)
    train, val = load_london(data_directory)
    train_descriptors, val_descriptors = encoder.embed(train.photos), encoder.embed(val.photos)
    pairs = find_positive_pairs(train)
    row = {"Full length": format_recall_at_1(val_descriptors, val)}
    for dim in (2048, 1024, 512, 256, 128, 64):
        projection = fit_shrinkage_whitening(train_descriptors, dim, pairs)
        row[f"{dim:,}"] = format_recall_at_1(projection.apply(val_descriptors), val)
    return row


# The keys of these tables are also those of results.json.
NAMES = [f"netvlad_{backbone}" for backbone in BACKBONES]
PRESETS = {name: partial(measure_training, name, save_as=name) for name in NAMES} | {
    f"{RECOMMENDED_PRESET}, long recipe": partial(
        measure_training, RECOMMENDED_PRESET, save_as="long", recipe="long"
    ),
    "netvlad_dinov2_base, pooling only": partial(
        measure_training,
        "netvlad_dinov2_base",
        train_from="pooling",
        keep_starter_from=None,
        temperature=0.05,
    ),
}
LATENCY = {f"{name}, as shipped": partial(measure_untrained, name) for name in NAMES}
COMPARISONS = {
    f"{pooling} from {stage}": partial(measure_training, f"{pooling}_mobilenetv3", train_from=stage)
    for pooling, stage in [("max", "conv5"), ("gem", "conv5"), ("netvlad", "conv5"), ("netvlad", "conv4")]
}
WHITENING = {
    f"{name}, R@1 by length": partial(measure_whitening, name)
    for name in ("netvlad_mobilenetv3", RECOMMENDED_PRESET)
}
