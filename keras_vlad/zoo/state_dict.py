"""Reads safetensors files and PyTorch checkpoints without executing code from them."""

import pickle
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import safetensors

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.downloads import CorruptFileError
from keras_vlad.core.errors import InputError
from keras_vlad.core.limits import CHECKPOINT_BYTES, MODEL_BYTES, check_file_size
from keras_vlad.zoo.legacy_torch import read_legacy_tensors

_NamesAndReader = tuple[Iterable[str], Callable[[str], np.ndarray]]


def check_weights_file(path: StrPath) -> Path:
    """Returns `path` after checking that it is readable and within the size limit of its format."""
    try:
        Path(path).open("rb").close()
    except OSError as error:
        raise InputError(f"Cannot read the weights file {path}: {error.strerror}.") from error
    is_loaded_whole = Path(path).suffix.lower() in (".keras", ".h5", ".hdf5", ".mat")
    check_file_size(path, MODEL_BYTES if is_loaded_whole else CHECKPOINT_BYTES)
    return Path(path)


class StateDict:
    """The named tensors of a `.safetensors` file or, with any other extension, of a PyTorch checkpoint.

    The `module.` component that multi-GPU training adds is removed from the names.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = path = check_weights_file(path)
        if h5py.is_hdf5(path) or path.suffix == ".keras":
            raise InputError(
                f"{path} is a Keras file, but this model needs safetensors or a PyTorch checkpoint. Use "
                "Keras weights with a Keras Applications backbone, and a saved zoo model as the model name."
            )
        names, self._read_tensor = (_open_safetensors if path.suffix == ".safetensors" else _open_torch)(path)
        self._stored_names = {f".{name}".replace(".module.", ".")[1:]: name for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names

    def has_module(self, module: str) -> bool:
        """Returns whether any tensor belongs to `module`."""
        return any(name.startswith(f"{module}.") for name in self._stored_names)

    def get_tensor(self, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """Returns a tensor as float32. Raises `InputError` if it is missing or does not have `shape`."""
        if name not in self:
            raise InputError(
                f"{self.path} is incomplete, or is for another model: it has no tensor {name!r}. "
                f"Its first tensors are: {', '.join(list(self._stored_names)[:3])}."
            )
        tensor = self._read_tensor(self._stored_names[name])
        if shape is not None and tensor.shape != shape:
            raise InputError(
                f"{self.path} holds the weights of another model: {name!r} should have the shape {shape}. "
                f"Received: {tensor.shape}."
            )
        return np.require(tensor, np.float32, ["ALIGNED", "WRITEABLE"])


def _open_safetensors(path: Path) -> _NamesAndReader:
    try:
        file = safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise CorruptFileError(f"{path} is truncated, or not safetensors. Download it again.") from error
    # A handle keeps everything read through it resident until it is closed, so each tensor gets its own.
    return file.keys(), lambda name: safetensors.safe_open(path, "numpy").get_tensor(name)


def _open_torch(path: Path) -> _NamesAndReader:
    try:
        tensors = _read_zip_tensors(path) if zipfile.is_zipfile(path) else read_legacy_tensors(path)
    except ImportError as error:
        raise InputError(f"Reading {path} needs PyTorch: run `pip install torch`.") from error
    except pickle.UnpicklingError as error:
        raise CorruptFileError(
            f"{path} is truncated, or is not a PyTorch file of only tensors and numbers. Other objects "
            "could run code, so it is not loaded. Download it again, or save the model's `state_dict()`."
        ) from error
    except Exception as error:  # The exception type depends on where the file is corrupt.
        raise CorruptFileError(f"{path} is truncated, or not a PyTorch file. Download it again.") from error
    if not tensors:
        raise InputError(f"{path} holds no named tensors. Save the model's `state_dict()`.")
    return tensors, lambda name: _to_numpy(tensors[name])


def _read_zip_tensors(path: Path) -> dict[str, Any]:
    import torch

    # Training checkpoints store metrics as NumPy values, pickled under the names of NumPy 1 or NumPy 2.
    factories: list[Any] = [np.float64().__reduce__()[0], np.zeros(1).__reduce__()[0]]
    numpy_1_names = [(factory, f"numpy.core.multiarray.{factory.__name__}") for factory in factories]
    dtypes = {type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]}
    with torch.serialization.safe_globals([*factories, *numpy_1_names, np.ndarray, np.dtype, *dtypes]):
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    state = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, dict) else {}
    return {name: value for name, value in state.items() if torch.is_tensor(value)}


def _to_numpy(tensor: Any) -> np.ndarray:
    return tensor if isinstance(tensor, np.ndarray) else tensor.detach().float().numpy()
