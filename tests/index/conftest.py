import pytest

from keras_vlad import Index, classic
from tests.streets import render_view, write_street


@pytest.fixture(scope="session")
def model():
    """A small classic model, which is fast and does not import Keras."""
    return classic.build("vlad_sift", clusters=16, image_size=(48, 64)).adapt(
        [*map(render_view, range(900, 920))]
    )


@pytest.fixture(scope="session")
def model_file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "small.npz"
    model.save(path)
    return path


@pytest.fixture
def build_index(model, tmp_path):
    """Returns a function that indexes `tmp_path / source` into `tmp_path / "index"`."""
    return lambda source="images", **options: Index.build(
        model, tmp_path / source, tmp_path / "index", **options
    )


@pytest.fixture
def image_paths(tmp_path):
    """Writes 12 geotagged images to `tmp_path / "images"`."""
    return write_street(tmp_path / "images", range(12))
