"""Batches of images of equal shape, decoded on background threads while the model runs."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import chain

import numpy as np

from keras_vlad.core.errors import ImageError, InputError
from keras_vlad.core.progress import create_progress_bar
from keras_vlad.media.image_loading import ImageInput, has_target_size, load_image
from keras_vlad.media.resize import ResizeRule
from keras_vlad.media.video import Frame

ErrorHandler = Callable[[int, ImageError], None]
"""Receives the index of an image that cannot be loaded, and the error."""

BATCH_PIXELS = 32 * 480 * 640
"""The maximum pixel count of a batch. It lowers the batch size for large images."""

CPU_BATCH_PIXELS = 480 * 640
"""A larger batch is no faster on a CPU, and evicts the activations from its caches."""

CPU_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_THREAD_COUNT = min(16, CPU_COUNT)
_MAX_BUCKET_AGE = 256  # In images. An older bucket is flushed as a partial batch.
_MAX_BUFFERED_PIXELS = 4 * BATCH_PIXELS


def load_batches(
    images: Sequence[ImageInput],
    rule: ResizeRule | None,
    *,
    batch_size: int,
    min_size: int = 1,
    on_error: ErrorHandler | None = None,
    task: str = "Embedding",
) -> Generator[tuple[np.ndarray, np.ndarray]]:
    """Yields `(indices, pixels)`: indices into `images`, and a uint8 `(batch, height, width, 3)` array.

    Images are bucketed by shape, so mixed shapes are yielded out of order. Memory use does not depend on the
    image count. An unreadable image raises `ImageError`, or is skipped and passed to `on_error`. Consecutive
    frames of a video are decoded in one pass. `task` labels the progress bar.
    """
    if batch_size < 1:
        raise InputError(f"`batch_size` must be at least 1. Received: batch_size={batch_size}")
    buckets: dict[tuple[int, ...], dict[int, np.ndarray]] = {}
    buffered_pixels = 0
    loaded_images = _prefetch_images(images, rule, min_size, batch_size)
    with create_progress_bar(task, len(images)) as progress, closing(loaded_images):
        for index, pixels in enumerate(loaded_images):
            ready = []
            if isinstance(pixels, ImageError):
                if on_error is None:
                    raise pixels
                on_error(index, pixels)
                progress.update()
            else:
                buckets.setdefault(pixels.shape, {})[index] = pixels
                buffered_pixels += pixels.size // 3
                if len(buckets[pixels.shape]) >= _limit_batch_size(pixels, batch_size):
                    ready = [pixels.shape]
                elif buffered_pixels > _MAX_BUFFERED_PIXELS:
                    ready = [max(buckets, key=lambda shape: len(buckets[shape]) * shape[0] * shape[1])]
            if not ready:
                ready = [shape for shape in buckets if index - min(buckets[shape]) > _MAX_BUCKET_AGE]
            for shape in list(buckets) if index == len(images) - 1 else ready:
                bucket = buckets.pop(shape)
                buffered_pixels -= len(bucket) * shape[0] * shape[1]
                yield np.array(list(bucket)), np.stack(list(bucket.values()))
                progress.update(len(bucket))


def _limit_batch_size(pixels: np.ndarray, batch_size: int) -> int:
    """Returns `batch_size`, lowered so that a batch of such images stays within `BATCH_PIXELS`."""
    return max(1, min(batch_size, 3 * BATCH_PIXELS // pixels.size))


def _prefetch_images(
    images: Sequence[ImageInput], rule: ResizeRule | None, min_size: int, batch_size: int
) -> Generator[np.ndarray | ImageError]:
    """Yields each image's pixels or error in order, decoding about one batch ahead."""

    def try_load_image(image: ImageInput) -> np.ndarray | ImageError:
        try:
            return load_image(image, rule, min_size=min_size)
        except ImageError as error:
            return error

    def load_frames(frames: list[Frame]) -> Iterator[np.ndarray | ImageError]:
        from keras_vlad.media.video_decoding import decode_frames

        for frame, decoded in zip(frames, decode_frames(frames), strict=True):
            if isinstance(decoded, ImageError):
                yield decoded
            else:  # `load_image` creates the error for a frame below `min_size`.
                pixels = decoded.to_array(rule)
                yield pixels if min(pixels.shape[:2]) >= min_size else try_load_image(frame)

    def submit_group(group: list) -> Iterator[Future]:
        if len(group) == 1:
            return iter([image_pool.submit(try_load_image, group[0])])
        frames = load_frames(group)
        return (video_pool.submit(next, frames) for _ in group)

    if len(images) == 1 or all(has_target_size(image, rule) for image in images):
        yield from map(try_load_image, images)  # Thread startup would only add latency.
        return
    image_pool, video_pool = ThreadPoolExecutor(_THREAD_COUNT, "decode"), ThreadPoolExecutor(1, "decode")
    futures: deque[Future] = deque()
    prefetch_count = _THREAD_COUNT
    try:
        for future in chain.from_iterable(map(submit_group, _group_consecutive_frames(images))):
            futures.append(future)
            while len(futures) > prefetch_count:
                result = futures.popleft().result()
                if isinstance(result, np.ndarray):
                    prefetch_count = 2 * _THREAD_COUNT + _limit_batch_size(result, batch_size)
                yield result
        while futures:
            yield futures.popleft().result()
    finally:
        image_pool.shutdown(cancel_futures=True)
        video_pool.shutdown(cancel_futures=True)


def _group_consecutive_frames(images: Sequence[ImageInput]) -> Iterator[list[ImageInput]]:
    """Yields consecutive frames of a video as one group, and every other image as a group of one."""
    group: list[ImageInput] = []
    for image in images:
        if group and not (isinstance(image, Frame) and image.is_at_or_after(group[-1])):
            yield group
            group = []
        group.append(image)
    if group:
        yield group
