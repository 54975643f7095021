"""Conversion of a Keras model to a portable ONNX graph, through TensorFlow and tf2onnx."""

import logging
import re
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np
import onnx
import onnx_ir as ir
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx

from keras_vlad.core.errors import ExportError, KerasVladError
from keras_vlad.export.operators import HANDLERS, expand_scalar_addends
from keras_vlad.export.passes.graphs import (
    HEAD_PREFIX,
    OPSET,
    attach_matrices,
    find_reachable,
    is_large_matrix,
)
from keras_vlad.export.signature import Signature, Tensors
from keras_vlad.layers.pooling import Pooling
from keras_vlad.models.keras_compat import flatten_layers
from keras_vlad.models.onnx_faces import OnnxFaceNetwork


def convert_model(signature: Signature, model: keras.Model) -> ir.Model:
    """Returns the ONNX graph of a `signature` of `model`, with named inputs, outputs and dynamic axes.

    Raises:
        ExportError: If the conversion fails. The message names the operators that have no ONNX equivalent.
    """
    try:
        onnx_model = _convert_stages(signature, model)
    except KerasVladError, MemoryError:
        raise
    except Exception as error:  # TensorFlow and tf2onnx raise arbitrary exception types.
        raise ExportError(
            f"{model.name} cannot be converted to ONNX: {type(error).__name__}: {error!s:.500}"
        ) from error
    names = [re.escape(layer.name) for layer in flatten_layers(model) if isinstance(layer, Pooling)]
    scope_pattern = re.compile(rf"(^|/)({'|'.join(names)})(_\d+)?/")
    pooling_nodes = [node for node in onnx_model.graph if names and scope_pattern.search(node.name or "")]
    for node in find_reachable(pooling_nodes, ir.Node.successors):
        node.name = HEAD_PREFIX + (node.name or "").removeprefix(HEAD_PREFIX)
    return onnx_model


def _convert_stages(signature: Signature, model: keras.Model) -> ir.Model:
    if not signature.stages:
        return _convert_function(signature, model)
    backbone_signature, head_signature = signature.stages
    if isinstance(model, OnnxFaceNetwork):  # Its backbone is already an ONNX graph.
        backbone = ir.from_proto(onnx.load_from_string(model.trunk.embedder.content))
    else:
        backbone = _convert_function(backbone_signature, model)
    return _append_head(backbone, _convert_function(head_signature, model))


def _convert_function(signature: Signature, model: keras.Model) -> ir.Model:
    # Large matrices pass through tf2onnx as additional inputs, and become initializers afterwards.
    input_count, matrices = len(signature.inputs), [x for x in model.weights if is_large_matrix(x.shape)]

    def call(*tensors: tf.Tensor) -> Tensors:
        pairs = zip(matrices, tensors[input_count:], strict=True)
        with keras.StatelessScope([(weight, tf.ensure_shape(x, weight.shape)) for weight, x in pairs]):
            return signature.call(*tensors[:input_count])

    # Their shapes are dynamic at first, because TensorFlow's optimizer allocates every static input.
    specs = [x.spec for x in signature.inputs] + [tf.TensorSpec([None, None], x.dtype) for x in matrices]
    with ExitStack() as cleanup:
        # Eager mode inlines the compiled call around Keras' grouped convolutions, which no converter reads.
        cleanup.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
        traced = tf.function(call, autograph=False).get_concrete_function(*specs)
    # Captured tensors that are not listed as inputs, such as those of `Normalization`, become constants.
    inputs = [tensor.name for tensor in traced.inputs[: len(specs)]]
    outputs = tf.nest.pack_sequence_as(traced.structured_outputs, [tensor.name for tensor in traced.outputs])
    with ExitStack() as cleanup, tf.device("/cpu:0"):
        logger = logging.getLogger("tf2onnx")
        cleanup.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        frozen = tf_loader.from_function(traced, inputs, list(outputs.values()))
        with tf.Graph().as_default() as tf_graph:
            tf.import_graph_def(frozen, name="")
            graph = tfonnx.process_tf_graph(
                tf_graph,
                opset=OPSET,
                input_names=inputs,
                output_names=list(outputs.values()),
                custom_op_handlers={name: (handler, []) for name, handler in HANDLERS.items()},
                continue_on_error=True,
            )
        _check_converted(graph)
        expand_scalar_addends(graph)
        result = ir.from_proto(optimizer.optimize_graph(graph, catch_errors=False).make_model("keras-vlad"))
        views = (np.asarray(memoryview(tf.identity(matrix.value))) for matrix in matrices)  # Not copies.
        attach_matrices(result, dict(zip(inputs[input_count:], views, strict=True)))
    result.opset_imports.pop("ai.onnx.ml", None)
    result.producer_name, result.producer_version = "keras-vlad", None
    _set_interface(result, signature, {name: traced.structured_outputs[name].shape for name in outputs})
    return result


def _set_interface(model: ir.Model, signature: Signature, output_shapes: dict[str, tf.TensorShape]) -> None:
    """Names the graph's inputs, its outputs and their dynamic axes."""
    for value in (value for node in model.graph for value in node.outputs):
        value.shape = None  # tf2onnx's names for dynamic axes would conflict with those below.
    for tensor, value in zip(signature.inputs, model.graph.inputs, strict=True):
        value.name, value.shape = tensor.name, ir.Shape(tensor.shape)
    leading_axes = [axis for axis in signature.inputs[0].shape if axis in ("batch", "sets", "members")]
    for (name, shape), value in zip(output_shapes.items(), model.graph.outputs, strict=True):
        axis_names = (*leading_axes, *(f"{name}_{axis}" for axis in range(len(leading_axes), len(shape))))
        value.name, value.shape = name, ir.Shape([dim or axis_names[axis] for axis, dim in enumerate(shape)])


def _append_head(backbone: ir.Model, head: ir.Model) -> ir.Model:
    """Merges the two stages of a set model into one graph, which `Encoder` splits again at `vectors`."""
    vectors, weights = head.graph.inputs
    nodes, outputs = list(head.graph), list(head.graph.outputs)
    initializers = list(head.graph.initializers.values())
    for container in (head.graph.inputs, head.graph.outputs, head.graph.initializers):
        container.clear()
    head.graph.remove(nodes)
    for node in nodes:
        node.name = f"{HEAD_PREFIX}{node.name}"
    for value in {*initializers, *(value for node in nodes for value in node.outputs)} - set(outputs):
        value.name = f"{HEAD_PREFIX}{value.name}"
    vectors.replace_all_uses_with(backbone.graph.outputs[0])
    backbone.graph.extend(nodes)
    backbone.graph.inputs.append(weights)
    backbone.graph.outputs[:] = outputs
    for value in initializers:
        backbone.graph.register_initializer(value)
    return backbone


def _check_converted(graph: Any) -> None:
    unconverted = {
        node.type: node.name
        for node in graph.get_nodes()
        if not onnx.defs.has(node.type, node.domain) and not (node.is_const() or node.is_graph_input())
    }
    if unconverted:
        operators = ", ".join(f"{operator} (in {name})" for operator, name in unconverted.items())
        raise ExportError(
            f"These TensorFlow operators cannot be converted to ONNX: {operators}. "
            "Replace the layers that use them, or export a SavedModel."
        )
