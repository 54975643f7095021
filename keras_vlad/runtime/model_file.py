"""Rereading a model's file after it was opened, when another file may have replaced it."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import onnxruntime as ort

from keras_vlad.core.errors import InputError
from keras_vlad.runtime.ort_session import open_session

_MAX_DUPLICATED_BYTES = 400e6


class ModelFile:
    """The file that is at `path` now. Its methods never return the content of a replacement."""

    def __init__(self, path: Path) -> None:
        self.path, self._signature = path, _read_signature(path)
        self.size = self._signature[0]

    def copy_to(self, file: BinaryIO) -> None:
        """Writes the file's content to `file`."""
        self.require_unchanged()
        with self.path.open("rb") as source:
            shutil.copyfileobj(source, file)
        self.require_unchanged()

    def open_stream_session(self, fallback: ort.InferenceSession) -> ort.InferenceSession:
        """Returns a single-threaded session, or `fallback` if the file is very large or has changed."""
        if self.size <= _MAX_DUPLICATED_BYTES:
            with suppress(InputError, OSError):
                session = open_session(self.path, threads=1)
                self.require_unchanged()
                return session
        return fallback

    def require_unchanged(self) -> None:
        """Raises `InputError` if the file was replaced, modified or deleted."""
        if _read_signature(self.path) != self._signature:
            raise InputError(f"{self.path} was replaced or deleted after it was opened. Open it again.")


def _read_signature(path: Path) -> tuple[int, int, int]:
    """Returns the size, inode and modification time, or zeros for a missing file."""
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_ino, status.st_mtime_ns
    return 0, 0, 0
