"""`places`: builds a `Places` dataset for training and evaluation from the reader's items."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info, log_warning
from keras_vlad.data.geo.projection import get_lat_lon, get_metric_positions
from keras_vlad.data.item import Item
from keras_vlad.data.place_dataset import Places, PositionKind
from keras_vlad.data.reader import read_source
from keras_vlad.data.sources import BenchmarkProtocol, format_paths, warn_skipped
from keras_vlad.data.tabular.dates import get_day_number

_FRAME_SPACING_METERS = 12.0  # One frame is over 10 m, two are under 25 m, and three are over 25 m.
_PLACE_SPACING_METERS = 1000.0


def places(
    path: StrPath,
    queries: StrPath | None = None,
    *,
    layout: str | None = None,
    images: StrPath | None = None,
    every: float | None = None,
    track: StrPath | None = None,
    offset: float | None = None,
) -> Places:
    """Loads a place recognition dataset, detecting its layout.

    For example, `places("london/train")`, or `places("route/day", "route/night")` for two traversals.

    Args:
        path: A directory, optionally with `database` and `queries` in it; a CSV; a video; or a `.mat` file.
        queries: A second directory, CSV or video. `path` is then the database.
        layout: Overrides the detection: `"names"` for `@` file names, `"gsv"` for GSV-Cities, `"gps"` for
            EXIF, `"places"` for a directory per place, or `"frames"` for frame-aligned sequences.
        images: The directory that the paths in a CSV or `.mat` file are relative to.
        every: The interval between sampled video frames, in seconds. Defaults to 0.5.
        track: A GPX file for all videos. Defaults to the file with the video's name and directory, if any.
        offset: The seconds to add to a video's clock to get the track's.

    Raises:
        InputError: If no layout matches, or several do.
    """
    source = read_source(path, queries, layout=layout, images=images, every=every, track=track, offset=offset)
    return build_places(source.items, source.protocol)


def build_places(items: Sequence[Item], protocol: BenchmarkProtocol | None = None) -> Places:
    """Builds a dataset with the database images first. Items without a location are logged and skipped."""
    database = [item for item in items if item.role != "query"]
    queries = [item for item in items if item.role == "query"]
    kinds, splits = zip(*(_select_located(split) for split in (database, queries) if split), strict=True)
    if len(set(kinds)) > 1:
        raise InputError(f"Database and queries need one kind of position. Received: {' and '.join(kinds)}.")
    kind, items = kinds[0], [item for split in splits for item in split]
    positions, lat_lon = np.zeros((len(items), 3)), np.full((len(items), 2), np.nan)
    if kind == "places":
        labels = np.array([item.place for item in items])
        positions[:, 0] = np.unique(labels, return_inverse=True)[1] * _PLACE_SPACING_METERS
    elif kind == "frames":
        labels = np.array([str(item.frame) for item in items])
        positions[:, 0] = labels.astype(float) * _FRAME_SPACING_METERS
    else:
        labels = np.array([""] * len(items))
        positions, lat_lon = get_metric_positions(items), get_lat_lon(items)
    sequences = [item.sequence or "" for item in items]
    dataset = Places(
        photos=[item.image_source for item in items],
        positions=positions,
        lat_lon=lat_lon,
        headings=np.array([item.heading for item in items], float) % 360,
        dates=np.array([get_day_number(item.taken) for item in items]),
        labels=labels,
        sequences=np.array(sequences) if any(sequences) else None,
        database=np.arange(len(splits[0])),
        queries=np.arange(len(items) - len(splits[-1]), len(items)),
        kind=kind,
        **protocol or {},
    )
    if dataset.is_unsplit and all(item.time is not None for item in items):
        return _exclude_same_video_matches(dataset, items)
    return dataset


def _exclude_same_video_matches(dataset: Places, frames: Sequence[Item]) -> Places:
    """Assigns each video its own date, if at least half of the frames then still have a positive."""
    _, video_ids = np.unique([str(frame.path) for frame in frames], return_inverse=True)
    cross_video = replace(dataset, dates=video_ids.astype(float), across_dates=True)
    if cross_video.get_ground_truth().has_positive().mean() >= 0.5:
        log_info("Each frame is matched only against the other videos.")
        return cross_video
    log_warning(
        "Most places appear in only one video, so frames are matched with their temporal neighbors, "
        "which inflates the scores. Add a second traversal."
    )
    return dataset


def _select_located(items: list[Item]) -> tuple[PositionKind, list[Item]]:
    """Returns the preferred kind of position that any item has, and the items that have it."""
    masks: dict[PositionKind, list[bool]] = {
        "metres": [item.has_position for item in items],
        "places": [item.place is not None for item in items],
        "frames": [item.frame is not None for item in items],
    }
    for kind, mask in masks.items():
        if any(mask):
            unlocated = [item.path for item, is_located in zip(items, mask, strict=True) if not is_located]
            warn_skipped(unlocated, f"have no position, of {len(items):,} in total")
            return kind, list(compress(items, mask))
    paths = format_paths(item.path for item in items)
    raise InputError(f"None of these images has a position (0, 0 counts as no GPS fix): {paths}")
