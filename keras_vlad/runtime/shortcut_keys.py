"""The key of an export cache shortcut: everything that a model is built from, computed without Keras."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.downloads import DownloadError, HubFile, WebFile, is_hub_address
from keras_vlad.core.limits import CHECKPOINT_BYTES, check_file_size
from keras_vlad.specs.backbones import BACKBONES
from keras_vlad.specs.presets import ONNX_EMBEDDERS, PRESETS
from keras_vlad.specs.pretrained import PRETRAINED_MODELS


def compute_shortcut_key(model: StrPath, options: Mapping[str, Any]) -> str | None:
    """Returns a key that changes with any input of the model, or `None` if no key can cover them all."""
    arguments = {name: value for name, value in options.items() if value is not None} | {"model": model}
    signatures = {name: _compute_signature(value) for name, value in arguments.items()}
    preset = PRESETS.get(str(model))
    if preset and preset.backbone in ONNX_EMBEDDERS and Path(arguments.get("weights", "")).is_file():
        signatures["external_data"] = _hash_external_data(Path(arguments["weights"]))
    download = _find_download(str(model), str(arguments.get("weights", "pretrained")))
    if download and not download.sha256:
        signatures["download"] = _compute_download_signature(download)
    return None if None in signatures.values() else repr(sorted(signatures.items()))


def _compute_signature(argument: object) -> str | None:
    """Returns `argument` as text, with a hash of the content if it names a file."""
    if not isinstance(argument, str | os.PathLike):
        return repr(argument)
    path = Path(argument)
    is_shard_index = path.suffix.lower() == ".json"
    if is_hub_address(argument) or is_shard_index or path.is_dir():
        return None
    if not path.is_file():
        return str(argument)
    check_file_size(path, CHECKPOINT_BYTES)
    with path.open("rb") as file:
        return f"{argument} {hashlib.file_digest(file, 'sha256').hexdigest()}"


def _hash_external_data(path: Path) -> str | None:
    """Returns a hash of an ONNX model with its external data loaded, or `None` if it does not load."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return hashlib.sha256(onnx.load(path, format="protobuf").SerializeToString()).hexdigest()
    except OSError, ValueError, DecodeError, onnx.checker.ValidationError:
        return None


def _find_download(model: str, weights: str) -> HubFile | WebFile | None:
    """Returns the release or pretrained backbone weights that `zoo.build(model, weights=weights)` reads."""
    if weights in ("pretrained", "imagenet") and (preset := PRESETS.get(model)):
        if preset.backbone in BACKBONES and not preset.release:
            return BACKBONES[preset.backbone].weights
        weights = preset.release or weights
    return PRETRAINED_MODELS[weights].file if weights in PRETRAINED_MODELS else None


def _compute_download_signature(download: HubFile | WebFile) -> str | None:
    """Returns the path, size and modification time of an unpinned download, or `None` if it is not cached."""
    if not download.find_cached_path():
        return None
    try:
        path = download.fetch().resolve()  # This updates a file on a hub branch.
    except DownloadError:
        return None
    return f"{path} {path.stat().st_size} {path.stat().st_mtime_ns}"
