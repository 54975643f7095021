"""The rows of the face table. Each is a function of the data directory and a work directory."""

import time
from functools import partial
from pathlib import Path

import numpy as np

from keras_vlad import data, zoo
from keras_vlad.media.image_loading import load_image
from keras_vlad.workflows.evaluate import evaluate
from zoo.place_rows import format_percent

SHARP_COUNT = 2
"""Each validation template begins with this many sharp faces; the rest are degraded."""

RECIPE = zoo.PRESETS["ghostvlad_resnet18"].get_recipe("default")
HEAD_EPOCHS = RECIPE.count_head_epochs(RECIPE.epochs)


def train_or_load_model(
    name: str, data_directory: Path, work_directory: Path, weights: str = "imagenet", **settings
) -> tuple[zoo.SetModel, dict[str, str]]:
    """Returns a preset trained on `faces/train`, and the training time unless the model was cached."""
    path, start = work_directory / f"{name}.keras", time.perf_counter()
    if path.exists():
        return zoo.load(path), {}
    model, checkpoint = zoo.build(name, weights=weights), path.with_suffix(".checkpoint")
    model.fit(data.identities(data_directory / "faces/train"), checkpoint=checkpoint, **settings)
    model.save(path)
    checkpoint.unlink()
    return model, {"Minutes to fit": f"{(time.perf_counter() - start) / 60:.0f}"}


def evaluate_model(model: zoo.SetModel, data_directory: Path) -> dict[str, str]:
    """Returns the true accept rates, and the contributions of corrupted faces relative to sharp ones."""
    templates = data.templates(data_directory / "faces/val_templates")
    metrics = evaluate(model, templates).metrics
    row = {f"TAR at FAR {rate}": format_percent(metrics[f"tar_at_far_{rate}"]) for rate in ("1e-2", "1e-3")}
    if not model.vocabulary:
        return row
    sample_sets = templates.sets[:200]
    sharp = np.stack([load_image(face) for faces in sample_sets for face in faces[:SHARP_COUNT]])
    degraded = [face for faces in sample_sets for face in faces[SHARP_COUNT:]]
    noisy = (sharp + np.random.default_rng(0).normal(0, 80, sharp.shape)).clip(0, 255).astype(np.uint8)
    occluded = sharp.copy()
    occluded[:, 30:100, 20:92] = 128
    sharp_contribution = model.contributions(sharp).mean()
    for column, faces in {"Degraded": degraded, "Noisy": noisy, "Covered": occluded}.items():
        row[column] = f"{model.contributions(faces).mean() / sharp_contribution:.2f}"
    return row


def measure_preset(name: str, data_directory: Path, work_directory: Path, **settings) -> dict[str, str]:
    model, training_time = train_or_load_model(name, data_directory, work_directory, **settings)
    return evaluate_model(model, data_directory) | training_time


def measure_head(
    pooling: str, data_directory: Path, work_directory: Path, ghosts: int | None = None, **settings
) -> dict[str, str]:
    """Measures another pooling layer on the backbone of the trained `ghostvlad_resnet18`."""
    source, _ = train_or_load_model("ghostvlad_resnet18", data_directory, work_directory)
    model = zoo.build(f"{pooling}_resnet18", ghosts=ghosts)
    model.trunk.set_weights(source.trunk.get_weights())
    model.trunk.trainable = False
    if model.vocabulary:
        model.fit(data.identities(data_directory / "faces/train"), epochs=HEAD_EPOCHS, **settings)
    return evaluate_model(model, data_directory)


# The keys are also those of results.json.
ROWS = {
    "Mean, same trunk": partial(measure_head, "mean"),
    "Mean, trunk trained on degraded faces": partial(
        measure_preset, "mean_resnet18", epochs=RECIPE.epochs - HEAD_EPOCHS, trunk_degraded=RECIPE.degraded
    ),
    "NetVLAD, same trunk": partial(measure_head, "ghostvlad", ghosts=0),
    "GhostVLAD with the logistic loss, same trunk": partial(measure_head, "ghostvlad", loss="logistic"),
    "ghostvlad_resnet18": partial(measure_preset, "ghostvlad_resnet18"),
    "ghostvlad_resnet50, 8 epochs": partial(measure_preset, "ghostvlad_resnet50", epochs=8),
    "ghostvlad_senet50 from ResNet-50's weights, 8 epochs": partial(
        measure_preset, "ghostvlad_senet50", weights="resnet50", epochs=8
    ),
}
