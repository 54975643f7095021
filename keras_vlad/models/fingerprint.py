"""Hashes of a model's weights and graph, stable across backends and across saving and loading."""

import hashlib
import inspect
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

import keras
import numpy as np

from keras_vlad.models.keras_compat import get_call_nodes, get_sublayers
from keras_vlad.models.source_code import dump_syntax_tree

_LIBRARY_PREFIXES = ("keras.", "keras_vlad.")
_IGNORED_KEYS = ("name", "trainable", "dtype", "seed", "build_config", "shared_object_id", "module")
_IGNORED_SUFFIXES = ("_initializer", "_regularizer", "_constraint")  # These affect only training.
_IGNORED_METHODS = ("__init__", "build", "get_config", "compute_output_shape")


def hash_weights(text: str, weights: Iterable[keras.Variable] = ()) -> str:
    """Returns a 32-digit hexadecimal hash of `text` and the values of `weights`."""
    digest = hashlib.sha256(text.encode())
    for weight in weights:
        digest.update(np.ascontiguousarray(weight.numpy()).data)
    return digest.hexdigest()[:32]


def hash_graph(*layers: keras.Layer | None) -> str:
    """Returns a hash of the layers' classes, configs and connections, and of user-defined layer code.

    Weights, names, `trainable` flags and the dtype policy are excluded.
    """
    serialized = [layer and _serialize_operation(layer) for layer in layers]
    return hash_weights(json.dumps(serialized, sort_keys=True))


def _serialize_operation(operation: keras.Operation) -> list[Any]:
    if isinstance(operation, keras.Sequential):
        return [_serialize_operation(layer) for layer in operation.layers]
    if isinstance(operation, keras.Function):
        return list(_serialize_nodes(operation))
    cls = type(operation)
    is_library_class = cls.__module__.startswith(_LIBRARY_PREFIXES)
    name = keras.saving.get_registered_name(cls)
    if is_library_class and isinstance(operation, keras.Model | keras.layers.Wrapper):
        return [name, *map(_serialize_operation, get_sublayers(operation))]
    # Keras stores a wrapper of `build` on each instance.
    attributes = {key: value for key, value in vars(operation).items() if key != "build"}
    functions = {key: _to_json(value) for key, value in attributes.items() if _is_user_function(value)}
    serialized = [name, _get_non_default_config(operation), functions]
    if is_library_class:
        return serialized
    # The config of a user-defined class may be incomplete, so its attributes and code are hashed too.
    subclass_keys = attributes.keys() - vars(keras.Model(name="base")).keys()
    methods = [method for method in vars(cls).values() if inspect.isfunction(method)]
    return [
        *serialized,
        _to_json({key: attributes[key] for key in subclass_keys if not key.startswith("_")}),
        [_to_json(method) for method in (cls.call, *methods) if method.__name__ not in _IGNORED_METHODS],
        [_serialize_operation(layer) for layer in get_sublayers(operation)],
    ]


def _serialize_nodes(model: keras.Function) -> Iterator[Any]:
    """Yields each call of a functional model, then its outputs. Tensors are identified by index."""
    indices = {id(tensor): index for index, tensor in enumerate(model.inputs)}

    def label_tensor(value: Any) -> Any:
        return f"tensor {indices[id(value)]}" if isinstance(value, keras.KerasTensor) else value

    for node in get_call_nodes(model):
        arguments = keras.tree.map_structure(label_tensor, [node.arguments.args, node.arguments.kwargs])
        operation_index = model.operations.index(node.operation)  # Distinguishes shared layers from copies.
        yield _serialize_operation(node.operation), operation_index, _to_json(arguments)
        indices |= {id(tensor): index for index, tensor in enumerate(node.outputs, len(indices))}
    yield [label_tensor(tensor) for tensor in model.outputs]


def _get_non_default_config(operation: keras.Operation) -> dict[str, Any]:
    """Returns the config without constructor defaults, so that a new Keras argument changes no hash."""
    config = {}
    with suppress(NotImplementedError):
        config = operation.get_config()
    parameters = inspect.signature(type(operation).__init__).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    settings = _to_json(config)
    if not isinstance(operation, keras.Layer):
        settings["dtype"] = config.get("dtype")  # For an operation such as a cast, this is not a policy.
    return {name: value for name, value in settings.items() if value != _to_json(defaults.get(name))}


def _to_json(value: Any) -> Any:
    """Converts `value` to JSON types, or to `None` if it has no process-independent representation."""
    if isinstance(value, dict):
        if value.get("class_name") == "__lambda__":  # Contains a file name. The function itself is hashed.
            return None
        items = ((str(key), _to_json(item)) for key, item in value.items() if key not in _IGNORED_KEYS)
        return {key: item for key, item in items if item is not None and not key.endswith(_IGNORED_SUFFIXES)}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, CodeType):
        # Bytecode changes with each Python version, so it is used only where there is no source.
        return dump_syntax_tree(value) or [value.co_code.hex(), value.co_names, _to_json(value.co_consts)]
    if _is_user_function(value):
        closure = inspect.getclosurevars(value)
        values = {**closure.globals, **closure.nonlocals}
        values = {name: item.__code__ if inspect.isfunction(item) else item for name, item in values.items()}
        return _to_json([value.__code__, value.__defaults__, values])
    if isinstance(value, np.ndarray | np.generic) or keras.ops.is_tensor(value):
        return None if isinstance(value, keras.Variable) else keras.ops.convert_to_numpy(value).tolist()
    if isinstance(value, slice) or value is ...:
        return repr(value)
    return value if isinstance(value, str | int | float) else None


def _is_user_function(value: object) -> bool:
    return inspect.isfunction(value) and (
        value.__name__ == "<lambda>" or not str(value.__module__).startswith(_LIBRARY_PREFIXES)
    )
