"""Wraps a third-party ONNX face embedder in the input and output signature of a set model."""

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper, parser, version_converter

from keras_vlad.core.errors import InputError, make_unknown_name_error
from keras_vlad.media.crops import FACE_SIZE
from keras_vlad.runtime.ort_session import ORT_ERRORS, open_session, run_session
from keras_vlad.runtime.probes import make_synthetic_images

SCALINGS = {
    "arcface": ([127.5] * 3, [127.5] * 3),
    "imagenet": ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375]),
    "raw": ([0.0] * 3, [1.0] * 3),
}
"""The RGB mean and standard deviation of each scaling, for pixels in [0, 255]."""

_MIN_OPSET = 18  # The first whose Resize supports antialiasing, which image loading also applies.

_WRAPPER_GRAPH = """
members (uint8[sets, members, height, width, 3] images) => (float[sets, members, {dim}] vectors)
<int64[3] size = {{3, {height}, {width}}}, int64[1] all = {{-1}}, int64[1] dim = {{{dim}}}> {{
    picture_shape = Shape <start = 2> (images)
    batch_shape = Concat <axis = 0> (all, picture_shape)
    batch = Reshape (images, batch_shape)
    planes = Transpose <perm = [0, 3, 1, 2]> (batch)
    pixels = Cast <to = 1> (planes)
    count = Shape <end = 1> (batch)
    sizes = Concat <axis = 0> (count, size)
    resized = Resize <mode = "linear", antialias = 1> (pixels, , , sizes)
    centred = Sub (resized, mean)
    scaled = Div (centred, deviation)
    ordered = Transpose <perm = {permutation}> (scaled)
    faces = Cast <to = {input_type}> (ordered)

    floats = Cast <to = 1> (embeddings)
    set_shape = Shape <end = 2> (images)
    vectors_shape = Concat <axis = 0> (set_shape, dim)
    vectors = Reshape (floats, vectors_shape)
}}"""


class EmbedderGraph:
    """An ONNX face embedder, adapted to any number of uint8 RGB faces of any size.

    Args:
        content: An ONNX file whose only input is aligned RGB faces, and whose first output is their vectors.
        scaling: The key of `SCALINGS` that the embedder was trained with.

    Attributes:
        content: The ONNX file from `images` `(sets, members, height, width, 3)` to `vectors`.
        image_size: The embedder's input (height, width).
        dim: The embedding dimension.
    """

    def __init__(self, content: bytes, scaling: str) -> None:
        if scaling not in SCALINGS:
            raise make_unknown_name_error("scaling", scaling, SCALINGS)
        self._mean, self._std = np.array(SCALINGS[scaling], np.float32)
        model = onnx.load_from_string(content)
        self._read_input_spec(model)
        faces = make_synthetic_images(3, *self.image_size)
        expected = self._run_original(content, faces)
        self.dim = expected.shape[1]
        # Many files have a fixed batch size of 1. Most can be made dynamic; the rest run in a Scan loop.
        for add_batching in (_make_batch_dynamic, _wrap_in_scan):
            try:
                self.content = self._wrap_model(add_batching(_upgrade_and_prefix(model))).SerializeToString()
                self._session = open_session(self.content)
                if np.abs(self(faces) - expected).max() <= 0.01 * np.abs(expected).max():
                    return
                reason = "Its outputs differ from the original file's."
            except ORT_ERRORS as error:
                reason = str(error)
        raise InputError(f"it cannot be embedded in a larger graph. {reason}")

    def __call__(self, faces: np.ndarray) -> np.ndarray:
        """Returns float32 `(faces, dim)` vectors for uint8 RGB `(faces, height, width, 3)`."""
        return run_session(self._session, ["vectors"], faces[None])[0][0]

    def _read_input_spec(self, model: onnx.ModelProto) -> None:
        inputs = _get_data_inputs(model.graph)
        shapes = [[axis.dim_value or None for axis in spec.type.tensor_type.shape.dim] for spec in inputs]
        match shapes:
            case [[1 | None, 3, height, width]]:
                self._permutation = [0, 1, 2, 3]
            case [[1 | None, height, width, 3]]:
                self._permutation = [0, 2, 3, 1]
            case _:
                raise InputError(f"its only input must be a batch of RGB images. Received: shapes={shapes}")
        self.image_size = height or FACE_SIZE, width or FACE_SIZE
        self._input_type = inputs[0].type.tensor_type.elem_type

    def _run_original(self, content: bytes, faces: np.ndarray) -> np.ndarray:
        """Returns the original file's vectors, one face at a time, as a reference for the wrapped graph."""
        session = open_session(content)
        batch = ((faces - self._mean) / self._std).transpose(0, 3, 1, 2).transpose(self._permutation)
        batch = batch.astype(helper.tensor_dtype_to_np_dtype(self._input_type))
        vectors = [run_session(session, [session.get_outputs()[0].name], face[None])[0] for face in batch]
        if vectors[0].squeeze().ndim != 1 or len(session.get_outputs()) > 3:
            raise InputError("it must output one vector per face. Pass a face detector as --detector")
        return np.reshape(vectors, (len(faces), -1)).astype(np.float32)

    def _wrap_model(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """Inserts `model`, which maps `faces` to `embeddings`, between the two parts of `_WRAPPER_GRAPH`."""
        height, width = self.image_size
        fields = {"dim": self.dim, "permutation": self._permutation, "input_type": self._input_type}
        graph = parser.parse_graph(_WRAPPER_GRAPH.format(height=height, width=width, **fields))
        nodes = [*graph.node[:-4], *model.graph.node, *graph.node[-4:]]
        mean = numpy_helper.from_array(self._mean[:, None, None], "mean")
        std = numpy_helper.from_array(self._std[:, None, None], "deviation")
        initializers = [*graph.initializer, *model.graph.initializer, mean, std]
        return helper.make_model(
            helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers),
            opset_imports=model.opset_import,
            ir_version=max(model.ir_version, 8),
            functions=model.functions,
            producer_name="keras-vlad",
        )


def _get_data_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Returns the inputs that are not initializers. Old files list their weights as inputs too."""
    initializer_names = {tensor.name for tensor in graph.initializer}
    return [spec for spec in graph.input if spec.name not in initializer_names]


def _upgrade_and_prefix(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy in at least `_MIN_OPSET`, with no names in common with the wrapper or the head."""
    if min(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")) < _MIN_OPSET:
        model = version_converter.convert_version(model, _MIN_OPSET)
    return compose.add_prefix(model, "embedder/")


def _make_batch_dynamic(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replaces a leading 1 in each Reshape's shape with 0, which copies the batch size."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for node in graph.node:
        if node.op_type == "Reshape" and (tensor := constants.get(node.input[1])) and tensor.dims:
            batch_size, *rest = numpy_helper.to_array(tensor).tolist()
            if batch_size == 1:
                tensor.CopyFrom(numpy_helper.from_array(np.array([0, *rest], np.int64), tensor.name))
    graph.node.insert(0, helper.make_node("Identity", ["faces"], [_get_data_inputs(graph)[0].name]))
    graph.node.append(helper.make_node("Identity", [graph.output[0].name], ["embeddings"]))
    return model


def _wrap_in_scan(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = model.graph
    inputs = _get_data_inputs(graph)
    body = helper.make_graph(graph.node, "one_face", inputs, graph.output[:1], graph.initializer)
    nodes = [
        helper.make_node("Constant", [], ["second_axis"], value_ints=[1]),
        helper.make_node("Unsqueeze", ["faces", "second_axis"], ["batches_of_one"]),
        helper.make_node("Scan", ["batches_of_one"], ["embeddings"], body=body, num_scan_inputs=1),
    ]
    graph.CopyFrom(helper.make_graph(nodes, "loop", [], []))
    return model
