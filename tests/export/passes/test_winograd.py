"""The Winograd pass on small ONNX graphs, against convolution in NumPy."""

from functools import cache

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_vlad.export.passes.graphs import NodeBuilder, clean_graph
from keras_vlad.export.passes.winograd import apply_winograd, compute_transforms

SAME_PADDING = {"pads": [1, 1, 1, 1]}


def make_weights(filters, channels):
    rng = np.random.default_rng([filters, channels])
    return rng.normal(size=(filters, channels, 3, 3)) / np.sqrt(9 * channels), rng.normal(size=filters)


def compute_conv(x, kernel, bias=0):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(2, 3))
    return (np.tensordot(windows, kernel, ((1, 4, 5), (1, 2, 3))) + bias).transpose(0, 3, 1, 2)


def compute_max_pool(x):
    n, c, h, w = x.shape
    return x[..., : h // 2 * 2, : w // 2 * 2].reshape(n, c, h // 2, 2, w // 2, 2).max(axis=(3, 5))


def build_rewritten_model(build_network, channels, size=("h", "w")):
    op, x = NodeBuilder(), ir.val("x", ir.DataType.FLOAT, ir.Shape(["n", channels, *size]))
    y = build_network(op, x)
    y.dtype = ir.DataType.FLOAT
    model = ir.Model(ir.Graph([x], [y], nodes=op.nodes, opset_imports={"": 18}, name="test"), ir_version=8)
    clean_graph(model)
    apply_winograd(model)
    return model


def open_model(model):
    return ort.InferenceSession(ir.to_proto(model).SerializeToString(), providers=["CPUExecutionProvider"])


@cache
def create_session(stride):
    """With `stride > 1`, a typical image's feature maps are small enough to need no loop."""

    def build_network(op, x):
        x = op.Relu(op.Conv(x, *make_weights(64, 3), strides=[stride, stride], **SAME_PADDING))
        x = op.Relu(op.Conv(x, *make_weights(64, 64), **SAME_PADDING))
        x = op.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
        x = op.Conv(x, make_weights(160, 64)[0], auto_pad="SAME_UPPER")
        return op.Relu(op.Add(x, op.Conv(op.Tanh(x), *make_weights(160, 160), **SAME_PADDING)))

    model = build_rewritten_model(build_network, 3)
    operators = [node.op_type for node in model.graph]
    assert (operators.count("Conv"), operators.count("Scan")) == ((0, 4) if stride == 1 else (1, 0))
    return open_model(model)


def assert_equals_numpy(batch, height, width, stride=1):
    x = np.random.default_rng(0).normal(size=(batch, 3, stride * height, stride * width)).astype(np.float32)
    y = compute_max_pool(
        compute_conv(
            compute_conv(x, *make_weights(64, 3))[..., ::stride, ::stride].clip(0), *make_weights(64, 64)
        ).clip(0)
    )
    y = compute_conv(y, make_weights(160, 64)[0])
    expected = (y + compute_conv(np.tanh(y), *make_weights(160, 160))).clip(0)
    np.testing.assert_allclose(create_session(stride).run(None, {"x": x})[0], expected, atol=5e-4)


@given(st.integers(1, 3), st.integers(2, 30), st.integers(2, 30), st.sampled_from([1, 3]))
def test_matches_numpy_at_any_batch_and_size(batch, height, width, stride):
    assert_equals_numpy(batch, height, width, stride)


def test_strips_span_images_and_end_unevenly():
    assert_equals_numpy(3, 75, 141)


def test_small_static_feature_map():
    model = build_rewritten_model(lambda op, x: op.Conv(x, *make_weights(64, 64), **SAME_PADDING), 64, (7, 7))
    x = np.random.default_rng(0).normal(size=(5, 64, 7, 7)).astype(np.float32)
    actual = open_model(model).run(None, {"x": x})[0]
    assert "Conv" not in {node.op_type for node in model.graph}
    np.testing.assert_allclose(actual, compute_conv(x, *make_weights(64, 64)), atol=5e-4)


@pytest.mark.parametrize("tile", [4, 6])
def test_transforms_compute_correlation(tile):
    input_transform, kernel_transform, output_transform = compute_transforms(tile)
    values, taps = np.random.default_rng(0).normal(size=tile + 2), np.array([0.3, -1.1, 0.7])
    np.testing.assert_allclose(
        output_transform @ (kernel_transform @ taps * (input_transform @ values)), np.correlate(values, taps)
    )


@pytest.mark.parametrize(
    ("channels", "size", "attributes"),
    [
        (16, ("h", "w"), SAME_PADDING),
        (64, (4, 4), SAME_PADDING),
        (64, ("h", "w"), {}),
        (64, ("h", "w"), SAME_PADDING | {"strides": [2, 2]}),
        (64, ("h", "w"), SAME_PADDING | {"dilations": [2, 2]}),
    ],
)
def test_unsuitable_convolutions_are_unchanged(channels, size, attributes):
    model = build_rewritten_model(
        lambda op, x: op.Conv(x, *make_weights(64, channels), **attributes), channels, size
    )
    assert [node.op_type for node in model.graph] == ["Conv"]
