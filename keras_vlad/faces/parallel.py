"""Runs face detection on several images in parallel, one thread per image."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

from keras_vlad.media.batches import CPU_COUNT

THREAD_COUNT = min(CPU_COUNT, 8)  # Bounds memory: each thread holds a decoded image.


def map_with_prefetch[T, R](function: Callable[[T], R], inputs: Iterable[T], prefetch: int) -> Generator[R]:
    """Like `map`, on a thread pool that runs up to `prefetch` inputs ahead of the consumer."""
    with ThreadPoolExecutor(THREAD_COUNT, "faces") as executor:
        yield from executor.map(function, inputs, buffersize=prefetch)
