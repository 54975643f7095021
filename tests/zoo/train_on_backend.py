"""Builds, trains and saves tiny models on the backend in `KERAS_BACKEND`."""

import sys
from pathlib import Path

import numpy as np

from keras_vlad import data, zoo
from tests import tiny

directory, streets = map(Path, sys.argv[1:])
images = np.stack([tiny.make_pattern(np.random.default_rng(seed)) for seed in range(8)])

place_model = zoo.load(directory / "initial.keras")
history = place_model.fit(data.places(streets / "train"), epochs=2, learning_rate=0.01, verbose=0).history
place_model.fit(images, np.arange(8) // 2, verbose=0)
place_model.whiten(streets / "train", 8)
place_model.save(directory / "places.keras")

face_model = tiny.build_face_model()
face_model.fit(data.identities(tiny.write_people(directory / "people", 4, seed=0)), epochs=2, verbose=0)
face_model.save(directory / "faces.keras")

np.savez(
    directory / "results.npz",
    loss=history["loss"],
    images=images,
    places=place_model.predict(images, verbose=0),
    faces=face_model.embed_sets([list(images[:3]), list(images[3:])]),
    fingerprints=[place_model.info.fingerprint, face_model.info.fingerprint],
)
