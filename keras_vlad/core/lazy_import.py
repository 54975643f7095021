"""Lazy import of a package's public names."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def create_lazy_getattr(module_by_name: dict[str, str]) -> Callable[[str], Any]:
    """Returns a module `__getattr__`. Modules are relative to `keras_vlad`; a subpackage maps to itself."""

    def get_attribute(name: str) -> Any:
        if name not in module_by_name:
            raise AttributeError(f"No attribute {name!r}. Available: {', '.join(sorted(module_by_name))}.")
        module = import_module(f"keras_vlad.{module_by_name[name]}")
        return module if module_by_name[name] == name else getattr(module, name)

    return get_attribute
