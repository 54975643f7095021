"""Input types, high bit depths and unsupported file types."""

import io
import os
import sys
import zipfile

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from keras_vlad.core.errors import ImageError
from keras_vlad.media.image_loading import load_image, load_pil_image
from keras_vlad.media.resize import ResizeRule
from tests.videos import make_numbered_frames, write_video

SCENE = cv2.resize(np.random.default_rng(0).random((6, 8, 3), np.float32), (128, 96))
SCENE = (SCENE - SCENE.min(axis=(0, 1))) / np.ptp(SCENE, axis=(0, 1))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
def test_all_input_types_give_equal_pixels(tmp_path, suffix):
    upright, path, exif = np.uint8(255 * SCENE), tmp_path / f"a.{suffix}", Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(path, exif=exif, quality=95 if suffix != "tif" else None)
    assert np.abs(load_image(path) - upright.astype(int)).mean() < 3
    rule, content = ResizeRule("area", 12, 16), path.read_bytes()
    with path.open("rb") as file, Image.open(path) as image:
        file.read(9)
        for source in 2 * [content, bytearray(content), io.BytesIO(content), file, image]:
            np.testing.assert_array_equal(load_image(source, rule), load_image(path, rule))
        assert file.tell() == 9
        for source in (image.convert("RGB"), load_pil_image(path), load_image(path)):
            np.testing.assert_array_equal(load_image(source), load_image(path))


def test_load_from_pipe():
    read_fd, write_fd = os.pipe()
    with os.fdopen(write_fd, "wb") as file:
        file.write(cv2.imencode(".png", np.full((4, 4), 7, np.uint8))[1].tobytes())
    with os.fdopen(read_fd, "rb") as file:
        assert (load_image(file) == 7).all()


@pytest.mark.parametrize(
    ("source", "message"),
    [(b"\1\2" * 9999, "19,998 bytes"), ("QUJD" * 9999, "as bytes"), (io.StringIO("a"), "binary mode")],
    ids=["bytes", "base64", "text"],
)
def test_in_memory_errors_are_short(source, message):
    with pytest.raises(ImageError, match=message) as error_info:
        load_image(source)
    assert len(str(error_info.value)) < 200


@pytest.mark.parametrize(
    ("dtype", "low", "span", "missing"),
    [
        ("uint16", 29_300, 900, 0),
        ("uint16", 0, 4095, 65_535),
        ("int16", -500, 700, -32_768),
        ("int32", 100_000, 9000, 0),
        ("float32", 285, 15, np.nan),
        ("float32", -5, 30, -3.4e38),
        ("float32", 0.02, 0.1, np.inf),
    ],
)
def test_high_bit_depth_gray_is_stretched(tmp_path, captured_logs, dtype, low, span, missing):
    values = (low + span * SCENE[..., 0]).astype(dtype)
    values[:, :4] = missing
    tifffile.imwrite(tmp_path / "a.tif", values)
    loaded = load_image(tmp_path / "a.tif")
    assert np.abs(loaded[:, 4:, 0] - 255 * SCENE[:, 4:, 0]).mean() < 8
    np.testing.assert_array_equal(load_image(values), loaded)
    assert "a.tif is stretched" in captured_logs()


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_12_bit_color_is_stretched(tmp_path, suffix):
    values = np.uint16(4095 * SCENE)
    cv2.imwrite(tmp_path / f"a.{suffix}", values[..., ::-1])
    assert np.abs(load_image(values) - 255 * SCENE).mean() < 8
    np.testing.assert_array_equal(load_image(tmp_path / f"a.{suffix}"), load_image(values))


def test_full_range_and_8_bit_values_are_not_stretched():
    gray, low_contrast = np.uint16(9000 + 40_000 * SCENE[..., 0]), np.uint8(100 + 20 * SCENE[..., 0])
    np.testing.assert_array_equal(load_image(gray)[..., 0], np.rint(gray / 257))
    for widened in (
        low_contrast * np.uint16(257),
        low_contrast.astype(np.float32),
        low_contrast.astype(np.int32),
    ):
        np.testing.assert_array_equal(load_image(widened)[..., 0], low_contrast)


def test_unsupported_files_report_their_type(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)  # None of them may reach that decoder.
    write_video(tmp_path / "a.mp4", make_numbered_frames(2))
    (tmp_path / "video.jpg").write_bytes((tmp_path / "a.mp4").read_bytes())
    (tmp_path / "a.csv").write_text("path,place\né.jpg,café")
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    (tmp_path / "a.bin").write_bytes(bytes(range(99)))
    (tmp_path / "a.png").touch()
    tifffile.imwrite(tmp_path / "a.tif", SCENE, photometric="rgb")
    tifffile.imwrite(tmp_path / "big.tif", SCENE[..., 0].astype(float), bigtiff=True)
    image = Image.new("RGB", (8, 8))
    for name, image_format in {"a.pdf": "PDF", "a.jp2": "JPEG2000", "a.dng": "TIFF"}.items():
        image.save(tmp_path / name, image_format)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a", "b")
    expected = {
        **dict.fromkeys(["a.mp4", "video.jpg"], "is a video"),
        "a.csv": "is a table",
        "page.jpg": "is a text file",
        "a.bin": r"is a \.bin file",
        "a.png": "is empty",
        "a.tif": "3 bands of 32-bit floating point",
        "big.tif": "64-bit floating point",
        "a.pdf": "is a PDF",
        "a.jp2": "is a .* file",
        "a.dng": "raw file",
        "a.zip": "is a ZIP",
    }
    for name, message in expected.items():
        with pytest.raises(ImageError, match=message) as error_info:
            load_image(tmp_path / name)
        assert "damaged" not in str(error_info.value)
