"""An exported file compiled by OpenVINO for one batch shape."""

import os
import platform
import sys
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from keras_vlad.media.batches import CPU_COUNT
from keras_vlad.runtime.export_metadata import ExportMetadata
from keras_vlad.runtime.ort_session import keep_alive_after_fork

OPENVINO_ERRORS = RuntimeError, ValueError, ImportError
"""What OpenVINO raises for a missing or unsupported file, and for a broken installation."""

FILE_SIZE_RANGE = range(3_000_000, 400_000_000)
"""In bytes. A smaller file runs no faster in OpenVINO, and a larger one should not be in memory twice."""

_is_forked = False


class OpenVinoModel:
    """A compiled model that takes one uint8 batch of images.

    Args:
        path: The `.onnx` file.
        shape: The only batch shape that the model accepts.
        threads: The number of inference threads. They sleep between runs.
        stream_count: The number of images that run in parallel.
        bfloat16: Whether to compute the file's float32 operators in bfloat16.
    """

    def __init__(
        self,
        path: Path,
        shape: tuple[int, ...],
        threads: int = CPU_COUNT,
        stream_count: int = 1,
        *,
        bfloat16: bool = False,
    ) -> None:
        model = get_openvino_core().read_model(
            path, config={"ENABLE_MMAP": False}
        )  # The file may be overwritten.
        request_count = shape[0] if stream_count > 1 else 1  # A single image stays in a core's cache.
        model.reshape([shape[0] // request_count, *shape[1:]])
        config = {
            "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": str(stream_count),
            "ENABLE_HYPER_THREADING": stream_count > 1,
            "ENABLE_CPU_PINNING": False,
        }
        compiled = get_openvino_core().compile_model(model, "CPU", config)
        self._requests = [compiled.create_infer_request() for _ in range(request_count)]
        keep_alive_after_fork(self)

    def run(self, output_names: Sequence[str], images: np.ndarray) -> list[np.ndarray]:
        """Returns the named outputs. It is not thread-safe."""
        requests = self._requests
        for request, part in zip(requests, np.split(images, len(requests)), strict=True):
            request.get_input_tensor().data[:] = part
        if len(requests) == 1:  # A synchronous call saves waking another thread.
            requests[0].infer(share_outputs=True)
        else:
            try:
                for request in requests:
                    request.start_async()
            finally:
                for request in requests:
                    request.wait()
        return [
            np.concatenate([request.get_tensor(name).data for request in requests]) for name in output_names
        ]


def should_try_openvino(metadata: ExportMetadata, file_size: int) -> bool:
    """Returns whether OpenVINO is installed and may speed up this file. It does not import OpenVINO."""
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    is_suitable = metadata.info.takes == "image" and metadata.precision != "float16"
    is_available = is_x86 and not _is_forked and find_spec("openvino") is not None
    return is_suitable and file_size in FILE_SIZE_RANGE and is_available


def has_bfloat16() -> bool:
    """Returns whether the CPU has bfloat16 instructions."""
    return "BF16" in get_openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def is_forked_after_import() -> bool:
    """Returns `True` if inference would deadlock because the process forked after importing OpenVINO."""
    return _is_forked


@cache
def get_openvino_core() -> Any:
    """Returns OpenVINO's `Core`. The telemetry package is hidden during the import, which it would report."""
    modules: dict[str, Any] = sys.modules
    telemetry, modules["openvino_telemetry"] = modules.get("openvino_telemetry"), None
    try:
        import openvino
    finally:
        modules.pop("openvino_telemetry", None)
        modules.update({"openvino_telemetry": telemetry} if telemetry else {})
    return openvino.Core()


def _record_fork() -> None:
    global _is_forked
    _is_forked = "openvino" in sys.modules


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_record_fork)
