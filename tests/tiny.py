"""Tiny models and synthetic images, for the tests of training and of the zoo."""

import keras
import numpy as np
from PIL import Image

from keras_vlad import zoo

IMAGE_SIZE = (32, 48)


def build_backbone(seed=0, frozen=True):
    """Returns two convolutions. The first is frozen by default."""
    initializer = keras.initializers.GlorotUniform
    layers = [
        keras.Input((None, None, 3)),
        keras.layers.Rescaling(1 / 64, -2),
        keras.layers.Conv2D(
            12,
            4,
            4,
            activation="tanh",
            kernel_initializer=initializer(seed),
            trainable=not frozen,
            name="low",
        ),
        keras.layers.Conv2D(8, 1, kernel_initializer=initializer(seed + 1), name="high"),
    ]
    return keras.Sequential(layers, name="tiny")


def build_place_model(pooling="netvlad", **options):
    clusters = {"clusters": 4} if pooling == "netvlad" else {}
    return zoo.build(pooling, **{"backbone": build_backbone(), "image_size": IMAGE_SIZE} | clusters | options)


def build_face_model(pooling="ghostvlad", **options):
    return zoo.build(pooling, backbone=build_backbone(frozen=False), image_size=(24, 24), **options)


def make_pattern(random, size=IMAGE_SIZE):
    """Returns a smooth image of random colors."""
    cells = random.integers(40, 216, (6, 6, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(cells).resize(size[::-1], Image.Resampling.BICUBIC))


def apply_color_cast(image, random, tint=40):
    """Returns `image` with a random color cast and noise, to which a model must become invariant."""
    pixels = image + random.uniform(-tint, tint, 3) + random.normal(0, 4, image.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_street(directory, place_count, seed):
    """Writes `database` and `queries` with `@` names: places 100 m apart, each with three views."""
    random = np.random.default_rng(seed)
    for split in ("database", "queries"):
        (directory / split).mkdir(parents=True)
    for place in range(place_count):
        image = make_pattern(random)
        for split, offset in (("queries", 0), ("database", 3), ("database", 6)):
            apply_color_cast(image, random).save(
                directory / split / f"@{500000 + 100 * place + offset}@4000000@.png"
            )
    return directory


def write_people(directory, people, seed, photos=4):
    random = np.random.default_rng(seed)
    for person in range(people):
        face = make_pattern(random, (24, 24))
        (directory / f"p{person:02}").mkdir(parents=True)
        for index in range(photos):
            apply_color_cast(face, random, tint=10).save(directory / f"p{person:02}" / f"{index}.png")
    return directory


def have_equal_weights(first, second, atol=0.0):
    pairs = zip(first.get_weights(), second.get_weights(), strict=True)
    return all(np.allclose(a, b, rtol=0, atol=atol) for a, b in pairs)
