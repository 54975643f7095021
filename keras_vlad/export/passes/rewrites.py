"""Local graph rewrites, most of them as `onnxscript.rewriter` rules.

A rule's `rewrite` receives the values that its `pattern` bound, and returns `None` to reject the match.
"""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnxscript.rewriter import RewriteRule, RewriteRuleClassBase, RewriteRuleSet
from onnxscript.rewriter.rules.common import fuse_hardswish_rules

from keras_vlad.export.passes import graphs
from keras_vlad.export.passes.graphs import NodeBuilder, Value, get_attribute, get_constant
from keras_vlad.runtime import Target

Op = Any
"""onnxscript's builder of patterns or of nodes, whose methods are the ONNX operators."""

_MIN_OPSETS = {"Gelu": 20, "Attention": 23}
"""Operators newer than `graphs.OPSET`. The other operators have the same semantics in these opsets."""


def apply_common_rewrites(model: ir.Model) -> None:
    """Applies the rewrites that benefit every execution provider."""
    graphs.infer_shapes(model)
    _move_constants_last(model)
    _bypass_identity_reshapes(model)
    rules = (
        _FuseHardSigmoid,
        _MeanToGlobalPool,
        _FusePadIntoMaxPool,
        _RemoveDenseReshapes,
        _FoldScaleIntoDense,
    )
    _apply_rules(model, [rule.rule() for rule in rules])


def apply_target_rewrites(model: ir.Model, target: Target) -> None:
    """Applies the rewrites that are specific to `target`, and raises the opset if they require it."""
    rules = [_ScaleImageByRows.rule(operator) for operator in ("Add", "Sub", "Mul", "Div")]
    if target == "cpu":  # OpenVINO fuses HardSwish into the preceding convolution.
        rules += [*fuse_hardswish_rules(), *_FuseGelu.rule().commute(), _FuseAttention.rule()]
    elif target == "cuda":
        rules = [_PoolBeforeRelu.rule(), _PadInputChannels.rule(), *_FuseGelu.rule().commute()]
    graphs.infer_shapes(model)
    _apply_rules(model, rules)
    opset = max(_MIN_OPSETS.get(node.op_type, graphs.OPSET) for node in model.graph)
    if opset > model.opset_imports[""]:
        model.opset_imports[""] = opset
        model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


def store_head_in_float16(model: ir.Model) -> None:
    """Stores the head's large matrices in float16. onnxruntime casts them back when it loads the file."""
    for node in model.graph:
        if node.op_type in ("MatMul", "Gemm") and graphs.is_head_node(node):
            for index, matrix in enumerate(map(get_constant, node.inputs)):
                if matrix is not None and graphs.is_large_matrix(matrix.shape):
                    op = NodeBuilder()
                    node.replace_input_with(index, op.Cast(matrix.astype(np.float16), to=ir.DataType.FLOAT))
                    model.graph.insert_before(node, op.nodes)
    graphs.clean_graph(model)


class _ScaleImageByRows(RewriteRuleClassBase):
    """Tiles per-channel constants to a full image row: onnxruntime's CPU broadcast restarts at each pixel."""

    def pattern(self, op: Op, image: Value, operand: Value) -> Value:
        return getattr(op, self.name)(image, operand)  # The rule is named after its operator.

    def rewrite(self, op: Op, image: Value, operand: Value) -> Value:
        apply_operator, values = getattr(op, self.name), get_constant(operand)
        if values is None or not image.shape:
            return None
        if image.shape[3:] == (3,) and values.shape in ((3,), (1, 1, 1, 3)):
            row = op.Tile(_add_constant(op, values.ravel()), op.Shape(image, start=2, end=3))
            rows = op.Reshape(image, _add_constant(op, [0, 0, -1]))
            return op.Reshape(apply_operator(rows, row), op.Shape(image))
        # Channels first, after a fixed resize. onnxruntime may still transpose it to channels last.
        if values.shape == (1, 3, 1, 1) and isinstance(width := image.shape[-1], int) and width > 1:
            return apply_operator(image, _add_constant(op, values.repeat(width, axis=3)))
        return None


class _FuseHardSigmoid(RewriteRuleClassBase):
    """Replaces `clip(x + 3, 0, 6) * (1 / 6)` with `HardSigmoid`, which fuses into a convolution."""

    def pattern(self, op: Op, x: Value, offset: Value, low: Value, high: Value, scale: Value) -> Value:
        return op.Clip(x + offset, low, high) * scale

    def rewrite(self, op: Op, x: Value, offset: Value, low: Value, high: Value, scale: Value) -> Value:
        if _list_constants(offset, low, high, scale) != [3, 0, 6, np.float32(1 / 6)]:
            return None
        return op.HardSigmoid(x, alpha=1 / 6, beta=0.5)


class _MeanToGlobalPool(RewriteRuleClassBase):
    """Replaces a spatial mean with `GlobalAveragePool`, which runs in the convolutions' memory layout."""

    def pattern(self, op: Op, x: Value) -> Value:
        return op.ReduceMean(x, [2, 3], _outputs=["mean"])

    def rewrite(self, op: Op, x: Value, mean: Value) -> Value:
        is_pooling = len(x.shape or ()) == 4 and get_attribute(mean.producer(), "keepdims", 1)
        return op.GlobalAveragePool(x) if is_pooling else None


class _FusePadIntoMaxPool(RewriteRuleClassBase):
    """Moves zero padding into `MaxPool`'s own `pads`, which is equivalent after a ReLU."""

    def pattern(self, op: Op, x: Value, pads: Value) -> Value:
        return op.MaxPool(op.Pad(op.Relu(x), pads, _outputs=["padded"]), _outputs=["pooled"])

    def rewrite(self, op: Op, x: Value, pads: Value, padded: Value, pooled: Value) -> Value:
        pool = pooled.producer()
        if graphs.is_plain_pool(pool) and get_attribute(padded.producer(), "mode", "constant") == "constant":
            match _list_constants(pads):
                case [0, 0, top, left, 0, 0, bottom, right]:
                    if max(top, left, bottom, right) < min(get_attribute(pool, "kernel_shape")):
                        attributes = {**pool.attributes, "auto_pad": None, "pads": [top, left, bottom, right]}
                        return op.MaxPool(op.Relu(x), **attributes)
        return None


class _PoolBeforeRelu(RewriteRuleClassBase):
    """Swaps `Relu` and `MaxPool`, which commute, so that the ReLU processes a quarter of the values."""

    def pattern(self, op: Op, x: Value) -> Value:
        return op.MaxPool(op.Relu(x), _outputs=["pooled"])

    def rewrite(self, op: Op, x: Value, pooled: Value) -> Value:
        return op.Relu(op.MaxPool(x, **pooled.producer().attributes))


class _PadInputChannels(RewriteRuleClassBase):
    """Zero-pads a convolution's 3 input channels to 4, so that it can run on tensor cores."""

    def pattern(self, op: Op, image: Value, weight: Value) -> Value:
        return op.Conv(image, weight, _allow_other_inputs=True, _outputs=["output"])

    def rewrite(self, op: Op, image: Value, weight: Value, output: Value) -> Value:
        conv, kernel = output.producer(), get_constant(weight)
        if kernel is None or kernel.ndim != 4 or kernel.shape[1] != 3 or get_attribute(conv, "group", 1) != 1:
            return None
        image = op.Pad(image, _add_constant(op, [0, 0, 0, 0, 0, 1, 0, 0]))
        weight = _add_constant(op, np.pad(kernel, [(0, 0), (0, 1), (0, 0), (0, 0)]))
        return op.Conv(image, weight, *conv.inputs[2:], **conv.attributes)


class _RemoveDenseReshapes(RewriteRuleClassBase):
    """Removes the reshapes to and from 2D with which TensorFlow's `tensordot` wraps a dense layer."""

    def __init__(self) -> None:
        super().__init__(remove_nodes=False)  # Several dense layers may share the first reshape.

    def pattern(self, op: Op, x: Value, flat_shape: Value, weight: Value, shape: Value) -> Value:
        return op.Reshape(op.MatMul(op.Reshape(x, flat_shape), weight), shape, _outputs=["output"])

    def rewrite(self, op: Op, x: Value, weight: Value, output: Value, **_: Value) -> Value:
        is_dense = (output.producer().name or "").endswith("Tensordot") and get_constant(weight) is not None
        return op.MatMul(x, weight) if is_dense else None


class _FoldScaleIntoDense(RewriteRuleClassBase):
    """Folds a per-output scale into the kernel and bias of the preceding dense layer."""

    def pattern(self, op: Op, x: Value, kernel: Value, bias: Value, scale: Value) -> Value:
        return (op.MatMul(x, kernel) + bias) * scale

    def rewrite(self, op: Op, x: Value, kernel: Value, bias: Value, scale: Value) -> Value:
        kernel, bias, scale = get_constant(kernel), get_constant(bias), get_constant(scale)
        if kernel is None or bias is None or scale is None:
            return None
        if not scale.shape[-1:] == bias.shape[-1:] == (scale.size,) == (bias.size,):
            return None
        product = op.MatMul(x, _add_constant(op, kernel * scale.ravel()))
        return op.Add(product, _add_constant(op, (bias * scale).ravel()))


class _FuseGelu(RewriteRuleClassBase):
    """Replaces `(erf(x / sqrt(2)) + 1) * x * 0.5` with `Gelu`. The last two factors may be swapped."""

    def pattern(self, op: Op, x: Value, scale: Value, offset: Value, first: Value, second: Value) -> Value:
        return (op.Erf(x * scale) + offset) * first * second

    def rewrite(self, op: Op, x: Value, scale: Value, offset: Value, first: Value, second: Value) -> Value:
        constants = _list_constants(scale, offset, second if first is x else first)
        return op.Gelu(x) if x in (first, second) and constants == [np.float32(0.5**0.5), 1, 0.5] else None


class _FuseAttention(RewriteRuleClassBase):
    """Replaces unmasked multi-head attention with `Attention`. Inputs are `(batch, tokens, heads, dim)`."""

    def pattern(self, op: Op, query: Value, key: Value, value: Value, scale: Value, shape: Value) -> Value:
        scores = op.MatMul(op.Transpose(query, perm=[0, 2, 1, 3]), op.Transpose(key, perm=[0, 2, 3, 1]))
        weights = op.Softmax(scores * scale, _outputs=["weights"])
        attended = op.MatMul(weights, op.Transpose(value, perm=[0, 2, 1, 3]))
        return op.Reshape(op.Transpose(attended, perm=[0, 2, 1, 3]), shape)

    def rewrite(
        self, op: Op, query: Value, key: Value, value: Value, scale: Value, shape: Value, weights: Value
    ) -> Value:
        factor, *other_factors = _list_constants(scale)
        head_count = query.shape[2] if query.shape else None
        is_last_axis = get_attribute(weights.producer(), "axis", -1) in (-1, 3)
        if not factor or other_factors or not isinstance(head_count, int) or not is_last_axis:
            return None
        inputs = [op.Reshape(x, _add_constant(op, [0, 0, -1])) for x in (query, key, value)]
        attended = op.Attention(*inputs, q_num_heads=head_count, kv_num_heads=head_count, scale=factor)
        return op.Reshape(attended, shape)


def _apply_rules(model: ir.Model, rules: list[RewriteRule]) -> None:
    RewriteRuleSet(rules).apply_to_model(model)
    graphs.clean_graph(model)


def _move_constants_last(model: ir.Model) -> None:
    """Makes the constant the second operand of `Add` and `Mul`, as the rules and the quantizer expect."""
    for node in model.graph:
        if node.op_type in ("Add", "Mul") and get_constant(node.inputs[0]) is not None:
            for index, value in enumerate(node.inputs[::-1]):
                node.replace_input_with(index, value)


def _bypass_identity_reshapes(model: ir.Model) -> None:
    """Bypasses the no-op reshapes that tf2onnx leaves around 1x1 maps, which force a layout change."""
    for node in model.graph:
        if node.op_type == "Reshape" and not node.outputs[0].is_graph_output():
            source: Value = node.inputs[0]
            if source.shape and _list_constants(node.inputs[1]) == [-1, *source.shape[1:]]:
                node.outputs[0].replace_all_uses_with(source)


def _add_constant(op: Op, values: np.ndarray | list[int]) -> Value:
    return op.Constant(value=ir.tensor(values))


def _list_constants(*values: Value) -> list[Any]:
    """Returns the elements of `values` as one flat list, with `None` for a value that is not constant."""
    arrays = map(get_constant, values)
    return [number for array in arrays for number in ([None] if array is None else array.ravel().tolist())]
