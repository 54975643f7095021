"""`Identities`: face images or face vectors, labeled by person."""

import os
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, cast

import numpy as np
from numpy.typing import ArrayLike

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.core.limits import VECTOR_BYTES, check_file_size
from keras_vlad.data.reader import read_source
from keras_vlad.data.sources import require_existing_path, warn_skipped
from keras_vlad.numerics.member_weights import encode_track_ids


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Identities:
    """A dataset of faces with identity labels, as returned by `data.identities`.

    Args:
        members: `n` images, or float32 vectors of shape `(n, dim)`.
        labels: `(n,)` consecutive person IDs, starting at 0.
        names: The name of each person ID in the source.
        tracks: `(n,)` track IDs. The frames of one video share an ID, and a still image has its own.
        quality: `(n,)` quality scores. Higher is better.
    """

    members: list[StrPath] | np.ndarray
    labels: np.ndarray
    names: list[str]
    tracks: np.ndarray | None = None
    quality: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        kind = "vectors" if isinstance(self.members, np.ndarray) else "photos"
        return f"Identities({len(self):,} {kind} of {len(self.names):,} people)"

    def take_members(self, indices: np.ndarray) -> list[StrPath] | np.ndarray:
        """Returns the images or vectors at `indices`."""
        if isinstance(self.members, np.ndarray):
            return self.members[indices]
        return [self.members[index] for index in indices]

    def drop_indices(self, indices: Iterable[int]) -> Self:
        """Returns a copy without the faces at `indices`, with person IDs renumbered."""
        remaining = np.delete(np.arange(len(self)), list(indices))
        person_ids, labels = np.unique(self.labels[remaining], return_inverse=True)
        return replace(
            self,
            members=self.take_members(remaining),
            labels=labels,
            names=[self.names[person_id] for person_id in person_ids],
            tracks=None if self.tracks is None else self.tracks[remaining],
            quality=None if self.quality is None else self.quality[remaining],
        )


def identities(
    source: StrPath | ArrayLike | Sequence[StrPath],
    labels: ArrayLike | None = None,
    *,
    tracks: ArrayLike | None = None,
    quality: ArrayLike | None = None,
    images: StrPath | None = None,
) -> Identities:
    """Loads a dataset of cropped faces, or of face vectors from any embedder.

    Example:
        >>> identities(np.eye(4), ["ada", "ada", "bo", "bo"])
        Identities(4 vectors of 2 people)

    Args:
        source: A directory per person; a CSV with `path` and `person`; an `.npz` with `vectors` and `labels`;
            or, with `labels`, `(n, dim)` vectors or `n` images. Files may also contain tracks and quality.
        labels: `(n,)` person names or IDs.
        tracks: `(n,)` IDs that a person's frames from one video share. `None` marks a still image.
        quality: `(n,)` quality scores. Higher is better.
        images: The directory that the paths in a CSV are relative to.
    """
    if not isinstance(source, str | os.PathLike):
        return _build_identities(source, labels, tracks, quality)
    if not (labels is tracks is quality is None):
        raise InputError(f"`labels`, `tracks` and `quality` require an array `source`. Received: {source}.")
    if Path(source).suffix.lower() in (".npz", ".npy") and require_existing_path(source).is_file():
        return _read_npz(Path(source))
    items = read_source(source, people=True, images=images).items
    warn_skipped([item.path for item in items if not item.person], "are in no person's directory")
    faces = [item for item in items if item.person]
    track_ids, scores = [item.sequence for item in faces], [item.quality for item in faces]
    return _build_identities(
        [item.image_source for item in faces],
        np.array([item.person for item in faces]),
        np.array(track_ids, object) if any(track_ids) else None,
        None if None in scores else np.array(scores),
    )


def _read_npz(path: Path) -> Identities:
    check_file_size(path, VECTOR_BYTES)
    try:
        with np.load(path, allow_pickle=False) as arrays:
            fields = arrays["vectors"], arrays["labels"], arrays.get("tracks"), arrays.get("quality")
    except (OSError, EOFError, KeyError, TypeError, ValueError, MemoryError, zipfile.BadZipFile) as error:
        raise InputError(
            f"Cannot read {path}. Write it with `numpy.savez(path, vectors=..., labels=...)`, optionally "
            "with `tracks` and `quality`. The arrays must have a numeric or string dtype, not `object`."
        ) from error
    return _build_identities(*fields)


def _build_identities(
    source: ArrayLike | Sequence[StrPath],
    labels: ArrayLike | None,
    tracks: ArrayLike | None,
    quality: ArrayLike | None,
) -> Identities:
    members: list[StrPath] | np.ndarray
    if isinstance(source, Sequence) and source and isinstance(source[0], str | os.PathLike):
        members = list(cast(Sequence[StrPath], source))
    else:
        members = _validate_vectors(source)
    names, person_ids = np.unique(_validate_column("labels", labels, len(members)), return_inverse=True)
    dataset = Identities(members=members, labels=person_ids, names=list(map(str, names)))
    if tracks is not None:  # Two people with the same video or track ID are separate tracks.
        track_keys = encode_track_ids(_validate_column("tracks", tracks, len(members))) * len(names)
        dataset = replace(dataset, tracks=np.unique(track_keys + person_ids, return_inverse=True)[1])
    if quality is not None:
        scores = _validate_column("quality", quality, len(members)).astype(np.float32)
        if not np.isfinite(scores).all():
            raise InputError(f"`quality` must be finite. Row {np.isfinite(scores).argmin()} is not.")
        dataset = replace(dataset, quality=scores)
    return dataset


def _validate_column(name: str, values: ArrayLike | None, face_count: int) -> np.ndarray:
    column = np.asarray(values)
    if column.shape != (face_count,):
        received = None if values is None else f"shape {column.shape}"
        raise InputError(f"`{name}` needs one value for each of {face_count} faces. Received: {received}.")
    return column


def _validate_vectors(source: object) -> np.ndarray:
    try:
        vectors = np.asarray(source, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"`source` must be a numeric array of shape (faces, dim): {error}") from error
    if vectors.ndim != 2 or not vectors.size:
        raise InputError(f"`source` must have shape (faces, dim). Received: shape {vectors.shape}.")
    if not (is_finite := np.isfinite(vectors.sum(axis=1))).all():
        raise InputError(f"The vectors in `source` must be finite. Row {np.argmin(is_finite)} is not.")
    return vectors
