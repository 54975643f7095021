"""Atomic replacement of files and directories."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from keras_vlad.core.errors import InputError

StrPath = str | os.PathLike[str]

_STAGING_NAME = re.compile(r"\.draft-\w{8}")
_LOCK_GRACE_SECONDS = 60


@contextmanager
def atomic_write(path: StrPath) -> Iterator[Path]:
    """Yields a temporary path with the name of `path`, and renames it to `path` if the block succeeds.

    The result may be a file or a directory, and inherits the permissions of what it replaces. Use this for
    caches and indexes. User-specified paths go through `write_output`, which checks what is replaced.
    """
    from filelock import FileLock  # Imported lazily: it is slow, and search never writes.

    target = Path(path).resolve()
    with ExitStack() as cleanup:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            remove_stale_temporaries(target.parent)
            staging = Path(tempfile.mkdtemp(prefix=".draft-", dir=target.parent))
            cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
            cleanup.enter_context(FileLock(staging / "lock"))
            (staging / "new").mkdir()
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error
        temporary_path = staging / "new" / target.name
        yield temporary_path
        if temporary_path.is_file():
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        if temporary_path.is_dir() and target.is_dir():  # A rename cannot replace a non-empty directory.
            target.rename(staging / "old")
        temporary_path.replace(target)


def remove_stale_temporaries(directory: Path) -> None:
    """Deletes the staging directories of killed processes. A live writer holds the lock of its own."""
    from filelock import FileLock

    for staging in directory.glob(".draft-*"):
        with suppress(OSError):  # It is locked, or permission is denied.
            age_seconds = time.time() - staging.stat().st_mtime
            was_locked = (staging / "new").exists() or age_seconds > _LOCK_GRACE_SECONDS
            if _STAGING_NAME.fullmatch(staging.name) and was_locked:
                FileLock(staging / "lock").acquire(blocking=False).lock.release()
                shutil.rmtree(staging)
