"""Directory listings and path checks that all layouts share."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TypedDict

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_warning
from keras_vlad.data.item import Item
from keras_vlad.media.file_discovery import group_by_subdirectory, list_images
from keras_vlad.media.video import is_video

DATABASE_NAMES = ("database", "db", "reference", "references", "ref", "gallery", "map")
QUERY_NAMES = ("queries", "query")

_SPLIT_NAMES = ("train", "training", "val", "valid", "validation", "test")


class BenchmarkProtocol(TypedDict, total=False):
    """The fields of `Places` that a benchmark's evaluation protocol sets."""

    radius: float
    panoramas: np.ndarray | None
    across_dates: bool
    validation_directories: tuple[Path, ...]


@dataclass(frozen=True)
class SourceListing:
    """The items of a source, with its evaluation protocol if it is a benchmark."""

    items: list[Item]
    protocol: BenchmarkProtocol = field(default_factory=BenchmarkProtocol)


@dataclass(frozen=True)
class ImageDirectory:
    """A directory with its image and video `files`, listed recursively. `path` may also be one video."""

    path: Path
    files: list[Path]
    has_explicit_track: bool = False  # Whether `track` was passed for its videos.

    @cached_property
    def images(self) -> list[Path]:
        """The files that are not videos."""
        return [file for file in self.files if not is_video(file)]

    def group_files(self) -> dict[str, list[Path]]:
        """Returns the files keyed by subdirectory name. Top-level files have the key `""`."""
        return group_by_subdirectory(self.path, self.files)

    def get_subdirectories(self) -> list[ImageDirectory]:
        """Returns the direct subdirectories that contain files."""
        groups = self.group_files().items()
        return [replace(self, path=self.path / name, files=files) for name, files in groups if name]

    def get_subdirectory(self, path: Path) -> ImageDirectory:
        """Returns one subdirectory. A symlink is relisted, since `files` may use other paths for it."""
        files = list_images(path, videos=True) if path.is_symlink() else self.group_files().get(path.name, [])
        return replace(self, path=path, files=files)

    def match_files(self, items: Iterable[Item]) -> list[Path | None]:
        """Returns the element of `files` that each item refers to, resolving directory symlinks."""
        realpath = cache(os.path.realpath)

        def get_key(path: StrPath) -> tuple[str, str]:
            parent, name = os.path.split(os.path.normcase(path))
            return realpath(parent), name

        file_by_key = {get_key(file): file for file in self.files}
        return [file_by_key.get(get_key(str(item.path))) for item in items]

    def conflicts_with_labels(self, items: list[Item], labels: list[str | None]) -> bool:
        """Returns whether the subdirectories partition `items` differently from `labels`."""
        subdirectories = {file: name for name, files in self.group_files().items() for file in files if name}
        labeled_files = zip(self.match_files(items), labels, strict=True)
        pairs = {(subdirectories[file], label) for file, label in labeled_files if file in subdirectories}
        is_one_to_one = len(pairs) == len({name for name, _ in pairs}) == len({label for _, label in pairs})
        return len(set(subdirectories.values())) > 1 and not is_one_to_one


def require_existing_path(path: StrPath) -> Path:
    """Returns `path` as a `Path`, or raises `InputError` if it does not exist."""
    if not Path(path).exists():
        raise InputError(f"There is no file or directory {path}.")
    return Path(path)


def list_files_by_suffix(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Lists the non-hidden files directly in `directory` that end in one of `suffixes`, ignoring case."""
    names = [entry.name for entry in os.scandir(directory)] if directory.is_dir() else []
    return sorted(directory / name for name in names if name.lower().endswith(suffixes) and name[0] != ".")


def require_single_path(candidates: list[Path]) -> Path:
    """Returns the only element of `candidates`, or raises `InputError` if there are several."""
    if len(candidates) > 1:
        raise InputError(f"Found several: {', '.join(map(str, sorted(candidates)))}. Pass one of them.")
    return candidates[0]


def reject_split_parent(directory: Path) -> None:
    """Raises `InputError` for the parent of `train` and `val`, because reading it would mix the splits."""
    for parent in (directory, directory / "images"):
        subdirectories = sorted(parent.glob("[!.]*/"))
        splits = [path for path in subdirectories if path.name.lower() in _SPLIT_NAMES]
        if len(splits) > 1 or 2 * len(splits) > len(subdirectories):  # One among many may be a person, Val.
            raise InputError(f"{directory} contains dataset splits. Pass one: {', '.join(map(str, splits))}.")


def warn_skipped(paths: Sequence[object], reason: str) -> None:
    """Logs that the images at `paths`, if there are any, are skipped for `reason`."""
    if paths:
        log_warning(f"Skipped {len(paths):,} images that {reason}: {format_paths(paths)}")


def format_paths(paths: Iterable[object]) -> str:
    """Joins the first 5 of `paths` for a message."""
    names = list(map(str, paths))
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
