"""Feature maps as matrices with one row per pixel, and a `Scan` that reads them as strips of tiles.

A layer leaves its pixels in the order of its last `MatMul`, and the next layer's `Gather` indexes that order,
so nothing is transposed between layers. All indices are computed in the graph, for any image size.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from keras_vlad.export.passes.graphs import NodeBuilder, Value

_PADDING_OFFSET = -(2**40)
"""An index that includes this offset is clipped to -1, which selects the row of zeros."""


@dataclass(frozen=True)
class PixelMatrix:
    """A feature map whose pixel `(n, y, x)` is `rows[y_offsets[n, y] + x_offsets[x]]`. `rows[-1]` is zero."""

    rows: Value
    y_offsets: Value
    x_offsets: Value

    @classmethod
    def from_nchw(cls, op: NodeBuilder, feature_map: Value) -> Self:
        """Converts from `(batch, channels, height, width)`."""
        nhwc = op.Transpose(feature_map, perm=[0, 2, 3, 1])
        batch, height, width = (_get_dim(op, nhwc, axis) for axis in range(3))
        rows = op.Flatten(nhwc, axis=3)
        y_offsets = op.Reshape(op.Range(0, _get_dim(op, rows, 0), width), _make_shape(op, batch, height))
        zero_row = op.Expand(0.0, _make_shape(op, 1, _get_dim(op, nhwc, 3)))
        return cls(op.Concat(rows, zero_row, axis=0), y_offsets, op.Range(0, width, 1))

    def to_nchw(self, op: NodeBuilder) -> Value:
        """Converts to `(batch, channels, height, width)`."""
        indices = op.Add(op.Unsqueeze(self.y_offsets, [2]), self.x_offsets)
        return op.Transpose(op.Gather(self.rows, indices), perm=[0, 3, 1, 2])


class StripLoop:
    """A `Scan` over the strips of a feature map. A strip is several bands; a band is one row of tiles.

    Call `gather_tiles`, add nodes with `body`, then call `collect_output`.

    Args:
        op: The builder for the nodes outside the loop.
        source: A feature map of the size to iterate over.
        tile_size: The side of a tile, in pixels.
        strip_tiles: The approximate number of tiles per strip. `None` processes the whole map with no loop.
        tile_major: Whether the layout is `(tile, y, x, channel)` rather than `(y, x, tile, channel)`.
    """

    def __init__(
        self, op: NodeBuilder, source: PixelMatrix, tile_size: int, strip_tiles: int | None, tile_major: bool
    ) -> None:
        self.body = NodeBuilder() if strip_tiles else op
        self._op, self._tile_size, self._tile_major = op, tile_size, tile_major
        self._height, self._width = _get_dim(op, source.y_offsets, 1), _get_dim(op, source.x_offsets, 0)
        self._bands_per_image = _ceil_div(op, self._height, tile_size)
        self._tiles_per_band = _ceil_div(op, self._width, tile_size)
        self._band_count = op.Mul(_get_dim(op, source.y_offsets, 0), self._bands_per_image)
        self._strip_count: Value = 1
        if strip_tiles:
            max_bands = _ceil_div(op, strip_tiles, self._tiles_per_band)
            self._strip_count = _ceil_div(op, self._band_count, max_bands)
        self._bands_per_strip = _ceil_div(op, self._band_count, self._strip_count)
        self._tiles_per_strip = op.Mul(self._bands_per_strip, self._tiles_per_band)
        self.tile_count = _make_shape(op, self._tiles_per_strip)
        self._scan_inputs: dict[Value, Value] = {}

    def gather_tiles(self, source: PixelMatrix, *, border: int) -> Value:
        """Returns the current strip's tiles of `source`, each extended by `border` pixels on every side."""
        op, span = self._op, self._tile_size + 2 * border
        y = op.Reshape(self._split_windows(source.y_offsets, self._height, border), [-1, span])
        padding_bands = op.Sub(op.Mul(self._strip_count, self._bands_per_strip), self._band_count)
        y = op.Pad(y, _make_shape(op, 0, 0, padding_bands, 0), _PADDING_OFFSET)
        y = op.Reshape(y, _make_shape(op, self._strip_count, -1, 1, span, 1))
        x = op.Reshape(self._split_windows(source.x_offsets, self._width, border), [1, -1, 1, span])
        if not self._tile_major:
            y, x = op.Transpose(y, perm=[0, 3, 4, 1, 2]), op.Transpose(x, perm=[2, 3, 0, 1])
        if self.body is not op:
            body_input = ir.val(None, ir.DataType.INT64)
            self._scan_inputs[body_input], y = y, body_input
        return self.body.Gather(source.rows, self.body.Clip(self.body.Add(y, x), -1))

    def collect_output(self, tiles: Value, channels: int, *, stride: int = 1) -> PixelMatrix:
        """Ends the loop. `tiles` has the layout of `gather_tiles`, downsampled by `stride`."""
        op, side = self._op, self._tile_size // stride
        rows = self.body.Concat(self.body.Reshape(tiles, [-1, channels]), np.zeros((1, channels)), axis=0)
        if self._scan_inputs:
            rows.dtype = ir.DataType.FLOAT
            body = ir.Graph(list(self._scan_inputs), [rows], nodes=self.body.nodes, name="strip")
            strips = op.Scan(*self._scan_inputs.values(), body=body, num_scan_inputs=len(self._scan_inputs))
            rows = op.Reshape(strips, [-1, channels])

        tile_step, pixel_step = (side * side, 1) if self._tile_major else (1, self._tiles_per_strip)
        y, x = (op.Range(0, op.Div(length, stride), 1) for length in (self._height, self._width))
        first_bands = op.Unsqueeze(op.Range(0, self._band_count, self._bands_per_image), [1])
        band = op.Add(first_bands, op.Div(y, side))
        strip_step = op.Add(op.Mul(self._tiles_per_strip, side * side), 1)
        strip_offsets = op.Mul(op.Div(band, self._bands_per_strip), strip_step)
        band_offsets = op.Mul(op.Mod(band, self._bands_per_strip), op.Mul(self._tiles_per_band, tile_step))
        line_offsets = op.Mul(op.Mod(y, side), op.Mul(pixel_step, side))
        x_offsets = op.Add(op.Mul(op.Div(x, side), tile_step), op.Mul(op.Mod(x, side), pixel_step))
        return PixelMatrix(rows, op.Add(op.Add(strip_offsets, band_offsets), line_offsets), x_offsets)

    def _split_windows(self, offsets: Value, length: Value, border: int) -> Value:
        """Splits `(..., length)` into overlapping windows `(..., tiles, tile_size + 2 * border)`."""
        op, size = self._op, self._tile_size
        indices = op.Add(op.Unsqueeze(op.Range(0, length, size), [1]), np.arange(size + 2 * border))
        return op.Gather(op.Pad(offsets, [border, size], _PADDING_OFFSET, [-1]), indices, axis=-1)


def _get_dim(op: NodeBuilder, value: Value, axis: int) -> Value:
    return op.Gather(op.Shape(value), axis)


def _make_shape(op: NodeBuilder, *dims: Value | int) -> Value:
    return op.Concat(*(op.Unsqueeze(dim, [0]) for dim in dims), axis=0)


def _ceil_div(op: NodeBuilder, dividend: Value | int, divisor: Value | int) -> Value:
    return op.Div(op.Sub(op.Add(dividend, divisor), 1), divisor)
