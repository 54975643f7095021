"""Occlusion saliency and cluster assignment maps of a place model."""

import math
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from keras_vlad.runtime.embedder import Embedder
from keras_vlad.runtime.encoder import Encoder
from keras_vlad.runtime.ort_session import open_session

OCCLUDER_VALUE = 128
OCCLUDERS_PER_SIDE = 5
"""The ratio of the image side to the occluder side. The stride is half an occluder."""
INFERENCES_PER_MAP = (2 * OCCLUDERS_PER_SIDE - 1) ** 2
"""Approximate number of forward passes per occlusion map."""

AssignmentFunction = Callable[[np.ndarray], np.ndarray]


def occlusion_map(model: Embedder, pixels: np.ndarray) -> np.ndarray:
    """Computes the L2 change of the descriptor when a gray square occludes each region of an image.

    Args:
        model: Any embedder.
        pixels: uint8 `(height, width, 3)`, at the model's input size.

    Returns:
        `(height, width)`: for each pixel, the mean over the squares that cover it.
    """
    height, width = pixels.shape[:2]
    side = min(height, width, max(2, round(math.sqrt(height * width) / OCCLUDERS_PER_SIDE)))
    squares = list(product(_compute_windows(height, side), _compute_windows(width, side)))
    copies = [pixels.copy() for _ in squares]
    for copy, square in zip(copies, squares, strict=True):
        copy[square] = OCCLUDER_VALUE
    original, *occluded = model.embed([pixels, *copies])
    total, count = np.zeros((2, height, width))
    for square, descriptor in zip(squares, occluded, strict=True):
        total[square] += np.linalg.norm(descriptor - original)
        count[square] += 1
    return total / count


def cluster_mapper(model: Embedder) -> AssignmentFunction | None:
    """Returns a function from an image to its local features' soft assignments, `(rows, columns, clusters)`.

    Returns `None` for a model without a vocabulary, or for a classic model, whose features have no grid.
    """
    if not model.info.vocabulary:
        return None
    if isinstance(model, Encoder):
        return _create_onnx_mapper(model.path)
    return None if model.suffix == ".npz" else _create_keras_mapper(model)


def _create_keras_mapper(model: Any) -> AssignmentFunction:
    from keras import ops

    def assign_clusters(pixels: np.ndarray) -> np.ndarray:
        features = model.trunk.predict_on_batch(pixels[None].astype(np.float32))
        return _reshape_to_grid(ops.convert_to_numpy(model.pooling.assignments(features))[0], pixels)

    return assign_clusters


def _create_onnx_mapper(path: Path) -> AssignmentFunction:
    import onnx

    # The assignment is the graph's last softmax.
    proto = onnx.load(path, load_external_data=False)
    output_name = [node.output[0] for node in proto.graph.node if node.op_type == "Softmax"][-1]
    proto.graph.output.add(name=output_name)
    session = open_session(proto.SerializeToString())
    return lambda pixels: _reshape_to_grid(session.run([output_name], {"image": pixels[None]})[0][0], pixels)


def _reshape_to_grid(assignments: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Reshapes `(n, clusters)` assignments to the grid whose aspect ratio is closest to the image's."""
    if assignments.ndim == 3:
        return assignments
    count = len(assignments)
    ideal_row_count = math.sqrt(count * pixels.shape[0] / pixels.shape[1])
    divisors = (n for n in range(1, count + 1) if count % n == 0)
    row_count = min(divisors, key=lambda n: abs(math.log(n / ideal_row_count)))
    return assignments.reshape(row_count, count // row_count, -1)


def _compute_windows(length: int, side: int) -> list[slice]:
    """Returns windows of size `side` that cover `length`, with about 50% overlap."""
    starts = np.linspace(0, length - side, max(1 + (length > side), round(2 * length / side) - 1))
    return [slice(start, start + side) for start in starts.round().astype(int)]
