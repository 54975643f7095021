import pytest
from PIL import Image

from keras_vlad.data import places


@pytest.fixture
def write_images(tmp_path):
    """Writes 8x8 images under `tmp_path`, with a `gps` fix or raw GPS `tags`, and returns `tmp_path`."""

    def write(*names, gps=None, tags=None, **options):
        exif = Image.Exif()
        if gps:
            latitude, longitude = ((abs(angle) // 1, abs(angle) % 1 * 60, 0.0) for angle in gps)
            exif[0x8825] = {1: "NS"[gps[0] < 0], 2: latitude, 3: "EW"[gps[1] < 0], 4: longitude}
        if tags:
            exif[0x8825] = tags
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (8, 8)).save(tmp_path / name, exif=exif, **options)
        return tmp_path

    return write


@pytest.fixture
def load_table(write_images):
    """Loads a directory of three images whose table contains `text`."""

    def load(text, encoding="utf-8"):
        directory = write_images("a.jpg", "sub/b, é.jpg", "c.jpg")
        (directory / "images.csv").write_bytes(text.encode(encoding))
        return places(directory)

    return load
