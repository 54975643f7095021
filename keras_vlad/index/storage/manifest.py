"""The write lock of an index directory, and the manifest whose atomic replacement commits a change."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from keras_vlad.core.atomic_write import atomic_write, remove_stale_temporaries
from keras_vlad.core.errors import InputError
from keras_vlad.index.storage.columns import REPAIR_ADVICE
from keras_vlad.index.storage.metadata import IndexMetadata
from keras_vlad.index.storage.migrations import migrate_manifest

FORMAT_VERSION = 3
"""The newest version. An index without exclusions is written as version 2, which older releases open."""

MANIFEST_FILE_NAME = "index.json"
_DATA_FILE_PATTERN = re.compile(
    r"(vectors|records|ends|local|local_ends|dropped|blank|compressed|exclusions)-[\d-]+\.bin"
)


@dataclass(frozen=True, kw_only=True)
class IndexManifest:
    """The committed state of an index. Data files are appended to before a new manifest refers to them.

    Args:
        dim: The descriptor dimension.
        dtype: `"float32"` or `"float16"`.
        generation: The commit count. A data file is named after the commit that created it.
        files: The file name and committed row count of each non-empty column.
        compressed: The file name of the IVF-PQ index, if any.
        about: The metadata: model, options and calibration. The name is a stored JSON key.
    """

    dim: int
    dtype: str
    generation: int = 0
    files: dict[str, list[Any]] = field(default_factory=dict)
    compressed: str | None = None
    about: IndexMetadata = field(default_factory=IndexMetadata)

    def commit(self, directory: Path) -> None:
        """Writes the manifest, and deletes the data files that it no longer references."""
        version = FORMAT_VERSION if "exclusions" in self.files else 2
        fields = {"format": version, **vars(self), "about": self.about.to_dict()}
        with atomic_write(directory / MANIFEST_FILE_NAME) as temporary_path:
            temporary_path.write_text(json.dumps(fields, indent=1))
        referenced_names = {self.compressed, *(name for name, _ in self.files.values())}
        for path in directory.iterdir():
            if _DATA_FILE_PATTERN.fullmatch(path.name) and path.name not in referenced_names:
                with suppress(PermissionError):  # Windows cannot delete a mapped file. A later commit will.
                    path.unlink()

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        """Returns the manifest of `directory`, or `None` if it has none."""
        path = directory / MANIFEST_FILE_NAME
        try:
            fields = json.loads(path.read_bytes())
            version = fields.pop("format")
            if version <= FORMAT_VERSION:
                fields["about"] = IndexMetadata.from_dict(fields.get("about", {}))
                return cls(**migrate_manifest(fields, version))
        except FileNotFoundError, NotADirectoryError:
            return None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged. {REPAIR_ADVICE}") from error
        raise InputError(f"{directory} was written by a newer keras-vlad. Upgrade to open it.")


@contextmanager
def acquire_write_lock(directory: Path) -> Iterator[None]:
    """Locks `directory`, which must be new, empty or an index. The OS unlocks it if the process dies."""
    from filelock import FileLock, Timeout  # Slow to import, and not needed for searching.

    lock = FileLock(directory / ".lock", blocking=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        has_files = any(not path.name.startswith(".") for path in directory.iterdir())
        if has_files and not IndexManifest.read(directory):
            raise InputError(f"{directory} holds other files, and no index. Use a new or empty directory.")
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another process is writing to {directory}. Retry when it finishes.") from error
    except OSError as error:
        raise InputError(f"Cannot write an index in {directory}: {error.strerror}.") from error
    try:
        remove_stale_temporaries(directory)
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to {directory}: {error.strerror or error}. Earlier commits are intact: "
            "fix the cause, and run again to resume."
        ) from error
    finally:
        lock.release()
