"""Support for JPEG files that exceed Pillow's process-wide pixel limit, without changing that limit."""

import os
import struct
from io import BytesIO
from typing import IO, cast

from PIL import JpegImagePlugin

_START_OF_SCAN = b"\xff\xda"


class LargeJpegFile(JpegImagePlugin.JpegImageFile):
    """A JPEG of any dimensions. The caller must check `size` before `load`.

    Pillow checks `Image.MAX_IMAGE_PIXELS` while it parses the header, although `draft` decodes as little as
    1/64 of the pixels. It therefore parses a copy of the header that declares 1x1 pixels.
    """

    def _open(self) -> None:
        file = cast(IO[bytes], self.fp)
        size_offsets = _find_size_offsets(file)
        header_length = file.tell()
        file.seek(0)
        header = bytearray(file.read(header_length))
        height, width = struct.unpack_from(">HH", header, size_offsets[0])
        for offset in size_offsets:
            struct.pack_into(">HH", header, offset, 1, 1)
        self.fp = BytesIO(header)
        try:
            super()._open()
        finally:
            self.fp = file
        if not width or not height:
            raise SyntaxError("The JPEG frame header declares no pixels.")
        self._size = width, height


def _find_size_offsets(file: IO[bytes]) -> list[int]:
    """Returns the offset of the dimensions in each frame header, and seeks to the first scan's data."""
    if file.read(3) != b"\xff\xd8\xff":
        raise SyntaxError("The JPEG signature is missing.")
    offsets, marker = [], b"\xff"
    while marker != _START_OF_SCAN and (byte := file.read(1)):
        marker = marker[-1:] + byte
        _, _, handler = JpegImagePlugin.MARKER.get(int.from_bytes(marker), (None, None, None))
        if handler is JpegImagePlugin.SOF:
            offsets.append(file.tell() + 3)  # After the segment length and the sample precision.
        if handler:
            file.seek(max(0, int.from_bytes(file.read(2)) - 2), os.SEEK_CUR)
    return offsets
