import json

import numpy as np
import pytest
from PIL import Image

from keras_vlad import classic
from keras_vlad.core.errors import ImageError, InputError
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.runtime.info import ModelInfo
from keras_vlad.workflows.compare import compare
from tests.references import l2_normalize
from tests.streets import render_view, save_image


class MeanColorSetModel(Embedder):
    """A face model that embeds the mean color. A face's contribution is its brightness."""

    info = ModelInfo(name="colors", takes="images", dim=3, fingerprint="", threshold=0.9)

    def run_photos(self, pixels, names):
        return {"vector": pixels.mean((1, 2))}

    def run_set(self, vectors, weights):
        return {"descriptor": l2_normalize(vectors.sum(axis=1)), "contribution": vectors.sum(axis=2)}


@pytest.fixture(scope="module")
def model():
    return classic.build("vlad_sift")


def test_correspondences_recover_camera_translation(model, tmp_path):
    result = compare(model, render_view(0), render_view(0, 8), out=tmp_path / "why.png")
    assert result.verdict == "match" and len(result.patches) > 20
    displacements = result.patches[:, :2] - result.patches[:, 2:]
    np.testing.assert_allclose(np.median(displacements, axis=0), [32 / 128, 0], atol=0.02)
    assert result.score == pytest.approx(
        np.prod(model.embed([render_view(0), render_view(0, 8)]), axis=0).sum(), abs=1e-5
    )
    assert Image.open(tmp_path / "why.png").width == 1000
    assert compare(model, render_view(0), render_view(1)).verdict == "unknown"


def test_directory_is_compared_by_its_best_image(model, tmp_path):
    paths = [save_image(tmp_path / f"{place}.png", render_view(place)) for place in range(3)]
    assert compare(model, render_view(1, 2), tmp_path).b.item.path == str(paths[1])


def test_blank_images_do_not_match(model, tmp_path):
    result = compare(model, 0 * render_view(0), 0 * render_view(0), out=tmp_path / "why.png")
    assert (result.verdict, result.confidence) == ("unknown", 0)


def test_face_set_reports_contributions(tmp_path):
    red, dim, green = (np.full((8, 8, 3), color, np.uint8) for color in ((240, 0, 0), (80, 0, 0), (0, 99, 0)))
    for number, face in enumerate((red, dim)):
        save_image(tmp_path / f"ada/{number}.png", face)
    for ada in (tmp_path / "ada", [red, dim]):
        result = compare(MeanColorSetModel(), ada, red, cropped=True, out=tmp_path / "why.png")
        assert result.verdict == "match" and result.a.shares == pytest.approx((0.75, 0.25))
    assert compare(MeanColorSetModel(), red, green, cropped=True).verdict == "unknown"


def test_json_output_and_invalid_inputs(cli, model, tmp_path):
    a, b = save_image(tmp_path / "a.png", render_view(0)), save_image(tmp_path / "b.png", render_view(0, 2))
    line = json.loads(cli("compare", "vlad_sift", a, b, "--json").stdout)
    assert (line["verdict"], line["b"]) == ("match", {"path": str(b)}) and line["confidence"] > 0.9
    with pytest.raises(InputError, match="one of the inputs"):
        compare(model, a, b, out=b)
    b.write_text("?")
    with pytest.raises(ImageError, match=r"b\.png"):
        compare(model, a, b)
