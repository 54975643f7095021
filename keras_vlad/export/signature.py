"""The named inputs and outputs with which a Keras model is exported."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_vlad.core.errors import ExportError, InputError
from keras_vlad.layers import Resize
from keras_vlad.media.resize import ResizeRule
from keras_vlad.models.keras_compat import flatten_layers
from keras_vlad.runtime.info import ModelInfo
from keras_vlad.runtime.probes import Arrays

Tensors = dict[str, tf.Tensor]


@dataclass(frozen=True)
class InputTensor:
    """One input of a signature. A string in `shape` names a dynamic axis."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    @property
    def spec(self) -> tf.TensorSpec:
        """The equivalent `tf.TensorSpec`."""
        shape = [dim if isinstance(dim, int) else None for dim in self.shape]
        return tf.TensorSpec(shape, self.dtype, self.name)


_IMAGE = InputTensor("image", "uint8", ("batch", "height", "width", 3))
_IMAGES = InputTensor("images", "uint8", ("sets", "members", "height", "width", 3))
_WEIGHTS = InputTensor("weights", "float32", ("sets", "members"))


@dataclass(frozen=True)
class Signature:
    """An exportable function of a model.

    Args:
        inputs: The function's arguments, in order.
        function: Returns the outputs by name.
        stages: For sets of images, the backbone (`images` to `vectors`) and the head (`vectors` to outputs).
    """

    inputs: tuple[InputTensor, ...]
    function: Callable[..., Tensors]
    stages: tuple[Signature, Signature] | None = None

    def call(self, *tensors: tf.Tensor) -> Tensors:
        """Returns the outputs as float32, with `descriptor` first."""
        outputs = self.function(*tensors)
        names = sorted(outputs, key=lambda name: name != "descriptor")
        return {name: tf.cast(outputs[name], "float32") for name in names}

    def run(self, inputs: Arrays) -> Arrays:
        """Computes the reference outputs on the CPU, since a GPU would round to TF32."""
        with tf.device("/cpu:0"):
            outputs = self.call(*(tf.constant(inputs[tensor.name]) for tensor in self.inputs))
        return {name: values.numpy() for name, values in outputs.items()}


def infer_signature(
    model: keras.Model, samples: Any = None, *, local_features: bool = True
) -> tuple[Signature, ModelInfo]:
    """Returns the signature and the metadata of a zoo model or a custom model.

    Args:
        model: If it has no `info`, the metadata has no `dim` and no `fingerprint` yet.
        samples: Sample inputs, from which the input shapes of a subclassed model are inferred.
        local_features: Whether a place model also outputs its local features.
    """
    if not isinstance(model, keras.Model):
        raise InputError(f"`model` must be a keras.Model. Received: {type(model).__name__}.")
    if keras.backend.backend() != "tensorflow":
        raise ExportError(
            f"Export needs Keras' TensorFlow backend, not {keras.backend.backend()}. Save the model, then "
            "run `KERAS_BACKEND=tensorflow keras-vlad export model.keras model.onnx`."
        )
    info = getattr(model, "info", None)
    if not isinstance(info, ModelInfo):
        return _infer_custom_signature(model, samples)
    if info.local and local_features:
        return Signature((_IMAGE,), lambda x: model.compute_named_outputs(tf.cast(x, "float32"))), info
    if info.takes == "image":
        return _make_image_signature(model), replace(info, local="")
    vectors = InputTensor("vectors", "float32", ("sets", "members", model.vector_dim))
    head = Signature((vectors, _WEIGHTS), model.compute_set_outputs)
    if info.takes == "vectors":
        return head, info
    backbone = Signature((_IMAGES,), lambda images: {"vectors": model.embed_members(images)})

    def embed_sets(images: tf.Tensor, weights: tf.Tensor) -> Tensors:
        return model.compute_set_outputs(model.embed_members(images), weights)

    return Signature((_IMAGES, _WEIGHTS), embed_sets, stages=(backbone, head)), info


@contextmanager
def disable_mixed_precision(model: keras.Model) -> Iterator[None]:
    """Temporarily runs the mixed-precision layers of `model` in float32, the dtype of their weights."""
    with ExitStack() as cleanup:
        layers = [layer for layer in flatten_layers(model) if layer.dtype_policy.name.startswith("mixed")]
        for layer in layers:
            cleanup.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
            layer.dtype_policy = "float32"
        yield


def _infer_custom_signature(model: keras.Model, samples: Any) -> tuple[Signature, ModelInfo]:
    arrays = [x for x in keras.tree.flatten(samples) if isinstance(x, np.ndarray)]
    batch_shapes = [] if isinstance(samples, list) else [array.shape for array in arrays]
    inputs = _list_inputs(model, batch_shapes)
    info = ModelInfo(name=model.name, takes="image", dim=0, fingerprint="")
    if not any((array < 0).any() for array in arrays):  # Negative values are not pixels, even in 3 channels.
        match [tensor.shape[1:] for tensor in inputs]:
            case [(str(), str(), 3)]:
                return _make_image_signature(model), info
            case [(int(height), int(width), 3)]:
                rule = ResizeRule("fixed", height, width)
                return _make_image_signature(model, Resize(height, width)), replace(info, resize=rule)

    def call(*tensors: tf.Tensor) -> Tensors:
        structure = getattr(model, "input", list(tensors)) if len(tensors) > 1 else tensors[0]
        return _name_outputs(model(keras.tree.pack_sequence_as(structure, list(tensors)), training=False))

    return Signature(inputs, call), replace(info, takes="arrays")


def _make_image_signature(model: keras.Model, resize: Resize | None = None) -> Signature:
    def call(image: tf.Tensor) -> Tensors:
        return _name_outputs(model(resize(image) if resize else tf.cast(image, "float32"), training=False))

    return Signature((_IMAGE,), call)


def _list_inputs(model: keras.Model, shapes: Sequence[tuple[int, ...]]) -> tuple[InputTensor, ...]:
    inputs = []
    for index, tensor in enumerate(getattr(model, "inputs", None) or _infer_keras_inputs(model, shapes)):
        # Keras' automatic names include a counter, so they would differ between runs.
        name = f"input_{index}" if tensor.name.startswith(("keras_tensor", "input_layer")) else tensor.name
        dims = (dim or f"axis_{index}_{axis}" for axis, dim in enumerate(tensor.shape[1:], 1))
        inputs.append(InputTensor(name, tensor.dtype, ("batch", *dims)))
    return tuple(inputs)


def _infer_keras_inputs(model: keras.Model, shapes: Sequence[tuple[int, ...]]) -> list[keras.KerasTensor]:
    """Returns float inputs of `shapes`, with all axes but the last dynamic if the model accepts that."""
    build_shape = (model.get_build_config() or {}).get("input_shape") if model.built else None
    if build_shape and not shapes:
        shapes = build_shape if isinstance(build_shape[0], list | tuple) else [build_shape]
    if not shapes or not model.built:
        raise InputError(f"{model.name} has no input shapes. Call it once, and pass samples as `photos`.")
    dynamic_inputs = [keras.Input((*[None] * (len(shape) - 2), *shape[1:][-1:])) for shape in shapes]
    try:
        model(dynamic_inputs if len(dynamic_inputs) > 1 else dynamic_inputs[0])
    except TypeError, ValueError, RuntimeError:
        return [keras.Input(tuple(shape[1:])) for shape in shapes]
    return dynamic_inputs


def _name_outputs(outputs: Any) -> Tensors:
    if isinstance(outputs, dict):
        return outputs
    return {f"output_{i}" if i else "descriptor": x for i, x in enumerate(keras.tree.flatten(outputs))}
