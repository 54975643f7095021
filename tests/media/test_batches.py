import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_vlad.core.errors import ImageError, InputError
from keras_vlad.media import batches
from keras_vlad.media.batches import load_batches
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.runtime.info import ModelInfo


class MeanColorEmbedder(Embedder):
    info = ModelInfo(name="mean", takes="image", dim=3, fingerprint="")

    def __init__(self, batch_size):
        self.batch_size = batch_size

    def run_photos(self, pixels, names):
        return {"descriptor": pixels.mean(axis=(1, 2))}


def make_uniform_image(value, shape=(4, 6)):
    return np.full((*shape, 3), value, np.uint8)


@given(st.lists(st.sampled_from([(4, 6), (6, 4), (5, 5), None]), max_size=40), st.integers(1, 9))
def test_mixed_shapes_and_errors_preserve_order(shapes, batch_size):
    images = [
        make_uniform_image(index, shape) if shape else "missing.jpg" for index, shape in enumerate(shapes)
    ]
    failed_indices = []
    descriptors = MeanColorEmbedder(batch_size).embed(
        images, on_error=lambda index, error: failed_indices.append(index)
    )
    np.testing.assert_array_equal(
        descriptors[:, 0], [index if shape else np.nan for index, shape in enumerate(shapes)]
    )
    assert failed_indices == [index for index, shape in enumerate(shapes) if not shape]


def test_images_are_bucketed_by_shape():
    images = [make_uniform_image(0, shape) for shape in [(4, 6), (6, 4)] * 5]
    actual = [indices.tolist() for indices, _ in load_batches(images, None, batch_size=4)]
    assert actual == [[0, 2, 4, 6], [1, 3, 5, 7], [8], [9]]


def test_unreadable_image_raises_and_stops_threads():
    with pytest.raises(ImageError, match=r"missing\.jpg"):
        MeanColorEmbedder(2).embed([make_uniform_image(0), "missing.jpg", *[make_uniform_image(0)] * 50])
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("decode")]


@pytest.mark.parametrize("image", ["a.jpg", make_uniform_image(0)])
def test_single_image_is_rejected(image):
    with pytest.raises(InputError, match="list of images"):
        MeanColorEmbedder(2).embed(image)


def test_next_batch_is_prefetched():
    decoded = threading.Event()

    class LazyImage:
        def __array__(self, dtype=None, copy=None):
            decoded.set()
            return make_uniform_image(0)

    stream = load_batches([*[make_uniform_image(0)] * 7, LazyImage()], None, batch_size=4)
    next(stream)
    assert decoded.wait(30)


def test_memory_is_bounded_when_every_shape_differs(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_PIXELS", 200_000)
    monkeypatch.setattr(batches, "_MAX_BUFFERED_PIXELS", 800_000)
    images = [np.broadcast_to(np.uint8(0), (300, 300 + index)) for index in range(200)]
    tracemalloc.start()
    count = sum(len(indices) for indices, _ in load_batches(images, None, batch_size=1000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 200
    assert peak < 0.5 * sum(3 * image.size for image in images)
    assert max(len(indices) for indices, _ in load_batches(images[:1] * 9, None, batch_size=1000)) == 2
