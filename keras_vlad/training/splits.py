"""Training and validation splits without leakage."""

from dataclasses import replace
from typing import Any

import numpy as np

from keras_vlad.core.errors import ImageError, InputError
from keras_vlad.core.log import log_info, log_warning
from keras_vlad.data import Identities, Places, Templates
from keras_vlad.data.deduplication import find_duplicate_groups, get_members, remove_duplicates
from keras_vlad.numerics.knn import find_nearest_neighbors
from keras_vlad.numerics.normalization import l2_normalize
from keras_vlad.training.features import warn_skipped_image

ValidationData = Places | Identities | Templates | None

_VALIDATION_FRACTION = 0.2
_MAX_VALIDATION_IMAGES = 5000
_MIN_IDENTITIES = 10


def remove_leakage[Data: (Places, Identities)](
    train: Data, val: ValidationData
) -> tuple[Data, ValidationData]:
    """Drops unreadable and duplicate images, and removes from `train` whatever also occurs in `val`.

    If that would remove over half of `train`, `val` is dropped instead.
    """
    members: Any = get_members(train)
    val_members: Any = [] if val is None else _flatten_members(val)
    is_vectors = isinstance(members, np.ndarray)
    if val_count := len(val_members):
        members = np.concatenate([val_members, members]) if is_vectors else [*val_members, *members]
    unreadable = np.zeros(len(members), bool)

    def record_error(index: int, error: ImageError) -> None:
        warn_skipped_image(index, error)
        unreadable[index] = True

    val_groups, train_groups = np.split(find_duplicate_groups(members, on_error=record_error), [val_count])
    val_excluded, train_excluded = np.split(unreadable, [val_count])
    for name, mask in (("training", train_excluded), ("validation", val_excluded)):
        if len(mask) and mask.all():
            raise ImageError(f"None of the {len(mask)} {name} images can be read.")
    if val is not None:
        leaked = train_groups < val_count
        cause = "are also in the validation data"
        if isinstance(train, Identities):
            leaked = _find_leaked_faces(train, val, leaked)
            cause = f"show people who {cause}, by name or by a duplicate"
        unit = "vectors" if is_vectors else "images"
        summary = f"{leaked.sum():,} of {len(train):,} training {unit} {cause}"
        if leaked.mean() > 0.5:
            log_warning(f"{summary}. Its metrics would be inflated, so `validation_data` is ignored.")
            val = None
        else:
            if leaked.any():
                log_warning(f"{summary}. They would inflate its metrics, so they are excluded from training.")
            train_excluded, val = train_excluded | leaked, _drop_excluded(val, val_excluded, val_groups)
    return _drop_excluded(train, train_excluded, train_groups), val


def split_validation[Data: (Places, Identities)](
    data: Data, fraction: float | None, seed: int
) -> tuple[Data, Data | None]:
    """Holds out `fraction` of the places or identities for validation, if there are enough."""
    if fraction == 0:
        return data, None
    fraction = fraction or min(_VALIDATION_FRACTION, _MAX_VALIDATION_IMAGES / len(data))
    split: Any = _split_places if isinstance(data, Places) else _split_identities
    try:
        train, val = split(data, seed, fraction)
    except InputError as error:
        log_warning(f"Training on all the data without validation, so the gain is not measured. {error}")
        return data, None
    size = f"{len(val):,} images of other places" if isinstance(val, Places) else f"{len(val.names):,} people"
    log_info(f"No `validation_data`: {size} are held out, leaving {len(train) / len(data):.0%} for training.")
    return train, val


def sum_by_identity(people: Identities, vectors: np.ndarray) -> np.ndarray:
    """Returns the `(identities, dim)` sums of `vectors`, which has one row per member."""
    sums = np.zeros((len(people.names), vectors.shape[1]), np.float32)
    np.add.at(sums, people.labels, vectors)
    return sums


def _split_places(places: Places, seed: int, fraction: float) -> tuple[Places, Places]:
    train, val = places.split(seed, validation_fraction=fraction)
    if np.linalg.norm(np.ptp(train.positions, axis=0)) <= places.radius:
        raise InputError("A validation split would leave only one place to train on. Add more places.")
    return train, val


def _split_identities(people: Identities, seed: int, fraction: float) -> tuple[Identities, Identities]:
    eligible = np.flatnonzero(np.bincount(people.labels) > 1)
    if len(eligible) < _MIN_IDENTITIES:
        raise InputError(f"A validation split requires {_MIN_IDENTITIES} people with at least two faces.")
    count = max(2, int(len(eligible) * fraction + 1e-9))
    is_val = np.isin(people.labels, np.random.default_rng(seed).permutation(eligible)[:count])
    return people.drop_indices(np.flatnonzero(is_val)), people.drop_indices(np.flatnonzero(~is_val))


def _flatten_members(data: Places | Identities | Templates) -> Any:
    if not isinstance(data, Templates):
        return get_members(data)
    members = [member for members in data.sets for member in members]
    return np.array(members) if isinstance(data.sets[0], np.ndarray) else members


def _find_leaked_faces(train: Identities, val: Any, is_duplicate: np.ndarray) -> np.ndarray:
    """Returns a mask of all faces of the identities that share a name or a duplicate with `val`."""
    has_same_name = np.isin(train.names, list(val.names))
    if has_same_name.any() and isinstance(train.members, np.ndarray) and isinstance(val, Identities):
        # Both datasets often number their labels from 0. The centroids show whether the identities match.
        shared = np.flatnonzero(np.isin(val.names, train.names))
        nearest = find_nearest_neighbors(_compute_centroids(val)[shared], _compute_centroids(train), 1)[1]
        has_same_name &= np.mean(np.array(train.names)[nearest[:, 0]] == np.array(val.names)[shared]) > 0.5
    return has_same_name[train.labels] | np.isin(train.labels, train.labels[is_duplicate])


def _compute_centroids(people: Identities) -> np.ndarray:
    vectors = l2_normalize(np.asarray(people.members))
    return l2_normalize(sum_by_identity(people, vectors - vectors.mean(axis=0)))


def _drop_excluded(data: Any, excluded: np.ndarray, duplicate_groups: np.ndarray) -> Any:
    """Drops the `excluded` members and the duplicates. Benchmark templates keep their duplicates."""
    if not isinstance(data, Templates):
        return remove_duplicates(data.drop_indices(np.flatnonzero(excluded)), duplicate_groups[~excluded])
    if not excluded.any():
        return data
    masks = np.split(excluded, np.cumsum([len(members) for members in data.sets])[:-1])
    indices = [np.flatnonzero(~mask) for mask in masks]
    is_nonempty = np.array([not mask.all() for mask in masks])
    is_valid_pair = is_nonempty[data.pairs].all(axis=1)
    return replace(
        data,
        sets=[[data.sets[i][j] for j in indices[i]] for i in np.flatnonzero(is_nonempty)],
        tracks=[[data.tracks[i][j] for j in indices[i]] for i in np.flatnonzero(is_nonempty)],
        pairs=(np.cumsum(is_nonempty) - 1)[data.pairs[is_valid_pair]],
        is_genuine=data.is_genuine[is_valid_pair],
    )
