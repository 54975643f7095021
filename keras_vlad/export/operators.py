"""tf2onnx handlers for TensorFlow operators that Keras emits and tf2onnx lacks or converts incorrectly.

A handler replaces one node with ONNX operators. If it leaves the node unchanged, the export reports it.
"""

from typing import Any

import numpy as np
from onnx import TensorProto, helper
from tf2onnx.onnx_opset.controlflow import Select

_FLOAT_TYPES = TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE


def expand_scalar_addends(graph: Any) -> None:
    """Gives scalar addends shape `(1,)`. tf2onnx's optimizer fails on a scalar after a bias-free `Conv`."""
    for node in [node for node in graph.get_nodes() if node.type == "Add" and graph.get_rank(node.output[0])]:
        for index, operand in enumerate(node.inputs):
            if operand.is_const() and not (scalar := operand.get_tensor_value(as_list=False)).ndim:
                vector = graph.make_const(f"{node.name}/scalar_{index}", scalar[None])
                graph.replace_input(node, node.input[index], vector.output[0], index)


def _convert_bitcast(graph: Any, node: Any, *_: Any) -> None:
    """Converts a bitcast of which only the sign bit is read, as in Keras' `argmax`, which detects -0.0."""
    consumers = graph.find_output_consumers(node.output[0])
    masks = [x.inputs[1] for x in consumers if x.type == "BitwiseAnd" and x.inputs[1].is_const()]
    if [mask.get_tensor_value() for mask in masks] != [-(2**31)] * len(consumers):
        return
    reciprocal = graph.make_node("Reciprocal", node.input).output[0]
    sign = graph.make_node("Sign", graph.make_node("Add", [node.input[0], reciprocal]).output)
    _replace_operator(graph, node, "Cast", sign.output, to=TensorProto.INT32)


def _convert_erfc(graph: Any, node: Any, *_: Any) -> None:
    """Converts `Erfc`, which TensorFlow's exact GELU uses, to `1 - erf(x)`."""
    dtype = helper.tensor_dtype_to_np_dtype(graph.get_dtype(node.input[0]))
    one = graph.make_const(f"{node.name}/one", np.ones((), dtype))
    erf = graph.make_node("Erf", node.input, name=f"{node.name}/erf")
    _replace_operator(graph, node, "Sub", [*one.output, *erf.output])


def _convert_resize(graph: Any, node: Any, *_: Any) -> None:
    """Converts an antialiased bilinear resize. onnxruntime only copies if the size already matches."""
    if node.get_attr_value("kernel_type") != b"triangle":
        return
    images, size = node.input[:2]
    nchw = graph.make_node("Transpose", [images], {"perm": [0, 3, 1, 2]}).output[0]  # CUDA requires NCHW.
    leading_dims = graph.make_node("Shape", [nchw], {"end": 2}).output[0]
    size = graph.make_node("Cast", [size], {"to": TensorProto.INT64}).output[0]
    shape = graph.make_node("Concat", [leading_dims, size], {"axis": 0}).output[0]
    attributes = {"mode": "linear", "antialias": 1, "exclude_outside": 1}
    resized = graph.make_node("Resize", [nchw, "", "", shape], attributes).output[0]
    _replace_operator(graph, node, "Transpose", [resized], perm=[0, 2, 3, 1])


def _convert_any_or_all(graph: Any, node: Any, *_: Any) -> None:
    """Converts a boolean reduction. Keras' masks reduce over axis -1, which tf2onnx's handler rejects."""
    flags = graph.make_node("Cast", node.input[:1], {"to": TensorProto.INT32}).output[0]
    axis_values = np.array(node.inputs[1].get_tensor_value(), np.int64, ndmin=1)
    axes = graph.make_const(f"{node.name}/axes", axis_values)
    attributes = {"keepdims": node.get_attr_value("keep_dims", 0), "noop_with_empty_axes": 1}
    operator = "ReduceMax" if node.type == "Any" else "ReduceMin"
    reduced = graph.make_node(operator, [flags, *axes.output], attributes)
    _replace_operator(graph, node, "Cast", reduced.output, to=TensorProto.BOOL)


def _convert_select(graph: Any, node: Any, *_: Any) -> None:
    """Converts to `Where`. By default tf2onnx emits a sum of products, which propagates NaN and infinity."""
    node.set_attr("handles_nan", graph.get_dtype(node.output[0]) in _FLOAT_TYPES)
    Select.version_9(graph, node)
    node.attr.pop("handles_nan", None)


def _replace_operator(graph: Any, node: Any, operator: str, inputs: list[str], **attributes: Any) -> None:
    node.type = operator
    node.attr.clear()
    for name, value in attributes.items():
        node.set_attr(name, value)
    graph.replace_inputs(node, inputs)


HANDLERS = {
    "All": _convert_any_or_all,
    "Any": _convert_any_or_all,
    "Bitcast": _convert_bitcast,
    "Erfc": _convert_erfc,
    "ScaleAndTranslate": _convert_resize,
    "Select": _convert_select,
    "SelectV2": _convert_select,
}
