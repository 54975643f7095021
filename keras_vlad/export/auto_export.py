"""Automatic export to ONNX, where that runs an image model faster than Keras does."""

import tempfile
import weakref
from functools import cache
from pathlib import Path

import keras

from keras_vlad.core.errors import ExportError, InputError
from keras_vlad.core.log import log_info, log_warning
from keras_vlad.models import PoolingNetwork
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.runtime.encoder import Encoder
from keras_vlad.runtime.export_cache import evict_exports, get_export_path, open_export

MIN_IMAGES_FOR_EXPORT = 100  # For fewer images, exporting takes more time than it saves.


def create_temporary_encoder(model: keras.Model) -> Encoder | None:
    """Exports the current weights of an image model to a file that is deleted with the returned encoder.

    Returns `None` on a GPU, on a backend other than TensorFlow, or if the model cannot be converted.
    """
    if not _is_export_faster():
        return None
    try:
        directory = tempfile.TemporaryDirectory(prefix="keras-vlad-", ignore_cleanup_errors=True)
        encoder = _export_encoder(model, Path(directory.name, "model.onnx"))
    except (ExportError, InputError, OSError) as error:
        log_info(f"Running {model.name} in Keras, which is slower. {error}")
        return None
    weakref.finalize(encoder, directory.cleanup)
    return encoder


def select_fastest_embedder(model: PoolingNetwork, image_count: int) -> Embedder:
    """Returns a cached export or `model` itself, whichever embeds `image_count` images in less time."""
    is_amortized = image_count >= MIN_IMAGES_FOR_EXPORT or _get_cache_path(model, "cpu").exists()
    if model.info.takes == "vectors" or not (is_amortized and _is_export_faster()):
        return model
    try:
        return get_cached_encoder(model, "cpu")
    except (ExportError, InputError, OSError) as error:
        log_info(f"Running {model.name} in Keras, which is slower. {error}")
        return model


def get_cached_encoder(model: PoolingNetwork, device: str) -> Encoder:
    """Returns a zoo model's optimized export for `device`, from the cache in `$KERAS_HOME` if possible."""
    path = _get_cache_path(model, device)
    if encoder := open_export(path, device):
        return encoder
    log_info(f"Exporting {model.name} to ONNX. The export is cached for later runs.")
    try:
        path.unlink(missing_ok=True)
        evict_exports(path.parent)
        return _export_encoder(model, path, device)
    except (InputError, OSError) as error:
        cache_error = _get_os_error(error)
    log_warning(
        f"Cannot write to the export cache {path.parent} ({cache_error.strerror}), so the export goes to a "
        "temporary directory. Free some disk space, or set KERAS_HOME to a writable directory."
    )
    try:
        return _export_encoder(model, Path(_get_fallback_directory().name, path.name), device)
    except (InputError, OSError) as error:
        raise ExportError(
            f"Cannot write the export to {path.parent} or to the temporary directory "
            f"({_get_os_error(error).strerror}). Free some disk space, or set KERAS_HOME or TMPDIR."
        ) from error


def _get_os_error(error: Exception) -> OSError:
    """Returns `error` or its cause, whichever is an `OSError`. Any other error is raised again."""
    for candidate in (error, error.__cause__):
        if isinstance(candidate, OSError):
            return candidate
    raise error


def _get_cache_path(model: PoolingNetwork, device: str) -> Path:
    return get_export_path(device, model.compute_graph_hash(), model.info.to_json())


@cache
def _get_fallback_directory() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="keras-vlad-")


def _is_export_faster() -> bool:
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return not tf.config.get_visible_devices("GPU")


def _export_encoder(model: keras.Model, path: Path, device: str = "cpu") -> Encoder:
    from keras_vlad.export.onnx_file import to_onnx

    return Encoder(to_onnx(model, path, target="cuda" if device == "cuda" else "cpu").path, device=device)
