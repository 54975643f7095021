"""The image loader shared by training, indexing and inference."""

import io
import os
import struct
import threading
from contextlib import nullcontext
from typing import IO, Protocol, runtime_checkable

import numpy as np
from PIL import ExifTags, Image, ImageFile

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import ImageError
from keras_vlad.media.color_conversion import MIN_GRAY_LEVELS, array_to_image, to_rgb, to_uint8
from keras_vlad.media.crops import ImageRegion
from keras_vlad.media.formats import convert_decoder_errors, format_source_name, open_image
from keras_vlad.media.resize import ResizeRule
from keras_vlad.media.video import Frame

ImageInput = StrPath | bytes | IO[bytes] | Image.Image | np.ndarray | Frame
"""An image file's path, bytes or file object; a Pillow image; an RGB array; or a video frame."""

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_REREADABLE_FORMATS = ("JPEG", "MPO", "PNG", "TIFF")
_DRAFT_MARGIN = 1.5  # A JPEG is decoded this much above the target size, so the resize sets the sharpness.
_LARGE_IMAGE_PIXELS = 30_000_000
_LARGE_IMAGE_LOCK = threading.Lock()
_FILE_OBJECT_LOCK = threading.Lock()  # The same open file may be in a batch twice.


@runtime_checkable
class _Readable(Protocol):
    def read(self) -> bytes: ...


def load_image(source: ImageInput, rule: ResizeRule | None = None, *, min_size: int = 1) -> np.ndarray:
    """Loads an image as upright uint8 RGB `(height, width, 3)`, composited over white.

    Args:
        source: The image. An array is `(height, width)` or `(height, width, 1|3|4)`, in 0-255 or uint16.
        rule: Sets the output size, with antialiased bilinear resampling. `None` keeps the size.
        min_size: The minimum length of each side of the result, in pixels.

    Raises:
        ImageError: `source` is missing, damaged, too large, too small, or not an image.
    """
    is_rgb_array = isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] == (3,)
    if isinstance(source, Frame):
        from keras_vlad.media.video_decoding import read_frame  # PyAV is slow to import.

        pixels = read_frame(source, rule)
    elif is_rgb_array and has_target_size(source, rule):
        pixels = np.ascontiguousarray(source)
    else:
        pixels = np.array(load_pil_image(source, rule))
    height, width = pixels.shape[:2]
    if min(height, width) < min_size:
        name = source if isinstance(source, str | os.PathLike | Frame) else "The image"
        raise ImageError(
            f"{name} is too small: the model input would be {height}x{width} pixels, "
            f"and the minimum is {min_size} on each side."
        )
    return pixels


def load_pil_image(source: ImageInput, rule: ResizeRule | None = None) -> Image.Image:
    """Loads an image as `load_image` does, and returns it as a Pillow image."""
    source = make_reloadable(source)
    if isinstance(source, ImageRegion) and not isinstance(source.path, str | os.PathLike):
        return _crop_and_resize(load_pil_image(source.path), source, rule)
    if isinstance(source, str | os.PathLike | bytes):
        return _load_file(source, rule)
    if isinstance(source, Frame):
        return Image.fromarray(load_image(source, rule))
    if isinstance(source, Image.Image):
        with convert_decoder_errors("the Pillow image"):
            with _FILE_OBJECT_LOCK:
                source.load()
            return _crop_and_resize(_to_upright_rgb(source, "the Pillow image"), source, rule)
    return _crop_and_resize(array_to_image(source), source, rule)


def load_downscaled_image(source: ImageInput, min_long_side: int) -> tuple[Image.Image, float]:
    """Loads a Pillow image, decoding a large JPEG at 1/2, 1/4 or 1/8 scale for speed.

    Returns the image, whose long side stays at least `min_long_side`, and the downscale factor.
    """
    if isinstance(source, str | os.PathLike | bytes) and not isinstance(source, ImageRegion):
        with open_image(source) as image:
            width, factor = image.width, max(image.size) // min_long_side
            if image.format == "JPEG" and factor > 1 and not image.info.get("progressive"):
                image.draft(None, (image.width // factor or 1, image.height // factor or 1))
                image.load()
                return _to_upright_rgb(image, format_source_name(source)), width / image.width
    return load_pil_image(source), 1


def make_reloadable(source: ImageInput) -> ImageInput:
    """Returns `source` in a form that can be loaded repeatedly, with the same pixels as its file.

    File objects and Pillow images that are not yet decoded are converted to their bytes.
    """
    if isinstance(source, bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str | bytes | os.PathLike | np.ndarray):
        return source
    with convert_decoder_errors("the open file"), _FILE_OBJECT_LOCK:
        if isinstance(source, ImageFile.ImageFile) and source.tile:  # Pillow has not decoded it yet.
            if source.fp is None:
                raise ValueError("it was closed before Pillow had read its pixels")
            if source.format in _REREADABLE_FORMATS and not (source.decoderconfig or source.tell()):
                return _read_all_bytes(source.fp)
        return _read_all_bytes(source) if isinstance(source, _Readable) else source


def get_upright_size(image: Image.Image) -> tuple[int, int]:
    """Returns the (height, width) of an opened image after applying its EXIF orientation."""
    # Pillow reports a TIFF's size upright already.
    is_transposed = image.format != "TIFF" and _read_orientation(image) in _TRANSPOSED_ORIENTATIONS
    return image.size if is_transposed else (image.height, image.width)


def _read_all_bytes(file: IO[bytes]) -> bytes:
    """Reads `file` from its start. It stays open, and its position is restored if it is seekable."""
    try:
        position = file.tell()
        file.seek(0)
    except OSError, AttributeError:  # It is a pipe or a network stream.
        position = None
    content = file.read() if not isinstance(file, io.TextIOBase) else None
    if not isinstance(content, bytes):
        raise ValueError('it must be opened in binary mode, as by open(path, "rb")')
    if position is not None:
        file.seek(position)
    return content


def _load_file(source: StrPath | bytes, rule: ResizeRule | None) -> Image.Image:
    with open_image(source) as image:
        full_size, is_16_bit = image.size, any(";16" in str(tile.args) for tile in image.tile[:1])
        if rule and image.format == "JPEG" and not isinstance(source, ImageRegion):
            size = rule.compute_size(*get_upright_size(image))
            rule = ResizeRule("fixed", *size)
            width, height = size if _read_orientation(image) in _TRANSPOSED_ORIENTATIONS else size[::-1]
            image.draft(None, (round(width * _DRAFT_MARGIN), round(height * _DRAFT_MARGIN)))
        # A progressive JPEG is buffered at full size, even with `draft`.
        buffer_size = full_size if image.info.get("progressive") else image.size
        with _LARGE_IMAGE_LOCK if buffer_size[0] * buffer_size[1] > _LARGE_IMAGE_PIXELS else nullcontext():
            image.load()
            loaded = _to_upright_rgb(image, format_source_name(source))
            if is_16_bit and image.mode == "RGB" and np.ptp(loaded.getextrema()) < MIN_GRAY_LEVELS:
                loaded = _load_16_bit_color(source) or loaded
            return _crop_and_resize(loaded, source, rule)


def _load_16_bit_color(source: StrPath | bytes) -> Image.Image | None:
    """Loads a 16-bit color file with OpenCV, since Pillow keeps only the upper 8 bits."""
    import cv2

    content = np.frombuffer(source, np.uint8) if isinstance(source, bytes) else np.fromfile(source, np.uint8)
    bgr = cv2.imdecode(content, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    return None if bgr is None else Image.fromarray(to_uint8(bgr[..., ::-1], format_source_name(source)))


def has_target_size(source: ImageInput, rule: ResizeRule | None) -> bool:
    """Returns whether `source` is a non-empty 3D array that `rule` does not resize."""
    if not isinstance(source, np.ndarray) or source.ndim != 3 or not source.size:
        return False
    return not rule or rule.compute_size(*source.shape[:2]) == source.shape[:2]


def _read_orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except SyntaxError, struct.error:  # Damaged EXIF does not affect the pixels.
        return 1


def _to_upright_rgb(image: Image.Image, name: str) -> Image.Image:
    rgb, orientation = to_rgb(image, name), _read_orientation(image)
    if orientation in _TRANSPOSE_BY_ORIENTATION:
        rgb = rgb.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
        rgb.info.clear()  # Otherwise loading it again would apply the orientation twice.
    return rgb


def _crop_and_resize(image: Image.Image, source: ImageInput, rule: ResizeRule | None) -> Image.Image:
    if isinstance(source, ImageRegion):
        image = source.crop_image(image)
        if 0 in image.size:
            raise ImageError(f"Cannot read {source}: its box lies outside the image.")
    if rule is None:
        return image
    return image.resize(rule.compute_size(image.height, image.width)[::-1], Image.Resampling.BILINEAR)
