"""Opening a model by zoo name, or from a `.keras`, `.onnx` or `.npz` file.

Keras is imported only for a zoo name or a `.keras` file.
"""

import os
import sys
from pathlib import Path
from typing import Any, Literal

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.downloads import resolve_local_path
from keras_vlad.core.errors import DeviceError, InputError, make_unknown_name_error, reject_options
from keras_vlad.core.progress import suppress_native_stderr
from keras_vlad.runtime import export_cache
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.runtime.encoder import Encoder

ModelFormat = Literal["keras", "onnx", "classic"]

DEVICES = ("cpu", "cuda")
_FORMAT_BY_SUFFIX: dict[str, ModelFormat] = {".keras": "keras", ".onnx": "onnx", ".npz": "classic"}
_HUB_FILE_NAMES = [f"model{suffix}" for suffix in _FORMAT_BY_SUFFIX]


def open_model(
    model: StrPath | Embedder,
    *,
    device: str = "cpu",
    threads: int | None = None,
    weights: StrPath | None = None,
    image_size: tuple[int, int] | None = None,
    scaling: str | None = None,
) -> Embedder:
    """Opens a zoo model, an `Encoder` or a classic model, without converting it.

    Args:
        model: A name from `keras-vlad models`, a model file, `hf://owner/name`, or an open model.
        device: `"cpu"` or `"cuda"`, for a `.onnx` file.
        threads: Number of inference threads, for a `.onnx` file. Defaults to one per core.
        weights: With a zoo name, as in `zoo.build`, except that `None` selects the default weights.
        image_size: With a zoo or classic name, as in `zoo.build`.
        scaling: With a zoo name, as in `zoo.build`.
    """
    if device not in DEVICES:
        raise make_unknown_name_error("device", device, DEVICES)
    if not isinstance(model, str | os.PathLike):
        return model
    model = resolve_local_path(model, *_HUB_FILE_NAMES)
    model_format, is_file = get_model_format(model), not _is_preset_name(model)
    if is_file or model_format == "classic":
        reason = f"{model} has its own weights and settings"
        reject_options(reason, image_size=image_size if is_file else None, scaling=scaling, weights=weights)
    if model_format == "onnx":
        return Encoder(model, device=device, threads=threads)
    if model_format == "classic":
        if device != "cpu":
            raise DeviceError(f"Classic models run on the CPU only. Received: device={device!r}.")
        from keras_vlad import classic

        return classic.load(model) if is_file else classic.build(str(model), image_size=image_size)
    # Otherwise TensorFlow reserves all GPU memory, and leaves none for onnxruntime.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    with suppress_native_stderr():
        from keras_vlad import zoo
    if is_file:
        return zoo.load(model)
    weights = "pretrained" if weights is None else weights
    return zoo.build(str(model), weights=weights, image_size=image_size, scaling=scaling)


def open_for_inference(
    model: StrPath | Embedder,
    *,
    device: str = "cpu",
    weights: StrPath | None = None,
    image_size: tuple[int, int] | None = None,
    scaling: str | None = None,
) -> Embedder:
    """Opens a model like `open_model`, but returns the cached ONNX export of a zoo name or `.keras` file.

    A cache hit does not import Keras. In a hub repository, `model.onnx` is preferred.
    """
    options: dict[str, Any] = {"weights": weights, "image_size": image_size, "scaling": scaling}
    if not isinstance(model, str | os.PathLike) or device not in DEVICES:
        return open_model(model, device=device, **options)
    model = resolve_local_path(model, "model.onnx", "model.keras", "model.npz")
    if get_model_format(model) != "keras":
        return open_model(model, device=device, **options)
    from keras_vlad.runtime.shortcut_keys import compute_shortcut_key  # A cold search needs no presets.

    shortcut_key = compute_shortcut_key(model, options)
    if shortcut_key and (encoder := export_cache.open_linked_export(shortcut_key, device)):
        return encoder
    embedder = open_model(model, device=device, **options).select_fastest(sys.maxsize, device)
    # Opening may have downloaded the weights, and another process may have replaced an input meanwhile.
    final_key = compute_shortcut_key(model, options)
    if isinstance(embedder, Encoder) and final_key and shortcut_key in (None, final_key):
        export_cache.link_export(final_key, device, embedder.path)
    return embedder


def get_model_format(model: StrPath) -> ModelFormat:
    """Returns the format of a model name or file, or raises `InputError` if the model does not exist."""
    model = resolve_local_path(model, *_HUB_FILE_NAMES)
    if _is_preset_name(model):
        from keras_vlad.specs import classic_presets, presets

        if str(model) not in (names := [*presets.PRESETS, *classic_presets.PRESETS]):
            raise make_unknown_name_error("model", str(model), names)
        return "classic" if str(model) in classic_presets.PRESETS else "keras"
    if (suffix := Path(model).suffix.lower()) not in _FORMAT_BY_SUFFIX:
        raise InputError(
            f"`model` must be a name from `keras-vlad models` or end in {', '.join(_FORMAT_BY_SUFFIX)}. "
            f"Received: {model}. A weights file goes to --weights, with a zoo name."
        )
    if not Path(model).is_file():
        raise InputError(f"There is no model file {model}.")
    return _FORMAT_BY_SUFFIX[suffix]


def _is_preset_name(model: StrPath) -> bool:
    return not Path(model).suffix and len(Path(model).parts) == 1
