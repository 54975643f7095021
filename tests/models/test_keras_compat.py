"""Private Keras names are confined to one module."""

import ast
from pathlib import Path

import keras
import numpy as np

import keras_vlad
from keras_vlad.models import keras_compat

PACKAGE_DIRECTORY = Path(keras_vlad.__file__).parent


def collect_private_keras_names():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    functional = keras.Model(model.inputs, model.outputs)
    functional.compile("adam", "mse")
    functional.optimizer.build(functional.trainable_variables)
    instances = [model, functional, functional.optimizer, model.layers[0], model.weights[0], model.inputs[0]]
    names = {name for instance in instances for name in dir(instance)}
    names |= {"_h5_entry_path", "_initial_epoch", "_track_variables", "_maybe_symbolic_build"}
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def find_private_uses(source, private_names):
    """Returns the private Keras names in `source`, except attributes that it assigns on `self`."""
    used, assigned = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name("self"), ctx=ast.Store()):
                assigned.add(node.attr)
            case ast.Attribute(value=ast.Name("keras"), attr="src"):
                used.add("keras.src")
            case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(name)):
                used |= {name} & private_names
            case ast.FunctionDef(name=name) | ast.Assign(targets=[ast.Name(name)]) if name in private_names:
                used.add(f"def {name}")
            case ast.Call(args=arguments):  # As in `getattr(model, "_name")`.
                used |= {each.value for each in arguments if isinstance(each, ast.Constant)} & private_names
            case ast.ImportFrom(module=str(name)) | ast.alias(name=name) if name.startswith("keras.src"):
                used.add("keras.src")
    return used - assigned


def test_only_keras_compat_uses_private_keras_names():
    private_names = collect_private_keras_names()
    uses = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        if "import keras\n" in source or "from keras " in source or "keras.src" in source:
            uses[path] = find_private_uses(source, private_names)
    assert uses.pop(Path(keras_compat.__file__)) >= {"keras.src", "_flatten_layers", "_layers"}
    overrides = uses.pop(PACKAGE_DIRECTORY / "training/stage_model.py")
    assert overrides == {"def _symbolic_build", "def _maybe_symbolic_build"}
    assert {path: names for path, names in uses.items() if names} == {}


def test_optimizer_accessors_follow_build_order():
    variables = [keras.Variable(np.zeros(2)), keras.Variable(np.zeros(3))]
    optimizer = keras.optimizers.SGD()
    assert keras_compat.get_optimized_variables(optimizer) == []
    optimizer.build(variables)
    assert [each.shape for each in keras_compat.get_optimized_variables(optimizer)] == [(2,), (3,)]
    assert keras_compat.get_variable_index(optimizer, variables[1]) == 1
