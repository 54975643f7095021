"""Keras Applications and user-defined models as backbones."""

import keras
import numpy as np
import pytest
from keras import applications, layers

from keras_vlad.core.errors import InputError
from keras_vlad.zoo.backbones import build_backbone
from keras_vlad.zoo.backbones.keras_applications import APPLICATIONS
from tests.zoo.backbones.originals import make_image

FAMILIES = {
    "MobileNet": applications.mobilenet,
    "VGG16": applications.vgg16,
    "VGG19": applications.vgg19,
    "ResNet50": applications.resnet,
    "ResNet50V2": applications.resnet_v2,
    "DenseNet121": applications.densenet,
    "MobileNetV2": applications.mobilenet_v2,
    "MobileNetV3Small": applications.mobilenet_v3,
    "EfficientNetB0": applications.efficientnet,
    "EfficientNetV2B0": applications.efficientnet_v2,
    "ConvNeXtTiny": applications.convnext,
    "InceptionV3": applications.inception_v3,
    "InceptionResNetV2": applications.inception_resnet_v2,
    "Xception": applications.xception,
    "NASNetMobile": applications.nasnet,
}


def build_reference_model(name, path, images):
    """Builds the Keras model with input-dependent random weights, and saves them to `path`."""
    model = getattr(applications, name)(include_top=False, weights=None, input_shape=images.shape[1:])
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(FAMILIES[name].preprocess_input(images.copy()), training=True)
    model.save_weights(path)
    return model


def assert_close(actual, expected):
    assert np.linalg.norm(np.asarray(actual) - expected) < 1e-2 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "MobileNet" else pytest.mark.slow) for name in FAMILIES]
)
def test_application_matches_keras_model(name, tmp_path):
    images = make_image(224, 224) if name == "NASNetMobile" else make_image(128, 160)
    reference = build_reference_model(name, tmp_path / "model.weights.h5", images)
    expected = np.asarray(reference(FAMILIES[name].preprocess_input(images.copy())))
    assert np.linalg.norm(reference(images / 2) - expected) > 0.1 * np.linalg.norm(expected)

    backbone = build_backbone(name.upper(), weights=tmp_path / "model.weights.h5")
    backbone.model.save(tmp_path / "backbone.keras")
    assert_close(keras.saving.load_model(tmp_path / "backbone.keras")(images), expected)
    assert backbone.stride == (1 if name == "NASNetMobile" else 32)
    for size in ((backbone.min_size, backbone.min_size), (backbone.min_size + 37, backbone.min_size + 66)):
        assert np.asarray(backbone.model(make_image(*size))).size


def test_all_application_families_are_tested():
    assert {APPLICATIONS[name].__module__ for name in FAMILIES} == {
        f.__module__ for f in APPLICATIONS.values()
    }


def test_vgg16_with_keras_weights_ends_at_conv5_3_and_uses_keras_scaling(tmp_path):
    reference = build_reference_model("VGG16", tmp_path / "vgg.weights.h5", make_image())
    conv5_3 = keras.Model(reference.input, reference.get_layer("block5_conv3").output)
    features = np.asarray(build_backbone("vgg16", weights=tmp_path / "vgg.weights.h5").model(make_image()))
    assert features.min() < 0
    assert_close(np.maximum(features, 0), conv5_3(applications.vgg16.preprocess_input(make_image())))


def test_lowercase_name_selects_builtin_backbone():
    builtin, application = build_backbone("vgg16", weights=None), build_backbone("Vgg16", weights=None)
    assert (builtin.stride, builtin.min_size) == (16, 16)
    assert (application.stride, application.min_size) == (32, 32)


@pytest.mark.parametrize(
    ("typo", "suggestion"), [("EficientNetB0", "EfficientNetB0"), ("resnet_18", "resnet18")]
)
def test_misspelled_name_suggests_match(typo, suggestion):
    with pytest.raises(InputError, match=f"Did you mean '{suggestion}'"):
        build_backbone(typo)


def test_failed_download_suggests_manual_download(server, monkeypatch):
    monkeypatch.setattr(f"{applications.VGG16.__module__}.WEIGHTS_PATH_NO_TOP", f"{server.url}/vgg.h5")
    with pytest.raises(InputError, match=r"vgg\.h5.*another machine"):
        build_backbone("VGG16")


def build_small_network(size=(None, None), filters=8):
    convolution = layers.Conv2D(filters, 5, 2)
    return keras.Sequential(
        [keras.Input((*size, 3)), layers.Rescaling(1 / 255), convolution, layers.MaxPool2D()]
    )


def test_user_model_keeps_weights_and_scaling():
    network = build_small_network()
    backbone = build_backbone(network)
    assert_close(backbone.model(make_image()), network(make_image()))
    assert (backbone.stride, backbone.min_size) == (4, 7)


def test_fixed_size_user_model_resizes_images():
    network = build_small_network((32, 48))
    backbone = build_backbone(network)
    assert_close(backbone.model(make_image(32, 48)), network(make_image(32, 48)))
    assert backbone.model(make_image()).shape == (1, 7, 11, 8)
    assert backbone.image_size == (32, 48)


def test_invalid_user_models_are_rejected():
    with pytest.raises(InputError, match="Remove its pooling"):
        build_backbone(keras.Sequential([build_small_network(), layers.GlobalAveragePooling2D()]))
    with pytest.raises(InputError, match=r"Received: \(None, 28, 28, 1\)"):
        build_backbone(keras.Sequential([keras.Input((28, 28, 1)), layers.Conv2D(2, 3)]))


def test_truncated_and_mismatched_weights_files_are_rejected(tmp_path):
    path = tmp_path / "other.weights.h5"
    build_small_network(filters=4).save_weights(path)
    with pytest.raises(InputError, match="not a Keras weights file of"):
        build_backbone(build_small_network(), weights=path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match="truncated"):
        build_backbone(build_small_network(filters=4), weights=path)
