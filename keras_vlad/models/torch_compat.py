"""Keeps models derived from a zoo model's `input` and `output` loadable on the torch backend."""

from typing import Any, Self, override

import keras

from keras_vlad.models.keras_compat import allow_dotted_names


@keras.saving.register_keras_serializable("keras_vlad")
class DottedNameModel(keras.Model):
    """A functional model that is deserialized under `allow_dotted_names`."""

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None) -> Self:
        with allow_dotted_names():
            return super().from_config(config, custom_objects)


def wrap_for_torch(backbone: keras.Model) -> keras.Model:
    """Returns a `DottedNameModel` that shares the layers of `backbone`, or `backbone` on other backends."""
    if keras.backend.backend() != "torch":
        return backbone
    return DottedNameModel(backbone.inputs[0], backbone.outputs[0], name=backbone.name)
