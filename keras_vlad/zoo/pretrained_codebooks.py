"""Pretrained codebooks bundled with the package, so that place presets run without `adapt`."""

from pathlib import Path

import numpy as np

from keras_vlad.layers.pooling import Clustering
from keras_vlad.specs.presets import PRESETS

CODEBOOK_DIRECTORY = Path(__file__).with_name("starter_vocabularies")


def save_codebook(layer: Clustering, preset: str) -> None:
    """Saves the vocabulary of `layer` as the pretrained codebook of `preset`, in float16."""
    arrays: dict = {name: array.astype(np.float16) for name, array in layer.get_vocabulary().items()}
    np.savez_compressed(CODEBOOK_DIRECTORY / f"{preset}.npz", **arrays)


def load_codebook(layer: Clustering, preset: str) -> bool:
    """Loads the codebook of `preset` into `layer`. Returns `False` if none matches its class and clusters."""
    path, head = CODEBOOK_DIRECTORY / f"{preset}.npz", PRESETS[preset].head
    if not path.exists() or (type(layer).__name__, layer.clusters) != (head.layer, head.settings["clusters"]):
        return False
    with np.load(path) as file:
        layer.set_vocabulary({name: array.astype(np.float32) for name, array in file.items()})
    return True
