"""onnxruntime sessions that run on the requested provider, and never fall back to another."""

import ctypes
import os
import re
import sys
import weakref
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import Self

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

from keras_vlad.core.errors import DeviceError, InputError, make_unknown_name_error
from keras_vlad.media.batches import CPU_COUNT

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
DEVICES = {"cpu": CPU, "cuda": CUDA}

ORT_ERRORS: tuple[type[Exception], ...] = (
    *(
        value
        for value in vars(ort_state).values()
        if isinstance(value, type) and issubclass(value, Exception)
    ),
    RuntimeError,
    ValueError,
)
"""What onnxruntime raises for a bad model, input or device. Its own exceptions share no base class."""

_DEVICE_FAILURE = re.compile("(?i)cudnn|cublas|cuda failure|failed to allocate")
_SURROGATE = re.compile("[\\ud800-\\udfff]")
_MAX_UNPINNED_CORES = 8
_thread_owners: weakref.WeakSet[object] = weakref.WeakSet()


@dataclass(frozen=True)
class ExecutionProvider:
    """An onnxruntime execution provider and its precision.

    Args:
        name: The provider's name in onnxruntime.
        tf32: Whether CUDA may round the factors of float32 products to 10 bits, which is much faster.
    """

    name: str = CPU
    tf32: bool = False

    @classmethod
    def from_device(cls, device: str, *, tf32: bool = False) -> Self:
        """Returns the provider for `"cpu"` or `"cuda"`."""
        if device not in DEVICES:
            raise make_unknown_name_error("device", device, DEVICES)
        return cls(DEVICES[device], tf32 and device == "cuda")

    @property
    def options(self) -> dict[str, str]:
        """The provider options for `InferenceSession`."""
        if self.name != CUDA:
            return {}
        return {
            "use_tf32": str(int(self.tf32)),
            "prefer_nhwc": "1",
            "fuse_conv_bias": "1",
            "cudnn_conv_algo_search": "HEURISTIC",  # The default times every algorithm at each new size.
        }


def open_session(
    model: Path | bytes, provider: ExecutionProvider | None = None, *, threads: int | None = None
) -> ort.InferenceSession:
    """Returns a session on `provider`, the CPU by default. Its threads sleep between runs.

    Raises:
        InputError: If onnxruntime cannot load `model`.
        DeviceError: If the provider is unavailable.
    """
    provider = provider or ExecutionProvider()
    if threads is not None and threads < 1:
        raise InputError(f"`threads` must be 1 or more, or None for every core. Received: threads={threads}.")
    if provider.name not in ort.get_available_providers():
        raise _make_device_error(provider, "this build of onnxruntime does not have it")
    if provider.name == CUDA:
        _load_cuda_libraries()
    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":  # The program may have imported onnxruntime first.
        ort.disable_telemetry_events()
    options = ort.SessionOptions()
    # With 0, onnxruntime pins a thread to every core of the machine, including those outside the process's
    # affinity mask and the caller's own. That is harmless only with many cores.
    options.intra_op_num_threads = threads or (
        0 if os.cpu_count() == CPU_COUNT > _MAX_UNPINNED_CORES else CPU_COUNT
    )
    options.log_severity_level = 4  # Errors arrive as exceptions, and need not be logged too.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # onnxruntime cannot open a path that is not valid Unicode.
    source = model.read_bytes() if isinstance(model, Path) and _SURROGATE.search(str(model)) else model
    try:
        session = ort.InferenceSession(
            source, options, [provider.name], [provider.options], enable_fallback=False
        )
    except ORT_ERRORS as error:
        if provider.name != CPU:
            open_session(model)  # Raises if the file, not the device, is at fault.
            raise _make_device_error(provider, str(error)) from error
        name = model if isinstance(model, Path) else "the model"
        raise InputError(f"onnxruntime cannot load {name}: it is not a valid ONNX file. {error}") from error
    if provider.name not in session.get_providers():
        raise _make_device_error(provider, "its libraries or its device were not found")
    keep_alive_after_fork(session)
    return session


def run_session(
    session: ort.InferenceSession, output_names: Sequence[str], *inputs: np.ndarray
) -> list[np.ndarray]:
    """Returns the named outputs for one batch of each input. A wrong shape or dtype raises `InputError`."""
    specs = session.get_inputs()
    try:
        return session.run(
            output_names, {spec.name: batch for spec, batch in zip(specs, inputs, strict=True)}
        )
    except ORT_ERRORS as error:
        if CUDA in session.get_providers() and _DEVICE_FAILURE.search(str(error)):
            raise _make_device_error(
                ExecutionProvider(CUDA), str(error)
            ) from error  # cuDNN loads at the first run.
        expected = ", ".join(f"{spec.name}: {spec.type} {spec.shape}" for spec in specs)
        received = ", ".join(f"{batch.dtype} {list(batch.shape)}" for batch in inputs)
        raise InputError(f"The model takes {expected}. Received: {received}. {error}") from error


def keep_alive_after_fork(owner: object) -> None:
    """Stops a forked child from freeing `owner`, whose destructor would wait forever for its threads."""
    _thread_owners.add(owner)


def _leak_thread_owners() -> None:
    for owner in _thread_owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leak_thread_owners)


@cache
def _load_cuda_libraries() -> None:
    """Loads CUDA and cuDNN from their pip packages."""
    with redirect_stdout(sys.stderr):
        ort.preload_dlls()


def _make_device_error(provider: ExecutionProvider, reason: str) -> DeviceError:
    message = f"{provider.name} cannot run here: {reason}."
    if provider.name != CUDA:
        return DeviceError(message)
    installed = {name.replace("_", "-") for name in packages_distributions().get("onnxruntime", [])}
    if {"onnxruntime", "onnxruntime-gpu"} <= installed:
        message += " Both onnxruntime and onnxruntime-gpu are installed, and one overwrites the other."
    return DeviceError(
        f"{message} Check that `nvidia-smi` lists a GPU, then run:\n"
        "  pip uninstall -y onnxruntime onnxruntime-gpu\n"
        '  pip install "onnxruntime-gpu[cuda,cudnn]"'
    )
