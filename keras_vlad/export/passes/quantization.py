"""Static int8 quantization of the backbone, in ONNX's QDQ format.

VLAD sums small residuals, so it is more sensitive to quantization than a classifier. This pass adds two
corrections with no inference cost: channel equalization (as in SmoothQuant) and bias correction.

Library quantizers are less accurate or slower. Mean cosine to float32 and latency (one x86 thread without
VNNI; 32 London images to calibrate, 24 others to test) for netvlad_resnet18 and netvlad_dinov2_small:
- this pass: 0.983 in 28 ms, and 0.989 in 142-152 ms;
- onnxruntime 1.32, with the best of the settings tried: 0.920 in 29 ms, and 0.982 in 135 ms;
- NNCF 3.5: 0.965 in 31 ms, and 0.989 in 186 ms without `Attention` and `Gelu`, with which it fails.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from keras_vlad.export.passes import graphs
from keras_vlad.export.passes.graphs import Node, NodeBuilder, Value, get_constant, get_only_consumer
from keras_vlad.runtime.probes import Arrays


@dataclass
class _Activation:
    """The statistics and uint8 quantization parameters of a tensor whose channels lie along `axis`.

    Args:
        minimum, maximum, mean: Calibration statistics, `(samples, channels)`.
        channel_scales: The equalization factor that each channel is divided by.
    """

    axis: int
    minimum: np.ndarray
    maximum: np.ndarray
    mean: np.ndarray
    channel_scales: np.ndarray = field(init=False)
    scale: float = field(init=False)
    zero_point: int = field(init=False)

    def fit_range(self, channel_scales: np.ndarray) -> None:
        """Sets the quantization range to the mean of the per-sample ranges, which clips only outliers."""
        low = min((self.minimum / channel_scales).min(axis=1).mean(), 0)
        high = max((self.maximum / channel_scales).max(axis=1).mean(), 0)
        self.channel_scales, self.scale = channel_scales, float(max(high - low, 1e-12) / 255)
        self.zero_point = round(-low / self.scale)


def quantize_to_int8(model: ir.Model, samples: Sequence[Arrays]) -> None:
    """Quantizes the convolutions and dense layers of the backbone, calibrated on `samples`."""
    graphs.infer_shapes(model)
    nodes, groups = _select_nodes(model)
    activations = _calibrate(model, [value for group in groups for value in group], samples)
    for group in groups:
        channel_scales = _compute_channel_scales([activations[value] for value in group], group, nodes)
        for value in group:
            activations[value].fit_range(channel_scales)
    op = NodeBuilder()
    for node in nodes:
        if node.op_type == "MaxPool":  # onnxruntime's integer kernel requires equal parameters on both sides.
            source, output = activations[node.inputs[0]], activations[node.outputs[0]]
            output.scale, output.zero_point = source.scale, source.zero_point
        elif _has_weights(node):
            _quantize_weights(op, node, activations)
    for value, activation in activations.items():
        _quantize_activation(op, value, activation, nodes)
    model.graph.extend(op.nodes)
    graphs.clean_graph(model)


def _select_nodes(model: ir.Model) -> tuple[list[Node], list[list[Value]]]:
    """Returns the nodes to quantize, and their tensors in groups that must share `channel_scales`.

    `Relu`, `MaxPool` and `Add` propagate a channel's scale, so they join their inputs and output in a group.
    """
    backbone, nodes = graphs.find_backbone_nodes(model), []
    group_of: dict[Value, list[Value]] = {}
    for node in (node for node in model.graph if node in backbone):
        propagates = node.op_type in ("Relu", "MaxPool", "Add") and all(x in group_of for x in node.inputs)
        if _has_weights(node):
            group_of.setdefault(node.inputs[0], [node.inputs[0]])
            if node.op_type == "Conv":  # A quantized `MatMul` outputs float32.
                group_of[node.outputs[0]] = [node.outputs[0]]
            nodes.append(node)
        elif propagates and any(producer in nodes for producer in node.predecessors()):
            group = [*dict.fromkeys(value for x in node.inputs for value in group_of[x]), *node.outputs]
            group_of.update(dict.fromkeys(group, group))
            nodes.append(node)
    groups = {id(group): group for group in group_of.values()}.values()
    # A ReLU fuses into its producer, so the tensor between the two is not quantized.
    return nodes, [[x for x in group if get_only_consumer(x, "Relu") not in nodes] for group in groups]


def _calibrate(model: ir.Model, values: list[Value], samples: Sequence[Arrays]) -> dict[Value, _Activation]:
    axes = {x: -1 if any(node.op_type == "MatMul" for node in x.consumers()) else 1 for x in values}

    def summarize(value: Value, array: np.ndarray) -> list[np.ndarray]:
        channels = np.moveaxis(array, axes[value], 0).reshape(array.shape[axes[value]], -1)
        return [channels.min(axis=1), channels.max(axis=1), channels.mean(axis=1)]

    per_value = zip(values, *graphs.trace_values(model, values, samples, summarize), strict=True)
    return {value: _Activation(axes[value], *np.stack(summaries, axis=1)) for value, *summaries in per_value}


def _compute_channel_scales(
    activations: list[_Activation], group: list[Value], nodes: list[Node]
) -> np.ndarray:
    """Returns factors that split the channels' range differences evenly between activations and weights."""

    def apply_floor(values: np.ndarray) -> np.ndarray:  # A channel may be inactive only in calibration.
        return np.maximum(values, values.mean() / 10 + 1e-12)

    peaks = apply_floor(np.vstack([np.maximum(x.maximum, -x.minimum) for x in activations]).max(axis=0))
    if len(peaks) <= 3:  # Color channels have similar ranges, and a `Mul` over so few channels is slow.
        return np.ones_like(peaks)
    consumers = [node for x in group for node in x.consumers() if node in nodes and _has_weights(node)]
    magnitudes = [np.abs(_get_kernel(node)).max(axis=3) for node in consumers]
    # A depthwise kernel already has one scale per channel, so it absorbs any factor without error.
    relative = [x / (x.max(axis=2, keepdims=True) + 1e-30) for x in magnitudes if x.shape[2] > 1]
    if not relative:
        return peaks
    return np.sqrt(peaks / apply_floor(np.mean([x.mean(axis=1).ravel() for x in relative], axis=0)))


def _quantize_weights(op: NodeBuilder, node: Node, activations: dict[Value, _Activation]) -> None:
    """Quantizes a kernel per output channel, and subtracts its mean rounding error from the bias."""
    kernel, source = _get_kernel(node), activations[node.inputs[0]]
    per_input, per_output = (len(kernel), 1, -1, 1), (len(kernel), -1, 1, 1)
    kernel = kernel * source.channel_scales.reshape(per_input)
    bias = graphs.get_weights(node.inputs[2]) if len(node.inputs) > 2 else np.zeros(kernel[:, :, 0, 0].size)
    if node.op_type == "Conv":
        output = activations.get(node.outputs[0]) or activations[node.successors()[0].outputs[0]]
        kernel, bias = kernel / output.channel_scales.reshape(per_output), bias / output.channel_scales

    min_scales = (np.abs(bias) + 1e-6) / source.scale / 2**30  # Keeps a near-zero filter's bias within int32.
    scales = np.maximum(_compute_weight_bounds(kernel).ravel() / 127, min_scales)
    quantized = np.rint(kernel / scales.reshape(per_output)).astype(np.int8)
    mean_input = (source.mean.mean(axis=0) / source.channel_scales).reshape(per_input)
    bias = bias - ((quantized * scales.reshape(per_output) - kernel) * mean_input).sum(axis=(2, 3)).ravel()

    zero_points = np.zeros(len(scales), np.int8)
    if node.op_type == "Conv":
        quantized = quantized.reshape(node.inputs[1].shape)
        bias_scales = np.float32(source.scale) * np.float32(scales)
        quantized_bias = np.int32(np.rint(bias / bias_scales))
        node.resize_inputs(3)
        node.replace_input_with(1, op.DequantizeLinear(quantized, scales, zero_points, axis=0))
        node.replace_input_with(2, op.DequantizeLinear(quantized_bias, bias_scales, axis=0))
    else:
        node.replace_input_with(1, op.DequantizeLinear(quantized[0, ..., 0].T, scales, zero_points, axis=1))
        add = get_only_consumer(node.outputs[0], "Add")
        if add and (dense_bias := get_constant(add.inputs[1])) is not None:
            add.replace_input_with(1, op.add_constant(dense_bias + bias))


def _compute_weight_bounds(kernel: np.ndarray) -> np.ndarray:
    """Returns, per filter, the largest magnitude of a weight or of the sum of two adjacent weights.

    x86 CPUs without VNNI add two adjacent products in 16 bits, which cannot saturate if that sum fits int8.
    """
    largest = np.abs(kernel).max(axis=(2, 3))
    if kernel.shape[2] % 2:  # Pairs then span kernel positions, so any two weights may be adjacent.
        return 2 * largest
    return np.maximum(largest, np.abs(kernel[:, :, ::2] + kernel[:, :, 1::2]).max(axis=(2, 3)))


def _quantize_activation(op: NodeBuilder, value: Value, activation: _Activation, nodes: list[Node]) -> None:
    """Feeds `nodes` the quantized `value`, and other consumers a float32 value without equalization."""
    uses, parameters = list(value.uses()), (activation.scale, np.uint8(activation.zero_point))
    spatial_rank = len(value.shape) - 2 if activation.axis == 1 else 0
    channel_scales = activation.channel_scales.reshape(-1, *[1] * spatial_rank)
    if value.producer() in nodes:
        quantized = op.QuantizeLinear(value, *parameters)
        restored = op.Mul(op.DequantizeLinear(quantized, *parameters), channel_scales)
    else:
        equalized = value if (channel_scales == 1).all() else op.Mul(value, 1 / channel_scales)
        quantized, restored = op.QuantizeLinear(equalized, *parameters), value
    for node, index in uses:
        replacement = op.DequantizeLinear(quantized, *parameters) if node in nodes else restored
        node.replace_input_with(index, replacement)
    graphs.transfer_name(value, restored)


def _has_weights(node: Node) -> bool:
    weights = get_constant(node.inputs[1]) if node.op_type in ("Conv", "MatMul") else None
    return weights is not None and (node.op_type == "Conv" or weights.ndim == 2)


def _get_kernel(node: Node) -> np.ndarray:
    """Returns the weights of a convolution or a dense layer as `(groups, outputs, inputs, positions)`."""
    weights, group_count = graphs.get_weights(node.inputs[1]), graphs.get_attribute(node, "group", 1)
    weights = weights.T if node.op_type == "MatMul" else weights
    return weights.reshape(group_count, len(weights) // group_count, weights.shape[1], -1)
