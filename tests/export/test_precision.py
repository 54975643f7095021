"""Export in float16 and int8."""

import keras
import numpy as np
import onnx
import pytest
from keras import layers

import keras_vlad
from keras_vlad.core.errors import ExportError
from keras_vlad.export import to_onnx
from keras_vlad.layers import NetVLAD
from keras_vlad.runtime.probes import make_synthetic_images
from keras_vlad.zoo.backbones.dinov2 import PatchEmbedding, TransformerBlock, ValueFacet
from tests.export.models import get_max_distance, run_onnx

TEST_IMAGES = make_synthetic_images(5, 70, 84)


def load_graph_and_weights(path):
    graph = onnx.load(path).graph
    return graph, {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}


@pytest.fixture(scope="module")
def transformer(images):
    keras.utils.set_random_seed(0)
    backbone_layers = [layers.Rescaling(1 / 64, -2), PatchEmbedding(128), TransformerBlock(), ValueFacet()]
    backbone = keras.Sequential([keras.Input((None, None, 3)), *backbone_layers])
    for weight in backbone.weights:  # Unit scales and zero biases would be optimized away.
        weight.assign(weight + keras.random.normal(weight.shape, stddev=0.02))
    model = keras_vlad.zoo.build("netvlad", backbone=backbone, clusters=4)
    model.adapt(images)
    return model


def test_float16_keeps_float32_head_and_fingerprint(place_model, images, tmp_path):
    report = to_onnx(place_model, tmp_path / "m.onnx", target="cuda", precision="float16", photos=images)
    graph, weights = load_graph_and_weights(report.path)
    operator_dtypes = {
        (node.op_type, weights[node.input[1]].dtype.name)
        for node in graph.node
        if node.op_type in ("Conv", "MatMul") and node.input[1] in weights
    }
    assert operator_dtypes == {("Conv", "float16"), ("MatMul", "float32")}
    assert report.tradeoff.size < 0.6
    assert report.tradeoff.agreement == 1
    assert report.parity.info.fingerprint == place_model.info.fingerprint
    frames = np.concatenate([TEST_IMAGES, TEST_IMAGES[:1] * 0, TEST_IMAGES[:1] | 255])
    assert get_max_distance(run_onnx(report.path, image=frames)[0], place_model(frames)) < 0.05


def test_int8_is_static_and_changes_fingerprint(place_model, images, tmp_path):
    report = to_onnx(place_model, tmp_path / "m.onnx", target="cpu", precision="int8", photos=images)
    graph, weights = load_graph_and_weights(report.path)
    assert "DynamicQuantizeLinear" not in {node.op_type for node in graph.node}
    kernels = [w.astype(int) for w in weights.values() if w.dtype == np.int8 and w.shape[1:] == (64, 3, 3)]
    assert len(kernels) == 3
    # A CPU without VNNI adds adjacent products in 16 bits.
    assert all(255 * np.abs(kernel[:, ::2] + kernel[:, 1::2]).max() < 2**15 for kernel in kernels)
    assert report.tradeoff.size < 0.4
    assert all(word in str(report) for word in ("size", "speed", "top-1 agreement"))
    assert report.parity.info.fingerprint != place_model.info.fingerprint
    assert get_max_distance(run_onnx(report.path, image=TEST_IMAGES)[0], place_model(TEST_IMAGES)) < 0.2


@pytest.mark.parametrize(
    ("target", "precision", "tolerance", "operators"),
    [
        ("cpu", "float32", 1e-4, {"Attention", "Gelu", "LayerNormalization"}),
        ("cuda", "float16", 0.05, {"Gelu", "LayerNormalization"}),
        ("cpu", "int8", 0.3, {"Attention", "QuantizeLinear"}),
    ],
)
def test_transformer_backbone_is_fused(
    transformer, images, tmp_path, target, precision, tolerance, operators
):
    path = to_onnx(transformer, tmp_path / "m.onnx", target=target, precision=precision, photos=images).path
    onnx.checker.check_model(path)
    assert operators <= {node.op_type for node in onnx.load(path).graph.node}
    assert get_max_distance(run_onnx(path, image=TEST_IMAGES)[0], transformer(TEST_IMAGES)) < tolerance


def test_degraded_retrieval_is_rejected(tmp_path):
    """The differences between these inputs are far smaller than one quantization step."""
    keras.utils.set_random_seed(0)
    first = layers.Dense(8, use_bias=False)
    model = keras.Sequential([keras.Input((None, 8)), first, layers.Dense(8), NetVLAD(2)])
    first.kernel.assign(np.eye(8))
    model.layers[1].bias.assign(-100 * model.layers[1].kernel.numpy().sum(axis=0))
    samples = 100 + np.random.default_rng(0).normal(0, 0.05, (20, 10, 8))
    with pytest.raises(ExportError, match=r"(?s)int8 degrades.*top-1 agreement"):
        to_onnx(model, tmp_path / "m.onnx", precision="int8", photos=samples)
    assert not list(tmp_path.iterdir())


def test_int8_calibrated_on_blank_images_is_rejected(place_model, tmp_path):
    with pytest.raises(ExportError, match="not written"):
        to_onnx(
            place_model, tmp_path / "m.onnx", precision="int8", photos=np.full((8, 64, 64, 3), 126, np.uint8)
        )


def test_float16_overflow_is_rejected(tmp_path):
    initializer = keras.initializers.RandomNormal(stddev=300, seed=0)
    model = keras.Sequential(
        [keras.Input((None, None, 3)), layers.Conv2D(8, 3, kernel_initializer=initializer), NetVLAD(2)]
    )
    with pytest.raises(ExportError, match="float16 may overflow"):
        to_onnx(model, tmp_path / "m.onnx", precision="float16")
