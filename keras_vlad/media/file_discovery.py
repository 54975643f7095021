"""Discovery of the image and video files in a directory."""

import os
import re
from collections import Counter, deque
from pathlib import Path

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_warning
from keras_vlad.media.video import VIDEO_SUFFIXES

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff"),
    *(".pgm", ".ppm", ".pbm", ".pnm", ".bmp", ".gif", ".heic", ".heif", ".hif", ".avif"),
)
_SYSTEM_FILE_NAMES = (
    *("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"),
    *("Thumbs.db", "desktop.ini"),
)
_SIDECAR_SUFFIXES = (".csv", ".tsv", ".xmp", ".gpx")


def list_images(directory: StrPath, *, videos: bool = False, allow_empty: bool = False) -> list[Path]:
    """Lists the images under `directory` recursively, sorted by path string. `videos` adds video files.

    Other files are counted in a warning, except hidden files and sidecars. Symlinks are followed, but each
    directory is listed once, under its real name if that is inside `directory`.

    Raises:
        InputError: A directory is missing or unreadable, or there is no image and `allow_empty` is false.
    """
    suffixes = IMAGE_SUFFIXES + VIDEO_SUFFIXES * videos
    paths: list[str] = []
    skipped: Counter[str] = Counter()
    visited = set()
    pending = deque([os.fspath(Path(directory))])
    while pending:
        current = pending.popleft()
        try:
            status = Path(current).stat()
            # Some network and cloud drives report inode 0 for every directory.
            identity = (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(current)
            if identity in visited:
                continue
            visited.add(identity)
            entries = sorted(os.scandir(current), key=lambda entry: entry.name)
        except OSError as error:
            raise InputError(f"Cannot read the directory {current}: {error.strerror}.") from error
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _SYSTEM_FILE_NAMES:
                continue
            if entry.is_symlink() and Path(entry).is_dir():
                pending.append(entry.path)
            elif entry.is_dir(follow_symlinks=False):
                pending.appendleft(entry.path)
            elif entry.name.lower().endswith(suffixes) and (entry.is_symlink() or entry.is_file()):
                paths.append(entry.path)
            elif not entry.name.lower().endswith(_SIDECAR_SUFFIXES):
                skipped[Path(entry.name).suffix.lower() or "without a suffix"] += 1
    if skipped:
        summary = ", ".join(f"{count:,} {suffix}" for suffix, count in skipped.most_common(8))
        log_warning(
            f"Skipped {skipped.total():,} of the files in {directory} as unsupported types: {summary}."
        )
    if not paths and not allow_empty:
        raise make_no_images_error(directory)
    return [Path(path) for path in sorted(paths)]


def make_no_images_error(directory: StrPath) -> InputError:
    """Returns the error for a directory that contains no image."""
    return InputError(f"No images in {directory}. Searched recursively for {', '.join(IMAGE_SUFFIXES)}.")


def get_natural_sort_key(path: StrPath) -> str:
    """Returns a key that orders numbers by value: 9.jpg < 10.jpg, and 1305031102.175 < 1305031102.2."""
    text = re.sub(r"(?<=\d{9}\.)\d+", lambda decimals: decimals[0].ljust(9, "0"), os.fspath(path))
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)


def group_by_subdirectory(directory: StrPath, images: list[Path]) -> dict[str, list[Path]]:
    """Groups `images` by their top-level subdirectory. Those directly in `directory` have the key `""`."""
    depth = len(Path(directory).parts)
    groups: dict[str, list[Path]] = {}
    for image in images:
        parts = image.parts
        groups.setdefault(parts[depth] if len(parts) > depth + 1 else "", []).append(image)
    return dict(sorted(groups.items()))
