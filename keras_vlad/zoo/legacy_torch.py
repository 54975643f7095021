"""Reader for the checkpoint format before PyTorch 1.6, which `torch.load` rejects with `weights_only`."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_DTYPES = {"Float": "f4", "Double": "f8", "Half": "f2", "BFloat16": "bfloat16", "Bool": "?"}
_DTYPES |= {"Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1"}
# Training checkpoints use these for metrics and optimizer state. They are skipped, never imported.
_SKIPPED_NAMES = {"scalar", "_reconstruct", "ndarray", "dtype", "encode", "bytes", "set", "Counter", "Size"}
_TENSOR_NAMES = {"_rebuild_tensor", "_rebuild_tensor_v2"}


class _Placeholder:
    """Represents a tensor or a skipped object, and records its constructor arguments."""

    def __init__(self, name: str, arguments: tuple) -> None:
        self.name, self.arguments = name, arguments

    def __setstate__(self, state: object) -> None:
        pass


class _RestrictedUnpickler(pickle.Unpickler):
    """Resolves an allowlist of globals to inert replacements, so that a file cannot run code."""

    item_sizes: dict[str, int]  # By storage key.

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.removesuffix("Storage") in _DTYPES:
            return _DTYPES[name.removesuffix("Storage")]
        if name == "OrderedDict":
            return lambda *items: OrderedDict(*items)
        if name == "_rebuild_parameter":
            return lambda tensor, *_: tensor
        if name in _TENSOR_NAMES | _SKIPPED_NAMES:
            return lambda *arguments: _Placeholder(name, arguments)
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed.")

    def persistent_load(self, storage_id: tuple) -> tuple[str, np.dtype]:
        _, dtype, key, _, _, view = storage_id
        if view is not None or dtype not in _DTYPES.values():
            raise pickle.UnpicklingError(f"Unsupported storage: {storage_id}.")
        self.item_sizes[key] = np.dtype(dtype).itemsize
        return key, np.dtype(dtype)


def read_legacy_tensors(path: Path) -> dict[str, np.ndarray]:
    """Returns the tensors of the file's state dict as memory-mapped arrays."""
    with path.open("rb") as file:
        # Five pickles (magic number, version, system info, object, storage keys), then each storage.
        item_sizes: dict[str, int] = {}
        objects = []
        for _ in range(5):
            unpickler = _RestrictedUnpickler(file, encoding="latin1")
            unpickler.item_sizes = item_sizes
            objects.append(unpickler.load())
        offset = file.tell()
    magic_number, _, _, checkpoint, keys = objects
    data, storages = np.memmap(path, mode="r"), {}
    for key in keys:  # An int64 element count precedes the elements.
        start = offset + 8
        offset = start + int.from_bytes(data[offset:start], "little") * item_sizes[key]
        storages[key] = data[start:offset]
    if magic_number != _MAGIC_NUMBER or offset > len(data):
        raise ValueError("Wrong magic number, or truncated storage.")
    state = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, dict) else {}
    tensors = {}
    for name, value in state.items():
        if isinstance(value, _Placeholder) and value.name in _TENSOR_NAMES:
            (key, dtype), start, shape, strides = value.arguments[:4]
            byte_strides = [stride * dtype.itemsize for stride in strides]
            # NumPy checks that the view lies within the buffer.
            tensors[name] = np.ndarray(shape, dtype, storages[key], start * dtype.itemsize, byte_strides)
    return tensors
