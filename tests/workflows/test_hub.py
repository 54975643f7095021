"""Round trips through a mock hub on loopback."""

import numpy as np
import pytest
from huggingface_hub import ModelCard

import keras_vlad
from keras_vlad.cli.share import share
from keras_vlad.core.errors import InputError
from keras_vlad.model_loader import open_for_inference, open_model
from keras_vlad.specs.backbones import BACKBONES
from keras_vlad.workflows.hub import save_for_hub
from tests import tiny
from tests.server import server  # noqa: F401

RESNET_WEIGHTS = BACKBONES["resnet18"].weights


def test_repository_loads_by_address_and_card_has_metrics(server, tmp_path):  # noqa: F811
    street, model = tiny.write_street(tmp_path / "<b>street", 12, 0), tiny.build_place_model()
    places = keras_vlad.data.places(street)
    model.adapt(places)
    share(model, tmp_path / "out", [street], "mit")
    server.files |= {f"me/city/resolve/main/{f.name}": f.read_bytes() for f in (tmp_path / "out").iterdir()}

    loaders = (keras_vlad.zoo.load, open_model, keras_vlad.Encoder, open_for_inference)
    for loader, suffix in zip(loaders, ("", "", ".onnx", ".onnx"), strict=True):
        loaded = loader("hf://me/city")
        assert loaded.suffix == suffix
        np.testing.assert_allclose(loaded.embed(places.photos), model.embed(places.photos), atol=1e-4)
    card = ModelCard.load(tmp_path / "out" / "README.md")
    scores = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert scores["recall_at_1"] == pytest.approx(100 * model.evaluate(places)["recall_at_1"], abs=0.1)
    assert card.data.license == "mit" and "<b>" not in card.text and str(tmp_path) not in card.content


@pytest.mark.parametrize("name", ["README.md", "model.keras"])
def test_conflicting_files_raise_and_are_preserved(name, tmp_path):
    (tmp_path / name).write_text("user data")
    with pytest.raises(InputError, match=name):
        save_for_hub("vlad_orb", tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["user data"]


def test_backbone_weights_load_by_address(request):
    body, hub = RESNET_WEIGHTS.fetch().read_bytes(), request.getfixturevalue("server")
    hub.files["me/backbone/resolve/main/model.safetensors"] = body
    model = keras_vlad.zoo.build("gem_resnet18", weights="hf://me/backbone")
    assert model.origin == "hf://me/backbone" and hub.downloads == 1
