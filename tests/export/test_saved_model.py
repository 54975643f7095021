"""SavedModel export."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from keras_vlad.core.errors import InputError
from keras_vlad.export import to_saved_model
from keras_vlad.runtime.probes import make_synthetic_images
from tests.export.models import get_max_distance

SERVE_SCRIPT = """
import sys, numpy, tensorflow
sys.modules["keras_vlad"] = None
serve = tensorflow.saved_model.load("model").signatures["serving_default"]
numpy.save("descriptor.npy", serve(image=numpy.load("image.npy"))["descriptor"])
"""


def test_saved_model_serves_without_keras_vlad(place_model, tmp_path):
    images = make_synthetic_images(2, 37, 50)
    np.save(tmp_path / "image.npy", images)
    place_model.export(tmp_path / "model")
    subprocess.run([sys.executable, "-c", SERVE_SCRIPT], cwd=tmp_path, check=True)
    assert get_max_distance(np.load(tmp_path / "descriptor.npy"), place_model(images)) < 1e-4


def test_set_model_replaces_existing_saved_model(set_model, tmp_path):
    (tmp_path / "saved_model.pb").write_text("previous export")
    (tmp_path / "assets.extra").mkdir()
    (tmp_path / "assets.extra" / "keras_vlad.json").write_text("{}")
    to_saved_model(set_model, tmp_path)
    faces = make_synthetic_images(7, 24, 24)
    serve = tf.saved_model.load(str(tmp_path)).signatures["serving_default"]
    outputs = serve(images=faces[None], weights=np.ones((1, 7), np.float32))
    assert get_max_distance(outputs["descriptor"], set_model.embed_sets([faces])) < 1e-4
    assert get_max_distance(outputs["contribution"], set_model.contributions(faces)) < 1e-4


@pytest.mark.parametrize("names", [["a.jpg"], ["assets"], ["saved_model.pb", "notes.txt"]])
def test_unrelated_directory_is_not_replaced(place_model, tmp_path, names):
    for name in names:
        (tmp_path / name).write_text("user data")
    for path in (tmp_path, tmp_path / names[0]):
        with pytest.raises(InputError, match="Choose"):
            to_saved_model(place_model, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["user data"] * len(names)
