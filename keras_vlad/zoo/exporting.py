"""Maps the arguments of `keras.Model.export` to the library's exporters."""

import inspect
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vlad import export
from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError, make_unknown_name_error
from keras_vlad.models import PoolingNetwork

_EXPORTER_NAMES = {"tf_saved_model": "to_saved_model", "onnx": "to_onnx"}


def export_model(
    model: PoolingNetwork, path: StrPath, format: str | None, input_signature: Any, options: dict[str, Any]
) -> Any:
    """Validates `options`, runs the exporter for `format`, and returns its report."""
    format = format or ("onnx" if Path(path).suffix.lower() == ".onnx" else "tf_saved_model")
    if format not in _EXPORTER_NAMES:
        raise make_unknown_name_error("format", format, _EXPORTER_NAMES)
    exporter = getattr(export, _EXPORTER_NAMES[format])
    valid_options = list(inspect.signature(exporter).parameters)[2:]
    if invalid_options := sorted(options.keys() - valid_options):
        raise make_unknown_name_error(f"option for {format}", invalid_options[0], valid_options)
    if input_signature is not None:
        if options.keys() - {"target"}:
            raise InputError(
                f"With `input_signature`, the only valid option is `target`. Received: {[*options]}."
            )
        model, options["photos"] = _apply_signature(model, input_signature)
    return exporter(model, path, **options)


def _apply_signature(model: PoolingNetwork, signature: Any) -> tuple[keras.Model, Any]:
    """Returns `model` wrapped with the inputs in `signature`, and sample inputs for the parity check."""
    model.require_vocabulary()
    specs = signature[0] if isinstance(signature, list | tuple) and len(signature) == 1 else signature
    try:
        if isinstance(specs, dict):
            inputs = {name: _create_input(spec, name) for name, spec in specs.items()}
        else:
            inputs = keras.tree.map_structure(lambda spec: _create_input(spec, spec.name), specs)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"`input_signature` must be a list of keras.InputSpec or tf.TensorSpec. Received: {signature}."
        ) from error
    samples = keras.tree.map_structure(lambda tensor: _create_sample(tensor, max(64, model.min_size)), inputs)
    return keras.Model(inputs, model(inputs), name=model.name), samples


def _create_input(spec: Any, name: str | None) -> keras.KerasTensor:
    return keras.Input(tuple(spec.shape)[1:], dtype=keras.backend.standardize_dtype(spec.dtype), name=name)


def _create_sample(tensor: keras.KerasTensor, default_side: int) -> np.ndarray:
    shape = [size or 2 for size in tensor.shape]
    if tensor.ndim > 3:
        shape[-3:-1] = [size or default_side for size in tensor.shape[-3:-1]]
    values = np.random.default_rng(0).uniform(0, 255, shape).astype(tensor.dtype)
    if values.dtype.kind == "f" and tensor.ndim == 4:
        values.flat[0] = -1  # Without a negative sample, the exporter would make this input uint8.
    return values
