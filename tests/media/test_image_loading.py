import io
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import transform

from keras_vlad.core.errors import ImageError
from keras_vlad.media.crops import FACE_LANDMARKS, AlignedFace, Crop
from keras_vlad.media.formats import open_image
from keras_vlad.media.image_loading import get_upright_size, load_image
from keras_vlad.media.resize import ResizeRule

HEIC = Path(__file__).parents[1] / "stored" / "quarters_sideways.heic"

# Maps an upright image to the stored pixels, by EXIF orientation.
INVERSE_ORIENTATIONS = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def make_smooth_image(height=48, width=64):
    coarse = np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def compute_mean_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(int) - expected).mean()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", INVERSE_ORIENTATIONS)
def test_every_orientation_loads_upright(tmp_path, orientation, suffix):
    upright, path = make_smooth_image(192, 256), tmp_path / f"a.{suffix}"
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(INVERSE_ORIENTATIONS[orientation](upright)).save(path, exif=exif, lossless=True)
    assert compute_mean_error(load_image(path), upright) < 2
    downscaled = cv2.resize(upright, (32, 24), interpolation=cv2.INTER_AREA)
    assert compute_mean_error(load_image(path, ResizeRule("area", 24, 32)), downscaled) < 3
    with open_image(path) as image:
        assert get_upright_size(image) == (192, 256)


@pytest.mark.parametrize(
    ("mode", "name", "options"),
    [
        ("RGB", "a.jpg", {"progressive": True}),
        ("CMYK", "a.jpg", {}),
        ("CMYK", "a.tif", {}),
        ("L", "a.jpg", {}),
        ("L", "a.pgm", {}),
        ("LA", "a.png", {}),
        ("RGBA", "a.webp", {"lossless": True}),
        ("P", "a.gif", {}),
        ("RGB", "a.bmp", {}),
        ("RGB", "really_png.jpg", {"format": "PNG"}),
    ],
)
def test_color_modes_and_formats(tmp_path, mode, name, options):
    image = Image.fromarray(make_smooth_image())
    image = image.quantize() if mode == "P" else image.convert(mode)
    image.save(tmp_path / name, quality=95, **options)
    if mode == "P":  # GIF is lossless. Comparing with the RGB source would measure Pillow's quantizer.
        palette = np.reshape(image.getpalette(), (-1, 3))
        np.testing.assert_array_equal(load_image(tmp_path / name), palette[np.asarray(image)])
        return
    expected = (
        np.dstack([make_smooth_image() @ [0.299, 0.587, 0.114]] * 3)
        if mode.startswith("L")
        else make_smooth_image()
    )
    assert compute_mean_error(load_image(tmp_path / name), expected) < 6


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bits_are_scaled_not_clipped(tmp_path, suffix):
    gray = make_smooth_image()[..., 0]
    cv2.imwrite(tmp_path / f"a.{suffix}", gray.astype(np.uint16) * 257)
    np.testing.assert_array_equal(load_image(tmp_path / f"a.{suffix}"), np.dstack([gray] * 3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exif", [b"garbage!", b"II*\0", b"II*\0\xff\xff\xff\x7f"])
def test_damaged_exif_is_ignored(tmp_path, exif):
    Image.fromarray(make_smooth_image()).save(tmp_path / "a.jpg", exif=b"Exif\0\0" + exif, dpi=(72, 72))
    assert load_image(tmp_path / "a.jpg").shape == (48, 64, 3)


def test_heic_loads_upright_under_any_name(tmp_path):
    (tmp_path / "a.jpg").write_bytes(HEIC.read_bytes())
    for path in (HEIC, tmp_path / "a.jpg"):
        quadrants = load_image(path)[16::32, 24::48]
        assert (
            compute_mean_error(
                quadrants, np.array([[[220, 30, 30], [30, 220, 30]], [[30, 30, 220], [250] * 3]])
            )
            < 4
        )


def assert_equals_opencv_over_white(path, *, tolerance=1.5, has_transparent_gray=False):
    raw = cv2.imread(path, cv2.IMREAD_UNCHANGED)
    values = np.atleast_3d(raw / np.iinfo(raw.dtype).max)
    alpha = values[..., 3:] if values.shape[2] == 4 else 1
    expected = np.broadcast_to(values[..., 2::-1] * alpha + 1 - alpha, (*raw.shape[:2], 3)) * 255
    actual = load_image(path)
    if has_transparent_gray:  # OpenCV ignores it.
        expected = np.where(actual == 255, 255, expected)
    assert np.abs(actual - expected).max() <= tolerance, path.name


def test_pngsuite_equals_opencv_over_white(real_data):
    paths = sorted((real_data / "formats/pngsuite").glob("*.png"))
    assert len(paths) > 150
    for path in paths:
        assert_equals_opencv_over_white(path, has_transparent_gray=path.stem in ("tbbn0g04", "tbwn0g16"))


@pytest.mark.parametrize(
    ("color_type", "channel_count", "bit_depth"),
    [
        *((0, 1, bit_depth) for bit_depth in (1, 2, 4, 8, 16)),
        *((3, 1, bit_depth) for bit_depth in (1, 2, 4, 8)),
        *((*layout, bit_depth) for layout in [(2, 3), (4, 2), (6, 4)] for bit_depth in (8, 16)),
    ],
)
def test_every_png_pixel_format_equals_opencv_over_white(tmp_path, color_type, channel_count, bit_depth):
    rng, side = np.random.default_rng(0), 16
    chunks = {b"IHDR": struct.pack(">IIBBxxx", side, side, bit_depth, color_type)}
    if color_type == 3:  # A palette with alpha.
        chunks |= {b"PLTE": rng.bytes(3 * 2**bit_depth), b"tRNS": rng.bytes(2**bit_depth)}
    scanlines = [b"\0" + rng.bytes(side * channel_count * bit_depth // 8) for _ in range(side)]
    chunks |= {b"IDAT": zlib.compress(b"".join(scanlines)), b"IEND": b""}
    with (tmp_path / "a.png").open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for name, content in chunks.items():
            file.write(len(content).to_bytes(4) + name + content + zlib.crc32(name + content).to_bytes(4))
    # Truncating 16-bit color and alpha costs up to one level each, and compositing rounds.
    assert_equals_opencv_over_white(tmp_path / "a.png", tolerance=2.5 if bit_depth == 16 else 0.5 + 1e-6)


def test_file_and_array_resize_identically(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "a.jpg")
    rule = ResizeRule("fixed", 240, 320)
    from_file = load_image(tmp_path / "a.jpg", rule)
    np.testing.assert_array_equal(from_file, load_image(np.asarray(Image.open(tmp_path / "a.jpg")), rule))
    assert from_file.std() < 0.5 * noise.std()  # Antialiased.


def test_arrays_of_other_types_and_channels():
    rgb = make_smooth_image()
    for array in (rgb.astype(float), rgb.astype(np.int64), rgb * np.uint16(257), Image.fromarray(rgb)):
        np.testing.assert_array_equal(load_image(array), rgb)
    for mono in (rgb[..., 0], rgb[..., :1]):
        np.testing.assert_array_equal(load_image(mono), rgb[..., [0, 0, 0]])
    assert (load_image(np.dstack([rgb, np.zeros_like(rgb[..., 0])])) == 255).all()
    assert not load_image(np.zeros((8, 8, 3))).any()


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (make_smooth_image() / 255, "Multiply 0-1 values by 255"),
        (make_smooth_image() - 128.0, "0-255"),
        (make_smooth_image() * 2.0, "0-255"),
        (make_smooth_image() * np.nan, "0-255"),
        (make_smooth_image().transpose(2, 0, 1), "channels first"),
        (make_smooth_image()[None], "shape"),
        (np.zeros((0, 4, 3)), "shape"),
        (None, "NoneType"),
    ],
)
def test_ambiguous_arrays_are_rejected(array, message):
    with pytest.raises(ImageError, match=message):
        load_image(array)


def test_min_size_error_reports_sizes():
    with pytest.raises(ImageError, match=r"8x64 pixels.*minimum is 16"):
        load_image(make_smooth_image(8), min_size=16)


def test_errors_include_file_name(tmp_path):
    Image.fromarray(make_smooth_image(200, 200)).save(tmp_path / "complete.jpg")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "complete.jpg").read_bytes()[:2000])
    (tmp_path / "truncated.heic").write_bytes(HEIC.read_bytes()[:-200])
    (tmp_path / "empty.png").touch()
    (tmp_path / "program.jpg").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n")
    (tmp_path / "directory.jpg").mkdir()
    for name in (
        "truncated.jpg",
        "truncated.heic",
        "empty.png",
        "program.jpg",
        "directory.jpg",
        "missing.jpg",
    ):
        with pytest.raises(ImageError, match=name):
            load_image(tmp_path / name)


@given(
    st.sampled_from(["JPEG", "PNG", "TIFF", "WEBP", "BMP", "PPM"]), st.integers(0, 200), st.binary(max_size=8)
)
@pytest.mark.filterwarnings("ignore")
def test_corrupted_file_loads_or_raises_library_error(tmp_path_factory, image_format, start, noise):
    buffer, path = io.BytesIO(), tmp_path_factory.getbasetemp() / "damaged"
    Image.fromarray(make_smooth_image()).save(buffer, image_format)
    path.write_bytes(buffer.getvalue()[:start] + noise + buffer.getvalue()[start + 4 :])
    try:
        assert load_image(path, ResizeRule("fixed", 8, 8)).shape == (8, 8, 3)
    except ImageError as error:
        assert "damaged" in str(error)


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_pixel_limits_apply_before_allocation(tmp_path):
    def write_oversized_header(name, side):
        """Writes a small file whose header declares `side` pixels square."""
        Image.new("L", (16, 16), 128).save(tmp_path / name)
        raw = bytearray((tmp_path / name).read_bytes())
        if name.endswith("png"):
            raw[16:24] = struct.pack(">II", side, side)
            raw[29:33] = struct.pack(">I", zlib.crc32(raw[12:29]))
        else:
            struct.pack_into(">HH", raw, raw.index(b"\xff\xc0") + 5, side, side)
        (tmp_path / name).write_bytes(raw)
        return tmp_path / name

    script = """
import resource, sys
from keras_vlad.media.image_loading import ImageError, ResizeRule, load_image
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
for path in sys.argv[1:]:
    try:
        print(load_image(path, ResizeRule("fixed", 48, 64)).shape)
    except ImageError as error:
        print(error)
"""
    files = [
        write_oversized_header("phone.jpg", 15_000),
        write_oversized_header("huge.jpg", 60_000),
        write_oversized_header("huge.png", 60_000),
    ]
    output = subprocess.check_output([sys.executable, "-c", script, *files], text=True).splitlines()
    assert output[0] == "(48, 64, 3)"
    assert "huge.jpg is too large: 3,600,000,000 pixels, and the limit is 250,000,000" in output[1]
    assert "huge.png is too large: 3,600,000,000 pixels, and the limit is 178,956,970" in output[2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("pillow_limit", [100, 2000])  # Pillow raises at 100 and warns at 2000.
@pytest.mark.parametrize("padding", [b"", b"\xff\xff", b"junk\xff\0"])
def test_jpeg_ignores_and_preserves_pillow_pixel_limit(monkeypatch, pillow_limit, padding):
    buffer = io.BytesIO()
    Image.fromarray(make_smooth_image()).save(buffer, "JPEG", comment=b"\xff\xc0\xff\xda")
    expected = np.asarray(Image.open(buffer))
    content = buffer.getvalue().replace(b"\xff\xdb", padding + b"\xff\xdb", 1)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    np.testing.assert_array_equal(load_image(content), expected)
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


def test_crop(tmp_path):
    Image.fromarray(make_smooth_image()).save(tmp_path / "a.png")
    np.testing.assert_array_equal(
        load_image(Crop(tmp_path / "a.png", (8, -5, 40.2, np.inf))), make_smooth_image()[:, 8:40]
    )
    with pytest.raises(ImageError, match="outside the image"):
        load_image(Crop(tmp_path / "a.png", (100, 100, 120, 120)))


@pytest.mark.parametrize("scale", [0.7, 1.5, 3.2])
def test_alignment_equals_scikit_image(tmp_path, scale):
    image = np.tile(make_smooth_image(160, 160), (3, 3, 1))
    image = cv2.GaussianBlur(image, (0, 0), 4)
    Image.fromarray(image).save(tmp_path / "a.png")
    pose = transform.SimilarityTransform(scale=scale, rotation=0.2, translation=(90, 20))
    landmarks = pose(FACE_LANDMARKS) + np.random.default_rng(0).normal(0, 2, (5, 2))
    fit = transform.estimate_transform("similarity", landmarks, np.array(FACE_LANDMARKS))
    expected = transform.warp(image, fit.inverse, output_shape=(112, 112), preserve_range=True)
    assert (
        compute_mean_error(load_image(AlignedFace(tmp_path / "a.png", tuple(landmarks.ravel()))), expected)
        < 0.7
    )
