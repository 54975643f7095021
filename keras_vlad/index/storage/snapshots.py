"""Snapshot isolation for a store that is shared by threads and saved to by other processes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from keras_vlad.core.errors import InputError
from keras_vlad.index.storage import relocation
from keras_vlad.index.storage.manifest import IndexManifest
from keras_vlad.index.storage.store import Store


class SnapshotManager:
    """Holds the current `Store`. Writers hold `lock` and replace it with a copy, so readers never block."""

    def __init__(self, store: Store) -> None:
        self.lock = threading.RLock()
        self._store, self._has_unsaved_changes = store, False

    def get_snapshot(self) -> Store:
        """Returns the current store. Without unsaved changes, it includes commits by other processes."""
        if self._get_updated_directory():
            with self.lock, suppress(InputError):  # A deleted directory leaves the snapshot valid.
                if directory := self._get_updated_directory():
                    self._store = Store.open(directory)
        return self._store

    def read[T](self, function: Callable[[Store], T]) -> T:
        """Applies `function` to the current store, and retries if a writer erased entries meanwhile."""
        while True:
            store = self.get_snapshot()
            result = function(store)
            if _get_erasure_state(store) == _get_erasure_state(self.get_snapshot()):
                return result

    @contextmanager
    def transaction(self) -> Iterator[Store]:
        """Yields a copy of the store to one thread at a time, and publishes it if the block succeeds."""
        with self.lock:
            store = self.get_snapshot().copy()
            relocation.apply_index_move(store)
            yield store
            self._store, self._has_unsaved_changes = store, True

    def save(self, directory: Path) -> Store:
        """Saves to `directory`, whose write lock the caller must hold, and returns the saved store."""
        with self.lock:
            with self.transaction() as relocated_store:
                store = relocated_store.copy()
            try:
                store.save(directory)
            finally:
                self._store = store  # After a failure, a retry continues from the last commit.
            self._has_unsaved_changes = False
            return store

    def _get_updated_directory(self) -> Path | None:
        if self._has_unsaved_changes or not (last_commit := self._store.last_commit):
            return None
        directory, manifest = last_commit
        return directory if IndexManifest.read(directory) != manifest else None


def _get_erasure_state(store: Store) -> object:
    """Returns a value that changes whenever entries are erased from the store's files."""
    files = store.last_commit[1].files if store.last_commit else {}
    return files.get("dropped"), files.get("vectors", [None])[0]
