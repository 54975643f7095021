"""The package's metadata, the files that repeat it, and the signatures of its public names."""

import inspect
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

import keras_vlad

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DEPENDENCIES = [*map(Requirement, PROJECT["dependencies"])]


def read_requirements(name):
    lines = (line.partition("#")[0].strip() for line in (ROOT / name).read_text().splitlines())
    return [Requirement(line) for line in lines if line]


def test_version_option_prints_project_version(cli):
    assert cli("--version").stdout == f"keras-vlad {PROJECT['version']}\n"


def test_only_the_pinned_python_version_is_supported():
    supported = SpecifierSet(PROJECT["requires-python"]).filter(f"3.{minor}" for minor in range(11, 17))
    assert list(supported) == [(ROOT / ".python-version").read_text().strip()]


def test_constraints_pin_every_dependency_to_a_supported_version():
    pins = {
        canonicalize_name(pin.name): str(pin.specifier)[2:] for pin in read_requirements("constraints.txt")
    }
    for dependency in DEPENDENCIES:
        assert pins[dependency.name] in dependency.specifier


def test_serving_requirements_are_the_dependencies_without_training_libraries():
    serving = read_requirements("export/requirements.txt")
    assert all(requirement in DEPENDENCIES for requirement in serving)
    omitted = {dependency.name for dependency in DEPENDENCIES if dependency not in serving}
    assert omitted == {"keras", "onnx-ir", "onnxscript", "safetensors", "tensorflow", "tf2onnx"}


@pytest.mark.parametrize("name", ["Index", "Encoder", "Follower", "Detector"])
def test_public_signatures_can_be_inspected(name):
    """`inspect.signature` evaluates annotations, and raises for a name under `TYPE_CHECKING`."""
    for _, method in inspect.getmembers(getattr(keras_vlad, name), callable):
        if getattr(method, "__module__", None) and method.__module__.startswith("keras_vlad"):
            assert isinstance(inspect.signature(method), inspect.Signature)
