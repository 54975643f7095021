"""Backbones from Keras Applications and from user-defined Keras models."""

import inspect
import math
from bisect import bisect_left
from functools import partial
from importlib import import_module
from typing import Any, override

import keras
from keras import KerasTensor

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.downloads import DownloadError
from keras_vlad.core.errors import InputError
from keras_vlad.layers import Resize
from keras_vlad.specs.backbones import BackboneSpec
from keras_vlad.zoo.backbones.factory import BuiltBackbone
from keras_vlad.zoo.state_dict import check_weights_file

Size = tuple[int, int]

APPLICATIONS = {name: item for name, item in vars(keras.applications).items() if inspect.isfunction(item)}

# NASNet selects layers by comparing feature map sizes, so it needs a static input size.
_FIXED_SIZES = {"NASNetMobile": (224, 224), "NASNetLarge": (331, 331)}
_PROBE_SIDE = 512


@keras.saving.register_keras_serializable("keras_vlad")
class ApplicationScaling(keras.Layer):
    """Applies the `preprocess_input` of `application`, a `keras.applications` name such as `"ResNet50"`."""

    def __init__(self, application: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.application = application

    @override
    def call(self, images: KerasTensor) -> KerasTensor:
        return import_module(APPLICATIONS[self.application].__module__).preprocess_input(images)

    @override
    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return input_shape

    @override
    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"application": self.application}


def build_application(name: str, weights: StrPath | None) -> BuiltBackbone:
    """Builds `keras.applications.<name>` without its top, preceded by its `preprocess_input`."""
    size = _FIXED_SIZES.get(name)
    image, resized = _create_input(size)
    scaled = ApplicationScaling(name, name="scaling")(resized)
    build = partial(APPLICATIONS[name], include_top=False, input_tensor=scaled, input_shape=scaled.shape[1:])
    if weights == "imagenet":
        try:
            network, origin = build(weights="imagenet"), f"keras.applications.{name}"
        except Exception as error:  # Keras reports a failed download as a bare `Exception`.
            raise DownloadError(
                f"Cannot download Keras' weights for {name} ({error}). Download the file on another machine, "
                "and pass it as `weights`."
            ) from error
    else:
        network = build(weights=None)
        origin = "random" if weights is None else _load_weights(network, weights)
    return _infer_geometry(keras.Model(image, network.outputs[0], name=network.name), origin, size)


def wrap_user_model(network: keras.Model, weights: StrPath | None) -> BuiltBackbone:
    """Wraps a model that scales RGB in [0, 255] itself. It keeps its weights unless `weights` is a file."""
    shape: Any = getattr(network, "input_shape", (None, None, None, 3))
    if not (isinstance(shape, tuple) and len(shape) == 4 and shape[-1] in (3, None)):
        raise InputError(f"`backbone` must have one (batch, height, width, 3) input. Received: {shape}.")
    size = (shape[1], shape[2]) if all(shape[1:3]) else None
    image, resized = _create_input(size)
    features = network(resized)
    if not (isinstance(features, KerasTensor) and features.ndim in (3, 4) and features.shape[-1]):
        raise InputError(
            "`backbone` must return (batch, rows, columns, channels) or (batch, tokens, channels). "
            f"Received: {getattr(features, 'shape', features)}. Remove its pooling and classifier."
        )
    is_file = weights not in (None, "imagenet")
    origin = _load_weights(network, str(weights)) if is_file else f"those of {network.name}"
    return _infer_geometry(keras.Model(image, features, name=f"{network.name}_trunk"), origin, size)


def _create_input(size: Size | None) -> tuple[KerasTensor, KerasTensor]:
    """Returns an image input of any size, and that input resized to `size` if given."""
    image = keras.Input((None, None, 3), name="image")
    return image, Resize(*size, name="resize")(image) if size else image


def _load_weights(network: keras.Model, weights: StrPath) -> str:
    path = check_weights_file(weights)
    try:
        network.load_weights(path)
    except (OSError, ValueError, KeyError) as error:
        problem = "truncated, or not" if isinstance(error, OSError) else "not"
        raise InputError(
            f"{path} is {problem} a Keras weights file of {network.name} without its top: "
            f"{str(error).partition('\n')[0]}"
        ) from error
    return path.name


def _infer_geometry(model: keras.Model, origin: str, size: Size | None) -> BuiltBackbone:
    """Infers the stride and the minimum image size from the model's output shapes."""
    spacing = _PROBE_SIDE / math.sqrt(max(1, _count_features(model, _PROBE_SIDE)))
    return BuiltBackbone(
        model=model,
        stride=1 if size else min(32, 2 ** round(math.log2(max(1, spacing)))),
        min_size=1 + bisect_left(range(1, _PROBE_SIDE), True, key=lambda n: _count_features(model, n) > 0),
        image_size=size or BackboneSpec.image_size,
        origin=origin,
    )


def _count_features(model: keras.Model, side: int) -> int:
    """Returns the local feature count of a square image by shape inference, or 0 if it is too small."""
    try:
        shape = model.compute_output_spec(KerasTensor((1, side, side, 3))).shape
    except ValueError, TypeError, RuntimeError:
        return 0
    return math.prod(1 if length is None else max(0, length) for length in shape[1:-1])
