"""Synthetic ONNX face embedders, with the input and output layouts of published ones."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def write_embedder(path, *, batch=1, ending="reshape", channels_last=False, opset=11, size=112, seed=0):
    """Writes a network with the operators of SFace. Returns a NumPy equivalent for scaled RGB faces."""
    random = np.random.default_rng(seed)
    step = size // 4
    kernel = random.normal(size=(6, 3, step, step)).astype(np.float32) / step
    dense = random.normal(size=(96, 32)).astype(np.float32)
    weights = {"kernel": kernel, "slope": np.full((6, 1, 1), 0.5, np.float32), "dense": dense}
    weights |= {"ones": np.ones(6, np.float32), "zeros": np.zeros(6, np.float32), "bias": dense[0] * 0}
    weights |= {"row": np.int64([1, -1])} if ending == "reshape" else {}
    nodes = [
        helper.make_node("Transpose", ["data"], ["planes"], perm=[0, 3, 1, 2] if channels_last else range(4)),
        helper.make_node("Conv", ["planes", "kernel"], ["sums"], strides=[step, step]),
        helper.make_node("BatchNormalization", ["sums", "ones", "zeros", "zeros", "ones"], ["normal"]),
        helper.make_node("Dropout", ["normal"], ["maps"]),
        helper.make_node("PRelu", ["maps", "slope"], ["active"]),
        helper.make_node("Reshape", ["active", "row"], ["vectors"])
        if ending == "reshape"
        else helper.make_node("Flatten", ["active"], ["vectors"], axis={"flatten": 1, "merge": 0}[ending]),
        helper.make_node("Gemm", ["vectors", "dense", "bias"], ["fc1"]),
    ]
    shape = [batch, size, size, 3] if channels_last else [batch, 3, size, size]
    tensors = [numpy_helper.from_array(values, name) for name, values in weights.items()]
    ports = [("data", 1, shape), *((tensor.name, tensor.data_type, tensor.dims) for tensor in tensors)]
    inputs = [helper.make_tensor_value_info(*port) for port in ports]  # As MXNet lists them.
    graph = helper.make_graph(
        nodes, "embedder", inputs, [helper.make_tensor_value_info("fc1", 1, [batch, 32])], tensors
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=6), path)

    def embed(faces):
        maps = np.einsum("nyaxbc,kcab->nkyx", faces.reshape(-1, 4, step, 4, step, 3), kernel)
        return np.where(maps > 0, maps, maps / 2).reshape(len(faces), -1) @ dense

    return embed
