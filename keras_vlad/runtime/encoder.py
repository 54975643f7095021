"""`Encoder`: computes descriptors of images and sets with an exported file."""

import copy
import io
from collections.abc import Callable, Generator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO, get_args

import numpy as np
import onnxruntime as ort

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.downloads import resolve_local_path
from keras_vlad.core.errors import InputError, make_unknown_name_error
from keras_vlad.media.batches import CPU_BATCH_PIXELS, CPU_COUNT
from keras_vlad.media.image_loading import ImageInput
from keras_vlad.numerics.normalization import l2_normalize
from keras_vlad.runtime import BackendName
from keras_vlad.runtime.backend import MAX_STREAMS, CpuBackend, InferenceBackend
from keras_vlad.runtime.backend_selection import (
    BFLOAT16_TOLERANCE,
    DEFAULT_TOLERANCES,
    AutoBackend,
    OpenVinoBackend,
)
from keras_vlad.runtime.cuda_backend import CudaBackend
from keras_vlad.runtime.embedder import Embedder, EmbeddingOutput
from keras_vlad.runtime.export_metadata import open_exported_file
from keras_vlad.runtime.graph_split import split_set_model
from keras_vlad.runtime.info import ModelInfo
from keras_vlad.runtime.model_file import ModelFile
from keras_vlad.runtime.openvino_model import should_try_openvino
from keras_vlad.runtime.ort_session import CPU, ExecutionProvider, open_session, run_session
from keras_vlad.runtime.probes import Arrays

_MAX_BATCH_SIZE = 32


class Encoder(Embedder):
    """Runs an exported model, without Keras or TensorFlow. It is thread-safe.

    Args:
        path: A `.onnx` file from `keras_vlad.export.to_onnx`, or `hf://owner/name`.
        device: `"cpu"` or `"cuda"`. An unavailable device raises `DeviceError`.
        backend: `"auto"` starts in onnxruntime and, on a CPU, moves long jobs of a large image model to
            OpenVINO. `"onnxruntime"` and `"openvino"` use only that runtime.
        threads: The number of inference threads, which sleep between calls. Defaults to one per core.
        bgr: Whether arrays are in OpenCV's channel order, BGR or BGRA. Files and grayscale are unaffected.
        tf32: Whether CUDA may use TF32, which is faster and less exact than float32. A float16 file
            always uses it.
        tolerance: The largest L2 distance of OpenVINO's descriptors from onnxruntime's. Defaults to 0.001
            for a float32 file, 0.3 for int8, and 0.1 in an index. From 0.1, bfloat16 is tried. With 0,
            `"auto"` stays in onnxruntime.

    Example:
        >>> Encoder("city.onnx").embed(["a.jpg", "b.jpg"]).shape  # doctest: +SKIP
        (2, 1024)
    """

    suffix = ".onnx"

    def __init__(
        self,
        path: StrPath,
        *,
        device: str = "cpu",
        backend: BackendName = "auto",
        threads: int | None = None,
        bgr: bool = False,
        tf32: bool = True,
        tolerance: float | None = None,
    ) -> None:
        if backend not in get_args(BackendName):
            raise make_unknown_name_error("backend", backend, get_args(BackendName))
        self._provider, self._threads, self.bgr = (
            ExecutionProvider.from_device(device, tf32=tf32),
            threads,
            bgr,
        )
        path = resolve_local_path(path, "model.onnx")
        self.path = Path(path).absolute()
        self._file = ModelFile(self.path)
        self._session, metadata = open_exported_file(path, self._provider, threads=threads)
        if metadata.precision == "float16" and device == "cuda" and not tf32:
            # Without TF32, onnxruntime also keeps the float16 backbone off the tensor cores.
            self._provider = ExecutionProvider.from_device(device, tf32=True)
            self._session = open_session(self.path, self._provider, threads=threads)
        self._info, self.precision = metadata.info, metadata.precision
        cores = threads or CPU_COUNT
        self._stream_count = cores if device == "cpu" and cores <= MAX_STREAMS else 1
        self.batch_size = _MAX_BATCH_SIZE if device == "cuda" else self._choose_cpu_batch_size()

        default = self._create_backend(self._session, partial(self._file.open_stream_session, self._session))
        self._backend = self._search_backend = default
        create_openvino = partial(OpenVinoBackend, self._session, self._file, cores, self._stream_count)
        tolerances = [DEFAULT_TOLERANCES[self.precision], BFLOAT16_TOLERANCE]
        openvino = [create_openvino(value if tolerance is None else tolerance) for value in tolerances]
        may_switch = (backend, device) == ("auto", "cpu") and tolerance != 0
        if backend == "openvino":
            if (device, self.info.takes) != ("cpu", "image"):
                raise InputError(
                    "backend='openvino' runs single-image models on the CPU. "
                    f"Received: device={device!r} and a model that takes {self.info.takes}."
                )
            self._backend, self._search_backend = openvino
        elif may_switch and should_try_openvino(metadata, self._file.size):
            self._backend, self._search_backend = (AutoBackend(default, each) for each in openvino)
        if tolerance is not None:
            self._search_backend = self._backend

    @property
    def info(self) -> ModelInfo:
        """The model's description, from the file's metadata."""
        return self._info

    def run(self, *batches: np.ndarray) -> np.ndarray:
        """Returns the file's first output for one batch of each input, without loading or resizing.

        An image model takes uint8 RGB `(batch, height, width, 3)`. So does a set model, as sets of one.
        """
        return self._run_model([self._descriptor_name], *batches)[0]

    def run_photos(self, images: np.ndarray, output_names: Sequence[str]) -> Arrays:
        """Returns the named outputs for resized uint8 RGB `(batch, height, width, 3)`."""
        if "vector" in output_names:
            backbone, _ = self._split_model
            return {"vector": backbone.run(["vectors"], images[:, None])[0][:, 0]}
        tensor_names = [self._descriptor_name if name == "descriptor" else name for name in output_names]
        outputs = dict(zip(output_names, self._run_model(tensor_names, images), strict=True))
        if "descriptor" in outputs:  # A user's own model need not output flat unit vectors.
            outputs["descriptor"] = l2_normalize(outputs["descriptor"].reshape(len(images), -1))
        return outputs

    def run_set(self, vectors: np.ndarray, weights: np.ndarray) -> Arrays:
        """Returns `"descriptor"` and `"contribution"` for `(sets, members, dim)` vectors."""
        names = ["descriptor", "contribution"]
        session = self._session if self.info.takes == "vectors" else self._split_model[1]
        return dict(zip(names, run_session(session, names, vectors, weights), strict=True))

    def to_search_precision(self) -> Encoder:
        """Returns this model with an index's tolerance, which allows bfloat16."""
        if self._search_backend is self._backend:
            return self
        encoder = copy.copy(self)
        encoder._backend = self._search_backend
        return encoder

    def warm_up(self, shape: tuple[int, ...]) -> None:
        """Compiles for image batches of `shape` now, if the backend would otherwise do so in a later call."""
        self._backend.warm_up(shape)

    def to_bytes(self) -> bytes:
        """Returns the content of the `.onnx` file."""
        self.write_to(content := io.BytesIO())
        return content.getvalue()

    def write_to(self, file: BinaryIO) -> None:
        """Copies the `.onnx` file to `file` in chunks."""
        self._file.copy_to(file)

    def _run_batches(
        self, images: Sequence[ImageInput], output_names: Sequence[str], *, matching: bool = False
    ) -> Generator[EmbeddingOutput]:
        self._backend.expect_images(len(images))
        return super()._run_batches(images, output_names, matching=matching)

    def _run_model(self, output_names: list[str], *inputs: np.ndarray) -> list[np.ndarray]:
        takes, min_size, batch = self.info.takes, self.info.min_size, inputs[0]
        if takes in ("image", "images") and min(batch.shape[-3:-1], default=0) < min_size:
            raise InputError(f"Each side needs at least {min_size} pixels. Received: shape {batch.shape}.")
        if takes in ("images", "vectors") and len(inputs) == 1:
            inputs = batch[:, None], np.ones((len(batch), 1), np.float32)
        if takes == "arrays":  # Its rows may depend on each other, so the batch is not split or padded.
            return run_session(self._session, output_names, *inputs)
        return self._backend.run(output_names, *inputs)

    def _choose_cpu_batch_size(self) -> int:
        """Returns the largest multiple of the stream count that stays in the CPU's caches."""
        rule = self.info.resize
        image_count = CPU_BATCH_PIXELS // (rule.height * rule.width) if rule else 1
        return min(max(image_count // self._stream_count, 1) * self._stream_count, _MAX_BATCH_SIZE)

    def _create_backend(
        self, session: ort.InferenceSession, open_stream_session: Callable[[], ort.InferenceSession]
    ) -> InferenceBackend:
        if self._provider.name == CPU:
            return CpuBackend(session, self._stream_count, open_stream_session)
        return CudaBackend(session)

    @cached_property
    def _descriptor_name(self) -> str:
        return self._session.get_outputs()[0].name

    @cached_property
    def _split_model(self) -> tuple[InferenceBackend, ort.InferenceSession]:
        """The backbone and the pooling head of a set model."""
        open_part = partial(open_session, provider=self._provider, threads=self._threads)
        backbone, head = split_set_model(self.to_bytes())
        backend = self._create_backend(open_part(backbone), partial(open_part, backbone, threads=1))
        return backend, open_part(head)
