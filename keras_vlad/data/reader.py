"""The single reader of directories and tables, so that all commands see the same items.

`read_source` lists the items. `places` and `identities` build datasets from them, which need unambiguous
ground truth for each image. `read_items` lists them for an index, which accepts every image.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError, make_unknown_name_error
from keras_vlad.data.geo.geotags import fill_missing_positions
from keras_vlad.data.geo.projection import get_lat_lon
from keras_vlad.data.item import Item
from keras_vlad.data.layouts.detection import find_place_tables, read_places
from keras_vlad.data.layouts.directory import LAYOUTS, read_all_metadata
from keras_vlad.data.layouts.faces import read_faces
from keras_vlad.data.layouts.msls import find_msls_directories, read_msls
from keras_vlad.data.layouts.street_view import read_dbstruct
from keras_vlad.data.sources import (
    ImageDirectory,
    SourceListing,
    list_files_by_suffix,
    require_existing_path,
    require_single_path,
)
from keras_vlad.data.tabular.header import TABLE_SUFFIXES
from keras_vlad.data.video_sampling import sample_video_frames
from keras_vlad.media.file_discovery import IMAGE_SUFFIXES, list_images, make_no_images_error
from keras_vlad.media.video import is_video


class ReaderOptions(TypedDict, total=False):
    """The keyword arguments of `places`, for functions that forward them."""

    layout: str | None
    images: StrPath | None
    every: float | None
    track: StrPath | None
    offset: float | None


def read_items(
    source: StrPath,
    *,
    people: bool = False,
    allow_empty: bool = False,
    expand: bool = True,
    **options: Unpack[ReaderOptions],
) -> list[Item]:
    """Returns every item of `source`, with or without a position, sorted by absolute path and time.

    If the layout is ambiguous, an item keeps both its position and its subdirectory as `place`.

    Args:
        source: A directory, which may contain a table; a table; or one image or video.
        people: Whether subdirectories and tables label people instead of places. A video is then one item.
        allow_empty: Whether a directory without images, or a table without rows, gives an empty list.
        expand: Whether to replace videos with their frames. `expand_videos` can do that later.
        **options: See `places`.
    """
    root = require_existing_path(source).resolve()
    if images := options.get("images"):
        options["images"] = require_existing_path(images).resolve()
    if root.is_dir() or is_video(root) or root.suffix.lower() in (*TABLE_SUFFIXES, ".txt", ".mat"):
        items = read_source(root, people=people, strict=False, expand=expand, **options).items
    else:
        items = sample_video_frames(fill_missing_positions([Item(str(root))]), track=options.get("track"))
    if not items and not allow_empty:
        if tables := list_files_by_suffix(root, TABLE_SUFFIXES) if root.is_dir() else [root]:
            raise InputError(f"{tables[0]} lists no images that exist.")
        raise make_no_images_error(source)
    return _sort_unique(map(_normalize_item, items, get_lat_lon(items).round(8).tolist(), strict=True))


def expand_videos(
    items: list[Item], *, track: StrPath | None, get_options: Callable[[Item], Mapping[str, Any]]
) -> list[Item]:
    """Completes `read_items(expand=False)` with per-video options. See `sample_video_frames`."""
    return _sort_unique(_number_frames(sample_video_frames(items, track=track, get_options=get_options)))


def read_source(
    source: StrPath,
    queries: StrPath | None = None,
    *,
    people: bool = False,
    layout: str | None = None,
    images: StrPath | None = None,
    every: float | None = None,
    track: StrPath | None = None,
    offset: float | None = None,
    strict: bool = True,
    expand: bool = True,
) -> SourceListing:
    """Lists the items of a source in its own order. See `places` and `read_items` for the arguments.

    With `strict`, a directory must match exactly one layout, and only the images it covers are returned.
    """
    if layout not in (None, *LAYOUTS):
        raise make_unknown_name_error("layout", str(layout), LAYOUTS)
    paths = [require_existing_path(path) for path in (source, queries) if path is not None]
    image_root = None if images is None else require_existing_path(images)
    if not people and not layout and (benchmark := _read_benchmark(paths, image_root, strict)):
        return benchmark
    sources = [_open_source(path, has_explicit_track=track is not None) for path in paths]
    if people:
        items = read_faces(sources[0], image_root, strict=strict)
    else:
        items = read_places(sources, layout, image_root, strict=strict)
    if not strict and isinstance(sources[0], ImageDirectory):
        items = _sync_with_files(items, sources[0], add_unlisted=not people)
    if people and not strict:
        items = fill_missing_positions(items)
    elif not people and expand:
        items = _number_frames(sample_video_frames(items, every=every, track=track, offset=offset))
    return SourceListing(items)


def _open_source(path: Path, *, has_explicit_track: bool) -> Path | ImageDirectory:
    """Lists a directory or a video. A table's path is returned unchanged."""
    if path.is_dir():
        return ImageDirectory(path, list_images(path, videos=True, allow_empty=True), has_explicit_track)
    if path.suffix.lower() in IMAGE_SUFFIXES:
        raise InputError(f"Expected a directory or a table of images. Received a single image: {path}.")
    return ImageDirectory(path, [path], has_explicit_track) if is_video(path) else path


def _read_benchmark(paths: list[Path], image_root: Path | None, strict: bool) -> SourceListing | None:
    """Reads MSLS, Pittsburgh or Tokyo. Returns `None` if `paths` contain none of them."""
    if all(msls_directories := list(map(find_msls_directories, paths))):
        return read_msls(msls_directories, strict=strict)
    path = paths[0]
    if strict and path.is_dir() and not find_place_tables(path):
        files = list_files_by_suffix(path, (".mat",)) or list_files_by_suffix(path / "datasets", (".mat",))
        dbstructs = [file for file in files if re.match("pitts|tokyo", file.name.lower())]
        path = require_single_path(dbstructs or [path])
    return read_dbstruct(path, image_root) if len(paths) == 1 and path.suffix.lower() == ".mat" else None


def _sync_with_files(items: list[Item], directory: ImageDirectory, *, add_unlisted: bool) -> list[Item]:
    """Drops items without a file and uses the paths of `directory`. `add_unlisted` adds its other files."""
    if {item.path for item in items} == set(map(str, directory.files)):
        return items
    files = directory.match_files(items)
    existing = [
        replace(item, path=str(file or item.path))
        for item, file in zip(items, files, strict=True)
        if file or os.path.lexists(str(item.path))
    ]
    unlisted = sorted(set(directory.files) - set(files)) if add_unlisted else []
    return existing + read_all_metadata(replace(directory, files=unlisted))


def _normalize_item(item: Item, lat_lon: list[float]) -> Item:
    """Normalizes the path, and fills in the degrees of an item that has only UTM coordinates."""
    if item.latitude is None and math.isfinite(lat_lon[0]):
        item = replace(item, latitude=lat_lon[0], longitude=lat_lon[1])
    path = os.path.normpath(str(item.path))
    return item if path == item.path else replace(item, path=path)


def _sort_unique(items: Iterable[Item]) -> list[Item]:
    unique: dict[object, Item] = {}
    for item in items:
        unique.setdefault(item.key, item)
    return sorted(unique.values(), key=lambda item: (item.path, item.time or 0))


def _number_frames(items: list[Item]) -> list[Item]:
    """Numbers the frames of each video in a frame-aligned layout from 0, in place."""
    counts: Counter[object] = Counter()
    for index, item in enumerate(items):
        if item.time is not None and item.frame is not None:
            items[index] = replace(item, frame=counts[item.path, item.role])
            counts[item.path, item.role] += 1
    return items
