"""Every use of a private Keras name in the package. Check this module when upgrading Keras.

The exception is `training.stage_model`, which overrides `_symbolic_build` and `_maybe_symbolic_build`.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras

_TORCH_HOOK_LOCK = threading.RLock()


def flatten_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns `layer` and all layers nested in it, recursively."""
    return layer._flatten_layers()


def get_sublayers(operation: keras.Operation) -> list[keras.Layer]:
    """Returns the layers that `operation` tracks directly."""
    return getattr(operation, "_layers", [])


def get_call_nodes(function: keras.Function) -> list[Any]:
    """Returns the nodes of a functional graph in execution order, without the input nodes."""
    levels = sorted(function._nodes_by_depth.items(), reverse=True)
    return [node for _, nodes in levels for node in nodes if not node.is_input]


def get_optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Returns the model variables that `optimizer` was built for."""
    return optimizer._trainable_variables if optimizer.built else []


def get_variable_index(optimizer: keras.Optimizer, variable: keras.Variable) -> int:
    """Returns the index of `variable` among the variables that `optimizer` was built for."""
    return optimizer._get_variable_index(variable)


def get_compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Returns the arguments of the last `compile` call, not serialized."""
    return model._compile_config.config


def get_restored_epoch(model: keras.Model) -> int:
    """Returns the epoch that the `BackupAndRestore` callback restored, or 0."""
    return getattr(model, "_initial_epoch", None) or 0


def get_stored_dataset(store: Any, relative_path: str) -> Any:
    """Returns the HDF5 dataset at `relative_path` under the `store` of `load_own_variables`, or `None`."""
    return store.h5_file.get(f"{store._h5_entry_path}/{relative_path}")


def reset_compiled_functions(model: keras.Model) -> None:
    """Discards the traced step functions, so that changed layers take effect without a new `compile`."""
    model.train_function = model.test_function = model.predict_function = None
    vars(model).pop("_compiled_trainable_state", None)


@contextmanager
def allow_dotted_names() -> Iterator[None]:
    """Scope in which layers with a dot in their name, such as `layer1.0.conv1`, build on the torch backend.

    Keras uses variable paths as PyTorch parameter names, which cannot contain dots. Layers built in this
    scope get underscores in their variable paths, including variables added later, as by `enable_lora`.
    """
    if keras.backend.backend() != "torch":
        yield
        return
    from keras.src.backend.torch.layer import TorchLayer

    def track_new_variable(layer: keras.Layer, variable: keras.Variable) -> None:
        variable._path = variable.path.replace(".", "_")
        TorchLayer._post_track_variable(layer, variable)

    def track_variables(layer: keras.Layer) -> None:
        for variable in layer.variables:
            variable._path = variable.path.replace(".", "_")
        vars(layer)["_post_track_variable"] = partial(track_new_variable, layer)
        original_hook(layer)

    with _TORCH_HOOK_LOCK:
        original_hook, TorchLayer._track_variables = TorchLayer._track_variables, track_variables
        try:
            yield
        finally:
            TorchLayer._track_variables = original_hook
