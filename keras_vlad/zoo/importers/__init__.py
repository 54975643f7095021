"""Importers of published models: backbone, head and whitening."""

from dataclasses import replace
from pathlib import Path

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.downloads import fetch_and_read
from keras_vlad.core.errors import InputError, make_unknown_name_error
from keras_vlad.media.resize import ResizeRule
from keras_vlad.specs.pretrained import PRETRAINED_MODELS
from keras_vlad.zoo.backbones import is_keras_file
from keras_vlad.zoo.importers import pytorch, salad
from keras_vlad.zoo.importers.matlab import read_matlab
from keras_vlad.zoo.importers.model import PublishedModel
from keras_vlad.zoo.state_dict import StateDict, check_weights_file

__all__ = ["PublishedModel", "is_published_model", "read_published_model"]

# Checkpoint readers, by the name of the module that contains the head.
IMPORTERS = {pytorch.HEAD_MODULE: pytorch.read_pytorch, salad.HEAD_MODULE: salad.read_salad}


def is_published_model(weights: StrPath | None) -> bool:
    """Returns whether `weights` is a whole model for `read_published_model`, rather than only a backbone."""
    if weights is None or weights in ("imagenet", "resnet50") or is_keras_file(weights):
        return False
    if weights in PRETRAINED_MODELS:
        return True
    path = Path(weights)
    if str(weights) == path.stem and not path.exists():
        raise make_unknown_name_error("weights", path.stem, ["pretrained", "imagenet", *PRETRAINED_MODELS])
    return _is_matlab_file(path) or any(map(StateDict(path).has_module, IMPORTERS))


def read_published_model(weights: StrPath) -> PublishedModel:
    """Reads a model by its name in `PRETRAINED_MODELS`, or from its file."""
    if weights not in PRETRAINED_MODELS:
        return _read_file(check_weights_file(weights), Path(weights).name)
    spec = PRETRAINED_MODELS[str(weights)]
    model = fetch_and_read(spec.file, lambda path: _read_file(path, f"{weights} ({spec.file})"))
    return replace(model, resize=ResizeRule("fixed", *spec.image_size)) if spec.image_size else model


def _read_file(path: Path, origin: str) -> PublishedModel:
    if _is_matlab_file(path):
        return read_matlab(path, origin)
    state_dict = StateDict(path)
    for module, importer in IMPORTERS.items():
        if state_dict.has_module(module):
            return importer(state_dict, origin)
    raise InputError(f"{path} is not a whole model: it has no head module named {' or '.join(IMPORTERS)}.")


def _is_matlab_file(path: Path) -> bool:
    return path.suffix.lower() == ".mat"
