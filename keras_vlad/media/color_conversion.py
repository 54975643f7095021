"""Conversion of arrays and images of any bit depth or color mode to 8-bit RGB."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from keras_vlad.core.errors import ImageError
from keras_vlad.core.log import log_info
from keras_vlad.media.formats import convert_decoder_errors

MIN_GRAY_LEVELS = 64
"""A high-bit-depth image that would span fewer of the 256 gray levels is contrast-stretched."""

_RANGE_PERCENTILES = (0.5, 99.5)  # These exclude dead and hot pixels.
_SAMPLE_SIZE = 2**18
_STANDARD_WHITE_LEVELS = (1, 255, 65535)
_MAX_LOG_COUNT = 5
_log_counts: Counter[object] = Counter()


def array_to_image(array: object) -> Image.Image:
    """Converts an array to an RGB image. An ambiguous shape or value range raises `ImageError`."""
    pixels = np.asarray(array)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "buif" or not pixels.size:
        raise ImageError(
            "An image must be a path, bytes, an open file, a Pillow image or a (height, width, 3) array. "
            f"Received: {type(array).__name__} of shape {pixels.shape} and dtype {pixels.dtype}."
        )
    if pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ImageError(
            f"An image array must be channels last: (height, width, 3). Received: shape {pixels.shape}. "
            "For channels first, pass `array.transpose(1, 2, 0)`."
        )
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if pixels.dtype.kind == "b":
        pixels = pixels * np.uint8(255)
    if pixels.dtype != np.uint8 and (pixels.ndim == 2 or pixels.dtype.str[1:] == "u2"):
        with convert_decoder_errors("the array"):
            pixels = to_uint8(pixels, "the array")
    elif pixels.dtype != np.uint8:
        low, high = pixels.min(), pixels.max()
        if not (low >= 0 and high < 255.5) or 0 < high <= 1.001:
            raise ImageError(
                f"Pixels must be in 0-255 (0-65535 as uint16). Received: {pixels.dtype} from {low:.4g} to "
                f"{high:.4g}. Multiply 0-1 values by 255, and leave normalization to the model."
            )
        pixels = np.rint(pixels).astype(np.uint8)
    return to_rgb(Image.fromarray(pixels), "the array")


def to_rgb(image: Image.Image, name: str) -> Image.Image:
    """Converts `image` to RGB, composited over white. `name` identifies it in messages."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip high-bit-depth gray values at 255.
        values = np.asarray(image)
        gray = to_uint8(values, name)
        gray[values == image.info.get("transparency", np.nan)] = 255
        image = Image.fromarray(gray)
    if image.has_transparency_data:
        layer, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def to_uint8(values: np.ndarray, name: str) -> np.ndarray:
    """Scales pixels to uint8: from the dtype's range if they fill it, and otherwise from their own range.

    The range of integers is 0-65535, and that of floats is 0-1 or 0-255. NaN becomes black.
    The first few contrast-stretched images of each directory are logged by `name`.
    """
    step = math.isqrt(values.size // _SAMPLE_SIZE) + 1
    sample = values[::step, ::step].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        raise ValueError("it contains no finite value")
    low, high = _estimate_range(sample, is_float=values.dtype.kind == "f")
    if low or high not in _STANDARD_WHITE_LEVELS:
        _log_counts[key := (Path(name).parent, values.dtype)] += 1
        if _log_counts[key] <= _MAX_LOG_COUNT:
            note = " Similar images are not logged." if _log_counts[key] == _MAX_LOG_COUNT else ""
            log_info(f"For contrast, {name} is stretched from its own range, {low:.5g} to {high:.5g}.{note}")
    with np.errstate(over="ignore"):  # GIS programs mark missing pixels with the minimum float.
        scaled = (values.astype(np.float32) - np.float32(low)) * np.float32(255 / (high - low))
    return np.rint(np.nan_to_num(scaled)).clip(0, 255).astype(np.uint8)


def _estimate_range(sample: np.ndarray, *, is_float: bool) -> tuple[float, float]:
    """Returns the black and white levels of a sample of pixel values."""
    minimum, maximum = sample.min(), sample.max()
    white = 65535 if not is_float else 1 if maximum <= 1 else 255
    if minimum >= 0 and white > 1:  # 8-bit values stored in a wider dtype are preserved.
        for step in (1, 257):
            if maximum <= 255 * step and not (sample % step).any():
                return 0, 255 * step
    # The lowest and highest value often mark missing or saturated pixels, however many those are.
    inner = sample[(sample > minimum) & (sample < maximum)]
    low, high = np.percentile(inner, _RANGE_PERCENTILES) if inner.size else (minimum, maximum)
    if low == high:
        low, high = minimum, maximum
    fills_range = low >= 0 and high <= white and (high - low) * 255 >= MIN_GRAY_LEVELS * white
    return (0, white) if fills_range or low == high else (low, high)
