"""`explain`, on models with known saliency."""

import subprocess
import sys

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import keras_vlad
from keras_vlad.core.errors import InputError
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.runtime.info import ModelInfo
from keras_vlad.workflows.explain import cluster_mapper, explain, occlusion_map

COLORS = np.array([[250, 10, 10], [10, 250, 10], [10, 10, 250]], np.uint8)
LAYOUT = np.random.default_rng(0).integers(0, 3, (4, 6))
TILES = COLORS[LAYOUT].repeat(8, axis=0).repeat(8, axis=1)


class SinglePixelModel(Embedder):
    """A model whose descriptor is the color of one pixel."""

    info = ModelInfo(name="pixel", takes="image", dim=3, fingerprint="")

    def __init__(self, row=0, column=0):
        self.position = row, column

    def embed(self, images):
        return np.array([image[self.position] / np.linalg.norm(image[self.position]) for image in images])


class BrightnessSetModel(Embedder):
    """A set model in which a face's contribution is its brightness."""

    info = ModelInfo(name="brightness", takes="images", dim=1, fingerprint="")

    def run_photos(self, pixels, names):
        return {"vector": pixels.mean(axis=(1, 2, 3))[:, None]}

    def run_set(self, vectors, weights):
        return {"descriptor": vectors[:, 0], "contribution": vectors[..., 0]}


@pytest.fixture(scope="module")
def model():
    """Its local features are the colors of 8x8 tiles, and its clusters are `COLORS`."""
    backbone = keras.Sequential([keras.Input((None, None, 3)), keras.layers.AveragePooling2D(8)])
    model = keras_vlad.zoo.build("netvlad", backbone=backbone, clusters=3, image_size=TILES.shape[:2])
    model.pooling.set_weights([np.eye(3) / 2, 20 * np.eye(3), np.zeros(3)])
    model.vocabulary = "fitted"
    return model


@pytest.fixture(scope="module")
def onnx_path(model, tmp_path_factory):
    return keras_vlad.export.to_onnx(model, tmp_path_factory.mktemp("model") / "m.onnx", target="cpu").path


@pytest.fixture
def image(tmp_path):
    Image.fromarray(TILES).save(path := tmp_path / r"costs $\x or $2.png")
    return path


@given(st.integers(1, 90), st.integers(1, 90), st.data())
def test_saliency_is_localized_at_the_relevant_pixel(height, width, data):
    row, column = data.draw(st.integers(0, height - 1)), data.draw(st.integers(0, width - 1))
    saliency = occlusion_map(
        SinglePixelModel(row, column), np.full((height, width, 3), (255, 0, 0), np.uint8)
    )
    assert saliency[row, column] == pytest.approx(np.linalg.norm(np.full(3, 3**-0.5) - (1, 0, 0)))
    assert np.abs(np.argwhere(saliency) - (row, column)).max() <= 1 + np.sqrt(height * width) / 5


def test_keras_and_onnx_assignments_match_tile_colors(model, onnx_path):
    for embedder in (model, keras_vlad.Encoder(onnx_path)):
        np.testing.assert_array_equal(cluster_mapper(embedder)(TILES).argmax(axis=-1), LAYOUT)


def test_cluster_panel_is_omitted_without_a_vocabulary(model, image, tmp_path, captured_logs):
    explain(model, [image], tmp_path / "three.png")
    assert "only the occlusion map" not in captured_logs()
    explain(SinglePixelModel(), [image], tmp_path / "two.png")
    assert "only the occlusion map" in captured_logs()
    assert Image.open(tmp_path / "two.png").width < Image.open(tmp_path / "three.png").width


def test_faces_are_ordered_by_contribution(tmp_path):
    faces = {gray: tmp_path / f"{gray}.png" for gray in (50, 200, 100)}
    for gray, path in faces.items():
        Image.new("L", (20, 20), gray).save(path)
    ranking = explain(BrightnessSetModel(), list(faces.values()), tmp_path / "set.png")
    assert ranking == [(faces[200], 1), (faces[100], 0.5), (faces[50], 0.25)]
    figure = np.asarray(Image.open(tmp_path / "set.png").convert("L"))
    middle = [gray for gray in figure[len(figure) * 3 // 5] if gray in faces]
    assert list(dict.fromkeys(middle)) == [200, 100, 50]


def test_invalid_arguments_raise_and_overwrite_nothing(image, tmp_path):
    before, out = image.read_bytes(), tmp_path / "out.png"
    explain(SinglePixelModel(), [image], out)
    previous_output = out.read_bytes()
    for images, path, message in [
        ([image], image, "one of the inputs"),
        ([image], tmp_path / "out.txt", "ends in"),
        ([image] * 51, out, "1 to 50"),
        ([image, tmp_path / "absent.jpg"], out, "absent.jpg"),
    ]:
        with pytest.raises(InputError, match=message):
            explain(SinglePixelModel(), images, path)
    assert (image.read_bytes(), out.read_bytes()) == (before, previous_output)


def test_command_on_an_onnx_file_imports_no_keras(onnx_path, image, tmp_path):
    program = (
        "import atexit, sys, keras_vlad.cli;"
        "atexit.register(lambda: print({'keras', 'tensorflow'} & set(sys.modules)));"
        "keras_vlad.cli.main()"
    )
    arguments = ["explain", onnx_path, image, "--out", tmp_path / "why.png"]
    assert subprocess.check_output([sys.executable, "-c", program, *arguments], text=True) == "set()\n"
    assert np.asarray(Image.open(tmp_path / "why.png")).std() > 20


def test_non_utf8_file_name_is_plotted(tmp_path):
    image = tmp_path / "caf\udce9.png"
    Image.fromarray(TILES).save(image)
    explain(SinglePixelModel(), [image], tmp_path / "out.png")
    assert Image.open(tmp_path / "out.png").width > 100
