"""`InferenceBackend`, the interface through which `Encoder` runs a model, and its CPU implementation."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import onnxruntime as ort

from keras_vlad.runtime.ort_session import run_session

MAX_STREAMS = 8
"""With more cores than this, one image per core would need too much memory."""

_MIN_IMAGES_PER_STREAM = 8  # A second session is opened only after this many images per core.


class InferenceBackend:
    """Runs one exported model. `run` is thread-safe."""

    def run(self, output_names: Sequence[str], *inputs: np.ndarray) -> list[np.ndarray]:
        """Returns the named outputs for one batch of each model input."""
        raise NotImplementedError

    def warm_up(self, shape: tuple[int, ...]) -> None:
        """Does the one-time work for image batches of `shape` now, if there is any."""

    def expect_images(self, image_count: int) -> None:
        """Announces a list of `image_count` images, which may justify one-time work."""


class CpuBackend(InferenceBackend):
    """onnxruntime on the CPU. Long jobs split each batch over single-threaded streams, which is faster.

    Args:
        session: Runs whole batches on all threads.
        stream_count: The number of parts of a batch that run in parallel.
        open_stream_session: Opens the session that the streams share.
    """

    def __init__(
        self,
        session: ort.InferenceSession,
        stream_count: int,
        open_stream_session: Callable[[], ort.InferenceSession],
    ) -> None:
        self._session, self._stream_count = session, stream_count
        self._get_stream_session = cache(open_stream_session)
        self._image_count = 0

    def run(self, output_names: Sequence[str], *inputs: np.ndarray) -> list[np.ndarray]:
        """Returns the named outputs, in the order of the batch."""
        batch_size = len(inputs[0])
        self._image_count += batch_size
        is_long_job = self._image_count > _MIN_IMAGES_PER_STREAM * self._stream_count
        if not (is_long_job and 1 < self._stream_count <= batch_size):
            return run_session(self._session, output_names, *inputs)
        parts = (np.array_split(batch, self._stream_count) for batch in inputs)
        with ThreadPoolExecutor(self._stream_count) as pool:
            results = pool.map(partial(run_session, self._get_stream_session(), output_names), *parts)
            return [np.concatenate(output) for output in zip(*results, strict=True)]
