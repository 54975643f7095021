"""Synthetic places: images of random shapes, and horizontally shifted views of them."""

import numpy as np
from PIL import Image, ImageDraw


def render_view(place, step=0):
    """Returns a uint8 `(96, 128, 3)` view of `place`, shifted by `4 * step` pixels."""
    rng = np.random.default_rng(place)
    image = Image.new("RGB", (160, 96), "grey")
    draw = ImageDraw.Draw(image)
    for _ in range(30):
        corners = rng.integers((160, 96)) + rng.integers(-30, 30, (3, 2))
        draw.polygon(corners.ravel().tolist(), tuple(rng.integers(256, size=3).tolist()))
    return np.array(image)[:, 4 * step : 4 * step + 128].copy()


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_street(directory, places, step=0):
    """Writes an image of each place under an `@` name, 100 m apart, and returns the paths."""
    return [
        save_image(
            directory / f"@{500000 + 100 * place}@{5700000 + step}@30@U@@@{place}@.png",
            render_view(place, step),
        )
        for place in places
    ]
