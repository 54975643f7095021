import resource

import h5py
import numpy as np
import pytest

from keras_vlad import classic
from keras_vlad.workflows.embed import embed_folder
from tests.streets import render_view, save_image

NAMES = ["B.PNG", "a b.png", "a/z.png", "broken.png", "東京.png"]


@pytest.fixture(scope="module")
def model():
    images = [*map(render_view, range(900, 920))]
    return classic.build("vlad_sift", clusters=16, image_size=(48, 64)).adapt(images)


@pytest.fixture(scope="module")
def model_file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "small.npz"
    model.save(path)
    return path


@pytest.fixture
def directory(tmp_path):
    for place, name in enumerate(NAMES):
        save_image(tmp_path / "images" / name, render_view(place))
    (tmp_path / "images/broken.png").write_text("notes")
    return tmp_path / "images"


def test_npy_is_sorted_with_nan_for_unreadable_image(cli, model, model_file, directory, tmp_path):
    result = cli("embed", model_file, directory, "--out", tmp_path / "out.npy", "--names")
    expected = model.embed([*map(render_view, range(5))])
    expected[3] = np.nan
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-6)
    assert result.stdout.splitlines() == NAMES
    assert "broken.png" in result.stderr and "vocabulary: fitted" in result.stderr


def test_h5_has_hloc_layout(model, directory, tmp_path):
    embed_folder(model, directory, tmp_path / "out.h5")
    names = set()
    with h5py.File(tmp_path / "out.h5") as file:
        file.visititems(lambda _, node: names.add(node.parent.name[1:]) if hasattr(node, "shape") else None)
        assert names == set(NAMES) - {"broken.png"}
        assert file["a/z.png"]["image_size"][()].tolist() == [128, 96]
        np.testing.assert_allclose(
            file["a/z.png"]["global_descriptor"], model.embed([render_view(2)])[0], atol=1e-6
        )


@pytest.mark.parametrize("name", ["out.npy", "out.h5"])
def test_write_failure_preserves_previous_file(cli, model_file, directory, tmp_path, name):
    embed_folder(model_file, directory, tmp_path / name)
    previous_content = (tmp_path / name).read_bytes()
    result = cli(
        *("embed", model_file, directory, "--out", tmp_path / name),
        fails=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
    )
    assert result.returncode == 1 and "too large" in result.stderr.splitlines()[-1]
    assert (tmp_path / name).read_bytes() == previous_content and len(list(tmp_path.iterdir())) == 2
