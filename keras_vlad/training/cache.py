"""An array cache with a memory limit."""

import shutil
import tempfile
import weakref
from collections.abc import Callable

import numpy as np

from keras_vlad.core.log import log_info
from keras_vlad.layers.pooling import Tensor

DISK_RESERVE_BYTES = 2**31


class FeatureCache:
    """Stores the first `max_bytes` in memory, and the rest in a temporary file while disk space lasts.

    `copy_array` creates the in-memory copy, which may be on a GPU.
    """

    def __init__(self, max_bytes: float, copy_array: Callable[[np.ndarray], Tensor] = np.array) -> None:
        self.free_bytes, self.copy_array = max_bytes, copy_array
        self.in_memory: dict[object, Tensor] = {}
        self.on_disk: dict[object, tuple[int, np.dtype, tuple[int, ...]]] = {}
        self.disk_is_full = False
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 - Unlinked, so a killed run leaves no file.
        weakref.finalize(self, self.file.close)

    def __contains__(self, key: object) -> bool:
        return key in self.in_memory or key in self.on_disk

    def __getitem__(self, key: object) -> Tensor:
        if key in self.in_memory:
            return self.in_memory[key]
        offset, dtype, shape = self.on_disk[key]
        array = np.empty(shape, dtype)
        self.file.seek(offset)
        self.file.readinto(array.reshape(-1).view(np.uint8).data)
        return array

    def add(self, key: object, array: np.ndarray) -> None:
        """Stores `array`, unless both the memory and the disk are full."""
        if array.nbytes <= self.free_bytes:
            self.free_bytes -= array.nbytes
            self.in_memory[key] = self.copy_array(array)
        elif shutil.disk_usage(tempfile.gettempdir()).free > DISK_RESERVE_BYTES + array.nbytes:
            self.on_disk[key] = self.file.seek(0, 2), array.dtype, array.shape
            self.file.write(array.tobytes())
        elif not self.disk_is_full:
            self.disk_is_full = True
            log_info(f"{tempfile.gettempdir()} is nearly full, so uncached features will be recomputed.")
