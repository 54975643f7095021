"""The demo: recognizes two places from new viewpoints, and rejects an unknown one."""

import shutil
from pathlib import Path

import numpy as np

import keras_vlad
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info
from keras_vlad.core.output_guard import FIGURE, write_output
from keras_vlad.index.index import Index
from keras_vlad.index.verification.feature_matching import find_patch_correspondences
from keras_vlad.model_loader import get_model_format, open_model
from keras_vlad.workflows.plots.matches import plot_matches

IMAGE_DIRECTORY = Path(__file__).with_name("demo_photos")
MARKER_FILE_NAME = ".keras-vlad-demo"


def run_demo(directory: Path, model_name: str) -> str:
    """Writes images, an export, an index and `matches.png` to `directory`, and returns a summary."""
    if any(directory.glob("*")) and not (directory / MARKER_FILE_NAME).exists():
        raise InputError(f"{directory} contains files that the demo did not write. Choose another --out.")
    model, lines = open_model(model_name), []
    log_info(f"Model: {model.info}")
    if not model.info.local:
        raise InputError(f"--model must be a place model with local features. Received: {model_name}.")
    shutil.copytree(IMAGE_DIRECTORY, directory, copy_function=shutil.copyfile, dirs_exist_ok=True)
    (directory / MARKER_FILE_NAME).touch()
    if get_model_format(model_name) == "keras":
        onnx_path = directory / "demo.onnx"
        report = keras_vlad.export.to_onnx(model, onnx_path, target="cpu", photos=IMAGE_DIRECTORY / "map")
        model, lines = open_model(report.path), [f"{report}\n"]

    shutil.rmtree(directory / "index", ignore_errors=True)  # A previous run may have used another model.
    index, plot_rows = Index.build(model, directory / "map", directory / "index"), []
    for query in index.describe(directory / "queries"):
        result = index.search(query, top=1)
        (match,) = result.matches or result.rejected
        verdict = "Match" if result.matches else "No match. The nearest"
        title = f"{verdict}: {Path(str(match.path)).name}, confidence {match.confidence:.2f}"
        (match_features,) = index.store.local_features.take(np.array([match.row]))
        correspondences = np.hstack(find_patch_correspondences(query.local, match_features))
        plot_rows.append((query.item.photo, match.photo, correspondences, title))
        lines.append(f"{Path(str(result.query)).name:16}{title}")
    with write_output(directory / "matches.png", FIGURE) as temporary_path:
        plot_matches(plot_rows, temporary_path)
    lines += [
        f"\nEach query beside its best match, with the matching patches: {directory / 'matches.png'}",
        f"For your images: keras-vlad index {model_name} IMAGES --out map, then keras-vlad search map IMAGE",
    ]
    return "\n".join(lines)
