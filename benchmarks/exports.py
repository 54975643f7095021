"""keras-vlad's models for the inference benchmarks, exported once and cached in a directory."""

import argparse
from functools import cache
from pathlib import Path
from typing import Any

import keras_vlad
from keras_vlad.core.errors import ExportError
from keras_vlad.core.log import log_info
from keras_vlad.runtime.probes import make_synthetic_images

VARIANTS = {"portable": ("portable", "float32"), "cpu": ("cpu", "float32"), "int8": ("cpu", "int8")}
"""The `target` and `precision` of each export."""


def add_arguments(parser: argparse.ArgumentParser, models: list[str]) -> None:
    parser.add_argument("--models", nargs="+", default=models, help="presets, or trained .keras files")
    parser.add_argument(
        "--folder", dest="cache_directory", type=Path, default=Path("build/inference"), help="export cache"
    )
    parser.add_argument(
        "--photos", dest="calibration_images", type=Path, help="int8 calibration images; required for int8"
    )


@cache
def load_model(name: str) -> Any:
    """Returns the Keras model for a preset name or a `.keras` file."""
    if name.endswith(".keras"):
        return keras_vlad.zoo.load(name)
    # Weights that are not on the Hugging Face Hub stay random, which does not affect latency.
    model = keras_vlad.zoo.build(name, weights=None if "alexnet" in name or "senet" in name else "pretrained")
    if model.preset.pools_sets:
        model.vocabulary = "fitted"
    elif model.vocabulary == "none":
        model.adapt(list(make_synthetic_images(32, 240, 320)))
    return model


def export_model(
    name: str, variant: str, cache_directory: Path, calibration_images: Path | None = None
) -> Path | None:
    """Returns the export in one of `VARIANTS`, or `None` if it fails or int8 has no `calibration_images`."""
    path = cache_directory / Path(name).stem / f"{variant}.onnx"
    if path.exists():
        return path
    failure_marker = path.with_suffix(".refused")
    if failure_marker.exists() or (variant == "int8" and not calibration_images):
        return None
    target, precision = VARIANTS[variant]
    images = calibration_images if variant == "int8" else None
    try:
        keras_vlad.export.to_onnx(load_model(name), path, target=target, precision=precision, photos=images)
    except ExportError as error:
        log_info(f"{name}: {error}")
        failure_marker.touch()
        return None
    return path
