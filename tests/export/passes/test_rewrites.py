"""Each rewrite on a small graph that it must change, and on a similar one that it must not change."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from keras_vlad.export.passes import rewrites
from keras_vlad.export.passes.graphs import NodeBuilder, clean_graph

WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2]}
PADS = [0, 0, 1, 1, 0, 0, 1, 1]


def run_model(model, x):
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {"x": x})[0]


def rewrite_and_list_operators(build_network, target="cpu", shape=(2, 3, 6, 8)):
    """Returns the operators after the rewrites, and asserts that the output is unchanged."""
    op, x = NodeBuilder(), ir.val("x", ir.DataType.FLOAT, ir.Shape(shape))
    output = build_network(op, x)
    output.dtype = ir.DataType.FLOAT
    model = ir.Model(ir.Graph([x], [output], nodes=op.nodes, opset_imports={"": 18}, name="g"), ir_version=8)
    clean_graph(model)
    inputs = np.random.default_rng(0).normal(0, 3, shape).astype(np.float32)
    expected = run_model(model, inputs)
    rewrites.apply_common_rewrites(model)
    rewrites.apply_target_rewrites(model, target)
    np.testing.assert_allclose(run_model(model, inputs), expected, atol=1e-5)
    return [node.op_type for node in model.graph]


@pytest.mark.parametrize(("offset", "expected"), [(3.0, ["HardSwish"]), (2.0, ["Add", "Clip", "Mul", "Mul"])])
def test_hard_swish_fusion_requires_exact_constants(offset, expected):
    def build_network(op, x):
        return op.Mul(x, op.Mul(1 / 6, op.Clip(op.Add(x, offset), 0.0, 6.0)))

    assert rewrite_and_list_operators(build_network) == expected


@pytest.mark.parametrize("factor", [0.5, 0.4])
@pytest.mark.parametrize("is_factor_last", [False, True])
def test_gelu_fusion_accepts_either_order_of_factors(factor, is_factor_last):
    def build_network(op, x):
        gate = op.Add(op.Erf(op.Mul(x, 0.5**0.5)), 1.0)
        return op.Mul(op.Mul(x, gate), factor) if is_factor_last else op.Mul(x, op.Mul(gate, factor))

    assert (rewrite_and_list_operators(build_network) == ["Gelu"]) == (factor == 0.5)


@pytest.mark.parametrize(
    ("activation", "target", "expected"),
    [
        ("Relu", "cpu", ["Relu", "MaxPool"]),
        ("Relu", "cuda", ["MaxPool", "Relu"]),
        ("Tanh", "cpu", ["Tanh", "Pad", "MaxPool"]),
    ],
)
def test_padding_fuses_into_max_pool_only_after_relu(activation, target, expected):
    def build_network(op, x):
        return op.MaxPool(op.Pad(getattr(op, activation)(x), PADS), **WINDOW)

    assert rewrite_and_list_operators(build_network, target) == expected


@pytest.mark.parametrize(("keepdims", "expected"), [(1, ["GlobalAveragePool"]), (0, ["ReduceMean"])])
def test_mean_becomes_global_pool_only_with_keepdims(keepdims, expected):
    assert rewrite_and_list_operators(lambda op, x: op.ReduceMean(x, [2, 3], keepdims=keepdims)) == expected


@pytest.mark.parametrize("width", [1, 8])
def test_channel_scaling_terminates_at_any_width(width):
    scale = np.reshape([1.0, 2.0, 3.0], (1, 3, 1, 1))
    assert rewrite_and_list_operators(lambda op, x: op.Mul(x, scale), shape=(2, 3, 6, width)) == ["Mul"]
