"""Upper bounds on inputs. Readers check them before they allocate. docs/data.md lists them."""

import struct
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import ImageError, InputError


@dataclass(frozen=True)
class Limit:
    """An inclusive upper bound, with the unit, the advice and the class of the error for exceeding it."""

    maximum: int
    unit: str
    advice: str
    error_type: type[InputError] = InputError


_DOWNSCALE_IMAGE = "Downscale the image."
_SPLIT_VIDEO = "Split the video, or remux it if its timestamps are wrong."
_SHRINK_MODEL = "Save the weights without optimizer state, or use a smaller model."
_SPLIT_TABLE = "Split the file, or remove unused rows and columns."

JPEG_PIXELS = Limit(250_000_000, "pixels", _DOWNSCALE_IMAGE, ImageError)
IMAGE_PIXELS = Limit(178_956_970, "pixels", _DOWNSCALE_IMAGE, ImageError)  # Pillow's default.
IMAGE_SIDE = Limit(65_535, "pixels per side", _DOWNSCALE_IMAGE, ImageError)
BUFFERED_IMAGE_BYTES = Limit(10**9, "bytes", "Convert the image to JPEG.", ImageError)
VIDEO_PIXELS = Limit(150_000_000, "pixels per frame", "Downscale the video.", ImageError)
VIDEO_FRAMES = Limit(6_000_000, "frames", _SPLIT_VIDEO, ImageError)
VIDEO_SECONDS = Limit(31 * 24 * 3600, "seconds", _SPLIT_VIDEO, ImageError)
TRACK_BYTES = Limit(250 * 10**6, "bytes", "Trim the track to the time range of the recording.")
TABLE_BYTES = Limit(10**9, "bytes", _SPLIT_TABLE)
TABLE_LINES = Limit(5_000_000, "lines", _SPLIT_TABLE)
TABLE_CELLS = Limit(60_000_000, "cells", _SPLIT_TABLE)
BENCHMARK_MAT_BYTES = Limit(250 * 10**6, "bytes", "Save only the required variables, or use a CSV table.")
XMP_BYTES = Limit(32 * 10**6, "bytes", "Remove the edit history and masks from the XMP data.")
VECTOR_BYTES = Limit(8 * 10**9, "bytes", "Save a subset of the vectors.")
MODEL_BYTES = Limit(3 * 10**9, "bytes", _SHRINK_MODEL)  # Keras needs up to five times this much memory.
CHECKPOINT_BYTES = Limit(8 * 10**9, "bytes", _SHRINK_MODEL)
ONNX_BYTES = Limit(2**31 - 1, "bytes", "Export a smaller model.")  # The protobuf maximum.
DETECTOR_BYTES = Limit(100 * 10**6, "bytes", "Pass a YuNet .onnx file as the detector.")

_HEADER_ERRORS = (
    OSError,
    ValueError,
    RuntimeError,
    ImportError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)
_HDF5_SIGNATURE = b"\x89HDF"
_MAT_HEADER_BYTES = 128
_MAT_COMPRESSED_TYPE = 15


def check_limit(name: StrPath, value: int, limit: Limit) -> None:
    """Raises `limit.error_type` if `value`, a measurement of the input `name`, exceeds `limit.maximum`."""
    if value > limit.maximum:
        raise limit.error_type(
            f"{name} is too large: {value:,} {limit.unit}, and the limit is {limit.maximum:,}. {limit.advice}"
        )


def check_file_size(path: StrPath, limit: Limit) -> None:
    """Checks the size on disk, then the decompressed size that a ZIP, MATLAB or HDF5 file declares.

    A missing or corrupt file passes, so that its reader reports the specific error.
    """
    file_size = decompressed_size = 0
    with suppress(OSError):
        file_size = Path(path).stat().st_size
    check_limit(path, file_size, limit)
    if file_size:  # Reading the header of a pipe would consume it.
        with suppress(*_HEADER_ERRORS):
            decompressed_size = _read_decompressed_size(Path(path))
    check_limit(f"The decompressed content of {path}", decompressed_size, limit)


def _read_decompressed_size(path: Path) -> int:
    """Returns the total that the headers declare, or 0 for a format without compression."""
    with path.open("rb") as file:
        header = file.read(_MAT_HEADER_BYTES)
    if header.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            return sum(member.file_size for member in archive.infolist())
    if header.startswith(_HDF5_SIGNATURE):
        return _read_hdf5_size(path)
    if header[-4:] in (b"\0\1IM", b"\1\0MI"):  # The version and byte order of a Level 5 MAT-file.
        return _read_mat_size(path, "<" if header.endswith(b"IM") else ">")
    return 0


def _read_hdf5_size(path: Path) -> int:
    import h5py  # Only Keras weights are HDF5, and a serving installation lacks h5py.

    sizes: list[int] = []
    with h5py.File(path) as file:
        file.visititems(lambda _, node: sizes.append(getattr(node, "nbytes", 0)))
    return sum(sizes)


def _read_mat_size(path: Path, byte_order: str) -> int:
    """Sums the byte counts in the variables' tags. A compressed variable starts with its own tag."""
    tag, total_size = struct.Struct(f"{byte_order}II"), 0
    with path.open("rb") as file:
        offset = file.seek(_MAT_HEADER_BYTES)
        while len(prefix := file.read(1024)) > tag.size:
            data_type, size = tag.unpack_from(prefix)
            if not size:
                break
            offset = file.seek(offset + tag.size + size)
            if data_type == _MAT_COMPRESSED_TYPE:
                _, size = tag.unpack(zlib.decompressobj().decompress(prefix[tag.size :], tag.size))
            total_size += size
    return total_size
