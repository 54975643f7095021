"""Export parity for every backbone."""

import keras
import numpy as np
import pytest

import keras_vlad
from keras_vlad.models.keras_compat import flatten_layers
from keras_vlad.runtime.probes import make_synthetic_images
from keras_vlad.specs.backbones import BACKBONES
from tests.export.models import get_max_distance, run_onnx

KERAS_APPLICATIONS = (
    *("ConvNeXtTiny", "DenseNet121", "EfficientNetB0", "EfficientNetV2B0", "InceptionResNetV2"),
    *("InceptionV3", "MobileNet", "MobileNetV2", "MobileNetV3Small", "NASNetMobile", "ResNet50"),
    *("ResNet50V2", "VGG19", "Xception"),
)
FAST_BACKBONES = ("mobilenetv3", "resnet18", "MobileNet")


def initialize_like_trained(backbone, images):
    """Gives a random backbone the statistics of a trained one, so that deep activations do not vanish."""
    for layer in flatten_layers(backbone):
        layer.trainable = True
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            layer.beta.assign(layer.beta + 1)  # More linear, so that rounding errors do not grow.
        elif type(layer).__name__ == "LayerScale":
            layer.gamma.assign(layer.gamma + 0.3)
        elif isinstance(layer, keras.layers.Conv2D):
            layer.kernel.assign(keras.initializers.HeNormal()(layer.kernel.shape))
    backbone(images.astype(np.float32), training=True)


@pytest.mark.parametrize(
    "backbone",
    [
        name if name in FAST_BACKBONES else pytest.param(name, marks=pytest.mark.slow)
        for name in (*BACKBONES, *KERAS_APPLICATIONS)
    ],
)
def test_backbone_exports_with_parity(backbone, tmp_path):
    keras.utils.set_random_seed(0)
    model = keras_vlad.zoo.build("netvlad", backbone=backbone, weights=None, clusters=4)
    images = make_synthetic_images(6, 96, 128)
    initialize_like_trained(model.trunk, images)
    features = np.asarray(model.trunk(images.astype(np.float32)))
    model.pooling.adapt(features.reshape(-1, features.shape[-1]))
    model.vocabulary = "fitted"

    path = keras_vlad.export.to_onnx(model, tmp_path / "m.onnx", target="cpu").path
    test_images = make_synthetic_images(2, 109, 150)
    expected = model(test_images)
    assert get_max_distance(expected[0], expected[1]) > 0.1
    assert get_max_distance(run_onnx(path, image=test_images)[0], expected) < 1e-3
