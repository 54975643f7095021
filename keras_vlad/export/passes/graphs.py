"""Helpers that build, query and save `onnx_ir` graphs."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from keras_vlad.core.errors import ExportError
from keras_vlad.runtime.ort_session import open_session
from keras_vlad.runtime.probes import Arrays

OPSET = 18
HEAD_PREFIX = "head/"
"""The name prefix of every node from the pooling layer on. These nodes stay in float32."""

# `ir.Node` and `ir.Value` declare every input and shape optional, even where the operator requires them.
Node = Any
Value = Any

_GRAPH_FIELD_TAG = bytes([onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | 2])


class NodeBuilder:
    """Collects new nodes: `op.Add(x, 1)` appends an `Add` node and returns its output.

    Numbers, lists and arrays become constants: int64 for Python integers, float32 for Python floats.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        def add_node(*inputs: Any, **attributes: Any) -> Value:
            values = [x if x is None or isinstance(x, ir.Value) else self.add_constant(x) for x in inputs]
            self.nodes.append(ir.node(operator, values, attributes))
            return self.nodes[-1].outputs[0]

        return add_node

    def add_constant(self, values: Any) -> Value:
        """Appends a `Constant` node and returns its output."""
        array = np.asarray(values)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        return self.Constant(value=ir.tensor(array))


def transfer_name(old: Value, new: Value) -> None:
    """Moves the name and shape of `old` to `new`. If `old` is a graph output, `new` replaces it there."""
    if old is not new:
        name, old.name = old.name, f"{old.name}/before"
        new.name, new.type, new.shape = name, new.type or old.type, old.shape
        if old.is_graph_output():
            old.graph.outputs[list(old.graph.outputs).index(old)] = new


def get_constant(value: Value) -> np.ndarray | None:
    """Returns the contents of `value`, or `None` if it is not a constant."""
    return get_weights(value) if value and ir.convenience.get_const_tensor(value) is not None else None


def get_weights(value: Value) -> np.ndarray:
    """Returns the contents of a value that is known to be a constant."""
    return np.asarray(ir.convenience.get_const_tensor(value))


def get_attribute(node: Node, name: str, default: Any = None) -> Any:
    """Returns the value of an attribute, with lists as tuples."""
    value = node.attributes[name].value if name in node.attributes else default
    return tuple(value) if isinstance(value, list | tuple) else value


def is_plain_pool(pool: Node) -> bool:
    """Returns whether a pooling node has no padding, no dilation and no `ceil_mode`."""
    return (
        get_attribute(pool, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
        and not get_attribute(pool, "ceil_mode")
        and not any(get_attribute(pool, "pads", ()))
        and set(get_attribute(pool, "dilations", ())) <= {1}
    )


def get_only_consumer(value: Value, operator: str) -> Node | None:
    """Returns the consumer of `value` if it is an `operator` node and nothing else uses `value`."""
    consumers = value.consumers()
    is_only_use = len(consumers) == 1 and not value.is_graph_output()
    return consumers[0] if is_only_use and consumers[0].op_type == operator else None


def find_reachable(nodes: Iterable[Node], get_neighbors: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Returns the transitive closure of `nodes` under `get_neighbors`."""
    visited, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            pending.extend(get_neighbors(node))
    return visited


def find_backbone_nodes(model: ir.Model) -> set[Node]:
    """Returns the nodes from the first `Conv`, `MatMul` or `Gemm` to the last one before the head.

    This excludes the resizing and scaling of the input, and nodes that depend only on its shape.
    """

    def get_consumers(node: Node) -> list[Node]:
        return [] if node.op_type == "Shape" else list(node.successors())

    head = find_reachable(filter(is_head_node, model.graph), get_consumers)
    first_nodes = (node for value in model.graph.inputs for node in value.consumers())
    before_head = find_reachable(first_nodes, get_consumers) - head
    products = [node for node in before_head if node.op_type in ("Conv", "MatMul", "Gemm")]
    return find_reachable(products, get_consumers) & find_reachable(products, ir.Node.predecessors)


def is_head_node(node: Node) -> bool:
    """Returns whether the name of `node` starts with `HEAD_PREFIX`."""
    return (node.name or "").startswith(HEAD_PREFIX)


def infer_shapes(model: ir.Model) -> None:
    """Sets the type of each value, and its shape where that is statically known."""
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)


def clean_graph(model: ir.Model) -> None:
    """Removes unused nodes, sorts the others, turns constants into initializers and makes names unique."""
    common.RemoveUnusedNodesPass()(model)
    model.graph.sort()
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.NameFixPass()(model)


def is_large_matrix(shape: Sequence[int]) -> bool:
    """Returns whether a weight of this shape bypasses tf2onnx, onnxruntime's optimizer and protobuf.

    Each of them makes several copies of all weights, and large matrices are most of a transformer.
    """
    return len(shape) == 2 and shape[0] * shape[1] >= 2**19


def detach_matrices(model: ir.Model) -> dict[str, Any]:
    """Turns the large matrices into trailing graph inputs, and returns their tensors by name."""
    matrices = {}
    for name, value in list(model.graph.initializers.items()):
        if (tensor := value.const_value) is not None and is_large_matrix(tensor.shape.numpy()):
            del model.graph.initializers[name]
            matrices[name], value.const_value = tensor, None
            value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
            model.graph.inputs.append(value)
    return matrices


def attach_matrices(model: ir.Model, matrices: Mapping[str, Any]) -> None:
    """Turns the graph inputs that `matrices` names into initializers."""
    for value in [value for value in model.graph.inputs if value.name in matrices]:
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(np.asarray(matrices[str(value.name)]), name=value.name)
        value.shape = ir.Shape(value.const_value.shape.numpy())
        model.graph.register_initializer(value)


def save_model(model: ir.Model, path: Path) -> Path:
    """Writes a `.onnx` file, copying only one large matrix at a time, and returns `path`."""
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    if size >= 2**31:
        raise ExportError(
            f"The model is too large: {size / 1e9:.1f} GB, and ONNX allows 2 GB. Whiten to a smaller `dim`."
        )
    model, input_count = model.clone(), len(model.graph.inputs)
    matrices = detach_matrices(model)
    del model.graph.inputs[input_count:]
    proto = ir.to_proto(model)
    graph_bytes = proto.graph.SerializeToString()
    proto.ClearField("graph")
    with path.open("wb") as file:
        # A protobuf field is a tag, a length and the content. Each occurrence of a repeated field appends.
        graph_offset = file.write(proto.SerializeToString() + _GRAPH_FIELD_TAG + _encode_varint(0))
        graph_size = file.write(graph_bytes)
        for name, matrix in matrices.items():
            fragment = onnx.GraphProto(initializer=[onnx.numpy_helper.from_array(np.asarray(matrix), name)])
            graph_size += file.write(fragment.SerializeToString())
        file.seek(graph_offset - len(_encode_varint(0)))
        file.write(_encode_varint(graph_size))
    return path


def _encode_varint(number: int) -> bytes:
    """Returns `number` as a protobuf varint, padded to five bytes."""
    return bytes((number >> 7 * index) & 0x7F | 0x80 * (index < 4) for index in range(5))


def trace_values(
    model: ir.Model,
    values: Sequence[Value],
    samples: Sequence[Arrays],
    summarize: Callable[[Value, np.ndarray], Any],
) -> Iterator[list[Any]]:
    """Runs `model` on each of `samples`, and yields `summarize(value, array)` for all of `values`."""
    if not values or not samples:
        return
    outputs = list(model.graph.outputs)
    model.graph.outputs[:] = values
    traced_model = model.clone()
    model.graph.outputs[:] = outputs
    common.RemoveUnusedNodesPass()(traced_model)
    with tempfile.TemporaryDirectory() as directory:
        session = open_session(save_model(traced_model, Path(directory, "model.onnx")))
    for inputs in samples:
        yield list(map(summarize, values, session.run(None, inputs), strict=True))
