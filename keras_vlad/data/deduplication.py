"""Detects duplicate images, including resized and re-encoded ones, which would inflate recall."""

from collections.abc import Sequence

import numpy as np

from keras_vlad.core.log import log_warning
from keras_vlad.data.identity_dataset import Identities
from keras_vlad.data.place_dataset import Places
from keras_vlad.media.batches import ErrorHandler, load_batches
from keras_vlad.media.image_loading import ImageInput
from keras_vlad.media.resize import ResizeRule

_THUMBNAIL = ResizeRule("fixed", 16, 16)
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
# In gray levels. Re-encoding changes a thumbnail by 1 to 3, and consecutive street images differ by over 4.
_MAX_RMS_DIFFERENCE = 4.0
_MAX_RMS_TO_CONTRAST = 0.08  # Contrast is the thumbnail's standard deviation.
_MAX_COLOR_DIFFERENCE = 1.5


def get_members(data: Places | Identities) -> Sequence[ImageInput] | np.ndarray:
    """Returns the images or vectors of a dataset."""
    return data.photos if isinstance(data, Places) else data.members


def find_duplicate_groups(
    members: Sequence[ImageInput] | np.ndarray, on_error: ErrorHandler = lambda *_: None
) -> np.ndarray:
    """Returns the index of the first occurrence of each image or vector. Unreadable images are unique."""
    from scipy.spatial import KDTree

    if isinstance(members, np.ndarray):
        first_by_hash: dict[int, int] = {}
        return np.array([first_by_hash.setdefault(hash(row.tobytes()), i) for i, row in enumerate(members)])
    readable, gray, mean_color = _load_thumbnails(members, on_error)
    thresholds = np.minimum(_MAX_RMS_DIFFERENCE, _MAX_RMS_TO_CONTRAST * gray.std(axis=1))
    # Distances at 4x4 are a lower bound of those at 16x16, and 16 dimensions suit a k-d tree.
    coarse = gray.reshape(-1, 4, 4, 4, 4).mean(axis=(2, 4)).reshape(-1, 16) / 4  # L2 distance is RMS.
    tree, originals = KDTree(coarse), np.arange(len(readable))
    for i in range(len(readable)):
        if originals[i] == i:
            neighbors = np.array(tree.query_ball_point(coarse[i], thresholds[i]))
            neighbors = neighbors[(neighbors > i) & (originals[neighbors] == neighbors)]
            same_gray = np.sqrt(np.mean((gray[neighbors] - gray[i]) ** 2, axis=1)) <= thresholds[i]
            same_color = np.abs(mean_color[neighbors] - mean_color[i]).max(axis=1) <= _MAX_COLOR_DIFFERENCE
            originals[neighbors[same_gray & same_color]] = i
    groups = np.arange(len(members))
    groups[readable] = readable[originals]
    return groups


def remove_duplicates[Dataset: (Places, Identities)](
    data: Dataset, duplicate_groups: np.ndarray | None = None
) -> Dataset:
    """Returns `data` without duplicates, and logs a warning. They stay if they are the only positives.

    `duplicate_groups` is the result of `find_duplicate_groups` for its members, if already computed.
    """
    members = get_members(data)
    groups = find_duplicate_groups(members) if duplicate_groups is None else duplicate_groups
    originals = _select_originals(data, groups)
    duplicates = np.flatnonzero(originals != np.arange(len(data)))
    if not len(duplicates):
        return data
    if isinstance(members, np.ndarray):
        summary = f"{len(duplicates):,} of {len(data):,} vectors are duplicates"
    else:
        example = f"{members[duplicates[0]]} of {members[originals[duplicates[0]]]}"
        summary = f"{len(duplicates):,} of {len(data):,} images are duplicates, such as {example}"
    if has_positive_pair(deduplicated := data.drop_indices(duplicates)):
        log_warning(f"{summary}. They are excluded, because they would inflate the scores.")
        return deduplicated
    log_warning(f"{summary}. There are no other positives, so the scores only measure duplicate retrieval.")
    return data


def has_positive_pair(data: Places | Identities) -> bool:
    """Returns whether any query has another image of the same place or person."""
    return len(data.names) < len(data) if isinstance(data, Identities) else data.has_positive_pair()


def _load_thumbnails(images: Sequence[ImageInput], on_error: ErrorHandler) -> tuple[np.ndarray, ...]:
    """Returns the indices `(n,)`, gray thumbnails `(n, 256)` and mean colors `(n, 3)` of readable images."""
    gray = np.zeros((len(images), 256), np.float32)
    mean_color = np.full((len(images), 3), np.nan, np.float32)
    batches = load_batches(images, _THUMBNAIL, batch_size=64, on_error=on_error, task="Checking images")
    for indices, pixels in batches:
        gray[indices] = pixels.reshape(-1, 256, 3) @ _LUMA_WEIGHTS
        mean_color[indices] = pixels.mean(axis=(1, 2))
    readable = np.flatnonzero(~np.isnan(mean_color[:, 0]))
    return readable, gray[readable], mean_color[readable]


def _select_originals(data: Places | Identities, groups: np.ndarray) -> np.ndarray:
    """Returns, for each member, the index of the copy to keep. Database images are preferred."""
    indices = np.arange(len(data))
    in_database = np.isin(indices, data.database) if isinstance(data, Places) else np.ones(len(data), bool)
    order = np.argsort(~in_database, kind="stable")
    unique_groups, first_indices = np.unique(groups[order], return_index=True)
    originals = order[first_indices][np.searchsorted(unique_groups, groups)]
    if isinstance(data, Identities):
        return originals
    # A benchmark may repeat a frame at another position. That helps no query, so it stays as published.
    retrieves_itself = np.isin(indices, data.queries) & in_database[originals]
    same_position = (data.positions == data.positions[originals]).all(axis=1)
    return np.where(retrieves_itself | same_position, originals, indices)
