"""Pooling weights of the members of a set."""

from collections.abc import Sequence

import numpy as np

from keras_vlad.core.errors import InputError


def encode_track_ids(tracks: Sequence[object] | np.ndarray) -> np.ndarray:
    """Returns integer codes from 0. `None`, NaN and `""` mark still images, which each get a new code."""
    codes: dict[object, int] = {}
    keys = (object() if track is None or track == "" or track != track else track for track in tracks)
    return np.array([codes.setdefault(key, len(codes)) for key in keys], int)


def compute_member_weights(count: int, tracks: Sequence[object] | np.ndarray | None = None) -> np.ndarray:
    """Returns float32 `(count,)` weights: 1 for a still image, and a total of 1 for each track's frames."""
    if tracks is None:
        return np.ones(count, np.float32)
    if len(tracks) != count:
        raise InputError(f"Expected one track id for each of {count} members. Received: {len(tracks)}.")
    codes = encode_track_ids(tracks)
    return (1 / np.bincount(codes)[codes]).astype(np.float32)
