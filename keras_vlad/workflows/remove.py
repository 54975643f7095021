"""Removing entries from a saved index, and undoing that."""

from collections.abc import Sequence

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.index.index import Index


def remove_entries(directory: StrPath, paths: Sequence[StrPath] = (), *, person: str | None = None) -> int:
    """Erases `paths` or `person` from the index in `directory`, and returns the number of entries."""
    index = Index.open(directory)
    entry_count = index.remove(paths, person=person)
    index.save(directory)
    return entry_count


def restore_entries(directory: StrPath, paths: Sequence[StrPath] = (), *, person: str | None = None) -> None:
    """Undoes the removal of `paths` or `person` from the index in `directory`."""
    index = Index.open(directory)
    index.restore(paths, person=person)
    index.save(directory)
