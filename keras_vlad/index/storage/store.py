"""The entries of an index, in memory or on disk. Each has a descriptor, a record and local features."""

import copy
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.index.storage.columns import REPAIR_ADVICE, BlobColumn, Column
from keras_vlad.index.storage.manifest import IndexManifest
from keras_vlad.index.storage.metadata import IndexMetadata

if TYPE_CHECKING:
    from keras_vlad.index.storage.ivfpq import IVFPQIndex

Record = dict[str, Any]  # The JSON metadata of one entry, such as its path and position.
Records = dict[int, Record]  # By entry ID.

_RECORD_BATCH_SIZE = 1024
_COPY_CHUNK_BYTES = 2**26
# Stored names. `ends` and `local_ends` are the offsets of each entry in `records` (JSON lines) and `local`.
# `dropped` holds the IDs of deleted entries, and `blank` those of zero descriptors.
_COLUMN_DTYPES = dict.fromkeys(["records", "local", "exclusions"], "uint8")
_COLUMN_DTYPES |= dict.fromkeys(["ends", "local_ends", "dropped", "blank"], "int64")


class Store:
    """Unit descriptors in insertion order. `save` writes changes to disk atomically.

    Attributes:
        compressed: The IVF-PQ index, if any. It selects the candidates among the entries that it encodes.
        metadata: The model, options and calibration, saved in the manifest.
        last_commit: The directory and manifest that the store was last opened from or saved to.
    """

    def __init__(self, dim: int, dtype: str = "float32") -> None:
        self.dim = dim
        self.compressed: IVFPQIndex | None = None
        self.metadata = IndexMetadata()
        self.last_commit: tuple[Path, IndexManifest] | None = None
        self._columns = {"vectors": Column(dtype, (dim,))}
        self._reset_columns(*_COLUMN_DTYPES)

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Memory-maps the latest commit in `directory`."""
        while manifest := IndexManifest.read(directory):
            store = cls(manifest.dim, manifest.dtype)
            try:
                store._load_commit(directory.resolve(), manifest)
                if manifest.compressed:
                    from keras_vlad.index.storage.ivfpq import IVFPQIndex

                    store.compressed = IVFPQIndex.read(directory.resolve() / manifest.compressed)
                return store
            except InputError, OSError:
                if IndexManifest.read(directory) == manifest:  # Otherwise a writer just replaced the files.
                    raise
        raise InputError(f"There is no index in {directory}. Create one with `keras-vlad index`.")

    def copy(self) -> Self:
        """Returns a copy that shares the data, and can be modified while other threads search this store."""
        clone = copy.copy(self)
        clone._columns = {name: copy.copy(column) for name, column in self._columns.items()}
        return clone

    def update_metadata(self, **changes: Any) -> None:
        """Replaces the given fields of `metadata`."""
        self.metadata = replace(self.metadata, **changes)

    def __len__(self) -> int:
        return len(self.descriptors) - len(self._columns["dropped"])

    @property
    def directory(self) -> Path | None:
        """The directory of `last_commit`."""
        return self.last_commit[0] if self.last_commit else None

    @property
    def descriptors(self) -> Column:
        """The descriptors of all entries, including dropped ones."""
        return self._columns["vectors"]

    @property
    def local_features(self) -> BlobColumn:
        """The packed local features of each entry, which may be empty."""
        return BlobColumn(self._columns["local"], self._columns["local_ends"])

    @property
    def exclusions(self) -> bytes:
        """The serialized `Exclusions`, which are committed together with the entries that they remove."""
        return self._columns["exclusions"].read().tobytes()

    @exclusions.setter
    def exclusions(self, content: bytes) -> None:
        self._reset_columns("exclusions")
        self._columns["exclusions"].append(np.frombuffer(content, np.uint8))

    def get_entry_ids(self) -> np.ndarray:
        """Returns the IDs of the entries that are not dropped."""
        return np.delete(np.arange(len(self.descriptors)), self._columns["dropped"].read())

    def get_hidden_ids(self) -> np.ndarray:
        """Returns the IDs that searches must exclude: dropped entries and zero descriptors."""
        return np.concatenate([self._columns["dropped"].read(), self._columns["blank"].read()])

    def iter_records(self, entry_ids: np.ndarray | None = None) -> Iterator[Record]:
        """Yields the records of `entry_ids`, by default of `get_entry_ids()`. An erased record is empty."""
        entry_ids = self.get_entry_ids() if entry_ids is None else entry_ids
        for start in range(0, len(entry_ids), _RECORD_BATCH_SIZE):
            lines = self._records.take(entry_ids[start : start + _RECORD_BATCH_SIZE])
            try:  # A NUL byte marks an erased record. Parsing one array is faster than parsing each line.
                yield from json.loads(b"[%b]" % b",".join(b"{}" if 0 in line else line for line in lines))
            except ValueError as error:
                raise InputError(f"The index is damaged. {REPAIR_ADVICE}") from error

    def read_records(self) -> Records:
        """Returns the records of the entries that are not dropped, by ID."""
        return dict(zip(self.get_entry_ids().tolist(), self.iter_records(), strict=True))

    def add(self, descriptors: np.ndarray, records: Iterable[Record], local: Sequence[bytes] = ()) -> None:
        """Appends `(n, dim)` unit descriptors with their records and packed local features."""
        self._append(descriptors, [*map(_encode_record, records)], local)

    def drop(self, entry_ids: Iterable[int]) -> None:
        """Excludes entries from later searches. `commit` erases them from the files."""
        dropped_ids = self._columns["dropped"]
        if len(entry_ids := np.fromiter(entry_ids, np.int64)):
            dropped_ids.append(np.setdiff1d(entry_ids, dropped_ids.read()))

    def update_records(self, records: Records) -> None:
        """Replaces the given records, without moving descriptors."""
        if records:
            old_lines = self._records
            self._reset_columns("records", "ends")
            for chunk in self._split_into_chunks(np.arange(len(self.descriptors))):
                pairs = zip(chunk.tolist(), old_lines.take(chunk), strict=True)
                lines = [_encode_record(records[key]) if key in records else line for key, line in pairs]
                self._records.append(chunk[0], lines)

    def clear_local_features(self) -> None:
        """Discards the local features of all entries."""
        self._reset_columns("local", "local_ends")

    def save(self, directory: Path) -> None:
        """Commits to `directory`, whose write lock the caller must hold.

        Once a quarter of the entries are dropped, the files are compacted, which renumbers the entries.
        A new or compressed index is compacted if any entry is dropped.
        """
        is_new = self._prepare_directory(directory)
        self.compressed = self.compressed and self.compressed.copy_and_extend(self.descriptors)
        if not is_new:
            self.commit(directory)
        dropped_count = len(self.descriptors) - len(self)
        if dropped_count and (is_new or self.compressed or 4 * dropped_count >= len(self.descriptors)):
            self._compact(directory)
        elif is_new:
            self.commit(directory)

    def commit(self, directory: Path) -> None:
        """Writes new entries, then overwrites dropped ones with zeros. Entry IDs do not change."""
        self._prepare_directory(directory)
        manifest = self._write_columns(directory)
        manifest.commit(directory)
        self._load_commit(directory.resolve(), manifest)
        dropped_ids = self._columns["dropped"].read()
        unerased_ids = dropped_ids[np.array([any(line) for line in self._records.take(dropped_ids)], bool)]
        if len(unerased_ids):
            self.descriptors.erase(unerased_ids, unerased_ids + 1)
            self.local_features.erase(unerased_ids)
            self._records.erase(unerased_ids)  # Last, because a remaining record marks an incomplete erasure.

    @property
    def _records(self) -> BlobColumn:
        return BlobColumn(self._columns["records"], self._columns["ends"])

    def _append(self, descriptors: np.ndarray, lines: Sequence[bytes], local: Sequence[bytes]) -> None:
        first_id = len(self.descriptors)
        self._records.append(first_id, lines)
        self.local_features.append(first_id, local)
        self._columns["blank"].append(first_id + np.flatnonzero(~descriptors.any(axis=1)))
        self.descriptors.append(descriptors)

    def _reset_columns(self, *names: str) -> None:
        self._columns |= {name: Column(_COLUMN_DTYPES[name]) for name in names}

    def _split_into_chunks(self, entry_ids: np.ndarray) -> list[np.ndarray]:
        size = len(entry_ids) * self.descriptors.row_bytes + len(self._columns["local"])
        return [chunk for chunk in np.array_split(entry_ids, size // _COPY_CHUNK_BYTES + 1) if len(chunk)]

    def _prepare_directory(self, directory: Path) -> bool:
        """Checks that writing to `directory` loses no data, and returns whether the store is new there."""
        manifest = IndexManifest.read(directory)
        if (directory.resolve(), manifest) == self.last_commit:
            return False
        if manifest and manifest.files:
            raise InputError(
                f"{directory} holds another index, or has changed since it was opened. Use a new directory."
            )
        manifest = IndexManifest(dim=self.dim, dtype=self.descriptors.dtype.name, about=self.metadata)
        manifest.commit(directory)  # The directory is a valid index from its first file on.
        self.last_commit = directory.resolve(), manifest
        return True

    def _compact(self, directory: Path) -> None:
        """Commits new files without the dropped entries, and retrains the IVF-PQ index without them."""
        store = Store(self.dim, self.descriptors.dtype.name)
        store.metadata, store.last_commit, store.exclusions = self.metadata, self.last_commit, self.exclusions
        for ids in self._split_into_chunks(self.get_entry_ids()):
            store._append(self.descriptors.take(ids), self._records.take(ids), self.local_features.take(ids))
            store._map_columns(directory.resolve(), store._write_columns(directory))
        store.compressed = self.compressed and self.compressed.retrain(store.descriptors)
        store.commit(directory)
        vars(self).update(vars(store))

    def _write_columns(self, directory: Path) -> IndexManifest:
        """Writes the data files, and returns the manifest that would commit them."""
        assert self.last_commit
        generation, directory, files = self.last_commit[1].generation + 1, directory.resolve(), {}

        def select_path(name: str, current_path: Path | None) -> Path:
            if current_path and current_path.parent == directory and current_path.exists():
                return current_path
            return directory / f"{name}-{generation}.bin"

        for name, column in self._columns.items():
            if len(column):
                column.write(path := select_path(name, column.file))
                files[name] = [path.name, len(column)]
        ivfpq = self.compressed
        return IndexManifest(
            dim=self.dim,
            dtype=self.descriptors.dtype.name,
            generation=generation,
            files=files,
            compressed=ivfpq.write(select_path("compressed", ivfpq.file)) if ivfpq else None,
            about=replace(self.metadata, home=str(directory)),
        )

    def _load_commit(self, directory: Path, manifest: IndexManifest) -> None:
        self._map_columns(directory, manifest)
        self.last_commit, self.metadata = (directory, manifest), manifest.about

    def _map_columns(self, directory: Path, manifest: IndexManifest) -> None:
        for name, (file_name, length) in manifest.files.items():
            self._columns[name].map_file(directory / Path(file_name).name, length)


def _encode_record(record: Record) -> bytes:
    return f"{json.dumps(record)}\n".encode() if record else b"{}\n"
