"""The copies of the model and the face detector that make an index self-contained."""

import filecmp
import hashlib
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

import numpy as np

from keras_vlad.core.atomic_write import StrPath, atomic_write
from keras_vlad.core.errors import InputError
from keras_vlad.index.storage.store import Store
from keras_vlad.model_loader import open_model
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.runtime.probes import make_synthetic_images

if TYPE_CHECKING:
    from keras_vlad.faces import Detector
    from keras_vlad.runtime.encoder import Encoder

_DETECTOR_FILE_NAME = "detector.onnx"
_TOLERANCE = 2e-3
_FLOAT16_TOLERANCE = 0.1


def set_model_metadata(store: Store, model: Embedder) -> None:
    """Records a standalone `model` in the store's metadata, without writing its file."""
    store.update_metadata(model=f"model{model.suffix}", info=model.info.to_json(), bgr=model.bgr)


def get_verification_advice(store: Store) -> str:
    """Returns how to enable verification for a place index that lacks it, unless the user disabled it."""
    info = store.metadata.model_info
    if info is None or info.takes != "image" or store.metadata.verify is False:
        return ""
    if not info.local:
        return (
            "The model file has no local features, so results are not verified. To verify them, export "
            "the model again, and run `keras-vlad index` with the new file."
        )
    return "" if store.metadata.verify else "Run `keras-vlad index` again to enable verification."


def get_model_path(store: Store, directory: Path) -> Path:
    """Returns the path of the store's model in `directory`."""
    return directory / Path(str(store.metadata.model)).name


def write_model(store: Store, directory: Path, write: Callable[[BinaryIO], object]) -> None:
    """Writes the store's model file atomically by calling `write`."""
    with atomic_write(get_model_path(store, directory)) as temporary_path, temporary_path.open("wb") as file:
        write(file)


def snapshot_model(model: Embedder) -> Callable[[BinaryIO], None]:
    """Returns a function that writes the model's current file, even after another export replaces it."""
    snapshot = tempfile.TemporaryFile()  # noqa: SIM115 - Closed when `write` is garbage-collected.
    model.write_to(snapshot)

    def write(file: BinaryIO) -> None:
        snapshot.seek(0)
        shutil.copyfileobj(snapshot, file)

    weakref.finalize(write, snapshot.close)
    return write


def open_bundled_model(store: Store, device: str) -> Embedder:
    """Loads the model in the store's directory, and checks its fingerprint."""
    info = store.metadata.model_info
    if info is None or store.directory is None:
        raise InputError(f"This index has no model. Pass descriptors of dimension {store.dim}.")
    path = get_model_path(store, store.directory)
    model = open_model(path, device=device)
    if model.info.fingerprint != info.fingerprint:
        raise InputError(f"{path} is not the model that built this index. Restore the original file.")
    model.bgr = bool(store.metadata.bgr)
    return model


def select_update_model(store: Store, directory: Path, model: Embedder, device: str) -> Embedder:
    """Returns the bundled model, or bundles `model` if it repairs that one or adds local features.

    Raises:
        InputError: `model` computes different descriptors than the bundled one.
    """
    stored_info, bundled = store.metadata.model_info, None
    with suppress(InputError, OSError):
        bundled = model if _is_bundled(model, store, directory) else open_bundled_model(store, device)
    same_fingerprint = stored_info is not None and stored_info.fingerprint == model.info.fingerprint
    is_compatible = same_fingerprint
    if bundled and bundled is not model:
        tolerance = _FLOAT16_TOLERANCE if same_fingerprint else _TOLERANCE
        is_compatible = _are_equivalent(bundled, model, tolerance)
    if not is_compatible:
        other = f"another model, {stored_info.name}" if stored_info else "no model"
        raise InputError(
            f"{directory} was built with {other}. Its descriptors cannot be compared with those of this "
            f"{model.info.name}. Use that model, or a new directory."
        )
    if bundled and (bundled.info.local or not model.info.local):
        return bundled
    if stored_info and stored_info.local != model.info.local:
        store.clear_local_features()
    bgr = bool(store.metadata.bgr)
    set_model_metadata(store, model)
    store.update_metadata(bgr=bgr)
    write_model(store, directory, model.write_to)
    return model


def select_detector(
    store: Store, detector: StrPath | Detector | None, cropped: bool | None
) -> Detector | None:
    """Returns the store's face detector after applying `detector` and `cropped`, or `None` for crops."""
    info = store.metadata.model_info
    if info is None or info.takes != "images":
        if detector or cropped:
            raise InputError("--detector and --cropped are for face models. Omit them.")
        return None
    from keras_vlad.faces import Detector

    if detector and cropped:
        raise InputError("--cropped disables face detection. Pass either --cropped or --detector.")
    if detector:
        detector = detector if isinstance(detector, Detector) else Detector(detector)
        store.update_metadata(detector=hashlib.sha256(detector.to_bytes() or b"").hexdigest()[:16])
        return detector
    if cropped is not None or store.directory is None:  # A saved index without a detector holds crops.
        store.update_metadata(detector=None if cropped else store.metadata.detector or "default")
    path = store.directory / _DETECTOR_FILE_NAME if store.directory else None
    return Detector(path if path and path.exists() else None) if store.metadata.detector else None


def write_detector(directory: Path, detector: Detector | None) -> None:
    """Writes the detector's file, if it is loaded and differs from the one in `directory`."""
    path, content = directory / _DETECTOR_FILE_NAME, detector.to_bytes() if detector else None
    if content and not (path.exists() and path.read_bytes() == content):
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(content)


def _is_bundled(model: Embedder, store: Store, directory: Path) -> bool:
    """Returns whether the bundled file is identical to that of `model`, and so need not be loaded."""
    if model.suffix != ".onnx" or model.info != store.metadata.model_info:
        return False
    return filecmp.cmp(get_model_path(store, directory), cast("Encoder", model).path, shallow=False)


def _are_equivalent(first: Embedder, second: Embedder, tolerance: float) -> bool:
    """Returns whether two models compute the same descriptors, regardless of their fingerprints."""
    info, other = first.info, second.info
    if (info.takes, info.dim, info.resize) != (other.takes, other.dim, other.resize):
        return False
    images = make_synthetic_images(2, *(info.resize.compute_size(240, 320) if info.resize else (240, 320)))
    descriptors = [model.run_photos(images, ["descriptor"])["descriptor"] for model in (first, second)]
    return bool(np.linalg.norm(descriptors[0] - descriptors[1], axis=1).max() <= tolerance)
