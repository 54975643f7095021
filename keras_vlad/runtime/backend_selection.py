"""The OpenVINO backend, and the automatic switch to it from onnxruntime."""

import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnxruntime as ort

from keras_vlad.core.errors import DeviceError, InputError
from keras_vlad.runtime.backend import InferenceBackend
from keras_vlad.runtime.model_file import ModelFile
from keras_vlad.runtime.openvino_model import (
    OPENVINO_ERRORS,
    OpenVinoModel,
    has_bfloat16,
    is_forked_after_import,
)
from keras_vlad.runtime.ort_session import run_session
from keras_vlad.runtime.parity import MAX_DISTANCES, compare_outputs
from keras_vlad.runtime.probes import make_synthetic_images

DEFAULT_TOLERANCES = {"float32": MAX_DISTANCES["float32"], "float16": MAX_DISTANCES["float16"], "int8": 0.3}
"""The largest L2 distance from onnxruntime's descriptors. In int8, one rounding changes all later ones."""

BFLOAT16_TOLERANCE = 0.1
"""The smallest tolerance at which bfloat16 is tried. It corresponds to a cosine of 0.995."""

_MIN_IMAGES_PER_THREAD = 32  # Compile time and run time both grow with the model's size.
_MIN_BATCHES_PER_SHAPE = 3
_MEMORY_BUDGET_BYTES = 400_000_000  # Each compiled shape holds its own copy of the weights.


class OpenVinoBackend(InferenceBackend):
    """Compiles an image model for each batch shape, and checks each compiled model against onnxruntime.

    Args:
        session: The same model in onnxruntime, as the reference.
        file: The model's file.
        threads: The number of inference threads.
        stream_count: The number of images that may run in parallel.
        tolerance: The largest L2 distance from the outputs of `session`.
    """

    def __init__(
        self,
        session: ort.InferenceSession,
        file: ModelFile,
        threads: int,
        stream_count: int,
        tolerance: float,
    ) -> None:
        self.threads, self.lock = threads, threading.RLock()
        self.models: dict[tuple[int, ...], OpenVinoModel] = {}
        self._session, self._file, self._stream_count = session, file, stream_count
        self._tolerance, self._try_bfloat16 = tolerance, tolerance >= BFLOAT16_TOLERANCE

    @property
    def is_full(self) -> bool:
        """Whether the compiled models have used up the memory budget."""
        return len(self.models) * self._file.size >= _MEMORY_BUDGET_BYTES

    def run(self, output_names: Sequence[str], *inputs: np.ndarray) -> list[np.ndarray]:
        """Returns the named outputs. Raises `DeviceError` if OpenVINO cannot reproduce onnxruntime's."""
        if is_forked_after_import():
            raise DeviceError("OpenVINO cannot run after `fork()`. Use backend='auto', or spawn the process.")
        if not _is_image_batch(inputs):  # onnxruntime validates any other input.
            return run_session(self._session, output_names, *inputs)
        with self.lock:
            model = self.models.get(inputs[0].shape) or self.compile_model(inputs[0])
            return model.run(output_names, inputs[0])

    def warm_up(self, shape: tuple[int, ...]) -> None:
        """Compiles the model for `shape`."""
        self.run([], make_synthetic_images(*shape[:3]))

    def compile_model(self, images: np.ndarray) -> OpenVinoModel:
        """Compiles for the shape of `images`, in the fastest precision that is within the tolerance."""
        if self.is_full:
            del self.models[next(iter(self.models))]
        path, shape = self._file.path, images.shape
        stream_count = 1 if len(images) % self._stream_count else self._stream_count
        try:
            for bfloat16 in (True, False) if self._try_bfloat16 and has_bfloat16() else (False,):
                model = OpenVinoModel(path, shape, self.threads, stream_count, bfloat16=bfloat16)
                self._file.require_unchanged()
                if self._matches_reference(model, images) and self._matches_reference(
                    model, make_synthetic_images(*shape[:3])
                ):
                    self.models[shape], self._try_bfloat16 = model, bfloat16
                    return model
        except OPENVINO_ERRORS as error:
            raise DeviceError(f"OpenVINO cannot run {path}. Use backend='onnxruntime'. {error}") from error
        raise DeviceError(
            f"OpenVINO's outputs for shape {shape} differ from onnxruntime's by more than "
            f"tolerance={self._tolerance}. Use backend='onnxruntime'."
        )

    def _matches_reference(self, model: OpenVinoModel, images: np.ndarray) -> bool:
        names = [output.name for output in self._session.get_outputs()]
        expected = dict(zip(names, run_session(self._session, names, images), strict=True))
        actual = dict(zip(names, model.run(names, images), strict=True))
        parity = compare_outputs(
            lambda _: actual, [({}, expected)], provider="OpenVINO", arithmetic="float32"
        )
        return parity.distance <= self._tolerance


class AutoBackend(InferenceBackend):
    """Starts in `default`, and moves frequent batch shapes to `openvino` once compiling them is worthwhile.

    After one failed compilation, no other shape is tried.
    """

    def __init__(self, default: InferenceBackend, openvino: OpenVinoBackend) -> None:
        self._default, self.openvino = default, openvino
        self._batch_counts: Counter[tuple[int, ...]] = Counter()
        self._image_count = self._expected_image_count = 0
        self._has_failed = False

    def expect_images(self, image_count: int) -> None:
        """Records the length of the list that is about to run."""
        self._expected_image_count = image_count

    def warm_up(self, shape: tuple[int, ...]) -> None:
        """Compiles for `shape` now, without waiting for it to become frequent."""
        if not is_forked_after_import():
            with self.openvino.lock:
                if shape not in self.openvino.models:
                    self._try_compile(make_synthetic_images(*shape[:3]))

    def run(self, output_names: Sequence[str], *inputs: np.ndarray) -> list[np.ndarray]:
        """Returns the named outputs. While another thread uses OpenVINO, `default` runs the batch."""
        openvino, shape = self.openvino, inputs[0].shape
        if _is_image_batch(inputs) and not is_forked_after_import() and openvino.lock.acquire(blocking=False):
            try:
                if shape not in openvino.models and self._count_batch(shape):
                    self._try_compile(inputs[0])
                if shape in openvino.models:
                    return openvino.run(output_names, *inputs)
            finally:
                openvino.lock.release()
        return self._default.run(output_names, *inputs)

    def _count_batch(self, shape: tuple[int, ...]) -> bool:
        """Counts one batch, and returns whether compiling for its shape is now worthwhile."""
        self._batch_counts[shape] += 1
        self._image_count += shape[0]
        is_live_stream = shape[0] == 1 and self._expected_image_count <= 1
        job_size = max(self._image_count, self._expected_image_count)
        is_long_job = job_size >= _MIN_IMAGES_PER_THREAD * self.openvino.threads
        return self._batch_counts[shape] >= _MIN_BATCHES_PER_SHAPE and (is_live_stream or is_long_job)

    def _try_compile(self, images: np.ndarray) -> None:
        if not self._has_failed and not self.openvino.is_full:
            self._has_failed = True
            with suppress(DeviceError, InputError):
                self.openvino.compile_model(images)
                self._has_failed = False


def _is_image_batch(inputs: Sequence[np.ndarray]) -> bool:
    images = inputs[0]
    return len(inputs) == 1 and images.dtype == np.uint8 and images.shape[3:] == (3,) and images.size > 0
