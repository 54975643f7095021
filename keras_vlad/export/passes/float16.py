"""Conversion of the backbone to float16, between float32 preprocessing and a float32 head.

onnxruntime's `OnnxModel.convert_float_to_float16` gives the same cosine to float32 and the same CPU latency.
On netvlad_dinov2_small, however, it takes 1.7 s and 600 MB against 0.4 s and 290 MB. It also merges all
consecutive casts, which drops the truncation in a cast to an integer type and back.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from keras_vlad.core.errors import ExportError
from keras_vlad.export.passes import graphs
from keras_vlad.export.passes.graphs import Node, NodeBuilder, Value
from keras_vlad.runtime.probes import Arrays

_FLOAT32, _FLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16

_FLOAT16_OPERATORS = {
    *("Conv", "MatMul", "Gemm", "Add", "Sub", "Mul", "Div", "Max", "Min", "Clip", "Pad", "Concat", "Split"),
    *("Relu", "LeakyRelu", "PRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Gelu", "Softmax"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "BatchNormalization", "LayerNormalization", "Attention"),
    *("Slice", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Gather", "Identity", "Shape"),
}
_OVERFLOWING_OPERATORS = {"ReduceSum", "ReduceSumSquare", "Sqrt", "Reciprocal", "Pow", "Exp"}


def convert_to_float16(model: ir.Model, samples: Sequence[Arrays]) -> None:
    """Converts the backbone and its weights, and inserts a `Cast` wherever the precision changes."""
    graphs.infer_shapes(model)
    nodes = set(filter(_is_safe_in_float16, graphs.find_backbone_nodes(model)))
    sums = [node.outputs[0] for node in nodes if node.op_type in ("Conv", "MatMul", "Gemm", "Add")]
    _check_range(model, sums, samples)
    # `Shape` accepts either precision without a cast.
    nodes |= {consumer for node in nodes for consumer in node.successors() if consumer.op_type == "Shape"}
    node_outputs = (value for node in model.graph for value in node.outputs)
    values = [*model.graph.inputs, *model.graph.initializers.values(), *node_outputs]
    for value in [value for value in values if value.dtype == _FLOAT32]:
        if is_float16 := value.producer() in nodes:
            value.dtype = _FLOAT16
        mismatched_uses = [use for use in value.uses() if (use.node in nodes) != is_float16]
        op = NodeBuilder()
        if (weights := graphs.get_constant(value)) is not None and mismatched_uses:
            cast = op.add_constant(weights.astype(np.float16))
        else:
            cast = op.Cast(value, to=_FLOAT32 if is_float16 else _FLOAT16)
        for consumer, index in mismatched_uses:
            consumer.replace_input_with(index, cast)
        model.graph.extend(op.nodes)
        if is_float16 and (value.is_graph_output() or value.name == "vectors"):
            cast.dtype = _FLOAT32
            graphs.transfer_name(value, cast)
    graphs.clean_graph(model)


def _check_range(model: ir.Model, values: Sequence[Value], samples: Sequence[Arrays]) -> None:
    """Rejects values near overflow. The parity check misses them on a CPU, which computes in float32."""
    for peaks in graphs.trace_values(model, values, samples, lambda _, array: np.abs(array).max()):
        for value, peak in zip(values, peaks, strict=True):
            if peak > np.finfo(np.float16).max / 2:
                raise ExportError(f"{value.name} reaches {peak:.0f}: float16 may overflow. Use float32.")


def _is_safe_in_float16(node: Node) -> bool:
    """Returns `False` for unlisted operators and for the steps of an unfused normalization."""
    producers = [value.producer() for value in node.inputs if value and value.dtype == _FLOAT32]
    sources = {producer.op_type for producer in producers if producer}
    is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
    reads_variance = "ReduceMean" in sources and node.op_type in ("Add", "Max")
    may_overflow = is_square or reads_variance or sources & _OVERFLOWING_OPERATORS
    return node.op_type in _FLOAT16_OPERATORS and not may_overflow
