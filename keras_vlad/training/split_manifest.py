"""Records a run's data split in its checkpoint, so that it resumes even if a few images are lost."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_vlad.data import Identities, Places
from keras_vlad.data.deduplication import get_members

SplitManifest = dict[str, list[str]]
"""Image keys under `"train"` and `"held"` (held out), and the training identities under `"people"`."""

_MAX_MISSING_FRACTION = 0.1


def hash_dataset(data: Any) -> str:
    """Returns a hash of a dataset's file names or vectors, and of its ground truth."""
    digest = hashlib.sha256()
    for name in ("photos", "members", "positions", "labels", "pairs"):
        value = getattr(data, name, [])
        if isinstance(value, np.ndarray):
            digest.update(value.tobytes())
        else:
            digest.update(repr([Path(str(image)).name for image in value]).encode())
    return digest.hexdigest()[:32]


def compute_image_keys(data: Any) -> list[str]:
    """Returns a short key per image that is invariant to moving the dataset. Vectors have no keys."""
    if not isinstance(data, Places | Identities) or isinstance(get_members(data), np.ndarray):
        return []
    paths = [str(Path(str(image)).absolute()) for image in get_members(data)]
    root_length = len(os.path.commonpath(paths))
    names = [data.names[label] for label in data.labels] if isinstance(data, Identities) else [""] * len(data)
    texts = (os.fsencode(f"{path[root_length:]} {name}") for path, name in zip(paths, names, strict=True))
    return [hashlib.blake2b(text, digest_size=8).hexdigest() for text in texts]


def is_missing_few_images(stored_keys: list[str], keys: list[str]) -> bool:
    """Returns whether `keys` is `stored_keys` minus at least one and at most 10% of the images."""
    max_missing = max(1, _MAX_MISSING_FRACTION * len(stored_keys))
    return set(keys) < set(stored_keys) and len(stored_keys) - len(keys) <= max_missing


def create_manifest(data: Any, train: Any, held_out: Any) -> SplitManifest:
    """Returns the manifest of the split of `data` into `train` and `held_out`."""
    if not (keys := compute_image_keys(data)):
        return {}
    key_by_image = dict(zip(get_members(data), keys, strict=True))
    parts = {"train": train, "held": held_out} if held_out else {"train": train}
    manifest = {name: [key_by_image[image] for image in get_members(part)] for name, part in parts.items()}
    return manifest | {"people": train.names if isinstance(train, Identities) else []}


def restore_split(data: Any, usable: Any, manifest: SplitManifest) -> tuple[Any, Any]:
    """Splits `usable`, the readable subset of `data`, into training and held-out data by `manifest`."""
    key_by_image = dict(zip(get_members(data), compute_image_keys(data), strict=True))
    usable_keys = [key_by_image[image] for image in get_members(usable)]

    def select_part(name: str) -> Any:
        part_keys = set(manifest[name])
        return usable.drop_indices(index for index, key in enumerate(usable_keys) if key not in part_keys)

    train = select_part("train")
    if manifest["people"]:  # The classifier has a row per identity, even if its last image is gone.
        label_by_name = {name: label for label, name in enumerate(manifest["people"])}
        labels = np.array([label_by_name[name] for name in train.names])[train.labels]
        train = replace(train, labels=labels, names=manifest["people"])
    return train, select_part("held") if "held" in manifest else None
