"""Synthetic places that a tiny model can learn, and a NumPy reference for recall."""

import numpy as np
from PIL import Image

from keras_vlad import data
from tests import tiny

TILES = 8, 12


def write_places(directory, place_count, seed):
    """Each place mixes three fine textures. Random flat patches occlude half of each image."""
    rng = np.random.default_rng(seed)
    for place in range(place_count):
        textures = rng.normal(128, 15, (3, 4, 4, 1))
        for part, offset in (("queries", 0), ("database", 3)):
            tiles = np.repeat(textures[rng.integers(3, size=TILES)], 3, axis=-1)
            occluded = rng.random(TILES) < 0.5
            tiles[occluded] = rng.uniform(0, 255, (3, 1, 1, 3))[rng.integers(3, size=occluded.sum())]
            pixels = tiles.transpose(0, 2, 1, 3, 4).reshape(*tiny.IMAGE_SIZE, 3).clip(0, 255).astype(np.uint8)
            (directory / part).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / part / f"@{500000 + 100 * place + offset}@4000000@.png")
    return data.places(directory)


def compute_recall_at_1(model, places):
    descriptors = model.embed(places.photos)
    top_matches = places.database[
        (descriptors[places.queries] @ descriptors[places.database].T).argmax(axis=1)
    ]
    return np.mean(
        np.linalg.norm(places.positions[top_matches] - places.positions[places.queries], axis=1) <= 25
    )
