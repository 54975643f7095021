"""File signatures and path predicates, for detecting modified, renamed and unreachable files."""

import hashlib
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.index.extraction.tasks import ExtractionTask
from keras_vlad.index.storage.migrations import list_format_1_hashed_fields
from keras_vlad.index.storage.store import Record


class FileSignature:
    """The sizes and modification times of a task's files, and the `detection` settings used on them, if any.

    Attributes:
        record: The fields that an index stores. Empty if no file is reachable.
    """

    __slots__ = ("_files", "_settings", "record")

    def __init__(self, task: ExtractionTask, detection: object = None) -> None:
        items = task.members or (task.item,)
        self._files: list[tuple[str, int, int]] = []
        self.record: Record = {}
        for path in (str(item.path) for item in items):
            with suppress(OSError):
                status = Path(path).stat()
                self._files.append((path, status.st_size, status.st_mtime_ns))
                self.record["device"] = status.st_dev
        detection = detection and (detection, bool(task.item.person))
        self._settings = (bool(task.members), [item.part_key for item in items], detection)
        if states := [file[1:] for file in self._files]:
            self.record |= {
                "stamp": _hash_values(states, self._settings),
                "size": sum(size for size, _ in states),
            }

    def compute_content_hash(self) -> str:
        """Hashes the files' bytes, which identifies them after a rename or a copy."""
        with suppress(OSError):
            return _hash_values([_hash_file(*file) for file in self._files], self._settings)
        return ""

    def matches_format_1_record(self, record: Record, task: ExtractionTask) -> bool:
        """Returns whether a format 1 `record` is up to date. That format had no face detection."""
        states = [file[1:] for file in self._files]
        signatures = {_hash_values(states, fields) for fields in list_format_1_hashed_fields(record)}
        return not task.item.landmarks and not self._settings[-1] and record.get("stamp") in signatures


def compute_file_digest(path: StrPath | None) -> str:
    """Returns the SHA-256 of a file, or an empty string if `path` is not a readable file."""
    with suppress(OSError):
        if path and Path(path).is_file():
            status = Path(path).stat()
            return _hash_file(os.fspath(path), status.st_size, status.st_mtime_ns)
    return ""


def is_within(path: str, directory: Path) -> bool:
    """Returns whether `path` is `directory` or a descendant of it."""
    return f"{path}{os.sep}".startswith(f"{str(directory).rstrip(os.sep)}{os.sep}")


def is_unreachable(record: Record) -> bool:
    """Returns whether a missing file is behind a broken link or an empty mount point, rather than deleted."""
    path = Path(record["path"])
    ancestor = next((each for each in (path, *path.parents) if os.path.lexists(each)), path)
    try:
        is_other_device = record.get("device") not in (None, ancestor.stat().st_dev)
        return is_other_device and ancestor.is_dir() and not any(ancestor.iterdir())
    except OSError:
        return True


@lru_cache(maxsize=16)  # The frames of a video, and the faces of an image, share a file.
def _hash_file(path: str, size: int, modification_time: int) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_values(*values: object) -> str:
    """Hashes the `repr` of `values`. The hashes are stored, so its structure must not change."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
