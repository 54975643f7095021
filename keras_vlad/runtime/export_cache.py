"""The export cache under `$KERAS_HOME`, with which a model is converted only once.

An export is named after a hash of its model's computation. A shortcut file links a command's model arguments
to that export, so that the next such command does not import Keras.
"""

import hashlib
import os
import time
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from keras_vlad.core.atomic_write import atomic_write
from keras_vlad.core.errors import InputError
from keras_vlad.runtime.encoder import Encoder

CACHE_BYTES = 2_000_000_000

_EXPORT_PACKAGES = (
    "keras-vlad",
    "keras",
    "keras-hub",
    "tensorflow",
    "tensorflow-cpu",
    "tf2onnx",
    "onnx",
    "onnx-ir",
    "onnxscript",
    "onnxruntime",
    "onnxruntime-gpu",
)
"""The distributions that build or convert a model. Not all of them need be installed."""


def get_export_path(device: str, *model_keys: str) -> Path:
    """Returns the cache path of the export for `device` of the model that `model_keys` identify."""
    key = hashlib.sha256(repr((_get_installation_signature(), device, model_keys)).encode()).hexdigest()
    keras_home = Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser()
    return keras_home / "keras_vlad" / "exports" / f"{key[:32]}.onnx"


def open_export(path: Path, device: str) -> Encoder | None:
    """Returns the export at `path`, or `None` if it is missing or corrupt."""
    with suppress(InputError, OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))  # Eviction uses the access time.
        return Encoder(path, device=device)
    return None


def open_linked_export(shortcut_key: str, device: str) -> Encoder | None:
    """Returns the export that is linked to `shortcut_key`, if it is still cached."""
    with suppress(OSError, ValueError):
        shortcut = _get_shortcut_path(shortcut_key, device)
        return open_export(shortcut.with_name(shortcut.read_text()), device)
    return None


def link_export(shortcut_key: str, device: str, export: Path) -> None:
    """Links `shortcut_key` to a cached export. It does nothing if the cache is read-only."""
    with suppress(InputError, OSError), atomic_write(_get_shortcut_path(shortcut_key, device)) as path:
        path.write_text(export.name)


def evict_exports(directory: Path) -> None:
    """Deletes the least recently used exports until the rest fit in `CACHE_BYTES`."""
    total_bytes = 0
    for path in sorted(directory.glob("*.onnx"), key=lambda path: -path.stat().st_atime):
        total_bytes += path.stat().st_size
        if total_bytes > CACHE_BYTES:
            path.unlink(missing_ok=True)
    for shortcut in directory.glob("*.shortcut"):
        if not (directory / shortcut.read_text()).exists():
            shortcut.unlink(missing_ok=True)


def _get_shortcut_path(shortcut_key: str, device: str) -> Path:
    return get_export_path(device, shortcut_key).with_suffix(".shortcut")


@cache
def _get_installation_signature() -> tuple[list[str], int]:
    """Returns the versions of `_EXPORT_PACKAGES` and this package's latest modification time."""
    package = Path(__file__).parents[1]
    mtimes = (path.stat().st_mtime_ns for pattern in ("*.py", "*.npz") for path in package.rglob(pattern))
    versions = [f"{name} {match.version}" for name in _EXPORT_PACKAGES for match in distributions(name=name)]
    return versions, max(mtimes)
