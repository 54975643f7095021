import pytest

from keras_vlad import data
from keras_vlad.training.frozen_backbone import FrozenBackbone
from tests.training.textures import write_places


@pytest.fixture(scope="session")
def train(streets):
    return data.places(streets / "train")


@pytest.fixture(scope="session")
def val(streets):
    return data.places(streets / "val")


@pytest.fixture(scope="session")
def textures(tmp_path_factory):
    """Training and validation places that a tiny model can learn."""
    directory = tmp_path_factory.mktemp("textures")
    return write_places(directory / "train", 96, seed=0), write_places(directory / "val", 100, seed=1)


@pytest.fixture
def frozen_batch_sizes(monkeypatch):
    """The size of each batch that passes through the frozen layers."""
    counts, run = [], FrozenBackbone.run
    for name in ("run", "run_reduced_precision"):
        monkeypatch.setattr(
            FrozenBackbone, name, lambda self, images: counts.append(len(images)) or run(self, images)
        )
    return counts
