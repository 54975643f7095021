"""Format detection, size limits and metadata for image files and their bytes."""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import ImageError
from keras_vlad.core.limits import BUFFERED_IMAGE_BYTES, IMAGE_PIXELS, IMAGE_SIDE, JPEG_PIXELS, check_limit
from keras_vlad.media.file_discovery import IMAGE_SUFFIXES
from keras_vlad.media.jpeg import LargeJpegFile

_PILLOW_FORMATS = ("PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "AVIF")
_FORMAT_NAMES = "JPEG, PNG, WebP, TIFF, PGM, BMP, GIF, AVIF or HEIC"
_HEIC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs"}
_RAW_SUFFIXES = (".dng", ".nef", ".nrw", ".cr2", ".cr3", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw")
_PNG_METADATA_MARKERS = (b"eXIf", b"Raw profile type", b"XML:com.adobe.xmp")
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error)


@contextmanager
def open_image(source: StrPath | bytes) -> Iterator[ImageFile.ImageFile]:
    """Opens an image without decoding it. Decoder errors within the context become `ImageError`."""
    with convert_decoder_errors(name := format_source_name(source)), ExitStack() as stack:
        file = BytesIO(source) if isinstance(source, bytes) else stack.enter_context(Path(source).open("rb"))
        image = stack.enter_context(_open_by_signature(file, name))
        pixel_limit = JPEG_PIXELS if image.format in ("JPEG", "HEIF") else IMAGE_PIXELS
        check_limit(name, image.width * image.height, pixel_limit)
        check_limit(name, max(image.size), IMAGE_SIDE)
        yield image


@contextmanager
def convert_decoder_errors(name: str) -> Iterator[None]:
    """Converts decoder exceptions into a `ImageError` whose message includes `name`."""
    try:
        yield
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        if pixel_count := re.search(r"(\d+) pixels", str(error)):
            check_limit(name, int(pixel_count[1]), IMAGE_PIXELS)
        raise ImageError(f"{name} is too large for `PIL.Image.MAX_IMAGE_PIXELS`: {error}") from error
    except MemoryError as error:
        raise ImageError(f"{name} is too large for the available memory. Downscale it first.") from error
    except _DECODING_ERRORS as error:
        reason = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        raise ImageError(f"Cannot read {name}: {reason}.") from error


def format_source_name(source: StrPath | bytes) -> str:
    """Returns a short name for a path or for encoded bytes, for use in messages."""
    if isinstance(source, bytes):
        return f"the in-memory image ({len(source):,} bytes)"
    path = os.fspath(source)
    return path if len(path) < 1000 else f"{path[:40]}... (a str is a path; pass image data as bytes)"


def read_metadata(path: StrPath) -> tuple[dict[str, Any], bytes]:
    """Returns the GPS and Exif IFD tags of an image file by name, and its XMP packet."""
    with open_image(path) as image:
        # Pillow decodes a whole PNG to reach metadata after the pixels, so check first that there is any.
        read_all = image.format != "PNG" or _has_trailing_png_metadata(path)
        exif, tags = image.getexif() if read_all else Image.Image.getexif(image), {}
        for group, names in ((ExifTags.IFD.GPSInfo, ExifTags.GPSTAGS), (ExifTags.IFD.Exif, ExifTags.TAGS)):
            for tag, value in exif.get_ifd(group).items():
                text = value.decode("latin-1") if isinstance(value, bytes) else value
                tags[names.get(tag, "")] = text.strip("\0 ") if isinstance(text, str) else text
        xmp = image.info.get("xmp")
        return tags, xmp if isinstance(xmp, bytes) else b""


def _has_trailing_png_metadata(path: StrPath) -> bool:
    with Path(path).open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 2**17))
        tail = file.read()
    return any(marker in tail for marker in _PNG_METADATA_MARKERS)


def _open_by_signature(file: BinaryIO, name: str) -> ImageFile.ImageFile:
    with suppress(SyntaxError):
        return LargeJpegFile(file)
    file.seek(0)
    prefix = file.read(8192)
    file.seek(0)
    if name.lower().endswith(_RAW_SUFFIXES):  # Pillow would load the embedded thumbnail.
        raise ImageError(f"{name} is a camera raw file. Export it as a JPEG or a TIFF.")
    brands = {prefix[offset : offset + 4] for offset in range(8, min(int.from_bytes(prefix[:4]), 256), 4)}
    if prefix[8:12] == b"WEBP" or (prefix[4:8] == b"ftyp" and brands & {b"avif", b"avis", *_HEIC_BRANDS}):
        check_limit(name, file.seek(0, os.SEEK_END), BUFFERED_IMAGE_BYTES)  # Their decoders read it whole.
        file.seek(0)
    if prefix[4:8] == b"ftyp" and brands & _HEIC_BRANDS:
        from pillow_heif import HeifImageFile  # Slow to import, and rarely needed.

        return HeifImageFile(file)
    try:
        return Image.open(file, formats=_PILLOW_FORMATS)
    except UnidentifiedImageError as error:
        reason = _describe_unsupported_file(file, prefix, Path(name).suffix.lower())
        raise ImageError(f"{name} {reason}.") from error


def _describe_unsupported_file(file: BinaryIO, prefix: bytes, suffix: str) -> str:
    """Returns the error message's predicate, such as "is empty". `prefix` is the file's first bytes."""
    import filetype

    if not prefix:
        return "is empty"
    file_type = filetype.guess(prefix)
    if prefix.startswith(tuple(TiffImagePlugin.PREFIXES)) and (layout := _describe_tiff_layout(file)):
        return f"is a TIFF with an unsupported layout ({layout}). Save it as RGB, or as one band"
    if file_type and file_type.mime.startswith("video/"):
        return "is a video, not an image. `keras_vlad.frames_of` returns its frames"
    if file_type and f".{file_type.extension}" not in IMAGE_SUFFIXES:
        return f"is a {file_type.extension.upper()} file, not a {_FORMAT_NAMES} image"
    if not file_type and all(byte >= 32 or byte in b"\t\n\r" for byte in prefix[:512]):
        return f"is a {'table' if suffix in ('.csv', '.tsv') else 'text file'}, not an image"
    if not file_type and suffix and suffix not in IMAGE_SUFFIXES:
        return f"is a {suffix} file, not a {_FORMAT_NAMES} image"
    return "is damaged" if file_type else f"is damaged, or not a {_FORMAT_NAMES} image"


def _describe_tiff_layout(file: BinaryIO) -> str | None:
    """Returns the sample layout of a TIFF that Pillow cannot open, or `None` if it is damaged."""
    file.seek(0)
    with suppress(*_DECODING_ERRORS, KeyError):
        header = file.read(8)
        tags = TiffImagePlugin.ImageFileDirectory_v2(header + file.read(8) * (header[2] == 43))  # BigTIFF.
        file.seek(tags.next)
        tags.load(file)
        sample_type = {2: "signed integers", 3: "floating point"}.get(tags.get(339, [1])[0], "integers")
        return f"{tags.get(277, 1)} bands of {tags[258][0]}-bit {sample_type}, compression {tags.get(259, 1)}"
    return None
