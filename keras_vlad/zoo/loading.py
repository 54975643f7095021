"""Loads a saved zoo model, and diagnoses files of other kinds."""

import zipfile
from pathlib import Path

import h5py
import keras

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.downloads import resolve_local_path
from keras_vlad.core.errors import InputError, KerasVladError
from keras_vlad.core.limits import MODEL_BYTES, check_file_size
from keras_vlad.core.log import log_warning
from keras_vlad.zoo.model import ZooModel

_LOAD_ERRORS = (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile)


def load(path: StrPath) -> ZooModel:
    """Loads a zoo model in safe mode, with its compile config. The file cannot run code.

    Args:
        path: A `.keras` file, or `hf://owner/name` for the `model.keras` of a Hugging Face repository.
    """
    local_path = Path(resolve_local_path(path, "model.keras"))
    if not local_path.is_file():
        raise InputError(f"There is no model file {path}.")
    check_file_size(local_path, MODEL_BYTES)
    if not zipfile.is_zipfile(local_path):
        raise InputError(f"{path} {_diagnose_file(local_path)}")
    try:
        model = _load_keras_model(local_path)
    except KerasVladError:
        raise
    except _LOAD_ERRORS as error:
        raise InputError(f"Cannot read the model in {path}: {str(error).partition('\n')[0][:300]}") from error
    if not isinstance(model, ZooModel):
        raise InputError(
            f"{path} holds a Keras model that is not from the zoo. Load it with keras.saving.load_model, and "
            "export it with keras_vlad.export.to_onnx."
        )
    if not model.compiled:
        model.compile()
    return model


def _load_keras_model(path: Path) -> keras.Model:
    try:
        return keras.saving.load_model(path, safe_mode=True)
    except _LOAD_ERRORS:  # An unregistered custom loss or metric must not prevent loading.
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
    log_warning(f"The optimizer, loss or metrics in {path} cannot be restored. Call `compile` to use them.")
    return model


def _diagnose_file(path: Path) -> str:
    """Returns the end of an error message for a file that is not a valid ZIP archive."""
    if not h5py.is_hdf5(path):
        with path.open("rb") as file:
            is_zip = file.read(2) in (b"PK", b"")
        return "is truncated. Copy or save it again." if is_zip else "is not a .keras file."
    try:
        with h5py.File(path) as file:
            is_model = "model_config" in file.attrs
    except OSError:
        return "is a corrupt HDF5 file, not a .keras file."
    if is_model:
        return (
            "is a Keras 2 model in HDF5, not a zoo model. Rename it to end in .h5, load it with "
            "keras.saving.load_model, and pass its convolutional part to zoo.build as `backbone`."
        )
    return "holds only weights, in HDF5. Build the model that saved them, and call its `load_weights`."
