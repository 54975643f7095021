import keras
import numpy as np
import pytest

from keras_vlad import zoo
from keras_vlad.specs.backbones import BACKBONES
from keras_vlad.training.frozen_backbone import chain_layers, split_frozen_layers
from tests import tiny

to_numpy = keras.ops.convert_to_numpy


def list_weights(layers):
    return [weight for layer in layers for weight in layer.weights]


@pytest.mark.parametrize("backbone", ["vgg16", "resnet18", "mobilenetv3", "dinov2_small"])
def test_split_at_stage_boundary_preserves_output(backbone):
    model = zoo.build(f"netvlad_{backbone}", weights=None)
    model.train_from(list(BACKBONES[backbone].stages)[-2])
    frozen, rest = split_frozen_layers(model.trunk)
    images = np.random.default_rng(0).uniform(0, 255, (1, 32, 48, 3)).astype("float32")
    np.testing.assert_allclose(
        to_numpy(chain_layers(frozen + rest).call(images)), to_numpy(model.trunk(images)), atol=1e-5
    )
    assert list_weights(frozen) and not any(weight.trainable for weight in list_weights(frozen))
    assert all(weight.trainable or "moving" in weight.name for weight in list_weights(rest))


def test_split_precedes_skip_connection():
    inputs = keras.Input((None, None, 3))
    stem = keras.layers.Conv2D(4, 1, trainable=False, name="stem")(inputs)
    branch = keras.layers.Conv2D(4, 1, name="trained")(keras.layers.Conv2D(4, 1, trainable=False)(stem))
    backbone = keras.Model(inputs, branch + stem)
    frozen, rest = split_frozen_layers(tiny.build_place_model(backbone=backbone).trunk)
    assert [weight.path for weight in list_weights(frozen)] == ["stem/kernel", "stem/bias"]
    assert len(list_weights(rest)) == 4
