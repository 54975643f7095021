"""3x3 convolutions with Winograd's algorithm (Lavin and Gray 2016), in standard ONNX operators.

An output tile of 4x4 or 6x6 needs a quarter or a fifth of the multiplications. A network with large feature
maps, such as VGG-16, loops over strips of each map, so that intermediate values stay in the CPU cache. Other
networks process whole maps, and therefore also run in OpenVINO, which cannot load the loops.
"""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from keras_vlad.export.passes import graphs
from keras_vlad.export.passes.graphs import Node, NodeBuilder, Value, get_attribute, get_only_consumer
from keras_vlad.export.passes.winograd_tiling import PixelMatrix, StripLoop

_MIN_CHANNELS = 64  # With fewer, the transforms cost more than the multiplications that they save.
_MIN_PIXELS = 49  # A smaller map has too few tiles to amortize reading kernels of four times the size.
_LARGE_MAP_PIXELS = 100 * 100  # A map of this size does not fit the cache.
_TYPICAL_IMAGE_PIXELS = 240 * 320  # Assumed if the image size is dynamic.
_STRIP_SIZE = 8192  # Tiles times channels in a strip, which then occupies about 2 MB.
_INTERPOLATION_POINTS = {4: (0, 1, -1, 1 / 2, -2), 6: (0, 1, -1, 2, -2, 1 / 2, -1 / 2)}  # By tile size.

type _GetPixels = Callable[[Value], PixelMatrix]


@dataclass(frozen=True)
class _ConvBlock:
    """A convolution, optionally followed by a residual addition, a ReLU and a 2x2 max pool."""

    conv: Node
    residual: Value | None
    has_relu: bool
    has_pool: bool
    output: Value


def apply_winograd(model: ir.Model) -> None:
    """Rewrites each convolution that Winograd's algorithm speeds up, for any batch and image size."""
    graphs.infer_shapes(model)
    pixel_matrices: dict[Value, PixelMatrix] = {}
    op = NodeBuilder()

    def get_pixels(feature_map: Value) -> PixelMatrix:
        if feature_map not in pixel_matrices:
            pixel_matrices[feature_map] = PixelMatrix.from_nchw(op, feature_map)
        return pixel_matrices[feature_map]

    sizes = {node: _estimate_pixel_count(node) for node in model.graph if _is_winograd_faster(node)}
    use_loops = max(sizes.values(), default=0) >= _LARGE_MAP_PIXELS
    for conv in [node for node in model.graph if node in sizes or (use_loops and _is_stem(node, sizes))]:
        block = _match_block(conv)
        if conv in sizes:
            pixels = _build_winograd_block(op, block, get_pixels, sizes[conv], use_loops)
        else:
            pixels = _build_stem_block(op, conv, get_pixels(conv.inputs[0]))
        output = pixels.to_nchw(op)  # Removed as unused, unless another kind of layer consumes it.
        pixel_matrices[output] = pixels
        model.graph.insert_after(block.output.producer(), op.nodes)
        op.nodes.clear()
        graphs.transfer_name(block.output, output)
        block.output.replace_all_uses_with(output)
    graphs.clean_graph(model)


def compute_transforms(tile_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the input, kernel and output transforms `(B, G, A)` of F(`tile_size`, 3).

    `A @ ((G @ kernel) * (B @ values))` correlates `tile_size + 2` values with a kernel of 3.
    """

    def build_vandermonde(term_count: int) -> np.ndarray:  # The last row evaluates at infinity.
        finite_rows = np.vander(_INTERPOLATION_POINTS[tile_size], term_count, increasing=True)
        return np.vstack([finite_rows, np.eye(term_count)[-1]])

    input_transform = np.linalg.inv(build_vandermonde(tile_size + 2)).T
    # Rescaled so that the input transform, which is applied to every pixel, is exact in float32.
    scale = np.array([np.abs(row[np.abs(row) > 1e-9]).min() for row in input_transform])[:, None]
    return (input_transform / scale).round(9), build_vandermonde(3) * scale, build_vandermonde(tile_size).T


def _choose_tiling(filters: int, channels: int, pixel_count: float) -> tuple[int, int]:
    """Returns the `tile_size` and `strip_tiles` of a convolution's `StripLoop`."""
    if max(filters, channels) <= 128:  # Larger tiles save more, but a small map has too few of them.
        return 6 if pixel_count > 32 * 32 else 4, _STRIP_SIZE // max(filters, channels)
    return 4, min(filters, channels)  # Each strip reads all kernels, so large kernels need large strips.


def _build_winograd_block(
    op: NodeBuilder, block: _ConvBlock, get_pixels: _GetPixels, pixel_count: float, use_loops: bool
) -> PixelMatrix:
    conv, source = block.conv, get_pixels(block.conv.inputs[0])
    filters, channels = conv.inputs[1].shape[:2]
    tile_size, strip_tiles = _choose_tiling(filters, channels, pixel_count) if use_loops else (4, None)
    input_transform, kernel_transform, output_transform = compute_transforms(tile_size)
    input_area, output_area = (tile_size + 2) ** 2, tile_size**2
    loop = StripLoop(op, source, tile_size, strip_tiles, tile_major=False)

    # The runtime constant-folds the transformed kernels at load time, so the file does not grow.
    kernels = op.Reshape(op.Transpose(conv.inputs[1], perm=[2, 3, 1, 0]), [9, -1])
    kernels = op.MatMul(np.kron(kernel_transform, kernel_transform), kernels)
    kernels = op.Reshape(kernels, [input_area, channels, filters])

    body = loop.body
    x = _transform_tiles(body, input_transform, loop.gather_tiles(source, border=1))
    x = body.Reshape(x, [input_area, -1, channels])
    if use_loops and channels >= 256:  # The tiles become the right operand, which onnxruntime copies.
        x = body.MatMul(op.Transpose(kernels, perm=[0, 2, 1]), body.Transpose(x, perm=[0, 2, 1]))
        x = body.Reshape(_transform_tiles(body, output_transform, x), [output_area, filters, -1])
        x = body.Transpose(x, perm=[0, 2, 1])
    else:
        x = _transform_tiles(body, output_transform, body.MatMul(x, kernels))
    x = body.Reshape(x, [output_area, -1])
    if block.has_pool:  # Before the bias and the ReLU, which then process a quarter of the values.
        for pair_count in (tile_size // 2, output_area // 4):  # Pairs of rows, then of columns.
            x = body.ReduceMax(body.Reshape(x, [pair_count, 2, -1]), [1], keepdims=0)
    if len(conv.inputs) > 2:
        x = body.Add(x, op.Tile(conv.inputs[2], loop.tile_count))
    if block.residual:
        residual = loop.gather_tiles(get_pixels(block.residual), border=0)
        x = body.Add(x, body.Reshape(residual, [output_area, -1]))
    x = body.Relu(x) if block.has_relu else x
    return loop.collect_output(x, filters, stride=2 if block.has_pool else 1)


def _transform_tiles(op: NodeBuilder, matrix: np.ndarray, tiles: Value) -> Value:
    """Computes `matrix @ tile @ matrix.T` for tiles whose rows and columns are the first two axes."""
    output_size, input_size = matrix.shape
    if input_size <= 6:  # One pass over the values is faster than two, while the Kronecker product is small.
        return op.MatMul(np.kron(matrix, matrix), op.Reshape(tiles, [input_size**2, -1]))
    left_product = op.MatMul(matrix, op.Reshape(tiles, [input_size, -1]))
    return op.MatMul(matrix, op.Reshape(left_product, [output_size, input_size, -1]))


def _build_stem_block(op: NodeBuilder, conv: Node, source: PixelMatrix) -> PixelMatrix:
    """Builds a direct convolution of few channels and its ReLU, as one `MatMul` per 2x2 tile."""
    kernel = graphs.get_weights(conv.inputs[1]).transpose(2, 3, 1, 0)
    channels, filters = kernel.shape[2:]
    matrix = np.zeros((4, 4, channels, 2, 2, filters))
    for i, j in np.ndindex(2, 2):
        matrix[i : i + 3, j : j + 3, :, i, j] = kernel
    loop = StripLoop(op, source, tile_size=2, strip_tiles=512, tile_major=True)
    x = loop.body.Reshape(loop.gather_tiles(source, border=1), [1, -1, 16 * channels])
    x = loop.body.MatMul(x, matrix.reshape(-1, 4 * filters))
    if len(conv.inputs) > 2:
        x = loop.body.Add(x, op.Tile(conv.inputs[2], [4]))
    return loop.collect_output(loop.body.Relu(x), filters)


def _match_block(conv: Node) -> _ConvBlock:
    output, residual = conv.outputs[0], None
    add = get_only_consumer(output, "Add")
    if add and all(
        x.shape and x.shape[1:2] == output.shape[1:2] and 1 not in x.shape and graphs.get_constant(x) is None
        for x in add.inputs
    ):
        output, residual = add.outputs[0], add.inputs[1 if add.inputs[0] is output else 0]
    if relu := get_only_consumer(output, "Relu"):
        output = relu.outputs[0]
    pool = get_only_consumer(output, "MaxPool")
    is_2x2 = pool and get_attribute(pool, "kernel_shape") == get_attribute(pool, "strides") == (2, 2)
    if pool and is_2x2 and graphs.is_plain_pool(pool) and not residual:
        return _ConvBlock(conv, None, bool(relu), has_pool=True, output=pool.outputs[0])
    return _ConvBlock(conv, residual, bool(relu), has_pool=False, output=output)


def _is_same_3x3_conv(node: Node) -> bool:
    """Returns whether `node` is an ungrouped, undilated float32 3x3 convolution that keeps the map's size."""
    if node.op_type != "Conv" or (kernel := graphs.get_constant(node.inputs[1])) is None:
        return False
    pads, auto_pad = get_attribute(node, "pads"), get_attribute(node, "auto_pad", "")
    return (
        kernel.shape[2:] == (3, 3)
        and kernel.dtype == np.float32
        and get_attribute(node, "group", 1) == 1
        and get_attribute(node, "strides", (1, 1)) == get_attribute(node, "dilations", (1, 1)) == (1, 1)
        and (pads == (1, 1, 1, 1) or auto_pad.startswith("SAME"))
    )


def _is_winograd_faster(node: Node) -> bool:
    if not _is_same_3x3_conv(node):
        return False
    # In a bottleneck, between two 1x1 convolutions, the layout changes cost all that the rewrite saves.
    neighbors = [far for near in node.predecessors() for far in near.predecessors()]
    neighbors += [far for near in node.successors() for far in near.successors()]
    if [get_attribute(neighbor, "kernel_shape") for neighbor in neighbors] == [(1, 1), (1, 1)]:
        return False
    return min(node.inputs[1].shape[:2]) >= _MIN_CHANNELS and _estimate_pixel_count(node) >= _MIN_PIXELS


def _estimate_pixel_count(conv: Node) -> float:
    """Returns the output pixels per image. For a dynamic size, divides a typical image by the strides."""
    sides = (conv.outputs[0].shape or [None] * 4)[2:]
    if all(isinstance(side, int) for side in sides):
        return math.prod(sides)
    pixel_count, node = float(_TYPICAL_IMAGE_PIXELS), conv
    while node:
        pixel_count /= math.prod(get_attribute(node, "strides", ()))
        node = next(iter(node.predecessors()), None)
    return pixel_count


def _is_stem(node: Node, winograd_convs: Container[Node]) -> bool:
    """Returns whether `node` convolves color channels and feeds, through a ReLU, one of `winograd_convs`."""
    if not _is_same_3x3_conv(node) or node.inputs[1].shape[1] > 4:
        return False
    relu = get_only_consumer(node.outputs[0], "Relu")
    return bool(relu and get_only_consumer(relu.outputs[0], "Conv") in winograd_convs)
